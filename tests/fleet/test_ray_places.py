import pytest
from hypothesis import given
from hypothesis import strategies as st

from coda.errors import UserError
from coda.fleet.ray_places import HostDram, Need


@pytest.mark.parametrize(
    ("flags", "cluster_has_gpu", "need"),
    [
        ([], True, "1 GPU"),
        (["model", "-tp", "2", "--pipeline_parallel_size=2", "-pcp", "2"], True, "8 GPUs"),
        (["--tensor-parallel-size=1"], False, "1 GPU"),
        ([], False, "3 CPUs"),
    ],
)
def test_a_worker_needs_what_vllms_flags_ask_for(monkeypatch, flags, cluster_has_gpu, need):
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    assert str(Need.of(flags, cluster_has_gpu=cluster_has_gpu)) == need


@pytest.mark.parametrize("flags", [["-tp"], ["-tp", "0"], ["-pp", "two"], ["-tp", "9" * 5000]])
def test_a_size_that_is_no_number_is_refused(flags):
    with pytest.raises(UserError, match="number"):
        Need.of(flags, cluster_has_gpu=True)


def test_a_worker_has_room_only_on_one_living_node():
    nodes = [{"Alive": True, "Resources": {"GPU": gpus}} for gpus in (3.0, 3.0, 1.0)]
    nodes += [{"Alive": False, "Resources": {"GPU": 8.0}}, {"Alive": True, "Resources": {}}]
    assert Need("GPU", 2).room(nodes) == 2


@given(st.lists(st.tuples(st.integers(0, 7), st.integers(0, 8)), max_size=30))
def test_a_hosts_workers_never_exceed_its_dram_however_its_room_changes(arrivals):
    dram = HostDram(1000)
    for worker, room in arrivals:
        dram.parts.pop(str(worker), None)
        assert dram.take(str(worker), room) >= 0
        assert sum(dram.parts.values()) <= 1000


def test_a_worker_leaves_dram_for_those_that_may_come():
    dram = HostDram(1000)
    assert [dram.take(worker, room=4) for worker in "abcd"] == [250] * 4

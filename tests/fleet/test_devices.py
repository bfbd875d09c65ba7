import pytest

from coda.errors import UserError
from coda.fleet.devices import Gpu, default_dram, divide_cores, divide_gpus, gpus
from tests.cards import cards

EIGHT = [Gpu(name) for name in "01234567"]


def visible(shares):
    return [(share.environment["CUDA_VISIBLE_DEVICES"], *share.flags[1:]) for share in shares]


def test_gpus_are_divided_by_powers_of_two():
    assert visible(divide_gpus(2, EIGHT, [])) == [("0,1,2,3", "4"), ("4,5,6,7", "4")]
    assert visible(divide_gpus(3, EIGHT, [])) == [("0,1", "2"), ("2,3", "2"), ("4,5", "2")]


@pytest.mark.parametrize(
    "flags", [["-tp", "2"], ["--tensor-parallel-size=2", "--trust-remote-code"]]
)
def test_the_users_tensor_parallelism_is_kept(flags):
    assert visible(divide_gpus(2, EIGHT, flags)) == [("0,1",), ("2,3",)]


def test_too_few_gpus_are_reported():
    with pytest.raises(UserError, match="3 workers need 12 GPUs, and 8 are visible"):
        divide_gpus(3, EIGHT, ["-tp", "2", "-pp", "2"])


def test_cores_are_divided_and_shared_when_too_few():
    assert [share.cores for share in divide_cores(2, [0, 1, 4, 5, 6])] == [(0, 1), (4, 5)]
    assert [share.cores for share in divide_cores(3, [0, 1])] == [(0,), (1,), (0,)]


@pytest.mark.parametrize(
    ("mask", "found"),
    [(None, ["0", "1"]), ("1", ["1"]), ("GPU-1,0", ["GPU-1", "0"]), ("", []), ("-1", [])],
)
def test_gpus_come_from_the_driver_and_the_environment(tmp_path, monkeypatch, mask, found):
    cards.plug_in(monkeypatch, tmp_path, "L40S", 2, mask)
    assert [(gpu.name, gpu.memory_bytes >> 20, gpu.has_fp8) for gpu in gpus()] == [
        (name, 46068, True) for name in found
    ]


def test_a_gpu_in_mig_mode_counts_as_its_instances(tmp_path, monkeypatch):
    cards.plug_in(monkeypatch, tmp_path, "A100-80", 2, mig=["3g.40gb", "1c.2g.20gb", "1g.10gb+me"])
    sizes = [(gpu.name, gpu.memory_bytes >> 30) for gpu in gpus()]
    assert sizes == [("MIG-0", 40), ("MIG-1", 20), ("MIG-2", 10), ("1", 80)]
    assert visible(divide_gpus(2, gpus(), [])) == [("MIG-0", "1"), ("MIG-1", "1")]
    with pytest.raises(UserError, match="cannot span MIG instances"):
        divide_gpus(1, gpus(), ["-tp", "2"])
    for mask, names in (("0", ["MIG-0", "MIG-1", "MIG-2"]), ("MIG-1", ["MIG-1"])):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", mask)
        assert [gpu.name for gpu in gpus()] == names
        assert all(gpu.memory_bytes for gpu in gpus())


def test_the_default_dram_follows_the_kv_cache_within_the_hosts_budget():
    assert default_dram(1000 << 30, 45 << 30, num_workers=2) == 180 << 30
    assert default_dram(1000 << 30, 0) == 32 << 30
    assert default_dram(20 << 30, 45 << 30) == 20 << 30

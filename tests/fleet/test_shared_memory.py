import pytest

from coda.fleet import shared_memory
from coda.fleet.shared_memory import FOLDER, PREFIX, available_memory, engine_id, sweep


@pytest.mark.parametrize(("limit", "is_capped"), [("1000", True), ("max", False)])
def test_a_containers_limit_caps_the_memory(tmp_path, limit, is_capped):
    files = {
        "memory.max": limit,
        "memory.current": "700",
        "memory.stat": "anon 5\ninactive_file 50",
    }
    for name, text in files.items():
        (tmp_path / name).write_text(f"{text}\n")
    assert (available_memory(tmp_path) == 350) == is_capped


def test_without_room_the_default_is_no_dram_tier(monkeypatch):
    monkeypatch.setattr(shared_memory, "available_memory", lambda: 300 << 20)
    assert shared_memory.dram_budget(None, has_gpu=True) == 0


def test_a_sweep_removes_a_dead_workers_files_and_no_others():
    with engine_id() as name:
        live, dead = (FOLDER / f"{PREFIX}{name}{tail}" for tail in (".mmap", "-dead.mmap.3"))
        for path in (live, dead, FOLDER / f"{PREFIX}{name}-dead.lock"):
            path.touch()
        sweep()
        assert (live.exists(), dead.exists()) == (True, False)
    assert not list(FOLDER.glob(f"{PREFIX}{name}*"))

"""The DRAM tier's files in shared memory: how large they may be, and that none is left behind."""

import fcntl
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from coda.errors import UserError
from coda.settings import format_size

FOLDER = Path("/dev/shm")
PREFIX = "vllm_offload_"  # vLLM names a region by this and the engine's id.
SMALLEST_DEFAULT_BYTES = 256 << 20
CPU_DEFAULT_BYTES = 2 << 30
_CGROUP_FILES = (
    ("", "memory.max", "memory.current", "inactive_file"),
    ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
)


def dram_budget(requested: int | None, *, has_gpu: bool) -> int:
    """The bytes that this host's DRAM tier may use: `requested` if it fits, or else a default."""
    sweep()
    memory, shared = available_memory(), shutil.disk_usage(FOLDER).free
    if requested is None:
        default = min(memory // 2, shared * 9 // 10)
        default = default if has_gpu else min(default // 2, CPU_DEFAULT_BYTES)
        return default if default >= SMALLEST_DEFAULT_BYTES else 0
    if requested > memory:
        raise UserError(
            f"Too little memory: --dram is {format_size(requested)}, and only "
            f"{format_size(memory)} is available. Lower --dram."
        )
    if requested > shared:
        raise UserError(
            f"Too little shared memory: --dram is {format_size(requested)}, and {FOLDER} has "
            f"{format_size(shared)} free. Lower --dram, or enlarge it (Docker: --shm-size)."
        )
    return requested


def available_memory(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """The host's free memory, or what a container's limit leaves if that is less."""
    available = psutil.virtual_memory().available
    for folder, limit, used, cached in _CGROUP_FILES:
        with suppress(OSError, ValueError, KeyError):  # The other cgroup version, or no limit.
            files = cgroup / folder
            stat = dict(line.split() for line in (files / "memory.stat").read_text().splitlines())
            room = int((files / limit).read_text()) - int((files / used).read_text())
            available = min(available, room + int(stat[cached]))
    return max(0, available)


@contextmanager
def engine_id() -> Iterator[str]:
    """A new name for one worker's files. Once this process drops its lock, `sweep` removes them."""
    name = f"coda-{uuid.uuid4().hex}"
    lock = FOLDER / f"{PREFIX}{name}.lock"
    unlocked = lock.with_suffix(".new")  # `sweep` must not see the file before it is locked.
    unlocked.touch(mode=0o600, exist_ok=False)
    with unlocked.open() as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        unlocked.rename(lock)
        try:
            yield name
        finally:
            _remove(lock)


def sweep() -> None:
    """Remove the files of workers that were killed."""
    for lock in FOLDER.glob(f"{PREFIX}coda-*.lock"):
        with suppress(OSError), lock.open() as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            _remove(lock)


def _remove(lock: Path) -> None:
    for path in (*FOLDER.glob(f"{lock.stem}.mmap*"), lock):
        path.unlink(missing_ok=True)

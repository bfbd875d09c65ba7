"""The Ray actor that keeps one worker running on its node, as `coda serve` does on one host."""

import asyncio
import os
import sys
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import ray

from coda.fleet import devices, shared_memory
from coda.fleet.devices import Share
from coda.fleet.local import LocalWorker, log_folder

_SHARED_PREFIXES = ("VLLM_", "HF_", "NCCL_", "UCX_", "PYTORCH_")
_MAX_UNREAD_LINES = 1000


def _shared_environment() -> dict[str, str]:
    shared = {key: value for key, value in os.environ.items() if key.startswith(_SHARED_PREFIXES)}
    shared.pop("VLLM_HOST_IP", None)
    return shared


@dataclass(frozen=True, slots=True, kw_only=True)
class Launch:
    """How every worker is started.

    It is sent to the actor as an argument of a call. If it were part of a runtime environment, Ray
    would put the API keys on a command line, where other users can read them.
    """

    arguments: Sequence[str]
    """The worker's command line, after the path of the node's own Python."""
    disk_flags: Sequence[str] = ()
    """Of the disk and the remote tier. A worker that gets no DRAM can have neither."""
    dram_bytes: int | None = None
    """Each host's whole DRAM budget. None means the default, which is measured on the host."""
    weight_bytes: int = 0
    """The model's, if known. A node's default DRAM depends on the KV cache that they leave."""
    key: str = field(repr=False)
    admin_environment: dict[str, str] = field(repr=False)
    log_prefix: str
    verbose: bool = False
    folder: Path = field(default_factory=Path.cwd)
    environment: dict[str, str] = field(default_factory=_shared_environment, repr=False)
    """Variables of `coda serve` to pass on. A node's own value for one of them wins."""


class Keeper:
    """Supervises one worker. If this actor ends in any way, the worker notices and ends too."""

    def __init__(self) -> None:
        self._lines: deque[str] = deque(maxlen=_MAX_UNREAD_LINES)
        self._has_lines = asyncio.Event()
        self._worker: LocalWorker | None = None
        self._task: asyncio.Task[None] | None = None

    async def node_id(self) -> str:
        return str(ray.get_runtime_context().get_node_id())

    async def dram_budget(self, launch: Launch, has_gpu: bool, num_workers: int) -> int:
        """For a host with room for `num_workers`, each on GPUs like those of this actor."""
        budget = shared_memory.dram_budget(launch.dram_bytes, has_gpu=has_gpu)
        if not has_gpu or launch.dram_bytes is not None:
            return budget
        kv_bytes = Share(gpus=tuple(devices.gpus())).gpu_bytes - launch.weight_bytes
        return devices.default_dram(budget, kv_bytes, num_workers)

    async def start(self, name: str, launch: Launch, flags: Sequence[str], threads: int) -> str:
        """Return the worker's URL once it serves. `threads` is 0 if Ray has assigned it GPUs."""
        with suppress(OSError):  # Relative paths mean the same wherever the folder is shared.
            os.chdir(launch.folder)
        self._undo_niceness(name)
        environment = {k: v for k, v in launch.environment.items() if k not in os.environ}
        environment |= launch.admin_environment
        if threads:
            environment |= {"OMP_NUM_THREADS": str(threads), "CUDA_VISIBLE_DEVICES": ""}
        elif os.environ.get("OMP_NUM_THREADS") == "1":
            # Ray sets this for an actor that asks for no CPU. Without it, vLLM sizes its own pools.
            del os.environ["OMP_NUM_THREADS"]
        self._worker = LocalWorker(
            name,
            [sys.executable, *launch.arguments],
            Share(tuple(flags), environment),
            launch.key,
            log_folder() / f"{launch.log_prefix}-{name.replace(' ', '-')}.log",
            self._say,
            launch.verbose,
            host=ray.util.get_node_ip_address(),
        )
        self._task = asyncio.create_task(self._worker.start())
        await self._task
        self._task = asyncio.create_task(self._worker.keep_running())
        return self._worker.url

    async def next_lines(self) -> list[str]:
        """Wait for log lines. One such call is always open, so its failure reveals a lost node."""
        await self._has_lines.wait()
        self._has_lines.clear()
        return [self._lines.popleft() for _ in range(len(self._lines))]

    async def restart(self) -> None:
        if self._worker:
            self._worker.restart()

    async def stop(self) -> None:
        if self._worker and self._task:
            self._task.cancel()
            await asyncio.wait([self._task])
            await self._worker.stop()

    def _undo_niceness(self, name: str) -> None:
        """Ray lowers its actors' priority, and the worker would inherit that from this thread."""
        try:
            if os.getpriority(os.PRIO_PROCESS, 0) > 0:
                os.setpriority(os.PRIO_PROCESS, 0, 0)
        except PermissionError:
            self._say(f"{name} has a low CPU priority. Start Ray with RAY_worker_niceness=0.")

    def _say(self, line: str) -> None:
        self._lines.append(line)
        self._has_lines.set()

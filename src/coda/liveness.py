"""Tells a process that will never answer from one that is busy, such as with a long prefill.

A worker's API server watches its engine core this way, and a supervisor watches the API server.
"""

import asyncio
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import psutil

TICK_S = 1.0
MAX_STOPPED_TICKS = 5
MAX_IDLE_TICKS = 60
"""Without an answer, and without computing or waiting for a CPU or a disk: a deadlock."""
_IDLE_CORE_SHARE = 0.02
"""Threads that only poll or keep time use less of a core than this."""
_WAITING_STATES = {psutil.STATUS_RUNNING, psutil.STATUS_DISK_SLEEP}


async def watch(
    answer: asyncio.Future[Any], pids: Iterable[int], max_busy_s: float, may_idle: bool = False
) -> str | None:
    """Wait for `answer` from the processes `pids` and their children.

    Returns None once it has come, or why it is given up, as a verb phrase. Processes that go on
    computing get `max_busy_s`, and so do idle ones if they `may_idle`. Time is counted in ticks of
    this loop, so a pause of the whole machine or container counts against nobody.
    """
    num_ticks = num_stopped = num_idle = 0
    last_cpu_s = 0.0
    while not (await asyncio.wait([answer], timeout=TICK_S))[0]:
        states, cpu_s = await asyncio.to_thread(_inspect, pids)
        is_computing = abs(cpu_s - last_cpu_s) >= _IDLE_CORE_SHARE * TICK_S
        is_idle = states and not is_computing and _WAITING_STATES.isdisjoint(states)
        last_cpu_s = cpu_s
        num_ticks += 1
        num_stopped = num_stopped + 1 if psutil.STATUS_STOPPED in states else 0
        num_idle = num_idle + 1 if is_idle else 0
        if num_stopped >= MAX_STOPPED_TICKS:
            return f"has been stopped by a signal for {num_stopped * TICK_S:g} s"
        if num_idle >= MAX_IDLE_TICKS and not may_idle:
            return f"has neither answered nor computed for {num_idle * TICK_S:g} s"
        if num_ticks * TICK_S >= max_busy_s:
            return f"has not answered for {max_busy_s:g} s"
    return None


def family(pids: Iterable[int]) -> list[psutil.Process]:
    """The processes that still exist, with all their descendants."""
    found = []
    for pid in pids:
        with suppress(psutil.Error):
            process = psutil.Process(pid)
            found += [process, *process.children(recursive=True)]
    return found


def kill(processes: Iterable[psutil.Process]) -> None:
    """Spares Python's resource tracker, which then unlinks their shared memory and exits."""
    for process in processes:
        with suppress(psutil.Error):
            if "multiprocessing.resource_tracker" not in " ".join(process.cmdline()):
                process.kill()


def _inspect(pids: Iterable[int]) -> tuple[list[str], float]:
    """The state of each process that can be seen, and their CPU time together."""
    states: list[str] = []
    cpu_s = 0.0
    for process in family(pids):
        with suppress(psutil.Error):
            states.append(process.status())
            cpu_s += sum(process.cpu_times()[:2])
    return states, cpu_s

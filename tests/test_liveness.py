"""Real processes that compute, sleep or are stopped, while an answer from them is awaited."""

import asyncio
import os
import subprocess
import sys

import psutil
import pytest

from coda import liveness

COMPUTE = "while True: pass"
WAIT_FOR_CHILD = f"import subprocess, sys; subprocess.run([sys.executable, '-c', {COMPUTE!r}])"


@pytest.fixture
def start(monkeypatch):
    monkeypatch.setattr(liveness, "TICK_S", 0.02)
    monkeypatch.setattr(liveness, "MAX_IDLE_TICKS", 30)
    started = []

    def start(code):
        started.append(subprocess.Popen([sys.executable, "-c", code]))
        return started[-1].pid

    yield start
    for process in liveness.family(process.pid for process in started):
        process.kill()
    for process in started:
        process.wait()


@pytest.mark.parametrize("code", [COMPUTE, WAIT_FOR_CHILD], ids=["itself", "in a child"])
async def test_a_process_that_computes_gets_all_of_its_time(code, start):
    verdict = await liveness.watch(asyncio.Future(), [start(code)], max_busy_s=1)
    assert verdict == "has not answered for 1 s"


async def test_one_stopped_child_is_enough(start):
    parent = psutil.Process(start(WAIT_FOR_CHILD))
    while not parent.children():
        await asyncio.sleep(0.01)
    parent.children()[0].suspend()
    assert "stopped by a signal" in await liveness.watch(asyncio.Future(), [parent.pid], 60)


async def test_processes_that_cannot_be_seen_are_never_called_idle(start):
    assert await liveness.watch(asyncio.Future(), [], 1) == "has not answered for 1 s"


async def test_a_late_answer_ends_the_watch(start):
    answer = asyncio.create_task(asyncio.sleep(0.2))
    assert await liveness.watch(answer, [start(COMPUTE)], 60) is None


async def test_a_process_that_is_starved_of_cpu_time_is_not_called_idle(start):
    starved, core = start(COMPUTE), {min(os.sched_getaffinity(0))}
    for pid in (starved, start(COMPUTE)):
        os.sched_setaffinity(pid, core)
    os.sched_setscheduler(starved, os.SCHED_IDLE, os.sched_param(0))
    assert await liveness.watch(asyncio.Future(), [starved], 1.5) == "has not answered for 1.5 s"

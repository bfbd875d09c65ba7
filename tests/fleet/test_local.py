import asyncio
import signal
import subprocess
import sys

import psutil

from coda.fleet import shared_memory
from testkit.ray_nodes import alive, family

DEAF_WORKER = """
import signal, subprocess, time
from coda.fleet import local, shared_memory
local.STOP_TIMEOUT_S = 0.5
local.stop_with_supervisor()
signal.signal(signal.SIGTERM, signal.SIG_IGN)
subprocess.Popen(["sleep", "600"], stdin=subprocess.DEVNULL)
with shared_memory.engine_id() as name:
    print(name, flush=True)
    time.sleep(600)
"""


async def test_a_hung_worker_leaves_nothing_once_its_supervisor_is_gone():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "start_new_session": True}
    with subprocess.Popen([sys.executable, "-c", DEAF_WORKER], text=True, **pipes) as worker:
        pattern = f"*{worker.stdout.readline().strip()}*"
        processes = family(psutil.Process(worker.pid))
        assert len(processes) == 3 and list(shared_memory.FOLDER.glob(pattern))
        worker.stdin.close()
        async with asyncio.timeout(60):
            while alive(processes):
                await asyncio.sleep(0.05)
    assert worker.returncode == -signal.SIGKILL
    assert not list(shared_memory.FOLDER.glob(pattern))

import asyncio
import io
import re
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from coda import liveness
from coda.cli.serve import say_on_stderr
from coda.fleet import local, shared_memory
from coda.fleet.devices import Share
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


# After SIGUSR1 it runs the code in its first argument, in the thread that serves.
FAILING_WORKER = """
import http.server, signal, sys, time
from multiprocessing.shared_memory import SharedMemory
print((segment := SharedMemory(create=True, size=1)).name, flush=True)
class Health(http.server.BaseHTTPRequestHandler):
    status = 200
    def do_GET(self):
        self.send_response(self.status)
        self.end_headers()
server = http.server.HTTPServer(("127.0.0.1", int(sys.argv[-1])), Health)
signal.signal(signal.SIGTERM, signal.SIG_IGN)
signal.signal(signal.SIGUSR1, lambda *_: exec(sys.argv[1], globals()))
server.serve_forever()
"""


@pytest.mark.parametrize(
    ("failure", "cause"),
    [
        ("sys.exit(3)", "exited with status 3"),
        ("Health.status = 503", "has lost its engine"),
        ("signal.raise_signal(signal.SIGSTOP)", "has been stopped by a signal"),
        ("time.sleep(600)", "has neither answered nor computed"),
        ("server.socket.close(); time.sleep(600)", "has neither answered nor computed"),
    ],
)
async def test_a_worker_that_cannot_serve_is_replaced_and_leaves_nothing(
    failure, cause, tmp_path, monkeypatch
):
    monkeypatch.setattr(liveness, "TICK_S", 0.02)
    monkeypatch.setattr(liveness, "MAX_IDLE_TICKS", 30)
    monkeypatch.setattr(local, "LAST_WORDS_S", 0)
    said, command = asyncio.Queue(), [sys.executable, "-c", FAILING_WORKER, failure]
    worker = local.LocalWorker("w", command, Share(), "key", tmp_path / "log", said.put_nowait)
    others = psutil.Process().children()
    async with asyncio.timeout(60), local.running([worker]):
        [process] = (child for child in psutil.Process().children() if child not in others)
        process.send_signal(signal.SIGUSR1)
        assert cause in await said.get()
        assert await said.get() == "w is back."
        assert not alive([process])
        await worker.stop(timeout_s=0)
    segments = re.findall(r"^psm_\w+$", worker.log_path.read_text(), re.MULTILINE)
    assert len(segments) == 2
    assert not any((shared_memory.FOLDER / name).exists() for name in segments)


@pytest.fixture
def supervised(tmp_path, monkeypatch):
    """Builds a worker that exits on SIGUSR1. Each start first runs the code in `tmp_path/first`."""
    monkeypatch.setattr(liveness, "TICK_S", 0.02)
    monkeypatch.setattr(liveness, "MAX_IDLE_TICKS", 30)
    monkeypatch.setattr(local, "MAX_RESTART_DELAY_S", 0.1)
    (first := tmp_path / "first").touch()
    (python := tmp_path / "python").symlink_to(sys.executable)
    code = f"exec(open({str(first)!r}).read())\n{FAILING_WORKER}"
    command = [str(python), "-c", code, "sys.exit(3)"]
    return lambda say: local.LocalWorker("w", command, Share(), "key", tmp_path / "log", say)


@pytest.mark.parametrize("fault", ["stopped by a signal", "could not be started"])
async def test_a_restart_that_fails_is_tried_again(fault, supervised, tmp_path):
    said = asyncio.Queue()
    worker, others = supervised(said.put_nowait), psutil.Process().children()
    async with asyncio.timeout(60), local.running([worker]):
        [process] = (child for child in psutil.Process().children() if child not in others)
        (tmp_path / "first").write_text("import signal; signal.raise_signal(signal.SIGSTOP)")
        if fault == "could not be started":
            (tmp_path / "python").unlink()
        process.send_signal(signal.SIGUSR1)
        assert "exited with status 3" in await said.get()
        assert fault in await said.get()
        (tmp_path / "first").write_text("")
        (tmp_path / "python").unlink(missing_ok=True)
        (tmp_path / "python").symlink_to(sys.executable)
        while await said.get() != "w is back.":
            pass
        await worker.stop(timeout_s=0)


async def test_a_start_may_wait_for_long_as_for_a_download(supervised, tmp_path):
    (tmp_path / "first").write_text("import time; time.sleep(1.5)")
    async with asyncio.timeout(60), local.running([worker := supervised(print)]):
        await worker.stop(timeout_s=0)


async def test_a_worker_is_restarted_although_the_supervisors_own_log_is_on_a_full_disk(
    supervised, monkeypatch
):
    worker, others = supervised(say_on_stderr), psutil.Process().children()
    async with asyncio.timeout(60), local.running([worker]):
        [process] = (child for child in psutil.Process().children() if child not in others)
        with Path("/dev/full").open("wb", 0) as full, monkeypatch.context() as patch:
            patch.setattr(sys, "stderr", io.TextIOWrapper(full, write_through=True))
            process.send_signal(signal.SIGUSR1)
            while worker.log_path.read_text().count("psm_") < 2:
                await asyncio.sleep(0.05)
        await worker.stop(timeout_s=0)

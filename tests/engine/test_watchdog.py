"""A real worker with no supervisor, whose engine core dies while calls wait for it."""

import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import urlsplit

import psutil
import pytest

from testkit.ray_nodes import alive, family, kill
from testkit.servers import CODA, running
from tests.cli.test_serve import call, eventually

SMALL = "--dram=4MiB", "--block-size=32", "--max-model-len=512", "--kv-cache-memory-bytes=1000000"


@pytest.mark.live
@pytest.mark.slow
def test_the_worker_exits_when_its_engine_dies_whatever_was_waiting(tiny_model):
    with running(*CODA, "worker", tiny_model, *SMALL) as worker, ThreadPoolExecutor(4) as threads:
        front = psutil.Process(worker.process.pid)
        processes = family(front)
        [lock] = (Path(file.path) for file in front.open_files() if file.path.endswith(".lock"))
        [core] = (p for p in processes if "EngineCore" in " ".join(p.cmdline()))
        try:
            core.send_signal(signal.SIGSTOP)
            waiting = [
                threads.submit(call, worker.url + path, body)
                for path, body in (
                    ("/coda/snapshot", None),
                    ("/coda/round-ends", []),
                    ("/health_generate?timeout_s=600", None),
                    ("/v1/completions", {"prompt": "w5"}),
                )
            ]
            with socket.create_connection(("127.0.0.1", urlsplit(worker.url).port)) as stalled:
                head = b"POST /v1/completions HTTP/1.1\r\nHost: a\r\nContent-Length: 9\r\n\r\n"
                stalled.sendall(head + b"{")
                time.sleep(1)
                core.kill()
                worker.process.wait(90)
        finally:
            kill(front)
        assert [answer.result()[0] // 100 for answer in waiting] == [5] * 4
        assert not list(lock.parent.glob(f"{lock.stem}*"))
        eventually(lambda: not alive(processes))

"""Coda's commands as child processes, for tests and benchmarks."""

import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

CODA = [sys.executable, "-m", "coda.cli"]
START_TIMEOUT_S = 600


@dataclass
class Server:
    process: subprocess.Popen[bytes]
    url: str
    log: Path
    start_s: float = 0

    def output(self) -> str:
        return self.log.read_text()


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


@contextmanager
def running(
    *command: object, env: dict[str, str] | None = None, cwd: Path | None = None
) -> Iterator[Server]:
    """Runs `command --port N` until it is healthy. Leaving is Ctrl-C."""
    port, started = free_port(), time.monotonic()
    with tempfile.NamedTemporaryFile() as log:
        words = [*map(str, command), "--port", str(port)]
        process = subprocess.Popen(words, stdout=log, stderr=subprocess.STDOUT, env=env, cwd=cwd)
        server = Server(process, f"http://127.0.0.1:{port}", Path(log.name))
        try:
            while not _is_healthy(server.url):
                if process.poll() is not None or time.monotonic() - started > START_TIMEOUT_S:
                    raise RuntimeError(f"{words} did not start:\n{server.output()[-4000:]}")
                time.sleep(0.2)
            server.start_s = time.monotonic() - started
            yield server
        finally:
            process.send_signal(signal.SIGINT)
            with suppress(subprocess.TimeoutExpired):
                process.wait(90)
            process.kill()


def _is_healthy(url: str) -> bool:
    with suppress(OSError), urllib.request.urlopen(f"{url}/health", timeout=5):
        return True
    return False

"""Workers as child processes on this host: started, watched, restarted and stopped."""

import asyncio
import math
import os
import re
import signal
import socket
import subprocess
import time
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import aiohttp
import psutil

from coda import liveness
from coda.errors import UserError
from coda.fleet import shared_memory
from coda.fleet.devices import Share
from coda.settings import home
from coda.wire import LOG_MARK, WORKER_KEY_VARIABLE

SUPERVISED_VARIABLE = "CODA_SUPERVISED"
"""Tells a worker to stop when its standard input closes, as it does when its supervisor dies."""
STOP_TIMEOUT_S = 10
MAX_RESTART_DELAY_S = 60
MAX_SILENCE_S = 600
"""How long a worker that is computing may leave `/health` unanswered."""
LAST_WORDS_S = 2
"""How long a worker whose engine has died gets to fail its requests and to log the cause."""
MAX_LOG_BYTES = 64 << 20
"""A longer log moves to NAME.1, replacing the one there."""

_OUR_ERROR = re.compile(r"(?:^coda|UserError): (.+)")
_ERROR = re.compile(r"(?:^|[)\]] )[\w.]*(?:Error|Exception): (.+)|Value error, (.+?)(?: \[type=|$)")
_NOT_A_CAUSE = re.compile(r"initialization failed|validation errors? for|See root cause")


class LocalWorker:
    """Supervises one worker. Its address stays the same across restarts."""

    def __init__(
        self,
        name: str,
        command: Sequence[str],
        share: Share,
        key: str,
        log_path: Path,
        say: Callable[[str], None],
        verbose: bool = False,
        host: str = "127.0.0.1",
    ) -> None:
        self.name, self.log_path = name, log_path
        self._share, self._key, self._say, self._verbose = share, key, say, verbose
        # Bound but not listening: the worker can bind it too, and nothing else is given the port.
        is_ipv6 = ":" in host
        self._reservation = socket.socket(socket.AF_INET6 if is_ipv6 else socket.AF_INET)
        self._reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self._reservation.bind((host, 0))
        port = self._reservation.getsockname()[1]
        self.url = f"http://[{host}]:{port}" if is_ipv6 else f"http://{host}:{port}"
        self._command = [*command, *share.flags, "--host", host, "--port", str(port)]
        self._process: asyncio.subprocess.Process | None = None
        self._reader: asyncio.Task[None] | None = None
        self._recent_lines: deque[str] = deque(maxlen=1000)
        self._is_to_restart = False

    async def start(self) -> None:
        """Start the worker and wait until it serves. If it fails first, raise a `UserError`."""
        self._recent_lines.clear()
        self._is_to_restart = False
        try:
            self._process = process = await self._spawn()
        except (OSError, subprocess.SubprocessError) as error:
            raise UserError(f"The worker's process could not be started: {error}") from None
        self._reader = asyncio.create_task(self._copy_log(process))
        starting = asyncio.create_task(self._wait_until_serving())
        try:  # A start has no time limit, and may be idle while it waits for a download.
            fault = await liveness.watch(starting, [process.pid], math.inf, may_idle=True)
        finally:
            starting.cancel()
        if not fault and process.returncode is None:
            return
        await self.stop(timeout_s=0)
        cause = fault and f"The worker {fault} while starting."
        cause = cause or failure_cause(self._recent_lines, process.returncode)
        raise UserError(f"{cause}\nLog: {self.log_path}")

    async def keep_running(self) -> None:
        """Replace the worker whenever it exits or can no longer serve. Call it after `start`."""
        while True:
            fault = await self._wait_for_fault()
            self._say(f"{self.name} {fault}; restarting. Log: {self.log_path}")
            await self.stop(STOP_TIMEOUT_S if self._is_to_restart else 0)
            delay_s = 0.0
            while True:
                try:
                    await self.start()
                    break
                except UserError as error:
                    self._say(f"{self.name}: {error}")
                await asyncio.sleep(delay_s := next_delay(delay_s))
            self._say(f"{self.name} is back.")

    def restart(self) -> None:
        """Have `keep_running` stop the worker and start it again."""
        self._is_to_restart = True

    async def stop(self, timeout_s: float = STOP_TIMEOUT_S) -> None:
        """End the worker and whatever it started, and free its shared memory."""
        if self._process is None or self._reader is None:
            return
        with suppress(ProcessLookupError):
            self._process.terminate()
        await self._exit_status(timeout_s)
        _kill_group(self._process.pid)
        await asyncio.wait([self._reader], timeout=STOP_TIMEOUT_S)
        assert self._process.stdin is not None
        self._process.stdin.close()
        self._reader = None
        shared_memory.sweep()

    def close(self) -> None:
        self._reservation.close()

    async def _spawn(self) -> asyncio.subprocess.Process:
        cores = self._share.cores
        return await asyncio.create_subprocess_exec(
            *self._command,
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.STDOUT,
            env={
                "VLLM_HOST_IP": "127.0.0.1",
                **os.environ,
                **self._share.environment,
                WORKER_KEY_VARIABLE: self._key,
                SUPERVISED_VARIABLE: "1",
                "PYTHONUNBUFFERED": "1",
            },
            start_new_session=True,  # Ctrl-C must reach only the supervisor, which drains first.
            preexec_fn=(lambda: os.sched_setaffinity(0, cores)) if cores else None,
        )

    async def _wait_until_serving(self) -> None:
        """It also returns if the worker exits."""
        while await self._ask_health() not in (200, None):
            await asyncio.sleep(0.2)

    async def _ask_health(self) -> int | None:
        """The HTTP status of `/health`, however long it takes. None once the worker has exited."""
        assert self._process is not None
        async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=5)) as http:
            while self._process.returncode is None:
                with suppress(aiohttp.ClientError, TimeoutError):
                    async with http.get(f"{self.url}/health") as response:
                        return response.status
                await asyncio.sleep(0.2)
        return None

    async def _wait_for_fault(self) -> str:
        """What is wrong with the worker, as a verb phrase. It watches its own engine core."""
        assert self._process is not None
        while (status := await self._exit_status(liveness.TICK_S)) is None:
            if self._is_to_restart:
                return "was told to stop"
            health = asyncio.create_task(self._ask_health())
            try:
                if fault := await liveness.watch(health, [self._process.pid], MAX_SILENCE_S):
                    return fault
            finally:
                health.cancel()
            if health.result() == 503:
                await self._exit_status(LAST_WORDS_S)
                return "has lost its engine"
        return f"exited with status {status}"

    async def _exit_status(self, timeout_s: float) -> int | None:
        """None if it still runs. `Process.wait` would also wait for its children's pipes."""
        assert self._process is not None
        deadline = time.monotonic() + timeout_s
        while self._process.returncode is None and time.monotonic() < deadline:
            await asyncio.sleep(0.1)
        return self._process.returncode

    async def _copy_log(self, process: asyncio.subprocess.Process) -> None:
        assert process.stdout is not None
        rest = b""
        while data := await process.stdout.read(1 << 16):
            with suppress(OSError):  # A full disk must not block the worker on its pipe.
                if self.log_path.exists() and self.log_path.stat().st_size > MAX_LOG_BYTES:
                    self.log_path.replace(f"{self.log_path}.1")
                with self.log_path.open("ab") as log:
                    log.write(data)
            *lines, rest = (rest[-(1 << 16) :] + data).split(b"\n")
            for line in (line.decode(errors="replace") for line in lines):
                self._recent_lines.append(line)
                if self._verbose:
                    self._say(f"{self.name}: {line}")
                elif LOG_MARK in line:
                    self._say(f"{self.name}:{line.partition(LOG_MARK)[2]}")


def _kill_group(group: int) -> None:
    """Kill a worker's processes, orphans included. They are stopped first, so none can fork."""

    def is_member(process: psutil.Process) -> bool:
        with suppress(ProcessLookupError):
            return os.getpgid(process.pid) == group
        return False

    with suppress(ProcessLookupError):
        os.killpg(group, signal.SIGSTOP)
        liveness.kill(filter(is_member, psutil.process_iter()))
        os.killpg(group, signal.SIGCONT)


async def cancel(*tasks: asyncio.Future) -> None:
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


def next_delay(delay_s: float) -> float:
    return min(2 * delay_s + 1, MAX_RESTART_DELAY_S)


def log_folder() -> Path:
    folder = home() / "logs"
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"Cannot create {folder}: {error.strerror}. Set CODA_HOME.") from None
    return folder


def stop_with_supervisor() -> None:
    """Called in a worker: once its supervisor has died, do what `LocalWorker.stop` would have done.

    A forked process waits for standard input to close, so that it can also clean up after a worker
    that hangs or is killed. Ray kills an actor's children but not its grandchildren, so without
    this the engine core would go on holding its GPUs.
    """
    worker = os.getpid()
    if os.fork():
        return

    def wait_for_exit() -> None:
        deadline = time.monotonic() + STOP_TIMEOUT_S
        while os.getppid() == worker and time.monotonic() < deadline:
            time.sleep(0.1)

    try:
        os.closerange(1, 3)
        while os.read(0, 1024):
            pass
        with suppress(ProcessLookupError):
            os.kill(worker, signal.SIGTERM)  # The id is not reused while we are in its group.
        wait_for_exit()
        os.setpgid(0, 0)
        _kill_group(worker)
        wait_for_exit()
        shared_memory.sweep()
    finally:
        os._exit(0)


def failure_cause(lines: Iterable[str], status: int | None) -> str:
    """Why a start failed: Coda's own message, or else the last error that names a cause."""
    lines = list(lines)
    if ours := next(filter(None, map(_OUR_ERROR.search, lines)), None):
        return ours[1]
    causes = [
        m[1] or m[2] for m in map(_ERROR.search, lines) if m and not _NOT_A_CAUSE.search(m[0])
    ]
    if causes:
        return f"vLLM could not start: {causes[-1][:600]}"
    if status == -signal.SIGKILL or any(re.search(r"Failed core proc.*-9", line) for line in lines):
        return "The worker was killed while starting, most likely for lack of memory."
    return f"The worker exited with status {status} while starting."


@asynccontextmanager
async def running(workers: Sequence[LocalWorker]) -> AsyncIterator[None]:
    """Start the workers, keep them serving inside the block, and stop them however it ends."""
    tasks = [asyncio.create_task(worker.start()) for worker in workers]
    try:
        await asyncio.gather(*tasks)
        tasks = [asyncio.create_task(worker.keep_running()) for worker in workers]
        yield
    finally:
        await cancel(*tasks)
        await asyncio.gather(*(worker.stop() for worker in workers))
        for worker in workers:
            worker.close()

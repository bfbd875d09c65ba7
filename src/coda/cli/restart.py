"""`coda restart`: restarts a fleet's workers one at a time, each after it has been drained."""

import shlex
import subprocess
import time
from collections.abc import Callable
from typing import Annotated
from urllib.parse import quote, urlsplit

import msgspec
from typer import Option

from coda.cli import remote
from coda.errors import UserError
from coda.fleet import RESTART_PATH
from coda.wire import ADMIN_KEY_VARIABLE, DRAIN_PATH, DrainStatus

POLL_S = 0.2


def restart(
    url: Annotated[str, Option(help="The gateway's address.")] = "http://127.0.0.1:8000",
    command: Annotated[
        str | None,
        Option(
            "--exec",
            metavar="COMMAND",
            help="Restarts one worker. {host}, {port} and {url} in it stand for the worker's. "
            "Workers that `coda serve` started need none.",
        ),
    ] = None,
    timeout: Annotated[
        float, Option(min=0, help="Seconds for a worker to drain, and again to come back.")
    ] = 1800,
) -> None:
    """Restart each worker in turn. Its requests finish, and its sessions keep their KV."""
    gateway = _Gateway(url.rstrip("/").removesuffix("/v1"), timeout)
    words = None if command is None else _split(command)
    workers = gateway.workers()
    if words is None and not gateway.supervises():
        raise UserError(
            "This gateway did not start its workers. Say how to restart one, like "
            "--exec 'ssh {host} sudo systemctl restart coda-worker'."
        )
    for name in workers:
        if (worker := gateway.workers().get(name)) is None or worker.draining:
            print(f"{name}: left alone, as it was drained or removed.", flush=True)
            continue
        if worker.is_last:
            raise UserError(
                f"{name} is the only worker in service for its model, so requests would fail "
                "while it restarts. Add a worker first."
            )
        print(f"{name}: draining.", flush=True)
        gateway.call("POST", DRAIN_PATH, name)
        drained = gateway.wait(name, lambda now: now.done, "drained")
        num_sessions = drained.handed_over - worker.handed_over
        print(f"{name}: restarting. Sessions handed over: {num_sessions}.", flush=True)
        if words is None:
            gateway.call("POST", RESTART_PATH, name)
        else:
            _run(words, name)
        gateway.wait_for_return(drained)
        gateway.call("DELETE", DRAIN_PATH, name)
        print(f"{name}: back in service.", flush=True)


class _Gateway:
    def __init__(self, url: str, timeout_s: float) -> None:
        self._url, self._key, self._timeout_s = url, remote.admin_key(), timeout_s

    def call(self, method: str, path: str, worker: str = "") -> bytes:
        query = worker and f"?worker={quote(worker, safe='')}"
        status, answer = remote.call(self._url, f"{method} {path}{query}", self._key)
        if status >= 300:
            advice = {
                401: f"{ADMIN_KEY_VARIABLE} must be the key that it was started with.",
                403: f"It must be started with {ADMIN_KEY_VARIABLE}, and this must be that key.",
                405: "It is an earlier Coda. Restart the gateway on this release first.",
            }.get(status, f"It cannot do {method} {path} {worker}".strip() + ".")
            raise UserError(f"{self._url} answered HTTP {status}. {advice}")
        return answer

    def supervises(self) -> bool:
        """Only then does it have the route, which refuses this method."""
        return remote.call(self._url, f"GET {RESTART_PATH}", self._key)[0] == 405

    def workers(self) -> dict[str, DrainStatus]:
        try:
            listed = msgspec.json.decode(self.call("GET", DRAIN_PATH), type=list[DrainStatus])
        except (msgspec.DecodeError, ValueError, RecursionError):
            raise UserError(f"{self._url} is not a Coda gateway. Check --url.") from None
        return {status.worker: status for status in listed}

    def wait(self, name: str, holds: Callable[[DrainStatus], bool], what: str) -> DrainStatus:
        deadline = time.monotonic() + self._timeout_s
        while True:
            if (worker := self.workers().get(name)) is None:
                raise UserError(f"{name} has left the gateway's list, so the restart stops here.")
            if not worker.draining:
                raise UserError(f"Someone has put {name} back, so the restart stops here.")
            if holds(worker):
                return worker
            if time.monotonic() >= deadline:
                raise UserError(f"{name} has not {what} in {self._timeout_s:g} s. {_stays(name)}")
            time.sleep(POLL_S)

    def wait_for_return(self, before: DrainStatus) -> None:
        self.wait(before.worker, lambda now: now.healthy and now.epoch > before.epoch, "come back")


def _split(command: str) -> list[str]:
    try:
        if words := shlex.split(command):
            return words
    except ValueError as error:
        raise UserError(f"--exec is not a command: {error}.") from None
    raise UserError("--exec is empty. Give the command that restarts one worker.")


def _run(words: list[str], url: str) -> None:
    """No shell reads the command, so a worker's name is never more than part of a word."""
    parts = urlsplit(url)
    for name, value in {"url": url, "host": parts.hostname, "port": parts.port}.items():
        words = [word.replace(f"{{{name}}}", str(value or "")) for word in words]
    try:
        status = subprocess.run(words, check=False).returncode
    except OSError as error:
        raise UserError(f"Cannot run {words[0]}: {error.strerror}. {_stays(url)}") from None
    if status:
        raise UserError(f"`{shlex.join(words)}` ended with status {status}. {_stays(url)}")


def _stays(name: str) -> str:
    return f"It stays drained until you put it back, with DELETE {DRAIN_PATH}?worker={name}."

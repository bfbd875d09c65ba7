"""Whether the GPU kernel may serve here: a stored verdict, or a check in a process of its own.

A check needs memory and a quiet card, and vLLM sizes its KV cache by what it finds free. So two
file locks keep checks and starting workers apart. A check holds both alone. A worker shares the
host's while it takes its first reading of the memory, when it does not yet know its card, and the
card's from its own check until it is warm.
"""

import fcntl
import hashlib
import signal
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from enum import StrEnum
from pathlib import Path
from typing import Literal

import msgspec

from coda.errors import UserError
from coda.files import write_whole
from coda.settings import home

LIMIT_S = 55
"""For a check, from the start of its process."""
MAX_WAIT_S = 120
"""For other workers to finish their checks, or their start on the same card."""
HOST = "host"
_POLL_S = 0.1
_MAX_BYTES = 1 << 20
_PACKAGE = Path(__file__).parents[2]
_SOURCES = ("kernels/gpu/*.py", "engine/attention/gpu.py", "engine/attention/trial*.py")


class Outcome(StrEnum):
    PASSED = "passed"
    SLOWER = "slower"
    FAILED = "failed"
    """The kernel gave wrong output, raised an error, crashed or hung."""
    UNFINISHED = "unfinished"
    """Something else went wrong. This is not stored, so the next start checks again."""


class Verdict(msgspec.Struct, frozen=True):
    outcome: Outcome
    detail: str
    """What the kernel or the check did, as a verb phrase."""
    relative_time: dict[str, float] = {}
    """By kind of step, the kernel's time over that of vLLM's backend."""


class _Stored(msgspec.Struct):
    format: Literal["coda-kernel-verdict"]
    version: Literal[1]
    facts: dict[str, str]
    verdict: Verdict


def source_digest() -> str:
    files = sorted(file for pattern in _SOURCES for file in _PACKAGE.glob(pattern))
    return hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest()[:16]


def path_for(facts: dict[str, str]) -> Path:
    """`facts` are all that a verdict depends on."""
    digest = hashlib.sha256(msgspec.json.encode(facts, order="sorted")).hexdigest()
    return _folder() / f"v1-{digest[:16]}.json"


def stored(facts: dict[str, str]) -> Verdict | None:
    """A file that is damaged, or of other facts or another version, counts as none."""
    try:
        with path_for(facts).open("rb") as file:
            text = file.read(_MAX_BYTES).decode("utf-8-sig")
        found = msgspec.json.decode(text, type=_Stored)
    except (OSError, ValueError, RecursionError, msgspec.MsgspecError):
        return None
    return found.verdict if found.facts == facts else None


def obtain(facts: dict[str, str], card: str, check: Callable[[Path], Verdict]) -> Verdict:
    """The stored verdict, or else what `check` finds, given the path of its log.

    Of several workers that need the same verdict, one checks while the others wait for it.
    """
    deadline, path = time.monotonic() + MAX_WAIT_S, path_for(facts)
    try:
        while (verdict := stored(facts)) is None:
            with _locked([card, HOST], fcntl.LOCK_EX) as is_alone:
                if is_alone and stored(facts) is None:
                    verdict = check(path.with_suffix(".log"))
                    if verdict.outcome != Outcome.UNFINISHED:
                        record = _Stored("coda-kernel-verdict", 1, facts, verdict)
                        write_whole(path, msgspec.json.format(msgspec.json.encode(record)))
                    break
            if time.monotonic() > deadline:
                return Verdict(Outcome.UNFINISHED, f"waited {MAX_WAIT_S} s for other workers")
            time.sleep(_POLL_S)
    except (OSError, UserError) as error:
        return verdict or Verdict(Outcome.UNFINISHED, f"could not run: {error}")
    return verdict


@contextmanager
def without_checks(name: str) -> Iterator[None]:
    """Wait for a check that is running on `HOST`, or on the card of this name, and bar new ones."""
    deadline = time.monotonic() + MAX_WAIT_S
    with ExitStack() as held:
        with suppress(OSError):  # Where no lock can be made, no check runs either.
            while not held.enter_context(_locked([name], fcntl.LOCK_SH)):
                held.close()
                if time.monotonic() > deadline:
                    break
                time.sleep(_POLL_S)
        yield


def run_check(command: Sequence[str], request: bytes, log: Path) -> Verdict:
    """Run a check, which reads `request` and is given a file to `report` to as its last argument.

    As it goes, the check reports the verdict that would hold if it died at that point. It ends
    itself with SIGALRM if the kernel hangs.
    """
    progress, given = log.with_suffix(".progress"), log.with_suffix(".request")
    report(progress, Verdict(Outcome.UNFINISHED, "could not start"))
    write_whole(given, request)
    with given.open("rb") as stdin, log.open("wb") as output:
        given.unlink()
        process = subprocess.Popen(
            [*command, str(progress)], stdin=stdin, stdout=output, stderr=output
        )
    try:
        code = process.wait(LIMIT_S)
        verdict = msgspec.json.decode(progress.read_bytes(), type=Verdict)
    except subprocess.TimeoutExpired:
        return Verdict(Outcome.UNFINISHED, f"took more than {LIMIT_S} s")
    finally:
        process.kill()
        with suppress(subprocess.TimeoutExpired):  # A process can be stuck in the driver.
            process.wait(3)
        progress.unlink(missing_ok=True)
    if code in (-signal.SIGKILL, -signal.SIGTERM, -signal.SIGINT):
        return Verdict(Outcome.UNFINISHED, f"was ended by {signal.Signals(-code).name}")
    if code == -signal.SIGALRM and verdict.outcome == Outcome.FAILED:
        return Verdict(Outcome.FAILED, "hung")
    return verdict


def report(progress: Path, verdict: Verdict) -> None:
    write_whole(progress, msgspec.json.encode(verdict))


def _folder() -> Path:
    return home() / "verdicts"


@contextmanager
def _locked(names: Sequence[str], kind: int) -> Iterator[bool]:
    """Whether all the locks could be had at once. They end with the block, or with the process."""
    _folder().mkdir(parents=True, exist_ok=True)
    with ExitStack() as held:
        has_all = True
        try:
            for name in names:
                file = held.enter_context((_folder() / f"{name}.lock").open("a+"))
                fcntl.flock(file, kind | fcntl.LOCK_NB)
                held.callback(fcntl.flock, file, fcntl.LOCK_UN)  # A fork would keep it open.
        except BlockingIOError:
            has_all = False
        yield has_all

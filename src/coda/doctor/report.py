"""What the doctor has found. `--json` prints a `Report`."""

from collections.abc import Callable
from enum import StrEnum

import msgspec


class Result(StrEnum):
    OK = "ok"
    FAILED = "failed"
    SKIPPED = "skipped"
    WARNING = "warning"
    """The output is right, but something costs time."""


class Check(msgspec.Struct, frozen=True):
    name: str
    result: Result
    detail: str = ""


class Report(msgspec.Struct):
    version: int = 1
    ok: bool = True
    versions: dict[str, str] = {}
    checks: list[Check] = []
    active: dict[str, str] = {}
    """By mechanism, what was in force."""
    notes: list[str] = []
    """What fell back, in the worker's own words."""
    vouched: list[str] = []
    """On an untested release of vLLM, the parts that may now run."""


class Findings:
    """Fills a report, and tells of each check as it ends."""

    def __init__(self, on_check: Callable[[Check], None]) -> None:
        self.report, self._on_check = Report(), on_check

    def add(self, name: str, is_ok: bool, detail: str = "") -> None:
        self._record(Check(name, Result.OK if is_ok else Result.FAILED, detail))

    def skip(self, name: str, why: str) -> None:
        self._record(Check(name, Result.SKIPPED, why))

    def warn(self, name: str, detail: str) -> None:
        self._record(Check(name, Result.WARNING, detail))

    def note(self, line: str) -> None:
        if line not in self.report.notes:
            self.report.notes.append(line)

    def _record(self, check: Check) -> None:
        self.report.checks.append(check)
        self.report.ok &= check.result is not Result.FAILED
        self._on_check(check)

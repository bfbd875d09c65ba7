"""The check's report, and each stage's part of it."""

from enum import StrEnum
from pathlib import Path
from typing import Any

import msgspec

from coda.doctor.report import Check


class Result(StrEnum):
    OK = "ok"
    FAILED = "failed"
    TIMED_OUT = "timed out"
    SKIPPED = "skipped"
    """The stage does not apply to this host."""
    NOT_RUN = "not run"
    """It has not ended yet, or the check was interrupted or ran out of time before it."""


class Observations(msgspec.Struct):
    """What a stage's process has found. It stores them as it goes, so they outlive a crash."""

    checks: list[Check] = []
    figures: dict[str, Any] = {}
    stand_ins: list[str] = []


class StageReport(Observations, kw_only=True):
    name: str
    result: Result = Result.NOT_RUN
    detail: str = ""
    seconds: float = 0
    log_tail: str = ""
    """Only of a stage that did not pass."""


class Report(msgspec.Struct, kw_only=True):
    format: str = "coda-gpu-check"
    version: int = 1
    ok: bool = False
    """Every stage in `stages` has passed, or does not apply to this host."""
    card: str | None
    versions: dict[str, str]
    stand_ins: list[str]
    """Each way in which this run differs from serving with Coda's locked versions."""
    seconds: float = 0
    stages: list[StageReport] = []


def write(value: object, path: Path) -> None:
    """Replaces the file in one step, so that a kill never leaves half of it."""
    partial = path.with_name(f".{path.name}.partial")
    partial.write_bytes(msgspec.json.format(msgspec.json.encode(value)) + b"\n")
    partial.replace(path)

"""Runs stages, each in its own process and under a time limit, and keeps the report current."""

import subprocess
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from math import inf
from pathlib import Path

import msgspec
import psutil

from gpu_check.report import Observations, Report, Result, StageReport, write

POLL_S = 0.25
LOG_TAIL_BYTES = 6000


@dataclass(frozen=True, kw_only=True)
class Stage:
    name: str
    command: Sequence[str]
    """It stores its `Observations` at `observations_path`."""
    limit_s: float
    after: Sequence[str] = ()
    """Stages that must have ended first, with any result."""
    is_exclusive: bool = False
    """It measures time or the card's free memory, so nothing may run beside it."""
    skip_reason: str = ""


def observations_path(folder: Path, name: str) -> Path:
    return folder / f"{name}.observations.json"


def log_path(folder: Path, name: str) -> Path:
    return folder / f"{name}.log"


class _Running:
    def __init__(self, stage: Stage, folder: Path, limit_s: float) -> None:
        self.stage, self._limit_s, self._started = stage, limit_s, time.monotonic()
        self._log = log_path(folder, stage.name)
        self._observations = observations_path(folder, stage.name)
        self._observations.unlink(missing_ok=True)
        self._log.unlink(missing_ok=True)
        with self._log.open("ab") as log:  # The stage's servers append to it too.
            self._process = psutil.Popen(
                stage.command, stdin=subprocess.DEVNULL, stdout=log, stderr=subprocess.STDOUT
            )
        self._family: set[psutil.Process] = {self._process}

    def has_ended(self) -> bool:
        self._note_family()
        return self._process.poll() is not None or self._seconds() > self._limit_s

    def finish(self) -> StageReport:
        """Kills what is left of the stage, so that no engine keeps the card's memory."""
        status = self._process.poll()
        self._note_family()
        for process in self._family:
            with suppress(psutil.Error):
                process.kill()
        self._process.wait()

        found = Observations()
        with suppress(FileNotFoundError):
            found = msgspec.json.decode(self._observations.read_bytes(), type=Observations)
        result, detail = self._verdict(status, found)
        tail = b"" if result is Result.OK else self._log.read_bytes()[-LOG_TAIL_BYTES:]
        return StageReport(
            **msgspec.structs.asdict(found),
            name=self.stage.name,
            result=result,
            detail=detail,
            seconds=round(self._seconds(), 1),
            log_tail=tail.decode(errors="replace"),
        )

    def _verdict(self, status: int | None, found: Observations) -> tuple[Result, str]:
        passed, failed, skipped = (
            [check.name for check in found.checks if check.result == result]
            for result in ("ok", "failed", "skipped")
        )
        if status is None:
            return Result.TIMED_OUT, f"It was stopped after {self._limit_s:.0f} s."
        if failed:
            return Result.FAILED, f"Failed: {'; '.join(failed)}."
        if status:
            return Result.FAILED, f"It exited with status {status}."
        if not passed:
            return Result.FAILED, "It checked nothing."
        return Result.OK, f"{len(passed)} passed." + bool(
            skipped
        ) * f" Skipped: {'; '.join(skipped)}."

    def _note_family(self) -> None:
        """Servers start sessions of their own, and cannot be found once the stage has crashed."""
        with suppress(psutil.Error):
            self._family.update(self._process.children(recursive=True))

    def _seconds(self) -> float:
        return time.monotonic() - self._started


def run(
    stages: Sequence[Stage],
    report: Report,
    *,
    report_path: Path,
    folder: Path,
    jobs: int = 1,
    budget_s: float = inf,
    on_end: Callable[[StageReport], None] = lambda stage: None,
) -> None:
    """Starts the stages in their order, up to `jobs` at a time, and stops after `budget_s`."""
    started = time.monotonic()
    entries = {stage.name: StageReport(name=stage.name) for stage in stages}
    waiting, running = list(stages), list[_Running]()

    def store() -> None:
        report.stages = list(entries.values())
        report.ok = all(entry.result in (Result.OK, Result.SKIPPED) for entry in report.stages)
        theirs = (line for entry in report.stages for line in entry.stand_ins)
        report.stand_ins = list(dict.fromkeys([*report.stand_ins, *theirs]))
        report.seconds = round(time.monotonic() - started, 1)
        write(report, report_path)

    def end(entry: StageReport) -> None:
        entries[entry.name] = entry
        store()
        on_end(entry)

    store()
    try:
        while waiting or running:
            for job in [job for job in running if job.has_ended()]:
                running.remove(job)
                end(job.finish())
            while stage := _next(waiting, [job.stage for job in running], jobs):
                waiting.remove(stage)
                left_s = budget_s - (time.monotonic() - started)
                if stage.skip_reason:
                    end(
                        StageReport(
                            name=stage.name, result=Result.SKIPPED, detail=stage.skip_reason
                        )
                    )
                elif left_s <= 0:
                    end(StageReport(name=stage.name, detail="The check's time had run out."))
                else:
                    running.append(_Running(stage, folder, min(stage.limit_s, left_s)))
            time.sleep(POLL_S)
    finally:
        for job in running:
            stopped = {"result": Result.NOT_RUN, "detail": "The check was interrupted."}
            end(msgspec.structs.replace(job.finish(), **stopped))


def _next(waiting: Sequence[Stage], running: Sequence[Stage], jobs: int) -> Stage | None:
    """The first stage that can start now. An exclusive stage keeps its place in the order."""
    if len(running) >= jobs or any(stage.is_exclusive for stage in running):
        return None
    unfinished = {stage.name for stage in (*waiting, *running)}
    for stage in waiting:
        if stage.is_exclusive:
            return None if running else stage
        if unfinished.isdisjoint(stage.after):
            return stage
    return None

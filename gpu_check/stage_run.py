"""What a stage works with: its folder, the kind of host, and the record of what it finds."""

from pathlib import Path

from coda.doctor.report import Check, Findings
from coda.fleet import devices
from gpu_check.report import Observations, write
from gpu_check.runner import observations_path

NEEDS_CARD = "It needs a card."


class StageRun(Findings):
    """The doctor's `Findings`, stored at each change."""

    def __init__(self, name: str, folder: Path) -> None:
        super().__init__(self._on_checked)
        self.name, self.has_gpu = name, bool(devices.gpus())
        self.logs, self.work = folder / "logs", folder / "work"
        self._observations = Observations(figures={"notes": self.report.notes})

    def figure(self, name: str, value: object) -> None:
        self._observations.figures[name] = value
        self._store()

    def stand_in(self, line: str) -> None:
        self._observations.stand_ins.append(line)
        self._store()

    def add_on_card(self, name: str, is_ok: bool, detail: str) -> None:
        if self.has_gpu:
            self.add(name, is_ok, detail)
        else:
            self.skip(name, NEEDS_CARD)

    def _on_checked(self, check: Check) -> None:
        print(f"{check.result:<8} {check.name}: {check.detail}", flush=True)
        self._observations.checks.append(check)
        self._store()

    def _store(self) -> None:
        write(self._observations, observations_path(self.logs, self.name))

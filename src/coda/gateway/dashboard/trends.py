"""The fleet's figures over the last hour, and each worker's over the last few minutes."""

import time
from collections import deque
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from coda.gateway.reporting.scores import Scores, Tally
from coda.gateway.workers.worker import Worker

SAMPLE_S = 5
HISTORY_S = 3600
FLEET_WINDOW_S = 30
WORKER_WINDOW_S = 300


class Figures(NamedTuple):
    """The figures for a window that ends `at`. A field is None if there was nothing to measure."""

    at: float
    num_judged: int
    attainment: float | None
    output_tps: float
    ttft_p50_s: float | None
    ttft_p95_s: float | None


class _Window:
    """What a tally has gained in the last `span_s`, or in up to `step_s` more."""

    def __init__(self, tally: Tally, span_s: int, step_s: int) -> None:
        self._tally, self._step_s = tally, step_s
        self._marks = deque([(time.monotonic(), Tally())], maxlen=span_s // step_s + 1)

    def restart(self) -> None:
        self._marks.clear()
        self._marks.append((time.monotonic(), self._tally.copy()))

    def advance(self, now: float) -> None:
        if now - self._marks[-1][0] > self._step_s - SAMPLE_S / 2:
            self._marks.append((now, self._tally.copy()))

    def gain(self, now: float) -> tuple[Tally, float]:
        since, earlier = self._marks[0]
        return self._tally - earlier, now - since


def _figures(windows: Iterable[_Window], now: float) -> Figures:
    total, output_tps = Tally(), 0.0
    for window in windows:
        gain, span_s = window.gain(now)
        total += gain
        output_tps += gain.output_tokens / max(span_s, 1)
    num_judged = total.num_met + total.num_missed
    attainment = total.num_met / num_judged if num_judged else None
    return Figures(now, num_judged, attainment, output_tps, total.ttft_s(0.5), total.ttft_s(0.95))


class Trends:
    def __init__(self, scores: Scores, workers: Sequence[Worker]) -> None:
        self.history: deque[Figures] = deque(maxlen=HISTORY_S // SAMPLE_S)
        self._scores, self._workers = scores, workers
        self._fleet = _Window(scores.fleet, FLEET_WINDOW_S, SAMPLE_S)
        self._windows: dict[Worker, tuple[tuple[str, str] | None, _Window]] = {}

    def sample(self) -> None:
        """Call this every `SAMPLE_S`."""
        self._scores.catch_up()
        now = time.monotonic()
        self._fleet.advance(now)
        self.history.append(self.of_fleet(now))
        for worker in self._windows.keys() - self._workers:
            del self._windows[worker]
        for worker in self._workers:
            self._window(worker).advance(now)

    def of_fleet(self, now: float) -> Figures:
        return _figures([self._fleet], now)

    def of_workers(self, workers: Iterable[Worker], now: float) -> Figures:
        return _figures(map(self._window, workers), now)

    def _window(self, worker: Worker) -> _Window:
        """The window restarts when the preset or mode changes, so that it never mixes policies."""
        policy = worker.snapshot and (worker.snapshot.preset, worker.snapshot.mode)
        known, window = self._windows.get(worker, (None, None))
        if window is None:
            window = _Window(self._scores.of(worker).tally, WORKER_WINDOW_S, FLEET_WINDOW_S)
        elif policy and known and policy != known:
            window.restart()
        self._windows[worker] = policy or known, window
        return window

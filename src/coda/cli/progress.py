"""A progress bar on stderr that forked processes can advance, which rich's cannot."""

import multiprocessing
import shutil
import sys
import time

_WIDTH = 24


class ProgressBar:
    """On a terminal it is one line that is redrawn. Elsewhere each stage gets a line."""

    def __init__(self) -> None:
        self._done = multiprocessing.get_context("fork").Value("i", 0)
        self._label, self._from, self._until, self._num_runs = "", 0.0, 0.0, 1
        self._started_s, self._is_live = time.monotonic(), sys.stderr.isatty()

    def __enter__(self) -> "ProgressBar":
        return self

    def __exit__(self, *_: object) -> None:
        if self._is_live:
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)

    def begin(self, label: str, until: float, num_runs: int) -> None:
        self._label, self._from, self._until, self._num_runs = label, self._until, until, num_runs
        self._done.value = 0
        self._draw()

    def tick(self) -> None:
        with self._done.get_lock():
            self._done.value += 1
            if self._is_live:
                self._draw()

    def _draw(self) -> None:
        share = self._from + (self._until - self._from) * min(1, self._done.value / self._num_runs)
        bar, seconds = "#" * round(_WIDTH * share), time.monotonic() - self._started_s
        line = f"[{bar:-<{_WIDTH}}] {share:4.0%} {seconds:3.0f} s  {self._label}"
        if self._is_live:
            line = f"\r\x1b[K{line[: shutil.get_terminal_size().columns - 1]}"
        print(line, end="" if self._is_live else "\n", file=sys.stderr, flush=True)

"""What it costs to bring KV from another host, by the rates that earlier fetches have had."""

from statistics import median
from typing import NamedTuple

ASSUMED_BYTES_PER_MS = 1.25e6
"""10 Gbit/s, until a fetch has been timed. One that turns out too slow is abandoned."""
RETRY_MS = 30_000
"""After this long, a source that was slower than that, or did not answer, is tried again."""
MAX_SOURCES = 1024
GRACE_MS = 500
"""A fetch is not judged sooner. Its first bytes wait for two round trips and a copy."""
STALL_MS = 5_000
"""A fetch that has gained no chunk for this long is abandoned, whatever it would save."""


class _Timed(NamedTuple):
    num_bytes: float
    duration_ms: float
    at_ms: float

    @property
    def rate(self) -> float:
        return self.num_bytes / self.duration_ms


class LinkRates:
    """Bytes a millisecond, by source. Each fetch halves the weight of those before it."""

    def __init__(self) -> None:
        self._timed: dict[str, _Timed] = {}

    def observe(self, source: str, num_bytes: float, duration_ms: float, now_ms: float) -> None:
        self._forget_slow(now_ms)
        last = self._timed.pop(source, _Timed(0, 0, 0))
        self._timed[source] = _Timed(
            last.num_bytes / 2 + max(num_bytes, 1),
            last.duration_ms / 2 + max(duration_ms, 1),
            now_ms,
        )
        if len(self._timed) > MAX_SOURCES:
            del self._timed[next(iter(self._timed))]

    def note_silence(self, source: str, now_ms: float) -> None:
        """Nothing is fetched from the source for `RETRY_MS`."""
        self._timed.pop(source, None)
        self.observe(source, 0, RETRY_MS, now_ms)

    def of(self, source: str, now_ms: float) -> float:
        """One slow source says nothing against another."""
        typical, timed = self.typical(now_ms), self._timed.get(source)
        return timed.rate if timed else max(typical, ASSUMED_BYTES_PER_MS)

    def typical(self, now_ms: float) -> float:
        self._forget_slow(now_ms)
        return median([timed.rate for timed in self._timed.values()] or [ASSUMED_BYTES_PER_MS])

    def _forget_slow(self, now_ms: float) -> None:
        self._timed = {
            source: timed
            for source, timed in self._timed.items()
            if timed.rate >= ASSUMED_BYTES_PER_MS or now_ms - timed.at_ms < RETRY_MS
        }


class Progress(NamedTuple):
    """A fetch that has begun."""

    num_bytes: int
    done_bytes: int
    """Counting the batch that is on its way, which may be all but in."""
    elapsed_ms: float
    quiet_ms: float
    """The time since a chunk last arrived."""


def should_abandon(fetch: Progress, saving_ms: float, is_divisible: bool) -> bool:
    """Whether computing the rest is faster than waiting for it, at the rate so far.

    `saving_ms` is what the whole fetch saves. Where a context resumes only from a checkpoint at its
    end, the fetch is not divisible: the part that has arrived saves nothing by itself.
    """
    if fetch.quiet_ms >= STALL_MS:
        return True
    left_bytes = max(fetch.num_bytes - fetch.done_bytes, 1)
    at_stake_ms = saving_ms * (left_bytes / fetch.num_bytes if is_divisible else 1)
    left_ms = fetch.elapsed_ms * left_bytes / fetch.done_bytes
    return fetch.elapsed_ms >= GRACE_MS and left_ms > at_stake_ms

"""How much prefill a step may carry, so that the responses being decoded keep to their SLO."""

from collections.abc import Iterable
from dataclasses import dataclass
from math import inf
from typing import NamedTuple


class Stream(NamedTuple):
    """A response whose first token was on time."""

    num_tokens: int
    """Since its first."""
    elapsed_ms: float


@dataclass(frozen=True, slots=True)
class Pacing:
    """The SLO bounds a response's mean time between tokens, so fast steps save up for slow ones."""

    tbt_ms: float = 100
    credit_tokens: float = 5
    """A response may fall this far behind: nearly all have enough tokens left to catch up."""
    lost_tokens: float = 30
    """One this far behind is given up."""
    min_share: float = 0.2
    """Of `tbt_ms`, that prefill always gets."""
    pace: float = 0.9

    def prefill_ms(self, streams: Iterable[Stream]) -> float:
        tbt_ms = self.tbt_ms
        ahead_ms = (s.num_tokens * self.pace * tbt_ms - s.elapsed_ms for s in streams)
        least_ms = min((ms for ms in ahead_ms if ms > -self.lost_tokens * tbt_ms), default=inf)
        return max(least_ms + self.credit_tokens * tbt_ms, self.min_share * tbt_ms)

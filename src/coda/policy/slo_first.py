"""Admission beyond the paper: serve whoever can still meet the SLO, and starve no one.

Under overload somebody must wait. FIFO spreads the waiting evenly, so everybody misses the SLO.
Here it falls on requests that have missed already, for a bounded time each. Once such a request is
in, its session's next rounds are on time again, and keep their place through short tool calls.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

MEAN_WAIT_REQUESTS = 100
"""The mean wait follows about this many of the latest admissions."""
MAX_PATIENCE_MS = 185_000
"""Leaves time to gather memory and to prefill before clients resend, at 300 s."""


class Contender(NamedTuple):
    """A waiting request, whether it fits or not."""

    request_id: str
    wait_ms: float
    num_tokens: int
    num_blocks: int
    """That admitting it would take."""
    slack_ms: float
    """How much longer it can wait and still have its first token on time. Negative: it is late."""


@dataclass(slots=True)
class SloFirst:
    min_patience_ms: float
    patience_factor: float
    mean_wait_ms: float = 0
    mean_tokens: float = 0

    def patience_ms(self, c: Contender) -> float:
        """How long a late request yields to others.

        The mean wait is about the same in any order, so it tracks what FIFO would have cost. A
        context twice as long waits twice as long: it takes the room of two, and decodes as dearly.
        """
        size = c.num_tokens / (self.mean_tokens or c.num_tokens)
        patience_ms = self.min_patience_ms + self.patience_factor * self.mean_wait_ms * size
        return max(self.min_patience_ms, min(patience_ms, MAX_PATIENCE_MS))

    def choose(self, waiting: Sequence[Contender], usable: int, held: int) -> Contender | None:
        """`held` of the `usable` blocks are kept for sessions that are about to return."""
        if overdue := [c for c in waiting if c.wait_ms >= self.patience_ms(c)]:
            oldest = max(overdue, key=lambda c: c.wait_ms)  # Memory is saved up for it.
            return oldest if oldest.num_blocks <= usable else None
        on_time = [c for c in waiting if c.slack_ms >= 0]
        if fitting := [c for c in on_time if c.num_blocks <= usable]:
            return min(fitting, key=lambda c: c.slack_ms)
        spare = usable - held - sum(c.num_blocks for c in on_time)
        late = (c for c in waiting if c.num_blocks <= spare)
        return min(late, key=lambda c: c.num_blocks, default=None)

    def observe(self, wait_ms: float, num_tokens: int) -> None:
        """Call for each request that is admitted."""
        self.mean_wait_ms += (wait_ms - self.mean_wait_ms) / MEAN_WAIT_REQUESTS
        self.mean_tokens = self.mean_tokens or num_tokens
        self.mean_tokens += (num_tokens - self.mean_tokens) / MEAN_WAIT_REQUESTS

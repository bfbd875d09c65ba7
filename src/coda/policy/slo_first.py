"""Admission beyond the paper: serve whoever can still meet the SLO, and starve no one.

Under overload somebody must wait. FIFO spreads the waiting evenly, so everybody misses the SLO.
Here it falls on requests that have missed already, for a bounded time each. Once such a request is
in, its session's next rounds are on time again, and keep their place through short tool calls.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from math import inf
from typing import NamedTuple

from coda.costs.decode import DecodeCosts

MEAN_WAIT_REQUESTS = 100
"""The mean wait follows about this many of the latest admissions."""
MAX_PATIENCE_MS = 185_000
"""Leaves time to gather memory and to prefill before clients resend, at 300 s."""
MAX_HEADROOM_SHARE = 0.25
"""Of the running context. Where few contexts fit, room for one more would cost too much output."""
STEP_SHARE = 0.9
"""Of the SLO's time between tokens, what decoding may take. Others' prefills take the rest."""


class Room(NamedTuple):
    blocks: int
    """Of KV memory."""
    tokens: float = inf
    """Of context, before a decode step gets too slow."""


class Contender(NamedTuple):
    """A waiting request, whether it fits or not."""

    request_id: str
    wait_ms: float
    num_tokens: int
    num_blocks: int
    """That admitting it would take."""
    slack_ms: float
    """How much longer it can wait and still have its first token on time. Negative: it is late."""

    def fits(self, room: Room) -> bool:
        return self.num_blocks <= room.blocks and self.num_tokens <= room.tokens


def spare_context(costs: DecodeCosts, lengths: Sequence[int], slo_tbt_ms: float) -> float:
    """The longest context that could join `lengths` with a step still inside the SLO.

    There is no bound where a step's fixed cost takes over half of that time: holding requests back
    would then cost more output than the SLO is worth, or could not meet it at all.
    """
    step_ms = STEP_SHARE * slo_tbt_ms
    if not (lengths and costs.ms_per_context_token) or costs.rows(len(lengths)) > step_ms / 2:
        return inf
    spare_ms = step_ms - costs.rows(len(lengths) + 1) - costs.launch_ms(lengths)
    return spare_ms / costs.ms_per_context_token


@dataclass(slots=True)
class SloFirst:
    min_patience_ms: float
    patience_factor: float
    headroom: float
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

    def choose(
        self, waiting: Sequence[Contender], room: Room, held: Room, running_tokens: int
    ) -> Contender | None:
        """`held` of the `room` is kept for sessions that are about to return."""
        if overdue := [c for c in waiting if c.wait_ms >= self.patience_ms(c)]:
            oldest = max(overdue, key=lambda c: c.wait_ms)  # Memory is saved up for it.
            if oldest.wait_ms >= MAX_PATIENCE_MS:
                room = Room(room.blocks)
            return oldest if oldest.fits(room) else None
        on_time = [c for c in waiting if c.slack_ms >= 0]
        if fitting := [c for c in on_time if c.fits(room)]:
            return min(fitting, key=lambda c: c.slack_ms)
        blocks = room.blocks - sum(c.num_blocks for c in on_time)
        tokens = room.tokens - sum(c.num_tokens for c in on_time)
        # A late request that took the last room would make the next arrival late as well.
        kept = min(self.headroom * self.mean_tokens, MAX_HEADROOM_SHARE * running_tokens)

        def leaves_enough(c: Contender) -> bool:
            kept_blocks = max(held.blocks, int(kept * c.num_blocks / c.num_tokens))
            return c.fits(Room(blocks - kept_blocks, tokens - max(held.tokens, kept)))

        return min(filter(leaves_enough, waiting), key=lambda c: c.num_blocks, default=None)

    def observe(self, wait_ms: float, num_tokens: int) -> None:
        """Call for each request that is admitted."""
        self.mean_wait_ms += (wait_ms - self.mean_wait_ms) / MEAN_WAIT_REQUESTS
        self.mean_tokens = self.mean_tokens or num_tokens
        self.mean_tokens += (num_tokens - self.mean_tokens) / MEAN_WAIT_REQUESTS

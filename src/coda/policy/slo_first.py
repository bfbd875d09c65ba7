"""Admission beyond the paper: serve whoever can still meet the SLO, and starve no one.

Under overload somebody must wait. FIFO spreads the waiting evenly, so everybody misses the SLO.
Here it falls on requests that have missed already, for a bounded time each. Once such a request is
in, its session's next rounds are on time again, and keep their place through short tool calls.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import takewhile
from math import inf
from typing import NamedTuple

from coda.costs.decode import DecodeCosts
from coda.policy.reclaim import Session
from coda.settings import SloFirstOptions

MEAN_WAIT_REQUESTS = 100
"""The mean wait follows about this many of the latest admissions."""
MAX_PATIENCE_MS = 185_000
"""The longest that a request yields to others, all its pauses included. It leaves time to free
memory and to prefill before clients resend, at 300 s."""
URGENT_SHARE = 0.25
"""With this much of its time to the first token left, a request stops waiting for room."""
MAX_HEADROOM_SHARE = 0.25
"""The most headroom, as a share of the running context. More would cost too much output."""
STEP_SHARE = 0.9
"""The share of the SLO's time between tokens that decoding may take. Prefills take the rest."""


class Room(NamedTuple):
    blocks: int
    tokens: float = inf
    """The context that can be added before a decode step gets too slow for the SLO."""


class Contender(NamedTuple):
    """A waiting request, whether it fits or not."""

    request_id: str
    wait_ms: float
    """The time since it arrived, or was paused."""
    num_tokens: int
    num_blocks: int
    """The free blocks that admitting it would take."""
    allowed_ms: float
    """The SLO's time to its first token."""
    slack_ms: float
    """How much longer it can wait and still have its next token on time."""
    is_late: bool
    """Whether it missed its first token's deadline. A later token's can be made up for."""
    is_heavy: bool
    """Its user has many more requests here than the others."""

    @property
    def is_at_limit(self) -> bool:
        """Whether it has waited `MAX_PATIENCE_MS`, so that it yields to nothing any more."""
        return _until_limit_ms(self) <= 0

    def fits(self, room: Room) -> bool:
        return self.num_blocks <= room.blocks and self.num_tokens <= room.tokens


def spare_context(costs: DecodeCosts, lengths: Sequence[int], allowed_ms: float) -> float:
    """The longest context that could join `lengths` with a step still inside the SLO.

    `allowed_ms` is the time that the SLO allows for the tokens that one step gives a request.
    There is no bound where a step's fixed cost takes over half of that time: holding requests back
    would then cost more output than the SLO is worth, or could not meet it at all.
    """
    step_ms = STEP_SHARE * allowed_ms
    if not (lengths and costs.ms_per_context_token) or costs.rows(len(lengths)) > step_ms / 2:
        return inf
    spare_ms = step_ms - costs.rows(len(lengths) + 1) - costs.launch_ms(lengths)
    return spare_ms / costs.ms_per_context_token


@dataclass(slots=True)
class SloFirst:
    min_patience_ms: float
    options: SloFirstOptions
    mean_wait_ms: float = 0
    mean_tokens: float = 0

    def patience_ms(self, c: Contender) -> float:
        """How long a late request yields to others.

        The mean wait is about the same in any order, so it tracks what FIFO would have cost. A
        context twice as long waits twice as long: it takes the room of two, and decodes as dearly.
        """
        size = c.num_tokens / (self.mean_tokens or c.num_tokens)
        patience_ms = self.min_patience_ms + self.options.patience * self.mean_wait_ms * size
        return max(self.min_patience_ms, min(patience_ms, MAX_PATIENCE_MS))

    def choose(
        self, waiting: Sequence[Contender], room: Room, held: Room, running_tokens: int
    ) -> Contender | None:
        """The request to admit, if any. `held` is the room kept for sessions about to return."""
        waiting = self._without_yielding(waiting)
        if overdue := self._overdue(waiting):  # Memory is saved up for the furthest behind.
            return overdue[0] if self.fits(overdue[0], room) else None
        on_time = [c for c in waiting if not c.is_late]
        if fitting := [c for c in on_time if c.fits(room)]:
            return min(fitting, key=lambda c: c.slack_ms)
        blocks = room.blocks - sum(c.num_blocks for c in on_time)
        tokens = room.tokens - sum(c.num_tokens for c in on_time)
        # A late request that took the last room would make the next arrival late as well.
        kept = min(self.options.headroom * self.mean_tokens, MAX_HEADROOM_SHARE * running_tokens)

        def leaves_enough(c: Contender) -> bool:
            kept_blocks = max(held.blocks, int(kept * c.num_blocks / c.num_tokens))
            return c.fits(Room(blocks - kept_blocks, tokens - max(held.tokens, kept)))

        return min(filter(leaves_enough, waiting), key=lambda c: c.num_blocks, default=None)

    def held(
        self, idle: Iterable[Session], size: Callable[[Sequence[bytes]], Room], now_ms: float
    ) -> tuple[Room, float]:
        """The room kept for sessions that have just called a tool, and when the first hold ends.

        `idle` comes latest first. A hold pins no memory: it only keeps late requests out.
        """
        blocks, tokens, ends_ms, hold_ms = 0, 0.0, inf, self.options.hold_ms
        for session in takewhile(lambda s: s.since_ms > now_ms - hold_ms, idle):
            if session.tools != ():  # Without a tool call it waits for a person, who takes longer.
                room, ends_ms = size(session.block_hashes), min(ends_ms, session.since_ms + hold_ms)
                blocks, tokens = blocks + room.blocks, tokens + room.tokens
        return Room(blocks, tokens), ends_ms

    def fits(self, c: Contender, room: Room) -> bool:
        """Once a request has waited `MAX_PATIENCE_MS`, the bound on a step no longer stops it."""
        return c.fits(Room(room.blocks) if c.is_at_limit else room)

    def urgent(self, waiting: Sequence[Contender]) -> list[Contender]:
        """The requests that running ones should be paused for, in the order of admission."""
        waiting = self._without_yielding(waiting)
        near = (c for c in waiting if _until_urgent_ms(c) <= 0)
        return self._overdue(waiting)[:1] or sorted(near, key=lambda c: c.slack_ms)

    def next_change_ms(self, waiting: Sequence[Contender]) -> float:
        """How long until `choose` may answer otherwise, if only time passes."""
        return _soonest(
            (c.slack_ms, self._until_overdue_ms(c), _until_limit_ms(c)) for c in waiting
        )

    def next_urgent_ms(self, waiting: Sequence[Contender], urgent: Sequence[Contender]) -> float:
        """How long until another request is urgent, or one of `urgent` should try again."""
        times = (
            (_until_urgent_ms(c), self._until_overdue_ms(c), _until_limit_ms(c)) for c in waiting
        )
        return _soonest([*times, (URGENT_SHARE / 2 * c.allowed_ms for c in urgent)])

    def observe(self, wait_ms: float, num_tokens: int) -> None:
        """Call for each request that is admitted."""
        self.mean_wait_ms += (wait_ms - self.mean_wait_ms) / MEAN_WAIT_REQUESTS
        self.mean_tokens = self.mean_tokens or num_tokens
        self.mean_tokens += (num_tokens - self.mean_tokens) / MEAN_WAIT_REQUESTS

    def _without_yielding(self, waiting: Sequence[Contender]) -> Sequence[Contender]:
        """A heavy user's requests step back for another's that is on time or overdue."""
        light = (c for c in waiting if not c.is_heavy)
        if any(not c.is_late or self._until_overdue_ms(c) <= 0 for c in light):
            return [c for c in waiting if not c.is_heavy or c.is_at_limit]
        return waiting

    def _overdue(self, waiting: Sequence[Contender]) -> list[Contender]:
        overdue = (c for c in waiting if self._until_overdue_ms(c) <= 0)
        return sorted(overdue, key=_until_limit_ms)

    def _until_overdue_ms(self, c: Contender) -> float:
        return min(self.patience_ms(c) - c.wait_ms, MAX_PATIENCE_MS + c.slack_ms)


def _until_urgent_ms(c: Contender) -> float:
    return inf if c.is_late else c.slack_ms - URGENT_SHARE * c.allowed_ms


def _until_limit_ms(c: Contender) -> float:
    return MAX_PATIENCE_MS - max(c.wait_ms, -c.slack_ms)


def _soonest(groups: Iterable[Iterable[float]]) -> float:
    return min((ms for group in groups for ms in group if ms >= 0), default=inf)

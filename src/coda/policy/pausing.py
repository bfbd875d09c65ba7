"""Which running requests lend their memory to one that is about to miss its deadline.

An agent reads a response only once it is whole, so its SLO is on the mean time between tokens. A
request that decodes faster than that saves time up, and can spend it off the GPU: its KV is in the
lower tiers already, and comes back in a fraction of a second.
"""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from coda.policy.slo_first import MAX_PATIENCE_MS, Contender, Room, SloFirst

# Both are multiples of the time that the SLO allows until the request's first token.
MIN_SPARE = 3.0
"""With less time to spare, a request would soon have to pause another in its turn."""
MAX_RESUME_COST = 0.5


class Decoder(NamedTuple):
    """A running request that has had its first token."""

    request_id: str
    num_output_tokens: int
    allowed_ms: float
    slack_ms: float
    is_late: bool
    must_yield: bool
    """Its user is heavy, and the waiting request's is not."""

    @property
    def spare_ms(self) -> float:
        """How long it could go without a token. A late one has no SLO left to lose."""
        return self.slack_ms + MAX_PATIENCE_MS * (self.is_late or self.must_yield)

    def is_cheap(self, resume_ms: float) -> bool:
        return resume_ms <= MAX_RESUME_COST * self.allowed_ms


def first_without_room(
    policy: SloFirst, urgent: Iterable[Contender], room: Room
) -> Contender | None:
    """The first urgent request that does not fit. Its size includes that of those before it."""
    blocks = tokens = 0
    for contender in urgent:
        blocks, tokens = blocks + contender.num_blocks, tokens + contender.num_tokens
        wanted = contender._replace(num_blocks=blocks, num_tokens=tokens)
        if not policy.fits(wanted, room):
            return wanted
    return None


def choose_pause(
    decoders: Iterable[Decoder],
    makes_room: Callable[[str], bool],
    resume_ms: Callable[[str], float],
) -> str | None:
    """The id of one request that can afford a pause, makes enough room and returns cheaply.

    Late requests go first, then those that stay on time, then those that must yield. Among equals,
    the longest response so far is the likeliest to go on for long. Several are never paused to
    admit one: several short contexts produce more tokens per step than one long context.
    """

    def rank(d: Decoder) -> tuple[bool, bool, int]:
        return not d.is_late, d.slack_ms <= MIN_SPARE * d.allowed_ms, -d.num_output_tokens

    for d in sorted((d for d in decoders if d.spare_ms > MIN_SPARE * d.allowed_ms), key=rank):
        if makes_room(d.request_id) and d.is_cheap(resume_ms(d.request_id)):
            return d.request_id
    return None

"""Each request's deadlines under the SLO, and how much time it has to spare."""

from collections.abc import Callable
from dataclasses import dataclass
from math import inf
from typing import Any, Protocol

from coda.policy.pausing import Decoder
from coda.policy.slo_first import Contender
from coda.settings import Slo


class Request(Protocol):
    """What is read of vLLM's request."""

    request_id: str
    arrival_time: float
    num_prompt_tokens: int
    num_output_tokens: int
    num_tokens: int


@dataclass(slots=True)
class Pace:
    allowed_ms: float
    """The SLO's time to the request's first token."""
    since_ms: float
    """When it arrived, or was last preempted while it decoded."""
    start_ms: float
    """When its first token is due; or when that came, if it came sooner."""
    is_late: bool = False
    """Whether its first token came too late."""
    given_room_ms: float = -inf
    """When another request was last paused for it."""


class Paces:
    """Token `n + 1` is due `n` times the SLO's time between tokens after a request's start."""

    def __init__(self, slo: Slo) -> None:
        self._slo = slo
        self._paces: dict[str, Pace] = {}
        self._prefilling: dict[str, Request] = {}

    def of(self, request: Request) -> Pace:
        if (pace := self._paces.get(request.request_id)) is None:
            arrival_ms = request.arrival_time * 1e3
            allowed_ms = self._slo.ttft_ms(request.num_prompt_tokens)
            # If it began under another preset, take the earliest time for its first token.
            start_ms = arrival_ms if request.num_output_tokens else arrival_ms + allowed_ms
            pace = self._paces[request.request_id] = Pace(allowed_ms, arrival_ms, start_ms)
        return pace

    def due_ms(self, request: Request) -> float:
        """The deadline of the request's next token."""
        return self.of(request).start_ms + self._slo.decode_ms(request.num_output_tokens)

    def contender(
        self,
        request: Request,
        num_blocks: int,
        is_heavy: bool,
        cost_ms: Callable[[Any], float],
        now_ms: float,
    ) -> Contender:
        """A waiting request. `cost_ms`, the time to prepare its KV, is asked only if it matters."""
        pace, slack_ms = self.of(request), self.due_ms(request) - now_ms
        if slack_ms >= 0 and not pace.is_late:
            slack_ms -= cost_ms(request)
        wait_ms = max(0.0, now_ms - pace.since_ms)
        is_late = pace.is_late if request.num_output_tokens else slack_ms < 0
        size = request.num_tokens, num_blocks
        return Contender(
            request.request_id, wait_ms, *size, pace.allowed_ms, slack_ms, is_late, is_heavy
        )

    def decoder(self, request: Request, must_yield: bool, now_ms: float) -> Decoder:
        """A running request that has had its first token."""
        pace, slack_ms = self.of(request), self.due_ms(request) - now_ms
        name, num_output_tokens = request.request_id, request.num_output_tokens
        return Decoder(name, num_output_tokens, pace.allowed_ms, slack_ms, pace.is_late, must_yield)

    def on_admitted(self, request: Request) -> None:
        if not request.num_output_tokens:
            self.of(request)
            self._prefilling[request.request_id] = request

    def on_preempted(self, request: Request, now_ms: float) -> None:
        if request.num_output_tokens:  # Otherwise its client has been waiting all along.
            self.of(request).since_ms = now_ms

    def note_first_tokens(self, now_ms: float) -> None:
        for name in [name for name, r in self._prefilling.items() if r.num_output_tokens]:
            pace = self.of(self._prefilling.pop(name))
            pace.is_late, pace.start_ms = now_ms > pace.start_ms, min(now_ms, pace.start_ms)

    def forget(self, request_id: str) -> None:
        self._paces.pop(request_id, None)
        self._prefilling.pop(request_id, None)

"""Where each request stands against the SLO's schedule."""

from dataclasses import dataclass
from math import inf

from vllm.v1.request import Request

from coda.settings import Policy


@dataclass(slots=True)
class Pace:
    allowed_ms: float
    """The SLO's time to its first token."""
    since_ms: float
    """When it arrived, or was last taken off the GPU."""
    start_ms: float
    """When its first token is due; or when it came, if that was sooner."""
    is_late: bool = False
    """Its first token came too late."""
    given_room_ms: float = -inf
    """When another request was last paused for it."""


class Paces:
    """Token `n + 1` is due `n` times the SLO's time between tokens after a request's start."""

    def __init__(self, slo: Policy) -> None:
        self._slo = slo
        self._paces: dict[str, Pace] = {}
        self._prefilling: dict[str, Request] = {}

    def of(self, request: Request) -> Pace:
        if (pace := self._paces.get(request.request_id)) is None:
            arrival_ms = float(request.arrival_time) * 1e3
            allowed_ms = self._slo.ttft_ms(request.num_prompt_tokens)
            # One that began under another preset is credited with no time that it may not have.
            start_ms = arrival_ms if request.num_output_tokens else arrival_ms + allowed_ms
            pace = self._paces[request.request_id] = Pace(allowed_ms, arrival_ms, start_ms)
        return pace

    def due_ms(self, request: Request) -> float:
        """Of its next token."""
        return self.of(request).start_ms + self._slo.slo_tbt_ms * int(request.num_output_tokens)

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

"""A gate describes the waiting requests to an admission policy, and returns its choice."""

from collections.abc import Sequence
from math import inf

from vllm.v1.request import Request

from coda.engine.admission.frontier import Frontier
from coda.engine.mechanism import Mechanism
from coda.policy.admission import FRONTIER, AdmissionPolicy, Candidate


class Gate(Mechanism):
    """This base class keeps vLLM's own order."""

    wake_at_ms = inf
    """When the last refusal may change, although nothing else has happened."""

    def choose(self, waiting: Sequence[Request], usable: int, now_ms: float) -> str | None:
        """The id of the request to admit into `usable` blocks, or None to admit nobody yet."""
        return str(waiting[0].request_id)

    def on_queued(self, request: Request) -> None:
        """The request has entered the queue, for the first time or again."""

    def on_dequeued(self, request: Request) -> None:
        """The request has left the queue, for good or for a moment."""


class RankingGate(Gate):
    """Admits the best ranked of the oldest requests, whenever one of them fits."""

    def __init__(self, policy: AdmissionPolicy, frontier: Frontier) -> None:
        self._policy, self._frontier = policy, frontier
        self._priced: dict[str, Candidate] = {}
        self._priced_at = 0

    def before_step(self) -> None:
        self._priced = {}

    def choose(self, waiting: Sequence[Request], usable: int, now_ms: float) -> str | None:
        needed = self._frontier.num_blocks_needed
        feasible = [request for request in waiting[:FRONTIER] if needed(request) <= usable]
        if not feasible:
            return None
        # Within a step, costs stay valid until an admission takes blocks. A deferral takes none.
        if usable != self._priced_at:
            self._priced, self._priced_at = {}, usable
        unpriced = [request for request in feasible if request.request_id not in self._priced]
        self._priced |= self._frontier.candidates(unpriced, now_ms)
        return self._policy.choose([self._priced[r.request_id] for r in feasible]).request_id

"""Puts the waiting requests before an admission policy, and keeps what it needs between steps."""

from collections.abc import Iterable, Sequence
from itertools import islice
from math import inf
from typing import Protocol

from vllm.v1.request import Request

from coda.engine.admission.frontier import NEVER_FITS, Frontier
from coda.engine.admission.slo_gate import Batch, SloGate
from coda.engine.kv.sessions import Sessions
from coda.policy.admission import FRONTIER, AdmissionPolicy, Candidate, FewestBlocks, TieredAging
from coda.settings import Admission, Policy


class Gate(Protocol):
    wake_at_ms: float
    """When the last refusal may change, although nothing else has happened."""

    def start_step(self, now_ms: float) -> None: ...

    def choose(self, waiting: Sequence[Request], usable: int, now_ms: float) -> str | None:
        """The id of the request to admit into `usable` blocks, or None to admit nobody yet."""

    def on_queued(self, request: Request) -> None: ...

    def on_dequeued(self, request: Request) -> None: ...

    def on_admitted(self, request: Request, now_ms: float) -> None: ...

    def on_preempted(self, request: Request, now_ms: float) -> None: ...

    def forget(self, request_id: str) -> None: ...


def room_tokens(
    frontier: Frontier, waiting: Iterable[Request], usable: int, tokens_per_block: float
) -> int:
    """The context that could still start at once, after those that wait."""
    needs = map(frontier.num_blocks_needed, islice(waiting, FRONTIER))
    return int((usable - sum(need for need in needs if need < NEVER_FITS)) * tokens_per_block)


def gate(policy: Policy, frontier: Frontier, sessions: Sessions, batch: Batch) -> Gate | None:
    """None where the order is vLLM's own."""
    match policy.admission:
        case Admission.TIERED_AGING:
            return RankingGate(TieredAging(policy.tau_ms, policy.max_wait_ms), frontier)
        case Admission.FEWEST_BLOCKS:
            return RankingGate(FewestBlocks(), frontier)
        case Admission.SLO_FIRST:
            return SloGate(policy, frontier, sessions, batch)
    return None


class RankingGate:
    """Admits whenever one of the oldest requests fits."""

    wake_at_ms = inf

    def __init__(self, policy: AdmissionPolicy, frontier: Frontier) -> None:
        self._policy, self._frontier = policy, frontier
        self._priced: dict[str, Candidate] = {}
        self._priced_at = 0

    def start_step(self, now_ms: float) -> None:
        self._priced = {}

    def choose(self, waiting: Sequence[Request], usable: int, now_ms: float) -> str | None:
        needed = self._frontier.num_blocks_needed
        feasible = [request for request in islice(waiting, FRONTIER) if needed(request) <= usable]
        if not feasible:
            return None
        # Within a step, prices hold until an admission takes blocks. A deferred winner takes none.
        if usable != self._priced_at:
            self._priced, self._priced_at = {}, usable
        unpriced = [request for request in feasible if request.request_id not in self._priced]
        self._priced |= self._frontier.candidates(unpriced, now_ms)
        return self._policy.choose([self._priced[r.request_id] for r in feasible]).request_id

    def on_queued(self, request: Request) -> None:
        pass

    def on_dequeued(self, request: Request) -> None:
        pass

    def on_admitted(self, request: Request, now_ms: float) -> None:
        pass

    def on_preempted(self, request: Request, now_ms: float) -> None:
        pass

    def forget(self, request_id: str) -> None:
        pass

"""Puts the waiting requests before an admission policy, and keeps what it needs between steps."""

from collections.abc import Callable, Collection, Iterable
from itertools import islice
from math import inf
from typing import NamedTuple, Protocol

from vllm.v1.request import Request

from coda.costs.decode import DecodeCosts
from coda.engine.frontier import NEVER_FITS, Frontier, waited_ms
from coda.engine.sessions import Sessions
from coda.policy.admission import FRONTIER, AdmissionPolicy, Candidate, FewestBlocks, TieredAging
from coda.policy.slo_first import MAX_PATIENCE_MS, Contender, Room, SloFirst, spare_context
from coda.settings import Admission, Policy


class Gate(Protocol):
    wake_at_ms: float
    """When the last refusal may change, although nothing else has happened."""

    def start_step(self) -> None: ...

    def choose(self, waiting: Collection[Request], usable: int, now_ms: float) -> str | None:
        """The id of the request to admit into `usable` blocks, or None to admit nobody yet."""

    def on_admitted(self, request: Request, now_ms: float) -> None: ...


class Batch(NamedTuple):
    """What an admitted request would decode with."""

    costs: DecodeCosts | None
    """Known only from a profile."""
    requests: Callable[[], Iterable[Request]]
    tokens_per_hash: int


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

    def start_step(self) -> None:
        self._priced = {}

    def choose(self, waiting: Collection[Request], usable: int, now_ms: float) -> str | None:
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

    def on_admitted(self, request: Request, now_ms: float) -> None:
        pass


class SloGate:
    def __init__(
        self, policy: Policy, frontier: Frontier, sessions: Sessions, batch: Batch
    ) -> None:
        self._batch = batch
        self._settings, self._frontier, self._sessions = policy, frontier, sessions
        self._policy = SloFirst(policy.max_wait_ms, policy.patience, policy.headroom)
        self.wake_at_ms = inf

    def start_step(self) -> None:
        self.wake_at_ms = inf

    def choose(self, waiting: Collection[Request], usable: int, now_ms: float) -> str | None:
        requests = list(waiting)
        if len(requests) > FRONTIER:  # The oldest may be overdue, and the newest on time.
            requests.sort(key=lambda request: request.arrival_time)
            del requests[FRONTIER // 2 : -FRONTIER // 2]
        needs = [self._frontier.num_blocks_needed(request) for request in requests]
        if min(needs) > usable:
            return None
        contenders = self._contenders(requests, needs, now_ms)
        held, hold_ends_ms = self._held(now_ms)
        lengths = [request.num_tokens for request in self._batch.requests()]
        room = Room(usable, self._spare_context(lengths))
        if choice := self._policy.choose(contenders, room, held, sum(lengths)):
            return choice.request_id
        changes_ms = [hold_ends_ms - now_ms]
        for contender in contenders:
            changes_ms += (
                contender.slack_ms,
                self._policy.patience_ms(contender) - contender.wait_ms,
                MAX_PATIENCE_MS - contender.wait_ms,
            )
        self.wake_at_ms = now_ms + min(ms for ms in changes_ms if ms >= 0)
        return None

    def on_admitted(self, request: Request, now_ms: float) -> None:
        if not request.num_preemptions:
            self._policy.observe(waited_ms(request, now_ms), request.num_tokens)

    def _contenders(
        self, requests: list[Request], needs: list[int], now_ms: float
    ) -> list[Contender]:
        contenders, cost = [], self._frontier.cost()
        for request, num_blocks in zip(requests, needs, strict=True):
            wait_ms, num_tokens = waited_ms(request, now_ms), request.num_tokens
            slack_ms = self._settings.ttft_ms(request.num_prompt_tokens) - wait_ms
            if slack_ms >= 0:  # The others are late at any cost.
                slack_ms -= cost(num_tokens, self._frontier.usable_prefix(request))
            contenders.append(
                Contender(request.request_id, wait_ms, num_tokens, num_blocks, slack_ms)
            )
        return contenders

    def _spare_context(self, lengths: list[int]) -> float:
        if not (self._batch.costs and self._settings.bound_step):
            return inf
        return spare_context(self._batch.costs, lengths, self._settings.slo_tbt_ms)

    def _held(self, now_ms: float) -> tuple[Room, float]:
        """The room that sessions in their first moments of a tool call will want back, and when
        the first of these holds ends. A hold pins nothing: it only keeps late requests out.
        """
        blocks, tokens, ends_ms, hold_ms = 0, 0, inf, self._settings.hold_ms
        for session in self._sessions.paused_since(now_ms - hold_ms):
            if session.tools != ():  # A person takes longer.
                blocks += self._frontier.num_blocks_to_resume(session.block_hashes)
                tokens += len(session.block_hashes) * self._batch.tokens_per_hash
                ends_ms = min(ends_ms, session.since_ms + hold_ms)
        return Room(blocks, tokens), ends_ms

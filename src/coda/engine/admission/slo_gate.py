"""Describes the waiting requests and the free room to the SLO-first policy."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from math import inf

from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.request import Request

from coda.costs.decode import DecodeCosts
from coda.engine.admission.frontier import Frontier, waited_ms
from coda.engine.admission.gates import Gate
from coda.engine.compat.view import SchedulerView
from coda.policy.admission import FRONTIER
from coda.policy.backlog import Backlog
from coda.policy.debts import Debts
from coda.policy.paces import Paces
from coda.policy.reclaim import Session
from coda.policy.slo_first import Contender, Room, SloFirst, spare_context
from coda.settings import Policy
from coda.wire import session_of, user_of


class SloGate(Gate):
    def __init__(
        self,
        settings: Policy,
        view: SchedulerView,
        frontier: Frontier,
        idle_sessions: Callable[[], Iterable[Session]],
        decode_costs: DecodeCosts | None,
    ) -> None:
        """`decode_costs` are known only from a profile."""
        self._settings, self._view, self._frontier = settings, view, frontier
        self._idle_sessions, self._decode_costs = idle_sessions, decode_costs
        self.policy = SloFirst(settings.queueing.max_wait_ms, settings.slo_first)
        self.paces, self._debts = Paces(settings.slo), Debts()
        self._backlogs: defaultdict[int, Backlog[Request]] = defaultdict(Backlog)  # By priority.
        for request in view.waiting:
            self.on_queued(request)

    def before_step(self) -> None:
        self.wake_at_ms = inf
        self.paces.note_first_tokens(self._view.now_ms())

    def choose(self, waiting: Sequence[Request], usable: int, now_ms: float) -> str | None:
        needs = self.needs(waiting, now_ms)
        if min(needs.values()) > usable:
            return None
        contenders = self.contenders(needs, self.heavy_users(needs), now_ms)
        held, hold_ends_ms = self.policy.held(self._idle_sessions(), self._room_to_resume, now_ms)
        running_tokens = sum(request.num_tokens for request in self._view.batch())
        if choice := self.policy.choose(contenders, self.room(usable), held, running_tokens):
            return choice.request_id
        self.wake_at_ms = min(hold_ends_ms, now_ms + self.policy.next_change_ms(contenders))
        return None

    def on_queued(self, request: Request) -> None:
        pace, has_output = self.paces.of(request), bool(request.num_output_tokens)
        user, due_ms = user_of(request.session_id), self.paces.due_ms(request)
        backlog = self._backlogs[self._priority(request)]
        backlog.add(request, user, pace.since_ms, due_ms, has_output, pace.is_late)
        self._debts.on_queued(request.request_id, self._view.now_ms())

    def on_dequeued(self, request: Request) -> None:
        backlog = self._backlogs[self._priority(request)]
        backlog.remove(request)
        self._debts.on_dequeued(request.request_id, self._view.now_ms())
        if not backlog:
            del self._backlogs[self._priority(request)]

    def after_step(self, output: SchedulerOutput) -> None:
        for started in output.scheduled_new_reqs:
            self.paces.on_admitted(request := self._view.requests[started.req_id])
            if not request.num_preemptions:
                self.policy.observe(waited_ms(request, self._view.now_ms()), request.num_tokens)

    def on_preemption(self, request: Request) -> None:
        self.paces.on_preempted(request, self._view.now_ms())

    def on_finish(self, request: Request) -> None:
        name, session = request.request_id, session_of(request.session_id)
        self.paces.forget(name)
        self._debts.on_finish(name, session, self._view.now_ms())

    def has_waited_its_share(self, request: Request, now_ms: float) -> bool:
        debt_ms = self._debts.of(request.request_id, session_of(request.session_id), now_ms)
        return debt_ms >= self._settings.slo_first.max_debt_ms

    def needs(self, waiting: Sequence[Request], now_ms: float) -> dict[Request, int]:
        """The requests that a decision inspects, and the blocks that each would take."""
        if len(waiting) > FRONTIER:
            backlog = self._backlogs[self._priority(waiting[0])]
            waiting = backlog.most_pressing(FRONTIER // 2, now_ms)
        return {request: self._frontier.num_blocks_needed(request) for request in waiting}

    def heavy_users(self, inspected: Collection[Request]) -> set[str]:
        """The heavy ones among the users of these waiting requests and of the running ones."""
        if not self._settings.slo_first.fair_users:
            return set()
        return self._backlogs[self._priority(next(iter(inspected)))].users.heavy(
            among=(user_of(request.session_id) for request in inspected),
            running=(user_of(request.session_id) for request in self._view.batch()),
        )

    def contenders(
        self, needs: dict[Request, int], heavy: set[str], now_ms: float
    ) -> list[Contender]:
        cost, prefix = self._frontier.cost(), self._frontier.usable_prefix

        def cost_ms(request: Request) -> float:
            return cost(request.num_tokens, prefix(request))

        yielding = {r for r in needs if user_of(r.session_id) in heavy} if heavy else ()
        return [
            self.paces.contender(r, num_blocks, r in yielding, cost_ms, now_ms)
            for r, num_blocks in needs.items()
        ]

    def room(self, usable: int, without: Request | None = None) -> Room:
        """What a request could take, once `without` has left the batch."""
        costs, settings = self._decode_costs, self._settings
        if not (costs and settings.slo_first.bound_step):
            return Room(usable)
        lengths = [r.num_tokens for r in self._view.batch() if r is not without]
        allowed_ms = settings.slo.decode_ms(self._view.tokens_per_step.mean)
        return Room(usable, spare_context(costs, lengths, allowed_ms))

    def _priority(self, request: Request) -> int:
        return int(request.priority) if self._view.by_priority else 0

    def _room_to_resume(self, hashes: Sequence[bytes]) -> Room:
        num_tokens = len(hashes) * self._view.hash_block_size
        return Room(self._frontier.num_blocks_to_resume(hashes), num_tokens)

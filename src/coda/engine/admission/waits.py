"""Why each request waited for its first token. It only watches the scheduler.

Every moment from a request's arrival to its first token is charged to one cause:

- `intake`: tokenizing, compiling a grammar, and the step that was running when it arrived.
- `busy`: no slot was free, or the step's token budget was spent.
- `memory`: the queue was waiting for room in KV memory.
- `order`: it would have fitted, but a later request was admitted or the policy kept the room for
  others. All its queueing from then on is charged here.
- `loading`: its KV was on the way up from a lower tier.
- `prefill`: it was running.
"""

from collections import Counter, deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import islice
from math import inf

from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.request import Request, RequestStatus

from coda.engine.compat.view import SchedulerView
from coda.engine.kv.sessions import Sessions
from coda.engine.mechanism import Mechanism
from coda.wire import MAX_REQUEST_ID_CHARS, Wait, age_ms_of, session_of, tag_of, tier_of

MAX_REPORTED = 64
"""Current waits in one report, and as many ended ones."""
REPEAT_MS = 1_000
"""An ended wait is reported for this long after its first report: several gateways may ask."""

_QUEUED = "queued"
"""Either `busy` or `memory`. The whole queue waits for the same one, so one clock times both."""


@dataclass(slots=True, eq=False)
class _Account:
    request: Request
    since_ms: float
    busy_clock_ms: float = 0
    state: str = "intake"
    was_passed: bool = False
    spent_ms: dict[str, float] = field(default_factory=dict)
    reused_tokens: dict[str, int] | None = None
    shared_tokens: int | None = None


class Waits(Mechanism):
    """A step costs nothing for a request that merely stays in the queue.

    Relies on a resumed request being among `scheduled_new_reqs`, and on `prefill_stats` lasting
    until the first token.
    """

    def __init__(
        self,
        view: SchedulerView,
        sessions: Sessions,
        fits: Callable[[Request, int], bool],
        is_holding: Callable[[], bool],
        on_end: Callable[[Request, Wait], None],
    ) -> None:
        """`fits` says whether a request fits in so many blocks, and `is_holding` whether admission
        keeps out a request that may fit. `on_end` is told of each wait that has ended.
        """
        self._view, self._fits, self._is_holding = view, fits, is_holding
        self._sessions, self._on_end = sessions, on_end
        self._accounts: dict[str, _Account] = {}
        self._arrived: list[_Account] = []
        self._prefilling: set[_Account] = set()
        self._ended: deque[tuple[float, Wait]] = deque(maxlen=MAX_REPORTED)
        self._now_ms = self._reported_ms = view.now_ms()
        self._is_busy, self._busy_clock_ms = False, 0.0
        self._room_at_start = 0

    def on_arrival(self, request: Request) -> None:
        # The gateway accounts for the time that a moved request has waited elsewhere.
        account = _Account(request, request.arrival_time * 1e3 + age_ms_of(request.session_id))
        session = self._sessions.of(request.request_id)
        if session and session.num_shared_blocks is not None:
            account.shared_tokens = session.num_shared_blocks * self._view.hash_block_size
        self._accounts[request.request_id] = account
        self._arrived.append(account)

    def before_step(self) -> None:
        if not self._accounts:
            return
        self._read_clock()
        self._close_answered()
        if len(self._accounts) > len(self._prefilling):
            self._room_at_start = self._view.usable_blocks()

    def after_step(self, output: SchedulerOutput) -> None:
        arrived, self._arrived = self._arrived, []
        if not self._accounts:
            return
        self._is_busy = self._view.is_full(output.total_num_scheduled_tokens)
        for account in (*arrived, *self._find(output.preempted_req_ids or ())):
            self._enter(account, _QUEUED)
        admitted = []
        for account in self._find(new.req_id for new in output.scheduled_new_reqs):
            admitted += self._admit(account, "prefill")
        for account in self._find(request.request_id for request in self._deferred()):
            if account.request.status == RequestStatus.WAITING_FOR_REMOTE_KVS:
                admitted += self._admit(account, "loading")
            else:
                self._enter(account, self._why_deferred(account))
        is_holding = self._is_holding()
        if admitted or is_holding:
            self._mark_passed(admitted, is_holding)

    def on_finish(self, request: Request) -> None:
        if account := self._accounts.get(request.request_id):
            self._read_clock()
            self._close(account)

    def report(self) -> list[Wait]:
        self._read_clock()
        self._close_answered()
        while self._ended and self._ended[0][0] < self._reported_ms - REPEAT_MS:
            self._ended.popleft()
        self._reported_ms = self._now_ms
        current = [self._describe(a) for a in islice(self._accounts.values(), MAX_REPORTED)]
        return [*(wait for _, wait in self._ended), *current]

    def _deferred(self) -> Iterable[Request]:
        """Each request with a grammar is deferred from its arrival, so there can be thousands.
        Then only those are looked at that hold blocks or that are near the head of the queue.
        """
        view, deferred = self._view, self._view.deferred
        if len(deferred) > MAX_REPORTED:
            near = (*view.waiting_with_blocks, *islice(view.waiting, MAX_REPORTED))
            return [request for request in near if request in deferred]
        return deferred

    def _find(self, request_ids: Iterable[str]) -> list[_Account]:
        return [account for key in request_ids if (account := self._accounts.get(key))]

    def _read_clock(self) -> None:
        now_ms = max(self._view.now_ms(), self._now_ms)  # The wall clock can be set back.
        self._busy_clock_ms += (now_ms - self._now_ms) * self._is_busy
        self._now_ms = now_ms

    def _settle(self, account: _Account) -> None:
        spent, elapsed_ms = account.spent_ms, max(0.0, self._now_ms - account.since_ms)
        cause = account.state
        if cause == _QUEUED:
            busy_ms = self._busy_clock_ms - account.busy_clock_ms
            spent["busy"] = spent.get("busy", 0) + busy_ms
            cause, elapsed_ms = "memory", elapsed_ms - busy_ms
        spent[cause] = spent.get(cause, 0) + elapsed_ms
        account.since_ms, account.busy_clock_ms = self._now_ms, self._busy_clock_ms

    def _enter(self, account: _Account, state: str) -> None:
        if state == _QUEUED and account.was_passed:
            state = "order"
        if state != account.state and account.request.request_id in self._accounts:
            self._settle(account)
            account.state = state
            (self._prefilling.add if state == "prefill" else self._prefilling.discard)(account)

    def _admit(self, account: _Account, state: str) -> list[_Account]:
        """Returns the account in a list if the request has just been given its blocks."""
        account.was_passed = False
        self._enter(account, state)
        request = account.request
        # The connector knows where a prefix comes from only once its load has been planned.
        if account.reused_tokens is None and not self._view.is_load_deferred(request):
            account.reused_tokens = self._reused_tokens(request)
            return [account]
        return []

    def _reused_tokens(self, request: Request) -> dict[str, int]:
        stats = request.prefill_stats
        if stats is None:
            return {}
        reused = Counter(gpu=stats.num_local_cached_tokens)
        if num_external := stats.num_external_cached_tokens:
            sources = self._view.connector.get_external_cache_hit_sources(request, num_external)
            for source, num_tokens in sources.items():
                reused[tier_of(source)] += num_tokens
        return dict(+reused)

    def _why_deferred(self, account: _Account) -> str:
        request = account.request
        if request.status == RequestStatus.WAITING_FOR_STRUCTURED_OUTPUT_GRAMMAR:
            return "intake"
        if request.num_computed_tokens:  # Its KV has arrived.
            return _QUEUED
        if self._is_busy or not self._fits(request, self._view.usable_blocks()):
            return _QUEUED
        # It stays deferred until admitted. With a slot and room, what it lacks is a promotion
        # from disk or from a peer, or else a slot for its LoRA adapter.
        return "loading" if self._view.connector else "busy"

    def _mark_passed(self, admitted: list[_Account], is_holding: bool) -> None:
        times = [account.request.arrival_time for account in admitted]
        first, last = min(times, default=inf), max(times, default=-inf)
        room_left = self._view.usable_blocks()
        for account in islice(self._accounts.values(), MAX_REPORTED):
            request = account.request
            if account.state != _QUEUED or not (is_holding or request.arrival_time < last):
                continue
            # Room that an earlier request took was never this one's.
            room = self._room_at_start if request.arrival_time < first else room_left
            if not request.num_computed_tokens and self._fits(request, room):
                account.was_passed = True
                self._enter(account, _QUEUED)

    def _describe(self, account: _Account, has_ended: bool = False) -> Wait:
        self._settle(account)
        cause = account.state
        if cause == _QUEUED:
            cause = "busy" if self._is_busy else "memory"
        return Wait(
            request=account.request.request_id[:MAX_REQUEST_ID_CHARS],
            session=session_of(account.request.session_id) or "",
            spent_ms={name: round(ms) for name, ms in account.spent_ms.items() if round(ms) > 0},
            cause="" if has_ended else cause,
            prompt_tokens=account.request.num_prompt_tokens,
            reused_tokens=account.reused_tokens or {},
            shared_tokens=account.shared_tokens,
            block_size=self._view.block_size,
            tag=tag_of(account.request.session_id),
        )

    def _close_answered(self) -> None:
        for account in [a for a in self._prefilling if a.request.num_output_tokens]:
            self._close(account)

    def _close(self, account: _Account) -> None:
        wait = self._describe(account, has_ended=True)
        self._ended.append((self._now_ms, wait))
        self._on_end(account.request, wait)
        del self._accounts[account.request.request_id]
        self._prefilling.discard(account)

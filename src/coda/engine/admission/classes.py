"""Serves interactive requests before background ones, whatever the admission policy.

Each class has a lane, in which the policy sees only that class. This module decides between the
lanes: which one admits next, which background request is paused, and when they sit out a step.
Without background requests, the interactive lane is the whole worker and nothing else happens.
"""

from collections import Counter
from collections.abc import Callable, Collection
from itertools import islice, takewhile
from math import inf

from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.request import Request

from coda.costs.step import ProfiledSteps
from coda.engine.admission.frontier import NEVER_FITS, Frontier
from coda.engine.admission.lanes import Lane, LaneView
from coda.engine.admission.queue import reorderable_requests
from coda.engine.compat.view import SchedulerView
from coda.engine.kv.sessions import Sessions
from coda.engine.mechanism import Mechanism
from coda.policy.admission import FRONTIER
from coda.policy.classes import TimeShare, Turns
from coda.settings import Policy
from coda.wire import is_background


class Classes(Mechanism):
    def __init__(
        self,
        policy: Policy,
        view: SchedulerView,
        frontier: Frontier,
        sessions: Sessions,
        step_costs: ProfiledSteps,
        counts: Counter[str],
        build_lane: Callable[[LaneView, bool], Lane],
    ) -> None:
        """`build_lane` is told whether the view is that of the background lane."""
        self._view, self._frontier, self._sessions = view, frontier, sessions
        self._step_costs, self._counts = step_costs, counts
        options, self._hold_ms = policy.background, policy.slo_first.hold_ms
        self._time = TimeShare(options.share)
        self._turns = Turns(options.max_wait_ms, options.share)
        self._requests: dict[Request, None] = {  # The background ones, oldest first.
            r: None
            for r in view.requests.values()
            if is_background(r.session_id) and not r.is_finished()
        }
        self.interactive, self.background = (
            build_lane(LaneView(view, self._requests, is_it), is_it) for is_it in (False, True)
        )
        self._has_turn: Request | None = None
        self._admits_background, self._sat_out = True, False
        self._hold_ends_ms = inf
        # What the scheduler is to do in this step:
        self.paused: Request | None = None
        self.last: Collection[Request] = ()
        """The running requests that get tokens after the others, and lose their blocks first."""
        self.left_out: Collection[Request] = ()
        """The running requests that sit this step out."""

    @property
    def num_background(self) -> int:
        return len(self._requests)

    @property
    def wake_at_ms(self) -> float:
        """When a decision about background requests may change with no other event."""
        if not self._requests:
            return inf
        if self.interactive.view.running or (self._view.running and not self._admits_background):
            return -inf  # Each step is charged, or may be followed by a pause.
        turn_ms = self._turns.begins_at_ms(_arrival_ms(next(iter(self._requests))))
        gate_ms = self.background.gate.wake_at_ms
        return min(gate_ms, self._hold_ends_ms, inf if self._has_turn else turn_ms)

    def interactive_spare_blocks(self) -> int:
        """As `Frontier.spare_blocks`, were the background requests paused. Shared blocks count
        once for each request that holds them.
        """
        view, lane = self._view, self.interactive.view
        needs = map(self._frontier.num_blocks_needed, islice(lane.waiting, FRONTIER))
        num_held = sum(
            not block.is_null
            for request in self._pausable()
            for group in view.kv_cache_manager.get_blocks(request.request_id).blocks
            for block in group
        )
        return view.usable_blocks() + num_held - sum(n for n in needs if n < NEVER_FITS)

    def on_queued(self, request: Request) -> None:
        if is_background(request.session_id):  # This comes before `on_arrival`.
            self._requests.setdefault(request)
        self._lane(request).on_queued(request, next(iter(self._view.waiting)) is request)

    def on_dequeued(self, request: Request) -> None:
        self._lane(request).on_dequeued(request)

    def on_arrival(self, request: Request) -> None:
        if is_background(request.session_id):  # vLLM may have put it in another of its queues.
            self._requests.setdefault(request)
        self._lane(request).on_arrival(request)

    def on_preemption(self, request: Request) -> None:
        self._lane(request).on_preemption(request)

    def on_finish(self, request: Request) -> None:
        self._lane(request).on_finish(request)
        if request is self._has_turn:
            self._has_turn, is_wanted = None, bool(self.interactive.view.waiting)
            self._turns.end(_arrival_ms(request), self._view.now_ms(), is_wanted)
        self._requests.pop(request, None)

    def before_step(self) -> None:
        self.paused, self.last, self.left_out, self._hold_ends_ms = None, (), (), inf
        people = self.interactive.view
        people.may_pause = True
        if self._requests:
            oldest, now_ms = next(iter(self._requests)), self._view.now_ms()
            is_due = now_ms >= self._turns.begins_at_ms(_arrival_ms(oldest))
            self._has_turn = oldest if is_due else None
            self.last = pausable = self._pausable()
            # No interactive request is paused for another while a background one could be.
            people.may_pause = not (people.waiting and (pausable or self._turn_waits()))
            self.background.before_step()
        self.interactive.before_step()
        if self._requests:
            if self.last and self._view.can_pause() and self._lacks_room():
                self.paused = max(self.last, key=lambda r: (r.arrival_time, r.request_id))
                self._counts["background_pauses"] += 1
            self._divide_step()

    def choose(self) -> Request | None:
        """The waiting request that vLLM should try next, or None to admit nobody."""
        if (request := self._turn_waits()) is not None:
            # Memory is saved up for it. With nothing to wait for, no more room will come.
            return request if self._fits(request) or not self._view.holds_blocks() else None
        if self.interactive.view.waiting:
            return self.interactive.choose()
        if not self._admits_background:
            return None
        self.background.view.num_kept_blocks = self._held_blocks()
        return self.background.choose()

    def after_step(self, output: SchedulerOutput) -> None:
        self.interactive.after_step(output)
        if not self._requests:
            return
        self.background.after_step(output)
        rows = {self._view.requests[name]: n for name, n in output.num_scheduled_tokens.items()}
        if own := {request: n for request, n in rows.items() if request not in self._requests}:
            own_ms = self._step_ms(own)
            self._time.charge(own_ms, self._step_ms(rows) if len(rows) > len(own) else own_ms)

    def _step_ms(self, rows: dict[Request, int]) -> float:
        """`rows` holds each request's tokens in the step, which vLLM has counted as computed."""
        decoding, prefills, drafts = [], [], []
        for request, num_new in rows.items():
            if num_new > self._view.tokens_per_step.scheduled:
                prefills.append((num_new, request.num_computed_tokens - num_new))
            else:
                decoding.append(request.num_computed_tokens)
                drafts.append(num_new - 1)
        return self._step_costs.step_ms(decoding, prefills, drafts)

    def _lane(self, request: Request) -> Lane:
        return self.background if is_background(request.session_id) else self.interactive

    def _pausable(self) -> dict[Request, None]:
        """A request whose input is streamed cannot be resumed."""
        running = self.background.view.running
        return {r: None for r in running if r is not self._has_turn and not r.resumable}

    def _turn_waits(self) -> Request | None:
        """The request whose turn it is, if it is in the queue."""
        request = self._has_turn
        if request is None or request in self._view.running:
            return None
        return request if request in self.background.view.waiting else None

    def _fits(self, request: Request) -> bool:
        return self._frontier.num_blocks_needed(request) <= self._view.usable_blocks()

    def _lacks_room(self) -> bool:
        """Whether a request that goes before the background lacks a slot or memory."""
        view, people, first = self._view, self.interactive.view, self._turn_waits()
        if view.is_full(0):
            return first is not None or self._are_people_waiting()
        if first is None and people.waiting:
            waiting, usable = reorderable_requests(people), view.usable_blocks()
            if (chosen := self.interactive.gate.choose(waiting, usable, view.now_ms())) is None:
                return True
            first = view.requests[chosen]
        return first is not None and not self._fits(first)

    def _are_people_waiting(self) -> bool:
        people = self.interactive.view
        return bool(people.waiting) or any(True for _ in people.own(people.waiting_with_blocks))

    def _divide_step(self) -> None:
        running, are_people_waiting = self.background.view.running, self._are_people_waiting()
        is_spent = self._time.is_spent and bool(self.interactive.view.running)
        # vLLM serves running requests first, so a prefill would leave a new request no tokens.
        # It gives way every other step, in case the new request cannot start yet.
        is_in_the_way = (
            are_people_waiting and not self._sat_out and any(r.is_prefill_chunk for r in running)
        )
        self._sat_out = is_spent or is_in_the_way
        self.left_out = running if self._sat_out else ()
        self._admits_background = not (is_spent or are_people_waiting)

    def _held_blocks(self) -> int:
        """The room of interactive sessions that have just called a tool, and will soon be back."""
        since_ms, num_blocks = self._view.now_ms() - self._hold_ms, 0
        for session in takewhile(lambda s: s.since_ms > since_ms, self._sessions.idle()):
            if not session.is_background and session.tools != ():
                num_blocks += self._frontier.num_blocks_to_resume(session.block_hashes)
                self._hold_ends_ms = session.since_ms + self._hold_ms
        return num_blocks


def _arrival_ms(request: Request) -> float:
    return float(request.arrival_time) * 1e3

"""A lane is the worker as one class of service sees it. Each lane has its own admission."""

from collections.abc import Iterable, Iterator, Sequence
from copy import copy
from itertools import chain

from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.request import Request

from coda.engine.admission.admitter import Admitter
from coda.engine.admission.gates import Gate
from coda.engine.admission.queue import WaitingQueue
from coda.engine.compat.view import SchedulerView
from coda.engine.mechanism import Mechanism


class LaneView(SchedulerView):
    """The scheduler without the other class's requests. The blocks that those hold stay taken."""

    waiting: WaitingQueue

    def __init__(self, whole: SchedulerView, background: dict[Request, None], is_it: bool) -> None:
        """`background` holds all background requests, and `is_it` says if this is their lane."""
        vars(self).update(vars(whole))
        self._whole, self._background, self._is_background = whole, background, is_it
        self.waiting = WaitingQueue(whole.by_priority, lambda _: None, lambda _: None)
        for request in self.own(whole.waiting):
            self.waiting.add_request(request)
        self.num_kept_blocks = 0
        """Free blocks that this lane must leave to the other."""
        self.may_pause = True

    def own(self, requests: Iterable[Request]) -> Iterator[Request]:
        return (r for r in requests if (r in self._background) is self._is_background)

    @property
    def running(self) -> Sequence[Request]:
        if self._background or self._is_background:
            return list(self.own(self._whole.running))
        return self._whole.running

    def batch(self) -> Iterable[Request]:
        return chain(self.running, self.own(self.waiting_with_blocks))

    def usable_blocks(self) -> int:
        return self._whole.usable_blocks() - self.num_kept_blocks

    def holds_blocks(self) -> bool:
        return self._whole.holds_blocks()

    def can_pause(self) -> bool:
        return self.may_pause and self._whole.can_pause()


class Lane(Mechanism):
    """Passes the events of one class's requests to the mechanisms that admit and pause them."""

    def __init__(
        self, view: LaneView, gate: Gate | None, admitter: Admitter | None, *more: Mechanism | None
    ) -> None:
        """Without a gate and an admitter, the lane keeps vLLM's order."""
        self.view, self.gate, self.admitter = view, gate or Gate(), admitter
        self._mechanisms = [m for m in (gate, admitter, *more) if m]

    def choose(self) -> Request | None:
        head: Request = self.view.waiting.peek_request()
        return self.admitter.choose(head) if self.admitter else head

    def on_queued(self, request: Request, is_at_head: bool) -> None:
        queue = self.view.waiting
        (queue.prepend_request if is_at_head else queue.add_request)(request)
        self.gate.on_queued(request)

    def on_dequeued(self, request: Request) -> None:
        self.view.waiting.remove_request(request)
        self.gate.on_dequeued(request)

    def on_arrival(self, request: Request) -> None:
        for mechanism in self._mechanisms:
            mechanism.on_arrival(request)

    def before_step(self) -> None:
        for mechanism in self._mechanisms:
            mechanism.before_step()

    def after_step(self, output: SchedulerOutput) -> None:
        if started := output.scheduled_new_reqs:
            own = set(self.view.own(self.view.requests[new.req_id] for new in started))
            output = copy(output)
            output.scheduled_new_reqs = [s for s in started if self.view.requests[s.req_id] in own]
        for mechanism in self._mechanisms:
            mechanism.after_step(output)

    def on_preemption(self, request: Request) -> None:
        for mechanism in self._mechanisms:
            mechanism.on_preemption(request)

    def on_finish(self, request: Request) -> None:
        for mechanism in self._mechanisms:
            mechanism.on_finish(request)

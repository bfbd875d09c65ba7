"""Asks a gate which waiting request vLLM should try next, and applies or only counts its answer."""

from collections import Counter
from math import inf

from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.request import Request

from coda.engine.admission.frontier import Frontier
from coda.engine.admission.gates import Gate
from coda.engine.admission.queue import reorderable_requests
from coda.engine.compat.view import SchedulerView
from coda.engine.mechanism import Mechanism
from coda.policy.admission import FRONTIER


class Admitter(Mechanism):
    def __init__(
        self, view: SchedulerView, frontier: Frontier, gate: Gate, counts: Counter[str]
    ) -> None:
        self._view, self._frontier, self._gate, self._counts = view, frontier, gate, counts
        self._tried: list[Request] = []  # In this step.

    @property
    def wake_at_ms(self) -> float:
        """When a request that is now kept out may be admitted. Infinite if none is kept out."""
        return self._gate.wake_at_ms

    def before_step(self) -> None:
        self._tried = []

    def choose(self, head: Request) -> Request | None:
        if self._has_tried_enough():
            return None
        if (chosen := self._ask_gate(head)) is not None:
            self._tried.append(chosen)
            if chosen is not head:
                self._counts["admissions_reordered"] += 1
        return chosen

    def _has_tried_enough(self) -> bool:
        """vLLM skips a request that cannot start yet, and would go through the whole queue."""
        return sum(request in self._view.deferred for request in self._tried) >= FRONTIER

    def _ask_gate(self, head: Request) -> Request | None:
        view = self._view
        chosen = self._gate.choose(reorderable_requests(view), view.usable_blocks(), view.now_ms())
        if chosen is not None:
            return view.requests[chosen]
        # With nothing to wait for, no more room will come, so vLLM may try its own choice.
        return None if view.holds_blocks() or self._gate.wake_at_ms < inf else head


class Observer(Admitter):
    """Lets vLLM decide, and counts the admissions that the gate would have made otherwise.

    Each admission is judged once, in the state that vLLM's own decisions have led to.
    """

    wake_at_ms = inf

    def __init__(
        self, view: SchedulerView, frontier: Frontier, gate: Gate, counts: Counter[str]
    ) -> None:
        super().__init__(view, frontier, gate, counts)
        self._verdicts: dict[str, dict[str, int]] = {}

    def choose(self, head: Request) -> Request:
        if self._has_tried_enough():
            return head
        self._tried.append(head)
        chosen, prefix = self._ask_gate(head), self._frontier.prefix(head)
        self._verdicts[head.request_id] = {
            "admissions": 1,
            "admissions_changed": int(chosen not in (None, head)),
            "admissions_delayed": int(chosen is None),
            "prefill_tokens": head.num_tokens - prefix.gpu,
            "prefill_tokens_restorable": prefix.dram + prefix.peer + prefix.disk,
        }
        return head

    def after_step(self, output: SchedulerOutput) -> None:
        for started in output.scheduled_new_reqs:
            self._counts.update(self._verdicts.pop(started.req_id, {}))

    def on_finish(self, request: Request) -> None:
        self._verdicts.pop(request.request_id, None)

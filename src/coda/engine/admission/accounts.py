"""Each request's final account: its tokens, its pauses and its share of the GPUs' time.

The gateway cannot see these for itself. A cancelled answer carries no usage, and from outside a
pause looks like a slow step. This module only watches the scheduler.
"""

from collections import deque
from dataclasses import dataclass, field
from itertools import takewhile

from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.request import Request

from coda.engine.compat.view import SchedulerView
from coda.engine.mechanism import Mechanism
from coda.wire import Account, Wait

MAX_KEPT = 4096
"""So many ended requests are kept for the gateways that have not asked yet."""
CONTEXT_TOKENS_PER_TOKEN = 1000
"""In dividing a step's time, reading this much context weighs as much as computing one token."""
_MAX_STEPS_IN_FLIGHT = 64


@dataclass(slots=True, eq=False)
class _Meter:
    wait: Wait = field(default_factory=Wait)
    first_token_ms: float | None = None
    paused_since_ms: float | None = None
    paused_ms: float = 0
    num_pauses: int = 0
    step_ms: float = 0

    def resume(self, now_ms: float) -> None:
        if self.paused_since_ms is not None:
            self.paused_ms += max(now_ms - self.paused_since_ms, 0)
            self.paused_since_ms = None


class Accounts(Mechanism):
    """Relies on the outputs of steps coming back in the order in which they were scheduled."""

    def __init__(self, view: SchedulerView) -> None:
        self._view = view
        self._num_gpus: int = view.config.parallel_config.world_size
        self._meters: dict[str, _Meter] = {}
        self._in_flight: deque[list[tuple[_Meter, float]]] = deque(maxlen=_MAX_STEPS_IN_FLIGHT)
        self._charged_until_ms = 0.0
        self._ended: deque[tuple[int, Account]] = deque(maxlen=MAX_KEPT)
        self._last_sequence = 0

    def on_arrival(self, request: Request) -> None:
        self._meters[request.request_id] = _Meter()

    def on_wait_end(self, request: Request, wait: Wait) -> None:
        if meter := self._meters.get(request.request_id):
            meter.wait, meter.first_token_ms = wait, self._view.now_ms()

    def on_preemption(self, request: Request) -> None:
        """Before the first token, the time until it runs again is part of its wait."""
        meter = self._meters.get(request.request_id)
        if meter and meter.first_token_ms is not None and meter.paused_since_ms is None:
            meter.paused_since_ms = self._view.now_ms()
            meter.num_pauses += 1

    def after_step(self, output: SchedulerOutput) -> None:
        if not output.num_scheduled_tokens:
            return
        now_ms, requests, rows = self._view.now_ms(), self._view.requests, []
        for request_id, num_tokens in output.num_scheduled_tokens.items():
            if meter := self._meters.get(request_id):
                request = requests[request_id]
                context = request.num_computed_tokens / CONTEXT_TOKENS_PER_TOKEN
                rows.append((meter, num_tokens + context))
                # A pause includes restoring the request's KV, or computing it again.
                if meter.paused_since_ms is not None and not request.is_prefill_chunk:
                    meter.resume(now_ms)
        if not self._in_flight:
            self._charged_until_ms = now_ms
        self._in_flight.append(rows)

    def on_step_end(self, step: SchedulerOutput) -> None:
        """Where steps overlap, each is charged the time since the end of the one before."""
        if not (step.num_scheduled_tokens and self._in_flight):
            return
        rows, now_ms = self._in_flight.popleft(), self._view.now_ms()
        elapsed_ms, self._charged_until_ms = max(now_ms - self._charged_until_ms, 0), now_ms
        total = sum(weight for _, weight in rows)
        for meter, weight in rows:
            meter.step_ms += elapsed_ms * weight / total

    def on_finish(self, request: Request) -> None:
        meter = self._meters.pop(request.request_id, None)
        if meter is None or meter.first_token_ms is None or not meter.wait.tag:
            return
        now_ms = self._view.now_ms()
        meter.resume(now_ms)
        account = Account(
            wait=meter.wait,
            output_tokens=request.num_output_tokens,
            decode_ms=round(max(now_ms - meter.first_token_ms - meter.paused_ms, 0)),
            paused_ms=round(meter.paused_ms),
            num_pauses=meter.num_pauses,
            gpu_ms=round(meter.step_ms * self._num_gpus, 1),
        )
        self._ended.append((self._last_sequence, account))

    def report(self, sequence: int, seen: int | None) -> list[Account]:
        """For the snapshot with this `sequence`: what has ended since the one numbered `seen`."""
        self._last_sequence = sequence
        if seen is None:
            return []
        if seen >= sequence:  # That snapshot was of an earlier boot.
            seen = 0
        unseen = takewhile(lambda ended: ended[0] >= seen, reversed(self._ended))
        return [account for _, account in unseen][::-1]

"""The times to wait, fetch and recompute here, by which the gateway compares workers."""

from itertools import islice

from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.request import Request

from coda import wire
from coda.costs.state import PrefillCosts
from coda.engine.admission.fetcher import Fetcher
from coda.engine.admission.frontier import waited_ms
from coda.engine.compat.view import SchedulerView
from coda.engine.mechanism import Mechanism
from coda.engine.tiers.stack import Tiers
from coda.policy.admission import FRONTIER

MEAN_REQUESTS = 30
"""The mean time that a request holds its memory follows about this many of the latest ones."""
SAMPLE_TOKENS = 2048


class Prices(Mechanism):
    def __init__(
        self, view: SchedulerView, tiers: Tiers, fetcher: Fetcher, prefill: PrefillCosts
    ) -> None:
        self._view, self._tiers, self._fetcher, self._prefill = view, tiers, fetcher, prefill
        self._started_ms: dict[str, float] = {}
        self._mean_hold_ms, self._num_ended = 0.0, 0

    def after_step(self, output: SchedulerOutput) -> None:
        for started in output.scheduled_new_reqs:
            self._started_ms[started.req_id] = self._view.now_ms()

    def on_finish(self, request: Request) -> None:
        if (started_ms := self._started_ms.pop(request.request_id, None)) is not None:
            self._num_ended += 1
            hold_ms = max(0.0, self._view.now_ms() - started_ms)
            weight = 1 / min(self._num_ended, MEAN_REQUESTS)
            self._mean_hold_ms += weight * (hold_ms - self._mean_hold_ms)

    def report(self, address: str) -> wire.Remote:
        """By Little's law, the running requests free their memory once in a mean holding time."""
        view, rate, now_ms = self._view, self._fetcher.bytes_per_ms, self._view.now_ms()
        running_tokens = sum(request.num_tokens for request in view.batch())
        return wire.Remote(
            address=address,
            wait_ms_per_token=self._mean_hold_ms / running_tokens if running_tokens else 0,
            fetch_ms=(self._fetcher.queued_bytes + self._tiers.checkpoint_bytes) / rate,
            fetch_ms_per_token=self._tiers.bytes_per_token / rate,
            prefill_ms_per_token=self._prefill.tokens(SAMPLE_TOKENS) / SAMPLE_TOKENS,
            prefill_ms_per_pair=self._prefill.ms_per_pair,
            bytes_per_s=round(rate * 1e3),
            waited_ms={
                tag: round(waited_ms(request, now_ms))
                for request in islice(view.waiting, FRONTIER)
                if not (request.num_preemptions or request.request_id in self._fetcher)
                and (tag := wire.tag_of(request.session_id))
            },
        )

"""Brings a request's KV up into DRAM while it still waits, unless recomputing it is faster."""

from collections.abc import Callable, Iterable
from itertools import islice

from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.request import Request

from coda.engine.admission.frontier import Frontier
from coda.engine.compat.view import SchedulerView
from coda.engine.mechanism import Mechanism
from coda.engine.tiers.stack import Tiers
from coda.policy.admission import FRONTIER
from coda.policy.prefetch import PrefetchPass


class Prefetch(Mechanism):
    def __init__(
        self,
        view: SchedulerView,
        tiers: Tiers,
        frontier: Frontier,
        next_in_line: Callable[[], Iterable[Request]],
    ) -> None:
        self._view, self._tiers, self._frontier = view, tiers, frontier
        self._next_in_line = next_in_line
        self._is_due = False  # KV moves and room appears when a request arrives, starts or ends.

    def on_arrival(self, request: Request) -> None:
        self._is_due = True

    def after_step(self, output: SchedulerOutput) -> None:
        self._is_due |= bool(output.scheduled_new_reqs or output.finished_req_ids)

    def before_step(self) -> None:
        """The end of vLLM's `schedule` submits the reads, and frees the tiering manager's lock."""
        if not self._is_due:
            return
        self._is_due = False
        disk, each = self._tiers.disk, PrefetchPass(self._tiers.dram_bytes, self._tiers.num_bytes)
        for request in sorted(islice(self._next_in_line(), FRONTIER), key=lambda r: r.arrival_time):
            prefix = self._frontier.prefix(request)
            if prefix.disk and disk is not None:
                recompute = self._frontier.cost().recompute_beats_disk(request.num_tokens, prefix)
                disk.decline(request.request_id, recompute)
                if recompute:
                    prefix = prefix._replace(disk=0)
            if each.should_fetch(prefix):
                # The connector's lookup promotes what it finds below DRAM.
                on_gpu = prefix.gpu - prefix.gpu % self._view.block_size
                self._view.connector.get_num_new_matched_tokens(request, on_gpu)

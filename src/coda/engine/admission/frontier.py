"""What a policy asks about a waiting request: the blocks it needs, and the cost of its KV."""

from collections.abc import Iterable, Sequence
from itertools import islice

from vllm.v1.request import Request

from coda.costs.state import StateCosts
from coda.engine.admission.residency import LastSeen, Residency
from coda.engine.compat.view import SchedulerView
from coda.engine.mechanism import Mechanism
from coda.engine.tiers.stack import Tiers
from coda.policy.admission import FRONTIER, Candidate, Prefix, StateCost

NEVER_FITS = 1 << 40
"""The need of a request that no amount of free memory would let in."""


def waited_ms(request: Request, now_ms: float) -> float:
    return max(0.0, now_ms - float(request.arrival_time) * 1e3)


class Frontier(Mechanism):
    """Looks requests up without changing anything in vLLM."""

    def __init__(
        self,
        view: SchedulerView,
        residency: Residency,
        tiers: Tiers | None,
        costs: StateCosts,
        with_context: bool,
    ) -> None:
        self._view, self._residency, self._tiers = view, residency, tiers
        self._block_size, self._pricing = view.block_size, (costs, with_context)
        self._seen = {name: LastSeen() for name, r in view.requests.items() if not r.is_finished()}

    def on_arrival(self, request: Request) -> None:
        self._seen[request.request_id] = LastSeen()

    def on_finish(self, request: Request) -> None:
        self._seen.pop(request.request_id, None)

    def prefix(self, request: Request) -> Prefix:
        seen = self._seen[request.request_id]
        seen.prefix = self._residency.locate(
            request.block_hashes, request.get_max_cache_hit_length(), seen.prefix
        )
        return seen.prefix

    def usable_prefix(self, request: Request) -> Prefix:
        """The cached prefix, less a part on disk that the request was told to recompute."""
        prefix, disk = self.prefix(request), self._tiers and self._tiers.disk
        if prefix.disk and disk and disk.is_declined(request.request_id):
            return prefix._replace(disk=0)
        return prefix

    def kept_prefix(self, request: Request) -> Prefix:
        """What a running request would find, had the blocks that it alone holds been evicted."""
        return self._residency.locate_kept(request.block_hashes, request.get_max_cache_hit_length())

    def num_blocks_needed(self, request: Request) -> int:
        """Free blocks that admitting it would take. Idle cached ones count: they are free now."""
        # vLLM skips a request for as long as other adapters keep the slots busy. Admission must
        # see that it does not fit, to keep those others out when its turn has come.
        if request.lora_request and not self._view.has_adapter_slot(request):
            return NEVER_FITS
        return self._residency.num_blocks_needed(request, self._seen[request.request_id])

    def num_blocks_to_resume(self, hashes: Sequence[bytes]) -> int:
        return self._residency.num_blocks_to_resume(hashes)

    def spare_blocks(self) -> int:
        """The usable blocks that the head of the queue would leave. Negative in overload."""
        needs = map(self.num_blocks_needed, islice(self._view.waiting, FRONTIER))
        return self._view.usable_blocks() - sum(need for need in needs if need < NEVER_FITS)

    def cost(self) -> StateCost:
        """The cost of preparing KV now, behind the queued transfers and its own checkpoint's."""
        (costs, with_context), tiers = self._pricing, self._tiers
        if tiers is None:
            return StateCost(costs, 0, with_context)
        return StateCost(
            costs,
            tiers.bytes_per_token,
            with_context,
            restore_queue_ms=costs.restore(tiers.queued_restore_bytes + tiers.checkpoint_bytes),
            load_queue_ms=costs.load(tiers.queued_load_bytes + tiers.checkpoint_bytes),
        )

    def candidates(self, requests: Iterable[Request], now_ms: float) -> dict[str, Candidate]:
        cost, candidates = self.cost(), {}
        for request in requests:
            request_id, num_tokens = request.request_id, request.num_tokens
            prefix = self.usable_prefix(request)
            candidates[request_id] = Candidate(
                request_id,
                wait_ms=waited_ms(request, now_ms),
                cost_ms=cost(num_tokens, prefix),
                num_new_blocks=-((prefix.gpu - num_tokens) // self._block_size),
            )
        return candidates

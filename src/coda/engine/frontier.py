"""The waiting requests as a policy sees them: what fits, and what each would cost."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from vllm.v1.request import Request

from coda.costs.state import StateCosts
from coda.engine.residency import Residency
from coda.engine.tiers.stack import Tiers
from coda.policy.admission import Candidate, Prefix, StateCost


@dataclass(slots=True)
class _LastSeen:
    num_blocks_in_use: int = 0
    prefix: Prefix = Prefix()  # noqa: RUF009 (immutable)


class Pricing(NamedTuple):
    costs: StateCosts
    with_context: bool


def waited_ms(request: Request, now_ms: float) -> float:
    return max(0.0, now_ms - float(request.arrival_time) * 1e3)


class Frontier:
    """Every method is read-only towards vLLM."""

    def __init__(
        self, residency: Residency, tiers: Tiers | None, block_size: int, pricing: Pricing
    ) -> None:
        self._residency, self._tiers = residency, tiers
        self._block_size, self._pricing = block_size, pricing
        self._seen: dict[str, _LastSeen] = {}

    def add(self, request_id: str) -> None:
        self._seen[request_id] = _LastSeen()

    def remove(self, request_id: str) -> None:
        self._seen.pop(request_id, None)

    def prefix(self, request: Request) -> Prefix:
        seen = self._seen[request.request_id]
        seen.prefix = self._residency.locate(
            request.block_hashes, request.get_max_cache_hit_length(), seen.prefix
        )
        return seen.prefix

    def usable_prefix(self, request: Request) -> Prefix:
        """Without a part on disk that the request is to recompute."""
        prefix, disk = self.prefix(request), self._tiers and self._tiers.disk
        if prefix.disk and disk and disk.is_declined(request.request_id):
            return prefix._replace(disk=0)
        return prefix

    def num_blocks_needed(self, request: Request) -> int:
        """Free blocks that admitting it would take. Idle cached ones count: they are free now."""
        seen = self._seen[request.request_id]
        seen.num_blocks_in_use = self._residency.num_blocks_in_use(
            request.block_hashes, request.get_max_cache_hit_length(), seen.num_blocks_in_use
        )
        return -(-request.num_tokens // self._block_size) - seen.num_blocks_in_use

    def num_blocks_to_resume(self, hashes: Sequence[bytes]) -> int:
        num_tokens = len(hashes) * self._block_size
        return len(hashes) + 1 - self._residency.num_blocks_in_use(hashes, num_tokens, 0)

    def cost(self) -> StateCost:
        """Equation 1, behind the transfers that are queued now."""
        (costs, with_context), tiers = self._pricing, self._tiers
        if tiers is None:
            return StateCost(costs, 0, with_context)
        return StateCost(
            costs,
            tiers.chunk_bytes / tiers.chunk_tokens,
            with_context,
            restore_queue_ms=costs.restore(tiers.queued_restore_bytes),
            load_queue_ms=costs.load(tiers.queued_load_bytes),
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

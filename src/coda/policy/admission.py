"""Which waiting request has its KV state prepared next (the paper's section 4.2)."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from coda.costs.state import StateCosts

FRONTIER = 64
"""The most waiting requests that one decision inspects."""


class Prefix(NamedTuple):
    """A prompt's reusable tokens, as consecutive runs from the nearest tier outwards."""

    gpu: int = 0
    dram: int = 0
    peer: int = 0
    """In the DRAM of another worker on this host."""
    disk: int = 0


@dataclass(frozen=True, slots=True)
class StateCost:
    """The time to prepare a request's KV now: restore + load + prefill (the paper's equation 1)."""

    costs: StateCosts
    bytes_per_token: float
    with_context: bool
    """Whether prefill pays for the context that it attends to. The paper's does not."""
    restore_queue_ms: float = 0
    load_queue_ms: float = 0

    def __call__(self, num_tokens: int, prefix: Prefix) -> float:
        gpu, dram, peer, disk = prefix
        costs, size = self.costs, self.bytes_per_token
        held = gpu + dram + peer + disk
        if self.with_context:
            cost_ms = costs.prefill.with_context(num_tokens - held, held)
        else:
            cost_ms = costs.prefill.tokens(num_tokens - held)
        if held > gpu:
            # A peer's part is copied twice: into this worker's DRAM, then to the GPU.
            cost_ms += self.restore_queue_ms + costs.restore((held - gpu + peer) * size)
        if disk:
            cost_ms += self.load_queue_ms + costs.load(disk * size)
        return cost_ms

    def recompute_beats_disk(self, num_tokens: int, prefix: Prefix) -> bool:
        return self(num_tokens, prefix._replace(disk=0)) < self(num_tokens, prefix)


class Candidate(NamedTuple):
    """A waiting request that fits in usable GPU memory."""

    request_id: str
    wait_ms: float
    cost_ms: float
    num_new_blocks: int


class AdmissionPolicy(Protocol):
    def choose(self, feasible: Sequence[Candidate]) -> Candidate: ...


@dataclass(frozen=True, slots=True)
class TieredAging:
    """Equation 4: admit the cheapest state to prepare; waiting discounts the cost."""

    tau_ms: float = 5_000
    max_wait_ms: float = 20_000

    def choose(self, feasible: Sequence[Candidate]) -> Candidate:
        oldest = max(feasible, key=lambda c: c.wait_ms)
        if oldest.wait_ms >= self.max_wait_ms:
            return oldest
        return min(feasible, key=self._rank)

    def _rank(self, c: Candidate) -> tuple[float, float, int, float]:
        return c.cost_ms / (1 + c.wait_ms / self.tau_ms), c.cost_ms, c.num_new_blocks, -c.wait_ms


class FewestBlocks:
    """CacheWise: admit the request that adds the fewest KV blocks. It can starve the others."""

    def choose(self, feasible: Sequence[Candidate]) -> Candidate:
        return min(feasible, key=lambda c: (c.num_new_blocks, -c.wait_ms))

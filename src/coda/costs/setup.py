"""One worker's hardware and model, as far as the simulator needs them."""

from dataclasses import dataclass

from coda.costs.attention import AttentionProfile
from coda.costs.decode import DecodeCosts
from coda.costs.state import StateCosts


@dataclass(frozen=True, slots=True, kw_only=True)
class Capacity:
    block_size: int
    kv_bytes_per_token: int
    gpu_bytes: int
    """For KV."""
    dram_bytes: int
    disk_bytes: int
    max_model_len: int
    max_num_batched_tokens: int
    max_num_seqs: int

    def __post_init__(self) -> None:
        limits = self.max_model_len, self.max_num_batched_tokens, self.max_num_seqs
        if min(self.block_size, self.kv_bytes_per_token, self.gpu_bytes, *limits) < 1:
            raise ValueError("a capacity's sizes must be positive")
        if min(self.dram_bytes, self.disk_bytes) < 0:
            raise ValueError("a tier's size cannot be negative")

    @property
    def block_bytes(self) -> int:
        return self.block_size * self.kv_bytes_per_token


@dataclass(frozen=True, slots=True, kw_only=True)
class Setup:
    name: str
    is_estimate: bool
    capacity: Capacity
    state: StateCosts
    decode: DecodeCosts
    attention: AttentionProfile | None = None
    """What the cohort policy decides by. Without it, no step is split."""
    speculates: bool = False
    """Whether the decode steps were timed with drafts."""

"""One worker's hardware and model, as far as the simulator needs them."""

from dataclasses import dataclass

from coda.costs.attention import AttentionProfile
from coda.costs.decode import DecodeCosts
from coda.costs.state import StateCosts
from coda.costs.step import StepCosts
from coda.settings import Policy, Speculation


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
class KvLayout:
    """The KV cache groups that vLLM planned for a model. Bytes are counted as in `Capacity`."""

    configs: bytes
    """vLLM's `CacheConfig` and `KVCacheConfig` of one GPU, pickled."""
    token_bytes: float
    """What each token of a running request takes, in the groups that keep all of them."""
    request_bytes: int
    """What a running request takes besides, for its windows and recurrent states."""
    is_recurrent: bool


@dataclass(frozen=True, slots=True, kw_only=True)
class MtpHead:
    """A model's own layer for multi-token prediction, which drafts one token in each pass."""

    steps: StepCosts
    weight_bytes: int
    kv_bytes_per_token: int


@dataclass(frozen=True, slots=True, kw_only=True)
class Setup:
    name: str
    is_estimate: bool
    num_gpus: int = 1
    capacity: Capacity
    state: StateCosts
    decode: DecodeCosts
    """Under vLLM's default attention backend."""
    steps: StepCosts | None = None
    """Without it, steps take the times of `decode` and of `state.prefill`."""
    mtp: MtpHead | None = None
    layout: KvLayout | None = None
    """Without it, KV is one group of full attention."""
    blocks_per_chunk: int = 1
    """Of the tiers. More than one is an approximation: see `coda.engine.virtual.coarse`."""
    attention: AttentionProfile | None = None
    """What the cohort policy decides by. Without it, no step is split."""
    speculates: bool = False
    """Whether the decode steps were timed with drafts."""
    notes: tuple[str, ...] = ()
    """What an estimate rests on. Every result repeats them."""
    serve_arguments: tuple[str, ...] = ()
    """The model and the flags for vLLM that give this setup, as far as they are known."""

    def drafts_by_mtp(self, policy: Policy) -> bool:
        return self.mtp is not None and policy.speculation in (Speculation.MTP, Speculation.AUTO)

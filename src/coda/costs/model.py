"""A model's shape: all that its memory and its step times depend on.

Each class describes `count` equal layers. `shard` gives one GPU's part of a whole model.
"""

from dataclasses import dataclass, replace
from enum import StrEnum
from typing import Literal


class Precision(StrEnum):
    BF16 = "bf16"
    FP8 = "fp8"
    NVFP4 = "nvfp4"
    W4A16 = "w4a16"
    """Weights of four bits that are widened as they are read: AWQ, GPTQ and MXFP4."""

    @property
    def bytes(self) -> float:
        """Of one number, with its share of the scales."""
        return {"bf16": 2.0, "fp8": 1.0, "nvfp4": 0.5625, "w4a16": 0.53125}[self]


class AttentionKind(StrEnum):
    HEADS = "heads"
    """Keys and values for each KV head: multi-head and grouped-query attention."""
    LATENT = "latent"
    """Multi-head latent attention (MLA): one compressed entry that all heads read."""
    SPARSE = "sparse"
    """MLA in which each query reads only the entries that an indexer picked for it."""
    INDEXER = "indexer"
    """Scores the whole context, to pick those entries. Each GPU runs all of its heads."""


@dataclass(frozen=True, slots=True)
class Linear:
    count: int
    outputs: int
    inputs: int
    precision: Precision
    split: Literal["outputs", "inputs"] | None
    """The dimension that tensor parallelism divides."""

    def shard(self, num_gpus: int) -> "Linear":
        if self.split == "outputs":
            return replace(self, outputs=-(-self.outputs // num_gpus))
        return replace(self, inputs=-(-self.inputs // num_gpus)) if self.split else self

    @property
    def weight_bytes(self) -> float:
        return self.count * self.outputs * self.inputs * self.precision.bytes


@dataclass(frozen=True, slots=True)
class Experts:
    count: int
    num_experts: int
    num_active: int
    hidden_size: int
    expert_size: int
    precision: Precision
    num_matrices: int = 3
    """In one expert: two, or three if it is gated."""
    num_ranks: int = 1
    """The GPUs over which whole experts are spread."""

    def shard(self, num_gpus: int, is_expert_parallel: bool) -> "Experts":
        if is_expert_parallel:
            return replace(self, num_ranks=num_gpus)
        return replace(self, expert_size=-(-self.expert_size // num_gpus))

    @property
    def expert_weights(self) -> int:
        return self.num_matrices * self.hidden_size * self.expert_size

    @property
    def weight_bytes(self) -> float:
        local = self.count * self.num_experts / self.num_ranks
        return local * self.expert_weights * self.precision.bytes


@dataclass(frozen=True, slots=True)
class AttentionLayers:
    count: int
    num_heads: int
    num_kv_heads: int
    key_size: int
    value_size: int
    precision: Precision = Precision.BF16
    """Of the KV."""
    kind: AttentionKind = AttentionKind.HEADS
    reach: int | None = None
    """The most tokens that one query reads: a window, or what an indexer picks."""
    expanded_size: int = 0
    """Of a head's key and value together, where a prefill expands latent entries to those."""
    tokens_per_entry: int = 1
    """Above one where several tokens are compressed into one entry of KV."""

    def shard(self, num_gpus: int) -> "AttentionLayers":
        if self.kind is AttentionKind.INDEXER:
            return self
        heads, kv_heads = (max(1, n // num_gpus) for n in (self.num_heads, self.num_kv_heads))
        return replace(self, num_heads=heads, num_kv_heads=kv_heads)

    @property
    def token_bytes(self) -> float:
        """One token's KV in one layer. A latent entry's value is a part of its key."""
        size = self.key_size + self.value_size * (self.kind is AttentionKind.HEADS)
        return self.num_kv_heads * size * self.precision.bytes / self.tokens_per_entry

    @property
    def pair_flops(self) -> float:
        """For one query and one token of context, in one layer."""
        return 2 * self.num_heads * (self.key_size + self.value_size) / self.tokens_per_entry


@dataclass(frozen=True, slots=True, kw_only=True)
class ModelShape:
    num_layers: int
    hidden_size: int
    vocab_size: int
    linears: tuple[Linear, ...]
    """Without the output head."""
    attention: tuple[AttentionLayers, ...]
    experts: tuple[Experts, ...] = ()
    num_recurrent_layers: int = 0
    state_bytes: int = 0
    """One request's state in one recurrent layer."""
    other_bytes: float = 0
    """Weights that take memory but no time in a step: embeddings, and encoders of images."""

    @property
    def output_head(self) -> Linear:
        return Linear(1, self.vocab_size, self.hidden_size, Precision.BF16, "outputs")

    @property
    def layer_bytes(self) -> float:
        return sum(each.weight_bytes for each in self.linears) + sum(
            each.weight_bytes for each in self.experts
        )

    @property
    def weight_bytes(self) -> float:
        return self.layer_bytes + self.output_head.weight_bytes + self.other_bytes

    @property
    def kv_bytes_per_token(self) -> int:
        """In the layers that keep every token."""
        kept = (a for a in self.attention if a.reach is None or a.kind is AttentionKind.SPARSE)
        return round(sum(layers.count * layers.token_bytes for layers in kept))

    def shard(self, num_gpus: int, is_expert_parallel: bool = False) -> "ModelShape":
        return replace(
            self,
            vocab_size=-(-self.vocab_size // num_gpus),
            linears=tuple(each.shard(num_gpus) for each in self.linears),
            attention=tuple(each.shard(num_gpus) for each in self.attention),
            experts=tuple(each.shard(num_gpus, is_expert_parallel) for each in self.experts),
            state_bytes=self.state_bytes // num_gpus,
            other_bytes=self.other_bytes / num_gpus,
        )

"""The setups of the paper's reproduction, with step times fitted to the paper's own figures.

The paper's engine was slower than vLLM's kernels are by NVIDIA's measurements, and its loads only
mean the same at its speed. Every other simulation uses the setups of `coda.sim.estimates`.

"The paper" is Jiang et al., arXiv 2610.03088. A model's shape is that of its `config.json`, and a
GPU's rates are those of NVIDIA's datasheet for the SXM part, without sparsity.
"""

import math
from dataclasses import dataclass, replace
from functools import cache

from coda.costs.curve import Curve
from coda.costs.decode import DecodeCosts
from coda.costs.setup import Capacity, Setup
from coda.costs.state import PrefillCosts, StateCosts
from coda.sim.estimates import (
    BLOCK_SIZE,
    DISK_BYTES_PER_GPU,
    DISK_BYTES_PER_S,
    DRAM_BYTES_PER_GPU,
    KV_BYTES_BESIDE_30B,
    attention_profile,
)

# The paper's findings 5 and 7: at the median, lengths vary by 0.58 of their mean, and a step takes
# 25.95% longer than on equal lengths. Its GPUs then held five contexts of 67,000 tokens each.
MEDIAN_VARIATION, MEDIAN_SLOWDOWN = 0.58, 0.2595
MEDIAN_BATCH = [67_000] * 5

BANDWIDTH_SHARE = 0.45
"""Of the datasheet's memory bandwidth, what a step achieves. The one fitted constant: to the
paper's baselines' time between tokens, as docs/step-times.md shows. It is frozen."""
FLOPS_SHARE = 0.5
"""Assumed. The paper's median recompute, 8.8 s, is then a context of about 46,000 tokens."""
LAYER_MS = 0.1
"""Assumed: a layer's kernel launches, with its share of sampling and scheduling."""
ALL_REDUCE_MS = 0.02
"""Assumed: the latency of one all-reduce. A layer has two."""


@dataclass(frozen=True, slots=True)
class Model:
    """A mixture of experts, with weights of one byte and KV of two."""

    name: str
    num_layers: int
    hidden_size: int
    num_query_heads: int
    expert_size: int
    max_model_len: int
    num_kv_heads: int = 4
    head_size: int = 128
    num_experts: int = 128
    num_active_experts: int = 8
    vocab_size: int = 151_936

    def parameters(self, num_experts: float) -> float:
        """With this many experts of each layer; and the output head, but not the embeddings."""
        attention = 2 * (self.num_query_heads + self.num_kv_heads) * self.head_size
        layer = attention + 3 * self.expert_size * num_experts
        return self.hidden_size * (self.num_layers * layer + self.vocab_size)

    def bytes_read(self, num_tokens: float) -> float:
        """By one pass, if each token picks its experts at random."""
        unpicked = (1 - self.num_active_experts / self.num_experts) ** num_tokens
        return self.parameters(self.num_experts * (1 - unpicked))


@dataclass(frozen=True, slots=True)
class Gpu:
    memory_bytes_per_s: float
    flops: float
    """In bfloat16."""
    pcie_bytes_per_s: float
    nvlink_bytes_per_s: float
    max_num_batched_tokens: int
    """vLLM's default for this GPU, as is `max_num_seqs`."""
    max_num_seqs: int


QWEN3_30B = Model(
    "Qwen/Qwen3-Coder-30B-A3B-Instruct-FP8", 48, 2048, 32, expert_size=768, max_model_len=262_144
)
# The paper's Qwen3-235B-A22B, in the release that takes long contexts.
QWEN3_235B = Model(
    "Qwen/Qwen3-235B-A22B-Instruct-2507-FP8", 94, 4096, 64, expert_size=1536, max_model_len=131_072
)
A100 = Gpu(2039e9, 312e12, 31.5e9, 300e9, 2048, 256)


@dataclass(frozen=True, slots=True)
class Deployment:
    """One worker: a model over `num_gpus` of 80 GB, tensor-parallel."""

    model: Model
    gpu: Gpu
    num_gpus: int = 1

    def setup(self, name: str) -> Setup:
        capacity, decode = self._capacity(), self._decode()
        state = StateCosts(
            self._prefill(),
            restore=Curve((self.gpu.pcie_bytes_per_s * self.num_gpus,), (1e3,)),
            load=Curve((DISK_BYTES_PER_S,), (1e3,)),
        )
        return Setup(
            name=name,
            is_estimate=True,
            capacity=capacity,
            state=state,
            decode=decode,
            attention=attention_profile(decode, capacity),
            notes=("Step times are an estimate, fitted to the paper's figures.",),
        )

    def _capacity(self) -> Capacity:
        usable_bytes = KV_BYTES_BESIDE_30B + QWEN3_30B.bytes_read(math.inf)
        return Capacity(
            block_size=BLOCK_SIZE,
            kv_bytes_per_token=self._kv_bytes_per_token(),
            gpu_bytes=round(self.num_gpus * usable_bytes - self.model.bytes_read(math.inf)),
            dram_bytes=self.num_gpus * DRAM_BYTES_PER_GPU,
            disk_bytes=self.num_gpus * DISK_BYTES_PER_GPU,
            max_model_len=self.model.max_model_len,
            max_num_batched_tokens=self.gpu.max_num_batched_tokens,
            max_num_seqs=self.gpu.max_num_seqs,
        )

    def _kv_bytes_per_token(self) -> int:
        model = self.model
        num_heads = max(model.num_kv_heads, self.num_gpus)  # Each GPU holds at least one.
        return 4 * model.num_layers * num_heads * model.head_size

    def _decode(self) -> DecodeCosts:
        sizes = tuple(2.0**power for power in range(11))
        rows = Curve(sizes, tuple(map(self._pass_ms, sizes)))
        even = DecodeCosts(rows, self._read_ms(self._kv_bytes_per_token()), mixed_penalty=0.0)
        observed = replace(self, model=QWEN3_30B, num_gpus=1)
        attention_ms = observed._read_ms(sum(MEDIAN_BATCH) * observed._kv_bytes_per_token())
        extra_ms = MEDIAN_SLOWDOWN * (observed._pass_ms(len(MEDIAN_BATCH)) + attention_ms)
        return replace(even, mixed_penalty=extra_ms / attention_ms / MEDIAN_VARIATION)

    def _prefill(self) -> PrefillCosts:
        model, chunk = self.model, self.gpu.max_num_batched_tokens
        pair_ms = self._compute_ms(4 * model.num_layers * model.num_query_heads * model.head_size)
        sizes = tuple(2.0**power for power in range(18))
        times = (
            self._pass_ms(min(n, chunk)) * max(1, n / chunk) + n * n * pair_ms / 2 for n in sizes
        )
        return PrefillCosts(
            Curve(sizes, tuple(times)), pair_ms, self._read_ms(self._kv_bytes_per_token())
        )

    def _pass_ms(self, num_tokens: float) -> float:
        """All of a step but attention."""
        model, layer_ms = self.model, LAYER_MS
        if self.num_gpus > 1:
            ring_bytes = 4 * num_tokens * model.hidden_size * (1 - 1 / self.num_gpus)
            layer_ms += 2 * (ALL_REDUCE_MS + 1e3 * ring_bytes / self.gpu.nvlink_bytes_per_s)
        compute_ms = self._compute_ms(2 * num_tokens * model.parameters(model.num_active_experts))
        return (
            model.num_layers * layer_ms + self._read_ms(model.bytes_read(num_tokens)) + compute_ms
        )

    def _read_ms(self, num_bytes: float) -> float:
        return 1e3 * num_bytes / (self.num_gpus * self.gpu.memory_bytes_per_s * BANDWIDTH_SHARE)

    def _compute_ms(self, num_operations: float) -> float:
        return 1e3 * num_operations / (self.num_gpus * self.gpu.flops * FLOPS_SHARE)


DEPLOYMENTS = {
    "a100-qwen3-30b": Deployment(QWEN3_30B, A100),
    "8xa100-qwen3-235b": Deployment(QWEN3_235B, A100, num_gpus=8),
}


@cache
def named(name):
    return DEPLOYMENTS[name].setup(name)

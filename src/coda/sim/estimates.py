"""Setups for hardware that is not at hand, estimated from a model's shape and a GPU's operators.

The three named setups have the memory of the paper's hosts (Jiang et al., arXiv 2610.03088).
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from coda.costs import estimate
from coda.costs import gpu as gpus
from coda.costs.attention import AttentionProfile
from coda.costs.curve import Curve
from coda.costs.decode import DecodeCosts
from coda.costs.gpu import Gpu
from coda.costs.model import AttentionLayers, Experts, Linear, ModelShape, Precision
from coda.costs.operators import Operators
from coda.costs.setup import Capacity, MtpHead, Setup
from coda.costs.state import StateCosts
from coda.engine.attention.planner import Division
from coda.engine.attention.protocol import Clock, Limits, Protocol

GIB = 1 << 30

# The paper's section 3: four A100-80GB with Qwen3-30B, 384 GiB of DRAM and a 2 TiB SSD.
KV_BYTES_BESIDE_30B = int(33.91 * GIB)
DRAM_BYTES_PER_GPU = 96 * GIB
DISK_BYTES_PER_GPU = 512 * GIB
DISK_BYTES_PER_S = 6.9e9

BLOCK_SIZE = 256
"""The chunk that offloading moves. It also keeps a simulation fast."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Deployment:
    """One worker: a model over `num_gpus` that are tensor-parallel."""

    model: str
    shape: ModelShape
    max_model_len: int
    gpu: Gpu
    num_gpus: int = 1
    is_expert_parallel: bool = False
    mtp: ModelShape | None = None

    @property
    def shard(self) -> ModelShape:
        return self.shape.shard(self.num_gpus, self.is_expert_parallel)

    def capacity(self, kv_bytes: int) -> Capacity:
        """With `kv_bytes` on all of its GPUs together, and vLLM's default limits for the GPU."""
        is_large = self.gpu.memory_gib >= 70 and self.gpu.compute_capability > 8
        chunk_tokens = 16_384 if self.gpu.memory_gib >= 160 else 8192
        return Capacity(
            block_size=BLOCK_SIZE,
            kv_bytes_per_token=self.num_gpus * self.shard.kv_bytes_per_token,
            gpu_bytes=kv_bytes,
            dram_bytes=self.num_gpus * DRAM_BYTES_PER_GPU,
            disk_bytes=self.num_gpus * DISK_BYTES_PER_GPU,
            max_model_len=self.max_model_len,
            max_num_batched_tokens=chunk_tokens if is_large else 2048,
            max_num_seqs=1024 if is_large else 256,
        )

    def setup(self, name: str, capacity: Capacity, flags: tuple[str, ...]) -> Setup:
        """`flags` are those for vLLM, beside the model and its parallelism."""
        operators, parallel = Operators.of(self.gpu), (self.num_gpus, self.is_expert_parallel)
        steps = estimate.step_costs(self.shape, operators, *parallel)
        decode, head = steps.decode(), None
        if self.mtp is not None:
            shard = self.mtp.shard(*parallel)
            head = MtpHead(
                steps=estimate.step_costs(self.mtp, operators, *parallel),
                weight_bytes=round(self.num_gpus * shard.layer_bytes),
                kv_bytes_per_token=self.num_gpus * shard.kv_bytes_per_token,
            )
        return Setup(
            name=name,
            is_estimate=True,
            capacity=capacity,
            state=StateCosts(
                steps.prefill(capacity.max_num_batched_tokens),
                restore=Curve((1e9 * self.gpu.pcie_gb_per_s * self.num_gpus,), (1e3,)),
                load=Curve((DISK_BYTES_PER_S,), (1e3,)),
            ),
            decode=decode,
            steps=steps,
            mtp=head,
            attention=attention_profile(decode, capacity) if decode.mixed_penalty else None,
            notes=(estimate.basis(operators),),
            serve_arguments=(
                self.model,
                *flags,
                f"--tensor-parallel-size={self.num_gpus}",
                *["--enable-expert-parallel"] * self.is_expert_parallel,
            ),
        )


def _qwen3(num_layers: int, hidden_size: int, num_heads: int, expert_size: int) -> ModelShape:
    """One of Qwen3's mixtures of experts in FP8, as its `config.json` gives it."""
    vocab_size, fp8 = 151_936, Precision.FP8
    return ModelShape(
        num_layers=num_layers,
        hidden_size=hidden_size,
        vocab_size=vocab_size,
        linears=(
            Linear(num_layers, (num_heads + 8) * 128, hidden_size, fp8, "outputs"),
            Linear(num_layers, hidden_size, num_heads * 128, fp8, "inputs"),
            Linear(num_layers, 128, hidden_size, Precision.BF16, None),
        ),
        attention=(AttentionLayers(num_layers, num_heads, 4, 128, 128),),
        experts=(Experts(num_layers, 128, 8, hidden_size, expert_size, fp8),),
        other_bytes=2 * vocab_size * hidden_size,
    )


_SMALL = Deployment(
    model="Qwen/Qwen3-Coder-30B-A3B-Instruct-FP8",
    shape=_qwen3(48, 2048, 32, 768),
    max_model_len=262_144,
    gpu=gpus.known()["a100"],
)
DEPLOYMENTS = {
    "a100-qwen3-30b": _SMALL,
    # The paper's Qwen3-235B-A22B, in the release that takes long contexts.
    "8xa100-qwen3-235b": Deployment(
        model="Qwen/Qwen3-235B-A22B-Instruct-2507-FP8",
        shape=_qwen3(94, 4096, 64, 1536),
        max_model_len=131_072,
        gpu=gpus.known()["a100"],
        num_gpus=8,
        is_expert_parallel=True,
    ),
    "h100-qwen3-30b": replace(_SMALL, gpu=gpus.known()["h100"]),
}


def named_setup(name: str) -> Setup:
    """Each GPU has as much room for weights and KV as the paper's had."""
    deployment = DEPLOYMENTS[name]
    spare_bytes = _SMALL.shape.weight_bytes - deployment.shard.weight_bytes
    capacity = deployment.capacity(deployment.num_gpus * round(KV_BYTES_BESIDE_30B + spare_bytes))
    flags = f"--max-model-len={deployment.max_model_len}", f"--block-size={BLOCK_SIZE}"
    return deployment.setup(name, capacity, flags)


def attention_profile(decode: DecodeCosts, capacity: Capacity) -> AttentionProfile:
    """What `coda profile` would fit on a GPU that behaved as `decode` says."""

    def prepare(lengths: np.ndarray, division: Division) -> Clock:
        cohorts = lengths[: division.cut].tolist(), lengths[division.cut :].tolist()
        time_ms = sum(decode.launch_ms(cohort) for cohort in cohorts if cohort)
        return lambda: time_ms

    # Requests share prefixes, so a step can attend to more tokens than memory holds.
    num_blocks = 2 * (capacity.gpu_bytes // capacity.block_bytes)
    limits = Limits(capacity.max_num_seqs, capacity.max_model_len, num_blocks, capacity.block_size)
    return Protocol(prepare, limits, can_balance=False).run(budget_s=math.inf)

"""Setups for hardware that is not at hand, estimated from a model's shape and a GPU's operators.

The three named setups have the memory of the paper's hosts (Jiang et al., arXiv 2610.03088).
"""

import math
from dataclasses import dataclass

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
    shard: ModelShape
    """What each GPU holds, as is `mtp`."""
    mtp: ModelShape | None = None
    gpu: Gpu
    num_gpus: int
    num_copies: int
    """The GPUs whose KV differs. It is one under MLA, where each holds the same."""
    is_expert_parallel: bool
    has_fa2: bool
    """Whether vLLM's default backend is FlashAttention 2."""

    def setup(self, name: str, capacity: Capacity, flags: tuple[str, ...]) -> Setup:
        """`flags` are those for vLLM, beside the model and its parallelism."""
        operators = Operators.of(self.gpu)
        steps = estimate.step_costs(self.shard, operators, self.num_gpus, has_fa2=self.has_fa2)
        decode, head = steps.decode(), None
        if self.mtp is not None:
            head = MtpHead(
                steps=estimate.step_costs(self.mtp, operators, self.num_gpus, has_fa2=self.has_fa2),
                weight_bytes=round(self.num_gpus * self.mtp.layer_bytes),
                kv_bytes_per_token=self.num_copies * self.mtp.kv_bytes_per_token,
            )
        return Setup(
            name=name,
            is_estimate=True,
            num_gpus=self.num_gpus,
            capacity=capacity,
            state=StateCosts(
                steps.prefill(capacity.max_num_batched_tokens),
                restore=Curve((1e9 * self.gpu.pcie_gb_per_s * self.num_copies,), (1e3,)),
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


@dataclass(frozen=True, slots=True)
class Named:
    model: str
    shape: ModelShape
    max_model_len: int
    gpu: str
    num_gpus: int = 1

    @property
    def deployment(self) -> Deployment:
        is_spread = self.num_gpus > 1
        return Deployment(
            model=self.model,
            shard=self.shape.shard(self.num_gpus, is_spread),
            gpu=gpus.known()[self.gpu],
            num_gpus=self.num_gpus,
            num_copies=self.num_gpus,
            is_expert_parallel=is_spread,
            has_fa2=self.gpu == "a100",
        )

    def setup(self, name: str) -> Setup:
        """Each GPU has as much room for weights and KV as the paper's had."""
        deployment, count = self.deployment, self.num_gpus
        spare_bytes = _SMALL[1].weight_bytes - deployment.shard.weight_bytes
        # vLLM's defaults for each GPU.
        num_tokens, num_seqs = (2048, 256) if self.gpu == "a100" else (8192, 1024)
        capacity = Capacity(
            block_size=BLOCK_SIZE,
            kv_bytes_per_token=count * deployment.shard.kv_bytes_per_token,
            gpu_bytes=count * round(KV_BYTES_BESIDE_30B + spare_bytes),
            dram_bytes=count * DRAM_BYTES_PER_GPU,
            disk_bytes=count * DISK_BYTES_PER_GPU,
            max_model_len=self.max_model_len,
            max_num_batched_tokens=num_tokens,
            max_num_seqs=num_seqs,
        )
        flags = f"--max-model-len={self.max_model_len}", f"--block-size={BLOCK_SIZE}"
        return deployment.setup(name, capacity, flags)


_SMALL = "Qwen/Qwen3-Coder-30B-A3B-Instruct-FP8", _qwen3(48, 2048, 32, 768), 262_144
# The paper's Qwen3-235B-A22B, in the release that takes long contexts.
_LARGE = "Qwen/Qwen3-235B-A22B-Instruct-2507-FP8", _qwen3(94, 4096, 64, 1536), 131_072
DEPLOYMENTS = {
    "a100-qwen3-30b": Named(*_SMALL, "a100"),
    "8xa100-qwen3-235b": Named(*_LARGE, "a100", num_gpus=8),
    "h100-qwen3-30b": Named(*_SMALL, "h100"),
}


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

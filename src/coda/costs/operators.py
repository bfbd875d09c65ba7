"""How long one operator takes on a GPU, from the work that it does.

`operators.json` holds four rates for each GPU and operator. `scripts/fit_operators.py` fitted them
to the timings of vLLM's kernels in NVIDIA's `aiconfigurator-core`. An operator without rates there
gets a roofline: fixed shares of the datasheet's bandwidth and arithmetic.
"""

from dataclasses import dataclass, field
from functools import cache
from importlib.resources import files
from math import hypot, log, sqrt
from typing import NamedTuple

import msgspec

from coda.costs.gpu import Gpu
from coda.costs.model import AttentionKind, AttentionLayers, Experts, Linear, Precision

ROOFLINE_LAUNCH_MS = 0.01
ROOFLINE_MEMORY_SHARE = 0.8
ROOFLINE_FLOPS_SHARE = 0.55
ROOFLINE_LINK_SHARE = 0.4


class Work(NamedTuple):
    bytes: float
    flops: float = 0
    items: float = 0
    """What has a fixed cost for each: a request's KV heads, or the numbers in activations."""


@dataclass(frozen=True, slots=True)
class Rates:
    launch_ms: float
    gb_per_s: float
    tflops: float
    item_ns: float = 0

    def read_ms(self, num_bytes: float) -> float:
        return num_bytes / (1e6 * self.gb_per_s)

    def compute_ms(self, flops: float) -> float:
        return flops / (1e9 * self.tflops)

    def ms(self, work: Work) -> float:
        return self.launch_ms + self.running_ms(work)

    def running_ms(self, work: Work) -> float:
        """Reading and arithmetic overlap, but not fully: they add as a right angle's sides do."""
        overlapped_ms = hypot(self.read_ms(work.bytes), self.compute_ms(work.flops))
        return work.items * self.item_ns / 1e6 + overlapped_ms


class Table(msgspec.Struct):
    source: str
    gpus: dict[str, dict[str, Rates]]


@cache
def table() -> Table:
    data = files("coda.costs").joinpath("operators.json").read_bytes()
    return msgspec.json.decode(data, type=Table)


@dataclass(slots=True)
class Operators:
    """One GPU's rates. It remembers which operators were asked for that nobody measured."""

    gpu: Gpu
    measured: dict[str, Rates]
    borrowed: set[str] = field(default_factory=set)
    """Those that were measured only in BF16, whose rates stand in."""
    rooflines: set[str] = field(default_factory=set)

    @classmethod
    def of(cls, gpu: Gpu) -> "Operators":
        return cls(gpu, table().gpus.get(gpu.name, {}))

    def rates(self, operator: str, precision: Precision = Precision.BF16) -> Rates:
        if found := self.measured.get(f"{operator} {precision}"):
            return found
        if found := self.measured.get(f"{operator} {Precision.BF16}"):
            self.borrowed.add(f"{operator} in {precision.upper()}")
            return found
        self.rooflines.add(operator)
        return roofline(self.gpu, operator, precision)


def roofline(gpu: Gpu, operator: str, precision: Precision) -> Rates:
    speedups = {Precision.FP8: 2 if gpu.has_fp8 else 1, Precision.NVFP4: 4 if gpu.has_fp4 else 1}
    tflops = ROOFLINE_FLOPS_SHARE * gpu.bf16_tflops * speedups.get(precision, 1)
    if operator.startswith("all-reduce"):
        return Rates(ROOFLINE_LAUNCH_MS, ROOFLINE_LINK_SHARE * gpu.link_gb_per_s, tflops)
    return Rates(ROOFLINE_LAUNCH_MS, ROOFLINE_MEMORY_SHARE * gpu.memory_gb_per_s, tflops)


def linear_work(layer: Linear, num_tokens: float) -> Work:
    weights = layer.outputs * layer.inputs
    activations = num_tokens * (layer.outputs + layer.inputs)
    return Work(weights * layer.precision.bytes, 2 * num_tokens * weights, activations)


def experts_work(layer: Experts, num_tokens: float) -> Work:
    """On the busiest GPU, if each token picks its experts at random."""
    unpicked = (1 - layer.num_active / layer.num_experts) ** num_tokens
    local = layer.num_experts / layer.num_ranks
    mean = local * (1 - unpicked)
    woken = min(local, mean + sqrt(mean * unpicked * log(layer.num_ranks)))
    picks = num_tokens * layer.num_active / layer.num_ranks
    weights = layer.expert_weights
    activations = num_tokens * layer.num_active * layer.hidden_size
    return Work(woken * weights * layer.precision.bytes, 2 * picks * weights, activations)


def decode_work(layer: AttentionLayers, num_rows: int, context_tokens: int) -> Work:
    """Of rows that each have one query and this much context."""
    tokens = num_rows * min(context_tokens, layer.reach or context_tokens)
    return Work(
        tokens * layer.token_bytes, tokens * layer.pair_flops, num_rows * layer.num_kv_heads
    )


def prefill_work(layer: AttentionLayers, num_pairs: float, num_tokens: float) -> Work:
    """Only sparse attention reads KV anew for each query."""
    size = layer.expanded_size or layer.key_size + layer.value_size
    num_bytes = num_pairs * layer.token_bytes * (layer.kind is AttentionKind.SPARSE)
    flops = 2 * num_pairs * layer.num_heads * size / layer.tokens_per_entry
    return Work(num_bytes, flops, num_tokens * layer.num_heads * size)


def recurrent_decode_work(state_bytes: int, num_tokens: float) -> Work:
    return Work(2 * state_bytes * num_tokens)


def recurrent_prefill_work(state_bytes: int, num_tokens: float) -> Work:
    """A state is of four-byte numbers, and a token takes about eight operations on each."""
    return Work(0, 2 * state_bytes * num_tokens)


def attended_pairs(new_tokens: int, context_tokens: int, reach: int | None) -> float:
    """The pairs of a query and a token that it reads, in a causal prefill."""
    growing = new_tokens if reach is None else min(new_tokens, max(0, reach - context_tokens))
    return growing * (context_tokens + growing / 2) + (new_tokens - growing) * (reach or 0)

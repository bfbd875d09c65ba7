"""Reads the timings of vLLM's kernels that NVIDIA ships in `aiconfigurator-core` (Apache-2.0).

The package is no dependency of Coda: `uv pip install aiconfigurator-core==0.12.0 pandas pyarrow`.
Rows that an agent's load never meets are left out, such as contexts under 4,000 tokens.
"""

from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import pandas as pd

from coda.costs import operators as work
from coda.costs.estimate import operator_of
from coda.costs.model import AttentionKind, AttentionLayers, Experts, Linear, Precision
from coda.costs.operators import Work

PACKAGE = Path(find_spec("aiconfigurator_core").origin).parent
SYSTEMS = {
    "a100": "a100_sxm",
    "h100": "h100_sxm",
    "h200": "h200_sxm",
    "b200": "b200_sxm",
    "b300": "b300_sxm",
    "l40s": "l40s",
    "rtx-pro-6000": "rtx_pro_6000_server",
}
HELD_OUT = (4, 32, 256, 2048, 8192)
"""Rows with this many requests (decoding) or tokens (anything else) take no part in the fit."""
KV = {"bfloat16": Precision.BF16, "fp8": Precision.FP8}
EXPERTS = {
    Precision.BF16: ["bfloat16"],
    Precision.FP8: [
        "fp8_block",
        "fp8",
    ],  # The first that was measured.
    Precision.NVFP4: ["nvfp4"],
    Precision.W4A16: ["w4a16_mxfp4"],
}
LINEARS = {**KV, "nvfp4": Precision.NVFP4}
"""Without `fp8_block`: those rows time Python's launch, 60 to 300 microseconds at any size."""
MLA = {
    "deepseek-ai/DeepSeek-V3": (7168, 1536, 128, 128, 0),
    "deepseek-ai/DeepSeek-V3.2": (7168, 1536, 128, 128, 64),
    "zai-org/GLM-5": (6144, 2048, 192, 256, 32),
}
"""The hidden size, the query's rank, a head's key and value sizes, and the indexer's heads."""


@dataclass(frozen=True)
class Row:
    """One timing, of one operator or of a module of several."""

    parts: dict[str, Work]
    """By the operator's name in the fitted table."""
    ms: float
    size: int
    shape: object
    """The layer that was timed."""
    context: int = 0
    linears: tuple[Linear, ...] = ()
    """The module's projections. The time includes them."""
    num_tokens: int = 0

    @property
    def is_held_out(self):
        return self.size in HELD_OUT


def frame(gpu, folder, name):
    """Of the latest vLLM that was measured. None if there is none."""
    paths = (PACKAGE / "systems/data" / SYSTEMS[gpu] / folder / "vllm").glob(
        f"*/{name}_perf.parquet"
    )
    path = max(paths, key=lambda p: [int(n) for n in p.parent.name.split(".")], default=None)
    return None if path is None else pd.read_parquet(path)


def _select(gpu, folder, name, query):
    found = frame(gpu, folder, name)
    if found is not None and "window_size" in found:
        found = found[found.window_size == 0]
    return [] if found is None else found.query(query).itertuples()


def _linears(gpu):
    query = "n >= 512 and k >= 512 and m <= 8192 and (m < 3 or m % 4 == 0)"
    for r in _select(gpu, "gemm", "gemm", query):
        if precision := LINEARS.get(r.gemm_dtype):
            layer = Linear(1, r.n, r.k, precision, None)
            yield Row({f"linear {precision}": work.linear_work(layer, r.m)}, r.latency, r.m, layer)


def _experts(gpu):
    query = (
        "distribution == 'power_law_1.01' and num_tokens <= 8192 and num_experts >= 32 "
        "and moe_tp_size * moe_ep_size <= 8 and inter_size not in (1856, 2688, 5120)"
    )  # Those sizes are of experts without a gate.
    rows = list(_select(gpu, "moe", "moe", query))
    types = {r.moe_dtype for r in rows}
    chosen = {next((n for n in names if n in types), None): p for p, names in EXPERTS.items()}
    for r in rows:
        if (precision := chosen.get(r.moe_dtype)) and "situ" not in r.kernel_source:
            sizes = r.num_experts, r.topk, r.hidden_size, r.inter_size // r.moe_tp_size
            layer = Experts(1, *sizes, precision, num_ranks=r.moe_ep_size)
            parts = {f"experts {precision}": work.experts_work(layer, r.num_tokens)}
            yield Row(parts, r.latency, r.num_tokens, layer)


def _all_reduces(gpu):
    query = "backend == 'vllm_graph' and 2048 <= message_size <= 2**26"
    for r in _select(gpu, "comm", "custom_allreduce", query):
        parts = {f"all-reduce over {r.num_gpus} bf16": Work(2 * r.message_size)}
        yield Row(parts, r.latency, r.message_size // 4096, r.num_gpus)  # As tokens of 4,096.


def _attention_row(r, layers, phase, linears=()):
    def done(each):
        if phase == "decode":
            return work.decode_work(each, r.batch_size, r.step + 1)
        pairs = work.attended_pairs(r.isl, 0, each.reach)
        return work.prefill_work(each, r.batch_size * pairs, r.batch_size * r.isl)

    parts = {f"{operator_of(each, phase)} {each.precision}": done(each) for each in layers}
    size, context = (r.batch_size, r.step + 1) if phase == "decode" else (r.isl, r.isl)
    return Row(parts, r.latency, size, layers[0], context, linears, r.batch_size * r.isl)


def _attention(gpu):
    usual = "head_dim in (64, 128, 256) and num_heads >= 4 and batch_size <= 256"
    for phase, name, query in (
        ("prefill", "context_attention", "isl >= 1024"),
        ("decode", "generation_attention", "step >= 4000"),
    ):
        for r in _select(gpu, "attention", name, f"{usual} and {query}"):
            sizes = r.num_heads, r.num_key_value_heads, r.head_dim, r.head_dim
            yield _attention_row(r, [AttentionLayers(1, *sizes, KV[r.kv_cache_dtype])], phase)


def _mla(gpu):
    usual = "gemm_type == 'bfloat16' and num_heads >= 8 and batch_size <= 256"
    for folder, prefix in (("mla", "mla"), ("sparse_attention", "dsa")):
        for phase, name, query in (
            ("prefill", "context", "isl >= 4096 and step == 0"),
            ("decode", "generation", "step >= 4000"),
        ):
            for r in _select(gpu, folder, f"{prefix}_{name}_module", f"{usual} and {query}"):
                if r.model in MLA:
                    layers, linears = _mla_module(r.num_heads, KV[r.kv_cache_dtype], *MLA[r.model])
                    yield _attention_row(r, layers, phase, linears)


def _mla_module(heads, precision, hidden, rank, key, value, index_heads):
    sizes = [(rank + 576, hidden), (heads * (key + 64), rank), (heads * (key + value), 512)]
    sizes.append((hidden, heads * value))
    common = 1, heads, 1, 576, 512, precision
    if index_heads:
        sizes += [(index_heads * 128, rank), (128 + index_heads, hidden)]
        indexer = AttentionLayers(1, index_heads, 1, 128, 0, Precision.FP8, AttentionKind.INDEXER)
        layers = [AttentionLayers(*common, AttentionKind.SPARSE, reach=2048), indexer]
    else:
        layers = [AttentionLayers(*common, AttentionKind.LATENT, expanded_size=key + 64 + value)]
    return layers, tuple(Linear(1, *size, Precision.BF16, None) for size in sizes)


def _recurrent(gpu):
    if (found := frame(gpu, "linear_attention", "gdn")) is None:
        return
    keys = ["phase", "model_name", "num_v_heads", "batch_size", "seq_len", "num_tokens"]
    both_kernels = found.groupby(keys).latency.agg(["sum", "size"]).query("size == 2")
    for (phase, _, heads, rows, length, tokens), ms in both_kernels["sum"].items():
        state_bytes = heads * 128 * 128 * 4
        if phase == "generation" and rows <= 256:
            parts = {"recurrent decode bf16": work.recurrent_decode_work(state_bytes, rows)}
            yield Row(parts, ms, rows, heads)
        elif phase == "context" and length >= 512 and tokens <= 16_384 and heads >= 8:
            parts = {"recurrent prefill bf16": work.recurrent_prefill_work(state_bytes, tokens)}
            yield Row(parts, ms, length, heads)


@cache
def rows(gpu):
    """In the order of fitting: each kind of row depends only on those before it."""
    readers = _linears, _experts, _all_reduces, _attention, _mla, _recurrent
    return [row for read in readers for row in read(gpu)]

"""Checks the estimated step times against NVIDIA's measurements, and against the paper.

    python -m benchmarks.simulated.step_times [attention steps runs reach paper]

It needs `aiconfigurator-core`, as `scripts/measured_operators.py` says. Every error is the median
of |estimated / measured - 1|. docs/step-times.md holds the tables.
"""

import argparse
import math
from collections import defaultdict
from dataclasses import replace
from functools import cache
from statistics import median

import pandas as pd

from benchmarks.simulated import paper_setup
from benchmarks.simulated.simulations import real_sessions, reference, results, table
from coda.costs import estimate
from coda.costs import gpu as gpus
from coda.costs.model import AttentionKind, AttentionLayers, Experts, Linear, Precision
from coda.costs.operators import Operators
from coda.engine.virtual.steps import StepTimer
from coda.settings import PRESETS
from coda.sim import setups
from coda.sim.batch import Case
from coda.sim.models import Model
from scripts import measured_operators as measured
from scripts.fit_operators import projections_ms

STEP_MODELS = {
    "Dense": [("meta-llama/Meta-Llama-3.1-70B", (2, 4, 8)), ("Qwen/Qwen3-32B", (1, 2, 4))],
    "Experts": [("Qwen/Qwen3-30B-A3B", (1, 2)), ("Qwen/Qwen3-235B-A22B", (4, 8))],
    "MLA": [("deepseek-ai/DeepSeek-V3", (4, 8))],
    "Sparse": [("deepseek-ai/DeepSeek-V3.2", (4, 8))],
    "Hybrid": [("Qwen/Qwen3.5-35B-A3B", (1, 2))],
}
"""By family: configurations that the package ships, with tensor-parallel sizes."""
RUN_MODELS = {
    "meta-llama/Llama-3.1-70B": ("Dense", "meta-llama/Meta-Llama-3.1-70B"),
    "nvidia/Llama-3.1-8B-Instruct-FP8": ("Dense", "meta-llama/Meta-Llama-3.1-8B"),
    "Qwen/Qwen3-32B": ("Dense", "Qwen/Qwen3-32B"),
    "Qwen/Qwen3-235B-A22B-FP8": ("Experts", "Qwen/Qwen3-235B-A22B-FP8"),
    "MiniMaxAI/MiniMax-M2.5": ("Experts", "MiniMaxAI/MiniMax-M2.5"),
    "openai/gpt-oss-120b": ("Windowed", "openai/gpt-oss-120b"),
    "moonshotai/Kimi-K2.5": ("MLA", "moonshotai/Kimi-K2.5"),
}
CHUNK_TOKENS = 8192
"""The runs do not record their flags. This, and KV in BF16, are assumed."""


@cache
def shape(name):
    """As vLLM builds it, on one GPU that is large enough for any."""
    path = measured.PACKAGE / "model_configs" / f"{name.replace('/', '--')}_config.json"
    return Model(str(path), replace(gpus.find("h200"), memory_gib=4096)).shape()


def with_precision(model, precision):
    return replace(
        model,
        linears=tuple(replace(each, precision=precision) for each in model.linears),
        experts=tuple(replace(each, precision=precision) for each in model.experts),
    )


def errors_table(errors):
    """`errors` are relative ones, by GPU and by family."""
    families = list(dict.fromkeys(family for _, family in errors))

    def cell(gpu, family):
        keys = [k for k in errors if gpu in (k[0], "All") and family in (k[1], "All")]
        values = [abs(error) for key in keys for error in errors[key]]
        count = f" of {len(values):,}" * (family == "All")
        return f"{median(values):.0%}{count}" if values else ""

    names = [*(gpu for gpu in measured.SYSTEMS if any(gpu == k[0] for k in errors)), "All"]
    table(
        ["GPU", *families, "All"], [[g, *(cell(g, f) for f in (*families, "All"))] for g in names]
    )
    print(f"Median signed error: {median(e for each in errors.values() for e in each):+.0%}\n")


def held_out(gpu):
    return [row for row in measured.rows(gpu) if row.is_held_out]


def attention():
    errors = defaultdict(list)
    for gpu in measured.SYSTEMS:
        operators = Operators.of(gpus.find(gpu))
        for row in held_out(gpu):
            if isinstance(row.shape, AttentionLayers):
                time_ms = sum(operators.measured[name].ms(work) for name, work in row.parts.items())
                family = f"{row.shape.kind} {next(iter(row.parts)).split()[-2]}"
                errors[gpu, family].append((time_ms + projections_ms(row, operators)) / row.ms - 1)
    errors_table(errors)


class HeldOutSteps:
    """Adds up a decode step from one GPU's held-out rows."""

    def __init__(self, gpu):
        self.rows, self.linears = {}, defaultdict(list)
        for row in held_out(gpu):
            name = next(iter(row.parts))
            if isinstance(row.shape, Linear):
                self.linears[row.size, row.shape.precision].append(row)
            elif isinstance(row.shape, Experts):
                self.rows[row.shape, row.size] = row
            elif "decode" in name:
                self.rows[row.shape, row.size, row.context] = row

    def linear_ms(self, layer, size):
        """From the nearest shape that was timed, in proportion to the weights if those matter."""

        def distance(row):
            ratios = row.shape.outputs / layer.outputs, row.shape.inputs / layer.inputs
            return sum(math.log(ratio) ** 2 for ratio in ratios)

        if (row := min(self.linears[size, layer.precision], key=distance, default=None)) is None:
            raise KeyError(layer)
        ratio = replace(layer, count=1).weight_bytes / row.shape.weight_bytes
        return layer.count * row.ms * (ratio if layer.outputs * layer.inputs > 1 << 22 else 1)

    def step_ms(self, shard, size, context):
        """Raises KeyError unless every operator was timed at this size."""
        time_ms = sum(self.linear_ms(each, size) for each in (*shard.linears, shard.output_head))
        time_ms += sum(e.count * self.rows[replace(e, count=1), size].ms for e in shard.experts)
        for layers in shard.attention:
            if layers.kind is not AttentionKind.INDEXER:  # The sparse module's time includes it.
                row = self.rows[replace(layers, count=1), size, context]
                projections = sum(self.linear_ms(each, size) for each in row.linears)
                time_ms += layers.count * (row.ms - projections)
        if count := shard.num_recurrent_layers:
            time_ms += count * self.rows[shard.state_bytes // (128 * 128 * 4), size, 0].ms
        return time_ms


def steps():
    """Without all-reduces, and without what nobody measured, which would hide errors."""
    errors = defaultdict(list)
    for gpu in measured.SYSTEMS:
        known, operators = HeldOutSteps(gpu), Operators.of(gpus.find(gpu))
        contexts = sorted({key[2] for key in known.rows if len(key) == 3} - {0})
        shards = (
            (family, with_precision(shape(name), precision).shard(size))
            for family, models in STEP_MODELS.items()
            for name, sizes in models
            for size in sizes
            for precision in (Precision.BF16, Precision.FP8)
        )
        for family, shard in shards:
            costs = estimate.step_costs(shard, operators, 1, has_fa2=False)
            for size, context in ((s, c) for s in measured.HELD_OUT[:3] for c in contexts):
                try:
                    measured_ms = known.step_ms(shard, size, context)
                except KeyError:
                    continue
                assumed_ms = estimate.small_kernels_ms(shard, operators.gpu, size)
                assumed_ms += estimate.sampling_ms(shard.vocab_size, operators.gpu, size)
                estimated_ms = costs.step_ms([context] * size) - assumed_ms
                errors[gpu, family].append(estimated_ms / measured_ms - 1)
    errors_table(errors)


def measured_runs():
    """Those of vLLM on one worker, with no data parallelism, on a GPU that Coda knows."""
    sample = pd.read_csv(measured.PACKAGE / "systems/silicon_sample.csv")
    sample = sample[(sample.backend == "vllm") & (sample["mode"] == "agg")]
    return sample[~(sample.attention_dp_size > 1) & sample.system.isin(measured.SYSTEMS.values())]


@cache
def run_costs(name, precision, gpu, num_gpus, is_expert_parallel):
    """The quantized mixtures of experts keep their other layers as their configuration says."""
    model, narrow = shape(name), {"fp8": Precision.FP8, "fp4": Precision.NVFP4}.get(precision)
    if narrow and not model.experts:
        model = with_precision(model, narrow)
    elif narrow is Precision.NVFP4 and "gpt-oss" not in name:
        model = replace(model, experts=with_precision(model, narrow).experts)
    shard, operators = model.shard(num_gpus, is_expert_parallel), Operators.of(gpus.find(gpu))
    return estimate.step_costs(shard, operators, num_gpus, has_fa2=False)


def token_ms(costs, num_requests, input_tokens, output_tokens):
    """A request's time per output token, during which each of the others is replaced once."""
    lengths, others = [input_tokens + output_tokens // 2] * num_requests, num_requests - 1
    mixed = min(others * math.ceil(input_tokens / CHUNK_TOKENS), output_tokens)
    total_ms = (output_tokens - mixed) * costs.step_ms(lengths)
    if mixed:
        new = others * input_tokens / mixed
        pieces = math.ceil(new / input_tokens)
        total_ms += mixed * costs.step_ms(lengths[1:], [(round(new / pieces), 0)] * pieces)
    return total_ms / output_tokens


def runs():
    errors, names = defaultdict(list), {system: gpu for gpu, system in measured.SYSTEMS.items()}
    for run in measured_runs().itertuples():
        (family, name), gpu = RUN_MODELS[run.model_path], names[run.system]
        costs = run_costs(name, str(run.precision), gpu, int(run.tp_size), run.moe_ep_size > 1)
        estimated_ms = token_ms(costs, int(run.batch_size), run.isl, run.osl)
        errors[gpu, family].append(estimated_ms / run.silicon_tpot_ms - 1)
    errors_table(errors)


def reach():
    """How far the measurements go, beside an agent's context of 100,000 tokens."""
    qwen, rows = AttentionLayers(1, 32, 4, 128, 128), []
    for gpu, system in measured.SYSTEMS.items():

        def timed(phase, gpu=gpu):
            found = (r for r in measured.rows(gpu) if isinstance(r.shape, AttentionLayers))
            return [r for r in found if r.shape.kind == "heads" and phase in next(iter(r.parts))]

        own = [row for row in timed("decode") if row.shape == qwen]
        whole = measured_runs().loc[lambda runs, system=system: runs.system == system]
        rows.append(
            [
                gpu,
                f"{max(row.context for row in timed('decode')):,}",
                f"{max(row.context for row in own):,}",
                f"{max(row.context * row.size for row in own):,}",
                f"{max(row.context for row in timed('prefill')):,}",
                f"{whole.isl.max():,}" if len(whole) else "none",
            ]
        )
    header = "Decode, any heads", "Decode, Qwen3's heads", "Its tokens in a batch", "Prefill"
    table(["GPU", *header, "A whole run's input"], rows)


def paper():
    """The loads of `paper.calibration`, on the measured operators and on the paper's own setup."""
    both = setups.named("a100-qwen3-30b"), paper_setup.named("a100-qwen3-30b")
    both = [setups.with_tiers(setup, 1, None, 0) for setup in both]
    loads = [reference(n, scale=0.42, output_scale=0.65, duration_s=600) for n in (11, 16, 22)]
    cases = [Case(load, setup, PRESETS["cachewise"]) for load in loads for setup in both]
    rows = []
    for case, result in zip(cases, results(real_sessions(), cases), strict=True):
        name = "measured operators" if case.setup.steps else "fitted to the paper"
        figures = result.decode_concurrency, result.output_tps, 1e3 * result.tbt_s.mean
        rows.append([case.load.agents, name, *figures])
    table(["Agents", "Step times", "Decoding", "Output tokens/s", "Between tokens, ms"], rows)
    for setup in both:
        timer, lengths = StepTimer(setup, PRESETS["cachewise"]), paper_setup.MEDIAN_BATCH
        short_ms, long_ms = timer.step_ms([1] * len(lengths)), timer.step_ms(lengths)
        print(f"Five contexts of 67,000: {short_ms:.1f} ms, and {long_ms - short_ms:.1f} to attend")


def main():
    sections = {each.__name__: each for each in (attention, steps, runs, reach, paper)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", default=[*sections], help=" ".join(sections))
    for name in parser.parse_args().sections:
        print(f"## {name}\n")
        sections[name]()


if __name__ == "__main__":
    main()

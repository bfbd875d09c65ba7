"""Decode attention on mixed and equal lengths: every variant checked, then timed side by side.

    python benchmarks/attention/decode.py [--quick] [--json] [--device cpu|cuda] [--dtype NAME]

It needs torch, Triton, numba, numpy and scipy, and not an installed Coda. vLLM's Triton kernel,
FlashAttention and FlashInfer join on a GPU wherever they import and run.
"""

import argparse
import json
import platform
import statistics
import sys
import time
from pathlib import Path

import numpy as np
import torch

sys.path[:0] = [str(Path(__file__).parents[2] / "src"), str(Path(__file__).parents[2])]

from benchmarks.attention.variants import (  # noqa: E402
    Batch,
    Pool,
    ceilings,
    planning_us,
    prefill_variants,
    timer,
    variants,
)

# Prompt tokens at percentiles 1, 5, 10, ..., 95, 99 of 30,112 Claude Code and Codex rounds, from
# the logs that Entire Inc. publishes with its repositories.
PERCENTILES = [1, *range(5, 100, 5), 99]
CONTEXTS = [
    *(24_300, 38_000, 47_300, 55_200, 62_500, 69_600, 76_500, 83_100, 89_800, 97_400, 105_100),
    *(112_200, 119_700, 128_100, 136_300, 145_600, 156_400, 180_800, 222_800, 329_300, 472_000),
]
SYSTEM_PROMPT = 15_000
MODELS = {"qwen3-coder-30b": (32, 4, 128), "smollm2-135m": (9, 3, 64)}
TOLERANCE = {torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 3e-2}


def draw_lengths(size, total, rng):
    """One context from each of `size` equal slices of the trace, scaled to about `total` tokens."""
    contexts = np.interp((np.arange(size) + rng.random(size)) * 100 / size, PERCENTILES, CONTEXTS)
    scale = min(1.0, total / contexts.sum())
    return (contexts * scale).astype(np.int32), scale


def check(name, launch, batch):
    batch.out.fill_(torch.nan)
    launch()
    expected = batch.expected
    error = ((batch.out.double() - expected).abs().max() / expected.abs().max()).item()
    if not error <= TOLERANCE[batch.out.dtype]:
        raise SystemExit(f"{name} differs from the float64 reference by {error:.2g} of its range.")


def race(launches, device, rounds):
    """Each launch's seconds in each round. They take turns, so that drift falls on all alike."""
    timers = {name: timer(launch, device) for name, launch in launches.items()}
    times = {name: [] for name in timers}
    rng = np.random.default_rng(0)
    for _ in range(rounds):
        for name in rng.permutation(list(timers)):
            times[name].append(timers[name]())
    return {name: np.array(seconds) for name, seconds in times.items()}


def ratio(times, others):
    return float(np.median(times / others))


def duel(launches, first, second, device, rounds):
    """The ratio of two launches' times. Back to back and often, it resolves a percent or two."""
    times = race({name: launches[name] for name in (first, second)}, device, 4 * rounds)
    return ratio(times[first], times[second])


def measure(model, pool, size, rounds, rng, skipped):
    lengths, scale = draw_lengths(size, pool.num_tokens - size * pool.geometry.block_size, rng)
    total = int(lengths.sum())
    equal = np.diff(np.arange(size + 1) * total // size).astype(np.int32)
    batches = {
        "mixed": Batch("mixed", pool, lengths, rng),
        "equal": Batch("equal", pool, equal, rng),
        "shared": Batch("shared", pool, lengths, rng, shared=int(SYSTEM_PROMPT * scale)),
    }
    launches = {}
    for kind, batch in batches.items():
        for name, launch in variants(batch, skipped).items():
            check(f"{name} on {kind} lengths", launch, batch)
            launches[f"{kind} {name}"] = launch
    probes = ceilings(pool)
    launches |= {name: launch for name, (launch, _) in probes.items()}
    times = race({k: v for k, v in launches.items() if "shared" not in k}, pool.device, rounds)

    # A shared machine's ceilings move by the second, so each round is held to its own: those of
    # its fastest probe of each kind.
    bandwidth, flops = (
        np.max([work / times[name] for name, (_, work) in probes.items() if kind in name], axis=0)
        for kind in ("read", "multiply")
    )
    floor = np.maximum(
        total * pool.token_bytes / bandwidth,
        total * 4 * pool.geometry.num_heads * pool.geometry.head_size / flops,
    )
    result = {
        "model": model,
        "batch": size,
        "tokens": total,
        "max_over_min": float(lengths.max() / lengths.min()),
        "bandwidth_gb_s": float(np.median(bandwidth)) / 1e9,
        "gflop_s": float(np.median(flops)) / 1e9,
        "roofline_share": ratio(floor, times["mixed balanced"]),
        "mixed_over_equal": duel(launches, "mixed balanced", "equal balanced", pool.device, rounds),
    }
    if "shared balanced" in launches:
        result["shared_prefix_speedup"] = duel(
            launches, "shared unshared", "shared balanced", pool.device, rounds
        )
    for kind in ("mixed", "equal"):
        result[f"{kind}_ms"] = {
            name.removeprefix(f"{kind} "): float(np.median(seconds)) * 1e3
            for name, seconds in times.items()
            if name.startswith(kind)
        }
    return result


def measure_prefill(model, pool, context, rounds, rng):
    """A chunk of new tokens over a long context, which on the CPU is the same kernel."""
    new = 256
    batch = Batch("mixed", pool, np.array([context], np.int32), rng, query_len=new)
    launches = prefill_variants(batch)
    for name, launch in launches.items():
        check(f"{name} on a prefill", launch, batch)
    times = race(launches, pool.device, rounds)
    work = 4 * new * (context - new / 2) * pool.geometry.num_heads * pool.geometry.head_size
    return {"model": model, "context": context, "new_tokens": new} | {
        f"{name}_gflop_s": work / float(np.median(seconds)) / 1e9 for name, seconds in times.items()
    }


def benchmark(device, dtype, quick):
    started, rng = time.perf_counter(), np.random.default_rng(0)
    on_gpu = device.type == "cuda"
    pool_bytes = (256 if quick else 512) << 20
    if on_gpu:
        pool_bytes = min(4 << 30, torch.cuda.mem_get_info(device)[0] // 8)
    sizes, rounds = ((4, 64), 6) if quick else ((4, 8, 16, 32, 64), 11)
    batches, prefills, skipped = [], [], {}
    for model, heads in MODELS.items():
        pool = Pool(heads, pool_bytes, dtype, device)
        for size in sizes:
            batches.append(measure(model, pool, size, rounds, rng, skipped))
            print(f"{model}, {size} requests: done", file=sys.stderr)
        if not on_gpu:
            prefills.append(measure_prefill(model, pool, 2048 if quick else 8192, rounds, rng))

    def median(key):
        values = [batch[key] for batch in batches if key in batch]
        return statistics.median(values) if values else None

    contexts, _ = draw_lengths(64, np.inf, rng)
    return {
        "device": torch.cuda.get_device_name(device) if on_gpu else cpu_name(),
        "dtype": str(dtype).removeprefix("torch."),
        "roofline_share": median("roofline_share"),
        "mixed_over_equal": median("mixed_over_equal"),
        "shared_prefix_speedup": median("shared_prefix_speedup"),
        "bandwidth_gb_s": median("bandwidth_gb_s"),
        "gflop_s": median("gflop_s"),
        "planning_us": planning_us(contexts, SYSTEM_PROMPT, MODELS["qwen3-coder-30b"], device),
        "batches": batches,
        "prefills": prefills,
        "skipped": skipped,
        "wall_s": time.perf_counter() - started,
    }


def cpu_name():
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return f"{next(names, platform.machine())}, {torch.get_num_threads()} threads"


def show(report):
    print(
        f"{report['device']}, {report['dtype']}: {report['bandwidth_gb_s']:.1f} GB/s, "
        f"{report['gflop_s']:.0f} GFLOP/s\nMilliseconds a layer, mixed / equal lengths\n"
    )
    names = list(report["batches"][0]["mixed_ms"])
    print(f"{'model':16}{'batch':>6}{'tokens':>9}", *(f"{n:>17}" for n in names), " roofline")
    for batch in report["batches"]:
        cells = (
            " / ".join(f"{batch[kind].get(name, np.nan):7.2f}" for kind in ("mixed_ms", "equal_ms"))
            for name in names
        )
        head = f"{batch['model']:16}{batch['batch']:6}{batch['tokens']:9}"
        print(head, *cells, f"{batch['roofline_share']:9.0%}")
    print(
        f"\nBalanced: {report['roofline_share']:.0%} of the roofline; mixed lengths take "
        f"{report['mixed_over_equal']:.3f}x the time of equal ones."
    )
    if speedup := report["shared_prefix_speedup"]:
        print(f"Reading the shared system prompt once: {speedup:.3f}x as fast.")
    for prefill in report["prefills"]:
        print(
            f"Prefill, {prefill['model']}: {prefill['balanced_gflop_s']:.0f} GFLOP/s, "
            f"PyTorch {prefill['pytorch_gflop_s']:.0f}."
        )
    plans = ", ".join(f"{name} {us:.0f} us" for name, us in report["planning_us"].items())
    print(f"Planning a step of 64 requests: {plans}.")
    for name, why in report["skipped"].items():
        print(f"Skipped {name}: {why}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--quick", action="store_true", help="fewer batches and rounds")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument("--device", choices=["cpu", "cuda"], help="default: a GPU if there is one")
    parser.add_argument(
        "--dtype",
        choices=["float32", "float16", "bfloat16"],
        help="default: float32 on a CPU, bfloat16 on a GPU",
    )
    args = parser.parse_args()
    device = torch.device(args.device or ("cuda" if torch.cuda.is_available() else "cpu"))
    if device.type == "cuda" and not torch.cuda.is_available():
        parser.error("torch sees no GPU here; use --device cpu")
    if device.type == "cuda" and args.dtype == "float32":
        parser.error("the GPU kernel takes float16 or bfloat16")
    dtype = getattr(torch, args.dtype or ("bfloat16" if device.type == "cuda" else "float32"))
    with torch.inference_mode():
        report = benchmark(device, dtype, args.quick)
    if args.json:
        print(json.dumps(report))
    else:
        show(report)


if __name__ == "__main__":
    main()

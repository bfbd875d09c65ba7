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

from benchmarks.attention import drafts  # noqa: E402
from benchmarks.attention.loads import MODELS, SYSTEM_PROMPT, draw_lengths, lengths_for  # noqa: E402
from benchmarks.attention.racing import check, duel, race, ratio, roofline  # noqa: E402
from benchmarks.attention.variants import (  # noqa: E402
    Batch,
    Pool,
    ceilings,
    planning_us,
    prefill_variants,
    variants,
)


def measure(model, pool, size, rounds, rng, skipped):
    lengths, scale = lengths_for(pool, size, rng)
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

    floor, bandwidth, flops = roofline(pool, lengths, 1, probes, times)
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
    batches, with_drafts, prefills, skipped = [], [], [], {}
    fp8 = {}
    for model, heads in MODELS.items():
        pool = Pool(heads, pool_bytes, dtype, device)
        for size in sizes:
            batches.append(measure(model, pool, size, rounds, rng, skipped))
            print(f"{model}, {size} requests: done", file=sys.stderr)
        for size in sizes if on_gpu else [16]:
            with_drafts += drafts.measure(model, pool, size, rounds, rng, skipped)
        if on_gpu:
            fp8[model] = drafts.fp8_over_16_bits(pool, lengths_for(pool, 16, rng)[0], rounds, rng)
        else:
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
        "drafts": with_drafts,
        "fp8_over_16_bits": fp8,
        "goals": drafts.goals(with_drafts) if on_gpu else [],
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
    print(f"Reading the shared system prompt once: {report['shared_prefix_speedup']:.3f}x as fast.")
    drafts.show(report)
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

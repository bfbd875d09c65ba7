"""The part of `decode.py` that times steps with drafts, FP8 KV, and the GPU kernel's goals."""

import numpy as np

from benchmarks.attention.loads import lengths_for
from benchmarks.attention.racing import check, duel, race, ratio, roofline
from benchmarks.attention.variants import Batch, ceilings, variants

NUM_DRAFTS = (0, 3, 7, 8)
GOAL_MODEL = "qwen3-coder-30b"


def measure(model, pool, size, rounds, rng, skipped):
    """A row for each number of drafts, all on the same mixed lengths."""
    lengths, _ = lengths_for(pool, size, rng)
    probes = ceilings(pool)
    launches = {name: launch for name, (launch, _) in probes.items()}
    for num_drafts in NUM_DRAFTS:
        batch = Batch("mixed", pool, lengths, rng, query_len=1 + num_drafts)
        for name, launch in variants(batch, skipped, with_baselines=False).items():
            check(f"{name} with {num_drafts} drafts", launch, batch)
            launches[f"{name} {num_drafts}"] = launch
    times, rows = race(launches, pool.device, rounds), []
    for num_drafts in NUM_DRAFTS:
        floor, bandwidth, _ = roofline(pool, lengths, 1 + num_drafts, probes, times)
        ours, suffix = times[f"balanced {num_drafts}"], f" {num_drafts}"
        peers = [name for name in times if name.endswith(suffix) and "balanced" not in name]
        rows.append(
            {
                "model": model,
                "batch": size,
                "drafts": num_drafts,
                "ms": float(np.median(ours)) * 1e3,
                "roofline_share": ratio(floor, ours),
                "bandwidth_share": ratio(int(lengths.sum()) * pool.token_bytes / bandwidth, ours),
                "over_no_drafts": ratio(ours, times["balanced 0"]),
                "over": {name.removesuffix(suffix): ratio(ours, times[name]) for name in peers},
            }
        )
    return rows


def fp8_over_16_bits(pool, lengths, rounds, rng, query_lens=(1, 8)):
    """The GPU kernel's time on FP8 KV over that on the same numbers in the model's type.

    It rounds the pool's numbers to FP8's, for good.
    """
    from benchmarks.attention.gpu_variants import FP8, balanced

    small, ratios = pool.cache.to(FP8), {}
    pool.cache.copy_(small)
    for query_len in query_lens:
        batch = Batch("mixed", pool, lengths, rng, query_len=query_len)
        launches = {"fp8": balanced(batch, small), "wide": balanced(batch)}
        check(f"FP8 with {query_len} query tokens", launches["fp8"], batch)
        ratios[query_len] = duel(launches, "fp8", "wide", pool.device, rounds)
    return ratios


def goals(rows):
    """What the GPU kernel aims for with Qwen3-Coder's heads, each judged by its worst batch."""

    def goal(name, values, at_most=np.inf, at_least=0.0):
        worst = (min if at_least else max)(values, default=None)
        is_met = worst is not None and at_least <= worst <= at_most
        return {"name": name, "value": worst, "target": at_least or at_most, "is_met": is_met}

    def of(num_drafts):
        return [row for row in rows if (row["model"], row["drafts"]) == (GOAL_MODEL, num_drafts)]

    peer = "flashattention"
    over_peer = [row["over"][peer] for row in of(0) + of(8) if peer in row["over"]]
    return [
        goal("share of bandwidth", [row["bandwidth_share"] for row in of(0)], at_least=0.85),
        goal("8 drafts over none", [row["over_no_drafts"] for row in of(8)], at_most=1.3),
        goal("time over FlashAttention's", over_peer, at_most=1.0),
    ]


def describe(goal):
    value = "not measured" if goal["value"] is None else f"{goal['value']:.2f}"
    return (
        f"{value} against a target of {goal['target']:g}: {'met' if goal['is_met'] else 'missed'}"
    )


def show(report):
    for row in report["drafts"]:
        peers = "".join(f", {time:.2f}x {name}'s" for name, time in row["over"].items())
        print(
            f"{row['model']}, {row['batch']} requests, {row['drafts']} drafts: {row['ms']:.2f} ms, "
            f"{row['roofline_share']:.0%} of the roofline, "
            f"{row['over_no_drafts']:.2f}x the time without drafts{peers}."
        )
    for model, ratios in report["fp8_over_16_bits"].items():
        for query_len, time in ratios.items():
            print(f"{model}, {query_len - 1} drafts: FP8 KV takes {time:.2f}x the time.")
    for goal in report["goals"]:
        print(f"Goal, {goal['name']}: {describe(goal)}.")

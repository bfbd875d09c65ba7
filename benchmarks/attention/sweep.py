"""The GPU kernel's launch parameters: `python -m benchmarks.attention.sweep`.

Each setting is checked against float64, then timed on mixed lengths with Qwen3-Coder's heads.
"""

import json
from dataclasses import asdict, replace
from itertools import product
from statistics import geometric_mean

import numpy as np
import torch
from triton.runtime.errors import OutOfResources

from benchmarks.attention.gpu_variants import balanced
from benchmarks.attention.loads import MODELS, lengths_for
from benchmarks.attention.racing import check, ratio, timer
from benchmarks.attention.variants import Batch, Pool
from coda.kernels.gpu.tuning import Card, Tuning

GRID = {
    ("rows", "num_warps", "strip"): [(64, 4, 64), (64, 4, 128), (64, 8, 128), (128, 8, 128)],
    ("tile", "num_stages"): [(32, 5), (32, 9), (64, 5), (64, 7), (128, 5)],
    ("programs_per_sm",): [(1,), (2,), (3,)],
}
"""The last changes only the launch grid, so the kernel is compiled 20 times."""
STEPS = ((4, 1), (32, 1), (4, 8), (32, 8), (16, 9))
"""Requests, and the query tokens of each."""


def tunings(pool):
    """The card's default for up to seven drafts comes first."""
    default = Tuning.fitting(Card.of(pool.device), pool.geometry, 8, is_fp8=False)
    names = sum(GRID, ())
    grid = (dict(zip(names, sum(values, ()), strict=True)) for values in product(*GRID.values()))
    return list(dict.fromkeys([default, *(replace(default, **changes) for changes in grid)]))


def batches(device, pool_bytes, steps=STEPS):
    pool = Pool(MODELS["qwen3-coder-30b"], pool_bytes, torch.bfloat16, device, for_gpu_kernel=True)
    rng = np.random.default_rng(0)
    return [
        Batch("mixed", pool, lengths_for(pool, size, rng)[0], rng, query_len=query_len)
        for size, query_len in steps
    ]


def checked_launch(batch, tuning):
    """None if this card has no room for it."""
    try:
        check(str(tuning), launch := balanced(batch, tuning=tuning), batch)
    except OutOfResources:
        return None
    return launch


def sweep(each_batch, candidates, rounds=3):
    """A row for each tuning, the fastest first, with its time as a share of the first tuning's."""
    relative = {}
    for batch in each_batch:
        device, step = batch.pool.device, f"{len(batch.lengths)}x{batch.query_len}"
        default_launch = checked_launch(batch, candidates[0])
        default = timer(default_launch, device)
        for tuning in candidates:  # One at a time, since each has a workspace.
            if launch := checked_launch(batch, tuning):
                clock = timer(launch, device)
                times = np.array([(clock(), default()) for _ in range(rounds)])
                relative.setdefault(tuning, {})[step] = ratio(*times.T)
    rows = [
        asdict(tuning) | {"relative_time": geometric_mean(shares.values()), "by_step": shares}
        for tuning, shares in relative.items()
    ]
    return sorted(rows, key=lambda row: row["relative_time"])


if __name__ == "__main__":
    if not torch.cuda.is_available():
        raise SystemExit("The sweep needs a GPU, and torch sees none.")
    with torch.inference_mode():
        steps = batches(torch.device("cuda"), 1 << 30)
        print(json.dumps(sweep(steps, tunings(steps[0].pool))))

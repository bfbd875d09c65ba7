"""The GPU kernel's launch parameters: `python -m benchmarks.attention.sweep`.

Each setting is checked against float64, then timed on mixed lengths with Qwen3-Coder's heads.
"""

import json
from dataclasses import asdict, replace
from functools import partial
from itertools import product
from statistics import geometric_mean

import numpy as np
import torch
from triton.runtime.errors import OutOfResources

from benchmarks.attention.decode import MODELS, check, draw_lengths, race, ratio
from benchmarks.attention.variants import Batch, Pool
from coda.kernels.gpu.attention import Decoder, Tuning

GRID = {
    "tile_bytes": (16 << 10, 32 << 10, 64 << 10),
    "num_warps": (4, 8),
    "num_stages": (3, 5, 7),
    "programs_per_sm": (1, 2, 3, 4),
}
"""The last changes only the launch grid, so the kernel is compiled 18 times."""
BATCH_SIZES = (4, 16, 64)


def tunings(device):
    """The device's default comes first."""
    default = Tuning.default(device)
    grid = (dict(zip(GRID, values, strict=True)) for values in product(*GRID.values()))
    return list(dict.fromkeys([default, *(replace(default, **changes) for changes in grid)]))


def batches(device, pool_bytes, sizes=BATCH_SIZES):
    pool = Pool(MODELS["qwen3-coder-30b"], pool_bytes, torch.bfloat16, device, for_gpu_kernel=True)
    rng = np.random.default_rng(0)
    for size in sizes:
        lengths, _ = draw_lengths(size, pool.num_tokens - size * pool.geometry.block_size, rng)
        yield Batch("mixed", pool, lengths, rng)


def checked_launches(batch, candidates):
    """By tuning, its launch on this batch. Those that this card has no room for are left out."""
    pool, launches = batch.pool, {}
    for tuning in candidates:
        decoder = Decoder(pool.geometry, max(BATCH_SIZES), pool.device, tuning=tuning)
        step = (batch.query, pool.cache, batch.out, *batch.on_device, batch.scale)
        try:
            check(str(tuning), launch := partial(decoder.run, *step), batch)
        except OutOfResources:
            continue
        launches[tuning] = launch
    return launches


def sweep(each_batch, candidates, rounds=5):
    """A row for each tuning, the fastest first, with its time as a share of the first tuning's."""
    relative = {}
    for batch in each_batch:
        launches = checked_launches(batch, candidates)
        times = race(launches, batch.pool.device, rounds)
        for tuning in launches:
            share = ratio(times[tuning], times[candidates[0]])
            relative.setdefault(tuning, {})[len(batch.lengths)] = share
    rows = [
        asdict(tuning) | {"relative_time": geometric_mean(shares.values()), "by_batch": shares}
        for tuning, shares in relative.items()
    ]
    return sorted(rows, key=lambda row: row["relative_time"])


if __name__ == "__main__":
    if not torch.cuda.is_available():
        raise SystemExit("The sweep needs a GPU, and torch sees none.")
    with torch.inference_mode():
        card = torch.device("cuda")
        print(json.dumps(sweep(batches(card, 2 << 30), tunings(card))))

"""The heads and the context lengths that the attention benchmarks use."""

import numpy as np

# Prompt tokens at percentiles 1, 5, 10, ..., 95, 99 of 30,112 Claude Code and Codex rounds, from
# the logs that Entire Inc. publishes with its repositories.
PERCENTILES = [1, *range(5, 100, 5), 99]
CONTEXTS = [
    *(24_300, 38_000, 47_300, 55_200, 62_500, 69_600, 76_500, 83_100, 89_800, 97_400, 105_100),
    *(112_200, 119_700, 128_100, 136_300, 145_600, 156_400, 180_800, 222_800, 329_300, 472_000),
]
SYSTEM_PROMPT = 15_000
MODELS = {"qwen3-coder-30b": (32, 4, 128), "smollm2-135m": (9, 3, 64)}


def draw_lengths(size, total, rng):
    """One context from each of `size` equal slices of the trace, scaled to about `total` tokens."""
    contexts = np.interp((np.arange(size) + rng.random(size)) * 100 / size, PERCENTILES, CONTEXTS)
    scale = min(1.0, total / contexts.sum())
    return (contexts * scale).astype(np.int32), scale


def lengths_for(pool, size, rng):
    """Lengths that nearly fill the pool, and the scale that they were drawn at."""
    return draw_lengths(size, pool.num_tokens - size * pool.geometry.block_size, rng)

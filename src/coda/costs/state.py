"""What it costs to make a request's KV state ready on the GPU."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import inf

import numpy as np

from coda.costs.curve import Curve


@dataclass(frozen=True, slots=True)
class PrefillCosts:
    tokens: Curve
    """The paper's curve: new tokens on an empty context."""
    ms_per_pair: float
    """Attention from one new token to one token of context."""
    ms_per_context_token: float
    """Reading one token of context, however few the new ones."""

    def __post_init__(self) -> None:
        if not (0 <= self.ms_per_pair < inf and 0 <= self.ms_per_context_token < inf):
            raise ValueError("prefill costs cannot be negative")

    @classmethod
    def fit(cls, samples: Sequence[tuple[int, int, float]]) -> "PrefillCosts":
        """Fit `(new tokens, context tokens, ms)`, by least relative error."""
        from scipy.optimize import nnls

        curve = Curve.fit((new, ms) for new, context, ms in samples if context == 0)
        warm = [sample for sample in samples if sample[1] > 0]
        features = np.array([(new * context / ms, context / ms) for new, context, ms in warm])
        excess = np.array([(ms - curve(new)) / ms for new, _, ms in warm])
        (per_pair, per_token), _ = nnls(features, excess)
        return cls(curve, float(per_pair), float(per_token))

    def with_context(self, new_tokens: int, context_tokens: int) -> float:
        cost_ms = self.tokens(new_tokens)
        cost_ms += context_tokens * (new_tokens * self.ms_per_pair + self.ms_per_context_token)
        sizes = self.tokens.sizes
        if new_tokens > sizes[-1]:
            # The curve goes on straight, but new tokens also attend to each other.
            previous = sizes[-2] if len(sizes) > 1 else 0
            cost_ms += (new_tokens - sizes[-1]) * (new_tokens - previous) * self.ms_per_pair / 2
        return cost_ms


@dataclass(frozen=True, slots=True)
class StateCosts:
    prefill: PrefillCosts
    restore: Curve
    """DRAM to GPU, by bytes."""
    load: Curve
    """Disk to DRAM, by bytes. What is loaded must then be restored too."""


def estimate(
    *,
    active_parameters: float,
    attention_width: int,
    flops: float,
    restore_bytes_per_s: float,
    load_bytes_per_s: float,
) -> StateCosts:
    """Costs from a model's shape. `attention_width` is layers x query heads x head size."""
    ms_per_token = 2e3 * active_parameters / flops
    ms_per_pair = 4e3 * attention_width / flops
    sizes = tuple(2.0**power for power in range(8, 18))
    times = tuple(size * ms_per_token + size * size * ms_per_pair / 2 for size in sizes)
    return StateCosts(
        PrefillCosts(Curve(sizes, times), ms_per_pair, 0.0),
        restore=Curve((restore_bytes_per_s,), (1e3,)),
        load=Curve((load_bytes_per_s,), (1e3,)),
    )

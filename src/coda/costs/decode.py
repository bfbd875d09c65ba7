"""How long a decode step takes. The simulator advances by it, and admission bounds a step by it."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import inf, sqrt

import numpy as np

from coda.costs.curve import Curve


def variation(lengths: Sequence[int]) -> float:
    """The coefficient of variation."""
    total = sum(lengths)
    return sqrt(max(0.0, len(lengths) * sum(n * n for n in lengths) / (total * total) - 1))


@dataclass(frozen=True, slots=True)
class DecodeCosts:
    rows: Curve
    """The time of a step with almost no context, by its number of requests."""
    ms_per_context_token: float
    """Attention's time for each token of context, when all contexts are equally long."""
    mixed_penalty: float
    """One launch on mixed lengths takes 1 + this x their coefficient of variation times as long."""

    def __post_init__(self) -> None:
        if not (0 <= self.ms_per_context_token < inf and 0 <= self.mixed_penalty < inf):
            raise ValueError("decode costs cannot be negative")

    @classmethod
    def fit(
        cls, short: Sequence[tuple[int, float]], long: Sequence[tuple[Sequence[int], float]]
    ) -> "DecodeCosts":
        """From `(rows, ms)` on short contexts and `(lengths, ms)` on long ones."""
        from scipy.optimize import nnls

        rows = Curve.fit(short)
        features = np.array([(sum(ns) / ms, sum(ns) * variation(ns) / ms) for ns, ms in long])
        (equal, mixed), _ = nnls(features, np.array([1 - rows(len(ns)) / ms for ns, ms in long]))
        return cls(rows, float(equal), float(mixed / equal) if equal else 0.0)

    def balanced_ms(self, lengths: Sequence[int]) -> float:
        return self.ms_per_context_token * sum(lengths)

    def launch_ms(self, lengths: Sequence[int]) -> float:
        return self.balanced_ms(lengths) * (1 + self.mixed_penalty * variation(lengths))

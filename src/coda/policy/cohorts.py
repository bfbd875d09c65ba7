"""Compatibility-Aware execution: whether to split a decode step's attention, and where (§4.3)."""

import math
from dataclasses import dataclass

import numpy as np

from coda.costs.attention import Domain, DurationModel, GainModel


@dataclass(frozen=True, slots=True)
class CohortRules:
    """The paper's gates (appendix A)."""

    min_requests: int = 4
    min_length_ratio: float = 1.5
    min_cohort_size: int = 2
    min_cohort_percent: int = 35
    launch_ms: float = 0.3
    min_gain: float = 0.05

    def cuts(self, lengths: np.ndarray) -> np.ndarray:
        """The sizes that the short cohort may have: the most balanced first, then the smaller."""
        size = len(lengths)
        if size < self.min_requests or lengths[-1] < self.min_length_ratio * lengths[0]:
            return np.empty(0, np.int64)
        least = max(self.min_cohort_size, math.ceil(self.min_cohort_percent * size / 100))
        cuts = np.arange(least, size - least + 1)
        return cuts[np.abs(2 * cuts - size).argsort(kind="stable")]


@dataclass(frozen=True, slots=True)
class CompatibilityAware:
    """Split into a short and a long cohort when even a pessimist expects that to pay."""

    domain: Domain
    duration: DurationModel
    gain: GainModel | None = None
    rules: CohortRules = CohortRules()

    def choose(self, lengths: np.ndarray) -> int | None:
        """The short cohort's size, or None for one launch. `lengths` are ascending contexts."""
        lengths = np.asarray(lengths, np.float64)
        cuts = self.rules.cuts(lengths)
        if not len(cuts) or not self.domain.holds(lengths):
            return None
        full_ms = self.duration.predict_ms(lengths)
        allowance = self.rules.launch_ms / full_ms

        if self.gain is not None:
            gains = self.gain.predict(lengths, cuts) - allowance
            best = gains.argmax()  # equation 7; the order of `cuts` settles ties
            conservative = gains[best] - self.gain.bound
        else:
            shares = np.array([self._cohorts_ms(lengths, cut) for cut in cuts]) / full_ms
            best = shares.argmin()
            if not all(map(self.domain.holds, np.split(lengths, [cuts[best]]))):
                return None
            slack = math.exp(self.duration.bound)  # `full` at its lowest, cohorts at their highest
            conservative = 1 - (shares[best] * slack + allowance) * slack
        return int(cuts[best]) if conservative >= self.rules.min_gain else None

    def _cohorts_ms(self, lengths: np.ndarray, cut: int) -> float:
        return self.duration.predict_ms(lengths[:cut]) + self.duration.predict_ms(lengths[cut:])

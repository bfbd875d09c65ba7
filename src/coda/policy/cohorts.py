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
    """Split into a short and a long cohort when a conservative estimate says that it pays."""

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
        gains = self.gains(lengths, cuts)
        best = gains.argmax()  # equation 7; the order of `cuts` settles ties
        cut = int(cuts[best])
        allowance = self.rules.launch_ms / self.duration.predict_ms(lengths)
        if self.gain is not None:
            conservative = gains[best] - self.gain.bound - allowance
        elif self.domain.holds(lengths[:cut]) and self.domain.holds(lengths[cut:]):
            # Take the whole step at its shortest, and the cohorts at their longest.
            slack = math.exp(self.duration.bound)
            conservative = 1 - ((1 - gains[best]) * slack + allowance) * slack
        else:
            return None
        return cut if conservative >= self.rules.min_gain else None

    def gains(self, lengths: np.ndarray, cuts: np.ndarray) -> np.ndarray:
        """Each cut's predicted relative gain, before the launch allowance that all of them pay."""
        if self.gain is not None:
            return self.gain.predict(lengths, cuts)
        predict_ms = self.duration.predict_ms
        cohorts_ms = [predict_ms(lengths[:cut]) + predict_ms(lengths[cut:]) for cut in cuts]
        return 1 - np.array(cohorts_ms) / predict_ms(lengths)

"""Fitting the attention models to timed batches, as in the paper's appendix A."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from coda.costs.attention import (
    NUM_CUT_FEATURES,
    Domain,
    DurationModel,
    GainModel,
    cut_features,
    shape_features,
)

_COVERAGE = 0.95
_RIDGE = 1e-4


@dataclass(frozen=True, slots=True)
class Timing:
    """One shape: its ascending context lengths, and a step's attention time by each plan."""

    lengths: np.ndarray
    whole_ms: float
    cohorts_ms: dict[int, float]
    """The time of both cohorts together, keyed by the short one's number of requests."""
    balanced_ms: float | None = None

    @property
    def cuts(self) -> np.ndarray:
        return np.array(list(self.cohorts_ms), np.int64)

    @property
    def gains(self) -> np.ndarray:
        return 1 - np.array(list(self.cohorts_ms.values())) / self.whole_ms


def fit_domain(fitting: Sequence[Timing]) -> Domain:
    def span(values: list[int]) -> tuple[int, int]:
        return int(min(values)), int(max(values))

    shapes = [timing.lengths for timing in fitting]
    return Domain(
        batch_size=span([len(lengths) for lengths in shapes]),
        total_tokens=span([lengths.sum() for lengths in shapes]),
        context_tokens=span([length for lengths in shapes for length in lengths]),
    )


def fit_duration(fitting: Sequence[Timing], calibration: Sequence[Timing]) -> DurationModel:
    features = np.array([shape_features(timing.lengths) for timing in fitting])
    weights = _regress(features, np.log([timing.whole_ms for timing in fitting]))
    model = DurationModel(weights, 0.0)
    residuals = [abs(math.log(t.whole_ms / model.predict_ms(t.lengths))) for t in calibration]
    return DurationModel(weights, _bound(residuals))


def fit_gain(fitting: Sequence[Timing], calibration: Sequence[Timing]) -> GainModel | None:
    """None where too few shapes could be cut to fit the model and to bound it."""
    fitting, calibration = ([t for t in part if t.cohorts_ms] for part in (fitting, calibration))
    if len(fitting) < NUM_CUT_FEATURES or not calibration:
        return None
    features = np.concatenate([cut_features(t.lengths, t.cuts) for t in fitting])
    weights = _regress(features, np.concatenate([t.gains for t in fitting]))
    model = GainModel(weights, 0.0)
    # A shape's cuts are not independent, so each shape gives one residual: its worst.
    shortfalls = [(model.predict(t.lengths, t.cuts) - t.gains).max() for t in calibration]
    return GainModel(weights, _bound(shortfalls))


def _regress(features: np.ndarray, targets: np.ndarray) -> tuple[float, ...]:
    """Least squares, the first feature being constant. A slight ridge tames collinear ones."""
    centre = features[:, 1:].mean(axis=0)
    spread = np.maximum(features[:, 1:].std(axis=0), 1e-6)
    scaled = (features[:, 1:] - centre) / spread
    normal = scaled.T @ scaled + _RIDGE * len(targets) * np.eye(len(centre))
    slopes = np.linalg.solve(normal, scaled.T @ (targets - targets.mean())) / spread
    return float(targets.mean() - slopes @ centre), *slopes.tolist()


def _bound(residuals: Sequence[float]) -> float:
    """The split-conformal quantile, or the worst residual where there are too few for one."""
    rank = min(len(residuals), math.ceil(_COVERAGE * (len(residuals) + 1)))
    return max(0.0, float(sorted(residuals)[rank - 1]))

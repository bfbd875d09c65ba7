"""What a decode step's attention costs, by the shape of its context lengths.

Times cover the attention of all layers, and neither the KV write nor the rest of the model. A shape
is a batch's context lengths; a cut is the number of requests in the shorter of two cohorts.
"""

import math
from dataclasses import dataclass

import numpy as np

NUM_SHAPE_FEATURES = 5
NUM_CUT_FEATURES = NUM_SHAPE_FEATURES + 5
_NOISE = 0.03
_MAX_LOG = 100.0
_PLANS = {"whole", "cohorts", "balanced"}


def shape_features(lengths: np.ndarray) -> np.ndarray:
    """A constant, the logarithms of the batch size and of the total and the longest context, and
    the lengths' coefficient of variation. `lengths` is ascending, here and below.
    """
    size, total = len(lengths), float(lengths.sum())
    variation = math.sqrt(max(0.0, size * float(lengths @ lengths) / total**2 - 1))
    return np.array([1.0, math.log(size), math.log(total), math.log(lengths[-1]), variation])


def cut_features(lengths: np.ndarray, cuts: np.ndarray) -> np.ndarray:
    """For each cut: the shape's features, length ratio, cut fraction and the cohorts' contexts.

    The long cohort's longest context is the batch's, which the shape's features hold already.
    """
    totals = lengths.cumsum()
    features = np.empty((NUM_CUT_FEATURES, len(cuts)))
    features[:NUM_SHAPE_FEATURES] = shape_features(lengths)[:, None]
    ratio, fraction, short_total, long_total, short_max = features[NUM_SHAPE_FEATURES:]
    ratio[:] = math.log(lengths[-1] / lengths[0])
    np.divide(cuts, len(lengths), out=fraction)
    np.log(totals[cuts - 1], out=short_total)
    np.log(totals[-1] - totals[cuts - 1], out=long_total)
    np.log(lengths[cuts - 1], out=short_max)
    return features.T


def _check_model(weights: tuple[float, ...], count: int, bound: float) -> None:
    if len(weights) != count or not all(map(math.isfinite, weights)):
        raise ValueError(f"an attention model needs {count} finite weights")
    if not 0 <= bound <= _MAX_LOG:
        raise ValueError(f"an attention model's residual bound must be from 0 to {_MAX_LOG:g}")


@dataclass(frozen=True, slots=True)
class DurationModel:
    """The logarithm of one launch's milliseconds, linear in `shape_features`."""

    weights: tuple[float, ...]
    bound: float
    """On held-out shapes, the measurement lay within a factor `exp(bound)` of the prediction."""

    def __post_init__(self) -> None:
        _check_model(self.weights, NUM_SHAPE_FEATURES, self.bound)

    def predict_ms(self, lengths: np.ndarray) -> float:
        return math.exp(max(-_MAX_LOG, min(_MAX_LOG, shape_features(lengths) @ self.weights)))


@dataclass(frozen=True, slots=True)
class GainModel:
    """The share of the whole batch's time that a cut saves, linear in `cut_features`."""

    weights: tuple[float, ...]
    bound: float
    """On held-out shapes, the measured gain fell at most this far short of the prediction."""

    def __post_init__(self) -> None:
        _check_model(self.weights, NUM_CUT_FEATURES, self.bound)

    def predict(self, lengths: np.ndarray, cuts: np.ndarray) -> np.ndarray:
        return cut_features(lengths, cuts) @ self.weights


@dataclass(frozen=True, slots=True)
class Domain:
    """The ranges that were measured. The models are not trusted outside them."""

    batch_size: tuple[int, int]
    total_tokens: tuple[int, int]
    context_tokens: tuple[int, int]

    def __post_init__(self) -> None:
        for low, high in (self.batch_size, self.total_tokens, self.context_tokens):
            if not 0 < low <= high:
                raise ValueError(f"{low} to {high} is no range of an attention profile")

    def holds(self, lengths: np.ndarray) -> bool:
        return bool(
            self.batch_size[0] <= len(lengths) <= self.batch_size[1]
            and self.context_tokens[0] <= lengths[0]
            and lengths[-1] <= self.context_tokens[1]
            and self.total_tokens[0] <= lengths.sum() <= self.total_tokens[1]
        )


@dataclass(frozen=True, slots=True)
class Validation:
    """How the models and the cohort policy did on shapes that took no part in the fitting."""

    num_shapes: int
    duration_error: float
    """Mean absolute error, relative to the measured time."""
    gain_error: float | None
    """Mean absolute error, as a share of the whole batch's time. None if no shape could be cut."""
    num_splits: int
    num_slower_splits: int


@dataclass(frozen=True, slots=True)
class AttentionProfile:
    domain: Domain
    duration: DurationModel
    gain: GainModel | None
    validation: Validation
    relative_time: dict[str, float]
    """For each plan that can run here, the time of a step divided by that under `whole`."""

    def __post_init__(self) -> None:
        times = self.relative_time
        if "whole" not in times or not all(0 < time < math.inf for time in times.values()):
            raise ValueError("an attention profile needs positive times, `whole` among them")
        if unknown := sorted(times.keys() - _PLANS):
            raise ValueError(f"{unknown[0]!r} is no attention plan")

    def fastest(self, default: str, *, with_cohorts: bool = True) -> str:
        """The fastest plan. Within measuring noise of it, `default` wins."""
        times = {p: t for p, t in self.relative_time.items() if with_cohorts or p != "cohorts"}
        best = min(times, key=times.__getitem__)
        return default if times.get(default, math.inf) <= times[best] * (1 + _NOISE) else best

    def summary(self) -> list[str]:
        held_out = self.validation
        ranked = sorted(self.relative_time.items(), key=lambda plan: plan[1])
        gain_error = "unknown" if held_out.gain_error is None else f"{held_out.gain_error:.1%}"
        return [
            f"Attention, on {held_out.num_shapes} held-out shapes: duration error "
            f"{held_out.duration_error:.1%}, cohort gain error {gain_error}.",
            f"Two cohorts were chosen for {held_out.num_splits} of them, "
            f"and were in fact slower for {held_out.num_slower_splits}.",
            "Time of a step, fastest plan first: "
            + ", ".join(f"{plan} {time:.2f}x" for plan, time in ranked)
            + ".",
        ]

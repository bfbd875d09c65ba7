import math
from dataclasses import replace

import numpy as np
import pytest

from coda.costs.attention import (
    AttentionProfile,
    Domain,
    DurationModel,
    GainModel,
    Validation,
    cut_features,
)
from coda.costs.attention_fit import Timing, fit_duration, fit_gain

PROFILE = AttentionProfile(
    Domain((2, 64), (100, 10**6), (10, 10**5)),
    DurationModel((0.0,) * 5, 0.1),
    None,
    Validation(40, 0.042, 0.013, 12, 1),
    {"whole": 1.0, "cohorts": 0.9, "balanced": 0.88},
)


def timings(count, seed, slowdown=1.0, gain=0.2):
    rng = np.random.default_rng(seed)
    shapes = [np.sort(rng.integers(100, 10**5, rng.integers(4, 64))) for _ in range(count)]
    wholes = [slowdown * 1e-4 * lengths.sum() for lengths in shapes]
    return [Timing(s, ms, {2: ms * (1 - gain)}) for s, ms in zip(shapes, wholes, strict=True)]


def test_features_are_the_papers():
    (features,) = cut_features(np.array([10, 10, 30, 30, 70]), np.array([2]))
    log = math.log
    shape = [1, log(5), log(150), log(70), np.std([10, 10, 30, 30, 70]) / 30]
    assert features == pytest.approx([*shape, log(7), 0.4, log(20), log(130), log(10)])


def test_the_duration_comes_from_the_fitting_set_and_its_bound_from_held_out_shapes():
    model = fit_duration(timings(40, 0), timings(10, 1, slowdown=1.3))
    assert model.predict_ms(np.array([20_000] * 5 + [90_000] * 5)) == pytest.approx(55, rel=0.02)
    assert model.bound == pytest.approx(math.log(1.3), abs=0.02)


@pytest.mark.parametrize(("held_out_gain", "bound"), [(0.05, 0.15), (0.3, 0.0)])
def test_only_gains_that_fall_short_widen_the_bound(held_out_gain, bound):
    model = fit_gain(timings(40, 0), timings(10, 1, gain=held_out_gain))
    assert model.bound == pytest.approx(bound)


def test_too_few_pairs_give_no_gain_model():
    assert fit_gain(timings(5, 0), timings(5, 1)) is None


def test_the_default_plan_yields_only_to_a_clearly_faster_one():
    assert PROFILE.fastest("whole") == "balanced"
    assert PROFILE.fastest("cohorts") == "cohorts"
    assert replace(PROFILE, relative_time={"whole": 1.0}).fastest("balanced") == "whole"


def test_the_summary_gives_errors_slower_splits_and_the_ranking():
    assert PROFILE.summary() == [
        "Attention, on 40 held-out shapes: duration error 4.2%, cohort gain error 1.3%.",
        "Two cohorts were chosen for 12 of them, and were in fact slower for 1.",
        "Time of a step, fastest plan first: balanced 0.88x, cohorts 0.90x, whole 1.00x.",
    ]


@pytest.mark.parametrize(
    "damaged",
    [
        lambda: DurationModel((0.0,) * 4, 0.1),
        lambda: DurationModel((math.nan,) * 5, 0.1),
        lambda: DurationModel((0.0,) * 5, 1e6),
        lambda: GainModel((0.0,) * 10, -0.1),
        lambda: Domain((4, 2), (1, 2), (1, 2)),
        lambda: replace(PROFILE, relative_time={"balanced": 1.0}),
        lambda: replace(PROFILE, relative_time={"whole": 0.0}),
        lambda: replace(PROFILE, relative_time={"whole": 1.0, "unheard-of": 0.5}),
    ],
)
def test_a_damaged_profile_is_refused(damaged):
    with pytest.raises(ValueError, match="attention"):
        damaged()

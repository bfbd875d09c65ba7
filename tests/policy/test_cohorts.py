import math
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from coda.costs.attention import NUM_CUT_FEATURES, Domain, DurationModel, GainModel
from coda.policy.cohorts import CohortRules, CompatibilityAware

ANYWHERE = Domain((1, 1024), (1, 10**9), (1, 10**9))
FIGURE_8 = np.array([10, 14, 25, 30, 30, 43, 66, 89]) * 1000


def constant(ms):
    return DurationModel((math.log(ms), 0, 0, 0, 0), 0.0)


def padded(bound=0.0):
    """An operator that pads every request to the longest: 0.1 ms for 1,000 tokens."""
    return DurationModel((math.log(1e-4), 1, 0, 1, 0), bound)


def paired(gain, bound=0.0, ms=30.0, per_cut_fraction=0.0):
    weights = [gain] + [0.0] * (NUM_CUT_FEATURES - 1)
    weights[6] = per_cut_fraction
    return CompatibilityAware(ANYWHERE, constant(ms), GainModel(tuple(weights), bound))


def test_the_papers_example_is_cut_after_the_fifth_request():
    assert CompatibilityAware(ANYWHERE, padded()).choose(FIGURE_8) == 5


@pytest.mark.parametrize(
    ("size", "cuts"),
    [(3, []), (4, [2]), (5, [2, 3]), (6, [3]), (8, [4, 3, 5]), (20, [10, 9, 11, 8, 12, 7, 13])],
)
def test_each_cohort_holds_two_requests_and_35_percent(size, cuts):
    assert CohortRules().cuts(np.arange(1, size + 1)).tolist() == cuts


def test_lengths_must_differ_by_half():
    assert paired(0.5).choose(np.array([1000, 1000, 1200, 1499])) is None
    assert paired(0.5).choose(np.array([1000, 1000, 1200, 1500])) == 2


def test_ties_go_to_the_more_balanced_cut_then_the_smaller():
    assert paired(0.5).choose(FIGURE_8) == 4
    assert paired(0.5).choose(FIGURE_8[:7]) == 3


def test_the_largest_predicted_gain_wins():
    assert paired(0.2, per_cut_fraction=0.1).choose(FIGURE_8) == 5
    assert paired(0.2, per_cut_fraction=-0.1).choose(FIGURE_8) == 3


@pytest.mark.parametrize(
    ("gain", "bound", "ms", "cut"),
    [
        (0.061, 0, 30, 4),
        (0.059, 0, 30, None),
        (0.2, 0.139, 30, 4),
        (0.2, 0.141, 30, None),
        (0.3, 0, 1, None),
    ],
)
def test_five_percent_must_remain_after_the_bound_and_the_launch(gain, bound, ms, cut):
    assert paired(gain, bound, ms).choose(FIGURE_8) == cut


def test_without_pairs_the_wholes_lower_bound_meets_the_cohorts_upper_bounds():
    # Whole 71.2 ms, cohorts 41.7 ms: (41.7 s + 0.3) s / 71.2 is 0.95 at a slack s of 1.2700.
    assert CompatibilityAware(ANYWHERE, padded(math.log(1.269))).choose(FIGURE_8) == 5
    assert CompatibilityAware(ANYWHERE, padded(math.log(1.271))).choose(FIGURE_8) is None


@pytest.mark.parametrize(
    "measured",
    [
        {"batch_size": (2, 7)},
        {"batch_size": (9, 64)},
        {"total_tokens": (1, 300_000)},
        {"total_tokens": (400_000, 10**9)},
        {"context_tokens": (1, 88_000)},
        {"context_tokens": (11_000, 10**9)},
    ],
)
def test_a_shape_outside_the_profile_is_not_split(measured):
    assert replace(paired(0.5), domain=replace(ANYWHERE, **measured)).choose(FIGURE_8) is None


def test_without_pairs_the_cohorts_too_must_lie_in_the_domain():
    domain = replace(ANYWHERE, batch_size=(4, 64))
    assert CompatibilityAware(domain, padded()).choose(FIGURE_8) is None


@given(st.lists(st.integers(0, 500_000), max_size=64), st.floats(0, 0.5))
def test_a_chosen_cut_is_the_best_allowed_and_doubt_only_ever_prevents_it(lengths, bound):
    lengths, size = np.sort(lengths), len(lengths)
    cut = CompatibilityAware(ANYWHERE, padded()).choose(lengths)
    assert CompatibilityAware(ANYWHERE, padded(bound)).choose(lengths) in (cut, None)
    if cut is not None:
        least = max(2, -(-35 * size // 100))
        costs = {
            k: k * lengths[k - 1] + (size - k) * lengths[-1] for k in range(least, size - least + 1)
        }
        assert costs[cut] == min(costs.values())
        assert costs[cut] + 3000 <= 0.950001 * size * lengths[-1]

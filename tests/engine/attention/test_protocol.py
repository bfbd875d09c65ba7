from collections import Counter
from itertools import islice

import numpy as np
import pytest

from coda.costs.curve import Curve
from coda.engine.attention.planner import WHOLE, Division
from coda.engine.attention.protocol import (
    MAX_SHAPES,
    MIN_SHAPES,
    Limits,
    Protocol,
    RestOfStep,
    draw_shapes,
)
from coda.settings import Attention

LIMITS = Limits(batch_size=64, context_tokens=131_072, num_blocks=20_000, block_size=256)


def simulated(step_ms):
    rng = np.random.default_rng(0)
    return lambda *step: lambda: step_ms(*step) * rng.normal(1, 0.01)


def padding(lengths, division):
    """An operator that pays for the longest request in every row, unless it is balanced."""
    if division.plan == Attention.BALANCED:
        return 1e-4 * lengths.sum()
    cohorts = np.split(lengths, [division.cut] if division.cut else [])
    return sum(1e-4 * len(cohort) * cohort[-1] for cohort in cohorts)


def test_where_mixed_lengths_cost_splits_are_chosen_and_pay():
    profile = Protocol(simulated(padding), LIMITS).run(budget_s=1e6)
    held_out, times = profile.validation, profile.relative_time
    assert held_out.num_shapes == MAX_SHAPES // 5
    assert held_out.duration_error < 0.02
    assert held_out.gain_error < 0.03
    assert held_out.num_splits > held_out.num_shapes / 2
    assert held_out.num_slower_splits == 0
    assert times["balanced"] < times["cohorts"] < 0.9
    assert profile.fastest("whole") == "balanced"


def test_where_they_cost_nothing_no_split_is_chosen():
    even = simulated(lambda lengths, division: 1e-4 * lengths.sum())
    profile = Protocol(even, LIMITS, can_balance=False).run(budget_s=1e6)
    assert profile.validation.num_splits == 0
    assert profile.relative_time == {"whole": 1.0, "cohorts": 1.0}


def rest_of_step(step_ms, without_graph_ms=None):
    """A step takes about as long whatever its rows, and a prefill has no full graph."""
    prefill_ms = without_graph_ms or step_ms
    rows = Curve((1, 64), (step_ms, step_ms * 1.01))
    return RestOfStep(rows, Curve((16, 256), (prefill_ms, prefill_ms * 1.1)), has_full_graphs=True)


def fastest(step_ms, rest, can_balance=True):
    protocol = Protocol(simulated(step_ms), LIMITS, can_balance, rest=rest)
    return protocol.run(budget_s=1e6).fastest("whole")


def test_cohorts_are_not_chosen_where_full_graphs_are_worth_more():
    def step_ms(lengths, division, new_tokens=1):
        return padding(lengths, division)

    assert fastest(step_ms, rest_of_step(5), can_balance=False) == "cohorts"
    assert fastest(step_ms, rest_of_step(5, without_graph_ms=30), can_balance=False) == "whole"


def test_a_gain_in_mixed_steps_alone_counts_by_its_share_of_the_step():
    def step_ms(lengths, division, new_tokens=1):
        is_slow = new_tokens > 1 and division.plan != Attention.BALANCED
        return 1e-4 * lengths.sum() * (3 if is_slow else 1)

    assert fastest(step_ms, rest=None) == "whole"
    assert fastest(step_ms, rest_of_step(5)) == "balanced"
    assert fastest(step_ms, rest_of_step(5000)) == "whole"


def test_splits_that_lose_on_unseen_shapes_are_reported():
    shapes = set()

    def turncoat(lengths, division):
        shapes.add(lengths.tobytes())
        unseen = len(shapes) > MAX_SHAPES * 4 // 5
        return padding(lengths, division) * (10 if unseen and division.cut else 1)

    held_out = Protocol(simulated(turncoat), LIMITS).run(budget_s=1e6).validation
    assert held_out.num_slower_splits == held_out.num_splits > 0


def test_a_shape_gets_two_passes_of_two_warm_ups_and_five_repetitions():
    runs = Counter()

    def prepare(lengths, division):
        times = iter([900, 900, 1, 2, 3, 4, 5])
        return lambda: runs.update([division]) or next(times)

    timing = Protocol(prepare, LIMITS, can_balance=False).time(np.arange(1, 5), [2, 2])
    assert runs == {WHOLE: 14, Division(Attention.COHORTS, 2): 14}
    assert (timing.whole_ms, timing.cohorts_ms) == (3, {2: 3})


@pytest.mark.parametrize("limits", [LIMITS, Limits(1, 16, 2, 16), Limits(3, 8192, 9, 128)])
def test_shapes_fit_the_engine_and_no_time_still_gives_a_profile(limits):
    for lengths in islice(draw_shapes(limits), 300):
        assert 1 <= len(lengths) <= limits.batch_size
        assert 1 <= lengths[0] <= lengths[-1] <= limits.context_tokens
        assert (np.diff(lengths) >= 0).all()
        assert np.ceil(lengths / limits.block_size).sum() <= limits.num_blocks
    profile = Protocol(simulated(padding), limits).run(budget_s=0)
    assert profile.validation.num_shapes == MIN_SHAPES // 5

from collections import Counter
from itertools import islice

import numpy as np
import pytest

from coda.engine.attention.planner import WHOLE, Division
from coda.engine.attention.protocol import MAX_SHAPES, MIN_SHAPES, Limits, Protocol, draw_shapes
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

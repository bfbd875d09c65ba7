import random

import pytest

from coda.costs import acceptance
from coda.errors import UserError
from coda.policy.drafts import DraftSizer, Gains, size_schedule

SIZES = [0, 2, 4, 7]


def serve(sizer, lengths, step_ms, run_tokens, num_steps, noise=0.0):
    """Every run is `run_tokens` long. Returns the size of each step."""
    rng, sizes, left = random.Random(0), [], run_tokens
    for _ in range(num_steps):
        sizes.append(size := sizer.choose(lengths, 7))
        gained = min(left, size + 1)
        left = left - gained or run_tokens
        if size:
            sizer.gains.observe("request", size, gained)
        sizer.observe(lengths, size, step_ms(size) * rng.uniform(1 - noise, 1 + noise))
    return sizes


def share(sizes, size):
    return sizes[-1000:].count(size) / 1000


@pytest.mark.parametrize(
    ("draft_ms", "run_tokens", "best"), [(0.1, 40, 7), (2, 4, 4), (2, 2, 2), (2, 1, 0), (30, 40, 0)]
)
def test_the_size_with_the_most_tokens_for_its_time_wins(draft_ms, run_tokens, best):
    sizes = serve(
        DraftSizer(SIZES), [9000] * 4, lambda n: 20 + draft_ms * n, run_tokens, 3000, 0.03
    )
    assert share(sizes, best) > 0.9
    assert set(sizes[-1000:]) == set(SIZES)  # The others are still tried.


def test_each_kind_of_batch_keeps_its_own_costs():
    sizer, long, wide = DraftSizer(SIZES), [90_000] * 4, [500] * 60
    for _ in range(2):
        assert serve(sizer, long, lambda n: 30 + n / 10, 8, 60)[-3:] == [7] * 3
        assert serve(sizer, wide, lambda n: 10 + 20 * n, 8, 60)[-3:] == [0] * 3


def test_drafts_return_when_the_text_starts_to_repeat_and_a_stall_misleads_nobody():
    sizer = DraftSizer(SIZES)
    assert share(serve(sizer, [9000], lambda n: 20 + n, 1, 3000), 0) > 0.9
    assert share(serve(sizer, [9000], lambda n: 20 + n, 40, 3000), 7) > 0.9
    for size, time_ms in [(7, 27), (0, 20), (7, 60_000), (0, 20)]:
        sizer.observe([9000], size, time_ms)
    assert share(serve(sizer, [9000], lambda n: 20 + n, 40, 1000), 7) > 0.9


def test_steps_of_one_size_predict_the_gain_of_the_others():
    gains = Gains(SIZES)
    for gained in (3, 3, 3, 1, 1, 1):  # With two drafts: runs of 10, 1 and 1.
        gains.observe("request", 2, gained)
    assert [gains.of(size) for size in SIZES] == [1, 12 / 6, 12 / 4, 12 / 4]


@pytest.mark.parametrize(("most", "sizes"), [(7, [7, 4, 2, 0]), (3, [3, 2, 1, 0]), (1, [1, 0])])
@pytest.mark.parametrize("max_requests", [1, 5, 256])
def test_the_schedule_offers_each_size_and_leaves_no_gap(most, sizes, max_requests):
    firsts, lasts, offered = zip(*size_schedule(most, max_requests), strict=True)
    assert list(offered) == sizes
    assert list(firsts) == [1, *(last + 1 for last in lasts[:-1])]


@pytest.mark.parametrize("wanted", [1, 1.4, 3])
def test_recorded_runs_can_be_thinned_or_thickened_to_a_teams_figure(wanted):
    runs = acceptance.with_new_text(acceptance.recorded_runs(is_shared=False), wanted)
    assert acceptance.tokens_per_step(runs, 7) == pytest.approx(wanted)


@pytest.mark.parametrize("wanted", [0.9, 8, float("nan")])
def test_an_impossible_figure_is_refused(wanted):
    with pytest.raises(UserError, match="--tokens-per-step must be from 1 to"):
        acceptance.with_new_text(acceptance.recorded_runs(is_shared=False), wanted)

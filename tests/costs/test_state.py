import pytest

from coda.costs.curve import Curve
from coda.costs.decode import DecodeCosts
from coda.costs.state import PrefillCosts, estimate


def test_a_curve_joins_its_points_and_keeps_its_last_slope():
    curve = Curve((10, 20, 40), (5, 6, 16))
    assert [curve(size) for size in (0, 4, 10, 15, 30, 40, 100)] == [0, 2, 5, 5.5, 11, 16, 46]


def test_fitting_takes_medians_and_leaves_no_falling_segment():
    samples = [(1, 2), (1, 50), (1, 3), (2, 9), (4, 8), (8, 20)]
    assert Curve.fit(samples) == Curve((1, 4, 8), (3, 8, 20))


def test_noise_in_a_flat_curve_does_not_make_small_sizes_free():
    curve = Curve.fit([(1, 10.3), (2, 10.9), (4, 10.1), (8, 9.8), (16, 10.6)])
    assert curve(1) == pytest.approx(9.8, rel=1e-3)


@pytest.mark.parametrize("times", [(), (1,), (2, 1), (0, 1), (1, float("nan")), (1, float("inf"))])
def test_a_curve_that_does_not_rise_is_refused(times):
    with pytest.raises(ValueError, match="curve"):
        Curve((1, 2), times)


def test_prefill_fitted_on_short_prompts_predicts_long_contexts():
    def true_ms(new, context):
        return 0.05 * new + 4e-6 * new * (context + new / 2) + 1e-4 * context * (context > 0)

    cold = [(2**power, 0) for power in range(4, 14)]
    warm = [(new, context) for new in (16, 256, 2048) for context in (4096, 8192)]
    costs = PrefillCosts.fit([(*shape, true_ms(*shape)) for shape in cold + warm])
    for shape in ((500, 100_000), (100_000, 0), (30_000, 70_000)):
        assert costs.with_context(*shape) == pytest.approx(true_ms(*shape), rel=0.01)
    assert costs.with_context(500, 100_000) > 8 * costs.tokens(500)


def test_the_estimate_counts_weights_and_attention():
    costs = estimate(
        active_parameters=3e9,
        attention_width=200_000,
        flops=1e14,
        restore_bytes_per_s=2e10,
        load_bytes_per_s=2e9,
    )
    flops = 1024 * (2 * 3e9 + 4 * 200_000 * (100_000 + 512))
    assert costs.prefill.with_context(1024, 100_000) == pytest.approx(flops / 1e11)
    assert (costs.restore(1e10), costs.load(1e10)) == (500, 5000)


def test_decode_costs_are_recovered_from_their_own_steps():
    true = DecodeCosts(Curve((1, 4), (3, 5)), 1e-3, 0.4)
    batches = [[1000] * 4, [4000] * 2, [500, 900, 4000, 8000]]
    long = [(lengths, true.rows(len(lengths)) + true.launch_ms(lengths)) for lengths in batches]
    fitted = DecodeCosts.fit([(1, 3), (4, 5)], long)
    assert (fitted.ms_per_context_token, fitted.mixed_penalty) == pytest.approx((1e-3, 0.4))

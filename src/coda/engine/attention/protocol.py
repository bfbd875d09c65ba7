"""The paper's protocol for profiling attention (appendix A), over any way to time a step."""

import math
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from coda.costs.attention import AttentionProfile, Validation
from coda.costs.attention_fit import Timing, fit_domain, fit_duration, fit_gain
from coda.engine.attention.planner import BALANCED, WHOLE, Division
from coda.policy.cohorts import CohortRules, CompatibilityAware
from coda.settings import Attention

WARM_UPS, REPETITIONS, PASSES = 2, 5, 2
MIN_SHAPES, MAX_SHAPES = 15, 250
MIN_CONTEXT = 16
_VALIDATION_SHARE = 0.2
_MAX_LENGTH_RATIO = 32

Clock = Callable[[], float]
"""Runs one step's attention, and returns its milliseconds."""


@dataclass(frozen=True, slots=True)
class Limits:
    """The most that one step can attend to."""

    batch_size: int
    context_tokens: int
    num_blocks: int
    block_size: int


@dataclass(frozen=True, slots=True)
class Protocol:
    prepare: Callable[[np.ndarray, Division], Clock]
    limits: Limits
    can_balance: bool = True
    rules: CohortRules = CohortRules()  # noqa: RUF009 (frozen)

    def run(self, budget_s: float) -> AttentionProfile:
        """Time as many shapes as fit the budget, but at least `MIN_SHAPES`.

        Whole shapes go to one set each: three fifths fit the models, a fifth bounds their
        residuals, and a last fifth is timed at the very cuts that the finished policy picks.
        """
        shapes, timings = draw_shapes(self.limits), list[Timing]()
        deadline = time.monotonic() + budget_s * (1 - _VALIDATION_SHARE)
        least, most = (n * (1 - _VALIDATION_SHARE) for n in (MIN_SHAPES, MAX_SHAPES))
        while len(timings) < least or (len(timings) < most and time.monotonic() < deadline):
            lengths = next(shapes)
            cuts = self.rules.cuts(lengths).tolist()
            timings.append(self.time(lengths, cuts and [cuts[0], min(cuts), max(cuts)]))
        calibration = timings[3::4]
        fitting = [timing for i, timing in enumerate(timings) if i % 4 != 3]
        policy = CompatibilityAware(
            fit_domain(fitting),
            fit_duration(fitting, calibration),
            fit_gain(fitting, calibration),
            self.rules,
        )

        held_out = []
        for _ in calibration:
            lengths = next(shapes)
            chosen = policy.choose(lengths)
            held_out.append(
                self.time(lengths, [chosen] if chosen else self.rules.cuts(lengths)[:1])
            )
        return AttentionProfile(
            policy.domain,
            policy.duration,
            policy.gain,
            validate(policy, held_out),
            relative_times(policy, timings + held_out),
        )

    def time(self, lengths: np.ndarray, cuts: Sequence[int] | np.ndarray) -> Timing:
        splits = [Division(Attention.COHORTS, cut) for cut in sorted(set(map(int, cuts)))]
        divisions = [WHOLE, *splits, *([BALANCED] if self.can_balance else [])]
        samples: dict[Division, list[float]] = {division: [] for division in divisions}
        for _ in range(PASSES):
            for division in divisions:
                clock = self.prepare(lengths, division)
                samples[division] += [clock() for _ in range(WARM_UPS + REPETITIONS)][WARM_UPS:]
            divisions.reverse()  # so that drift favours neither end
        ms = {division: statistics.median(times) for division, times in samples.items()}
        return Timing(lengths, ms[WHOLE], {d.cut: ms[d] for d in splits}, ms.get(BALANCED))


def draw_shapes(limits: Limits) -> Iterator[np.ndarray]:
    """Ascending context lengths that fit the engine: the domain's corners, then random ones."""
    rng = np.random.default_rng(0)
    largest = min(limits.batch_size, limits.num_blocks // 2)
    smallest = min(2, largest)
    shortest = max(MIN_CONTEXT, limits.context_tokens // 32)

    def shape(size: int, longest: float, ratio: float) -> np.ndarray:
        places = np.sort(rng.random(size)) ** rng.uniform(0.5, 2)
        places[0], places[-1] = 0, 1
        lengths = longest * ratio ** (places - 1)
        room = (limits.num_blocks - size) * limits.block_size
        return np.maximum(1, lengths * min(1, room / lengths.sum())).astype(np.int64)

    def log_uniform(low: float, high: float) -> float:
        return math.exp(rng.uniform(math.log(low), math.log(high)))

    yield shape(smallest, shortest, _MAX_LENGTH_RATIO)
    yield shape(smallest, limits.context_tokens, _MAX_LENGTH_RATIO)
    yield shape(largest, limits.context_tokens, 1)
    while True:
        size = round(log_uniform(min(3, largest), largest))
        longest = log_uniform(shortest, limits.context_tokens)
        yield shape(size, longest, log_uniform(1, _MAX_LENGTH_RATIO))


def validate(policy: CompatibilityAware, held_out: Sequence[Timing]) -> Validation:
    duration_errors = [
        abs(policy.duration.predict_ms(t.lengths) / t.whole_ms - 1) for t in held_out
    ]
    gain_errors = [
        abs(policy.gains(t.lengths, t.cuts) - t.gains).mean() for t in held_out if t.cohorts_ms
    ]
    splits = [t for t in held_out if policy.choose(t.lengths)]
    return Validation(
        num_shapes=len(held_out),
        duration_error=statistics.fmean(duration_errors),
        gain_error=statistics.fmean(gain_errors) if gain_errors else None,
        num_splits=len(splits),
        num_slower_splits=sum(bool(t.gains[0] < 0) for t in splits),
    )


def relative_times(policy: CompatibilityAware, timings: Sequence[Timing]) -> dict[str, float]:
    """Each plan's geometric mean time over the whole batch's, as it would be served."""

    def cohorts_ms(timing: Timing) -> float:
        chosen = policy.choose(timing.lengths)
        if chosen is None:
            return timing.whole_ms
        nearest = min(timing.cohorts_ms, key=lambda cut: abs(cut - chosen))
        return timing.cohorts_ms[nearest] + policy.rules.launch_ms

    ratios = {
        Attention.WHOLE: [1.0],
        Attention.COHORTS: [cohorts_ms(t) / t.whole_ms for t in timings],
        Attention.BALANCED: [t.balanced_ms / t.whole_ms for t in timings if t.balanced_ms],
    }
    return {plan.value: statistics.geometric_mean(each) for plan, each in ratios.items() if each}

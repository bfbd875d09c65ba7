"""Profiles attention as in the paper's appendix A. A shape is one batch's context lengths."""

import math
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from coda.costs.attention import AttentionProfile, Validation
from coda.costs.attention_fit import Timing, fit_domain, fit_duration, fit_gain
from coda.costs.curve import Curve
from coda.engine.attention.planner import BALANCED, WHOLE, Division
from coda.policy.cohorts import CohortRules, CompatibilityAware
from coda.settings import Attention

WARM_UPS, REPETITIONS, PASSES = 2, 5, 2
MIN_SHAPES, MAX_SHAPES = 15, 250
MIN_CONTEXT = 16
_VALIDATION_SHARE = 0.2
_MAX_LENGTH_RATIO = 32
PREFILL_TOKENS, SHAPES_PER_MIXED_STEP = 256, 3
"""Every third shape is also timed as a mixed step, in which one request prefills 256 tokens."""

Clock = Callable[[], float]
"""Runs one step's attention, and returns its milliseconds."""


@dataclass(frozen=True, slots=True)
class Limits:
    """The largest batch, context and KV cache that the engine can hold in one step."""

    batch_size: int
    context_tokens: int
    num_blocks: int
    block_size: int


@dataclass(frozen=True, slots=True)
class RestOfStep:
    """What a step costs beside attention to its context, from the profile's other curves."""

    rows: Curve
    prefill: Curve
    has_full_graphs: bool

    def ms(self, num_decodes: int, prefill_tokens: int = 0) -> float:
        """Each curve includes one pass over the weights, which the rows of a step share."""
        one_pass_ms = self.rows.times_ms[0]
        extra_ms = max(0.0, self.prefill(prefill_tokens) - one_pass_ms) if prefill_tokens else 0.0
        return max(one_pass_ms, self.rows(num_decodes)) + extra_ms

    @property
    def graph_loss_ms(self) -> float:
        """What a decode step loses without its full CUDA graph.

        The smallest prefill runs without one, so it is compared with as many decoding rows. That
        errs high, because a prefill is timed alone while decode steps overlap.
        """
        loss_ms = self.prefill.times_ms[0] - self.ms(int(self.prefill.sizes[0]))
        return max(0.0, loss_ms) if self.has_full_graphs else 0.0


@dataclass(frozen=True, slots=True)
class Protocol:
    prepare: Callable[..., Clock]
    """Takes the context lengths, a `Division` and, for a mixed step, the last row's new tokens."""
    limits: Limits
    can_balance: bool = True
    rules: CohortRules = CohortRules()  # noqa: RUF009 (frozen)
    rest: RestOfStep | None = None
    """Without it, plans are compared by attention alone, in steps that only decode."""

    def run(self, budget_s: float) -> AttentionProfile:
        """Time as many shapes as fit the budget, but at least `MIN_SHAPES`.

        Three fifths of the shapes fit the models, a fifth bounds their errors, and the last fifth
        validates the finished policy: it is timed at the very cuts that the policy picks.
        """
        shapes, timings = draw_shapes(self.limits), list[Timing]()
        mixed: list[dict[Attention, float]] = []
        deadline = time.monotonic() + budget_s * (1 - _VALIDATION_SHARE)
        least, most = (n * (1 - _VALIDATION_SHARE) for n in (MIN_SHAPES, MAX_SHAPES))
        while len(timings) < least or (len(timings) < most and time.monotonic() < deadline):
            lengths = next(shapes)
            cuts = self.rules.cuts(lengths).tolist()
            timings.append(self.time(lengths, cuts and [cuts[0], min(cuts), max(cuts)]))
            if self.rest and len(timings) % SHAPES_PER_MIXED_STEP == 1:
                mixed.append(self._mixed_step_ms(lengths, self.rest))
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
            relative_times([self._decode_step_ms(policy, t) for t in timings + held_out] + mixed),
        )

    def time(self, lengths: np.ndarray, cuts: Sequence[int] | np.ndarray) -> Timing:
        splits = [Division(Attention.COHORTS, cut) for cut in sorted(set(map(int, cuts)))]
        ms = self._measure(lengths, splits)
        return Timing(lengths, ms[WHOLE], {d.cut: ms[d] for d in splits}, ms.get(BALANCED))

    def _measure(
        self, lengths: np.ndarray, splits: Sequence[Division], *new_tokens: int
    ) -> dict[Division, float]:
        divisions = [WHOLE, *splits, *([BALANCED] if self.can_balance else [])]
        samples: dict[Division, list[float]] = {division: [] for division in divisions}
        for _ in range(PASSES):
            for division in divisions:
                clock = self.prepare(lengths, division, *new_tokens)
                samples[division] += [clock() for _ in range(WARM_UPS + REPETITIONS)][WARM_UPS:]
            divisions.reverse()  # so that drift favours neither end
        return {division: statistics.median(times) for division, times in samples.items()}

    def _decode_step_ms(self, policy: CompatibilityAware, timing: Timing) -> dict[Attention, float]:
        """By plan, as it would be served: `cohorts` splits only where the policy says so."""
        ms = dict.fromkeys((Attention.WHOLE, Attention.COHORTS), timing.whole_ms)
        if (chosen := policy.choose(timing.lengths)) is not None:
            nearest = min(timing.cohorts_ms, key=lambda cut: abs(cut - chosen))
            ms[Attention.COHORTS] = timing.cohorts_ms[nearest] + policy.rules.launch_ms
        if timing.balanced_ms:
            ms[Attention.BALANCED] = timing.balanced_ms
        if self.rest is None:
            return ms
        ms[Attention.COHORTS] += self.rest.graph_loss_ms
        return {plan: time_ms + self.rest.ms(len(timing.lengths)) for plan, time_ms in ms.items()}

    def _mixed_step_ms(self, lengths: np.ndarray, rest: RestOfStep) -> dict[Attention, float]:
        """By plan, when the median request prefills. `cohorts` never splits such a step."""
        middle = len(lengths) // 2
        lengths = np.append(np.delete(lengths, middle), lengths[middle])
        new_tokens = min(PREFILL_TOKENS, int(lengths[-1]))
        measured = self._measure(lengths, [], new_tokens)
        measured[Division(Attention.COHORTS)] = measured[WHOLE]
        rest_ms = rest.ms(len(lengths) - 1, new_tokens)
        return {division.plan: time_ms + rest_ms for division, time_ms in measured.items()}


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


def relative_times(steps: Sequence[dict[Attention, float]]) -> dict[str, float]:
    """Each plan's time over that of `whole`, as a geometric mean over the steps."""
    return {
        plan.value: statistics.geometric_mean(ms[plan] / ms[Attention.WHOLE] for ms in steps)
        for plan in steps[0]
    }

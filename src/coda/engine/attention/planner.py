"""Decides how each step's attention is divided. A plan is a value of `--attention`: one launch
(`whole`), one each for short and long requests (`cohorts`), or equal pieces of KV (`balanced`).
"""

from collections import Counter
from dataclasses import dataclass

import numpy as np

from coda.engine.guard import Guard
from coda.kernels.geometry import MAX_DECODE_TOKENS
from coda.policy.cohorts import CompatibilityAware
from coda.settings import Attention

PLANS = (Attention.WHOLE, Attention.COHORTS, Attention.BALANCED)

_steps: Counter[Attention] = Counter()
guard = Guard("Planning attention failed; each step runs as one batch from now on.")
"""Separate from the scheduler's guard, because the model may run in another process."""


def steps_by_plan() -> dict[str, int]:
    """Steps that held a decoding request, by the plan that ran. Zeros under vLLM's own backend."""
    return {plan.value: _steps[plan] for plan in PLANS}


@dataclass(frozen=True, slots=True)
class Division:
    plan: Attention
    cut: int = 0
    """For cohorts: how many of the shortest requests form the first."""


WHOLE, BALANCED = Division(Attention.WHOLE), Division(Attention.BALANCED)


@dataclass(frozen=True, slots=True)
class Planner:
    plan: Attention
    cohorts: CompatibilityAware | None = None
    counts: bool = True
    """A model has one planner for each group of layers, and one of them counts the steps."""
    fallback: str = ""
    """Why `plan` is not the one that was asked for, if it is not."""

    def divide(self, starts: np.ndarray, lengths: np.ndarray, *, any_order: bool) -> Division:
        """With `any_order`, the backend can gather a cohort from rows that are not adjacent."""
        division = WHOLE
        if guard.is_sound:
            with guard:
                division = self._choose(lengths, starts[1:] - starts[:-1], any_order)
        self.count(division, starts, lengths)
        return division

    def count(self, division: Division, starts: np.ndarray, lengths: np.ndarray) -> None:
        """Count the step if it holds a decoding request. vLLM's dummy batches have no context."""
        query_lens = starts[1:] - starts[:-1]
        decoding = (query_lens > 0) & (query_lens <= MAX_DECODE_TOKENS) & (lengths > query_lens)
        if self.counts and decoding.any():
            _steps[division.plan] += 1

    def _choose(self, lengths: np.ndarray, query_lens: np.ndarray, any_order: bool) -> Division:
        if self.plan == Attention.BALANCED:
            return BALANCED
        # The profile's models of cohorts are of steps without drafts.
        if self.plan == Attention.COHORTS and self.cohorts is not None and (query_lens == 1).all():
            ordered = np.sort(lengths)
            if (any_order or (ordered == lengths).all()) and (cut := self.cohorts.choose(ordered)):
                return Division(Attention.COHORTS, cut)
        return WHOLE

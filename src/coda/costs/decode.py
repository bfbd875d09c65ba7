"""How long a decode step takes. The simulator advances by it, and admission bounds a step by it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import inf, sqrt
from operator import mul

import numpy as np

from coda.costs.curve import Curve
from coda.costs.state import PrefillCosts


def variation(lengths: Sequence[int]) -> float:
    """The coefficient of variation."""
    total = sum(lengths)
    return sqrt(max(0.0, len(lengths) * sum(map(mul, lengths, lengths)) / (total * total) - 1))


@dataclass(frozen=True, slots=True)
class DecodeCosts:
    rows: Curve
    """The time of a step with almost no context, by its number of requests."""
    ms_per_context_token: float
    """Attention's time for each token of context, when all contexts are equally long."""
    mixed_penalty: float
    """One launch on mixed lengths takes 1 + this x their coefficient of variation times as long."""

    def __post_init__(self) -> None:
        if not (0 <= self.ms_per_context_token < inf and 0 <= self.mixed_penalty < inf):
            raise ValueError("decode costs cannot be negative")

    @classmethod
    def fit(
        cls, short: Sequence[tuple[int, float]], long: Sequence[tuple[Sequence[int], float]]
    ) -> "DecodeCosts":
        """From `(rows, ms)` on short contexts and `(lengths, ms)` on long ones."""
        from scipy.optimize import nnls

        rows = Curve.fit(short)
        features = np.array([(sum(ns) / ms, sum(ns) * variation(ns) / ms) for ns, ms in long])
        (equal, mixed), _ = nnls(features, np.array([1 - rows(len(ns)) / ms for ns, ms in long]))
        return cls(rows, float(equal), float(mixed / equal) if equal else 0.0)

    def balanced_ms(self, lengths: Sequence[int]) -> float:
        return self.ms_per_context_token * sum(lengths)

    def launch_ms(self, lengths: Sequence[int]) -> float:
        return self.balanced_ms(lengths) * (1 + self.mixed_penalty * variation(lengths))


@dataclass(frozen=True, slots=True)
class DraftingCosts(DecodeCosts):
    """Decode steps that may verify drafts. `rows` then goes by the tokens, drafts included."""

    ms_per_draft_pair: float = 0.0
    """What attention adds for one draft and one token of that request's context."""
    verify_ms_per_token: float = 0.0
    """What attention adds for each token of every context, as soon as any request has a draft."""
    drafter: "DraftingCosts | None" = None
    """One pass of the model's MTP head, if that drafts. Each draft of a request takes one."""

    def __post_init__(self) -> None:
        DecodeCosts.__post_init__(self)
        if not (0 <= self.ms_per_draft_pair < inf and 0 <= self.verify_ms_per_token < inf):
            raise ValueError("the costs of drafts cannot be negative")

    @classmethod
    def of_profile(cls, decode: DecodeCosts, prefill: PrefillCosts) -> "DraftingCosts":
        """Unless drafts were timed, one attends to its context as a prefill's token does."""
        if isinstance(decode, DraftingCosts):
            return decode
        return cls(
            decode.rows, decode.ms_per_context_token, decode.mixed_penalty, prefill.ms_per_pair
        )

    @classmethod
    def fit_drafts(
        cls,
        plain: DecodeCosts,
        num_drafts: int,
        short: Sequence[tuple[int, float]],
        long: Sequence[tuple[Sequence[int], float]],
    ) -> "DraftingCosts":
        """From samples as `fit` takes them, of steps in which each row had `num_drafts`."""
        sizes, times_ms = plain.rows.sizes, plain.rows.times_ms
        wider = [(rows * (1 + num_drafts), ms) for rows, ms in short]
        rows = Curve.fit(
            [*zip(sizes, times_ms, strict=True), *(w for w in wider if w[0] > sizes[-1])]
        )
        costs = cls(rows, plain.ms_per_context_token, plain.mixed_penalty)
        extra_ms = sum(ms - costs.step_ms(ns, [num_drafts] * len(ns)) for ns, ms in long)
        num_pairs = num_drafts * sum(sum(ns) for ns, _ in long)
        return replace(costs, ms_per_draft_pair=max(0.0, extra_ms / num_pairs))

    def step_ms(self, lengths: Sequence[int], drafts: Sequence[int] = ()) -> float:
        """`drafts` is empty, or holds the number of drafts that each request verifies."""
        num_drafts = sum(drafts)
        time_ms = self.rows(len(lengths) + num_drafts) + self.launch_ms(lengths)
        if num_drafts:
            time_ms += self.verify_ms_per_token * sum(lengths)
            time_ms += self.ms_per_draft_pair * sum(map(mul, lengths, drafts))
        if self.drafter:
            time_ms += max(1, max(drafts, default=0)) * self.drafter.step_ms(lengths)
        return time_ms

"""How long the model would take for a step."""

from collections.abc import Sequence

import numpy as np

from coda.costs.setup import Setup
from coda.policy.cohorts import CompatibilityAware
from coda.settings import Attention


class StepTimer:
    def __init__(self, setup: Setup, plan: Attention) -> None:
        self._decode, self._prefill = setup.decode, setup.state.prefill
        profile = setup.attention
        if plan is Attention.AUTO:
            plan = Attention(profile.fastest(Attention.WHOLE)) if profile else Attention.WHOLE
        self._is_balanced = plan is Attention.BALANCED
        self._cohorts = None
        if plan is Attention.COHORTS and profile is not None:
            self._cohorts = CompatibilityAware(profile.domain, profile.duration, profile.gain)

    def step_ms(self, decoding: Sequence[int], prefills: Sequence[tuple[int, int]] = ()) -> float:
        """`decoding` are context lengths; `prefills` are pairs of new tokens and context.

        Each curve includes one pass over the weights, which all rows of a step share.
        """
        rows = self._decode.rows
        shared_ms = min(rows(1), self._prefill.tokens.times_ms[0])
        time_ms = shared_ms
        for new, context in prefills:
            time_ms += max(0.0, self._prefill.with_context(new, context) - shared_ms)
        if decoding:
            time_ms += rows(len(decoding)) - shared_ms + self._attention_ms(decoding, not prefills)
        return time_ms

    def _attention_ms(self, lengths: Sequence[int], may_split: bool) -> float:
        decode = self._decode
        if self._is_balanced:
            return decode.balanced_ms(lengths)
        if self._cohorts and may_split and len(lengths) >= self._cohorts.rules.min_requests:
            lengths = sorted(lengths)
            if cut := self._cohorts.choose(np.array(lengths)):
                launches_ms = decode.launch_ms(lengths[:cut]) + decode.launch_ms(lengths[cut:])
                return launches_ms + self._cohorts.rules.launch_ms
        return decode.launch_ms(lengths)

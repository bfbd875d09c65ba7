"""How long the model would take for a step, with the attention kernel and drafter of a policy."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from coda.costs.decode import DraftingCosts
from coda.costs.setup import Setup
from coda.costs.step import Prefills, ProfiledSteps, StepCosts
from coda.policy.cohorts import CompatibilityAware
from coda.policy.drafts import head_drafts
from coda.settings import Attention, Policy

SUFFIX_MS = 0.1
"""Assumed: the kernels with which vLLM's suffix drafter searches, on a GPU."""


def attention_plan(setup: Setup, policy: Policy) -> Attention:
    """What `auto` comes to. Until Coda's kernel has been timed on a card, it is taken to beat only
    FlashAttention 2. `--attention balanced` gives it its full credit.
    """
    if policy.attention is not Attention.AUTO:
        return policy.attention
    if setup.steps is not None:
        wins = setup.steps.fa2_decodes and not policy.tuned_backend
        return Attention.BALANCED if wins else Attention.WHOLE
    return Attention(setup.attention.fastest(Attention.WHOLE) if setup.attention else "whole")


class StepTimer:
    decode: DraftingCosts
    """These steps as a profile would hold them, for the policies to decide by."""

    def __init__(self, setup: Setup, policy: Policy, shared_tokens: int = 0) -> None:
        """`shared_tokens` is the length of the system prompt, which every request begins with."""
        plan = attention_plan(setup, policy)
        self._costs: StepCosts | ProfiledSteps
        self._head: StepCosts | None = None
        self._head_drafts, self._drafting_ms = head_drafts(policy.drafts), 0.0
        self._includes_drafts = setup.speculates
        if setup.steps is None:
            self.decode = DraftingCosts.of_profile(setup.decode, setup.state.prefill)
            if plan is Attention.BALANCED:
                self.decode = replace(self.decode, mixed_penalty=0.0)
            self._costs = ProfiledSteps(self.decode, setup.state.prefill)
        else:
            self._costs = _with_kernel(setup.steps, plan, policy, shared_tokens)
            self.decode = self._costs.decode()
            if setup.mtp and setup.drafts_by_mtp(policy):
                self._head = _with_kernel(setup.mtp.steps, plan, policy, shared_tokens)
                self.decode = replace(self.decode, drafter=self._head.decode())
            else:
                self._drafting_ms = SUFFIX_MS
        self._cohorts = None
        if plan is Attention.COHORTS and (profile := setup.attention):
            self._cohorts = CompatibilityAware(profile.domain, profile.duration, profile.gain)

    def step_ms(
        self, decoding: Sequence[int], prefills: Prefills = (), drafts: Sequence[int] = ()
    ) -> float:
        """`decoding` are context lengths, and `prefills` pairs of new tokens and context. `drafts`
        is empty, or holds the number of drafts that each decoding request verifies.
        """
        if self._includes_drafts:
            drafts = ()
        time_ms = self._costs.step_ms(decoding, prefills, drafts)
        if head := self._head:  # Its first pass covers the step's tokens, to keep its own KV.
            time_ms += head.step_ms(decoding, prefills, drafts)
            if drafts and (more := min(max(drafts), self._head_drafts) - 1) > 0:
                time_ms += more * head.step_ms(decoding)
        elif drafts:
            time_ms += self._drafting_ms
        if self._cohorts and not prefills and not any(drafts):
            time_ms -= self._saved_by_cohorts_ms(self._cohorts, sorted(decoding))
        return time_ms

    def _saved_by_cohorts_ms(self, cohorts: CompatibilityAware, lengths: list[int]) -> float:
        if len(lengths) < cohorts.rules.min_requests or not (
            cut := cohorts.choose(np.array(lengths))
        ):
            return 0.0
        launch_ms = self.decode.launch_ms
        split_ms = launch_ms(lengths[:cut]) + launch_ms(lengths[cut:]) + cohorts.rules.launch_ms
        return launch_ms(lengths) - split_ms


def _with_kernel(costs: StepCosts, plan: Attention, policy: Policy, shared: int) -> StepCosts:
    if plan is Attention.BALANCED:
        return costs.with_balanced_kernel(shared)
    is_tuned = policy.tuned_backend and plan is Attention.WHOLE
    return costs.with_tuned_backend() if is_tuned else costs

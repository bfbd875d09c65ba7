"""A drafter without text: it knows only how many of its guesses are right."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from vllm.config import SpeculativeConfig, VllmConfig

from coda.costs import acceptance
from coda.costs.setup import Setup
from coda.policy.drafts import head_drafts, size_schedule
from coda.settings import Policy, Speculation

HEAD_CHANCE = 0.5
"""Assumed: an MTP head guesses all that the suffix drafter does, and this share of the other
tokens. Three drafts then give 3.0 tokens a step, where 2.5 to 3.4 are reported."""
TAPE_RUNS = 1 << 16


@dataclass(frozen=True)
class Drafter:
    max_drafts: int
    is_sized: bool
    runs: tuple[float, ...]
    """As in `coda.costs.acceptance`."""
    head_drafts: int = 0
    """How many of a step's first drafts come from an MTP head."""

    @classmethod
    def of(cls, setup: Setup, policy: Policy, tokens_per_step: float | None) -> "Drafter | None":
        """`tokens_per_step` describes the agents' output, as `coda trace stats` measures it."""
        options, by_head = policy.drafts, setup.drafts_by_mtp(policy)
        runs = acceptance.recorded_runs(is_shared=options.share_drafts or by_head)
        if tokens_per_step is not None:
            runs = acceptance.with_new_text(runs, tokens_per_step)
        if policy.speculation is Speculation.OFF:
            return None
        most = head_drafts(options) if by_head else options.max_drafts
        return cls(most, options.size_drafts, runs, most * by_head)

    def configure(self, config: VllmConfig) -> None:
        """The scheduler sees a suffix drafter. An MTP head differs in its costs and its memory."""
        schedule = size_schedule(self.max_drafts, config.scheduler_config.max_num_seqs)
        config.additional_config["coda"]["drafter"] = "suffix"
        config.speculative_config = SpeculativeConfig(
            target_model_config=config.model_config,
            target_parallel_config=config.parallel_config,
            method="suffix",
            num_speculative_tokens=self.max_drafts,
            num_speculative_tokens_per_batch_size=schedule if self.is_sized else None,
        )

    @cached_property
    def tape(self) -> tuple[list[int], list[bool]]:
        """Runs drawn at random, and for each whether an MTP head also guesses its last token."""
        rng, shares = np.random.default_rng(0), np.divide(self.runs, sum(self.runs))
        lengths = rng.choice(len(shares), TAPE_RUNS, p=shares)
        return lengths.tolist(), (rng.random(TAPE_RUNS) < HEAD_CHANCE).tolist()


class Response:
    """One request's place on the tape. The same request gets the same runs under any policy."""

    def __init__(self, drafter: Drafter, prompt_tokens: int) -> None:
        (self._lengths, self._is_guessed), self._head_drafts = drafter.tape, drafter.head_drafts
        self._run = prompt_tokens * 7919 % TAPE_RUNS
        self._left = self._lengths[self._run]

    def step(self, num_drafts: int) -> int:
        """The tokens that the next step gives."""
        gained = 0
        while gained + self._left <= num_drafts + 1:
            gained += self._left
            goes_on = gained <= min(num_drafts, self._head_drafts) and self._is_guessed[self._run]
            self._run = (self._run + 1) % TAPE_RUNS
            self._left = self._lengths[self._run]
            if not goes_on:
                return gained
        self._left -= num_drafts + 1 - gained
        return num_drafts + 1

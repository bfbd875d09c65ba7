"""The token ids of a replay's prompts."""

from collections.abc import Sequence
from functools import cache

import numpy as np

from coda.bench.workload import Step

TOKEN_IDS = range(32, 128)
"""Valid in any vocabulary, a byte-level one included, and short in JSON."""


def _random_tokens(rng: np.random.Generator, count: int) -> list[int]:
    return rng.integers(TOKEN_IDS.start, TOKEN_IDS.stop, count).tolist()


@cache
def _system_prefix(num_tokens: int) -> list[int]:
    return _random_tokens(np.random.default_rng(0), num_tokens)


class Context:
    """A replay's conversation so far.

    The system prefix is the same in every run. The rest is unique to `run_id` and `replay`,
    so that a server gains nothing from an earlier run or from another pass through a session.
    """

    def __init__(self, system_tokens: int, run_id: int, replay: int) -> None:
        self._system = _system_prefix(system_tokens)
        self._rng = np.random.default_rng([1, run_id, replay])
        self.tokens: list[int] = []

    def advance(self, step: Step) -> int:
        """Makes `tokens` the step's prompt. Returns how many of them are new to this session."""
        is_first = not self.tokens
        if is_first or step.after_compaction:
            self.tokens = self._system.copy()
        del self.tokens[step.prompt_tokens :]
        num_added = step.prompt_tokens - len(self.tokens)
        self.tokens += _random_tokens(self._rng, num_added)
        return step.prompt_tokens if is_first else num_added

    def append_output(self, token_ids: Sequence[int]) -> None:
        self.tokens += token_ids

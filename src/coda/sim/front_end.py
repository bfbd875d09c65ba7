"""A worker's front end, which turns each request into token ids before the scheduler sees it."""

import heapq
from collections.abc import Callable
from dataclasses import dataclass

from coda.engine.virtual.clock import Clock

NUM_THREADS = 4
"""vLLM's default `--renderer-num-workers`. A test fails if that changes."""


@dataclass(frozen=True, slots=True)
class FrontEndCosts:
    """One thread's time for a request. The whole prompt is worked on again in every round."""

    ms_per_request: float
    ms_per_token: float
    fast_ms_per_token: float
    """Under `Policy.fast_tokenizer`."""


CHAT = FrontEndCosts(ms_per_request=0.0, ms_per_token=325 / 100_000, fast_ms_per_token=38 / 100_000)
"""Rendering a chat template and tokenizing it. docs/simulator.md says how it was measured."""


class FrontEnd:
    def __init__(self, clock: Clock, costs: FrontEndCosts, *, is_fast: bool) -> None:
        self._clock, self._ms_per_request = clock, costs.ms_per_request
        self._ms_per_token = costs.fast_ms_per_token if is_fast else costs.ms_per_token
        self._free_at_ms = [0.0] * NUM_THREADS

    def prepare(self, prompt_tokens: int, on_done: Callable[[], object]) -> None:
        """Requests take the first free thread, in the order in which they arrive."""
        start_ms = max(self._free_at_ms[0], self._clock.now_ms)
        done_ms = start_ms + self._ms_per_request + self._ms_per_token * prompt_tokens
        heapq.heapreplace(self._free_at_ms, done_ms)
        self._clock.at(done_ms, on_done)

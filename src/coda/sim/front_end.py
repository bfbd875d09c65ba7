"""A worker's front end, which turns each request into token ids before the scheduler sees it."""

import heapq
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from coda.engine.virtual.clock import Clock, Link
from coda.settings import Policy

NUM_THREADS = 4
"""vLLM's default `--renderer-num-workers`. A test fails if that changes."""


@dataclass(frozen=True, slots=True)
class FrontEndCosts:
    """Milliseconds for each token of a prompt. Every round pays for its whole prompt again."""

    python_ms: float
    """Parsing, the chat template and the fast tokenizer's work on a context that it has seen."""
    hashing_ms: float
    """What `Policy.reuse_hashes` saves."""
    tokenizing_ms: float
    """What `Policy.fast_tokenizer` saves."""


# The means over the three APIs of the warm rounds in docs/front-end.md, of 110,000 tokens each.
_STOCK_MS, _FAST_TOKENIZER_MS, _REUSED_HASHES_MS = (ms / 110_000 for ms in (461, 83, 66))
MEASURED = FrontEndCosts(
    python_ms=_REUSED_HASHES_MS,
    hashing_ms=_FAST_TOKENIZER_MS - _REUSED_HASHES_MS,
    tokenizing_ms=_STOCK_MS - _FAST_TOKENIZER_MS,
)


class FrontEnd:
    """Python's work goes one request at a time. Only the tokenizer runs on all threads at once."""

    def __init__(self, clock: Clock, costs: FrontEndCosts, policy: Policy) -> None:
        self._clock, self._interpreter = clock, Link(clock)
        self._python_ms = costs.python_ms + (0 if policy.reuse_hashes else costs.hashing_ms)
        self._tokenizing_ms = 0 if policy.fast_tokenizer else costs.tokenizing_ms
        self._threads_free_at_ms = [0.0] * NUM_THREADS

    def prepare(self, num_tokens: int, on_done: Callable[[], object]) -> None:
        tokenize = partial(self._tokenize, num_tokens, on_done)
        self._interpreter.carry(self._python_ms * num_tokens, tokenize)

    def _tokenize(self, num_tokens: int, on_done: Callable[[], object]) -> None:
        start_ms = max(self._threads_free_at_ms[0], self._clock.now_ms)
        done_ms = start_ms + self._tokenizing_ms * num_tokens
        heapq.heapreplace(self._threads_free_at_ms, done_ms)
        self._clock.at(done_ms, on_done)

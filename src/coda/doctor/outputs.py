"""Prompts whose answers depend on KV far back, and the distance between two greedy answers."""

import random
from collections.abc import Sequence
from math import inf
from typing import NamedTuple

OUTPUT_TOKENS = 16
DRAFTED_TOKENS = 96
"""The answers of the check of drafts are longer, so that they cross the ends of blocks."""
TOP_TOKENS = 8
LONGEST_PROMPT = 16_384
_SHARES = (1, 0.03, 0.6, 0.12, 0.4, 0.06, 0.25, 0.8)
"""Of the longest prompt. Long and short ones alternate, so that a batch mixes them."""
_VOCABULARY = range(300, 1000)
"""Ordinary tokens in every tokenizer."""


class Step(NamedTuple):
    token: str
    logprobs: dict[str, float]
    """Of the likeliest tokens."""


Answer = list[Step]


class Difference(NamedTuple):
    distance: float = 0
    """The most by which the log-probability of a chosen token differs."""
    num_equal: int = 0
    num_tokens: int = 0


def prompts(max_tokens: int) -> list[list[int]]:
    """The longest comes first. Together they hold over three times as much."""
    longest = min(LONGEST_PROMPT, max_tokens * 3 // 4)
    return [prompt(max(16, int(longest * share)), seed) for seed, share in enumerate(_SHARES)]


def prompt(length: int, seed: int) -> list[int]:
    """Random tokens, then the start of an early stretch again: a model goes on copying it."""
    cue = min(12, length // 4)
    tokens = random.Random(seed).choices(_VOCABULARY, k=length - cue)
    return tokens + tokens[length // 8 :][:cue]


def with_other_start(tokens: list[int]) -> list[int]:
    """What wrong KV in the first half of a context would amount to."""
    half = len(tokens) // 2
    return prompt(half, seed=-1 - half) + tokens[half:]


def difference(expected: Sequence[Answer], found: Sequence[Answer]) -> Difference:
    """Rounding may settle a near tie either way, and nothing after that can be compared."""
    distance, num_equal = 0.0, 0
    for one, other in zip(expected, found, strict=True):
        if len(one) != len(other):
            distance = inf
        for a, b in zip(one, other, strict=False):
            for token in (a.token, b.token):
                gap = abs(a.logprobs.get(token, -inf) - b.logprobs.get(token, -inf))
                distance = max(distance, gap if gap < inf else inf)  # `max` would drop a NaN.
            if a.token != b.token:
                break
            num_equal += 1
    return Difference(distance, num_equal, sum(map(len, expected)))

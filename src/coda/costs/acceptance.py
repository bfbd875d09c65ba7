"""How much of an agent's output a drafter guesses right.

A *run* is a stretch of output that the drafter guesses right, plus the first token that it gets
wrong. That token is free: the step that rejects the guess samples it. A step with `k` drafts covers
at most `k + 1` tokens of one run, so the lengths of the runs give the gain of any number of drafts.
"""

import json
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from coda.errors import UserError

QUOTED_DRAFTS = 7
"""A figure of tokens a step that names no number of drafts is for this many."""


def steps_for(run_tokens: int, num_drafts: int) -> int:
    return -(-run_tokens // (num_drafts + 1))


def tokens_per_step(runs: Sequence[float], num_drafts: int) -> float:
    """`runs[n]` is the number of runs of `n` tokens."""
    num_steps = sum(count * steps_for(n, num_drafts) for n, count in enumerate(runs))
    return _num_tokens(runs) / num_steps if num_steps else 1.0


@cache
def recorded_runs(*, is_shared: bool) -> tuple[float, ...]:
    """Of vLLM's suffix drafter on real Claude Code sessions; see `scripts/fit_acceptance.py`.

    `is_shared` says whether all users' responses are in one corpus.
    """
    counts = json.loads(Path(__file__).with_suffix(".json").read_bytes())
    return tuple(counts["shared" if is_shared else "by_user"])


def with_new_text(runs: Sequence[float], wanted: float) -> tuple[float, ...]:
    """Add or remove tokens that nothing predicts, until a step gives `wanted` tokens."""
    most = tokens_per_step([0, 0, *runs[2:]], QUOTED_DRAFTS)
    if not 1 <= wanted <= most:
        raise UserError(f"--tokens-per-step must be from 1 to {int(most * 10) / 10}, not {wanted}.")
    if wanted == 1:
        return 0, 1
    num_tokens = _num_tokens(runs)
    num_steps = num_tokens / tokens_per_step(runs, QUOTED_DRAFTS)
    return 0, runs[1] + (num_tokens - wanted * num_steps) / (wanted - 1), *runs[2:]


def _num_tokens(runs: Sequence[float]) -> float:
    return sum(n * count for n, count in enumerate(runs))

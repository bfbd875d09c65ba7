"""What suffix drafts would give a team: its agents' output, replayed against vLLM's rule."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

from coda.costs.acceptance import QUOTED_DRAFTS, tokens_per_step
from coda.errors import UserError
from coda.kernels.cpu import suffix
from coda.traces.text import Span

MAX_OUTPUT_TOKENS = 2_000_000
"""The replay stops here, after about a minute."""
MAX_CONTEXT_TOKENS = 1 << 20
MAX_RUN = 128


@dataclass(frozen=True, slots=True)
class DraftStats:
    output_tokens: int
    """How many were replayed."""
    tokens_per_step: float
    """With 7 drafts a step, as `--tokens-per-step` takes it."""
    by_drafts: dict[int, float]


def load_tokenizer(name: str) -> Callable[[str], list[int]]:
    """`name` is a model on the hub, a model's folder, or a `tokenizer.json`."""
    path = Path(name).expanduser()
    try:
        if path.exists():
            tokenizer = Tokenizer.from_file(str(path / "tokenizer.json" if path.is_dir() else path))
        else:
            tokenizer = Tokenizer.from_pretrained(name)
    except Exception as error:  # The library raises plain exceptions.
        cause = str(error).strip().partition("\n")[0]
        raise UserError(f"Cannot load a tokenizer from {name!r}: {cause}") from None
    tokenizer.no_truncation()
    # A log may hold half of a surrogate pair, which the library refuses.
    return lambda text: (
        tokenizer.encode(text.encode(errors="replace").decode(), add_special_tokens=False).ids
    )


def measure(spans: Iterable[Span], encode: Callable[[str], list[int]]) -> DraftStats:
    """All responses share one corpus, as those of one user do."""
    corpus, runs, total = suffix.Corpus.empty(), np.zeros(MAX_RUN + 1, np.int64), 0
    for history, num_prompt_tokens in _responses(spans, encode):
        suffix.replay(corpus, history, num_prompt_tokens, QUOTED_DRAFTS, runs)
        if (total := total + len(history) - num_prompt_tokens) >= MAX_OUTPUT_TOKENS:
            break
    if not total:
        raise UserError(
            "--drafts found no responses with text. It needs logs of Claude Code or Codex: "
            "a trace holds no text."
        )
    gains = {size: tokens_per_step(runs.tolist(), size) for size in (2, 4, QUOTED_DRAFTS)}
    return DraftStats(total, gains[QUOTED_DRAFTS], gains)


def _responses(
    spans: Iterable[Span], encode: Callable[[str], list[int]]
) -> Iterator[tuple[np.ndarray, int]]:
    """Each response with its prompt, and the prompt's length."""
    history = np.empty(0, np.int32)
    for _, own in groupby(spans, key=lambda span: span.context):
        history = history[:0]
        for is_output, run in groupby(own, key=lambda span: span.is_output):
            before = history[-MAX_CONTEXT_TOKENS:]
            tokens = np.array(encode("\n".join(span.text for span in run)), np.int32)
            history = np.concatenate([before, tokens])
            if is_output:
                yield history, len(before)

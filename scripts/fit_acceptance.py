"""Writes `coda/costs/acceptance.json`: how the suffix drafter fares on recorded agents' output.

    python -m scripts.fit_acceptance agent-tokens.npz

The file holds `tokens`, all spans end to end, and `spans`, a row for each: its context, its round,
its kind (0 for input) and its length.
"""

import json
import sys
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path

import numpy as np

from coda.kernels.cpu import suffix

OUTPUT = Path(__file__).parents[1] / "src/coda/costs/acceptance.json"
NUM_DRAFTS = 7
MAX_RUN = 128
NUM_USERS = 8
"""The file names no users, so its contexts are dealt out to this many, each with a corpus."""


def responses(path: str) -> Iterator[tuple[int, np.ndarray, int]]:
    """Each response's context number, its prompt and output, and the prompt's length."""
    with np.load(path) as arrays:
        tokens, spans = arrays["tokens"].astype(np.int32), arrays["spans"].tolist()
    end = 0
    for context, own in groupby(spans, key=lambda span: span[0]):
        start = end
        for (_, is_output), run in groupby(own, key=lambda span: (span[1], span[2] > 0)):
            before, end = end, end + sum(span[3] for span in run)
            if is_output:
                yield context, tokens[start:end], before - start


def count_runs(path: str, num_users: int) -> list[int]:
    corpora = [suffix.Corpus.empty() for _ in range(num_users)]
    runs, num_steps = np.zeros(MAX_RUN + 1, np.int64), 0
    for context, history, prompt in responses(path):
        num_steps += suffix.replay(corpora[context % num_users], history, prompt, NUM_DRAFTS, runs)
    print(f"{num_users} users: {runs @ np.arange(len(runs)) / num_steps:.3f} tokens a step")
    return runs.tolist()


if __name__ == "__main__":
    counts = {"shared": count_runs(sys.argv[1], 1), "by_user": count_runs(sys.argv[1], NUM_USERS)}
    OUTPUT.write_text(json.dumps(counts) + "\n")

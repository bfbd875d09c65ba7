"""The steps on which the start-up check tries the GPU kernel."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

_PREFILL_TOKENS = 256
_SPREAD = 8
"""The longest context of a step over its shortest, as under coding agents."""


@dataclass(frozen=True, slots=True)
class Step:
    name: str
    starts: np.ndarray
    lengths: np.ndarray
    table: np.ndarray
    is_timed: bool

    @property
    def num_padded_tokens(self) -> int:
        """As in a full graph, padding rows have room in the query. FlashAttention needs it."""
        query_lens = np.diff(self.starts)
        return int(self.starts[-1] + (query_lens == 0).sum() * query_lens.max())


def steps(
    num_blocks: int, block_size: int, max_context: int, max_query_len: int, max_rows: int
) -> Iterator[Step]:
    """The edge cases first, then steps of agents that each read most of the cache."""
    rng = np.random.default_rng(0)

    def step(name: str, query_lens: list[int], contexts: np.ndarray, shared: int = 0) -> Step:
        new = np.array(query_lens)
        lengths = np.where(new > 0, np.minimum(contexts + new, max_context), 0)
        counts = -(-lengths // block_size)
        table = np.zeros((len(new), -(-max_context // block_size)), np.int32)
        is_used = np.arange(table.shape[1]) < counts[:, None]
        table[is_used] = np.resize(rng.permutation(num_blocks), counts.sum())
        for row, common in enumerate(np.minimum(shared, lengths - new) // block_size):
            table[row, :common] = table[lengths.argmax(), :common]
        return Step(name, np.cumsum([0, *new]), lengths, table, is_timed=query_lens[-1] > 0)

    def mixed(size: int) -> np.ndarray:
        weights = rng.permutation(np.geomspace(1, _SPREAD, size))
        total = num_blocks * block_size * 0.9
        return (weights * min(total / weights.sum(), max_context / _SPREAD)).astype(int)

    # No context, the ends of a block, unequal drafts, a shared prefix, and a row of padding.
    edges = np.array([0, block_size - 1, block_size, 2500, 3000, 3000, 0])[-max_rows:]
    unequal = [max_query_len, 1, min(2, max_query_len), 1, max_query_len, min(3, max_query_len), 0]
    yield step("short and unequal rows", unequal[-max_rows:], edges, shared=2048)

    few, many = min(4, max_rows), min(16, max_rows)
    for new in sorted({1, max_query_len}):
        drafts = f" with {new - 1} drafts" if new > 1 else ""
        yield step(f"{few} requests{drafts}", [new] * few, mixed(few))
        contexts = mixed(many)
        name = f"{many} requests{drafts} that share a prefix"
        yield step(name, [new] * many, contexts, shared=contexts.min() * 3 // 4)
    query_lens = [max_query_len] * (few - 1) + [min(_PREFILL_TOKENS, max_context // 2)]
    yield step("requests beside a prefill", query_lens, np.sort(mixed(few))[::-1])

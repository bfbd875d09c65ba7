"""Takes rejected drafts back out of the state of recurrent layers.

A recurrent layer folds every token into one state, so rejected drafts cannot just be overwritten as
their KV is. The layer therefore leaves here the state after each token of a row with drafts, and
once the row is verified, the right one goes into the KV cache.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from coda.engine.compat.speculation import state_columns


class Trail(NamedTuple):
    """The states that one layer went through in one row."""

    caches: tuple[Tensor, ...]
    """Views of the layer's KV cache, by block."""
    states: list[tuple[Tensor, ...]]
    """After each token, what each of `caches` must hold."""


trails: dict[int, dict[str, Trail]] = {}
"""By row of the running step, then by layer. Only the rows with drafts are there."""


def begin(rows_with_drafts: Sequence[int]) -> None:
    trails.clear()
    trails.update({row: {} for row in rows_with_drafts})


def keep(runner: Any, batch: Any, num_kept: Sequence[int]) -> None:
    """Leave each row's state as if the step had computed only its first `num_kept` tokens.

    With prefix caching, the state after a token lies in the block table's column of that token. A
    column's last state is a checkpoint, which the prefix cache and the tiers may hand to others.
    """
    for row, layers in trails.items():
        if not layers:
            continue
        slot, first = batch.idx_mapping_np[row], int(batch.num_computed_tokens_np[row])
        columns, size = state_columns(runner.model_state), runner.cache_config.mamba_block_size
        last_kept = {
            0 if columns is None else (first + depth) // size: depth
            for depth in range(num_kept[row])
        }
        tables = runner.block_tables.input_block_tables
        for group, table in zip(runner.kv_cache_config.kv_cache_groups, tables, strict=True):
            for trail in (layers[name] for name in group.layer_names if name in layers):
                for column, depth in last_kept.items():
                    for cache, state in zip(trail.caches, trail.states[depth], strict=True):
                        cache[int(table[row, column])] = state
        if columns is not None:
            columns[slot] = max(last_kept)
    trails.clear()

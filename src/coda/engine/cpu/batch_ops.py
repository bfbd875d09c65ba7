"""The CPU model runner's bookkeeping between steps.

A batch has one row per scheduled request. `slots[row]` is that request's place in the runner's
persistent state, and `starts[row]:starts[row + 1]` are its tokens in the flat batch.
"""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor


def _rows(slots: Tensor, starts: Tensor) -> Iterator[tuple[int, int, int]]:
    bounds = starts[: len(slots) + 1].tolist()
    return zip(slots.tolist(), bounds, bounds[1:], strict=False)


def _per_token(slots: Tensor, starts: Tensor) -> tuple[np.ndarray, np.ndarray]:
    """Each token's slot, and its offset within its row."""
    bounds = starts.numpy()[: len(slots) + 1]
    lengths = np.diff(bounds)
    return slots.numpy().repeat(lengths), np.arange(bounds[-1]) - bounds[:-1].repeat(lengths)


def gather_block_table(
    table: Tensor, out: Tensor, slots: Tensor, num_blocks: Tensor, num_padded_rows: int
) -> None:
    source, target, counts = table.numpy(), out.numpy(), num_blocks.numpy()
    for row, slot in enumerate(slots.tolist()):
        target[row, : counts[slot]] = source[slot, : counts[slot]]


def compute_slot_mapping(
    table: Tensor,
    out: Tensor,
    slots: Tensor,
    starts: Tensor,
    positions: Tensor,
    block_size: int,
    enabled: bool,
    padding: int,
) -> None:
    mapping = out.numpy()
    mapping[:] = padding
    if enabled:
        owners, _ = _per_token(slots, starts)
        block, offset = np.divmod(positions.numpy()[: len(owners)], block_size)
        mapping[: len(owners)] = table.numpy()[owners, block].astype(np.int64) * block_size + offset


def prepare_prefill_inputs(
    input_ids: Tensor,
    next_tokens: Tensor,
    slots: Tensor,
    starts: Tensor,
    tokens: Tensor,
    prefill_len: Tensor,
    num_computed: Tensor,
) -> None:
    for slot, start, end in _rows(slots, starts):
        first, length = int(num_computed[slot]), int(prefill_len[slot])
        if first < length:
            last = first + end - start
            input_ids[start:end] = tokens[slot, first:last]
            next_tokens[0, slot] = tokens[slot, last] if last < length else 0


def prepare_positions(
    slots: Tensor, starts: Tensor, num_computed: Tensor, positions: Tensor, seq_lens: Tensor
) -> None:
    owners, offsets = _per_token(slots, starts)
    computed, lengths, num_rows = num_computed.numpy(), seq_lens.numpy(), len(slots)
    positions.numpy()[: len(owners)] = computed[owners] + offsets
    lengths[:num_rows] = computed[slots.numpy()] + np.diff(starts.numpy()[: num_rows + 1])
    lengths[num_rows:] = 0


def feed_sampled_tokens(
    input_ids: Tensor,
    slots: Tensor,
    last_sampled: Tensor,
    starts: Tensor,
    seq_lens: Tensor,
    prefill_len: Tensor,
    draft_tokens: Tensor,
    cu_num_logits: Tensor,
    num_logits: int,
    num_new_tokens: int,
) -> Tensor:
    """Give each decoding row its last token as input; return where each row's logits lie.

    vLLM never passes drafts here. `runner.py` puts them in afterwards.
    """
    owners = slots.numpy()
    last = starts.numpy()[1 : len(owners) + 1].astype(np.int64) - 1
    decoding = seq_lens.numpy()[: len(owners)] > prefill_len.numpy()[owners]
    input_ids.numpy()[last[decoding]] = last_sampled.numpy()[owners[decoding], 0]
    return torch.from_numpy(last)


def record_sampled_tokens(
    slots: Tensor,
    num_computed: Tensor,
    last_sampled: Tensor,
    token_counts: Tensor | None,
    sampled: Tensor,
    num_sampled: Tensor,
    num_rejected: Tensor,
    starts: Tensor,
    tokens: Tensor,
    total_len: Tensor,
) -> None:
    """`sampled[row]` begins with the row's `num_sampled[row]` new tokens."""
    owners, totals, counts = slots.numpy(), total_len.numpy(), num_sampled.numpy()
    lengths = np.diff(starts.numpy()[: len(owners) + 1])
    num_computed.numpy()[owners] += lengths - num_rejected.numpy()
    rows, depths = (np.arange(sampled.shape[1]) < counts[:, None]).nonzero()
    new, produced = sampled.numpy(), counts > 0
    tokens.numpy()[owners[rows], totals[owners[rows]] + depths] = new[rows, depths]
    last_sampled.numpy()[owners[produced], 0] = new[produced, counts[produced] - 1]
    totals[owners] += counts
    if token_counts is not None:
        np.add.at(token_counts.numpy(), (owners[rows], new[rows, depths]), 1)


def next_prompt_tokens(
    num_tokens: int, starts: Tensor, slots: Tensor, num_computed: Tensor, tokens: Tensor
) -> Tensor:
    """For each token in the batch, the one after it: the target of its prompt logprob."""
    owners, offsets = _per_token(slots, starts)
    following = np.minimum(num_computed.numpy()[owners] + offsets + 1, tokens.shape[1] - 1)
    return torch.from_numpy(tokens.numpy()[owners, following].astype(np.int64))

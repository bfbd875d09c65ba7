"""The CPU sampler's operators. Logits are `[rows, vocabulary]`, and are changed in place."""

import numpy as np
import torch
from torch import Tensor


def keep_top_k(logits: Tensor, top_k: Tensor) -> None:
    for row, k in zip(logits.numpy(), top_k.tolist(), strict=True):
        if k < len(row):
            row[row < np.partition(row, -k)[-k]] = -np.inf


def keep_top_p(logits: Tensor, top_p: Tensor) -> None:
    for row, p in zip(logits.numpy(), top_p.tolist(), strict=True):
        if p < 1:
            ranked = np.sort(row[row > -np.inf])[::-1]
            if len(ranked):
                mass = np.exp(ranked - ranked[0]).cumsum(dtype=np.float64)
                row[row < ranked[mass.searchsorted(p * mass[-1])]] = -np.inf


def keep_top_k_top_p(logits: Tensor, top_k: Tensor, top_p: Tensor) -> None:
    keep_top_k(logits, top_k)
    keep_top_p(logits, top_p)


def sample(
    logits: Tensor,
    slots: Tensor,
    temperatures: Tensor,
    seeds: Tensor,
    positions: Tensor,
    apply_temperature: bool,
    is_drafting: bool,
    use_fp64: bool,
) -> Tensor:
    """Draw one token a row. A draw depends on seed and position alone, never on the batch."""
    values = logits.float().numpy()
    tokens = values.argmax(axis=1)
    for row, slot in enumerate(slots.tolist()):
        if temperature := float(temperatures[slot]):
            scaled = values[row] - values[row, tokens[row]]
            if apply_temperature:
                scaled /= temperature
            mass = np.exp(scaled).cumsum(dtype=np.float64)
            if mass[-1] > 0:  # False for NaN, where every token is masked.
                rng = np.random.default_rng((int(seeds[slot]) % 2**64, int(positions[row])))
                tokens[row] = mass.searchsorted(rng.random() * mass[-1], side="right")
    return torch.from_numpy(tokens)


def apply_logit_bias(
    logits: Tensor,
    slots: Tensor,
    positions: Tensor,
    num_allowed: Tensor,
    allowed: Tensor,
    num_biased: Tensor,
    biased: Tensor,
    bias: Tensor,
    min_len: Tensor,
    num_stops: Tensor,
    has_grammar: Tensor,
    stops: Tensor,
    any_grammar: bool,
) -> None:
    """Apply `allowed_token_ids`, then `logit_bias`, then `min_tokens`."""
    for row, slot, position in zip(logits.numpy(), slots.tolist(), positions.tolist(), strict=True):
        if count := int(num_allowed[slot]):
            ids = allowed.numpy()[slot, :count]
            kept = row[ids]
            row[:] = -np.inf
            row[ids] = kept
        if count := int(num_biased[slot]):
            row[biased.numpy()[slot, :count]] += bias.numpy()[slot, :count]
        if (count := int(num_stops[slot])) and position + 1 < int(min_len[slot]):
            ids = stops.numpy()[slot, :count]
            kept = row[ids]
            row[ids] = -np.inf
            if has_grammar[slot] and row.max() == -np.inf:  # The grammar allows only the end.
                row[ids] = kept

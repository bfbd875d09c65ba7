"""The tiny model in numpy: a judge of greedy answers that shares no code or cache with Coda."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file

from testkit.tiny_model import HEAD

END_TOKEN = 0
TOLERANCE = 2e-3
"""Logits this close to the best are a tie, which rounding may break either way."""


class Reference:
    def __init__(self, folder: Path) -> None:
        files = load_file(folder / "model.safetensors")
        self._weights = {name.removesuffix(".weight"): array for name, array in files.items()}
        self._num_layers = sum(name.endswith("q_proj") for name in self._weights)

    def is_greedy(self, prompt: Sequence[int], answer: Sequence[int], must_end: bool) -> bool:
        """Whether each token is the best after those before it, and so is an end if `must_end`."""
        if must_end and list(answer[-1:]) != [END_TOKEN]:
            answer = [*answer, END_TOKEN]
        if not answer:
            return True
        logits = self.logits([*prompt, *answer[:-1]], len(answer))
        return bool((logits.max(1) - logits[range(len(answer)), answer]).max() <= TOLERANCE)

    def logits(self, tokens: Sequence[int], num_last: int) -> np.ndarray:
        """Of the last `num_last` positions. The norms' weights are all 1."""
        hidden = self._weights["model.embed_tokens"][list(tokens)]
        mask = np.triu(np.full((len(tokens),) * 2, -np.inf, np.float32), 1)
        for layer in range(self._num_layers):

            def project(name: str, rows: np.ndarray, layer: int = layer) -> np.ndarray:
                return rows @ self._weights[f"model.layers.{layer}.{name}_proj"].T

            wanted = slice(-num_last if layer == self._num_layers - 1 else 0, None)
            normed, heads = _norm(hidden), []
            keys, values = _rotate(project("self_attn.k", normed)), project("self_attn.v", normed)
            for queries in np.split(project("self_attn.q", normed), 2, axis=1):
                scores = _rotate(queries)[wanted] @ keys.T / HEAD**0.5 + mask[wanted]
                scores = np.exp(scores - scores.max(1, keepdims=True))
                heads.append(scores @ values / scores.sum(1, keepdims=True))
            hidden = hidden[wanted] + project("self_attn.o", np.hstack(heads))
            gate, up = (project(name, _norm(hidden)) for name in ("mlp.gate", "mlp.up"))
            hidden = hidden + project("mlp.down", gate / (1 + np.exp(-gate)) * up)
        return _norm(hidden) @ self._weights["lm_head"].T


def _norm(rows: np.ndarray) -> np.ndarray:
    return rows / np.sqrt((rows * rows).mean(1, keepdims=True) + 1e-6)


def _rotate(rows: np.ndarray) -> np.ndarray:
    """Llama's rotary embedding. Row i is position i."""
    angles = np.outer(range(len(rows)), 10_000 ** -(np.arange(0, HEAD, 2) / HEAD))
    cos, sin = np.cos(angles, dtype=np.float32), np.sin(angles, dtype=np.float32)
    first, second = np.split(rows, 2, axis=1)
    return np.hstack([first * cos - second * sin, second * cos + first * sin])

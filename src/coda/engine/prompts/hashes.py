"""Remembers the block hashes of recent prompts, so that a round hashes only its new tokens.

vLLM's own function computes every hash, so they are the same as without this, also on disk.
"""

from collections import OrderedDict
from collections.abc import Callable
from typing import Any

from coda.engine.guard import Guard

RUN_TOKENS = 512
"""Hashes are remembered for runs of about this many tokens."""
MAX_TOKENS = 1 << 23
"""About 80 MB at 16 tokens a block."""

Hasher = Callable[[Any], list[bytes]]
"""Returns the hashes of a request's full blocks that are not in its `block_hashes` yet."""

guard = Guard("Reusing block hashes failed; hashing each prompt in full.")


class RememberingHasher:
    """A run's hashes depend only on its tokens and on the hash before it, or for a prompt's first
    run on the `cache_salt`. Those are the key, so a salted prompt finds nothing of another salt's.

    Only the engine's input thread hashes new prompts, so there is no lock.
    """

    def __init__(self, stock: Hasher, block_size: int, num_lookahead_tokens: int) -> None:
        """With some drafters, a block's hash also covers `num_lookahead_tokens` after it."""
        self._stock, self._num_lookahead_tokens = stock, num_lookahead_tokens
        self._run_blocks = max(RUN_TOKENS // block_size, 1)
        self._run_tokens = self._run_blocks * block_size
        self._runs: OrderedDict[tuple[bytes | str | None, bytes], list[bytes]] = OrderedDict()

    def __call__(self, request: Any) -> list[bytes]:
        is_new_text = not (
            request.block_hashes
            or request.num_computed_tokens
            or request.mm_features
            or request.lora_request
            or request.prompt_embeds is not None
        )
        if is_new_text and guard.is_sound:
            with guard:
                return self._hash_prompt(request)
        return self._stock(request)

    def _hash_prompt(self, request: Any) -> list[bytes]:
        """Appends the remembered hashes to the request's own, and returns the rest."""
        known, size = request.block_hashes, self._run_tokens
        with memoryview(request.prompt_token_ids) as tokens:
            length = size + self._num_lookahead_tokens
            starts = range(0, len(tokens) - length + 1, size)
            runs = [tokens[start : start + length].tobytes() for start in starts]
        keys = []
        for run in runs:
            key = known[-1] if known else request.cache_salt, run
            if key not in self._runs:
                break
            known += self._runs[key]
            keys.append(key)
        rest = self._stock(request)
        parent = known[-1] if known else request.cache_salt
        for number, run in enumerate(runs[len(keys) :]):
            hashes = rest[number * self._run_blocks : (number + 1) * self._run_blocks]
            self._runs[parent, run] = hashes
            keys.append((parent, run))
            parent = hashes[-1]
        for key in reversed(keys):  # A prompt's end is forgotten before its start.
            self._runs.move_to_end(key)
        while len(self._runs) * size > MAX_TOKENS:
            self._runs.popitem(last=False)
        return rest

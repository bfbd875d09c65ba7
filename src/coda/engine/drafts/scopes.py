"""Keeps a request's drafts from coming out of a stranger's text.

vLLM's suffix drafter keeps one corpus of finished responses for all requests. No draft reaches a
client unless the model would have said it anyway, but an accepted draft makes the answer come
sooner, and so tells the client that somebody else's response held that text.

A scope is the set of requests that may draft from each other's responses. Each scope has a tag,
which is a number in the bits above a token id. The drafter sees only tagged ids, so it finds no
match between two scopes.
"""

import hashlib
from typing import Any

import numpy as np

from coda import wire

NO_TAG = 0
"""Of a request that has lost its tag. Its response must be kept out of the corpus."""


def scope_of(cache_salt: str | None, session_id: str | None, *, is_shared: bool) -> bytes:
    """With `is_shared`, all users of one `cache_salt` are in one scope."""
    user = None if is_shared else wire.user_of(session_id)
    return hashlib.sha256(ascii((cache_salt, user)).encode()).digest()


class Tags:
    """The tag of each of the model runner's slots. A slot holds one running request."""

    def __init__(self, num_slots: int, vocabulary_size: int) -> None:
        # A tokenizer may have a few more ids than the model, so one bit is kept spare.
        self._shift = vocabulary_size.bit_length() + 1
        self.token_mask = (1 << self._shift) - 1
        self.by_slot = np.zeros(num_slots, np.int32)
        self._by_scope: dict[object, int] = {}

    def assign(self, slot: int, request: Any) -> bool:
        """`request` is vLLM's `NewRequestData`, to which the scheduler has added the scope.

        Returns True if the tags had run out and now start anew. The caller must then empty the
        corpus. Requests that are running at that time draft only from their own context.
        """
        # vLLM's warm-up requests pass no scheduler. Each is a scope of its own.
        scope, tags = getattr(request, "coda_scope", object()), self._by_scope
        has_run_out = scope not in tags and (len(tags) + 1) << self._shift >= 1 << 31
        if has_run_out:
            tags.clear()
            self.by_slot[:] = NO_TAG
        self.by_slot[slot] = tags.setdefault(scope, (len(tags) + 1) << self._shift)
        return has_run_out

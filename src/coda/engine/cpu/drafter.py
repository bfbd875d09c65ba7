"""Suffix drafts for the CPU runner, cut where they are too unlikely to pay for their time."""

from bisect import bisect_left
from typing import Any, NamedTuple

import numpy as np

from coda.engine.cpu.draft_price import DraftPrice
from coda.engine.drafts.scopes import NO_TAG, Tags
from coda.kernels.cpu import suffix

MATCH_CLASSES = (1, 2, 3, 4, 5, 6, 10, 20)
"""The longest match in each class but the last, as in vLLM's statistics of acceptance."""
HALF_LIFE = 4096
"""The counts are halved after this many proposals, so that they follow the load."""


class _Proposal(NamedTuple):
    position: int
    tokens: list[int]
    """Uncut."""
    counts: np.ndarray
    """Of its class: by depth, how often a draft was right, and how often one was tried."""


class Drafter:
    def __init__(self, drafter_config: Any, tags: Tags, *, cuts: bool) -> None:
        """`drafter_config` is vLLM's `SpeculativeConfig`."""
        self._tags, self._cuts, self.price = tags, cuts, DraftPrice()
        has_corpus = drafter_config.suffix_decoding_max_cached_requests > 0
        self._corpus_tokens = drafter_config.suffix_decoding_corpus_tokens * has_corpus
        self._drafts = np.empty(drafter_config.num_speculative_tokens, np.int32)
        self._counts = np.zeros((2, len(MATCH_CLASSES) + 1, len(self._drafts), 2))
        self._last: dict[int, _Proposal] = {}
        self._num_proposals = 0
        self._corpus = suffix.Corpus.empty(self._corpus_tokens)
        # Compile now, and not in the first request. No request can match these untagged tokens.
        suffix.propose(self._corpus, np.zeros(2, np.int32), self._drafts)
        suffix.remember(self._corpus, np.zeros(0, np.int32), 0)

    def add_request(self, slot: int, request: Any) -> None:
        self._last.pop(slot, None)
        if self._tags.assign(slot, request):
            self._corpus = suffix.Corpus.empty(self._corpus_tokens)

    def remember(self, slot: int, history: np.ndarray, num_prompt_tokens: int) -> None:
        """`history` is the prompt and the output of a request that has ended."""
        if (tag := self._tags.by_slot[slot]) != NO_TAG:
            suffix.remember(self._corpus, history + tag, num_prompt_tokens)

    def propose(self, slot: int, history: np.ndarray) -> list[int]:
        tagged = history + self._tags.by_slot[slot]
        count, match_length, is_from_corpus = suffix.propose(self._corpus, tagged, self._drafts)
        drafts: list[int] = (self._drafts[:count] & self._tags.token_mask).tolist()
        if not self._cuts:
            return drafts
        self._score(slot, history)
        counts = self._counts[int(is_from_corpus), bisect_left(MATCH_CLASSES, match_length)]
        self._last[slot] = _Proposal(len(history), drafts, counts)
        # Before any count, a match of n tokens is taken to go on with a chance of n / (n + 2).
        prior = match_length / (match_length + 2)
        chances = ((counts[:count, 0] + 2 * prior) / (counts[:count, 1] + 2)).cumprod()
        return drafts[: np.count_nonzero(chances >= self.price.least_chance)]

    def _score(self, slot: int, history: np.ndarray) -> None:
        """Compare the last proposal with what followed it.

        The step's last token also tests the first draft that was cut, at no cost. So a class whose
        drafts have stopped being verified is still measured, and can come back.
        """
        if (last := self._last.get(slot)) is None:
            return
        pairs = zip(last.tokens, history[last.position :].tolist(), strict=False)
        for depth, (draft, token) in enumerate(pairs):
            last.counts[depth] += draft == token, 1
            if draft != token:
                break
        self._num_proposals += 1
        if self._num_proposals % HALF_LIFE == 0:
            self._counts /= 2

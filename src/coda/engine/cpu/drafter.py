"""Suffix drafts for the CPU runner, cut where they are too unlikely to pay for their time."""

from bisect import bisect_left
from typing import Any

import numba
import numpy as np

from coda.engine.cpu.draft_price import DraftPrice
from coda.engine.drafts.scopes import NO_TAG, Tags
from coda.kernels.cpu import suffix

MATCH_CLASSES = (1, 2, 3, 4, 5, 6, 10, 20)
"""The longest match in each class but the last, as in vLLM's statistics of acceptance."""
HALF_LIFE = 4096
"""The counts are halved after this many proposals, so that they follow the load."""

# A proposal's columns. Its kind is its class of match, and whether that match is in the corpus.
_POSITION, _COUNT, _KIND, _TOKENS = range(4)
_RIGHT, _TRIED = range(2)


class Drafter:
    def __init__(self, drafter_config: Any, tags: Tags, *, cuts: bool) -> None:
        """`drafter_config` is vLLM's `SpeculativeConfig`."""
        self._tags, self._cuts, self.price = tags, cuts, DraftPrice()
        has_corpus = drafter_config.suffix_decoding_max_cached_requests > 0
        self._corpus_tokens = drafter_config.suffix_decoding_corpus_tokens * has_corpus
        self._drafts = np.empty(drafter_config.num_speculative_tokens, np.int32)
        self._counts = np.zeros((2 * (len(MATCH_CLASSES) + 1), len(self._drafts), 2))
        """By kind and depth, how often a draft was right, and how often one was tried."""
        self._last = np.zeros((len(tags.by_slot), _TOKENS + len(self._drafts)), np.int32)
        """Each slot's last proposal, uncut."""
        self._num_proposals = 0
        self._corpus = suffix.Corpus.empty(self._corpus_tokens)
        # Compile now, and not in the first request. No request can match these untagged tokens.
        suffix.propose(self._corpus, np.zeros(2, np.int32), self._drafts)
        suffix.remember(self._corpus, np.zeros(0, np.int32), 0)

    def add_request(self, slot: int, request: Any) -> None:
        self._last[slot, _COUNT] = 0
        if self._tags.assign(slot, request):
            self._corpus = suffix.Corpus.empty(self._corpus_tokens)

    def remember(self, slot: int, history: np.ndarray, num_prompt_tokens: int) -> None:
        """`history` is the prompt and the output of a request that has ended."""
        if (tag := self._tags.by_slot[slot]) != NO_TAG:
            suffix.remember(self._corpus, history + tag, num_prompt_tokens)

    def propose(self, slot: int, history: np.ndarray) -> list[int]:
        tagged = history + self._tags.by_slot[slot]
        count, match_length, is_from_corpus = suffix.propose(self._corpus, tagged, self._drafts)
        if self._cuts:
            kind = bisect_left(MATCH_CLASSES, match_length) * 2 + is_from_corpus
            last, drafts = self._last[slot], self._drafts[:count]
            least_chance = self.price.least_chance
            count = _cut(self._counts, last, tagged, drafts, kind, match_length, least_chance)
            self._num_proposals += 1
            if self._num_proposals % HALF_LIFE == 0:
                self._counts /= 2
        return [token & self._tags.token_mask for token in self._drafts[:count].tolist()]


@numba.njit("i8(f8[:, :, ::1], i4[::1], i4[::1], i4[::1], i8, i8, f8)", cache=True)
def _cut(
    counts: np.ndarray,
    last: np.ndarray,
    history: np.ndarray,
    drafts: np.ndarray,
    kind: int,
    match_length: int,
    least_chance: float,
) -> int:
    """Score the `last` proposal, put the new one in its place, and return how many drafts pay.

    A step's last token also tests the first draft that was cut, at no cost. So a kind whose drafts
    have stopped being verified is still measured, and can come back.
    """
    for depth, token in enumerate(history[last[_POSITION] :][: last[_COUNT]]):
        counts[last[_KIND], depth, _TRIED] += 1
        if token != last[_TOKENS + depth]:
            break
        counts[last[_KIND], depth, _RIGHT] += 1
    last[_POSITION], last[_COUNT], last[_KIND] = len(history), len(drafts), kind
    for depth, token in enumerate(drafts):
        last[_TOKENS + depth] = token

    # Before any count, a match of n tokens is taken to go on with a chance of n / (n + 2).
    prior, chance = match_length / (match_length + 2), 1.0
    for depth in range(len(drafts)):
        chance *= (counts[kind, depth, _RIGHT] + 2 * prior) / (counts[kind, depth, _TRIED] + 2)
        if chance < least_chance:
            return depth
    return len(drafts)

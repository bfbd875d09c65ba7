"""The rule of vLLM's suffix drafter, for hosts without a GPU. It needs numba, but not torch.

The drafter looks for the longest earlier occurrence of a request's last tokens, and proposes what
followed it. It searches the request's own context and a corpus of finished responses. The tests
hold this code to the drafts of vLLM's GPU kernels, token for token.
"""

from typing import NamedTuple

import numba
import numpy as np

MAX_MATCH = 24
CORPUS_TOKENS = 1 << 20
"""Both are vLLM's defaults."""
PROMPT_TAIL = 3
"""So many prompt tokens are stored before a response, so that its first tokens can be found."""

_SLOTS = 8  # A bucket remembers one position in each of up to this many responses.
_KEY_LENGTHS = (4, 2)
_MULTIPLIER = 0x9E3779B97F4A7C15 - (1 << 64)
_SEPARATOR = -1
_SCAN_BLOCK = 512

_compiled = numba.njit(cache=True, error_model="numpy")


class Corpus(NamedTuple):
    """Finished responses in a ring, where new ones overwrite the oldest."""

    tokens: np.ndarray
    table: np.ndarray
    """By key length, hash and slot: the response's number times 2**32, plus a position."""
    ends: np.ndarray
    """Where the next response goes, and its number."""

    @classmethod
    def empty(cls, num_tokens: int = CORPUS_TOKENS) -> "Corpus":
        """It takes 36 bytes a token. A corpus of 0 tokens stays empty."""
        num_buckets = 1 << (max(16, num_tokens // 4) - 1).bit_length()
        table = np.full((len(_KEY_LENGTHS), num_buckets, _SLOTS), -1, np.int64)
        return cls(np.full(max(1, num_tokens), _SEPARATOR, np.int32), table, np.zeros(2, np.int64))


@_compiled
def remember(corpus: Corpus, history: np.ndarray, num_prompt_tokens: int) -> None:
    """Add the response of a finished request. `history` is its prompt and its output."""
    capacity = len(corpus.tokens)
    response = history[max(0, num_prompt_tokens - PROMPT_TAIL, len(history) - capacity + 1) :]
    start, number = corpus.ends
    if start + len(response) >= capacity:
        start = 0
    end = start + len(response)
    corpus.tokens[start:end], corpus.tokens[end] = response, _SEPARATOR
    for row, key_length in enumerate(_KEY_LENGTHS):
        for position in range(start + key_length, end):
            bucket = _bucket(corpus, corpus.tokens, position, key_length)
            corpus.table[row, bucket, number % _SLOTS] = number << 32 | position
    corpus.ends[0], corpus.ends[1] = end + 1, number + 1


@_compiled
def propose(corpus: Corpus, history: np.ndarray, drafts: np.ndarray) -> tuple[int, int, bool]:
    """Write guesses at what follows `history`, an int32 array, to the start of `drafts`.

    Returns how many there are, the length of the match that they continue, and whether that match
    is in the corpus. The longer match wins, and at equal lengths the request's own.
    """
    own_length, end = _own_match(history)
    length, count = _vote(corpus, history, drafts)
    if length > own_length:
        return count, length, True
    count = min(len(drafts), len(history) - end)
    drafts[:count] = history[end : end + count]
    return count, own_length, False


@_compiled
def replay(
    corpus: Corpus, history: np.ndarray, num_prompt_tokens: int, num_drafts: int, runs: np.ndarray
) -> int:
    """Decode a recorded response with drafts, add it to the corpus, and return the steps taken.

    `runs[n]` counts the runs of `n` tokens, as `coda.costs.acceptance` defines them.
    """
    drafts, num_steps, run = np.empty(num_drafts, np.int32), 0, 0
    done = num_prompt_tokens + 1  # The prefill gives the first token.
    while done < len(history):
        count = min(propose(corpus, history[:done], drafts)[0], len(history) - done - 1)
        right = 0
        while right < count and drafts[right] == history[done + right]:
            right += 1
        done, run, num_steps = done + right + 1, run + right + 1, num_steps + 1
        if right < num_drafts or done == len(history) or run + num_drafts + 1 >= len(runs):
            runs[run], run = runs[run] + 1, 0
    remember(corpus, history, num_prompt_tokens)
    return num_steps


@_compiled
def _match_length(history: np.ndarray, text: np.ndarray, end: int) -> int:
    """How many of the last tokens of `history` also come just before `text[end]`."""
    length, most = 0, min(MAX_MATCH, end, len(history))
    while length < most and text[end - 1 - length] == history[len(history) - 1 - length]:
        length += 1
    return length


@_compiled
def _own_match(history: np.ndarray) -> tuple[int, int]:
    """The length and the end of the longest earlier match, and of several the latest."""
    best, best_end, last = 0, len(history), history[-1]
    for stop in range(len(history) - 1, 0, -_SCAN_BLOCK):
        start = max(0, stop - _SCAN_BLOCK)
        # Once something has matched, only a block that holds the last two tokens can do better.
        if best == 0 or start == 0 or _holds_pair(history[start - 1 : stop], history[-2:]):
            for end in range(stop, start, -1):
                if history[end - 1] == last:
                    length = _match_length(history, history, end)
                    if length > best:
                        best, best_end = length, end
        if best == MAX_MATCH:
            break
    return best, best_end


@_compiled
def _holds_pair(text: np.ndarray, pair: np.ndarray) -> bool:
    found, first, second = False, pair[0], pair[1]
    for i in range(len(text) - 1):  # Without a branch, so that it compiles to vector code.
        found |= (text[i] == first) & (text[i + 1] == second)
    return found


@_compiled
def _bucket(corpus: Corpus, text: np.ndarray, end: int, key_length: int) -> int:
    digest = 0
    for back in range(key_length):
        digest = (digest ^ text[end - 1 - back]) * _MULTIPLIER
    return int((digest >> 29 ^ digest) & (corpus.table.shape[1] - 1))


@_compiled
def _matches(corpus: Corpus, history: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The table's entries that really match and have a next token, and each match's length."""
    entries, lengths, count = np.empty(2 * _SLOTS, np.int64), np.empty(2 * _SLOTS, np.int64), 0
    for row, key_length in enumerate(_KEY_LENGTHS):
        if len(history) < key_length:
            continue
        for entry in corpus.table[row, _bucket(corpus, history, len(history), key_length)]:
            end = entry & 0xFFFFFFFF
            if entry < 0 or corpus.tokens[end] == _SEPARATOR:
                continue
            length = _match_length(history, corpus.tokens, end)
            for other in entries[:count]:
                length *= other & 0xFFFFFFFF != end
            if length >= key_length:
                entries[count], lengths[count], count = entry, length, count + 1
    return entries[:count], lengths[:count]


@_compiled
def _vote(corpus: Corpus, history: np.ndarray, drafts: np.ndarray) -> tuple[int, int]:
    """The corpus's best drafts: the length of their match, and their number.

    For each length of match, the matches that are at least so long elect a chain of drafts. The
    chain with the most votes for each voter wins, and of several the one with the longer match.
    """
    entries, lengths = _matches(corpus, history)
    best_votes, best_voters, best_length, best_count = -1, 1, 0, 0
    chain = np.empty_like(drafts)
    for length in range(2, MAX_MATCH + 1):
        if length in lengths:
            voters = entries[lengths >= length]
            votes, count = _elect(corpus.tokens, voters, chain)
            if votes * best_voters >= best_votes * len(voters):
                best_votes, best_voters, best_length, best_count = votes, len(voters), length, count
                drafts[:count] = chain[:count]
    return best_length, best_count


@_compiled
def _elect(text: np.ndarray, voters: np.ndarray, chain: np.ndarray) -> tuple[int, int]:
    """Fill `chain` by majority, where the newest entry breaks a tie. Outvoted entries drop out.

    Returns the winners' votes in all, and the chain's length.
    """
    total, ballots = 0, np.zeros(len(voters), np.int32)
    for depth in range(len(chain)):
        for i, entry in enumerate(voters):
            position = (entry & 0xFFFFFFFF) + depth
            stays = position < len(text) and (depth == 0 or ballots[i] == chain[depth - 1])
            ballots[i] = text[position] if stays else _SEPARATOR
        most, newest = 0, -1
        for i, entry in enumerate(voters):
            votes = 0
            for other in ballots:
                votes += other == ballots[i]
            if ballots[i] != _SEPARATOR and (votes, entry) > (most, newest):
                most, newest, chain[depth] = votes, entry, ballots[i]
        if not most:
            return total, depth
        total += most
    return total, len(chain)

"""Tokenizes prompts with `fastokens`, wherever that gives the ids of the model's own tokenizer.

Only prompts go through it. Detokenizing, grammars and tool parsers keep the model's own tokenizer.
"""

import os
import random
from collections.abc import Iterator
from typing import Any

CACHE_VARIABLE = "FASTOKENS_SEGMENT_CACHE"
DEFAULT_CACHE_MIB = 512
"""A context of 400 KB takes about 1 MB, and the cache keeps at least half of its size in use."""

_LONG_S = "\u017f"
"""In a contraction such as `'s`, the model's own tokenizer reads this letter as an s, and
fastokens 0.3.5 does not. No other code point differed: see the test that sweeps them.
"""
_CODE = (
    "the The THE x camelCase snake_case I'm it's WE'LL 'd 0 7 42 12345 3.14 1,000 0x1F "
    "( ) {} [] => != ... // /* */ <a> </ \"' \\ \\n # - _ --- ; : @ $ ` < | >"
)
_PIECES = (
    *_CODE.split(),
    *(" ", " ", " ", "  ", "    ", "\t", "\n", "\n", "\n\n", "\r\n", " \n ", " " * 70, "=" * 300),
    *("\x1b[0m", "\x7f", "\x85", "\xa0", "\u2003", "\u2028", "\u200d", "\u3000", "\ufeff"),
    *("\xe9", "e\u0301", "\u0338", "\u212b", "\ufb01", "\u0130", "\xdf", "\xbd", "\u0663"),
    *("\u2581", "\uff21", "\ufffd", "\u4e2d\u6587", "\u3072\u30ab", "\ud55c", "\u1112\u1161"),
    *("\u041f\u0440\u0438", "\u0939\u093f\u0902", "\u0e44\u0e17\u0e22", "\u0645\u0631\u062d"),
    *("\u2502\u2500", "\u2764\ufe0f", "\U0001f680", "\U0001f44d\U0001f3fd", "\U00020000"),
)
_NUM_SAMPLES, _PIECES_PER_SAMPLE = 200, 40


class Unsuitable(Exception):
    """The message says why this model's prompts stay with its own tokenizer."""


class FastTokenizer:
    """A segment is the text between two special tokens, which is usually one message. The cache
    holds the ids of recent segments, so that a round pays only for its new messages.

    A hit is confirmed against the segment's text, so the cache can give nobody another's tokens.
    Its timing could show that someone has sent the very same message, and so a private prompt
    goes to a second tokenizer, which has no such cache.
    """

    def __init__(self, stock: Any) -> None:
        """`stock` is a tokenizer of `transformers`. Raises `Unsuitable`."""
        self._splits_special = bool(stock.split_special_tokens)
        try:
            import fastokens

            definition = stock.backend_tokenizer.to_str()
            self._shared = fastokens.Tokenizer.from_json_str(definition)
            self._private = fastokens.Tokenizer.from_json_str(definition)
        except (ImportError, AttributeError, ValueError) as error:
            raise Unsuitable(f"fastokens cannot load it ({str(error)[:200]})") from None
        mib = os.environ.get(CACHE_VARIABLE, "")
        cache_bytes = (int(mib) if mib.isdecimal() else DEFAULT_CACHE_MIB) << 20
        for tokenizer, num_bytes in ((self._shared, cache_bytes), (self._private, 0)):
            tokenizer.no_truncation()
            tokenizer.no_padding()
            tokenizer.enable_segment_cache(num_bytes)
        self._compare_with(stock)

    def encode(self, text: str, *, add_special_tokens: bool, is_private: bool) -> list[int] | None:
        """None where the model's own tokenizer must be asked. Any thread may call this."""
        if _LONG_S in text and f"'{_LONG_S}" in text:
            return None
        tokenizer = self._private if is_private else self._shared
        try:
            return tokenizer.encode(text, add_special_tokens, self._splits_special).ids
        except BaseException:  # A byte that the vocabulary lacks, say. A panic is no `Exception`.
            return None

    def cache_stats(self) -> dict[str, int]:
        return self._shared.segment_cache_stats() or {}

    def _compare_with(self, stock: Any) -> None:
        num_encoded = 0
        for number, text in enumerate(_samples(stock)):
            adds = number % 2 == 0
            ids = self.encode(text, add_special_tokens=adds, is_private=False)
            if ids is not None and ids != stock(text, add_special_tokens=adds)["input_ids"]:
                raise Unsuitable("fastokens gave other ids for a sample text")
            num_encoded += ids is not None
        if num_encoded < _NUM_SAMPLES // 2:
            raise Unsuitable("fastokens failed on most sample texts")


def _samples(stock: Any) -> Iterator[str]:
    """Awkward text, mixed with words from all over the vocabulary and with every added token."""
    rng = random.Random(0)
    added = list(stock.get_added_vocab())
    words = [stock.decode([token]) for token in rng.choices(range(len(stock)), k=1000)]
    yield ""
    for number in range(_NUM_SAMPLES):
        pieces = rng.choices(_PIECES, k=_PIECES_PER_SAMPLE) + words[number::_NUM_SAMPLES]
        pieces += added[number::_NUM_SAMPLES] + rng.choices(added, k=3 if added else 0)
        rng.shuffle(pieces)
        yield "".join(pieces)

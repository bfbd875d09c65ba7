"""A request reduced to hashes: one for each part of it that reaches the prompt. No text is kept.

Each part has two hashes. That of its bytes is cheap, and usually equals the last round's. Only
where it does not is the part decoded, and hashed without whatever the prompt does not show.
"""

import contextlib
import random
from array import array
from dataclasses import dataclass, field
from enum import IntEnum
from itertools import chain, compress, count, repeat
from operator import ne
from typing import Any

import msgspec
from msgspec import Raw
from xxhash import xxh3_64_intdigest

from coda.gateway.config import MIB
from coda.gateway.request.fields import MAX_MESSAGES, TEMPLATE_OPTIONS, Fields
from coda.gateway.request.identity import CLAUDE_ATTRIBUTION
from coda.gateway.request.protocols import Protocol

_MAX_DECODED_BYTES = 4 * MIB
_MAX_DECODED_VALUES = 50_000
"""Past either limit for one request, its other parts are compared by their bytes."""

_SEED = random.SystemRandom().getrandbits(64)
_UNSEEN_FIELDS = frozenset(
    (
        *("cache_control", "id", "call_id", "tool_call_id", "tool_use_id", "index", "status"),
        *("signature", "encrypted_content", "annotations", "citations", "logprobs", "is_error"),
    )
)
_PLAIN_TYPES = ("message", "text", "input_text", "output_text")
_NESTED_FIELDS = ("content", "output", "summary", "tool_calls")
_decode = msgspec.json.Decoder(float_hook=Raw).decode
_encode = msgspec.json.Encoder().encode


class Kind(IntEnum):
    TOOLS = 0
    INSTRUCTION = 1
    USER = 2
    MODEL = 3
    RESULT = 4


TOOLS_PART, SYSTEM_PART, FIRST_MESSAGE = 0, 1, 2
_OPENING_KINDS = {TOOLS_PART: Kind.TOOLS, SYSTEM_PART: Kind.INSTRUCTION}


@dataclass(slots=True)
class Outline:
    """The parts are the tools, the system prompt's own field, and then each message."""

    salt: int
    options: int
    """Of the fields that some templates write into the prompt, such as the reasoning effort."""
    hashes: "array[int]" = field(default_factory=lambda: array("Q"))
    byte_hashes: "array[int]" = field(default_factory=lambda: array("Q"))
    sizes: "array[int]" = field(default_factory=lambda: array("Q"))
    kinds: bytearray = field(default_factory=bytearray)

    def __len__(self) -> int:
        return len(self.kinds)

    def tail(self, end: int) -> int | None:
        """A hash of the two messages before `end`, instructions aside. None if there are none."""
        parts = range(max(end - 2, FIRST_MESSAGE), end)
        hashes = tuple(self.hashes[i] for i in parts if self.kinds[i] != Kind.INSTRUCTION)
        return hash(hashes) if hashes else None

    def start_of_last_answer(self) -> int:
        """Where the previous round's request ended, or 0 if the model has not spoken yet."""
        return len(self.kinds[: self.kinds.rfind(Kind.MODEL) + 1].rstrip(bytes([Kind.MODEL])))


def outline_of(
    fields: Fields, protocol: Protocol, last: Outline | None, *, continues: bool = False
) -> Outline:
    """`continues` is for a request that leaves out the messages which the worker has stored."""
    options = hash(tuple(_hash(getattr(fields, name)) for name in TEMPLATE_OPTIONS))
    last = last or Outline(0, 0)
    stored = slice(FIRST_MESSAGE, len(last) if continues else 0)
    stored_hashes = last.byte_hashes[stored]
    opening = [fields.tools, fields.system or fields.instructions]
    messages = fields.head(MAX_MESSAGES - len(stored_hashes))
    # An agent's request has hundreds of parts, so no line of Python runs for one that is unchanged.
    parts = [*opening, *[Raw()] * len(stored_hashes), *messages]
    byte_hashes = array("Q", map(xxh3_64_intdigest, parts, repeat(_SEED)))
    sizes = array("Q", map(len, parts))
    byte_hashes[stored], sizes[stored] = stored_hashes, last.sizes[stored]
    hashes, kinds = last.hashes[: len(parts)], last.kinds[: len(parts)]
    changed = compress(count(), map(ne, byte_hashes, last.byte_hashes))
    reader = _Reader(protocol)
    for index in chain(changed, range(len(last), len(parts))):
        hash_, kind = reader.read(parts[index], _OPENING_KINDS.get(index))
        hashes[index : index + 1], kinds[index : index + 1] = array("Q", [hash_]), [kind]
    return Outline(_hash(fields.cache_salt), options, hashes, byte_hashes, sizes, kinds)


def _hash(data: Any) -> int:
    return xxh3_64_intdigest(data, _SEED)


class _Reader:
    """Decodes the parts of one request, within the limits."""

    def __init__(self, protocol: Protocol) -> None:
        self._drops_attribution = protocol is Protocol.MESSAGES
        self._bytes_left, self._values_left = _MAX_DECODED_BYTES, _MAX_DECODED_VALUES

    def read(self, raw: Raw, kind: Kind | None) -> tuple[int, Kind]:
        """The hash of what reaches the prompt, and the part's kind, if that is not given."""
        with contextlib.suppress(msgspec.DecodeError, UnicodeError, RecursionError):
            if self._affords(raw):
                value = _decode(raw) if raw else None
                if kind is None:
                    return _hash(_encode(self._seen(value))), _kind_of(value)
                return _hash(_encode(self._seen_list(value))), kind
        return _hash(raw), Kind.RESULT if kind is None else kind

    def _affords(self, raw: Raw) -> bool:
        if len(raw) > self._bytes_left:
            return False
        self._bytes_left -= len(raw)
        num_values = sum(map(bytes(raw).count, b",["))  # At most: text has commas too.
        if num_values > self._values_left:
            return False
        self._values_left -= num_values
        return True

    def _seen(self, value: object) -> object:
        """The order of a message's own fields does not reach the prompt. That of a schema does."""
        if not isinstance(value, dict):
            return value
        fields = []
        for name in sorted(value.keys() - _UNSEEN_FIELDS):
            item = self._seen_list(value[name]) if name in _NESTED_FIELDS else value[name]
            if item not in (None, "", []) and not (name == "type" and item in _PLAIN_TYPES):
                fields.append((name, item))
        return fields

    def _seen_list(self, value: object) -> object:
        """Clients switch between a string and a list of one text from round to round."""
        parts = [{"text": value}] if isinstance(value, str) else value or []
        if not isinstance(parts, list):
            return parts
        return list(filter(None, (self._seen(p) for p in parts if not self._is_dropped(p))))

    def _is_dropped(self, part: object) -> bool:
        text = part.get("text") if isinstance(part, dict) else None
        is_attribution = isinstance(text, str) and text.startswith(CLAUDE_ATTRIBUTION)
        return is_attribution and self._drops_attribution


def _kind_of(message: object) -> Kind:
    if not isinstance(message, dict):
        return Kind.RESULT
    role, kind, content = message.get("role"), str(message.get("type")), message.get("content")
    if role in ("system", "developer"):
        return Kind.INSTRUCTION
    if role == "assistant" or kind == "reasoning" or kind.endswith("_call"):
        return Kind.MODEL
    # In the Messages API a tool's results are parts of a message from the user.
    only_results = isinstance(content, list) and all(
        isinstance(part, dict) and part.get("type") == "tool_result" for part in content
    )
    return Kind.USER if role == "user" and not only_results else Kind.RESULT

"""A request reduced to hashes: one for each part of it that reaches the prompt. No text is kept.

Each part has two hashes. That of its bytes is cheap, and usually equals the last round's. Only
where it does not is the part decoded, and hashed without whatever the prompt does not show.
"""

import contextlib
import random
from array import array
from dataclasses import dataclass, field
from enum import IntEnum
from itertools import takewhile
from typing import Any

import msgspec
from msgspec import Raw
from xxhash import xxh3_64_intdigest

from coda.gateway.config import MIB
from coda.gateway.request.fields import replace_lone_surrogates
from coda.gateway.request.identity import CLAUDE_ATTRIBUTION
from coda.gateway.request.protocols import Protocol

MAX_MESSAGES = 4096
"""Later messages are not compared."""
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
_ABSENT = Raw()
# msgspec skips the elements that have no field, so a list of any length takes bounded memory.
_Messages: Any = msgspec.defstruct(
    "Messages", [(f"m{i}", Raw, _ABSENT) for i in range(MAX_MESSAGES)], array_like=True, gc=False
)


class _Request(msgspec.Struct, gc=False):
    messages: _Messages | None = None
    input: _Messages | str | None = None
    system: Raw = _ABSENT
    instructions: Raw = _ABSENT
    tools: Raw = _ABSENT
    cache_salt: Raw = _ABSENT
    chat_template: Raw = _ABSENT
    chat_template_kwargs: Raw = _ABSENT
    documents: Raw = _ABSENT
    reasoning: Raw = _ABSENT
    reasoning_effort: Raw = _ABSENT
    thinking: Raw = _ABSENT
    output_config: Raw = _ABSENT


_OPTIONS = _Request.__struct_fields__[_Request.__struct_fields__.index("chat_template") :]
_decode_request = msgspec.json.Decoder(_Request).decode
_decode = msgspec.json.Decoder(float_hook=Raw).decode
_encode = msgspec.json.Encoder().encode


class Kind(IntEnum):
    TOOLS = 0
    INSTRUCTION = 1
    USER = 2
    MODEL = 3
    RESULT = 4


TOOLS_PART, SYSTEM_PART, FIRST_MESSAGE = 0, 1, 2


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

    def append(self, hash_: int, byte_hash: int, size: int, kind: int) -> None:
        self.hashes.append(hash_)
        self.byte_hashes.append(byte_hash)
        self.sizes.append(size)
        self.kinds.append(kind)


def outline_of(
    body: bytes | bytearray, protocol: Protocol, last: Outline | None, *, continues: bool = False
) -> Outline:
    """`continues` is for a request that leaves out the messages which the worker has stored."""
    try:
        request = _decode_request(body)
    except msgspec.DecodeError:
        request = _decode_request(replace_lone_surrogates(body))
    options = tuple(_hash(getattr(request, name)) for name in _OPTIONS)
    outline, reader = Outline(_hash(request.cache_salt), hash(options)), _Reader(protocol)

    def add(raw: Raw, kind: Kind | None = None) -> None:
        index, byte_hash = len(outline), _hash(raw)
        if last and index < len(last) and last.byte_hashes[index] == byte_hash:
            outline.append(last.hashes[index], byte_hash, len(raw), last.kinds[index])
        else:
            hash_, found_kind = reader.read(raw, kind)
            outline.append(hash_, byte_hash, len(raw), found_kind)

    add(request.tools, Kind.TOOLS)
    add(request.system or request.instructions, Kind.INSTRUCTION)
    if continues and last:
        for i in range(FIRST_MESSAGE, len(last)):
            outline.append(last.hashes[i], last.byte_hashes[i], last.sizes[i], last.kinds[i])
    for raw in _messages(request)[: FIRST_MESSAGE + MAX_MESSAGES - len(outline)]:
        add(raw)
    return outline


def _messages(request: _Request) -> list[Raw]:
    listed = request.messages or request.input
    if isinstance(listed, str):
        return [Raw(_encode({"role": "user", "content": listed}))]
    return list(takewhile(len, msgspec.structs.astuple(listed))) if listed else []


def _hash(data: Any) -> int:
    return xxh3_64_intdigest(memoryview(data), _SEED)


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

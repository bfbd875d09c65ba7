"""The few fields of a request that the gateway reads, and those that a client may not set.

One pass validates the whole body but builds objects only for these fields, so a body made of
millions of tiny values takes no more memory than any other.
"""

import re
from collections.abc import Callable
from itertools import count, repeat, takewhile
from operator import attrgetter
from typing import Any

import msgspec
from msgspec import Raw

from coda.gateway.request.protocols import ApiError

BYTES_PER_TOKEN = 4
MAX_FIELDS = 1024
MAX_MODEL_BYTES = 1024
MAX_MESSAGES = 4096
"""Later messages of a request are forwarded, but not looked at."""

_ABSENT = Raw()
_EMPTY = re.compile(rb"(?:null|\[\s*\])?")
_ENGINE_XARGS = ("session_id", "coda", "kv_", "ec_")
_SURROGATE = re.compile(rb"\\u[dD][89a-fA-F]")
_LONE_SURROGATE = re.compile(
    rb"((?:[^\\]++|\\[^u]|\\u[dD][89abAB]..\\u[dD][c-fC-F]|\\u(?![dD][89a-fA-F]))*+)(\\u....|.*)",
    re.DOTALL,
)
_decode_string = msgspec.json.Decoder(str).decode
_MAX_LONE_SURROGATES = 1024
_MAX_COUNTED_BYTES = 2**19

# A list's first elements, as they were sent. msgspec skips those that have no field.
_Messages: Any = msgspec.defstruct(
    "Messages", [(f"m{i}", Raw, _ABSENT) for i in range(MAX_MESSAGES)], array_like=True, gc=False
)
_LIST_BYTES, _VIEW_BYTES = 8 * MAX_MESSAGES, 64


class _EngineFields(msgspec.Struct, gc=False):
    """The fields that control the engine, which a client may not set."""

    session_id: Raw = _ABSENT
    request_id: Raw = _ABSENT
    priority: Raw = _ABSENT
    data_parallel_rank: Raw = _ABSENT
    kv_hints: Raw = _ABSENT
    kv_transfer_params: Raw = _ABSENT
    ec_transfer_params: Raw = _ABSENT
    vllm_xargs: Raw = _ABSENT


_ENGINE_FIELDS = _EngineFields.__struct_fields__
_engine_fields = attrgetter(*_ENGINE_FIELDS)


class Fields(_EngineFields, gc=False):
    """Each `Raw` is a view of the body, and keeps all of it alive."""

    model: Raw = _ABSENT
    stream: Raw = _ABSENT
    service_tier: Raw = _ABSENT
    tools: Raw = _ABSENT
    tool_choice: Raw = _ABSENT
    system: Raw = _ABSENT
    instructions: Raw = _ABSENT
    messages: _Messages | None = None
    input: _Messages | str | None = None
    prompt: Raw = _ABSENT
    previous_response_id: str | None = None
    cache_salt: Raw = _ABSENT
    # Some templates write these into the prompt.
    chat_template: Raw = _ABSENT
    chat_template_kwargs: Raw = _ABSENT
    documents: Raw = _ABSENT
    reasoning: Raw = _ABSENT
    reasoning_effort: Raw = _ABSENT
    thinking: Raw = _ABSENT
    output_config: Raw = _ABSENT

    @property
    def model_name(self) -> str:
        """Empty if the field is missing or is not a string. The worker then judges the request."""
        if len(self.model) > MAX_MODEL_BYTES:
            raise ApiError(400, f"The model's name is over {MAX_MODEL_BYTES} bytes.")
        try:
            return _decode_string(self.model)
        except msgspec.DecodeError:
            return ""

    @property
    def wants_stream(self) -> bool:
        return memoryview(self.stream) == b"true"

    @property
    def has_tools(self) -> bool:
        return not _EMPTY.fullmatch(self.tools)

    def head(self, num_messages: int) -> list[Raw]:
        """The conversation's first messages."""
        listed = self.messages or self.input
        if isinstance(listed, str):
            return [Raw(msgspec.json.encode({"role": "user", "content": listed}))][:num_messages]
        names = listed.__struct_fields__[:num_messages] if listed else ()
        return list(takewhile(len, map(getattr, repeat(listed), names)))

    def is_smaller_than(self, num_bytes: int) -> bool:
        """Whether the messages are a list whose views take less memory than this."""
        num_affordable = (num_bytes - _LIST_BYTES) // _VIEW_BYTES
        listed = self.messages or self.input
        is_list = isinstance(listed, _Messages)
        return is_list and num_affordable >= 0 and not getattr(listed, f"m{num_affordable}", None)

    def estimate_tokens(self, body_bytes: int) -> int:
        if self.prompt and re.match(rb"[\[\s]+\d", self.prompt):
            sample = bytes(memoryview(self.prompt)[:_MAX_COUNTED_BYTES])
            return sample.count(b",") * len(self.prompt) // len(sample) + 1
        return body_bytes // BYTES_PER_TOKEN + 1


_decode_fields = msgspec.json.Decoder(Fields).decode
TEMPLATE_OPTIONS = Fields.__struct_fields__[Fields.__struct_fields__.index("chat_template") :]


def read_fields(body: bytes | bytearray) -> tuple[Fields, bytes | bytearray]:
    """Also returns the bytes that the fields are views of."""
    try:
        return _decode_fields(body), body
    except msgspec.DecodeError:
        if not _SURROGATE.search(body):
            raise
    readable = replace_lone_surrogates(body)
    return _decode_fields(readable), readable


def inspect(
    body: bytes | bytearray, served_name: Callable[[str], str]
) -> tuple[Fields, str, bytes | bytearray]:
    """The body's fields, its model as the workers call it, and the bytes to forward.

    The body is forwarded unchanged, unless it sets one of `_ENGINE_FIELDS` or names an alias.
    """
    try:
        fields, readable = read_fields(body)
        requested = fields.model_name
        model = served_name(requested)
        if model != requested:
            body = _rewritten(readable, model=model)
        elif any(_engine_fields(fields)):
            body = _rewritten(readable)
    except RecursionError:
        raise ApiError(400, "The body's JSON is nested too deeply.") from None
    except msgspec.ValidationError as error:
        raise ApiError(400, f"The body is not a valid request: {error}.") from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise ApiError(400, f"The body is not valid JSON: {error}.") from None
    return fields, model, body


def replace_lone_surrogates(body: bytes | bytearray) -> bytes:
    """JavaScript clients that cut a string inside an emoji send half of it; msgspec refuses it."""
    return _LONE_SURROGATE.sub(
        lambda match: match[1] + (rb"\ufffd" if len(match[2]) == 6 else match[2]),
        body,
        count=_MAX_LONE_SURROGATES,
    )


def _rewritten(body: bytes | bytearray, **changes: str) -> bytes:
    """The body with `changes` applied, and without the fields that control the engine."""
    members = _members(body)
    xargs = members.get("vllm_xargs", _ABSENT)
    kept: dict[str, object] = {k: v for k, v in members.items() if k not in _ENGINE_FIELDS}
    if not _EMPTY.fullmatch(xargs):
        harmless = {k: v for k, v in _members(xargs).items() if not k.startswith(_ENGINE_XARGS)}
        if harmless:
            kept["vllm_xargs"] = harmless
    return msgspec.json.encode(kept | changes)


class _Name:
    """A key type of our own makes msgspec call back for each key, which lets us count them."""

    def __init__(self, text: str) -> None:
        self.text = text


def _members(json_object: bytes | bytearray | Raw) -> dict[str, Raw]:
    numbers = count(1)

    def name(_: type, text: str) -> _Name:
        if next(numbers) > MAX_FIELDS:
            raise ValueError(f"An object has more than {MAX_FIELDS} fields")
        return _Name(text)

    members = msgspec.json.decode(json_object, type=dict[_Name, Raw], dec_hook=name)
    return {key.text: value for key, value in members.items()}

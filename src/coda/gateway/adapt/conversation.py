"""A decoded request, and the few operations that are the same in all three APIs."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import msgspec

from coda.gateway.request.fields import replace_lone_surrogates
from coda.gateway.request.protocols import Protocol

Json = dict[str, Any]
MAX_VALUES = 1_000_000
MAX_OBJECTS = 100_000
"""Each value takes memory and each object takes time, so a request with more is not adapted."""
_MAX_MOVED_AMONG = 64
"""Moving a part takes a pass over its message, so in a message of more parts it stays in place."""

TOOL_OUTPUTS = ("function_call_output", "custom_tool_call_output")
_PLAIN_PARTS = ("text", "input_text", "output_text", "thinking", "reasoning_text", "tool_use")
_BINARY = re.compile(r"\S{512}")
_UNINFORMATIVE_FIELDS = ("type", "id", "status", "cache_control")
# Numbers keep the spelling that the client gave them.
_decode = msgspec.json.Decoder(float_hook=msgspec.Raw).decode


class TooManyValuesError(Exception):
    pass


@dataclass(slots=True)
class Conversation:
    protocol: Protocol
    request: Json
    messages: list[Json]
    """The request's own list, so a change to it changes the request."""
    unusual_parts: list[tuple[Json, Json]]
    """Each part that is not plain text, reasoning or a call, after the message or the tool's
    result that holds it.
    """
    had_lone_surrogates: bool
    """Halves of characters, which no tokenizer takes. `request` has U+FFFD in their place."""

    @classmethod
    def read(cls, protocol: Protocol, body: bytes | bytearray) -> "Conversation":
        has_many_values = len(body) > MAX_VALUES and sum(map(body.count, b",[")) > MAX_VALUES
        if has_many_values or body.count(b"{") > MAX_OBJECTS:
            raise TooManyValuesError
        try:
            request, had_lone_surrogates = _decode(body), False
        except msgspec.DecodeError:
            request, had_lone_surrogates = _decode(replace_lone_surrogates(body)), True
        messages = request.get("input" if protocol is Protocol.RESPONSES else "messages")
        is_list = isinstance(messages, list) and all(isinstance(m, dict) for m in messages)
        messages = messages if is_list else []
        return cls(protocol, request, messages, _unusual_parts(messages), had_lone_surrogates)

    def encode(self) -> bytes:
        return msgspec.json.encode(self.request)

    def substitute(self, holder: Json, part: Json, text: str) -> None:
        """Put text in a part's place. `append_text` tells why it may go into a tool's result."""
        part.clear()
        part.update(self.text_part(text))
        parts = holder[content_field(holder)]
        if has_tool_results(holder) and len(parts) <= _MAX_MOVED_AMONG:
            parts[:] = [other for other in parts if other is not part]
            self.append_text([p for p in parts if kind_of(p) == "tool_result"][-1], text)

    def text_part(self, text: str) -> Json:
        return {
            "type": "input_text" if self.protocol is Protocol.RESPONSES else "text",
            "text": text,
        }

    def append_text(self, holder: Json, text: str) -> None:
        """Add text to the end of a message or of a tool's result.

        Beside a tool's result it goes inside that result. It would otherwise count as a new message
        of the user's, at which many templates drop the reasoning from all earlier turns.
        """
        parts = self._listed(holder)
        if parts and kind_of(parts[-1]) == "tool_result":
            self.append_text(parts[-1], text)
        else:
            parts.append(self.text_part(f"\n\n{text}" if parts else text))

    def prepend_text(self, message: Json, text: str) -> None:
        self._listed(message).insert(0, self.text_part(f"{text}\n\n"))

    def _listed(self, holder: Json) -> list[Any]:
        """Always a list, because clients switch between a string and a list from round to round."""
        field = content_field(holder)
        if not isinstance(content := holder.get(field), list):
            holder[field] = [self.text_part(content)] if content else []
        return holder[field]


def _unusual_parts(messages: list[Json]) -> list[tuple[Json, Json]]:
    """Claude Code's every request passes through here, so a plain part costs no call."""
    found = []
    for message in messages:
        parts = message.get(content_field(message))
        for part in parts if isinstance(parts, list) else ():
            if not isinstance(part, dict) or (kind := part.get("type")) in _PLAIN_PARTS:
                continue
            if kind != "tool_result":
                found.append((message, part))
            elif isinstance(inner := part.get("content"), list):
                found += [(part, p) for p in objects_in(inner) if kind_of(p) != "text"]
    return found


def kind_of(value: object) -> str:
    kind = value.get("type") if isinstance(value, dict) else None
    return kind if isinstance(kind, str) else ""


def has_tool_results(message: Json) -> bool:
    """In the Messages API they are the first parts of a message from the user."""
    first = next(objects_in(message.get("content")), None)
    return message.get("role") == "user" and kind_of(first) == "tool_result"


def content_field(holder: Json) -> str:
    return "output" if kind_of(holder) in TOOL_OUTPUTS else "content"


def objects_in(value: object) -> Iterator[Json]:
    """The objects in a list. Whatever has another shape is left for the worker to refuse."""
    return (
        (item for item in value if isinstance(item, dict)) if isinstance(value, list) else iter(())
    )


def text_of(content: object) -> str:
    if isinstance(content, str):
        return content
    texts = (part.get("text") for part in objects_in(content))
    return "\n".join(text for text in texts if isinstance(text, str))


def describe(item: Json) -> str:
    """An item of a type that the model does not know, as text that it can read."""
    fields = as_json(_readable(item))
    return f"[An item of type {kind_of(item)}, which this model can only take as text: {fields}]"


def as_json(value: object) -> str:
    return msgspec.json.encode(value).decode()


def _readable(value: object) -> object:
    if isinstance(value, dict):
        return {k: _readable(v) for k, v in value.items() if k not in _UNINFORMATIVE_FIELDS}
    if isinstance(value, list):
        return [_readable(element) for element in value]
    return "(binary data, left out)" if isinstance(value, str) and _BINARY.match(value) else value

"""What a worker's answer says about its round: the tools called, the prompt's length, the end."""

import re

import msgspec

from coda import wire
from coda.gateway.request.protocols import Protocol

# Only events with one of these are decoded, so a chunk of text costs a few substring searches.
_MARKERS = {
    Protocol.COMPLETIONS: (b'"name"', b'prompt_tokens"', b"[DONE]", b'"error"'),
    Protocol.MESSAGES: (b'tool_use"', b'put_tokens"', b"message_stop"),
    Protocol.RESPONSES: (b'"response":', b"output_item.done"),
}
_DATA_LINE = re.compile(rb"^data: ?(.*)", re.MULTILINE)
_LAST_EVENTS = {"message_stop", "response.completed", "response.incomplete"}
# The calls that the client runs. Others, such as `mcp_call`, end within the response.
_NAMED_CALLS = {"tool_use", "function_call", "custom_tool_call"}
_BUILT_IN_CALLS = {"local_shell_call", "shell_call", "apply_patch_call", "tool_search_call"}


class _Item(msgspec.Struct, gc=False):
    type: str = ""
    name: str | None = None


class _ToolCall(msgspec.Struct, gc=False):
    index: int | None = None
    function: _Item | None = None
    custom: _Item | None = None


class _ChatMessage(msgspec.Struct, gc=False):
    tool_calls: list[_ToolCall] | None = None


class _Choice(msgspec.Struct, gc=False):
    index: int = 0
    delta: _ChatMessage | None = None
    message: _ChatMessage | None = None


class _InputDetails(msgspec.Struct, gc=False):
    cached_tokens: int | None = None


class _Usage(msgspec.Struct, gc=False):
    prompt_tokens: int | None = None
    input_tokens: int | None = None
    cache_read_input_tokens: int | None = None
    cache_creation_input_tokens: int | None = None
    completion_tokens: int | None = None
    output_tokens: int | None = None
    prompt_tokens_details: _InputDetails | None = None
    input_tokens_details: _InputDetails | None = None

    @property
    def cached_tokens(self) -> int | None:
        details = self.prompt_tokens_details or self.input_tokens_details
        return details.cached_tokens if details else self.cache_read_input_tokens

    @property
    def total_input(self) -> int:
        cached = (self.cache_read_input_tokens or 0) + (self.cache_creation_input_tokens or 0)
        return (self.prompt_tokens or self.input_tokens or 0) + cached


class _Document(msgspec.Struct, gc=False):
    """An event or a whole answer, of any of the protocols."""

    type: str = ""
    id: str | None = None
    usage: _Usage | None = None
    error: object = None
    choices: list[_Choice] | None = None
    content: list[_Item] | None = None
    block: _Item | None = msgspec.field(default=None, name="content_block")
    message: "_Document | str | None" = None
    output: list[_Item] | None = None
    item: _Item | None = None
    response: "_Document | None" = None


_decode = msgspec.json.Decoder(_Document).decode


class Reply:
    """Reads an answer as it passes. What it cannot understand it ignores."""

    def __init__(self, protocol: Protocol) -> None:
        self.has_ended = False
        """The model finished its turn, whether or not the client stays for the last byte."""
        self.prompt_tokens = 0
        self.cached_tokens: int | None = None
        self.response_id: str | None = None
        self._markers = _MARKERS[protocol]
        self._tools: dict[object, str] = {}
        self._failed = False
        self._output_tokens = self._num_events = 0

    @property
    def output_tokens(self) -> int:
        """Where the worker reports no usage, a stream has about one event for each token."""
        return self._output_tokens or self._num_events or 1

    @property
    def tools(self) -> list[str]:
        return list(self._tools.values())

    def read_events(self, events: bytes) -> None:
        self._num_events += events.count(b"\n\n") or 1
        for marker in self._markers:
            if marker in events:
                break
        else:
            return
        for data in _DATA_LINE.findall(events):
            if data.startswith(b"[DONE]"):
                self.has_ended = not self._failed
            else:
                self._read(data)

    def read_whole(self, body: bytes) -> None:
        self._read(body)
        self.has_ended = not self._failed

    def _read(self, data: bytes) -> None:
        try:
            document = _decode(data)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            return
        self.has_ended |= document.type in _LAST_EVENTS
        if isinstance(inner := document.response or document.message, _Document):
            document = inner
        self._failed |= bool(document.error)
        self.response_id = self.response_id or document.id
        if usage := document.usage:
            self.prompt_tokens = max(self.prompt_tokens, usage.total_input)
            if usage.cached_tokens is not None:
                self.cached_tokens = usage.cached_tokens
            self._output_tokens = usage.completion_tokens or usage.output_tokens or 0
        if document.output:
            self._tools.clear()  # The finished response lists its items again.
        for item in (*(document.output or document.content or ()), document.item, document.block):
            if item and item.type in _NAMED_CALLS:
                self._note(len(self._tools), item.name)
            elif item and item.type in _BUILT_IN_CALLS:
                self._note(len(self._tools), item.type.removesuffix("_call"))
        for choice in document.choices or ():
            message = choice.delta or choice.message
            for position, call in enumerate((message and message.tool_calls) or ()):
                if tool := call.function or call.custom:
                    index = position if call.index is None else call.index
                    self._note((choice.index, index), tool.name)

    def _note(self, call: object, name: str | None) -> None:
        """A streamed name may come in pieces, or again with each piece of the arguments."""
        known = self._tools.get(call, "")
        if name and name != known and (known or len(self._tools) < wire.MAX_TOOLS):
            self._tools[call] = (known + name)[: wire.MAX_TOOL_NAME_CHARS]


class EventSplitter:
    """Cuts a stream between events, so that a heartbeat or an error never lands inside one."""

    __slots__ = ("pending",)

    def __init__(self) -> None:
        self.pending = bytearray()

    def feed(self, data: bytes) -> bytes:
        """The events that `data` completes."""
        pending = self.pending
        if not pending and data.endswith(b"\n\n"):
            return data
        start = max(len(pending) - 2, 0)
        pending += data
        end = 0
        for blank_line in (b"\n\n", b"\n\r\n"):
            if (found := pending.rfind(blank_line, start)) >= 0:
                end = max(end, found + len(blank_line))
        events = bytes(pending[:end])
        del pending[:end]
        return events

"""Reading a worker's answer: its first output, its tool calls, its usage, and how it ended."""

import json
import re

import msgspec
from msgspec import Raw

from coda import wire
from coda.gateway.request.protocols import Protocol, WorkerError

# Only events with one of these are decoded, so a chunk of text costs a few substring searches.
_MARKERS = {
    Protocol.COMPLETIONS: (b'"name"', b'prompt_tokens"', b"[DONE]", b'"error"', b'"abort"'),
    Protocol.MESSAGES: (b'tool_use"', b'put_tokens"', b"message_", b'"error"', b'"ping"'),
    Protocol.RESPONSES: (b'"response":', b"output_item.done", b'"error"', b'"ping"'),
}
_EVENT_END = re.compile(rb"\n\r?\n")
_EVENT_NAME = re.compile(rb"\s*event: ?([\w.]+)")
_DATA_LINE = re.compile(rb"^data: ?(.*)", re.MULTILINE)
_LEADING_ID = re.compile(rb'\s*\{\s*"id":\s*"([\w-]+)"')
_OPENING_EVENTS = {
    "message_start",
    "content_block_start",
    "response.created",
    "response.queued",
    "response.in_progress",
    "response.output_item.added",
    "response.content_part.added",
}
_LAST_EVENTS = {"message_stop", "response.completed", "response.incomplete"}
_ERROR_EVENTS = {"error", "response.failed"}
_ABORTED = b'{"error": "The worker aborted the request."}'
_EMPTY = b'{"error": "The worker ended its stream without an answer."}'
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
    role: str | None = None
    content: Raw = Raw()

    @property
    def is_only_role(self) -> bool:
        is_empty = memoryview(self.content) in (b"", b'""', b"null")
        return bool(self.role) and is_empty and not self.tool_calls


class _MessageDelta(msgspec.Struct, gc=False):
    stop_reason: str | None = ""


class _Choice(msgspec.Struct, gc=False):
    index: int = 0
    delta: _ChatMessage | None = None
    message: _ChatMessage | None = None
    finish_reason: str | None = None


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
    delta: _MessageDelta | str | None = None
    status: str | None = None
    stop_reason: str | None = None

    @property
    def was_aborted(self) -> bool:
        """vLLM ends a request that it has aborted like a finished one, except for these fields."""
        if self.type == "message_delta":
            return isinstance(self.delta, _MessageDelta) and self.delta.stop_reason is None
        if self.type == "message":
            return self.stop_reason is None
        if self.choices:
            return any(choice.finish_reason in ("abort", "error") for choice in self.choices)
        response = self.response or self
        is_empty = response.usage is not None and response.usage.output_tokens == 0
        return response.status == "cancelled" or (response.status == "completed" and is_empty)

    @property
    def is_only_role(self) -> bool:
        choices = self.choices or ()
        return bool(choices) and all(c.delta and c.delta.is_only_role for c in choices)


_decode = msgspec.json.Decoder(_Document).decode
_UNREADABLE = (ValueError, msgspec.DecodeError, RecursionError)


class Reply:
    """Reads one worker's answer as it passes. An event that it cannot read counts as output."""

    def __init__(self, protocol: Protocol) -> None:
        self._markers = _MARKERS[protocol]
        self.reset()

    def reset(self) -> None:
        """Begin on another answer."""
        self.has_output = False
        """A stream has gone past its opening events, which carry nothing that the model wrote."""
        self.has_ended = False
        """The model finished its turn, whether or not the client stays for the last byte."""
        self.failure: WorkerError | None = None
        """The error that the worker reported inside an answer with HTTP status 200."""
        self.held = bytearray()
        """The opening events that the client has not been sent yet."""
        self.is_unread = False
        """The answer was too large to hold, so only its id is known."""
        self.num_events = 0
        """The events since the first output, not counting heartbeats."""
        self.prompt_tokens = 0
        self.cached_tokens: int | None = None
        self.response_id: str | None = None
        self._tools: dict[object, str] = {}
        self._output_tokens = 0

    @property
    def has_output_count(self) -> bool:
        """Whether `output_tokens` is the worker's own final count."""
        return self.has_ended and self._output_tokens > 0

    @property
    def output_tokens(self) -> int:
        """Where the worker reports no usage, a stream has about one event for each token."""
        return self._output_tokens or self.num_events or 1

    @property
    def tools(self) -> list[str]:
        return list(self._tools.values())

    def is_plain(self, events: bytes) -> bool:
        """Whether these events only continue the output, so that counting them is enough."""
        for marker in self._markers:
            if events.find(marker) >= 0:  # For bytes, `in` is slower.
                return False
        return self.has_output and not events.startswith(b":")

    def read_events(self, events: bytes) -> bytes:
        """Returns those that the client may see: all of them, or those before a `failure`."""
        if events and self.is_plain(events):
            self.num_events += events.count(b"\n\n") or 1
            return events
        start = 0
        for end in _EVENT_END.finditer(events):
            self._read_event(events[start : end.end()])
            if self.failure:
                return events[:start]
            start = end.end()
        return events

    def read_whole(self, body: bytes | bytearray) -> bool:
        """Returns False if the body is not JSON, as when it was cut short."""
        try:
            self._read(_decode(body), body)
        except _UNREADABLE:
            try:
                json.loads(body)  # Unlike msgspec, this takes NaN and half a surrogate pair.
            except _UNREADABLE:
                return False
        self.has_ended = not self.failure
        return True

    def read_start(self, start: bytes | bytearray) -> None:
        """Read the id from the first bytes of an answer that is too large to hold."""
        self.is_unread = True
        if match := _LEADING_ID.match(start):
            self.response_id = match[1].decode()

    def _read_event(self, event: bytes) -> None:
        data = b"\n".join(_DATA_LINE.findall(event))
        if not data or self.has_ended:
            return
        if data.startswith(b"[DONE]"):
            self.has_ended = self.has_output
            self.failure = None if self.has_output else WorkerError(502, _EMPTY)
            return
        try:
            document = _decode(data)
        except _UNREADABLE:
            document = _Document()
        if not document.type and (name := _EVENT_NAME.match(event)):
            document.type = name[1].decode()
        self._read(document, data)
        if self.failure or document.type == "ping":
            return
        self.has_ended = document.type in _LAST_EVENTS
        is_opening = document.type in _OPENING_EVENTS or document.is_only_role
        self.has_output |= not is_opening
        self.num_events += self.has_output

    def _read(self, document: _Document, data: bytes | bytearray) -> None:
        if document.error or document.type in _ERROR_EVENTS:
            self.failure = WorkerError.within_answer(bytes(data))
        elif document.was_aborted:
            self.failure = WorkerError(502, _ABORTED)
        if isinstance(inner := document.response or document.message, _Document):
            document = inner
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

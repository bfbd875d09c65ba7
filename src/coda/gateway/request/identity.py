"""Finds a request's session, which is one agent's conversation, from what clients already send."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple, TypeVar

import msgspec
import xxhash
from msgspec import Raw

from coda import wire
from coda.gateway.config import MIB
from coda.gateway.request.fields import Fields

# Most specific first: a sub-agent of Codex has its own thread within its parent's session.
_SESSION_HEADERS = (
    "X-Claude-Code-Session-Id",
    "thread-id",
    "session-id",
    "session_id",
    wire.SESSION_HEADER,
)
_CLAUDE_AGENT_HEADER = "x-claude-code-agent-id"
# Claude Code's first system block changes with every request, and vLLM drops it.
CLAUDE_ATTRIBUTION = "x-anthropic-billing-header"
_SERVER_TOOLS = ("web_search", "web_fetch", "code_execution", "code_interpreter", "file_search")
_NUM_HEAD_MESSAGES = 32
_FEW_TOOLS_BYTES = 8192
_MAX_DECODED_BYTES = MIB


class Identity(NamedTuple):
    session: str | None
    """The key that workers know the session by. It begins with the user's id."""
    is_side_call: bool = False
    """The request carries the session's id but is no part of its conversation, like a title."""
    is_stated: bool = False
    """The client has named the session. Otherwise it is known only by its first messages."""


class _Block(msgspec.Struct, gc=False):
    text: str | None = None
    content: "str | list[_Block] | None" = None


class _Message(msgspec.Struct, gc=False):
    """The parts of a message that clients resend unchanged. Ids and `cache_control` vary."""

    role: str | None = None
    type: str | None = None
    content: str | list[_Block] | None = None
    output: str | list[_Block] | None = None

    @property
    def is_from_model(self) -> bool:
        kind = self.type or ""
        return self.role == "assistant" or kind == "reasoning" or kind.endswith("_call")


class _Tool(msgspec.Struct, gc=False):
    type: str | None = None


class _CodexTurn(msgspec.Struct, gc=False):
    request_kind: str | None = None
    thread_id: str | None = None


_decode_tools = msgspec.json.Decoder(list[_Tool]).decode
_decode_codex_turn = msgspec.json.Decoder(_CodexTurn).decode
_decode_message = msgspec.json.Decoder(_Message).decode
_decode_content = msgspec.json.Decoder(str | list[_Block] | None).decode
T = TypeVar("T")


def identify(
    user: str,
    model: str,
    headers: Mapping[str, str],
    fields: Fields,
    is_known: Callable[[str], bool],
) -> Identity:
    """The session key is computed from the request alone, so that all gateways agree on it.

    Models share no KV, and so an agent that uses two of them has a session on each.
    """
    seed = xxhash.xxh3_64_intdigest(model.encode())
    if name := _stated_name(headers, fields):
        key = wire.session_key(user, xxhash.xxh3_128_hexdigest(name, seed))
        is_side_call = wire.TOOLS_HEADER not in headers and _is_side_call(headers, fields)
        return Identity(key, is_side_call, is_stated=True)
    # A conversation is named after its first request. That is not always the part before the
    # model's first turn: a preamble that many share may hold example turns.
    fingerprint = None
    for digest in _request_digests(fields, seed):
        fingerprint = wire.session_key(user, digest)
        if is_known(fingerprint):
            break
    return Identity(fingerprint)


def _stated_name(headers: Mapping[str, str], fields: Fields) -> bytes | None:
    for header in _SESSION_HEADERS:
        if name := headers.get(header):
            agent = headers.get(_CLAUDE_AGENT_HEADER, "")
            return f"{name}\n{agent}".encode(errors="surrogateescape")
    # A proxy such as LiteLLM passes on only the headers that begin with x-.
    if thread := codex_thread(headers):
        return f"{thread}\n".encode(errors="surrogateescape")
    quoted = bytes(fields.session_id)
    return quoted[1:-1] + b"\n" if quoted.startswith(b'"') and len(quoted) > 2 else None


def asks_for_compaction(headers: Mapping[str, str]) -> bool:
    """Codex always says so, and Claude Code if it is told to label its requests."""
    return "compaction" in (headers.get("x-claude-code-request-class"), codex_request_kind(headers))


def codex_request_kind(headers: Mapping[str, str]) -> str | None:
    """Such as "turn" or "compaction". None for another client."""
    return _codex_turn(headers).request_kind


def codex_thread(headers: Mapping[str, str]) -> str | None:
    return headers.get("thread-id") or _codex_turn(headers).thread_id


def _codex_turn(headers: Mapping[str, str]) -> _CodexTurn:
    try:
        return _decode_codex_turn(headers.get("x-codex-turn-metadata", "{}"))
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        return _CodexTurn()


def _is_side_call(headers: Mapping[str, str], fields: Fields) -> bool:
    """A side call offers no tools, unlike an agent, and has no earlier answer, unlike a chat.

    Claude Code also labels its side calls, if it is told to. Some of them copy the conversation.
    """
    if headers.get("x-claude-code-request-class") == "auxiliary":
        return True
    if _offers_tools(fields) or not (head := fields.head(_NUM_HEAD_MESSAGES)):
        return False
    return not any(m.is_from_model or m.type == "additional_tools" for m in map(_read, head))


def _offers_tools(fields: Fields) -> bool:
    """Not tools that the server would run, nor one whose forced call only shapes the answer."""
    if not fields.has_tools:
        return False
    tools = _decode(_decode_tools, fields.tools) if len(fields.tools) < _FEW_TOOLS_BYTES else ""
    if isinstance(tools, str):
        return True
    is_forced = len(tools) == 1 and b'"name"' in bytes(fields.tool_choice)
    return not (is_forced or all((tool.type or "").startswith(_SERVER_TOOLS) for tool in tools))


def _request_digests(fields: Fields, seed: int) -> Iterator[str]:
    """A digest of each earlier request that this one may extend, oldest first, then its own."""
    if not (head := fields.head(_NUM_HEAD_MESSAGES)):
        return
    digest = xxhash.xxh3_128(seed=seed)
    for raw in (fields.system, fields.instructions):
        if raw:
            _add(digest, _decode(_decode_content, raw))
    model_has_the_turn = True
    for raw in head:
        message = _read(raw)
        if message.is_from_model and not model_has_the_turn:
            yield digest.hexdigest()
        model_has_the_turn = message.is_from_model
        digest.update(b"\0")
        _add(digest, message.content or message.output)
    yield digest.hexdigest()


def _decode(decode: Callable[[Raw], T], raw: Raw) -> T | str:
    """A digest of the bytes stands in for what is too large to decode, or has an unknown shape."""
    with contextlib.suppress(msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        if len(raw) <= _MAX_DECODED_BYTES:
            return decode(raw)
    return xxhash.xxh3_128_hexdigest(memoryview(raw))


def _read(raw: Raw) -> _Message:
    message = _decode(_decode_message, raw)
    return _Message(content=message) if isinstance(message, str) else message


def _add(digest: xxhash.xxh3_128, content: str | list[_Block] | None) -> None:
    if isinstance(content, list):
        for block in content:
            _add(digest, block.text or block.content)
    elif content and not content.startswith(CLAUDE_ATTRIBUTION):
        digest.update(content.encode())

"""From a client's request to what is sent on: the target, the headers, and the session."""

from collections.abc import Container
from dataclasses import dataclass
from typing import Annotated

import msgspec
from aiohttp import web

from coda import wire
from coda.gateway.body import Body
from coda.gateway.fields import inspect
from coda.gateway.identity import identify
from coda.gateway.protocols import ApiError, Endpoint, Protocol
from coda.gateway.stored import StoredResponses
from coda.gateway.worker import Worker

# Only these pass. Among the rest are the client's key, and vLLM's priority, rank and session.
_FORWARDED_HEADERS = (
    "Content-Type",
    "Accept",
    "User-Agent",
    "anthropic-version",
    "anthropic-beta",
    "OpenAI-Beta",
    "X-Request-Id",
    "traceparent",
    "tracestate",
)
_ToolName = Annotated[str, msgspec.Meta(max_length=wire.MAX_TOOL_NAME_CHARS)]
_decode_tools = msgspec.json.Decoder(
    Annotated[list[_ToolName], msgspec.Meta(max_length=wire.MAX_TOOLS)]
).decode


@dataclass(slots=True)
class Call:
    endpoint: Endpoint
    user: str
    target: str
    headers: str
    body: Body
    wants_stream: bool = False
    session: str | None = None
    is_side_call: bool = False
    size: int = 0
    """The prompt's estimated tokens."""
    stated_tools: list[str] | None = None
    """What a replaying client says that the response stands for."""
    pinned: Worker | None = None
    """The only worker that can answer, because it holds a stored response."""


def prepare_call(
    request: web.BaseRequest,
    endpoint: Endpoint,
    user: str,
    body: Body,
    sessions: Container[str],
    responses: StoredResponses,
) -> Call:
    headers = request.headers
    lines = [f"{name}: {headers[name]}\r\n" for name in _FORWARDED_HEADERS if name in headers]
    call = Call(endpoint, user, request.rel_url.raw_path_qs, "".join(lines), body)
    if endpoint.name == "stored_response":
        call.pinned = responses.find(user, request.path.split("/")[3]).worker
        return call
    if endpoint.method == "GET":
        return call
    fields, body.data = inspect(body.data)
    if not endpoint.generates:
        return call
    call.wants_stream = fields.wants_stream
    call.size = fields.estimate_tokens(len(body.data))
    if endpoint.protocol is Protocol.RESPONSES and fields.previous_response_id is not None:
        previous = responses.find(user, fields.previous_response_id)
        call.pinned, call.session = previous.worker, previous.session
        call.size += previous.size
    else:
        call.session, call.is_side_call = identify(user, headers, fields, sessions)
    if call.session and not call.is_side_call:
        call.headers += f"{wire.SESSION_HEADER}: {call.session}\r\n"
    if (stated := headers.get(wire.TOOLS_HEADER)) is not None:
        try:
            call.stated_tools = _decode_tools(stated)
        except (msgspec.DecodeError, UnicodeError):
            raise ApiError(
                400,
                f"{wire.TOOLS_HEADER} must be a JSON list of at most {wire.MAX_TOOLS} names, "
                f"each of at most {wire.MAX_TOOL_NAME_CHARS} characters.",
            ) from None
    return call

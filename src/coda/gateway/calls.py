"""Turns a client's request into a `Call`: what the worker is sent, and what routing needs."""

import random
import re
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated

import msgspec

from coda import wire
from coda.gateway.limits.seats import Seat
from coda.gateway.net.client import REQUEST_ID_HEADER, Client
from coda.gateway.request.access import Caller
from coda.gateway.request.body import Body
from coda.gateway.request.classes import class_of
from coda.gateway.request.clients import OTHER, client_of
from coda.gateway.request.fields import inspect
from coda.gateway.request.identity import identify
from coda.gateway.request.memory import Share
from coda.gateway.request.protocols import ApiError, Endpoint, Protocol, UserLimitError
from coda.gateway.workers.catalog import ANY_MODEL, Model
from coda.gateway.workers.events import Round
from coda.gateway.workers.pool import Pool
from coda.gateway.workers.worker import Worker

# vLLM copies the id into its log and its answers.
_REQUEST_ID = re.compile(r"[\w.:/+=@|-]{1,128}", re.ASCII)
_TRACEPARENT = re.compile(r"[\da-f]{2}-([\da-f]{32})-", re.ASCII)
# All others are dropped, including the client's key and the headers that control the engine.
_FORWARDED_HEADERS = (
    "Content-Type",
    "Accept",
    "User-Agent",
    "anthropic-version",
    "anthropic-beta",
    "OpenAI-Beta",
    "traceparent",
    "tracestate",
)
_random_bits = random.Random().getrandbits  # An id need only be unique, and this saves a syscall.
_ToolName = Annotated[str, msgspec.Meta(max_length=wire.MAX_TOOL_NAME_CHARS)]
_decode_tools = msgspec.json.Decoder(
    Annotated[list[_ToolName], msgspec.Meta(max_length=wire.MAX_TOOLS)]
).decode


@dataclass(slots=True)
class Call:
    endpoint: Endpoint
    caller: Caller
    request_id: str
    target: str
    headers: str
    body: Body
    answer_memory: Share
    model: Model = ANY_MODEL
    trace_id: str | None = None
    tag: str = ""
    service_class: str = wire.INTERACTIVE
    wants_stream: bool = False
    session: str | None = None
    is_side_call: bool = False
    names_session: bool = False
    client_name: str = OTHER
    size: int = 0
    """The prompt's estimated tokens."""
    stated_tools: list[str] | None = None
    """From `wire.TOOLS_HEADER`. They are reported in place of the answer's own tool calls."""
    pinned: Worker | None = None
    """The only worker that can answer, because it holds a stored response."""

    def as_round(self, arrived_at: float) -> Round:
        started_at = time.monotonic()
        return Round(
            request_id=self.request_id,
            user=self.caller.name,
            user_id=self.caller.id,
            session=self.session,
            model=self.model.name,
            endpoint=self.endpoint.name,
            is_stream=self.wants_stream,
            is_side_call=self.is_side_call,
            prompt_tokens=self.size,
            started_at=started_at,
            upload_s=started_at - arrived_at,
            tag=self.tag,
            client=self.client_name,
            trace_id=self.trace_id,
            team=self.caller.team,
            service_class=self.service_class,
        )


def refused_round(client: Client, endpoint: Endpoint, caller: Caller, error: ApiError) -> Round:
    """What is known of a request that was refused before its body had been understood."""
    now = time.monotonic()
    return Round(
        request_id=client.request_id,
        user=caller.name,
        user_id=caller.id,
        session=None,
        model="",
        endpoint=endpoint.name,
        is_stream=False,
        is_side_call=False,
        prompt_tokens=0,
        started_at=now,
        upload_s=now - client.arrived_at,
        client=client_of(client.request.headers),
        team=caller.team,
        service_class=caller.service_class,
        ended_at=now,
        status=error.status,
        failure=error.note,
        is_at_user_limit=isinstance(error, UserLimitError),
    )


def request_id_of(headers: Mapping[str, str]) -> str:
    """The client's own id if it is safe to log, and otherwise a new one."""
    given = headers.get(REQUEST_ID_HEADER)
    return given if given and _REQUEST_ID.fullmatch(given) else f"{_random_bits(128):032x}"


def prepare_call(
    client: Client, endpoint: Endpoint, seat: Seat, body: Body, answer_memory: Share, pool: Pool
) -> Call:
    caller = seat.caller
    request, request_id, headers = client.request, client.request_id, client.request.headers
    lines = [f"{name}: {headers[name]}\r\n" for name in _FORWARDED_HEADERS if name in headers]
    lines.append(f"{REQUEST_ID_HEADER}: {request_id}\r\n")
    target = request.rel_url.raw_path_qs
    call = Call(endpoint, caller, request_id, target, "".join(lines), body, answer_memory)
    if endpoint.name == "stored_response":
        call.pinned = pool.responses.find(caller.id, request.path.split("/")[3]).worker
        return call
    if endpoint.method == "GET":
        return call
    received = body.data
    fields, model_name, body.data = inspect(received, pool.models.served_name)
    if not endpoint.generates:
        call.model = seat.seats.find(caller, model_name)
        return call
    call.wants_stream, call.client_name = fields.wants_stream, client_of(headers)
    call.service_class = class_of(caller.service_class, headers, fields)
    call.size = fields.estimate_tokens(len(body.data))
    if trace := _TRACEPARENT.match(headers.get("traceparent", "")):
        call.trace_id = trace[1]
    if endpoint.protocol is Protocol.RESPONSES and fields.previous_response_id is not None:
        previous = pool.responses.find(caller.id, fields.previous_response_id)
        call.pinned, call.session = previous.worker, previous.session
        call.size += previous.size
    call.model = seat.seats.assign(seat, model_name, call.service_class, call.size, call.pinned)
    if seat.has_overflowed:
        _, _, body.data = inspect(body.data, lambda _: call.model.listed_as)
    if body.data is received:
        body.keep_fields(fields)
    if call.pinned is None:
        identity = identify(caller.id, call.model.name, headers, fields, pool.knows_session)
        call.session, call.is_side_call, call.names_session = identity
    call.tag = f"{_random_bits(64):x}"
    call.headers += f"{wire.USER_HEADER}: {caller.id}\r\n{wire.TAG_HEADER}: {call.tag}\r\n"
    call.headers += f"{wire.CLASS_HEADER}: {call.service_class}\r\n"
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

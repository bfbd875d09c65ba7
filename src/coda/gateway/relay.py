"""One request's passage: choose a worker, send it, pass the answer back, and retry if need be."""

import asyncio
import random
import time
from dataclasses import dataclass

from aiohttp import web

from coda.gateway.calls import REQUEST_ID_HEADER, Call
from coda.gateway.config import Limits, Timing
from coda.gateway.net.link import ConnectError, Connection, LinkError
from coda.gateway.reporting.events import Observers
from coda.gateway.reporting.metrics import Metrics
from coda.gateway.reporting.recorder import Recorder
from coda.gateway.request.protocols import SSE_COMMENT, ApiError, Protocol, WorkerRefusal
from coda.gateway.request.replies import EventSplitter, Reply
from coda.gateway.workers.catalog import Catalog
from coda.gateway.workers.placement import Placement, Ticket
from coda.gateway.workers.stored import Stored, StoredResponses
from coda.gateway.workers.worker import Worker

MAX_DELIVERIES = 2
"""A request that kills its worker must not go on to kill them all."""
_BUSY_STATUSES = (429, 503)
_STREAM_HEADERS = {
    "Content-Type": "text/event-stream; charset=utf-8",
    "Cache-Control": "no-cache",
    "X-Accel-Buffering": "no",
}


@dataclass(slots=True)
class Shared:
    """What all relays of one gateway have in common."""

    placement: Placement[Worker]
    models: Catalog
    responses: StoredResponses
    metrics: Metrics
    limits: Limits
    timing: Timing
    recorder: Recorder | None
    observers: Observers


class Relay:
    """Until an event of the worker's has reached the client, another worker can take over."""

    def __init__(self, shared: Shared, request: web.BaseRequest, call: Call) -> None:
        self._shared, self._request, self._call = shared, request, call
        self._reply = Reply(call.endpoint.protocol)
        self._started_at = time.monotonic()
        self._round = call.as_round(self._started_at)
        self._connection: Connection | None = None
        self._stream: web.StreamResponse | None = None
        self._has_relayed = False
        self._can_retry = True
        self._timer: asyncio.TimerHandle | None = None
        self._num_quiet_ticks = 0
        self._is_writing = False

    async def run(self) -> web.StreamResponse:
        """Raises `ApiError` only while the HTTP status is still ours to choose."""
        if self._call.wants_stream:
            self._tick()
        round_, reply = self._round, self._reply
        self._tell("round_started")
        try:
            response = await self._try_workers()
            round_.status = 502  # Unless the turn has ended, the answer held the worker's error.
            return response
        except ApiError as error:
            round_.status = error.status
            if self._stream is None:
                raise
            if not reply.has_ended:
                self._shared.metrics.broken_streams.inc()
                protocol = self._call.endpoint.protocol
                await self._write(protocol.error_event(error, reply.response_id))
            return self._stream
        except Exception as error:
            if not isinstance(error, ConnectionError):
                round_.status = 500
            raise
        finally:
            if self._timer:
                self._timer.cancel()
            round_.ended_at, round_.cached_tokens = time.monotonic(), reply.cached_tokens
            round_.prompt_tokens = reply.prompt_tokens or round_.prompt_tokens
            if reply.has_ended:
                round_.status, round_.output_tokens = 200, reply.output_tokens
            self._tell("round_ended")

    def _tell(self, event: str) -> None:
        if self._call.endpoint.generates:
            self._shared.observers.tell_soon(event, self._round)

    async def _try_workers(self) -> web.StreamResponse:
        call, shared = self._call, self._shared
        among = [call.pinned] if call.pinned else call.model.workers
        failure = ApiError(503, "No worker is ready. Retry shortly.")
        suspect: Worker | None = None
        tried: list[Worker] = []
        num_deliveries = 0
        while num_deliveries < MAX_DELIVERIES and self._can_retry:
            worker, ticket = self._choose(among)
            if worker is None:
                break
            if tried:
                shared.metrics.retries.inc()
            tried.append(worker)
            served = True  # Also where the client leaves: the worker has begun on the prompt.
            try:
                response = await self._attempt(worker, ticket)
            except ConnectError as error:
                served = False
                # A timeout or a shortage of sockets may be our own overload. The probes will tell.
                if isinstance(error.__cause__, ConnectionRefusedError):
                    worker.eject(str(error))
            except (LinkError, WorkerRefusal) as error:
                served = self._reply.has_ended
                failure = _as_failure(error)
                if failure.status < 500 and failure.status not in _BUSY_STATUSES:
                    raise failure from None
                suspect = None if failure.status in _BUSY_STATUSES else worker
                num_deliveries += 1
            else:
                if ticket:
                    worker.num_strikes = 0
                    if suspect:
                        suspect.strike()
                return response
            finally:
                if ticket:
                    self._finish(ticket, served)
            others = () if call.pinned else shared.models.workers_of(call.model)
            among = [w for w in others if w not in tried]
        try:
            raise failure
        finally:
            del failure  # Its traceback refers to this frame, and so to the body.

    def _choose(self, among: list[Worker] | None) -> tuple[Worker | None, Ticket[Worker] | None]:
        call, placement = self._call, self._shared.placement
        if not call.endpoint.generates:
            ready = [w for w in (placement.workers if among is None else among) if w.available]
            return (random.choice(ready) if ready else None), None
        ticket = placement.place(
            call.session, call.size, is_side_call=call.is_side_call, among=among
        )
        if ticket is None:
            return None, None
        self._shared.metrics.count_decision(ticket.decision)
        worker = ticket.decision.worker
        if call.session and not call.is_side_call:
            worker.round_ends.pop(call.session, None)  # The session is no longer idle.
        round_ = self._round
        round_.decision, round_.placed_at = ticket.decision, time.monotonic()
        round_.prompt_tokens = ticket.stay.num_tokens
        round_.num_attempts += 1
        self._tell("round_placed")
        return worker, ticket

    def _finish(self, ticket: Ticket[Worker], served: bool) -> None:
        call, reply = self._call, self._reply
        shared, stay = self._shared, ticket.stay
        shared.placement.finish(ticket, served=served, prompt_tokens=reply.prompt_tokens)
        if not reply.has_ended:
            return
        tools = self._round.tools = reply.tools if call.stated_tools is None else call.stated_tools
        if call.is_side_call:
            return
        if call.session and shared.placement.sessions.get(call.session) is stay:
            stay.worker.note_round_end(call.session, tools)
        if shared.recorder:
            times = self._started_at, time.monotonic()
            shared.recorder.add(call.session, stay.num_tokens, reply.output_tokens, tools, *times)

    async def _attempt(self, worker: Worker, ticket: Ticket[Worker] | None) -> web.StreamResponse:
        call = self._call
        connection = self._connection = await worker.link.acquire()
        worker.connections.add(connection)
        try:
            connection.send(call.endpoint.method, call.target, call.headers, call.body.data)
            while not connection.status:
                await connection.wait()
                if self._num_quiet_ticks > 1 and not connection.status:
                    waited_s = time.monotonic() - self._started_at
                    if self._stream is not None or waited_s >= self._shared.timing.header_wait_s:
                        await self._send_heartbeat()
            status = connection.status
            content_type = connection.headers.get(b"content-type", b"application/json")
            if status == 200 and content_type.startswith(b"text/event-stream"):
                return await self._relay_events(worker, connection, ticket)
            body = await connection.read_all(self._shared.limits.max_reply_bytes)
        finally:
            self._connection = None
            worker.connections.remove(connection)
            worker.link.release(connection)
        if status >= 300:
            raise WorkerRefusal(status, body)
        if self._stream is not None:
            raise LinkError("answered a streamed request without a stream")
        if ticket:
            worker.num_heard += 1
            self._reply.read_whole(body)
            self._remember_response(ticket)
        headers = {"Content-Type": content_type.decode("latin-1")}
        return web.Response(status=status, body=body, headers=headers)

    async def _relay_events(
        self, worker: Worker, connection: Connection, ticket: Ticket[Worker] | None
    ) -> web.StreamResponse:
        if self._call.body.is_memory_tight:
            self._forgo_retry()  # Better than to refuse others for as long as this one is queued.
        stream = self._stream if self._stream is not None else await self._open_stream()
        splitter, reply, round_ = EventSplitter(), self._reply, self._round
        max_event_bytes = self._shared.limits.max_reply_bytes
        transport = self._request.transport

        def pass_on(data: bytes) -> bool:
            """The usual case, whole events for a client that keeps up, without waking the task."""
            if splitter.pending or not data.endswith(b"\n\n") or not transport:
                return False
            if transport.is_closing() or transport.get_write_buffer_size():
                return False
            transport.write(b"%x\r\n%b\r\n" % (len(data), data))
            reply.read_events(data)
            round_.output_tokens = reply.output_tokens
            worker.num_heard += 1
            self._num_quiet_ticks = 0
            return True

        is_chunked = stream.headers.get("Transfer-Encoding") == "chunked"
        while True:
            if data := connection.take():
                # vLLM's API server opens a response by itself, even when its engine is stuck.
                is_opening = not self._has_relayed or b"response.in_progress" in data
                if not is_opening:
                    worker.num_heard += 1
                if events := splitter.feed(data):
                    reply.read_events(events)
                    if not self._has_relayed:
                        self._begin_answer(ticket)
                    if round_.first_token_at is None:
                        self._look_for_first_token(events)
                    if round_.first_token_at is not None:
                        round_.output_tokens = reply.output_tokens
                        connection.shortcut = pass_on if is_chunked else None
                    is_last = connection.is_complete and not splitter.pending
                    await self._write(events, is_last=is_last)
                elif len(splitter.pending) > max_event_bytes:
                    raise LinkError("sent an event that is too large")
            elif connection.is_complete:
                worker.num_heard += 1
                if splitter.pending:
                    await self._write(bytes(splitter.pending))
                return stream
            elif self._num_quiet_ticks > 1:
                await self._send_heartbeat()
            else:
                await connection.wait()

    def _forgo_retry(self) -> None:
        self._can_retry = False
        self._call.body.release()

    def _begin_answer(self, ticket: Ticket[Worker] | None) -> None:
        self._has_relayed = True
        self._forgo_retry()
        if ticket:
            self._remember_response(ticket)
            self._shared.metrics.first_event.observe(time.monotonic() - self._started_at)

    def _look_for_first_token(self, events: bytes) -> None:
        if self._call.endpoint.protocol is not Protocol.RESPONSES or b"output_item" in events:
            self._round.first_token_at = time.monotonic()
            self._tell("round_first_token")

    def _remember_response(self, ticket: Ticket[Worker]) -> None:
        call, stay = self._call, ticket.stay
        self._round.response_id = self._reply.response_id
        if call.endpoint.protocol is Protocol.RESPONSES and self._reply.response_id:
            stored = Stored(stay.worker, stay.epoch, call.session, call.size)
            self._shared.responses.add(call.caller.id, self._reply.response_id, stored)

    async def _open_stream(self) -> web.StreamResponse:
        self._stream = web.StreamResponse(headers=_STREAM_HEADERS)
        self._stream.headers[REQUEST_ID_HEADER] = self._call.request_id
        if self._timer is None:
            self._tick()
        await self._stream.prepare(self._request)
        return self._stream

    async def _send_heartbeat(self) -> None:
        if self._stream is None:
            await self._open_stream()
        protocol = self._call.endpoint.protocol
        # The stream helper of OpenAI's SDKs fails on any event before `response.created`.
        is_too_early = (
            protocol is Protocol.RESPONSES
            and not self._has_relayed
            and "x-stainless-lang" in self._request.headers
        )
        await self._write(SSE_COMMENT if is_too_early else protocol.heartbeat)
        self._num_quiet_ticks = 1

    async def _write(self, data: bytes, *, is_last: bool = False) -> None:
        """Waits while the client is behind, which in turn stops our reading from the worker."""
        assert self._stream is not None
        self._num_quiet_ticks, self._is_writing = 0, True
        await (self._stream.write_eof(data) if is_last else self._stream.write(data))
        self._is_writing = False

    def _tick(self) -> None:
        """One timer for the whole stream: setting one for each chunk would cost as much again."""
        timing = self._shared.timing
        self._timer = asyncio.get_running_loop().call_later(timing.heartbeat_s, self._tick)
        self._num_quiet_ticks += 1
        if self._is_writing:
            is_overdue = (self._num_quiet_ticks - 1) * timing.heartbeat_s >= timing.client_timeout_s
            if is_overdue and self._request.transport:
                self._request.transport.abort()
        elif self._connection and self._num_quiet_ticks > 1:
            self._connection.wake()


def _as_failure(error: LinkError | WorkerRefusal) -> ApiError:
    if isinstance(error, LinkError):
        return ApiError(502, f"The worker {error}.")
    if error.status == 401:
        return ApiError(502, "The worker refused the gateway's key. Check --worker-key.")
    if error.status < 400:
        return ApiError(502, f"The worker answered with a redirect (HTTP {error.status}).")
    return error

"""One attempt at a request: send it to one worker, and pass that worker's answer to the client."""

import asyncio
import time
from collections.abc import Callable

from aiohttp import web

from coda.gateway.adapt.adapter import Adapting
from coda.gateway.calls import Call
from coda.gateway.config import GatewayConfig
from coda.gateway.net.client import Client
from coda.gateway.net.link import Connection, LinkError
from coda.gateway.request.body import Body
from coda.gateway.request.protocols import SSE_COMMENT, ApiError, Protocol, WorkerError
from coda.gateway.request.replies import EventSplitter, Reply
from coda.gateway.workers.events import Round
from coda.gateway.workers.worker import Worker

_STREAM_HEADERS = {
    "Content-Type": "text/event-stream; charset=utf-8",
    "Cache-Control": "no-cache",
    "X-Accel-Buffering": "no",
}


async def _open_stream(client: Client) -> web.StreamResponse:
    if client.response is None:
        await client.begin(web.StreamResponse(headers=_STREAM_HEADERS))
    assert client.response is not None
    return client.response


async def send_heartbeat(client: Client, protocol: Protocol, has_relayed: bool = False) -> None:
    await _open_stream(client)
    # The stream helper of OpenAI's SDKs fails on any event before `response.created`.
    is_too_early = (
        protocol is Protocol.RESPONSES
        and not has_relayed
        and "x-stainless-lang" in client.request.headers
    )
    await client.write(SSE_COMMENT if is_too_early else protocol.heartbeat)


class Attempt:
    """The events that open a stream are held back until the first output arrives.

    Until then the client has seen only heartbeats, and so another worker can take over.
    """

    def __init__(
        self,
        call: Call,
        client: Client,
        worker: Worker,
        round_: Round,
        config: GatewayConfig,
        on_sent: Callable[[Body], None],
        on_first_output: Callable[[], None],
        more_headers: str = "",
    ) -> None:
        self.moved_to: Worker | None = None
        self._headers = call.headers + more_headers
        self._connection: Connection | None = None
        self.reply = Reply(call.endpoint.protocol)
        self.can_retry = True
        self._call, self._client, self._worker, self._round = call, client, worker, round_
        self._timing, self._max_reply_bytes = config.timing, config.limits.max_reply_bytes
        self._on_sent, self._on_first_output = on_sent, on_first_output
        self._has_relayed = False
        self._splitter = EventSplitter()
        self._timer: asyncio.TimerHandle | None = None
        self._num_quiet_ticks = 0

    async def run(self, adapting: Adapting) -> web.StreamResponse:
        """Returns a whole answer unsent, or a stream of which only the end is left to write.

        Raises `LinkError` or `WorkerError` if the worker fails.
        """
        await adapting.prepare(self._worker)
        while True:
            try:
                return await self._exchange()
            except WorkerError as error:
                if not (self.can_retry and await adapting.retry(self._worker, error)):
                    raise
            # What the engine itself refuses comes as the first event of a stream.
            self.reply.reset()
            self._splitter = EventSplitter()

    def move(self, worker: Worker) -> bool:
        """Cancel it, so that `run` fails and `worker` can take it. False if it has output."""
        connection = self._connection
        if connection is None or connection.is_complete or self.moved_to or not self.can_retry:
            return False
        self.moved_to = worker
        connection.take()  # Output that has just come must not begin an answer that cannot end.
        connection.abort("was left for another")
        return True

    async def _exchange(self) -> web.StreamResponse:
        call, worker, body = self._call, self._worker, self._call.body
        connection = self._connection = await worker.link.acquire()
        worker.connections.add(connection)
        try:
            connection.send(
                call.endpoint.method, call.target, self._headers, body.adapted or body.data
            )
            self._on_sent(body)
            if call.wants_stream:
                self._tick(connection)
            await self._wait_for_status(connection)
            content_type = connection.headers.get(b"content-type", b"application/json")
            if connection.status == 200 and content_type.startswith(b"text/event-stream"):
                return await self._relay_stream(connection)
            return await self._relay_whole(connection, content_type.decode("latin-1"))
        finally:
            if self._timer:
                self._timer.cancel()
            self._connection = None
            worker.connections.remove(connection)
            worker.link.release(connection)

    async def _wait_for_status(self, connection: Connection) -> None:
        while not connection.status:
            await connection.wait()
            if self._num_quiet_ticks > 1 and not connection.status:
                waited_s = time.monotonic() - self._round.started_at
                if self._client.response is not None or waited_s >= self._timing.header_wait_s:
                    await self._send_heartbeat()

    async def _relay_whole(self, connection: Connection, content_type: str) -> web.StreamResponse:
        status, memory = connection.status, self._call.answer_memory
        if status < 300 and self._client.response is not None:
            raise LinkError("answered a streamed request without a stream")
        length, body = int(connection.headers.get(b"content-length", 0)), bytearray()
        while True:
            body += connection.take()
            if (num_bytes := max(length, len(body))) > self._max_reply_bytes:
                raise LinkError("sent an answer that is too large")
            # It can pass without being held, so it leaves half of the budget to streams' events.
            fits = memory.resize(num_bytes, only_first_half=True)
            if connection.is_complete or (body and not fits):
                break
            await connection.wait()
        if status >= 300:
            raise WorkerError(status, bytes(body), connection.headers.get(b"retry-after", b""))
        self._worker.num_outputs += self._call.endpoint.generates
        headers = {"Content-Type": content_type}
        if not connection.is_complete:
            response = web.StreamResponse(status=status, headers=headers)
            response.content_length = length or None
            await self._pass_unread(connection, response, body)
            return response
        if not self.reply.read_whole(body):
            raise LinkError("sent an answer that is not complete JSON")
        if self.reply.failure and self._call.endpoint.generates:
            raise self.reply.failure
        self._call.body.release()
        return web.Response(status=status, body=body, headers=headers)

    async def _pass_unread(
        self, connection: Connection, response: web.StreamResponse, start: bytearray
    ) -> None:
        """With no room to hold an answer, pass it on at the speed at which the client reads."""
        self._forgo_retry()
        self.reply.read_start(start)
        await self._client.begin(response)
        await self._client.write(start)
        try:
            while (data := connection.take()) or not connection.is_complete:
                self._worker.num_outputs += 1
                await (self._client.write(data) if data else connection.wait())
        except LinkError:  # Inside a JSON body, only a broken connection can signal an error.
            self._round.status = 502
            raise self._client.disconnect() from None
        self.reply.has_ended = True

    async def _relay_stream(self, connection: Connection) -> web.StreamResponse:
        if self._call.body.is_memory_tight:
            self._forgo_retry()  # Better than refusing others for as long as this one is queued.
        if self._timer is None:
            self._tick(connection)
        stream = await _open_stream(self._client)
        try:
            while True:
                if data := connection.take():
                    await self._relay_data(data)
                    if self.reply.has_output:
                        connection.shortcut = self._relay_plain_events
                elif connection.is_complete:
                    raise LinkError("ended its stream before the answer was complete")
                elif self._num_quiet_ticks > 1:
                    await self._send_heartbeat()
                else:
                    await connection.wait()
        except LinkError:
            if self.reply.has_ended:  # The client has the last event, however the body ended.
                return stream
            raise

    async def _relay_data(self, data: bytes) -> None:
        reply, splitter = self.reply, self._splitter
        if (num_bytes := len(reply.held) + len(splitter.pending)) > self._max_reply_bytes:
            raise LinkError("sent an event that is too large")
        if not self._call.answer_memory.resize(num_bytes):
            raise ApiError(503, "The gateway's memory for answers is full. Retry shortly.")
        had_output, num_events = reply.has_output, reply.num_events
        events = reply.read_events(splitter.feed(data))
        # Only output shows progress: vLLM opens streams and sends comments with a stuck engine too.
        self._worker.num_outputs += reply.num_events - num_events
        self._round.response_id = reply.response_id
        if reply.num_events > num_events:
            self._round.note_output(reply.output_tokens)
            if not had_output:
                self._forgo_retry()
                self._on_first_output()
        if self.can_retry:
            reply.held += events
        elif events:
            if reply.held:
                events, reply.held = bytes(reply.held) + events, bytearray()
            self._has_relayed = True
            await self._client.write(events)
            self._num_quiet_ticks = 0
            self._call.answer_memory.resize(len(splitter.pending))
        if reply.failure:
            raise reply.failure

    def _relay_plain_events(self, data: bytes) -> bool:
        """The usual case, whole events of text for a client that keeps up, needs no task switch."""
        reply = self.reply
        if self._splitter.pending or not data.endswith(b"\n\n") or not reply.is_plain(data):
            return False
        if not self._client.write_if_idle(data):
            return False
        reply.num_events += data.count(b"\n\n")
        self._round.note_output(reply.output_tokens)
        self._worker.num_outputs += 1
        self._num_quiet_ticks = 0
        return True

    def _forgo_retry(self) -> None:
        self.can_retry = False
        self._call.body.release()

    async def _send_heartbeat(self) -> None:
        await send_heartbeat(self._client, self._call.endpoint.protocol, self._has_relayed)
        self._num_quiet_ticks = 1

    def _tick(self, connection: Connection) -> None:
        """One repeating timer detects silence. A timer for each chunk would double its cost."""
        loop = asyncio.get_running_loop()
        self._timer = loop.call_later(self._timing.heartbeat_s, self._tick, connection)
        self._num_quiet_ticks += 1
        if self._num_quiet_ticks > 1:
            connection.wake()

"""Writing an answer to a client, which may read it slowly or not at all."""

import asyncio
import fcntl
import time
from collections.abc import Coroutine

from aiohttp import HttpVersion11, web

REQUEST_ID_HEADER = "X-Request-Id"
PIECE_BYTES = 64 * 1024
"""An answer is written in pieces of this size, so that the transport never copies all of it."""
_SIOCOUTQNSD = 0x894B  # Linux's request for the number of bytes that a socket has not yet sent.
_POLL_S = 0.02


class Client:
    """Every answer leaves through this class, streamed or not.

    A client that takes nothing for `timeout_s` is disconnected. The methods raise
    `ConnectionError` once the client has gone.
    """

    def __init__(self, request: web.BaseRequest, request_id: str, timeout_s: float) -> None:
        self.request, self.request_id = request, request_id
        self.arrived_at = time.monotonic()
        self.blocked_s = 0.0
        """How long writes have waited for the client to read."""
        self.response: web.StreamResponse | None = None
        """Set by `begin`. From then on, the HTTP status cannot change."""
        self._timeout_s = timeout_s
        self._is_chunked = False

    async def begin(self, response: web.StreamResponse) -> None:
        self.response = response
        response.headers[REQUEST_ID_HEADER] = self.request_id
        if "anthropic-version" in self.request.headers:  # Its clients show the id from this one.
            response.headers["Request-Id"] = self.request_id
        if response.content_length is None and self.request.version < HttpVersion11:
            response.force_close()  # HTTP/1.0 has no other way to mark the end of a stream.
        await response.prepare(self.request)
        self._is_chunked = response.headers.get("Transfer-Encoding") == "chunked"

    def write_if_idle(self, data: bytes) -> bool:
        """Write without waiting, or return False if earlier data has not left yet."""
        transport = self.request.transport
        if not (transport and self._is_chunked):
            return False
        if transport.is_closing() or transport.get_write_buffer_size():
            return False
        transport.write(b"%x\r\n%b\r\n" % (len(data), data))
        return True

    async def write(self, data: bytes | bytearray) -> None:
        """Waits while the client is behind, which in turn stops the reading from the worker."""
        writer = self.request.writer
        for start in range(0, len(data), PIECE_BYTES):
            await writer.write(data[start : start + PIECE_BYTES], drain=False)  # type: ignore[call-arg]
            if self.request.protocol.writing_paused:
                since = time.monotonic()
                try:
                    await self._in_time(writer.drain())
                finally:
                    self.blocked_s += time.monotonic() - since

    async def end(self, response: web.StreamResponse) -> None:
        """Write what is left of `response`, which is all of it unless it has begun."""
        if self.response is None:
            await self.begin(response)
        if isinstance(response, web.Response) and isinstance(response.body, bytes | bytearray):
            # aiohttp would write it in one piece, and keep it until the connection's next request.
            body, response.body = response.body, None
            if self.request.method != "HEAD":
                await self.write(body)
        await self._in_time(response.write_eof())

    async def wait_until_sent(self) -> None:
        await asyncio.sleep(0)  # uvloop hands writes to the kernel at the end of the loop's turn.
        if self._has_unsent_bytes():
            await self._in_time(self._poll_until_sent())

    def disconnect(self) -> ConnectionError:
        """Returns the error to raise."""
        if transport := self.request.transport:
            transport.abort()
        return ConnectionAbortedError()

    async def _poll_until_sent(self) -> None:
        while self._has_unsent_bytes():
            await asyncio.sleep(_POLL_S)

    def _has_unsent_bytes(self) -> bool:
        """The kernel is asked too: under TLS, the transport does not count what it encrypted."""
        transport = self.request.transport
        if transport is None or transport.is_closing():
            return transport is not None and transport.get_write_buffer_size() > 0
        sock = transport.get_extra_info("socket")
        if sock is None or sock.fileno() < 0:
            return False
        in_kernel = fcntl.ioctl(sock.fileno(), _SIOCOUTQNSD, bytes(4))
        return any(in_kernel) or transport.get_write_buffer_size() > 0

    async def _in_time(self, writing: Coroutine[None, None, None]) -> None:
        try:
            async with asyncio.timeout(self._timeout_s):
                await writing
        except TimeoutError:
            raise self.disconnect() from None

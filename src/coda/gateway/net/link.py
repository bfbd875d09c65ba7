"""An HTTP/1.1 client for one worker, built on the llhttp parser.

It knows a single origin, sends a body without copying it, and follows no redirect. With aiohttp's
client the gateway is a third slower or more, as `benchmarks/gateway/link.py` measures.
"""

import asyncio
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, cast
from urllib.parse import urlsplit

import httptools

from coda.errors import UserError
from coda.gateway.net.tls import trusting

# vLLM closes a connection that has been idle for 5 s. Ours must give up on it first.
MAX_IDLE_S = 3.0
_MAX_UNREAD_BYTES = 64 * 1024


class LinkError(Exception):
    """The worker gave no complete answer. The message is a verb phrase: "was removed"."""


class ConnectError(LinkError):
    """The request was not sent, because there was no connection."""


class Connection(asyncio.Protocol):
    """One exchange at a time: `send`, then `wait` and `take` until `is_complete`."""

    def __init__(self, link: "Link") -> None:
        self.status = 0
        """Zero until the headers have arrived."""
        self.headers: dict[bytes, bytes] = {}
        self.is_complete = False
        self.is_closed = False
        self.keeps_alive = False
        self.num_requests = 0
        self.idle_since = 0.0
        self.waiter: asyncio.Future[None] | None = None
        self.shortcut: Callable[[bytes], bool] | None = None
        """Gets data that arrives during `wait`. If it returns True, the waiter is not woken."""
        self._link = link
        self._loop = asyncio.get_running_loop()
        self._parser = httptools.HttpResponseParser(self)
        self._pieces: list[bytes] = []
        self._num_unread = 0
        self._error: str | None = None

    def send(self, method: str, target: str, headers: str, body: bytes | bytearray) -> None:
        """`headers` is whole lines, each with its CRLF."""
        if self.is_closed:
            raise ConnectError("closed the connection")
        self.status, self.headers, self.is_complete = 0, {}, False
        self.num_requests += 1
        link = self._link
        head = (
            f"{method} {link.prefix}{target} HTTP/1.1\r\n{link.headers}{headers}"
            f"Content-Length: {len(body)}\r\n\r\n"
        ).encode(errors="surrogateescape")
        self._transport.writelines((head, body) if body else (head,))

    def wait(self) -> asyncio.Future[None]:
        """Resolves when more has arrived, or on `wake`. Call `take` first."""
        if self._error:
            raise LinkError(self._error)
        self.waiter = self._loop.create_future()
        return self.waiter

    def wake(self) -> None:
        waiter, self.waiter = self.waiter, None
        if waiter and not waiter.done():
            waiter.set_result(None)

    def take(self) -> bytes:
        """The body's bytes that have arrived since the last call."""
        data = b"".join(self._pieces)
        self._pieces.clear()
        if self._num_unread > _MAX_UNREAD_BYTES and not self.is_closed:
            self._transport.resume_reading()
        self._num_unread = 0
        return data

    async def read_all(self, max_bytes: int) -> bytes:
        pieces, num_bytes = [], 0
        while True:
            pieces.append(self.take())
            num_bytes += len(pieces[-1])
            if num_bytes > max_bytes:
                raise LinkError("sent an answer that is too large")
            if self.is_complete:
                return b"".join(pieces)
            await self.wait()

    def abort(self, reason: str = "closed the connection") -> None:
        """Closing is also how vLLM is told to cancel a request."""
        self._error = self._error or reason
        if not self.is_closed:
            self.is_closed = True
            self._transport.abort()
        self.wake()

    @property
    def is_reusable(self) -> bool:
        return (
            self.is_complete
            and self.keeps_alive
            and not (self.is_closed or self._pieces or self._transport.get_write_buffer_size())
        )

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self.abort("does not speak HTTP")
            return
        pieces, shortcut = self._pieces, self.shortcut
        is_lone = len(pieces) == 1 and not self.is_complete
        if is_lone and shortcut and self.waiter and shortcut(pieces[0]):
            pieces.clear()
            self._num_unread = 0
            return
        if self._num_unread > _MAX_UNREAD_BYTES:
            self._transport.pause_reading()
        self.wake()

    def connection_lost(self, exc: Exception | None) -> None:
        is_framed = b"content-length" in self.headers or b"transfer-encoding" in self.headers
        if self.status and not (is_framed or exc or self._error):
            self.is_complete = True
        self.is_closed = True
        self._parser = None  # type: ignore[assignment]  # It refers back to us.
        self.abort()

    def on_header(self, name: bytes, value: bytes) -> None:
        self.headers[name.lower()] = value

    def on_headers_complete(self) -> None:
        status = self._parser.get_status_code()
        self.status = status if status >= 200 else 0
        self.keeps_alive = self._parser.should_keep_alive()

    def on_body(self, piece: bytes) -> None:
        self._pieces.append(piece)
        self._num_unread += len(piece)

    def on_message_complete(self) -> None:
        self.is_complete = bool(self.status)


class Address(NamedTuple):
    url: str
    """Normalized, so that two spellings of one address are equal."""
    netloc: str
    host: str
    port: int
    prefix: str
    is_secure: bool

    def at(self, ip_address: str) -> str:
        """The same URL, with an IP address in place of the host name."""
        host = f"[{ip_address}]" if ":" in ip_address else ip_address
        return f"{self.url.partition(':')[0]}://{host}:{self.port}{self.prefix}"


def parse_address(url: str) -> Address:
    try:
        parts = urlsplit(url)
        port = parts.port
        if parts.username is not None:
            raise UserError("A worker's URL cannot hold a password. Pass --worker-key instead.")
        is_plain = url.isascii() and url.isprintable() and not {*" ?#"} & {*url}
        if parts.scheme not in ("http", "https") or not parts.hostname or not is_plain:
            raise ValueError
    except ValueError:
        raise UserError(
            f"{url[:200]!r} is not a worker's URL. Write it like http://127.0.0.1:8001."
        ) from None
    prefix, is_secure = parts.path.rstrip("/").removesuffix("/v1"), parts.scheme == "https"
    url, port = f"{parts.scheme}://{parts.netloc}{prefix}", port or (443 if is_secure else 80)
    return Address(url, parts.netloc, parts.hostname, port, prefix, is_secure)


class Link:
    """A worker's address, and the idle connections to it."""

    def __init__(
        self,
        url: str,
        key: str | None,
        connect_timeout_s: float,
        authorities: Path | None = None,
        server_name: str | None = None,
    ) -> None:
        address = parse_address(url)
        self.url, self.prefix = address.url, address.prefix
        self.headers = f"Host: {address.netloc}\r\n"
        if key:
            self.headers += f"Authorization: Bearer {key}\r\n"
        self._host, self._port = address.host, address.port
        self._tls = trusting(authorities) if address.is_secure else None
        self._server_name = server_name if address.is_secure else None
        self._is_closed = False
        self._connect_timeout_s = connect_timeout_s
        self._idle: deque[Connection] = deque()

    async def connect(self) -> Connection:
        loop = asyncio.get_running_loop()
        try:
            async with asyncio.timeout(self._connect_timeout_s):
                _, connection = await loop.create_connection(
                    lambda: Connection(self),
                    self._host,
                    self._port,
                    ssl=self._tls,
                    server_hostname=self._server_name,
                )
        except (OSError, UnicodeError) as error:
            raise ConnectError(f"cannot be reached ({str(error) or 'timed out'})") from error
        if self._is_closed:
            connection.abort()
            raise ConnectError("was removed")
        return connection

    async def acquire(self) -> Connection:
        self.close_idle()
        while self._idle:
            if not (connection := self._idle.pop()).is_closed:
                return connection
        return await self.connect()

    def release(self, connection: Connection) -> None:
        connection.shortcut = None
        if connection.is_reusable and not self._is_closed:
            connection.idle_since = time.monotonic()
            self._idle.append(connection)
        else:
            connection.abort()

    def close(self) -> None:
        """Close permanently. A connection that is still being made will fail."""
        self._is_closed = True
        self.close_idle(0)

    def close_idle(self, older_than_s: float = MAX_IDLE_S) -> None:
        cutoff = time.monotonic() - older_than_s
        while self._idle and self._idle[0].idle_since <= cutoff:
            self._idle.popleft().abort()

    async def fetch(self, target: str, timeout_s: float, json: bytes = b"") -> tuple[int, bytes]:
        """A request of the gateway's own: a POST if `json` is given, otherwise a GET."""
        connection = await self.acquire()
        try:
            return await exchange(connection, target, timeout_s, json)
        finally:
            self.release(connection)


async def exchange(
    connection: Connection, target: str, timeout_s: float, json: bytes = b""
) -> tuple[int, bytes]:
    headers = "Content-Type: application/json\r\n" if json else ""
    connection.send("POST" if json else "GET", target, headers, json)
    try:
        async with asyncio.timeout(timeout_s):
            body = await connection.read_all(max_bytes=16 * 2**20)
    except TimeoutError:
        raise LinkError(f"did not answer {target} within {timeout_s:g} s") from None
    return connection.status, body

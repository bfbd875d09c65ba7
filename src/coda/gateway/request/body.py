"""Receiving a request's body within the limits on size and memory."""

import asyncio
import gzip
import io
import zlib
from collections.abc import Callable

import zstandard
from aiohttp import web
from aiohttp.http import HttpProcessingError

from coda.gateway.config import MIB
from coda.gateway.request.fields import Fields
from coda.gateway.request.memory import Budget, Share
from coda.gateway.request.protocols import ApiError
from coda.settings import format_size

_STEP_BYTES = MIB
_MEMORY_IS_FULL = "The memory for waiting requests is full. Retry shortly."
_INFLATERS: dict[str, Callable[[io.BytesIO], gzip.GzipFile | zstandard.ZstdDecompressionReader]] = {
    "gzip": lambda source: gzip.GzipFile(fileobj=source),
    "zstd": lambda source: zstandard.ZstdDecompressor(max_window_size=64 * MIB).stream_reader(
        source, read_across_frames=True
    ),
}


class Body:
    """One request's bytes, charged to the budget until `release`."""

    def __init__(self, budget: Budget, max_bytes: int) -> None:
        self.data: bytes | bytearray = b""
        self.adapted: bytes | None = None
        """What the present worker is sent in place of `data`, if anything."""
        self._fields: Fields | None = None
        self._share, self._max_bytes = Share(budget), max_bytes
        self._compressed_bytes = 0

    async def receive(self, request: web.BaseRequest, timeout_s: float) -> None:
        encoding = request.headers.get("Content-Encoding", "identity").strip().lower()
        if encoding != "identity" and encoding not in _INFLATERS:
            raise ApiError(415, "This Content-Encoding is not supported. Use gzip, zstd or none.")
        self._reserve(request.content_length or 0)
        if request.headers.get("Expect", "").lower() == "100-continue" and request.transport:
            request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        content = request.content
        try:
            self._append(content.read_nowait())
            if not content.at_eof():
                content.set_read_chunk_size(_STEP_BYTES)
                async with asyncio.timeout(timeout_s):
                    while not content.at_eof():
                        # Unlike readany, this hands over each piece without joining them first.
                        self._append((await content.readchunk())[0])
            if encoding != "identity":
                await self._inflate(encoding)
        except TimeoutError:
            raise ApiError(408, f"The body did not arrive within {timeout_s:g} s.") from None
        except (HttpProcessingError, web.RequestPayloadError):
            raise ApiError(400, "The body's HTTP framing is broken.") from None

    @property
    def is_memory_tight(self) -> bool:
        return self._share.budget.num_bytes > self._share.budget.max_bytes // 2

    def keep_fields(self, fields: Fields) -> None:
        """Keep those of `data` until it is sent, unless they take more memory than it does."""
        self._fields = fields if fields.is_smaller_than(len(self.data)) else None

    def take_sent(self) -> Fields | bytes | bytearray:
        """What the worker has just been sent, as its fields where that saves parsing it again."""
        fields, self._fields = self._fields, None
        return self.adapted or fields or self.data

    def adapt(self, adapted: bytes | None) -> None:
        if adapted and not self._share.resize(len(self.data) + len(adapted)):
            raise ApiError(429, _MEMORY_IS_FULL)
        self.adapted = adapted

    def release(self) -> None:
        self.data, self.adapted, self._fields = b"", None, None
        self._share.resize(0)

    async def _inflate(self, encoding: str) -> None:
        reader = _INFLATERS[encoding](io.BytesIO(self.data))
        self._compressed_bytes, self.data = len(self.data), b""
        try:
            while piece := await asyncio.to_thread(reader.read, _STEP_BYTES):
                self._append(piece)
        except (OSError, EOFError, zlib.error, zstandard.ZstdError):
            raise ApiError(400, f"The body is not valid {encoding}.") from None

    def _append(self, piece: bytes) -> None:
        self._reserve(len(self.data) + len(piece))
        if not self.data:
            self.data = piece
            return
        if isinstance(self.data, bytes):
            self.data = bytearray(self.data)
        self.data += piece

    def _reserve(self, body_bytes: int) -> None:
        if body_bytes > self._max_bytes:
            limit = format_size(self._max_bytes)
            raise ApiError(413, f"The request's body is over the limit of {limit}.")
        if not self._share.resize(max(self._compressed_bytes + body_bytes, self._share.num_bytes)):
            raise ApiError(429, _MEMORY_IS_FULL)

"""Opening a file that may be compressed."""

import gzip
import io
import zlib
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import zstandard

DAMAGE = (EOFError, zlib.error, gzip.BadGzipFile, zstandard.ZstdError)
"""What reading raises if the compressed data is damaged or cut off."""

_ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"
_ZSTD_READ_BYTES = 1024
"""So many bytes unpack to at most 32 MiB, which bounds the memory that one read takes."""


def open_unpacked(path: Path, stack: ExitStack) -> "io.BufferedReader[Any] | gzip.GzipFile":
    file = stack.enter_context(path.open("rb"))
    if file.peek(2).startswith(b"\x1f\x8b"):
        return stack.enter_context(gzip.GzipFile(fileobj=file))
    if file.peek(4).startswith(_ZSTD_MAGIC):
        return stack.enter_context(io.BufferedReader(_ZstdFrames(file)))
    return file


class _ZstdFrames(io.RawIOBase):
    """`zstandard`'s own reader takes a file that is cut off for a shorter one, without a word."""

    def __init__(self, file: io.BufferedReader) -> None:
        self._file = file
        self._frame = zstandard.ZstdDecompressor().decompressobj()
        self._unpacked = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while not self._unpacked:
            if not (packed := self._frame.unused_data or self._file.read(_ZSTD_READ_BYTES)):
                if self._frame.eof:
                    return 0
                raise EOFError
            if self._frame.eof:
                self._frame = zstandard.ZstdDecompressor().decompressobj()
            self._unpacked = memoryview(self._frame.decompress(packed))
        count = min(len(buffer), len(self._unpacked))
        buffer[:count], self._unpacked = self._unpacked[:count], self._unpacked[count:]
        return count

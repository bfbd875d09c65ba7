"""The only memory that NIXL is given: rows in which chunks wait before and after the network.

A source writes straight into its reader's memory, and nothing can stop a write that is under way.
After a link was cut, the bytes can land minutes later. So they never land in the DRAM tier. Each
chunk is copied there from its row, and the copy is checked against the source's checksum, which
also covers the chunk's name. A row that is late, torn, damaged or another chunk's is then a miss.
"""

import mmap
from collections import deque
from collections.abc import Callable

import numpy as np
import xxhash

from coda.engine.tiers.remote.transfers import batch_size

INBOUND_BAYS = 4
OUTBOUND_BAYS = 2 * INBOUND_BAYS
"""One reader that has vanished cannot hold them all."""
_CHECKSUM_BYTES = 16
_TRAILER_BYTES = mmap.PAGESIZE
"""A whole page, because the disk tier reads only into aligned memory."""

PROBE, CHUNK = b"?", b"="
"""The first byte of a name on the wire: whether the reader only asks, or will fetch."""


def name_prefix(kind: bytes, fingerprint: str) -> bytes:
    """What stands before a chunk's key on the wire. Another fingerprint's names all miss."""
    return kind + bytes.fromhex(fingerprint)


class Staging:
    """A bay is the rows of one batch. The bay that has been free longest is used next."""

    def __init__(self, chunk_bytes: int) -> None:
        self._chunk_bytes, size = chunk_bytes, batch_size(chunk_bytes)
        bays = [range(i * size, (i + 1) * size) for i in range(INBOUND_BAYS + OUTBOUND_BAYS)]
        self.inbound, self.outbound = deque(bays[:INBOUND_BAYS]), deque(bays[INBOUND_BAYS:])
        self.blank_row = bays[-1].stop
        row_bytes = chunk_bytes + _TRAILER_BYTES
        memory = mmap.mmap(-1, (self.blank_row + 1) * row_bytes, mmap.MAP_PRIVATE)
        self.rows = np.frombuffer(memory, np.uint8).reshape(-1, row_bytes)

    def fill(self, row: int, name: bytes, read: Callable[[memoryview], bool]) -> bool:
        chunk, checksum = self._parts(row)
        if not read(chunk.data):
            return False
        checksum.data[:] = _checksum(name, chunk.data)
        return True

    def empty(self, row: int, name: bytes, target: memoryview) -> bool:
        chunk, checksum = self._parts(row)
        np.copyto(np.frombuffer(target, np.uint8), chunk)
        return _checksum(name, target) == checksum.tobytes()

    def _parts(self, row: int) -> tuple[np.ndarray, np.ndarray]:
        size = self._chunk_bytes
        return self.rows[row, :size], self.rows[row, size : size + _CHECKSUM_BYTES]


def _checksum(name: bytes, chunk: memoryview) -> bytes:
    digest = xxhash.xxh3_128(name)
    digest.update(chunk)
    return digest.digest()

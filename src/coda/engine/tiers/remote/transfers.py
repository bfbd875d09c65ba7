"""What the scheduler asks of the exchange, which is all that talks to other hosts.

The scheduler's thread creates these objects and reads them. The exchange fills them in.
"""

import threading
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

BATCH_BYTES = 8 << 20
"""Chunks cross the network about this many bytes at a time, and at least one chunk."""


def batch_size(chunk_bytes: int) -> int:
    return max(1, BATCH_BYTES // chunk_bytes)


@dataclass(eq=False, slots=True)
class Question:
    """Which of these chunks does the source's host hold?"""

    source: str
    keys: Sequence[bytes]
    held: frozenset[bytes] | None = None
    """None until it is answered, and if the source gave no answer."""
    has_ended: bool = False


@dataclass(eq=False, slots=True)
class Pull:
    """Copies chunks from the source into this worker's DRAM, in order. It stops at a miss."""

    source: str
    chunks: Sequence[tuple[bytes, memoryview]]
    results: list[bool] = field(init=False)
    num_done: int = 0
    started_ms: float | None = None
    """None while it waits behind other pulls."""
    progressed_ms: float = 0
    is_abandoned: bool = False
    """Either side may set this. The chunks that have arrived are kept."""
    ended: threading.Event = field(default_factory=threading.Event)
    """Set once nothing more will be written to DRAM."""

    def __post_init__(self) -> None:
        self.results = [False] * len(self.chunks)

    @property
    def num_pending(self) -> int:
        return 0 if self.ended.is_set() else max(1, len(self.chunks) - self.num_done)

    def wait(self) -> None:
        """For a reset of the cache, which has no use for the rest."""
        self.is_abandoned = True
        self.ended.wait()


class Exchange(Protocol):
    """Each question and each pull ends in bounded time. Only `idle` and `close` block."""

    address: str
    """What other workers know this one by, as `IP:PORT`."""

    def ask(self, question: Question) -> None: ...

    def pull(self, pull: Pull) -> None: ...

    def idle(self, pull: Pull) -> None:
        """For an engine that has nothing else to do: sleep a moment, or until the pull ends."""

    def close(self) -> None: ...

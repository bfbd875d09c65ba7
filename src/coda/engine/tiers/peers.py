"""The host's shared shadow: each worker writes its own DRAM region, and reads the others'.

Beside its region a worker keeps a table that says which chunk each slot holds. A row's generation
is zero while the slot is being rewritten, and new afterwards. A reader that finds the same
generation before and after its copy has read the chunk whole. So nobody locks or pins across
processes, and a worker that dies leaves nothing to recover.
"""

import functools
import hashlib
import os
import time
from collections.abc import Iterator
from itertools import count
from pathlib import Path

import numpy as np

ROW = np.dtype([("generation", np.uint64), ("tag", "V16")])
DISCOVERY_INTERVAL_S = 1.0


@functools.cache
def host_id() -> str:
    """Equal for the workers that can read each other's DRAM: one boot, mount and user."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text()
        place = f"{boot} {Path('/dev/shm').stat().st_dev} {os.getuid()}"
    except OSError:
        return ""
    return hashlib.sha256(place.encode()).hexdigest()[:16]


def _tag(key: bytes) -> bytes:
    return hashlib.blake2b(key, digest_size=16).digest()


def _table_suffix(fingerprint: str) -> str:
    return f".{fingerprint[:32]}.slots"


class SlotTable:
    """The owner's side. `region` is the path of its DRAM region, a name that is never reused."""

    def __init__(self, region: Path, num_slots: int, fingerprint: str) -> None:
        self.path = region.with_name(region.name + _table_suffix(fingerprint))
        partial = self.path.with_suffix(".partial")
        partial.touch(mode=0o600, exist_ok=False)
        partial.write_bytes(bytes(num_slots * ROW.itemsize))
        rows = np.asarray(np.memmap(partial, ROW, "r+"))
        partial.rename(self.path)
        self._generations, self._tags = rows["generation"], rows["tag"]
        self._clock = count(1)

    def publish(self, slot: int, key: bytes) -> None:
        if not self._generations[slot]:
            self._tags[slot] = _tag(key)
            self._generations[slot] = next(self._clock)

    def withdraw(self, slot: int | slice) -> None:
        """Must come before the slot is written again."""
        self._generations[slot] = 0

    def close(self) -> None:
        self.path.unlink(missing_ok=True)


class _Peer:
    def __init__(self, table: Path, region: Path) -> None:
        self._region = region
        self._segment_bytes = region.stat().st_size
        rows = np.asarray(np.memmap(table, ROW, "r"))
        self._generations, self._tags = rows["generation"], rows["tag"]
        self._seen = np.zeros(len(rows), np.uint64)
        self._tag_by_slot: dict[int, bytes] = {}
        self.slots: dict[bytes, tuple[int, int]] = {}  # By tag: the slot and its generation.

    def refresh(self) -> None:
        changed = np.flatnonzero(self._generations != self._seen)
        generations = self._seen[changed] = self._generations[changed]
        for slot in changed.tolist():
            self.slots.pop(self._tag_by_slot.pop(slot, b""), None)
        # A tag newer than its generation is harmless: `read` then fails, and the row is read again.
        for slot, generation in zip(changed.tolist(), generations.tolist(), strict=True):
            if generation:
                tag = self._tag_by_slot[slot] = self._tags[slot].tobytes()
                self.slots[tag] = slot, generation

    def read(self, tag: bytes, target: memoryview) -> bool:
        if (entry := self.slots.get(tag)) is None:
            return False
        slot, generation = entry
        try:
            # Not mapped: a mapping would keep a dead worker's memory alive.
            for path, offset, part in self._extents(slot * len(target), target):
                with path.open("rb", buffering=0) as file:
                    if os.preadv(file.fileno(), [part], offset) != len(part):
                        return False
        except OSError:
            return False
        return bool(self._generations[slot] == generation)

    def _extents(self, start: int, target: memoryview) -> Iterator[tuple[Path, int, memoryview]]:
        """Relies on vLLM cutting a region into equal files: NAME, NAME.1, NAME.2 and so on."""
        while target:
            index, offset = divmod(start, self._segment_bytes)
            size = min(len(target), self._segment_bytes - offset)
            yield Path(f"{self._region}.{index}") if index else self._region, offset, target[:size]
            start, target = start + size, target[size:]


class Peers:
    """The regions beside `own_table` whose workers have the same user and KV fingerprint."""

    def __init__(self, own_table: Path, fingerprint: str, with_own: bool = False) -> None:
        self._own_table, self._suffix = own_table, _table_suffix(fingerprint)
        self._with_own = with_own
        self._peers: dict[Path, _Peer] = {}
        self._discover_at = 0.0

    def refresh(self) -> None:
        if time.monotonic() >= self._discover_at:
            self._discover_at = time.monotonic() + DISCOVERY_INTERVAL_S
            self._peers = dict(self._discover())
        for peer in self._peers.values():
            peer.refresh()

    def __contains__(self, key: bytes) -> bool:
        tag = _tag(key) if self._peers else b""
        return any(tag in peer.slots for peer in self._peers.values())

    def read(self, key: bytes, target: memoryview) -> bool:
        """Safe on any thread."""
        return any(peer.read(_tag(key), target) for peer in self._peers.values())

    def _discover(self) -> Iterator[tuple[Path, _Peer]]:
        for table in self._own_table.parent.glob(f"*{self._suffix}"):
            region = table.with_name(table.name.removesuffix(self._suffix))
            try:
                ours = table.lstat().st_uid == region.lstat().st_uid == os.getuid()
                if ours and (self._with_own or table != self._own_table):
                    yield table, self._peers.get(table) or _Peer(table, region)
            except (OSError, ValueError):  # Its worker is just stopping.
                continue

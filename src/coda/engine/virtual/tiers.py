"""What stands in for memory, files and threads under the real tier managers."""

import heapq
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from vllm.v1.kv_offload.tiering.factory import SecondaryTierFactory
from vllm.v1.kv_offload.tiering.manager import (
    CPUPrimaryTierOffloadingManager,
    TieringOffloadingManager,
)

from coda.costs.curve import Curve
from coda.engine.tiers.dram import DramOrder
from coda.engine.tiers.spec import CodaTieringSpec
from coda.engine.tiers.stack import Tiers
from coda.engine.virtual.clock import Clock, Link
from coda.engine.virtual.network import Network, Port, VirtualExchange


class _Region:
    """One byte a chunk."""

    def __init__(self, num_chunks: int) -> None:
        self.num_chunks = self.total_size_bytes = num_chunks

    def create_kv_memoryview(self) -> memoryview:
        return np.zeros((self.num_chunks, 1), np.uint8).data

    def cleanup(self) -> None:
        pass


class VirtualSpec(CodaTieringSpec):
    def get_manager(self) -> TieringOffloadingManager:
        dram = CPUPrimaryTierOffloadingManager(
            self.num_chunks,
            _Region(self.num_chunks),
            self.eviction_policy,
            self.cache_policy_module_path,
        )
        lower = [
            SecondaryTierFactory.create_secondary_tier(tier, dram.get_kv_memoryview(), self)
            for tier in self.secondary_tier_configs
        ]
        return TieringOffloadingManager(dram, lower, tier_poll_interval_s=0)


class VirtualDisk:
    """As `DiskStore`: the chunk with the oldest stamp makes room."""

    def __init__(self, max_bytes: int) -> None:
        self.max_bytes, self.chunk_bytes = max_bytes, 1
        self._stamps: dict[bytes, int] = {}
        self._victims: list[tuple[int, bytes]] = []

    def __contains__(self, key: bytes) -> bool:
        return key in self._stamps

    def read(self, key: bytes, target: memoryview) -> bool:
        return key in self._stamps

    def write(self, key: bytes, source: memoryview, stamp_ns: int) -> bool:
        stamps = self._stamps
        while stamps and (len(stamps) + 1) * self.chunk_bytes > self.max_bytes:
            if not self._victims:
                pairs = zip(stamps.values(), stamps, strict=True)
                self._victims = heapq.nsmallest(len(stamps) // 4 + 1, pairs)[::-1]
            stamp, victim = self._victims.pop()
            if stamps.get(victim) == stamp:
                del stamps[victim]
        if fits := self.chunk_bytes <= self.max_bytes:
            stamps[key] = stamp_ns
        return fits

    def touch(self, stamps_ns: Iterable[tuple[bytes, int]]) -> None:
        self._stamps.update(pair for pair in stamps_ns if pair[0] in self._stamps)

    def evict_first(self, keys: Iterable[bytes]) -> None:
        self.touch((key, 0) for key in keys)
        self._victims.clear()


@dataclass(slots=True)
class Host:
    """What a host's workers share. The disk reads and writes at once, each at its full rate."""

    clock: Clock
    disk: VirtualDisk
    network: Network | None = None
    """Without one, its workers have no remote tier."""
    drams: list[DramOrder] = field(default_factory=list)
    port: Port = field(init=False)
    disk_reads: Link = field(init=False)
    disk_writes: Link = field(init=False)

    def __post_init__(self) -> None:
        self.disk_reads, self.disk_writes = Link(self.clock), Link(self.clock)
        in_dram = _VirtualPeers(self.drams, None)
        self.port = Port(lambda key: key in in_dram or key in self.disk)

    def attach(self, tiers: Tiers, restore: Curve, load: Curve, wake: Callable[[], None]) -> None:
        """`wake` is called whenever one of this worker's jobs has ended."""

        def chunk_ms(curve: Curve) -> float:
            return curve.times_ms[-1] / curve.sizes[-1] * tiers.chunk_bytes

        assert tiers.peers is not None
        tiers.peers.store = _VirtualPeers(self.drams, tiers.dram)
        tiers.peers.readers = _Executor(Link(self.clock), chunk_ms(restore), wake)
        self.drams.append(tiers.dram)
        tiers.fingerprint = "virtual"
        if tiers.remote is not None and self.network is not None:
            tiers.remote.exchange = VirtualExchange(
                self.network, self.port, tiers.chunk_bytes, wake
            )
        if tiers.disk is not None:
            self.disk.chunk_bytes = tiers.chunk_bytes
            tiers.disk.store = self.disk
            tiers.disk.readers = _Executor(self.disk_reads, chunk_ms(load), wake)
            tiers.disk.writer = _Executor(self.disk_writes, chunk_ms(load), wake)

    def detach(self, tiers: Tiers) -> None:
        """The worker has stopped, and its DRAM is gone."""
        self.drams.remove(tiers.dram)
        if tiers.remote is not None:
            tiers.remote.exchange.close()


class _VirtualPeers:
    def __init__(self, drams: list[DramOrder], own: DramOrder | None) -> None:
        self._drams, self._own = drams, own

    def refresh(self) -> None:
        pass

    def __contains__(self, key: bytes) -> bool:
        for dram in self._drams:
            if dram is not self._own and key in dram.chunks and dram.chunks[key].is_ready:
                return True
        return False

    def read(self, key: bytes, target: memoryview) -> bool:
        return key in self


class _Batch:
    def __init__(self, size: int) -> None:
        self.num_pending = size
        self.results: list[bool] = []

    def wait(self) -> None:
        raise NotImplementedError("Virtual time does not pass inside a step.")


class _Executor:
    """A batch takes its chunks' time on a link, and has its effect at the end."""

    def __init__(self, link: Link, chunk_ms: float, wake: Callable[[], None]) -> None:
        self._link, self._chunk_ms, self._wake = link, chunk_ms, wake

    def copy(self, function: Callable[..., bool], chunks: list[tuple[Any, ...]]) -> _Batch:
        batch = _Batch(len(chunks))

        def end() -> None:
            batch.results, batch.num_pending = [function(*chunk) for chunk in chunks], 0
            self._wake()

        if chunks:
            self._link.carry(len(chunks) * self._chunk_ms, end)
        return batch

    def call(self, function: Callable[..., None], *args: Any) -> None:
        function(*args)

    def drain(self) -> None:
        pass

    def shutdown(self) -> None:
        pass

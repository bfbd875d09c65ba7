"""The scheduler's one handle on the tiers below the GPU."""

from collections.abc import Mapping, Sequence
from fractions import Fraction
from pathlib import Path

from vllm.config import VllmConfig
from vllm.distributed.kv_transfer.kv_connector.v1.offloading_connector import OffloadingConnector
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.kv_offload.base import ReqContext, make_offload_key

from coda.engine.compat import cascades, offloading
from coda.engine.kv.adapters import Adapters
from coda.engine.kv.layout import key_suffix
from coda.engine.tiers.disk import DiskStore
from coda.engine.tiers.dram import DramOrder
from coda.engine.tiers.fingerprint import kv_fingerprint
from coda.engine.tiers.peers import Peers, SlotTable
from coda.engine.tiers.remote.tier import RemoteTier
from coda.engine.tiers.secondary import DiskTier, PeerTier
from coda.wire import TierUsage

ANY_LENGTH = 1 << 30


class Tiers:
    def __init__(self, connector: OffloadingConnector) -> None:
        self._offloading = connector.scheduler
        manager = self._manager = self._offloading.manager
        self.dram: DramOrder = offloading.dram_policy(manager)
        self._region = offloading.dram_region(manager)
        if tiers := manager.secondary_tiers:
            cascades.flush_only_when_pending(manager)
        self.peers = next((tier for tier in tiers if isinstance(tier, PeerTier)), None)
        self.disk = next((tier for tier in tiers if isinstance(tier, DiskTier)), None)
        self.remote = next((tier for tier in tiers if isinstance(tier, RemoteTier)), None)
        self.fingerprint = ""
        self._files: DiskStore | None = None
        self._adapters: Adapters | None = None

        config = self._offloading.config
        self.groups = config.kv_group_configs
        self.has_partial_hits: bool = config.supports_partial_tail
        self._dense = [g for g in self.groups if g.sliding_window_size_in_chunks is None]
        self.dram.windows = {
            key_suffix(group.group_idx): group.sliding_window_size_in_chunks
            for group in self.groups
            if group.sliding_window_size_in_chunks is not None
        }
        self.chunk_tokens: int = max(group.tokens_per_chunk for group in self.groups)
        self.chunk_bytes: int = self._region.total_size_bytes // self._region.num_chunks
        """The room that a chunk takes, whatever its group. It holds every rank's part."""
        self._checkpoint_chunks = sum(self.dram.windows.values())
        per_token = sum(Fraction(1, group.tokens_per_chunk) for group in self._dense)
        self._chunks, self._tokens = per_token.as_integer_ratio()
        room = max(0, self._region.num_chunks - self._checkpoint_chunks)
        self.dram_tokens: int = int(room / per_token) if per_token else ANY_LENGTH * bool(room)
        """The longest prefix that DRAM holds."""
        for tier in tiers:
            tier.dram_has_room, tier.max_tokens = self.dram.has_room, self.dram_tokens

    @classmethod
    def of(cls, connector: object) -> "Tiers | None":
        """None without a connector, or with one of the user's own."""
        if not isinstance(connector, OffloadingConnector):
            return None
        is_ours = isinstance(offloading.dram_policy(connector.scheduler.manager), DramOrder)
        return cls(connector) if is_ours else None

    def open(self, config: VllmConfig, kv_cache_config: KVCacheConfig) -> None:
        groups = [(g.group_idx, g.tokens_per_block, g.tokens_per_chunk) for g in self.groups]
        layout = (kv_cache_config.kv_cache_layout, self.chunk_bytes, groups)
        fingerprint = self.fingerprint = kv_fingerprint(config, layout, kv_cache_config)
        if config.lora_config is not None:
            self._adapters = Adapters()
            self._adapters.install()
        if self.peers is not None:
            region = Path(self._region.mmap_path)
            self.dram.slots = SlotTable(region, self._region.num_chunks, fingerprint)
            self.peers.store = Peers(self.dram.slots.path, fingerprint)
        if self.disk is not None:
            disk = self.disk
            self._files = disk.store = DiskStore(
                disk.directory, disk.max_bytes, fingerprint, disk.max_bytes_per_day
            )
        if self.remote is not None and self.dram.slots is not None:
            from coda.engine.tiers.remote.exchange import P2pExchange

            remote, dram = self.remote, Peers(self.dram.slots.path, fingerprint, with_own=True)
            remote.exchange = P2pExchange(
                remote.network, remote.spec, self.chunk_bytes, fingerprint, dram, self._files
            )

    def allow_reads(self, is_allowed: bool) -> None:
        offloading.allow_reads(self._offloading, is_allowed)

    def close(self) -> None:
        if self.dram.slots is not None:
            self.dram.slots.close()
        if self._adapters is not None:
            self._adapters.uninstall()

    def usage(self) -> dict[str, TierUsage]:
        """This worker's part of DRAM, and the whole of the disk that it shares."""
        usage = {"dram": TierUsage(len(self.dram.chunks) * self.chunk_bytes, self.dram_bytes)}
        if self.disk is not None and self._files is not None:
            usage["disk"] = TierUsage(self._files.used_bytes(), self.disk.max_bytes)
        return usage

    def read_dram(self, key: bytes) -> bytearray | None:
        """A copy of the chunk, if this worker's DRAM holds it."""
        if (chunk := self.dram.chunks.get(key)) is None or not chunk.is_ready:
            return None
        start = chunk.chunk_id * self.chunk_bytes
        with self._region.create_kv_memoryview() as view, view.cast("B") as rows:
            return bytearray(rows[start : start + self.chunk_bytes])

    def begin_request(self, name: str) -> None:
        """Open a request that vLLM's scheduler does not have, only to promote chunks for it."""
        self._manager.on_new_request(ReqContext(name))

    def end_request(self, name: str) -> None:
        self._manager.on_request_finished(self._context_of(name))

    def promote(self, request_id: str, positions: Mapping[bytes, int]) -> None:
        """Have these chunks read into DRAM, each from the nearest tier that holds it.

        Call it just before vLLM schedules a step, at whose end the reads begin.
        """
        context = self._context_of(request_id)
        for key, position in positions.items():
            context.set_offload_key_position(key, position)
        self.dram.on_request_access(positions, context)  # Those that are here must not make room.
        for key in positions:
            self._manager.lookup(key, context)

    def is_arriving(self, key: bytes) -> bool:
        return (chunk := self.dram.chunks.get(key)) is not None and not chunk.is_ready

    def _context_of(self, request_id: str) -> ReqContext:
        assert self.peers is not None
        return self.peers.context_of(request_id)

    @property
    def dram_bytes(self) -> int:
        return int(self._region.num_chunks * self.chunk_bytes)

    @property
    def bytes_per_token(self) -> float:
        """Of the dense groups. The sparse ones add `checkpoint_bytes` to a prefix of any length."""
        return self.chunk_bytes * self._chunks / self._tokens

    @property
    def checkpoint_bytes(self) -> int:
        return self._checkpoint_chunks * self.chunk_bytes

    def num_bytes(self, num_tokens: int) -> int:
        """That restoring this many tokens moves."""
        dense_bytes = num_tokens * self.chunk_bytes * self._chunks // self._tokens
        return num_tokens and dense_bytes + self.checkpoint_bytes

    @property
    def queued_restore_bytes(self) -> int:
        return offloading.num_chunks_being_restored(self._offloading) * self.chunk_bytes

    @property
    def queued_load_bytes(self) -> int:
        return self.disk.num_queued_reads * self.chunk_bytes if self.disk else 0

    def keys(self, block_hashes: Sequence[bytes], start: int = 0) -> list[bytes]:
        """Of the dense groups' chunks that end in `block_hashes[start:]`."""
        return [
            make_offload_key(block_hash, group.group_idx)
            for group in self._dense
            for step in [group.hashes_per_chunk]
            for block_hash in block_hashes[start // step * step + step - 1 :: step]
        ]

    def positions(self, block_hashes: Sequence[bytes], hash_tokens: int) -> dict[bytes, int]:
        """The dense groups' chunks in order, with the token at which each ends."""
        return {
            make_offload_key(block_hashes[end - 1], group.group_idx): end * hash_tokens
            for end in range(1, len(block_hashes) + 1)
            for group in self._dense
            if end % group.hashes_per_chunk == 0
        }

    def all_keys(self, block_hashes: Sequence[bytes]) -> list[bytes]:
        """Of every chunk of this context that a tier might hold, in any group."""
        return [
            make_offload_key(block_hash, group.group_idx)
            for group in self.groups
            for step in [1 if self.has_partial_hits else group.hashes_per_chunk]
            for block_hash in block_hashes[step - 1 :: step]
        ]

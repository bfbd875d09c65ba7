"""The scheduler's one handle on the tiers below the GPU."""

from collections.abc import Sequence
from pathlib import Path

from vllm.config import VllmConfig
from vllm.distributed.kv_transfer.kv_connector.v1.offloading_connector import OffloadingConnector
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.kv_offload.base import make_offload_key

from coda.engine.config import kv_fingerprint
from coda.engine.tiers.disk import DiskStore
from coda.engine.tiers.dram import DramOrder
from coda.engine.tiers.peers import Peers, SlotTable
from coda.engine.tiers.secondary import DiskTier, PeerTier


class Tiers:
    """Relies on the tiering manager's `_policy` and `_mmap_region`, and on the connector's
    `_chunks_being_loaded`. Only the scheduler's thread enters the manager, so probes take no lock.
    """

    def __init__(self, connector: OffloadingConnector) -> None:
        self._offloading = connector.scheduler
        manager = self._offloading.manager
        self.dram: DramOrder = manager.primary_tier._policy
        self._region = manager.primary_tier._mmap_region
        tiers = manager.secondary_tiers
        for tier in tiers:
            tier.dram_has_room = self.dram.has_room
        self.peers = next((tier for tier in tiers if isinstance(tier, PeerTier)), None)
        self.disk = next((tier for tier in tiers if isinstance(tier, DiskTier)), None)
        self._groups = self._offloading.config.kv_group_configs
        self.chunk_tokens: int = self._groups[0].tokens_per_chunk
        self.chunk_bytes: int = self._region.total_size_bytes // self._region.num_chunks
        self.dram_tokens: int = self._region.num_chunks * self.chunk_tokens

    @classmethod
    def of(cls, connector: object) -> "Tiers | None":
        """None without a connector, or with one of the user's own."""
        if isinstance(connector, OffloadingConnector):
            primary = getattr(connector.scheduler.manager, "primary_tier", None)
            if isinstance(getattr(primary, "_policy", None), DramOrder):
                return cls(connector)
        return None

    def open(self, config: VllmConfig, kv_cache_config: KVCacheConfig) -> None:
        groups = [(g.group_idx, g.tokens_per_block, g.tokens_per_chunk) for g in self._groups]
        layout = (kv_cache_config.kv_cache_layout, self.chunk_bytes, groups)
        fingerprint = kv_fingerprint(config, layout)
        if self.peers is not None:
            region = Path(self._region.mmap_path)
            self.dram.slots = SlotTable(region, self._region.num_chunks, fingerprint)
            self.peers.store = Peers(self.dram.slots.path, fingerprint)
        if self.disk is not None:
            self.disk.store = DiskStore(self.disk.directory, self.disk.max_bytes, fingerprint)

    def close(self) -> None:
        if self.dram.slots is not None:
            self.dram.slots.close()

    @property
    def queued_restore_bytes(self) -> int:
        return len(self._offloading._chunks_being_loaded or ()) * self.chunk_bytes

    @property
    def queued_load_bytes(self) -> int:
        return self.disk.num_queued_reads * self.chunk_bytes if self.disk else 0

    def keys(self, block_hashes: Sequence[bytes], start: int = 0) -> list[bytes]:
        """Of the chunks that end in `block_hashes[start:]`."""
        return [
            make_offload_key(block_hash, group.group_idx)
            for group in self._groups
            for step in [group.hashes_per_chunk]
            for block_hash in block_hashes[start // step * step + step - 1 :: step]
        ]

"""A model's KV cache groups, as vLLM's own managers describe them.

A dense group (full attention, MLA) needs every block of a prefix. A sparse one (a sliding window,
a Mamba state) needs only the last few, and vLLM keeps those only here and there: by default at the
end of each prompt and of each shared prefix. Such a place is a checkpoint. A request can resume
only at one.
"""

from collections import Counter
from dataclasses import dataclass, replace

from vllm.config import VllmConfig
from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.core.kv_cache_utils import make_block_hash_with_group_id
from vllm.v1.core.single_type_kv_cache_manager import (
    FullAttentionManager,
    MambaManager,
    SingleTypeKVCacheManager,
)

from coda.engine.compat import kv_groups

_MANY_BLOCKS = 1 << 24


def key_suffix(group_id: int) -> bytes:
    """What follows a block's hash in its key, on the GPU and in every tier."""
    return bytes(make_block_hash_with_group_id(b"", group_id))


@dataclass(frozen=True, slots=True)
class Group:
    manager: SingleTypeKVCacheManager
    kind: str
    suffix: bytes
    block_size: int
    is_dense: bool
    is_cached: bool
    """False for scratch, which each request builds anew."""
    max_blocks: int
    """The most blocks that one request holds at a time."""
    reads_only_the_end: bool = False

    @property
    def window(self) -> int:
        """The blocks that it needs of a long prefix. Chunked attention needs most near an end."""
        num_blocks = _MANY_BLOCKS - 1
        end = num_blocks * self.block_size
        return max(1, num_blocks - self.first_block(end, end))

    def first_block(self, position: int, num_tokens: int) -> int:
        """The first block that a request of `num_tokens` tokens needs to resume at `position`."""
        end = num_tokens if self.reads_only_the_end else position
        return max(0, int(self.manager.get_num_skipped_tokens(end))) // self.block_size

    def num_blocks(self, position: int, num_tokens: int) -> int:
        """The most blocks that such a request holds while it computes the rest."""
        if isinstance(self.manager, MambaManager):  # Its speculative states have no position.
            return self.max_blocks
        last = -(-num_tokens // self.block_size)
        return min(self.max_blocks, last - self.first_block(position, num_tokens))


class Layout:
    def __init__(
        self, config: VllmConfig, manager: KVCacheManager, knows_hybrids: bool = True
    ) -> None:
        """`knows_hybrids` is false on a vLLM whose hybrid layouts Coda cannot read."""
        coordinator, kv_config = manager.coordinator, manager.kv_cache_config
        pairs = zip(kv_config.kv_cache_groups, coordinator.single_type_managers, strict=True)
        self.groups = [(_group if knows_hybrids else _plain_group)(config, *pair) for pair in pairs]
        self.pool = manager.block_pool
        self.hash_tokens: int = self.pool.hash_block_size
        self.has_partial_hits: bool = coordinator.enable_partial_hash_hits
        """Whether a hit can end inside a block, which the request then copies."""
        self.hit_tokens: int = (
            self.hash_tokens if self.has_partial_hits else coordinator.scheduler_block_size
        )
        """Every hit is a multiple of this."""
        tensors = kv_config.kv_cache_tensors  # Each has the size of the whole allocation.
        rank_bytes = tensors[0].size // kv_config.num_blocks if tensors else 0
        self.block_bytes: int = rank_bytes * config.parallel_config.world_size

        self.obstacle: str | None = None
        """Why Coda cannot tell what this engine has cached, if it cannot."""
        if not (manager.enable_caching and any(group.is_cached for group in self.groups)):
            self.obstacle = "Prefix caching is off"
        elif not (knows_hybrids or kv_groups.is_plain(coordinator.single_type_managers)):
            self.obstacle = "Coda cannot read this model's KV layout on this vLLM"
        elif kv_config.host_group_ids:
            self.obstacle = "HiSparse keeps KV in a pool of its own"

    @property
    def is_plain(self) -> bool:
        """One dense group, hashed a block at a time."""
        return [(g.is_dense, g.block_size) for g in self.groups] == [(True, self.hash_tokens)]

    @property
    def windows(self) -> dict[bytes, int]:
        """The blocks in one checkpoint, by the suffix of each sparse group."""
        return {g.suffix: g.window for g in self.groups if g.is_cached and not g.is_dense}

    @property
    def description(self) -> str:
        counts = Counter(group.kind for group in self.groups)
        return " + ".join(f"{n} {kind}" if n > 1 else kind for kind, n in counts.items())


def _group(config: VllmConfig, group: object, manager: SingleTypeKVCacheManager) -> Group:
    kind, is_cached, max_blocks = kv_groups.describe(config, group, manager)
    return replace(
        _plain_group(config, group, manager),
        kind=kind,
        is_dense=isinstance(manager, FullAttentionManager),
        is_cached=is_cached,
        max_blocks=max_blocks,
        reads_only_the_end=kv_groups.reads_only_the_end(manager),
    )


def _plain_group(config: VllmConfig, group: object, manager: SingleTypeKVCacheManager) -> Group:
    size, suffix = manager.block_size, key_suffix(manager.kv_cache_group_id)
    max_blocks = -(-config.model_config.max_model_len // size)
    return Group(manager, "attention", suffix, size, True, True, max_blocks)

"""Tool-aware reclaim of GPU blocks: reorders vLLM's free queue just before it evicts."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import Any

from vllm.v1.core.block_pool import BlockPool
from vllm.v1.core.kv_cache_utils import KVCacheBlock
from vllm.v1.request import Request

from coda.engine.compat.patches import Patches
from coda.engine.kv.layout import key_suffix
from coda.engine.kv.sessions import Sessions
from coda.policy.reclaim import Session


class BlockReclaim:
    """Blocks are remembered by hash, never by id, so a reassigned one cannot be mistaken.

    Relies on every allocation going through the pool's `get_new_blocks`, which takes from the head
    of `free_block_queue`, where the uncached blocks come first; and on the managers passing every
    argument of `cache_full_blocks` and `cache_partial_block` by name.
    """

    def __init__(
        self, pool: BlockPool, sessions: Sessions, windows: Mapping[bytes, int] | None = None
    ) -> None:
        """`windows` are the blocks in one checkpoint, by the suffix of each sparse group."""
        self._pool, self._sessions, self._windows = pool, sessions, windows or {}
        self.ownership = sessions.track(windows)
        self._find = pool.cached_block_hash_to_block.get_one_block
        self._allocate, self._patches = pool.get_new_blocks, Patches()
        self._cache, self._cache_part = pool.cache_full_blocks, pool.cache_partial_block
        self._patches.set(pool, get_new_blocks=self._get_new_blocks)
        if windows:
            self._patches.set(
                pool,
                cache_full_blocks=self._cache_full_blocks,
                cache_partial_block=self._cache_tail,
            )

    def close(self) -> None:
        self._patches.undo()

    def claim(self, session: Session, groups: Sequence[Sequence[KVCacheBlock]]) -> None:
        """Note the blocks of a request that is about to free them."""
        blocks = groups[0]
        if len(groups) > 1:
            placed = [
                (block.block_hash_num_tokens or 0, block)
                for group in groups
                for block in group
                if block.block_hash is not None
            ]
            blocks = [block for _, block in sorted(placed, key=lambda pair: pair[0])]
        self.ownership.claim(session, (key for b in blocks if (key := b.block_hash) is not None))

    def _cache_full_blocks(self, **named: Any) -> None:
        self._cache(**named)
        blocks = named["blocks"][named["num_cached_blocks"] : named["num_full_blocks"]]
        self._claim_checkpoint(named["request"], named["kv_cache_group_id"], blocks)

    def _cache_tail(self, **named: Any) -> Any:
        key = self._cache_part(**named)
        self._claim_checkpoint(named["request"], named["kv_cache_group_id"], [named["block"]])
        return key

    def _claim_checkpoint(self, request: Request, group: int, blocks: list[KVCacheBlock]) -> None:
        """A request frees its checkpoint while it decodes, long before `claim` is called. LRU
        would evict it first, which would make the session's other blocks useless.
        """
        guard = self._sessions.guard
        if key_suffix(group) in self._windows and guard.is_sound:
            with guard:
                if session := self._sessions.owner_of(request.request_id):
                    self.claim(session, [blocks])

    def _get_new_blocks(self, num_blocks: int) -> list[KVCacheBlock]:
        if self._sessions.guard.is_sound and num_blocks <= self._pool.get_num_free_blocks():
            with self._sessions.guard:
                self._reorder(num_blocks)
        blocks: list[KVCacheBlock] = self._allocate(num_blocks)
        return blocks

    def _reorder(self, num_blocks: int) -> None:
        due = {
            key: b for b in islice(self._free(), num_blocks) if (key := b.block_hash) is not None
        }
        if not due:
            return
        victims, spared = self.ownership.choose(
            len(due), due, self._is_free, self._sessions.now_ms(), running_are_pinned=True
        )
        queue, guard = self._pool.free_block_queue, self._sessions.guard
        if guard.is_observing:
            guard.observed.update(evictions=len(due), evictions_changed=len(due.keys() - victims))
        else:
            for key in spared:
                queue.remove(due[key])
                queue.append(due[key])
            self._pool.deprioritize_blocks([due.get(key) or self._find(key) for key in victims])
        for block in islice(self._free(), num_blocks):
            self.ownership.forget(block.block_hash)

    def _is_free(self, key: bytes) -> bool:
        block = self._find(key)
        return block is not None and block.ref_cnt == 0 and block.block_hash == key

    def _free(self) -> Iterator[KVCacheBlock]:
        queue = self._pool.free_block_queue
        block = queue.fake_free_list_head.next_free_block
        while block is not queue.fake_free_list_tail:
            yield block
            block = block.next_free_block

"""Tool-aware reclaim of GPU blocks: reorders vLLM's free queue just before it evicts."""

from collections.abc import Iterator, Sequence
from itertools import islice

from vllm.v1.core.block_pool import BlockPool
from vllm.v1.core.kv_cache_utils import KVCacheBlock

from coda.engine.sessions import Sessions
from coda.policy.reclaim import Session


class BlockReclaim:
    """Blocks are remembered by hash, never by id, so a reassigned one cannot be mistaken.

    Relies on every allocation going through the pool's `get_new_blocks`, which takes from the head
    of `free_block_queue`, where the uncached blocks come first.
    """

    def __init__(self, pool: BlockPool, sessions: Sessions) -> None:
        self._pool, self._sessions = pool, sessions
        self.ownership = sessions.track()
        self._find = pool.cached_block_hash_to_block.get_one_block
        self._allocate, pool.get_new_blocks = pool.get_new_blocks, self._get_new_blocks

    def claim(self, session: Session, groups: Sequence[Sequence[KVCacheBlock]]) -> None:
        """Note the blocks of a request that is about to free them."""
        blocks = groups[0]
        if len(groups) > 1:
            placed = [((i + 1) / len(group), b) for group in groups for i, b in enumerate(group)]
            blocks = [block for _, block in sorted(placed, key=lambda pair: pair[0])]
        self.ownership.claim(session, (key for b in blocks if (key := b.block_hash) is not None))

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
        queue = self._pool.free_block_queue
        for key in spared:
            queue.remove(due[key])
            queue.append(due[key])
        self._pool.deprioritize_blocks(due.get(key) or self._find(key) for key in victims)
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

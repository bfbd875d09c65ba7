"""The DRAM tier's order of eviction, and what it tells the host's other workers."""

from collections.abc import Iterable, Mapping

from vllm.v1.kv_offload.base import ReqContext
from vllm.v1.kv_offload.cpu.policies.base import ChunkStatus
from vllm.v1.kv_offload.cpu.policies.lru import LRUCachePolicy

from coda.engine.compat import offloading
from coda.engine.kv.sessions import Sessions
from coda.engine.tiers.peers import SlotTable
from coda.policy.reclaim import Ownership


class DramOrder(LRUCachePolicy):
    """vLLM's LRU, until `set_sessions` is called. From then on it evicts by session."""

    slots: SlotTable | None = None
    windows: Mapping[bytes, int] | None = None
    """The chunks in one checkpoint, by the suffix of each sparse group."""
    _by_session: tuple[Sessions, Ownership] | None = None

    def has_room(self) -> bool:
        """False while transfers pin every chunk."""
        return bool(offloading.evictable(self)) or len(self.chunks) < self.cache_capacity

    def set_sessions(self, sessions: Sessions | None) -> None:
        self._by_session = None if sessions is None else (sessions, sessions.track(self.windows))

    def on_request_access(self, keys: Iterable[bytes], req_context: ReqContext) -> None:
        keys = list(keys)
        super().on_request_access(keys, req_context)
        self._claim([key for key in keys if key in self.chunks], req_context)

    def insert(self, key: bytes, chunk: ChunkStatus, req_context: ReqContext) -> None:
        super().insert(key, chunk, req_context)
        self._claim([key], req_context)

    def mark_evictable(self, key: bytes) -> None:
        """The first such call for a chunk says that it has been written."""
        super().mark_evictable(key)
        if self.slots is not None:
            self.slots.publish(self.chunks[key].chunk_id, key)

    def remove(self, key: bytes) -> None:
        self._forget(key, self.chunks[key])
        super().remove(key)

    def clear(self) -> None:
        if self.slots is not None:
            self.slots.withdraw(slice(None))
        if self._by_session:
            with self._by_session[0].guard:
                self._by_session[1].clear()
        super().clear()

    def evict(self, n: int, protected: set[bytes]) -> list[tuple[bytes, ChunkStatus]] | None:
        if victims := self._choose(n, protected):
            evicted = [(key, self.chunks[key]) for key in victims]
            for key in victims:
                self.remove(key)
            return evicted
        by_lru: list[tuple[bytes, ChunkStatus]] | None = super().evict(n, protected)
        for key, chunk in by_lru or ():
            self._forget(key, chunk)
        return by_lru

    def _choose(self, n: int, protected: set[bytes]) -> list[bytes] | None:
        if self._by_session is None or not self._by_session[0].guard.is_sound:
            return None
        sessions, ownership = self._by_session
        with sessions.guard:
            evictable = offloading.evictable(self)
            victims, spared = ownership.choose(
                n,
                lru=(key for key in offloading.evictable_in_order(self) if key not in protected),
                evictable=lambda key: key in evictable and key not in protected,
                now_ms=sessions.now_ms(),
                running_are_pinned=False,
            )
            if len(victims) == n:
                offloading.mark_used(self, spared)
                return victims
        return None

    def _claim(self, keys: list[bytes], req_context: ReqContext) -> None:
        if self._by_session and self._by_session[0].guard.is_sound:
            sessions, ownership = self._by_session
            with sessions.guard:
                if session := sessions.of(req_context.req_id):
                    ownership.claim(session, keys)

    def _forget(self, key: bytes, chunk: ChunkStatus) -> None:
        if self.slots is not None:
            self.slots.withdraw(chunk.chunk_id)
        if self._by_session and self._by_session[0].guard.is_sound:
            with self._by_session[0].guard:
                self._by_session[1].forget(key)

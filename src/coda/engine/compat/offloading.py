"""The private parts of vLLM's offloading connector and of its DRAM tier.

Only the scheduler's thread enters the tiering manager, so none of these takes its lock.
"""

from collections.abc import Collection, Iterable, Iterator
from typing import Any


def dram_policy(manager: Any) -> Any:
    """The tier's `CachePolicy`, or None if the manager is not a tiering one."""
    return manager.primary_tier._policy if hasattr(manager, "primary_tier") else None


def dram_region(manager: Any) -> Any:
    return manager.primary_tier._mmap_region


def num_chunks_being_restored(connector_scheduler: Any) -> int:
    return len(connector_scheduler._chunks_being_loaded or ())


def canonical_caches(connector_worker: Any) -> Any:
    """The GPU's KV tensors, in the order in which a chunk holds their pages."""
    return connector_worker._kv_caches


def evictable(lru: Any) -> Collection[bytes]:
    """The keys that no transfer pins."""
    keys: Collection[bytes] = lru._evictable
    return keys


def evictable_in_order(lru: Any) -> Iterator[bytes]:
    """The least recently used first."""
    return (key for _, key in lru._iter_evictable())


def mark_used(lru: Any, keys: Iterable[bytes]) -> None:
    lru._update_recency(keys)


def allow_reads(connector_scheduler: Any, is_allowed: bool) -> None:
    from vllm.v1.kv_offload.config import OffloadAccessMode

    mode = OffloadAccessMode.READWRITE if is_allowed else OffloadAccessMode.WRITE
    connector_scheduler.access_mode = mode


def tier_request_context(**fields: Any) -> Any:
    """What a tier below DRAM asks of a new request's chunks."""
    from vllm.v1.kv_offload.tiering.base import SecondaryTierRequestContext

    return SecondaryTierRequestContext(**fields)

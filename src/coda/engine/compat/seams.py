"""The private parts of vLLM that Coda relies on, and whether the installed vLLM has them.

Run as a module, it prints what each seam lacks as JSON.
"""

import inspect
import json
from pkgutil import resolve_name
from typing import Any

_CORE = "vllm.v1.core"
_OFFLOAD = "vllm.v1.kv_offload"
_CONNECTOR = "vllm.distributed.kv_transfer.kv_connector.v1"

SEAMS: dict[str, dict[str, str]] = {
    "scheduler": {
        "coda.engine.scheduler": "CodaScheduler",
        f"{_CORE}.sched.scheduler:Scheduler": "_next_waiting_queue _free_request _preempt_request "
        "_inflight_prefill_reserved_blocks _parked_reservations _spec_decode_step_blocks waiting "
        "kv_holding_waiting deferred_waiting cache_aware_window cache_aware_threshold "
        "deferred_frees requires_kv_delivery pause_state",
        f"{_CORE}.sched.request_queue:RequestQueue": "peek_request remove_request prepend_request",
        "vllm.v1.request:Request": "session_id block_hashes get_max_cache_hit_length priority "
        "resumable skip_reading_external_kv",
    },
    "block pool": {
        "coda.engine.kv.reclaim": "BlockReclaim",
        f"{_CORE}.block_pool:BlockPool": "get_new_blocks deprioritize_blocks free_block_queue "
        "cached_block_hash_to_block cache_full_blocks cache_partial_block",
        f"{_CORE}.kv_cache_utils:FreeKVCacheBlockQueue": "fake_free_list_head remove append",
        f"{_CORE}.kv_cache_manager:KVCacheManager": "coordinator watermark_blocks get_blocks",
    },
    "KV tiers": {
        "coda.engine.tiers.spec": "CodaTieringSpec",
        "coda.engine.tiers.stack": "Tiers",
        f"{_CONNECTOR}.offloading.scheduler:OffloadingConnectorScheduler": "manager access_mode "
        "_chunks_being_loaded",
        f"{_OFFLOAD}.tiering.manager:TieringOffloadingManager": "primary_tier secondary_tiers "
        "_req_state _flush_pending_cascades _cascade_existing_chunks_to_request_level_tiers",
        f"{_OFFLOAD}.cpu.policies.lru:LRUCachePolicy": "_evictable _iter_evictable _update_recency",
        f"{_OFFLOAD}.cpu.shared_offload_region:SharedOffloadRegion": "mmap_path num_chunks",
    },
    "LoRA adapters": {
        "coda.engine.kv.adapters": "Adapters",
        f"{_CORE}.kv_cache_utils": "_gen_lora_extra_hash_keys",
        "vllm.v1.engine.core:EngineCore": "add_lora",
    },
    "telemetry": {
        "coda.engine.control.front": "WorkerFront",
        "vllm.v1.engine.core_client:AsyncMPClient": "call_utility_async",
        "vllm.v1.engine.core:EngineCore": "scheduler model_executor",
    },
    "attention": {
        "coda.engine.attention.gpu_worker": "GpuWorker",
        "vllm.v1.attention.backends.registry": "register_backend",
        "vllm.v1.attention.backend:CommonAttentionMetadata": "seq_lens_cpu_upper_bound",
        "vllm.v1.attention.backend:AttentionMetadataBuilder": "get_cudagraph_support build",
    },
}
"""For each seam: Coda's modules, which must import, and the members of vLLM's that they use."""


def faults() -> dict[str, list[str]]:
    """By seam. A seam that is whole has none."""
    return {
        seam: [fault for path, names in parts.items() for fault in _missing(path, names.split())]
        for seam, parts in SEAMS.items()
    }


def _missing(path: str, names: list[str]) -> list[str]:
    try:
        owner = resolve_name(path if ":" in path else f"{path}:")
    except Exception as error:
        return [f"{path} cannot be loaded ({type(error).__name__}: {error})"]
    return [f"{path} has no {name}" for name in names if not _has(owner, name)]


def _has(owner: Any, name: str) -> bool:
    """An instance's attribute counts if a constructor names it."""
    if hasattr(owner, name) or name in getattr(owner, "__dataclass_fields__", ()):
        return True
    constructors = (inspect.unwrap(kind.__init__) for kind in getattr(owner, "__mro__", ()))
    return any(name in init.__code__.co_names for init in constructors if inspect.isfunction(init))


if __name__ == "__main__":
    print(json.dumps(faults()))

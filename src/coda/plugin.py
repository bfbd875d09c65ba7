"""The names that vLLM's flags refer to. Users keep them in their manifests, so they never change.

Each is resolved when vLLM asks for it. Where a part of Coda is off on this release of vLLM
(see `engine/compat/support.py`), the name stands for vLLM's own part.
"""

import fcntl
import os
import sys
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pkgutil import resolve_name
from typing import Any

from coda.engine.compat import speculation, store_order, support
from coda.engine.log import logger
from coda.engine.start import additions
from coda.errors import UserError
from coda.fleet import shared_memory

_CLASSES = {
    "Front": (
        "telemetry",
        "coda.engine.control.front:WorkerFront",
        "coda.engine.control.keys:Bare",
    ),
    "DramOrder": (
        "dram",
        "coda.engine.tiers.dram:DramOrder",
        "vllm.v1.kv_offload.cpu.policies.lru:LRUCachePolicy",
    ),
    # vLLM asks these for their metrics even while their part is off and `Tiers` leaves them out.
    "PeerTier": ("dram", "coda.engine.tiers.secondary:PeerTier", None),
    "DiskTier": ("dram", "coda.engine.tiers.secondary:DiskTier", None),
    "RemoteTier": ("dram", "coda.engine.tiers.remote.tier:RemoteTier", None),
}
"""The part that each belongs to, our class, and what stands in while that part is off."""


def __getattr__(name: str) -> Any:
    if build := {"Worker": _worker_class, "Tiers": _tiers_class}.get(name):
        return build(frozenset(support.off()))
    if name in _CLASSES:
        part, ours, stand_in = _CLASSES[name]
        if path := stand_in if part in support.off() else ours:
            return resolve_name(path)
    raise AttributeError(name)


def Scheduler(vllm_config: Any, **kwargs: Any) -> Any:
    """A function, because only by now has vLLM decided on asynchronous scheduling."""
    off = support.off()
    if "dram" in off and vllm_config.parallel_config.worker_cls == additions.WORKER:
        _drop_tiers(vllm_config)
    if _has_tiers(vllm_config) and (why := _tier_risk(vllm_config, kwargs["kv_cache_config"], off)):
        _store_nothing(vllm_config)
        off = {"dram": why, **off}
    if "scheduler" in off:
        logger.warning("%s: serving as stock vLLM.", off["scheduler"])
        vllm_config.scheduler_config.scheduler_cls = None
        return vllm_config.scheduler_config.get_scheduler_cls()(vllm_config=vllm_config, **kwargs)
    from coda.engine.kv.shrink import shrink_pool
    from coda.engine.scheduler import create

    for line in support.describe(off):
        logger.warning("%s", line)
    scheduler = create(vllm_config, off, **kwargs)
    if num_tokens := os.environ.get(additions.CHECK_TOKENS_VARIABLE):
        shrink_pool(scheduler, int(num_tokens))
    return scheduler


def _tier_risk(config: Any, kv_cache_config: Any, off: dict[str, str]) -> str | None:
    """Why the tiers might return wrong KV for this model."""
    needs_order = store_order.is_needed(kv_cache_config)
    if "hybrid" in off and (needs_order or len(kv_cache_config.kv_cache_groups) > 1):
        return "this is a hybrid model, and the part `hybrid` is off"
    if "lora" in off and config.lora_config:
        return "--enable-lora is given, and the part `lora` is off"
    return store_order.obstacle(config) if needs_order else None


@cache
def _worker_class(off: frozenset[str]) -> Any:
    platform = resolve_name("vllm.platforms:current_platform")
    if type(platform).__module__.startswith("coda."):
        path = "coda.engine.cpu.worker:CodaCpuWorker"
    elif platform.is_cuda() and "attention" not in off:
        path = "coda.engine.attention.gpu_worker:GpuWorker"
    elif platform.is_cuda_alike():
        path = "vllm.v1.worker.gpu_worker:Worker"
    else:
        raise UserError(f"Coda has no worker for this device. Leave out {additions.WORKER}.")
    bases: Any = [resolve_name(path)]
    if path.endswith(":GpuWorker") and "drafts" not in off:
        bases.append(resolve_name("coda.engine.drafts.backend:TunedWorker"))

    class Worker(*bases):  # type: ignore[misc]
        def __init__(self, vllm_config: Any, *args: Any, **kwargs: Any) -> None:
            if "scheduler" not in off:
                _refuse_conflicts(vllm_config)
            if "dram" in off:
                _drop_tiers(vllm_config)
            else:
                store_order.install()  # vLLM's own --kv-offloading-size needs it too.
            if (drafter := vllm_config.speculative_config) and drafter.method == "suffix":
                if "drafts" in off:  # Without scopes, no response may be kept for other requests.
                    drafter.suffix_decoding_max_cached_requests = 0
                else:
                    speculation.keep_scopes_apart()
            super().__init__(vllm_config, *args, **kwargs)

    return Worker


@cache
def _tiers_class(off: frozenset[str]) -> Any:
    if "dram" in off:
        return resolve_name("vllm.v1.kv_offload.cpu.spec:CPUOffloadingSpec")
    base: Any = resolve_name("coda.engine.tiers.spec:CodaTieringSpec")

    class Tiers(base):
        def __init__(self, config: Any) -> None:
            name = f"coda-{config.engine_id.removeprefix('coda-')}"
            _hold(name)
            lower = [] if "disk" in off else config.extra_config.get("secondary_tiers", [])
            lower = [
                tier for tier in lower if not (tier["type"] == "RemoteTier" and "remote" in off)
            ]
            extra = {**config.extra_config, "secondary_tiers": lower}
            super().__init__(replace(config, engine_id=name, extra_config=extra))

    return Tiers


def _hold(engine_id: str) -> None:
    """Remove the shared memory of killed workers, and keep others from removing this one's for as
    long as this process lives. Where `coda worker` started it, that holds the lock already.
    """
    shared_memory.sweep()
    path = shared_memory.FOLDER / f"{shared_memory.PREFIX}{engine_id}.lock"
    lock = os.open(path, os.O_RDONLY | os.O_CREAT | os.O_NOFOLLOW, 0o600)
    with suppress(BlockingIOError):
        return fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    os.close(lock)


def _has_tiers(config: Any) -> bool:
    transfer = config.kv_transfer_config
    extra = transfer.kv_connector_extra_config if transfer else {}
    return bool(extra.get("spec_module_path") == additions.PLUGIN)


def _drop_tiers(config: Any) -> None:
    if _has_tiers(config):
        config.kv_transfer_config = None


def _store_nothing(config: Any) -> None:
    """The worker processes have their half of the connector by now, and each step must bring it
    instructions. So the scheduler gets vLLM's own DRAM tier, with a threshold that no chunk meets.
    """
    config.kv_transfer_config.kv_connector_extra_config.update(
        spec_name="CPUOffloadingSpec", eviction_policy="lru", store_threshold=sys.maxsize
    )


def _refuse_conflicts(config: Any) -> None:
    """Before the weights load. `coda flags` cannot know of flags that it was not shown."""
    parallel = config.parallel_config
    # vLLM runs the ranks of a dense model as separate engines, each of which sees a size of 1.
    is_one_of_several = parallel.data_parallel_size > 1 or parallel.data_parallel_index > 0
    if is_one_of_several and not parallel.data_parallel_external_lb:
        raise UserError(additions.DATA_PARALLEL_REFUSAL)
    if _has_tiers(config) and config.scheduler_config.scheduler_cls != additions.SCHEDULER:
        raise UserError(
            "Coda's tiers need Coda's scheduler. Leave out your --scheduler-cls, or Coda's flags."
        )

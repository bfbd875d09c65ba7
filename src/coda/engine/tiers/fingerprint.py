"""Which engines may share stored KV."""

import hashlib
import uuid
from importlib.metadata import version
from pathlib import Path

from vllm.config import VllmConfig
from vllm.platforms import current_platform
from vllm.v1.kv_cache_interface import KVCacheConfig

from coda.engine.compat import kv_groups, store_order
from coda.engine.config import HUB_SNAPSHOT, model_identity, worker_settings
from coda.settings import Attention


def kv_fingerprint(config: VllmConfig, layout: object, kv: KVCacheConfig | None = None) -> str:
    """Equal only for engines that compute the same KV and lay it out in the same bytes.

    Stored chunks are named by it, so any change to `facts` orphans what users have on disk.
    """
    model, parallel = config.model_config, config.parallel_config
    attention, cache = config.attention_config, config.cache_config
    # Coda's suffix drafts store no KV of their own, so they leave the stored chunks usable.
    settings = worker_settings(config)
    drafter = None if settings.drafter == "suffix" else config.speculative_config
    facts = {
        **model_identity(config),
        "weights": _weights(config),
        "hf_config": model.hf_config.to_json_string(use_diff=False),
        "quantization_config": (model.quantization_config, cache.kv_cache_dtype_skip_layers),
        # LongRoPE rotates every key differently once the window passes the original one.
        "window": "longrope" in model.hf_config.to_json_string() and model.max_model_len,
        "layout": layout,
        # The backend orders a block's bytes. Unless it is named, vLLM picks it by the device.
        "backend": (attention.backend, attention.backend_per_kind, version("vllm")),
        "parallelism": (
            parallel.tensor_parallel_size,
            parallel.pipeline_parallel_size,
            parallel.decode_context_parallel_size,
            parallel.prefill_context_parallel_size,
        ),
        "draft": drafter and drafter.model,
        "device": current_platform.get_device_name(),
        # Which adapter it is goes into the block hashes: see `kv/adapters.py`.
        "adapters": config.lora_config and str(config.lora_config.lora_dtype),
    }
    is_tuned = settings.drafter and settings.policy.tuned_backend and current_platform.is_cuda()
    if is_tuned and settings.policy.attention is Attention.WHOLE:
        facts["tuned_backend"] = True  # FlashInfer may serve in the place of vLLM's own choice.
    if kv is not None and kv.has_mamba_layers:
        facts["states"] = kv_groups.state_specs(kv)
    if kv is not None and store_order.is_needed(kv):
        # Workers without this mend stored blank chunks for these models, with valid checksums.
        facts["stores"] = "flushed before blocks are reused"
    return hashlib.sha256(repr(facts).encode()).hexdigest()


def _weights(config: VllmConfig) -> object:
    """Changes when the weights do, also under one name and revision."""
    model, load = config.model_config, config.load_config
    if load.load_format == "dummy":
        return "dummy", model.seed
    if snapshot := HUB_SNAPSHOT.search(model.model):
        return snapshot[2]
    local = Path(model.model)
    if local.exists():
        files = sorted(local.iterdir()) if local.is_dir() else [local]
        stats = [(file.name, file.stat()) for file in files if file.is_file()]
        return [(name, stat.st_size, stat.st_mtime_ns) for name, stat in stats]
    # vLLM has resolved the revision to a commit. Weights of unknown origin are never reused.
    return getattr(model.revision, "resolved", None) or uuid.uuid4().hex

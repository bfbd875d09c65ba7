"""What Coda reads from vLLM's configuration: its own settings, the profile, the KV fingerprint."""

import hashlib
import os
import platform
import re
import uuid
from importlib.metadata import version
from pathlib import Path

from vllm.config import VllmConfig
from vllm.platforms import current_platform
from vllm.v1.kv_cache_interface import KVCacheConfig, MambaSpec

from coda.costs import profile as profiles
from coda.costs.profile import Profile
from coda.engine.start.additions import read_settings
from coda.errors import UserError
from coda.settings import Policy, WorkerSettings, home

_HUB_SNAPSHOT = re.compile(r"/models--([^/]+)/snapshots/([0-9a-f]{40})/?$")
"""What vLLM puts in place of a model's name when the hub is offline."""


def worker_settings(config: VllmConfig) -> WorkerSettings:
    """An engine that Coda did not start behaves as stock vLLM."""
    extra = config.additional_config
    if not isinstance(extra, dict) or "coda" not in extra:
        return WorkerSettings(policy=Policy(), preset="vllm")
    return read_settings(extra["coda"])


def configuration(config: VllmConfig) -> dict[str, str]:
    """All that a profile depends on. It reads the same at every stage of start-up."""
    cache, parallel = config.cache_config, config.parallel_config
    facts = {
        **_model_identity(config),
        "block_size": cache.block_size if cache.user_specified_block_size else "auto",
        "max_num_batched_tokens": config.scheduler_config.max_num_batched_tokens,
        "parallelism": f"tp{parallel.tensor_parallel_size} pp{parallel.pipeline_parallel_size}",
        "device": _device_name(),
        "vllm": version("vllm"),
    }
    return {name: str(value) for name, value in facts.items()}


def profile_path(config: VllmConfig) -> Path:
    if chosen := worker_settings(config).profile_path:
        return Path(chosen)
    return profiles.stored_path(home() / "profiles", configuration(config))


def load_profile(config: VllmConfig) -> Profile | None:
    """This configuration's profile, if it has one. A damaged or foreign one is an error."""
    settings, path = worker_settings(config), profile_path(config)
    if not (settings.use_profile and (settings.profile_path or path.exists())):
        return None
    profile = profiles.read(path)
    if differences := profile.differences(configuration(config)):
        raise UserError(
            f"The profile {path} is of another configuration: {'; '.join(differences)}. "
            "Run `coda profile` with the flags that you serve with."
        )
    return profile


def kv_fingerprint(config: VllmConfig, layout: object, kv: KVCacheConfig | None = None) -> str:
    """Equal only for engines that compute the same KV and lay it out in the same bytes."""
    model, parallel = config.model_config, config.parallel_config
    attention, cache = config.attention_config, config.cache_config
    facts = {
        **_model_identity(config),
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
        "draft": config.speculative_config and config.speculative_config.model,
        "device": current_platform.get_device_name(),
        # Which adapter it is goes into the block hashes: see `adapters.py`.
        "adapters": config.lora_config and str(config.lora_config.lora_dtype),
    }
    if kv is not None and kv.has_mamba_layers:
        specs = [spec for group in kv.kv_cache_groups for spec in group.distinct_specs]
        facts["states"] = [(s.shapes, s.dtypes) for s in specs if isinstance(s, MambaSpec)]
    return hashlib.sha256(repr(facts).encode()).hexdigest()


def num_threads() -> int:
    """That the CPU platform computes with."""
    cores, asked = len(os.sched_getaffinity(0)), os.environ.get("OMP_NUM_THREADS", "")
    return min(cores, int(asked)) if asked.isdecimal() and int(asked) else cores


def _model_identity(config: VllmConfig) -> dict[str, object]:
    model = config.model_config
    name = str(Path(model.model).resolve()) if Path(model.model).exists() else model.model
    if snapshot := _HUB_SNAPSHOT.search(model.model):
        name = snapshot[1].replace("--", "/")
    return {
        "model": name,
        "revision": str(model.revision or "main"),
        "dtype": model.dtype,
        "quantization": model.quantization or "none",
        "kv_cache_dtype": config.cache_config.cache_dtype,
    }


def _weights(config: VllmConfig) -> object:
    """Changes when the weights do, also under one name and revision."""
    model, load = config.model_config, config.load_config
    if load.load_format == "dummy":
        return "dummy", model.seed
    if snapshot := _HUB_SNAPSHOT.search(model.model):
        return snapshot[2]
    local = Path(model.model)
    if local.exists():
        files = sorted(local.iterdir()) if local.is_dir() else [local]
        stats = [(file.name, file.stat()) for file in files if file.is_file()]
        return [(name, stat.st_size, stat.st_mtime_ns) for name, stat in stats]
    # vLLM has resolved the revision to a commit. Weights of unknown origin are never reused.
    return getattr(model.revision, "resolved", None) or uuid.uuid4().hex


def _device_name() -> str:
    if not current_platform.is_cpu():
        return str(current_platform.get_device_name())
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return f"{next(names, platform.machine())}, {num_threads()} threads"

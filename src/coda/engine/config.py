"""What Coda reads from vLLM's configuration: its own settings and the profile."""

import os
import platform
import re
from importlib.metadata import version
from pathlib import Path

from vllm.config import VllmConfig
from vllm.platforms import current_platform

from coda.costs import profile as profiles
from coda.costs.profile import Profile
from coda.engine.start.additions import read_settings
from coda.errors import UserError
from coda.settings import Policy, WorkerSettings, home

HUB_SNAPSHOT = re.compile(r"/models--([^/]+)/snapshots/([0-9a-f]{40})/?$")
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
        **model_identity(config),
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


def num_threads() -> int:
    """That the CPU platform computes with."""
    cores, asked = len(os.sched_getaffinity(0)), os.environ.get("OMP_NUM_THREADS", "")
    return min(cores, int(asked)) if asked.isdecimal() and int(asked) else cores


def model_identity(config: VllmConfig) -> dict[str, object]:
    model = config.model_config
    name = str(Path(model.model).resolve()) if Path(model.model).exists() else model.model
    if snapshot := HUB_SNAPSHOT.search(model.model):
        name = snapshot[1].replace("--", "/")
    return {
        "model": name,
        "revision": str(model.revision or "main"),
        "dtype": model.dtype,
        "quantization": model.quantization or "none",
        "kv_cache_dtype": config.cache_config.cache_dtype,
    }


def _device_name() -> str:
    if not current_platform.is_cpu():
        return str(current_platform.get_device_name())
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return f"{next(names, platform.machine())}, {num_threads()} threads"

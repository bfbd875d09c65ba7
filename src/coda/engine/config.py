"""What Coda reads from vLLM's configuration: its own settings and the profile."""

import os
import platform
import re
from importlib.metadata import version
from pathlib import Path

from vllm import envs
from vllm.config import CUDAGraphMode, VllmConfig
from vllm.platforms import current_platform

from coda.costs import profile as profiles
from coda.costs.profile import Profile
from coda.engine.log import logger
from coda.engine.start.additions import read_settings
from coda.errors import UserError
from coda.settings import Policy, WorkerSettings, home

HUB_SNAPSHOT = re.compile(r"/models--([^/]+)/snapshots/([0-9a-f]{40})/?$")
"""What vLLM puts in place of a model's name when the hub is offline."""
_graph_modes: dict[str, CUDAGraphMode] = {}
_profiles: dict[tuple[str, str | None], Profile | None] = {}


def worker_settings(config: VllmConfig) -> WorkerSettings:
    """An engine that Coda did not start behaves as stock vLLM."""
    extra = config.additional_config
    if not isinstance(extra, dict) or "coda" not in extra:
        return WorkerSettings(policy=Policy(), preset="vllm")
    return read_settings(extra["coda"])


def configuration(config: VllmConfig) -> dict[str, str]:
    """The facts that a profile is valid for. They are the same at every stage of start-up."""
    cache, parallel = config.cache_config, config.parallel_config
    facts = {
        **model_identity(config),
        "block_size": cache.block_size if cache.user_specified_block_size else "auto",
        "max_num_batched_tokens": config.scheduler_config.max_num_batched_tokens,
        "parallelism": f"tp{parallel.tensor_parallel_size} pp{parallel.pipeline_parallel_size}",
        "device": _device_name(),
        "vllm": version("vllm"),
        **_departures(config),
    }
    return {name: str(value) for name, value in facts.items()}


def requested_graph_mode(config: VllmConfig) -> CUDAGraphMode:
    """The CUDA graph mode as of the first call, before an attention backend narrows it."""
    return _graph_modes.setdefault(config.instance_id, config.compilation_config.cudagraph_mode)


def profile_path(config: VllmConfig) -> Path:
    """The file that the settings name, or else the stored one of the latest version."""
    if chosen := worker_settings(config).profile_path:
        return Path(chosen)
    stored = [
        profiles.stored_path(home() / "profiles", configuration(config), number)
        for number in range(profiles.VERSION, 0, -1)
    ]
    return next(filter(Path.exists, stored), stored[0])


def load_profile(config: VllmConfig) -> Profile | None:
    """This engine's profile, if any. It is read once, so all of Coda's parts see the same one."""
    settings = worker_settings(config)
    if (key := (config.instance_id, settings.profile_path)) not in _profiles:
        path = profile_path(config)
        is_there = settings.use_profile and (settings.profile_path or path.exists())
        _profiles[key] = _read_profile(path, config) if is_there else None
    return _profiles[key]


def _read_profile(path: Path, config: VllmConfig) -> Profile:
    """A damaged profile, or one of another configuration, is an error."""
    profile, wanted = profiles.read(path), configuration(config)
    if profile.version == 1 and (unrecorded := _departures(config)):
        wanted = {name: value for name, value in wanted.items() if name not in unrecorded}
        logger.warning(
            f"The profile {path} is too old to record {', '.join(unrecorded)}. It is used because "
            "--profile names it. Run `coda profile` again unless it was measured with these flags."
        )
    if differences := profile.differences(wanted):
        raise UserError(
            f"The profile {path} is of another configuration: {'; '.join(differences)}. "
            "Run `coda profile` with the flags that you serve with."
        )
    return profile


def _departures(config: VllmConfig) -> dict[str, object]:
    """Settings that change a step's time, where they are not vLLM's default.

    Leaving the defaults out keeps the configuration equal to that of a version 1 profile.
    """
    model, parallel = config.model_config, config.parallel_config
    # A profile times plain steps, and holds for whichever drafter Coda then adds.
    draft = None if worker_settings(config).drafter else config.speculative_config
    attention, graphs = config.attention_config, requested_graph_mode(config)
    on_gpu = not current_platform.is_cpu()
    decode_size = parallel.decode_context_parallel_size
    prefill_size = parallel.prefill_context_parallel_size
    facts = {
        "speculation": draft
        and f"{draft.method} with {draft.model}, {draft.num_speculative_tokens} tokens",
        "attention_backend": attention.backend and attention.backend.name,
        "attention_backends": sorted((k, b.name) for k, b in attention.backend_per_kind.items()),
        "flash_attn_version": attention.flash_attn_version,
        "moe_backend": config.kernel_config.moe_backend.removeprefix("auto"),
        "enforce_eager": model.enforce_eager,
        "cudagraph_mode": on_gpu and graphs != CUDAGraphMode.FULL_AND_PIECEWISE and graphs.name,
        "async_scheduling": on_gpu and not config.scheduler_config.async_scheduling and "off",
        "expert_parallel": parallel.enable_expert_parallel,
        "context_parallel": decode_size * prefill_size > 1 and f"{decode_size}, {prefill_size}",
        "lora": config.lora_config is not None,
        "batch_invariant": envs.VLLM_BATCH_INVARIANT,
        "cpu_offload_gb": config.offload_config.uva.cpu_offload_gb,
        "hf_overrides": isinstance(model.hf_overrides, dict) and model.hf_overrides,
    }
    return {name: value for name, value in facts.items() if value}


def num_threads() -> int:
    """The number of threads that the CPU platform computes with."""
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

"""What Coda adds to vLLM's flags, and what gives way beside the user's own. Imports no vLLM.

`coda flags` prints these, and users keep them in their manifests: a later Coda must read them.
"""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import msgspec

from coda import wire
from coda.engine.log import logger
from coda.errors import UserError
from coda.settings import DEFAULT_PRESET, Attention, WorkerSettings, preset

PLUGIN = "coda.plugin"
SCHEDULER, WORKER, FRONT = f"{PLUGIN}.Scheduler", f"{PLUGIN}.Worker", f"{PLUGIN}.Front"
SETTINGS_VERSION = 1
CHECK_TOKENS_VARIABLE = "CODA_CHECK_CONTEXT_TOKENS"
"""Set by checks only: the worker keeps KV memory for little more than one such context."""
CHECK_DRAFTS_VARIABLE = "CODA_CHECK_DRAFTS"
"""Set by the doctor for its audit of stored KV: the settings of speculation, as JSON."""
POLLED_PATHS = ",".join(("/health", "/metrics", wire.SNAPSHOT_PATH, wire.ROUND_ENDS_PATH))
DATA_PARALLEL_REFUSAL = (
    "vLLM's own balancer ignores sessions, so a session would not stay on its data-parallel rank. "
    "Give each rank a port (--data-parallel-rank) behind `coda gateway`, or use "
    "`coda serve --workers N`."
)


@dataclass(frozen=True, slots=True)
class TierSizes:
    engine_id: str | None
    """Names this worker's files in shared memory. None: vLLM makes a name up at each start."""
    dram_bytes: int
    disk: Path | None = None
    disk_bytes: int = 0
    disk_bytes_per_day: int = 0
    is_default: bool = False
    """Nobody asked for these tiers, so they give way to anything."""
    remote: str | None = None
    """The interface, address or network on which KV is shared with other hosts."""


def additions(own: Mapping[str, Any], settings: WorkerSettings, tiers: TierSizes) -> dict[str, Any]:
    """New values for vLLM's flags, by name. `own` is the user's. `middleware` is one more."""
    added: dict[str, Any] = {"middleware": FRONT}
    if own.get("scheduler_cls") == SCHEDULER:
        raise UserError("These flags hold Coda's already. Leave out those from `coda flags`.")
    if own.get("scheduler_cls"):
        logger.warning("Your --scheduler-cls is kept, so Coda's policies and tiers are off.")
        return added
    is_one_rank = own.get("data_parallel_rank") is not None or own.get("data_parallel_external_lb")
    if str(own.get("data_parallel_size", 1)) != "1" and not is_one_rank:
        raise UserError(DATA_PARALLEL_REFUSAL)

    added["scheduler_cls"] = SCHEDULER
    if own.get("worker_cls", "auto") == "auto":
        added["worker_cls"] = WORKER
    elif settings.policy.attention is not Attention.WHOLE:
        logger.warning("Your --worker-cls is kept, so attention on a GPU stays vLLM's own.")
    added["additional_config"] = {**_own_extra(own), "coda": write_settings(settings)}
    if tiers.dram_bytes and (obstacle := tier_obstacle(own)):
        if not tiers.is_default:
            raise UserError(f"Coda's tiers cannot work {obstacle}. Drop that, or use --dram 0.")
        logger.warning("Coda's DRAM and disk tiers are off: they cannot work %s.", obstacle)
    elif tiers.dram_bytes:
        added["kv_transfer_config"] = transfer_fields(tiers)
    if not own.get("no_enable_prompt_tokens_details"):
        added["enable_prompt_tokens_details"] = True
    quiet = own.get("disable_access_log_for_endpoints")
    added["disable_access_log_for_endpoints"] = f"{quiet},{POLLED_PATHS}" if quiet else POLLED_PATHS
    return added


def transfer_fields(tiers: TierSizes) -> dict[str, Any]:
    """Of vLLM's `KVTransferConfig`."""
    secondary: list[dict[str, object]] = [{"type": "PeerTier", "module_path": PLUGIN}]
    if tiers.disk is not None:
        place = {"directory": str(tiers.disk), "max_bytes": tiers.disk_bytes}
        if tiers.disk_bytes_per_day:
            place["max_bytes_per_day"] = tiers.disk_bytes_per_day
        secondary.append({"type": "DiskTier", "module_path": PLUGIN, **place})
    if tiers.remote is not None:
        secondary.append({"type": "RemoteTier", "module_path": PLUGIN, "network": tiers.remote})
    return {
        "kv_connector": "OffloadingConnector",
        "kv_role": "kv_both",
        **({"engine_id": tiers.engine_id} if tiers.engine_id else {}),
        "kv_load_failure_policy": "recompute",
        "kv_connector_extra_config": {
            "spec_name": "Tiers",
            "spec_module_path": PLUGIN,
            "cpu_bytes_to_use": tiers.dram_bytes,
            "offload_prompt_only": False,
            "eviction_policy": "DramOrder",
            "cache_policy_module_path": PLUGIN,
            "secondary_tiers": secondary,
        },
    }


def write_settings(settings: WorkerSettings) -> dict[str, Any]:
    """The preset's name and only what differs from it, so that its tuning follows the release."""
    plain = msgspec.to_builtins(WorkerSettings(preset(settings.preset)))
    given, plain["policy"] = msgspec.to_builtins(settings), {}
    changed = _differing(settings.policy.flat(), preset(settings.preset).flat())
    given["policy"] = msgspec.to_builtins(changed)
    return {"version": SETTINGS_VERSION, "preset": settings.preset, **_differing(given, plain)}


def read_settings(given: Any) -> WorkerSettings:
    """Unknown keys are ignored. An observing worker's attention is vLLM's own."""
    try:
        if given.get("version", SETTINGS_VERSION) != SETTINGS_VERSION:
            raise ValueError(f"they are of version {given['version']}")
        policy = preset(given.get("preset", DEFAULT_PRESET))
        known = {k: v for k, v in given.get("policy", {}).items() if k in policy.flat()}
        whole = {**given, "policy": msgspec.to_builtins(policy.override(**known))}
        settings = msgspec.convert(whole, WorkerSettings)
    except (AttributeError, TypeError, ValueError, msgspec.ValidationError) as error:
        raise UserError(
            f"Cannot read Coda's settings in --additional-config: {error}. Run `coda flags` again."
        ) from None
    if settings.observe:
        return replace(settings, policy=replace(settings.policy, attention=Attention.WHOLE))
    return settings


def _differing(values: dict[str, Any], usual: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value != usual[name]}


def _own_extra(own: Mapping[str, Any]) -> dict[str, Any]:
    extra = own.get("additional_config") or {}
    try:
        return {**(json.loads(extra) if isinstance(extra, str) else extra)}
    except (ValueError, TypeError, RecursionError):
        raise UserError("--additional-config must be a JSON object.") from None


def tier_obstacle(own: Mapping[str, Any]) -> str | None:
    if any(name.startswith("kv_transfer_config") and own[name] for name in own):
        return "beside your own --kv-transfer-config"
    if own.get("kv_offloading_size"):
        return "beside --kv-offloading-size"
    if str(own.get("nnodes", 1)) != "1":
        return "in a worker that spans hosts (--nnodes)"
    if "expandable_segments:True" in os.environ.get("PYTORCH_CUDA_ALLOC_CONF", ""):
        return "with expandable_segments:True in PYTORCH_CUDA_ALLOC_CONF"
    return None

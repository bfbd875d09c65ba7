"""The costs that admission works with: the profile's, or an estimate from the model's shape."""

from contextlib import suppress

from vllm.config import VllmConfig
from vllm.platforms import current_platform

from coda.costs import profile as profiles
from coda.costs.state import StateCosts, estimate
from coda.engine.config import (
    configuration,
    load_profile,
    num_threads,
    profile_path,
    worker_settings,
)
from coda.engine.log import logger
from coda.errors import UserError

# Sustained rates of ordinary hardware. Admission needs only their ratios to be about right.
GPU_FLOPS = 150e12
CPU_FLOPS_PER_CORE = 30e9
GPU_RESTORE_BYTES_PER_S = 20e9
CPU_RESTORE_BYTES_PER_S = 5e9
LOAD_BYTES_PER_S = 2e9


def state_costs(config: VllmConfig) -> StateCosts:
    guess, profile = _estimate(config), load_profile(config)
    if not worker_settings(config).use_profile:
        return guess
    if profile is None:
        logger.info(
            "No profile of this configuration%s: costs are estimated from the model's shape. "
            "`coda profile` measures them.",
            _nearest_profile(config),
        )
        return guess
    logger.info("Costs come from the profile %s.", profile_path(config))
    return StateCosts(profile.prefill, profile.restore or guess.restore, profile.load or guess.load)


def _nearest_profile(config: VllmConfig) -> str:
    """Why the user's profile of this model does not apply, if there is one."""
    wanted, path, mismatches = configuration(config), profile_path(config), []
    for other in path.parent.glob(f"{path.name.rpartition('-')[0]}-*.json"):
        with suppress(UserError):
            mismatches.append(profiles.read(other).differences(wanted))
    nearest: list[str] = min(mismatches, key=len, default=[])
    return f" ({'; '.join(nearest)})" if nearest else ""


def _estimate(config: VllmConfig) -> StateCosts:
    model = config.model_config
    shape, hidden = model.hf_text_config, model.get_hidden_size()
    num_layers = model.get_total_num_hidden_layers()
    query_width = (getattr(shape, "num_attention_heads", None) or 1) * model.get_head_size()
    kv_width = model.get_total_num_kv_heads() * model.get_head_size()

    def largest(name: str, default: int) -> int:
        value = getattr(shape, name, None) or default
        return max(value) if isinstance(value, list) else int(value)

    mlp_width = largest("moe_intermediate_size", largest("intermediate_size", 4 * hidden))
    mlp_width *= largest("num_experts_per_tok", 1)
    # Windowed and recurrent layers cost the same at any length of context.
    kinds = getattr(shape, "layer_types", None) or ()
    num_full_layers = sum(kind in ("full_attention", "attention") for kind in kinds) or num_layers
    num_gpus, on_cpu = config.parallel_config.tensor_parallel_size, current_platform.is_cpu()
    return estimate(
        active_parameters=num_layers * hidden * (2 * query_width + 2 * kv_width + 3 * mlp_width),
        attention_width=num_full_layers * query_width,
        flops=CPU_FLOPS_PER_CORE * num_threads() if on_cpu else GPU_FLOPS * num_gpus,
        restore_bytes_per_s=(
            CPU_RESTORE_BYTES_PER_S if on_cpu else GPU_RESTORE_BYTES_PER_S * num_gpus
        ),
        load_bytes_per_s=LOAD_BYTES_PER_S,
    )

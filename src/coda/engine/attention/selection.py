"""Which plan a worker follows, given its settings, its profile and its model."""

import functools
from collections.abc import Collection
from typing import Any

from vllm.config import VllmConfig, get_layers_from_vllm_config
from vllm.model_executor.layers.attention import Attention
from vllm.v1.kv_cache_interface import AttentionSpec

from coda.costs.attention import AttentionProfile
from coda.engine.attention.planner import Planner
from coda.engine.config import load_profile, worker_settings
from coda.engine.log import logger
from coda.kernels.geometry import Geometry
from coda.policy.cohorts import CompatibilityAware
from coda.settings import Attention as Plan

_NO_PROFILE = "Attention is not split into cohorts until `coda profile` has run."


@functools.cache
def say_once(fallback: str) -> None:
    """vLLM asks for the plan several times while it starts."""
    logger.warning(fallback)


def chosen_plan(config: VllmConfig, default: Plan) -> Plan:
    """`default` is what `auto` means without a profile, or where the profile shows no winner."""
    plan = worker_settings(config).policy.attention
    if plan in (Plan.WHOLE, Plan.BALANCED):
        return plan
    profile = _profile(config)
    if plan == Plan.AUTO:
        return default if profile is None else Plan(profile.fastest(default))
    if profile is None:
        say_once(_NO_PROFILE)
        return Plan.WHOLE
    return plan


def planner_for(
    config: VllmConfig, layer_names: list[str], possible: Collection[Plan], default: Plan
) -> Planner:
    """The planner of one group of layers, which can run the plans `possible`."""
    plan, fallback = chosen_plan(config, default), ""
    if plan != Plan.COHORTS == worker_settings(config).policy.attention:
        fallback = _NO_PROFILE
    if plan not in possible:
        fallback = f"Attention runs as one batch in the layers that the {plan} plan does not cover."
        say_once(fallback)
        plan = Plan.WHOLE
    cohorts = None
    if plan == Plan.COHORTS and (profile := _profile(config)):
        cohorts = CompatibilityAware(profile.domain, profile.duration, profile.gain)
    return Planner(plan, cohorts, leading_layer(config) in layer_names, fallback)


def why_vllms_own(config: VllmConfig, backend: Any) -> str:
    """For a worker that runs vLLM's `backend` unchanged. Empty if that is what was asked for."""
    asked = worker_settings(config).policy.attention
    if asked == Plan.WHOLE:
        return ""
    return f"Attention is vLLM's own {backend.get_name()}, although the plan is {asked}."


def leading_layer(config: VllmConfig) -> str | None:
    """The layer that stands for the model: the first that attends to the whole context."""
    layers = get_layers_from_vllm_config(config, Attention)
    return min(layers, key=lambda name: layers[name].sliding_window is not None, default=None)


def geometry_of(layer: Attention, spec: AttentionSpec) -> Geometry:
    return Geometry(layer.num_heads, spec.num_kv_heads, spec.head_size, spec.block_size)


def _profile(config: VllmConfig) -> AttentionProfile | None:
    profile = load_profile(config)
    return None if profile is None else profile.attention

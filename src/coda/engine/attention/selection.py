"""Which plan a worker follows, given its settings, its profile and its model."""

import functools
from collections.abc import Collection
from dataclasses import replace

from vllm.config import CUDAGraphMode, VllmConfig, get_layers_from_vllm_config
from vllm.model_executor.layers.attention import Attention
from vllm.v1.kv_cache_interface import AttentionSpec

from coda.engine.attention.planner import Planner
from coda.engine.config import load_profile, requested_graph_mode, worker_settings
from coda.engine.log import logger
from coda.kernels.geometry import Geometry
from coda.policy.cohorts import CompatibilityAware
from coda.settings import Attention as Plan

_warn_once = functools.cache(logger.warning)  # vLLM builds a planner for each group of layers.


def chosen_plan(config: VllmConfig, may_balance: bool) -> Plan:
    """`auto` means `balanced` if it `may_balance`, unless the profile shows a faster plan."""
    plan = worker_settings(config).policy.attention
    if plan in (Plan.WHOLE, Plan.BALANCED):
        return plan
    default, profile = Plan.BALANCED if may_balance else Plan.WHOLE, load_profile(config)
    if profile is None or profile.attention is None:
        return default if plan == Plan.AUTO else Plan.WHOLE
    if plan == Plan.COHORTS:
        return plan
    if config.speculative_config is not None:  # The profile compares steps without drafts.
        return default
    # Cohorts give up full CUDA graphs. That needs piecewise ones to fall back on, and a profile
    # that has counted the loss.
    graphs = requested_graph_mode(config)
    is_loss_counted = profile.version > 1 and graphs == CUDAGraphMode.FULL_AND_PIECEWISE
    with_cohorts = is_loss_counted or not graphs.has_full_cudagraphs()
    times = profile.attention.relative_time
    times = {name: time for name, time in times.items() if may_balance or name != Plan.BALANCED}
    costs = replace(profile.attention, relative_time=times)
    return Plan(costs.fastest(default, with_cohorts=with_cohorts))


def missing_profile(config: VllmConfig) -> str:
    """A note for the user if `cohorts` was asked for and has no profile to decide by."""
    asked = worker_settings(config).policy.attention
    if asked == Plan.COHORTS and chosen_plan(config, may_balance=False) != asked:
        return "Attention is not split into cohorts until `coda profile` has run."
    return ""


def planner_for(
    config: VllmConfig, layer_names: list[str], plan: Plan, possible: Collection[Plan]
) -> Planner:
    """The planner of one group of layers, which can run the plans `possible`."""
    fallback = missing_profile(config)
    if plan not in possible:
        fallback = f"Attention runs as one batch in the layers that the {plan} plan does not cover."
        plan = Plan.WHOLE
    if fallback:
        _warn_once(fallback)
    cohorts = None
    if plan == Plan.COHORTS and (profile := load_profile(config)) and (costs := profile.attention):
        cohorts = CompatibilityAware(costs.domain, costs.duration, costs.gain)
    return Planner(plan, cohorts, leading_layer(config) in layer_names, fallback)


def leading_layer(config: VllmConfig) -> str | None:
    """The layer that is profiled and reported on: the first without a sliding window."""
    layers = get_layers_from_vllm_config(config, Attention)
    return min(layers, key=lambda name: layers[name].sliding_window is not None, default=None)


def geometry_of(layer: Attention, spec: AttentionSpec) -> Geometry:
    return Geometry(layer.num_heads, spec.num_kv_heads, spec.head_size, spec.block_size)

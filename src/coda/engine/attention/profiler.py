"""Timing attention alone on a live worker: its own backend, layers and KV cache."""

import copy
import itertools
from typing import Any

import numpy as np
import torch
from vllm.config import get_layers_from_vllm_config, set_current_vllm_config
from vllm.model_executor.layers.attention import Attention
from vllm.v1.attention.backend import CommonAttentionMetadata

from coda.costs.attention import AttentionProfile
from coda.engine.attention.planner import Division
from coda.engine.attention.protocol import MIN_CONTEXT, Clock, Limits, Protocol, RestOfStep
from coda.engine.attention.report import leading_group
from coda.engine.attention.selection import leading_layer
from coda.engine.attention.steps import make_step, measure_ms
from coda.engine.compat.attention_scales import query_scale
from coda.engine.log import logger
from coda.settings import Attention as Plan

_BUDGET_S, _QUICK_BUDGET_S = 50.0, 7.0
_MAX_BATCH_SIZE = 128
_SHARING = 2
"""Requests share prefixes, so a step attends to more KV than the cache holds: up to twice."""


def profile_attention(
    worker: Any, quick: bool, rest: RestOfStep | None = None
) -> AttentionProfile | None:
    """Profile an idle worker, whose KV cache is only read. None if only one plan can run."""
    config = worker.vllm_config
    group = leading_group(worker) if leading_layer(config) else None
    with set_current_vllm_config(config), torch.inference_mode():
        backend = None if group is None else _dividing(group.backend)
        if backend is not None:
            timer = LayerTimer(config, group, backend)
            limits, plans = timer.limits, timer.builder.plans
            has_room = limits.num_blocks >= 2 and limits.context_tokens >= MIN_CONTEXT
            if Plan.COHORTS in plans and has_room:
                may_balance = Plan.BALANCED in plans and not getattr(worker, "doubts_kernel", False)
                protocol = Protocol(timer.prepare, limits, may_balance, rest=rest)
                return protocol.run(_QUICK_BUDGET_S if quick else _BUDGET_S)
    logger.warning("Attention is not profiled: it runs only one way in this configuration.")
    return None


def _dividing(backend: Any) -> Any:
    """The backend to time. On a GPU it is one with the balanced kernel, whatever is served."""
    if backend.get_name() == "CPU_ATTN":
        return backend
    from coda.engine.attention import gpu

    stock = next(filter(gpu.can_extend, (backend, backend.__base__)), None)
    is_ours = backend is stock or issubclass(backend.get_impl_cls(), gpu.DividingImpl)
    return gpu.dividing(stock, Plan.BALANCED) if stock and is_ours else None


class LayerTimer:
    """Runs steps of given context lengths through one group of layers."""

    def __init__(self, config: Any, group: Any, backend: Any) -> None:
        every = get_layers_from_vllm_config(config, Attention).values()
        self.num_layers = sum(layer.sliding_window is None for layer in every)
        layers = get_layers_from_vllm_config(config, Attention, group.layer_names).values()
        self.layer = next(iter(layers))
        self.device = self.layer.kv_cache.device
        spec = group.get_metadata_builder().kv_cache_spec
        self.builder = backend.get_builder_cls()(spec, group.layer_names, config, self.device)
        self.impl = copy.copy(self.layer.impl)
        self.impl.__class__ = backend.get_impl_cls()  # it adds no state to the layer's own
        # A run covers a few layers and the next one goes on from there. That is quick, and leaves
        # as little KV in the processor's caches as a real step does.
        self.layers = itertools.cycle(layers)
        self.layers_per_run = 8 if self.device.type == "cuda" else 1
        num_blocks = self._num_blocks(config, group, spec)
        self.limits = Limits(
            batch_size=min(_MAX_BATCH_SIZE, config.scheduler_config.max_num_seqs),
            context_tokens=config.model_config.max_model_len,
            num_blocks=_SHARING * num_blocks,
            block_size=spec.block_size,
        )
        self.blocks = np.tile(np.random.default_rng(0).permutation(num_blocks), _SHARING)

    def _num_blocks(self, config: Any, group: Any, spec: Any) -> int:
        """An extensible cache's tensor is larger than the memory behind it."""
        num_blocks = self.layer.kv_cache.shape[0]
        if backed := config.cache_config.num_gpu_blocks:
            return min(num_blocks, backed * group.kv_cache_spec.block_size // spec.block_size)
        return num_blocks

    def prepare(self, lengths: np.ndarray, division: Division, new_tokens: int = 1) -> Clock:
        """The last request has `new_tokens`, and the others decode."""
        layer, step = self.layer, self._step(lengths, new_tokens)
        metadata = self.builder.build_divided(step, division)
        shape = (step.num_actual_tokens, layer.num_heads, layer.head_size)
        query = torch.randn(shape, dtype=layer.dtype, device=self.device)
        out = torch.empty_like(query)
        if layer.query_quant is not None:
            query = layer.query_quant(query.flatten(1), query_scale(layer))[0].view(shape)

        def run() -> None:
            for each in itertools.islice(self.layers, self.layers_per_run):
                self.impl.forward(each, query, None, None, each.kv_cache, metadata, out)

        return lambda: measure_ms(run, self.device) * self.num_layers / self.layers_per_run

    def _step(self, lengths: np.ndarray, new_tokens: int) -> CommonAttentionMetadata:
        size, counts = len(lengths), -(-lengths // self.limits.block_size)
        width = -(-self.limits.context_tokens // self.limits.block_size)
        table = np.zeros((size, width), np.int32)
        table[np.arange(width) < counts[:, None]] = self.blocks[: counts.sum()]
        starts = np.arange(size + 1)
        starts[-1] = size - 1 + new_tokens
        return make_step(starts, lengths, table, self.device)

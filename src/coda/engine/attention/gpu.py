"""vLLM's GPU attention backends, with a step divided into cohorts or balanced.

Each subclass keeps its parent's name, cache layout, KV write and metadata, and hands whatever it
does not divide to its parent. Under CUDA graphs:

- Cohorts are decided in Python, which a full graph would skip, so they ask for piecewise graphs.
- The balanced kernel reads the runner's persistent buffers, so decode steps keep their full graphs.
"""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from vllm import envs
from vllm.config import CUDAGraphMode, VllmConfig, get_layers_from_vllm_config
from vllm.model_executor.layers.attention import Attention
from vllm.utils.import_utils import resolve_obj_by_qualname
from vllm.v1.attention.backend import (
    AttentionCGSupport,
    AttentionImpl,
    AttentionMetadataBuilder,
    AttentionType,
    CommonAttentionMetadata,
)
from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend
from vllm.v1.kv_cache_interface import AttentionSpec

from coda.engine.attention.planner import WHOLE, Division, guard
from coda.engine.attention.selection import chosen_plan, geometry_of, missing_profile, planner_for
from coda.engine.config import worker_settings
from coda.kernels.gpu.attention import Decoder, supports
from coda.settings import Attention as Plan


@dataclass(frozen=True, slots=True)
class Launches:
    """The launches of a divided step. They are attached to its metadata as `coda_launches`."""

    decoder: Decoder | None
    """The balanced kernel. It computes every request that has one query token."""
    parts: list[tuple[slice, Any]]
    """The launches of vLLM's own operator, each with its query tokens and their metadata."""


def obstacle(config: VllmConfig) -> str | None:
    """The name of a feature in use under which steps cannot be divided, if there is one."""
    model, parallel = config.model_config, config.parallel_config
    found = {
        "MLA": model.use_mla,
        "speculative decoding": config.speculative_config is not None,
        "context parallelism": parallel.decode_context_parallel_size > 1
        or parallel.prefill_context_parallel_size > 1,
        "microbatching": parallel.use_ubatching,
        "batch invariance": envs.VLLM_BATCH_INVARIANT,
        "KV-sharing fast prefill": config.cache_config.kv_sharing_fast_prefill,
        "a mask that is not plainly causal": model.is_encoder_decoder
        or model.is_mm_prefix_lm
        or model.rswa_window is not None
        or config.attention_config.use_non_causal,
    }
    return next((name for name, present in found.items() if present), None)


def possible_plans(layers: list[Attention], spec: AttentionSpec) -> set[Plan]:
    # A subclass of the layer may rewrite the batch, as chunked local attention does.
    if not all(
        type(layer) is Attention
        and layer.attn_type == AttentionType.DECODER
        and layer.sliding_window is None
        for layer in layers
    ):
        return {Plan.WHOLE}
    plain = all(
        layer.impl.sinks is None
        and layer.impl.alibi_slopes is None
        and not layer.impl.logits_soft_cap
        and getattr(layer.impl, "chunk_lookback", -1) < 0
        and layer.dtype == spec.dtype  # a quantised cache is of another type
        and layer.head_size_v == layer.head_size
        for layer in layers
    )
    if plain and supports(geometry_of(layers[0], spec), spec.dtype):
        return {Plan.WHOLE, Plan.COHORTS, Plan.BALANCED}
    return {Plan.WHOLE, Plan.COHORTS}


class DividingBuilder(AttentionMetadataBuilder):
    """A mixin for vLLM's metadata builders, which decides each step's launches."""

    supports_update_block_table = False  # Each launch holds its own slice of the table.

    def __init__(
        self,
        kv_cache_spec: AttentionSpec,
        layer_names: list[str],
        vllm_config: VllmConfig,
        device: torch.device,
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        layers = list(get_layers_from_vllm_config(vllm_config, Attention, layer_names).values())
        plain = layers and not obstacle(vllm_config)
        self.plans = possible_plans(layers, kv_cache_spec) if plain else {Plan.WHOLE}
        self.planner = planner_for(vllm_config, layer_names, self.plans, default=Plan.WHOLE)
        self.decoder = None
        if Plan.BALANCED in self.plans:
            max_rows = vllm_config.scheduler_config.max_num_seqs
            self.decoder = Decoder(geometry_of(layers[0], kv_cache_spec), max_rows, device)

    @classmethod
    def get_cudagraph_support(cls, vllm_config: VllmConfig, kv_cache_spec: Any) -> Any:
        most = {
            Plan.WHOLE: AttentionCGSupport.ALWAYS,
            Plan.COHORTS: AttentionCGSupport.NEVER,
            # Where the prefill rows of a mixed step begin is decided in Python.
            Plan.BALANCED: AttentionCGSupport.UNIFORM_SINGLE_TOKEN_DECODE,
        }[chosen_plan(vllm_config, Plan.WHOLE)]
        own = super().get_cudagraph_support(vllm_config, kv_cache_spec)
        return min(most, own, key=lambda support: support.value)

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> Any:
        step, division = common_attn_metadata, WHOLE
        if step.causal is True and step.seq_lens_cpu_upper_bound is not None:
            # The upper bound is exact here, because speculative decoding is ruled out.
            starts, lengths = step.query_start_loc_cpu, step.seq_lens_cpu_upper_bound
            division = self.planner.divide(starts.numpy(), lengths.numpy(), any_order=False)
        if division != WHOLE:
            with guard:
                return self.build_divided(step, division, fast_build)
        return self.build_divided(step, WHOLE, fast_build)

    def build_divided(
        self, step: CommonAttentionMetadata, division: Division, fast_build: bool = False
    ) -> Any:
        metadata = super().build(0, step, fast_build)
        if division.plan == Plan.COHORTS:
            bounds = (0, division.cut), (division.cut, step.num_reqs)
            metadata.coda_launches = Launches(None, [self._part(step, *rows) for rows in bounds])
        elif division.plan == Plan.BALANCED:
            # The runner puts decoding requests first. One that came later would be computed twice.
            query_lens = np.diff(step.query_start_loc_cpu.numpy())
            if (query_lens == 1).any():
                prefills = np.flatnonzero(query_lens > 1)[:1].tolist()
                parts = [self._part(step, first, step.num_reqs) for first in prefills]
                metadata.coda_launches = Launches(self.decoder, parts)
        return metadata

    def _part(self, step: CommonAttentionMetadata, low: int, high: int) -> tuple[slice, Any]:
        starts = step.query_start_loc_cpu[low : high + 1]
        lengths = step.seq_lens_cpu_upper_bound[low:high]
        tokens = slice(int(starts[0]), int(starts[-1]))
        part = CommonAttentionMetadata(
            query_start_loc=step.query_start_loc[low : high + 1] - tokens.start,
            query_start_loc_cpu=starts - tokens.start,
            # A copy is aligned, which spares Triton compiling a variant while serving.
            seq_lens=step.seq_lens[low:high].clone(),
            seq_lens_cpu_upper_bound=lengths,
            num_reqs=high - low,
            num_actual_tokens=tokens.stop - tokens.start,
            max_query_len=int(starts.diff().max()),
            max_seq_len=int(lengths.max()),
            block_table_tensor=step.block_table_tensor[low:high],
            slot_mapping=step.slot_mapping[tokens],
        )
        # A fast build makes no ahead-of-time schedule. FlashAttention 3 keeps that in one buffer,
        # where each part's would overwrite the last.
        return tokens, super().build(0, part, True)


class DividingImpl(AttentionImpl):
    """A mixin for vLLM's attention implementations, which runs those launches."""

    def fused_output_quant_supported(self, quant_key: Any) -> bool:
        return False  # the balanced kernel writes the model's own type

    def forward(
        self,
        layer: torch.nn.Module,
        query: torch.Tensor,
        key: torch.Tensor | None,
        value: torch.Tensor | None,
        kv_cache: torch.Tensor,
        attn_metadata: Any,
        output: torch.Tensor,
        output_scale: torch.Tensor | None = None,
        output_block_scale: torch.Tensor | None = None,
    ) -> torch.Tensor:
        scales = (output_scale, output_block_scale)
        launches = getattr(attn_metadata, "coda_launches", None)
        # A compiled graph from vLLM's cache may fuse the output's quantization: its key holds the
        # plan that was asked for, and `auto` means another once there is a profile.
        if launches is None or output_scale is not None:
            return super().forward(
                layer, query, key, value, kv_cache, attn_metadata, output, *scales
            )
        if launches.decoder is not None:
            step = attn_metadata
            rows = (step.query_start_loc, step.seq_lens, step.block_table)
            launches.decoder.run(query, kv_cache, output, *rows, self.scale)
        for tokens, part in launches.parts:
            # The step's KV was written once, before this call; decoders read only the cache.
            super().forward(
                layer, query[tokens], None, None, kv_cache, part, output[tokens], *scales
            )
        return output


@functools.cache
def dividing(backend: Any) -> Any:
    """The subclass of vLLM's FlashAttention or Triton backend that divides steps."""

    def mix(first: type, stock: type) -> type:
        return type(f"Dividing{stock.__name__}", (first, stock), {})

    builder = mix(DividingBuilder, backend.get_builder_cls())
    impl = mix(DividingImpl, backend.get_impl_cls())
    members = {
        "__module__": __name__,
        "get_builder_cls": staticmethod(lambda: builder),
        "get_impl_cls": staticmethod(lambda: impl),
    }
    return type(backend.__name__, (backend,), members)


BACKENDS = {"FlashAttentionBackend": "FLASH_ATTN", "TritonAttentionBackend": "TRITON_ATTN"}
"""The classes that have a dividing subclass, and their names in vLLM's registry."""


def __getattr__(name: str) -> Any:
    """vLLM finds a backend by its path. Each is made on demand, as one may fail to import."""
    if name not in BACKENDS:
        raise AttributeError(name)
    return dividing(resolve_obj_by_qualname(AttentionBackendEnum[BACKENDS[name]].value))


def install(config: VllmConfig) -> None:
    """Put the dividing backends in the place of vLLM's, if this worker's plan needs them."""
    if chosen_plan(config, Plan.WHOLE) == Plan.WHOLE or obstacle(config):
        return
    for name, registered in BACKENDS.items():
        if not (backend := AttentionBackendEnum[registered]).is_overridden():
            register_backend(backend, f"{__name__}.{name}")


def keep_piecewise_graphs(config: VllmConfig) -> None:
    """For layers that run `cohorts`. When a backend refuses full CUDA graphs, vLLM falls back to
    piecewise ones only for a compiled model, and would leave a "breakable graph" one with none.
    """
    compilation = config.compilation_config
    has_both = compilation.cudagraph_mode == CUDAGraphMode.FULL_AND_PIECEWISE
    if has_both and chosen_plan(config, Plan.WHOLE) == Plan.COHORTS:
        compilation.cudagraph_mode = CUDAGraphMode.PIECEWISE


def why_undivided(config: VllmConfig, backend: Any) -> str:
    """A note for the user of a worker that runs vLLM's own `backend`. Empty under `whole`."""
    if worker_settings(config).policy.attention == Plan.WHOLE:
        return ""
    if found := obstacle(config):
        why = f"Coda does not divide steps with {found}."
    elif backend.__name__ not in BACKENDS:
        why = f"Coda extends only {' and '.join(BACKENDS.values())}. See --attention-backend."
    elif chosen_plan(config, Plan.WHOLE) == Plan.WHOLE:
        why = missing_profile(config) or "No profile shows a faster plan. See `coda profile`."
    else:
        why = "The model or --worker-cls names a class of its own."
    return f"Attention is vLLM's own {backend.get_name()}. {why}"

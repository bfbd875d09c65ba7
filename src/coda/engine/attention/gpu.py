"""vLLM's GPU attention backends, with a step divided into cohorts or balanced.

Each subclass keeps its parent's name, cache layout, KV write and metadata, and hands whatever it
does not divide to its parent. Under CUDA graphs:

- Cohorts are decided in Python, which a full graph would skip, so they ask for piecewise graphs.
- The balanced kernel is planned on the device, from the runner's persistent buffers, by the first
  layer of each pass through the model. So a full graph holds its own planning, and is right when
  the host does not know the lengths: after rejected drafts, under adaptive verification, and
  between the steps of a drafter.
"""

import functools
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
from vllm.config import CUDAGraphMode, VllmConfig, get_layers_from_vllm_config
from vllm.model_executor.layers.attention import Attention
from vllm.v1.attention.backend import (
    AttentionCGSupport,
    AttentionImpl,
    AttentionMetadataBuilder,
    CommonAttentionMetadata,
    max_decode_query_len,
)
from vllm.v1.attention.backends.registry import AttentionBackendEnum
from vllm.v1.kv_cache_interface import AttentionSpec

from coda.engine.attention.coverage import has_fp8_cache, possible_plans
from coda.engine.attention.planner import WHOLE, Division, guard
from coda.engine.attention.selection import geometry_of, planner_for
from coda.engine.compat.attention_layers import use_backend
from coda.engine.compat.attention_scales import scale_tensors
from coda.kernels.gpu.attention import FP8, Decoder, Scales
from coda.settings import Attention as Plan

BACKENDS = ("FLASH_ATTN", "TRITON_ATTN")
"""Those of vLLM's backends that have a dividing subclass."""

Rows = tuple[torch.Tensor, torch.Tensor, torch.Tensor]
"""The query starts, the lengths and the block table of a step's decoding requests."""


class BalancedKernel:
    """Runs the kernel for one group of layers, and plans once for each pass through them."""

    def __init__(self, decoder: Decoder) -> None:
        self.decoder = decoder
        self._planned_rows: Rows | None = None
        self._layers_run: set[torch.nn.Module] = set()

    def forget_plan(self) -> None:
        self._planned_rows = None

    def run(
        self,
        rows: Rows,
        layer: torch.nn.Module,
        query: torch.Tensor,
        cache: torch.Tensor,
        output: torch.Tensor,
        scale: float,
    ) -> None:
        # A layer that comes again begins another pass, whose lengths may have changed in place.
        if rows is not self._planned_rows or layer in self._layers_run:
            self.decoder.plan(*rows)
            self._planned_rows, self._layers_run = rows, set()
        self._layers_run.add(layer)
        scales = Scales()
        if self.decoder.is_fp8:
            of_query, *of_cache = scale_tensors(layer)
            scales = Scales(of_query if query.dtype == FP8 else None, *of_cache)
            cache = cache.view(FP8)  # vLLM hands over its bytes.
        self.decoder.run(query, cache, output, rows[2], scale, scales)


@dataclass(frozen=True, slots=True)
class Launches:
    """The launches of a divided step. They are attached to its metadata as `coda_launches`."""

    parts: list[tuple[slice, Any]]
    """The launches of vLLM's own operator, each with its query tokens and their metadata."""
    balanced: tuple[BalancedKernel, Rows] | None = None


class DividingBuilder(AttentionMetadataBuilder):
    """A mixin for vLLM's metadata builders, which decides each step's launches."""

    plan: ClassVar[Plan]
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
        by_layer = [possible_plans(vllm_config, layer) for layer in layers] or [{Plan.WHOLE}]
        self.plans = set.intersection(*by_layer)
        self.planner = planner_for(vllm_config, layer_names, self.plan, self.plans)
        if self.plan == Plan.COHORTS:  # Each holds a copy of the lengths, which a drafter changes.
            self.supports_draft_decode_metadata_update = False
        self.kernel = None
        if self.planner.plan == Plan.BALANCED:
            geometry, is_fp8 = geometry_of(layers[0], kv_cache_spec), has_fp8_cache(layers[0])
            decoder = Decoder(geometry, device, max_decode_query_len(vllm_config), is_fp8=is_fp8)
            self.kernel = BalancedKernel(decoder)

    @classmethod
    def get_cudagraph_support(cls, vllm_config: VllmConfig, kv_cache_spec: Any) -> Any:
        # Where the prefill rows of a mixed step begin is decided in Python.
        is_balanced = cls.plan == Plan.BALANCED
        most = AttentionCGSupport.UNIFORM_BATCH if is_balanced else AttentionCGSupport.NEVER
        own = super().get_cudagraph_support(vllm_config, kv_cache_spec)
        return min(most, own, key=lambda support: support.value)

    @classmethod
    def get_varlen_cudagraph_max_query_len(
        cls, vllm_config: VllmConfig, kv_cache_spec: Any
    ) -> int | None:
        """The kernel replays unequal drafts. The parent must too, for the largest batches."""
        if super().get_cudagraph_support(vllm_config, kv_cache_spec) == AttentionCGSupport.ALWAYS:
            return max_decode_query_len(vllm_config)
        return super().get_varlen_cudagraph_max_query_len(vllm_config, kv_cache_spec)

    def update_draft_decode_metadata(self, metadata: Any) -> None:
        super().update_draft_decode_metadata(metadata)
        if self.kernel is not None:
            self.kernel.forget_plan()

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> Any:
        step, division = common_attn_metadata, WHOLE
        if step.causal is True and step.seq_lens_cpu_upper_bound is not None:
            # The host's bound on the lengths only chooses the cohorts. Kernels read the device's.
            # For a hybrid model's drafter, the starts may still hold the target's padding.
            starts = step.query_start_loc_cpu.numpy()[: step.num_reqs + 1]
            lengths = step.seq_lens_cpu_upper_bound.numpy()[: step.num_reqs]
            if self.kernel is None or self._num_decodes(step) <= self.kernel.decoder.max_rows:
                division = self.planner.divide(starts, lengths, any_order=False)
            else:
                self.planner.count(WHOLE, starts, lengths)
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
            metadata.coda_launches = Launches([self._part(step, *rows) for rows in bounds])
        elif division.plan == Plan.BALANCED and self.kernel and (end := self._num_decodes(step)):
            rows = (step.query_start_loc[: end + 1], step.seq_lens[:end], step.block_table_tensor)
            parts = [self._part(step, end, step.num_reqs)] if end < step.num_reqs else []
            metadata.coda_launches = Launches(parts, (self.kernel, rows))
        return metadata

    def _num_decodes(self, step: CommonAttentionMetadata) -> int:
        """The requests before the first prefill, padding included. The runner puts prefills last.

        Adaptive verification moves drafts between requests on the device, but not this boundary.
        """
        query_lens = np.diff(step.query_start_loc_cpu.numpy()[: step.num_reqs + 1])
        prefills = np.flatnonzero(query_lens > max_decode_query_len(self.vllm_config))
        return int(prefills[0]) if len(prefills) else step.num_reqs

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
        # plan that was asked for, and what `auto` means depends on the verdict and the profile.
        if launches is None or output_scale is not None:
            return super().forward(
                layer, query, key, value, kv_cache, attn_metadata, output, *scales
            )
        if launches.balanced is not None:
            kernel, rows = launches.balanced
            kernel.run(rows, layer, query, kv_cache, output, self.scale)
        for tokens, part in launches.parts:
            # The step's KV was written once, before this call; decoders read only the cache.
            super().forward(
                layer, query[tokens], None, None, kv_cache, part, output[tokens], *scales
            )
        return output


@functools.cache
def dividing(backend: Any, plan: Plan) -> Any:
    """The subclass of vLLM's FlashAttention or Triton backend that divides steps by `plan`."""

    def mix(first: type, stock: type, **members: object) -> type:
        return type(f"Dividing{stock.__name__}", (first, stock), members)

    builder = mix(DividingBuilder, backend.get_builder_cls(), plan=plan)
    impl = mix(DividingImpl, backend.get_impl_cls())
    members = {
        "__module__": __name__,
        "get_builder_cls": staticmethod(lambda: builder),
        "get_impl_cls": staticmethod(lambda: impl),
    }
    return type(backend.__name__, (backend,), members)


def can_extend(backend: Any) -> bool:
    """Whether it is one of vLLM's own `BACKENDS`, and not a model's or a plugin's subclass."""
    path = f"{backend.__module__}.{backend.__qualname__}"
    return any(path == AttentionBackendEnum[name].value for name in BACKENDS)


def layers_for(config: VllmConfig, plan: Plan) -> list[Attention]:
    """The model's layers, and its drafter's, that are on a stock backend and could run `plan`."""
    layers = get_layers_from_vllm_config(config, Attention).values()
    extensible = [layer for layer in layers if can_extend(layer.attn_backend)]
    return [layer for layer in extensible if plan in possible_plans(config, layer)]


def install(config: VllmConfig, plan: Plan) -> bool:
    """Move the layers that can run `plan` to the dividing backends, and say if there were any.

    vLLM then puts them in attention groups of their own, and the others stay as they are.
    """
    layers = [] if plan == Plan.WHOLE else layers_for(config, plan)
    for layer in layers:
        use_backend(layer, dividing(layer.attn_backend, plan))
    # When a backend refuses full CUDA graphs, vLLM falls back to piecewise ones only for a
    # compiled model, and would leave a "breakable graph" one with none.
    compilation = config.compilation_config
    has_both = compilation.cudagraph_mode == CUDAGraphMode.FULL_AND_PIECEWISE
    if layers and has_both and plan == Plan.COHORTS:
        compilation.cudagraph_mode = CUDAGraphMode.PIECEWISE
    return bool(layers)

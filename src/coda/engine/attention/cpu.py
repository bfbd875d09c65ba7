"""vLLM's attention backend on the CPU, over Coda's kernel."""

import functools
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
from vllm.config import VllmConfig, get_layers_from_vllm_config
from vllm.model_executor.layers.attention import Attention
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionImpl,
    AttentionMetadataBuilder,
    AttentionType,
    CommonAttentionMetadata,
    MultipleOf,
)
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheLayout

from coda.engine.attention.planner import PLANS, WHOLE, Division, guard
from coda.engine.attention.selection import chosen_plan, geometry_of, planner_for
from coda.engine.compat.attention_scales import kv_scales
from coda.errors import UserError
from coda.kernels.cpu import attention
from coda.kernels.cpu.cache import FP8, KINDS, quantize, write_kv
from coda.kernels.cpu.simd import LANES, TILE
from coda.settings import Attention as Plan


@dataclass(slots=True)
class CpuMetadata:
    launches: list[attention.Launch]


class CpuMetadataBuilder(AttentionMetadataBuilder):
    def __init__(
        self,
        kv_cache_spec: AttentionSpec,
        layer_names: list[str],
        vllm_config: VllmConfig,
        device: torch.device,
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        layers = get_layers_from_vllm_config(vllm_config, Attention, layer_names).values()
        self.geometry = geometry_of(next(iter(layers)), kv_cache_spec)
        # One group can hold windowed and global layers. Each layer applies its own window.
        windows = [layer.impl.window for layer in layers]
        self.window = max(windows) if all(windows) else 0
        # The cohort models know nothing of windows; the balanced kernel takes every kind of layer.
        self.plans = set(PLANS) - ({Plan.COHORTS} if any(windows) else set())
        plan = chosen_plan(vllm_config, may_balance=True)
        self.planner = planner_for(vllm_config, layer_names, plan, self.plans)

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> CpuMetadata:
        step = common_attn_metadata
        if step.causal is not True:
            raise UserError("Coda's CPU attention is causal only. Serve this model on a GPU.")
        starts, lengths = _rows(step)
        division = self.planner.divide(starts, lengths, any_order=True)
        if division != WHOLE:
            with guard:
                return self.build_divided(step, division)
        return self.build_divided(step, WHOLE)

    def build_divided(self, step: CommonAttentionMetadata, division: Division) -> CpuMetadata:
        starts, lengths = _rows(step)
        plan = functools.partial(
            attention.plan,
            *(self.geometry, starts, lengths, step.block_table_tensor.numpy()),
            balanced=division.plan == Plan.BALANCED,
            window=self.window,
        )
        if division.plan != Plan.COHORTS:
            return CpuMetadata([plan()])
        order = lengths.argsort(kind="stable")
        return CpuMetadata([plan(rows=order[: division.cut]), plan(rows=order[division.cut :])])


def _rows(step: CommonAttentionMetadata) -> tuple[np.ndarray, np.ndarray]:
    return step.query_start_loc.numpy()[: step.num_reqs + 1], step.seq_lens.numpy()[: step.num_reqs]


class CpuAttentionImpl(AttentionImpl):
    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        alibi_slopes: list[float] | None = None,
        sliding_window: int | None = None,
        kv_cache_dtype: str = "auto",
        logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,
        sinks: torch.Tensor | None = None,
    ) -> None:
        if attn_type != AttentionType.DECODER:
            raise UserError("Coda's CPU attention serves decoder models only. Use a GPU.")
        if not CpuAttentionBackend.supports_head_size(head_size):
            raise UserError(
                f"Coda's CPU attention needs a head size that is a multiple of {LANES}, and this "
                f"model's is {head_size}. Use a GPU."
            )
        if not CpuAttentionBackend.supports_kv_cache_dtype(kv_cache_dtype):
            raise UserError(f"The CPU has no {kv_cache_dtype} KV cache. It has auto and fp8.")
        self.num_heads = num_heads
        self.head_size = head_size
        self.scale = float(scale)
        self.num_kv_heads = num_kv_heads
        self.alibi_slopes = None if alibi_slopes is None else torch.tensor(alibi_slopes).float()
        self.window = sliding_window or 0
        self.kv_cache_dtype = kv_cache_dtype
        self.is_fp8 = kv_cache_dtype.startswith("fp8")
        self.soft_cap = logits_soft_cap or 0.0
        self.kv_sharing_target_layer_name = kv_sharing_target_layer_name
        self.sinks = sinks

    def do_kv_cache_update(
        self,
        layer: torch.nn.Module,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        slot_mapping: torch.Tensor,
    ) -> None:
        if self.is_fp8:  # vLLM hands over its bytes.
            kv_cache = kv_cache.view(FP8)
            key, value = map(quantize, (key, value), kv_scales(layer))
        write_kv(kv_cache, key, value, slot_mapping)

    def forward(
        self,
        layer: torch.nn.Module,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        attn_metadata: CpuMetadata | None,
        output: torch.Tensor,
        output_scale: torch.Tensor | None = None,
        output_block_scale: torch.Tensor | None = None,
    ) -> torch.Tensor:
        if attn_metadata is None:  # vLLM's memory profiling run
            return output.zero_()
        scale = self.scale
        if self.is_fp8:
            kv_cache, scale = kv_cache.view(FP8), scale * kv_scales(layer)[0]
        for launch in attn_metadata.launches:
            attention.run(
                launch,
                query,
                kv_cache,
                output,
                scale,
                window=self.window,
                soft_cap=self.soft_cap,
                alibi_slopes=self.alibi_slopes,
                sinks=self.sinks,
            )
        return output.mul_(kv_scales(layer)[1]) if self.is_fp8 else output


class CpuAttentionBackend(AttentionBackend):
    forward_includes_kv_cache_update = False
    supported_dtypes: ClassVar[list[torch.dtype]] = [dtype for dtype in KINDS if dtype != FP8]
    supported_kv_cache_dtypes: ClassVar = ["auto", "float16", "bfloat16", "fp8", "fp8_e4m3"]

    @staticmethod
    def get_name() -> str:
        return "CPU_ATTN"  # vLLM looks the name up in its own enum

    @staticmethod
    def get_impl_cls() -> type[CpuAttentionImpl]:
        return CpuAttentionImpl

    @staticmethod
    def get_builder_cls() -> type[CpuMetadataBuilder]:
        return CpuMetadataBuilder

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[MultipleOf]:
        return [MultipleOf(TILE)]

    @classmethod
    def supported_kv_cache_layouts(cls) -> tuple[KVCacheLayout, ...]:
        return (KVCacheLayout.LBHNC,)

    @classmethod
    def supports_head_size(cls, head_size: int) -> bool:
        return head_size % LANES == 0

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True

    @classmethod
    def supports_sink(cls) -> bool:
        return True

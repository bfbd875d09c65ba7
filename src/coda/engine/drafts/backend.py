"""Keeps drafts off FlashAttention 2, which is vLLM's choice on an A100, an L40S or an RTX card.

Given a row of several tokens, it no longer splits a context among the GPU's processors, nor packs
the heads that share their KV. Such a step is reported to take 7 to 23 times as long as a plain one
at 31,000 tokens. Coda's kernel takes those rows over where it runs. This module covers the rest.
"""

from typing import Any

from vllm.config import VllmConfig, get_layers_from_vllm_config, set_current_vllm_config
from vllm.model_executor.layers.attention import Attention
from vllm.utils.flashinfer import has_flashinfer
from vllm.v1.attention.backends.fa_utils import get_flash_attn_version
from vllm.v1.attention.backends.registry import AttentionBackendEnum as Backend
from vllm.v1.worker.gpu_worker import Worker

from coda.engine.compat import speculation
from coda.engine.config import worker_settings
from coda.engine.log import logger
from coda.settings import Attention as Plan


class TunedWorker(Worker):
    """It follows Coda's `GpuWorker` among a worker's bases, so the kernel is chosen first."""

    def __init__(self, vllm_config: VllmConfig, *args: Any, **kwargs: Any) -> None:
        _prefer_flashinfer(vllm_config)
        super().__init__(vllm_config, *args, **kwargs)

    def determine_available_memory(self) -> int:
        """By now the model is built, and nothing is compiled or captured."""
        if _move_to_triton(self.vllm_config) and self.rank == 0:
            logger.info("Drafts are slow on FlashAttention 2, so vLLM's TRITON_ATTN replaces it.")
        return int(super().determine_available_memory())


def _prefer_flashinfer(config: VllmConfig) -> None:
    """If Coda's kernel is not to be tried, have vLLM prefer FlashInfer, and then Triton."""
    is_stock = worker_settings(config).policy.attention is Plan.WHOLE
    if _may_tune(config) and is_stock and get_flash_attn_version() == 2:
        unwanted = [Backend.FLASH_ATTN] + ([] if has_flashinfer() else [Backend.FLASHINFER])
        speculation.rank_after(Backend.TRITON_ATTN, unwanted)


def _move_to_triton(config: VllmConfig) -> bool:
    """Move the layers that Coda's kernel has not taken to vLLM's Triton backend, if any.

    Unlike FlashInfer, Triton reads FlashAttention's KV cache as it is.
    """
    if not _may_tune(config):
        return False
    stock, triton = Backend.FLASH_ATTN.get_class(), Backend.TRITON_ATTN.get_class()
    layers = [
        layer
        for layer in get_layers_from_vllm_config(config, Attention).values()
        if layer.attn_backend is stock
        and layer.impl.vllm_flash_attn_version == 2
        and layer.sliding_window is None  # A short window is cheap on any backend.
        and triton.supports_head_size(layer.head_size)
    ]
    with set_current_vllm_config(config):
        for layer in layers:
            speculation.rebuild_attention(layer, Backend.TRITON_ATTN)
    return bool(layers)


def _may_tune(config: VllmConfig) -> bool:
    """A backend or a drafter that the user has named is left as it is."""
    settings, attention = worker_settings(config), config.attention_config
    is_named = attention.backend or attention.backend_per_kind or attention.flash_attn_version
    return bool(settings.drafter and settings.policy.tuned_backend and not is_named)

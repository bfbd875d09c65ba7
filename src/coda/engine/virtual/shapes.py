"""Reads a model's shape off the layers that vLLM built for one GPU."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, TypeVar

import torch
from vllm.config import VllmConfig
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.linear import ColumnParallelLinear, LinearBase, RowParallelLinear
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
from vllm.v1.kv_cache_interface import KVCacheLayerConfig, MambaSpec, MLAAttentionSpec

from coda.costs.gpu import Gpu
from coda.costs.model import AttentionKind, AttentionLayers, Experts, Linear, ModelShape, Precision

Layer = TypeVar("Layer", Linear, Experts, AttentionLayers)


def weight_bytes(model: torch.nn.Module, *, with_vocabulary: bool = True) -> int:
    """`with_vocabulary` counts the embeddings and the output head, which a drafter borrows."""
    modules = [m for m in model.modules() if with_vocabulary or not _is_vocabulary(m)]
    tensors = {id(p): p for module in modules for p in module.parameters(recurse=False)}
    return sum(tensor.nbytes for tensor in tensors.values())


def read_shape(
    model: torch.nn.Module,
    caches: Mapping[str, KVCacheLayerConfig],
    num_layers: int,
    config: VllmConfig,
    gpu: Gpu,
) -> ModelShape:
    """`caches` holds the KV of each of the model's layers that attends or has a state."""
    modules, layers = list(model.modules()), config.compilation_config.static_forward_context
    states = [c.spec for c in caches.values() if isinstance(c.spec, MambaSpec)]
    attention = (
        _attention(layers[name], cache, config)
        for name, cache in caches.items()
        if not isinstance(cache.spec, MambaSpec)
    )
    num_gpus = config.parallel_config.tensor_parallel_size
    shape = ModelShape(
        num_layers=num_layers,
        hidden_size=config.model_config.get_hidden_size(),
        vocab_size=-(-config.model_config.get_vocab_size() // num_gpus),
        linears=_counted(_linear(m, gpu) for m in modules if isinstance(m, LinearBase)),
        attention=_counted(filter(None, attention)),
        experts=_counted(_experts(m, gpu) for m in modules if isinstance(m, RoutedExperts)),
        num_recurrent_layers=len(states),
        state_bytes=sum(spec.real_page_size_bytes for spec in states) // max(1, len(states)),
    )
    return replace(shape, other_bytes=weight_bytes(model) - shape.weight_bytes)


def _is_vocabulary(module: torch.nn.Module) -> bool:
    return isinstance(module, VocabParallelEmbedding)


def _counted(layers: Iterable[Layer]) -> tuple[Layer, ...]:
    return tuple(replace(layer, count=count) for layer, count in Counter(layers).items())


def _precision(module: torch.nn.Module, num_weights: int, gpu: Gpu) -> Precision:
    """By the bytes of its parameters, so that no quantization method has to be known by name."""
    tensors = list(module.parameters(recurse=False))
    bytes_per_weight = sum(tensor.nbytes for tensor in tensors) / max(1, num_weights)
    if not 0.1 < bytes_per_weight < 1.5:  # With none of its own, it is fused into another layer.
        return Precision.BF16
    if bytes_per_weight > 0.9:
        return Precision.FP8
    has_fp8_scales = any(tensor.dtype == torch.float8_e4m3fn for tensor in tensors)
    return Precision.NVFP4 if has_fp8_scales and gpu.has_fp4 else Precision.W4A16


def _linear(layer: LinearBase, gpu: Gpu) -> Linear:
    outputs = getattr(layer, "output_size_per_partition", layer.output_size)
    inputs = getattr(layer, "input_size_per_partition", layer.input_size)
    made = Linear(1, outputs, inputs, _precision(layer, outputs * inputs, gpu), None)
    if isinstance(layer, ColumnParallelLinear):
        return replace(made, split="outputs")
    return replace(made, split="inputs") if isinstance(layer, RowParallelLinear) else made


def _experts(layer: RoutedExperts, gpu: Gpu) -> Experts:
    moe = layer.moe_config
    made = Experts(
        1,
        moe.num_experts,
        moe.experts_per_token,
        moe.hidden_dim,
        moe.intermediate_size_per_partition,
        Precision.BF16,
        num_matrices=3 if moe.is_act_and_mul else 2,
        num_ranks=moe.moe_parallel_config.ep_size,
    )
    num_weights = moe.num_local_experts * made.expert_weights
    return replace(made, precision=_precision(layer, num_weights, gpu))


def _attention(layer: Any, cache: KVCacheLayerConfig, config: VllmConfig) -> AttentionLayers | None:
    """None for a cache that no query reads, such as the scratch of a compressor."""
    spec, params = cache.spec, cache.manager_config.params
    is_cached = cache.manager_cls.prefix_cacheable(cache.manager_config)
    if not is_cached or "Compressor" in type(layer).__name__:
        return None
    text = config.model_config.hf_text_config
    window = getattr(params, "sliding_window", None) or getattr(
        params, "attention_chunk_size", None
    )
    heads = config.model_config.get_num_attention_heads(config.parallel_config)
    entry_bytes = spec.unpadded_page_size_bytes / spec.num_states / spec.num_kv_heads
    is_narrow = entry_bytes < 1.5 * (spec.head_size + spec.head_size_v)
    plain = AttentionLayers(
        1,
        getattr(layer, "num_heads", heads),
        spec.num_kv_heads,
        spec.head_size,
        spec.head_size_v,
        Precision.FP8 if is_narrow else Precision.BF16,
        reach=window,
        tokens_per_entry=max(1, int(spec.tokens_per_state)),
    )
    if not isinstance(spec, MLAAttentionSpec):
        return plain
    if "index" in type(layer).__name__.lower():
        num_heads = getattr(text, "index_n_heads", plain.num_heads)
        return replace(plain, kind=AttentionKind.INDEXER, num_heads=num_heads)
    latent = replace(plain, value_size=getattr(layer, "kv_lora_rank", spec.head_size))
    if picked := getattr(text, "index_topk", None):
        reach = window or picked * plain.tokens_per_entry
        return replace(latent, kind=AttentionKind.SPARSE, reach=reach)
    expanded = getattr(layer, "qk_head_dim", 0) + getattr(layer, "v_head_dim", 0)
    return replace(latent, kind=AttentionKind.LATENT, expanded_size=expanded)

"""The steps of vLLM's start that need no weights. It runs only in the process of `dry_start`."""

import pickle
import re
from collections import Counter
from typing import Any

from vllm import EngineArgs
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.platforms import current_platform
from vllm.usage.usage_lib import UsageContext
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.attention.backends.utils import get_supported_kv_cache_layouts, resolve_kv_cache_layout
from vllm.v1.core import kv_cache_planning as planning
from vllm.v1.core import kv_cache_utils as kv_utils
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.kv_cache_interface import KVCacheConfig, KVCacheLayerConfig
from vllm.v1.worker.gpu.attn_utils import get_kv_cache_layer_configs, get_shared_kv_cache_layers

from coda.costs.gpu import Gpu
from coda.costs.setup import KvLayout
from coda.engine.compat import absent_gpu
from coda.engine.virtual.dry_start import Refused, Start, Started
from coda.engine.virtual.shapes import read_shape, weight_bytes

OVERHEAD_BYTES = 5 << 30
"""Assumed for each GPU: the CUDA context, activations, graphs and the buffers of kernels."""
MIN_KV_BYTES = 1 << 30
MAX_LAYERS = 1000

Caches = dict[str, KVCacheLayerConfig]


def start_weightless(start: Start, gpu: Gpu) -> Started | Refused:
    try:
        config = _configure(start)
        with (
            set_current_vllm_config(config),
            set_default_torch_dtype(config.model_config.dtype),
            absent_gpu.building(start.num_gpus),
        ):
            return _build(config, gpu)
    except Exception as error:  # vLLM and transformers refuse with every kind of error.
        return Refused(_cause(error))


def _cause(error: Exception) -> str:
    if "trust_remote_code" in str(error):
        return "its configuration needs the model's own code, which the simulator never runs"
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    if lines and "validation error" in lines[0].lower():  # pydantic's heading precedes the message.
        lines = lines[1:]
    message = " ".join(lines).partition(" [type=")[0].removeprefix("Value error, ")
    message = re.split(" Supported architectures| This could be because", message)[0]
    message = message[:400].rstrip(".")
    return (
        message
        if message and isinstance(error, ValueError)
        else f"{type(error).__name__} {message}"
    )


def _configure(start: Start) -> VllmConfig:
    drafter = {"method": start.drafter, "num_speculative_tokens": start.num_drafts}
    config = EngineArgs(
        start.model,
        skip_tokenizer_init=True,
        language_model_only=True,
        enforce_eager=True,
        max_model_len=-1,
        block_size=start.block_size,
        kv_cache_dtype=start.kv_cache_dtype,
        tensor_parallel_size=start.num_gpus,
        enable_expert_parallel=start.is_expert_parallel,
        speculative_config=drafter if start.drafter else None,
    ).create_engine_config(UsageContext.OPENAI_API_SERVER)
    model = config.model_config
    if model.runner_type != "generate" or model.is_encoder_decoder:
        raise ValueError("it is not a decoder that generates text")
    head = config.speculative_config
    if start.drafter == "mtp" and head.draft_model_config.architectures == model.architectures:
        raise ValueError("vLLM knows no MTP head for it")
    if not 0 < model.get_total_num_hidden_layers() <= MAX_LAYERS:
        raise ValueError(f"num_hidden_layers must be from 1 to {MAX_LAYERS:,}")
    return config


def _build(config: VllmConfig, gpu: Gpu) -> Started | Refused:
    num_gpus, drafter = config.parallel_config.tensor_parallel_size, config.speculative_config
    layers, head = config.compilation_config.static_forward_context, None
    model, own = initialize_model(config), set(layers)
    if drafter and drafter.method == "mtp":
        head = initialize_model(config, model_config=drafter.draft_model_config)
        for name in layers.keys() - own:
            layers[name].is_draft_layer = True
    weights = weight_bytes(model) + (weight_bytes(head, with_vocabulary=False) if head else 0)
    usable = int(gpu.memory_bytes * config.cache_config.resolved_gpu_memory_utilization)
    usable -= OVERHEAD_BYTES
    if usable - weights < MIN_KV_BYTES:
        return Refused("the weights do not fit", weights + MIN_KV_BYTES - usable, weights)

    current_platform.update_block_size_for_backend(config)
    caches = get_kv_cache_layer_configs(config)
    backends = [layers[name].get_attn_backend() for name in caches]
    kv_config = _plan_kv(config, caches, backends, usable - weights)
    read = caches | {n: caches[owner] for n, owner in get_shared_kv_cache_layers(config).items()}
    num_layers = config.model_config.get_total_num_hidden_layers()
    shard = read_shape(model, {n: c for n, c in read.items() if n in own}, num_layers, config, gpu)
    mtp = head and read_shape(head, {n: c for n, c in read.items() if n not in own}, 1, config, gpu)

    # vLLM's offloading keeps one copy of what every rank holds alike.
    is_replicated = config.model_config.use_mla and kv_config.kv_tp_replicas == num_gpus
    copies = 1 if is_replicated else num_gpus
    block_bytes = copies * (kv_config.kv_cache_tensors[0].size // kv_config.num_blocks)
    names = Counter(backend.get_name() for backend in backends if not backend.is_ssm())
    return Started(
        shard=shard,
        mtp=mtp,
        backend=max(names, key=names.__getitem__, default=""),
        max_model_len=config.model_config.max_model_len,
        max_num_batched_tokens=config.scheduler_config.max_num_batched_tokens,
        max_num_seqs=config.scheduler_config.max_num_seqs,
        num_copies=copies,
        hash_tokens=kv_config.hash_block_size,
        num_blocks=kv_config.num_blocks,
        block_bytes=block_bytes,
        layout=_layout(config, kv_config, block_bytes),
    )


def _plan_kv(
    config: VllmConfig, caches: Caches, backends: list[Any], kv_bytes: int
) -> KVCacheConfig:
    """As `EngineCore._initialize_kv_caches` does."""
    layouts = [layout.name for layout in get_supported_kv_cache_layouts([*dict.fromkeys(backends)])]
    resolve_kv_cache_layout(config, [layouts], list(caches.values()))
    groups = planning.get_global_kv_cache_groups(config, [caches])
    planned = planning.get_kv_cache_configs(config, [caches], [kv_bytes], groups)
    kv_config, cache = kv_utils.generate_scheduler_kv_cache_config(planned), config.cache_config
    kv_config.kv_cache_layout, cache.num_gpu_blocks = cache.kv_cache_layout, kv_config.num_blocks
    cache.block_size = min(g.block_size for g in kv_config.kv_cache_groups if g.prefix_cacheable)
    config.validate_block_size()
    sizes = kv_utils.resolve_kv_cache_block_sizes(kv_config, config)
    kv_config.hash_block_size = sizes[1]
    kv_config.cache_hit_alignment_tokens = kv_utils.resolve_cache_hit_alignment_tokens(
        kv_config, config, *sizes
    )
    return kv_config


def _layout(config: VllmConfig, kv_config: KVCacheConfig, block_bytes: int) -> KvLayout:
    token_blocks, request_blocks = 0.0, 0
    for group in kv_config.kv_cache_groups:
        params = group.manager_config.params
        if issubclass(group.manager_cls, FullAttentionManager):
            token_blocks += 1 / group.block_size
        else:
            request_blocks += 2 + getattr(params, "sliding_window", 0) // group.block_size
            request_blocks += getattr(params, "num_speculative_blocks", 0)
    return KvLayout(
        configs=pickle.dumps((config.cache_config, kv_config)),
        token_bytes=token_blocks * block_bytes,
        request_bytes=request_blocks * block_bytes,
        is_recurrent=kv_config.has_mamba_layers,
    )

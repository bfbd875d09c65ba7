"""Which plans can run on a GPU, given the engine's features and a layer's."""

from vllm import envs
from vllm.config import VllmConfig
from vllm.model_executor.layers.attention import Attention
from vllm.v1.attention.backend import AttentionType, max_decode_query_len

from coda.kernels.geometry import MAX_DECODE_TOKENS, Geometry
from coda.kernels.gpu.attention import supports
from coda.settings import Attention as Plan


def obstacle(config: VllmConfig, plan: Plan) -> str | None:
    """The name of a feature in use under which steps cannot be divided by `plan`, if any."""
    model, parallel = config.model_config, config.parallel_config
    found = {
        "MLA": model.use_mla,
        # vLLM allows it only under full CUDA graphs.
        "adaptive verification": plan == Plan.COHORTS
        and getattr(config.speculative_config, "enable_adaptive_verification", False),
        f"more than {MAX_DECODE_TOKENS - 1} drafts": max_decode_query_len(config)
        > MAX_DECODE_TOKENS,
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


def has_fp8_cache(layer: Attention) -> bool:
    """E4M3, with a scale for the whole layer or for each KV head."""
    return layer.kv_cache_dtype in ("fp8", "fp8_e4m3")


def possible_plans(config: VllmConfig, layer: Attention) -> set[Plan]:
    # A subclass of the layer may rewrite the batch, as chunked local attention does.
    if not (
        type(layer) is Attention
        and layer.attn_type == AttentionType.DECODER
        and layer.sliding_window is None
    ):
        return {Plan.WHOLE}
    heads = Geometry(layer.num_heads, layer.num_kv_heads, layer.head_size, block_size=1)
    is_plain = (
        layer.impl.sinks is None
        and layer.impl.alibi_slopes is None
        and not layer.impl.logits_soft_cap
        and getattr(layer.impl, "chunk_lookback", -1) < 0
        and (layer.kv_cache_torch_dtype == layer.dtype or has_fp8_cache(layer))
        and layer.head_size_v == layer.head_size
        and supports(heads, layer.dtype)
    )
    divided = [Plan.COHORTS, Plan.BALANCED] if is_plain else [Plan.COHORTS]
    return {Plan.WHOLE, *(plan for plan in divided if not obstacle(config, plan))}

"""Small configurations of each kind of model, in the architectures that vLLM really serves."""

import json

_COMMON = {
    "dtype": "bfloat16",
    "hidden_size": 1024,
    "intermediate_size": 2048,
    "num_hidden_layers": 4,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "vocab_size": 32_000,
    "max_position_embeddings": 131_072,
}
_EXPERTS = {"num_experts": 16, "num_experts_per_tok": 2, "moe_intermediate_size": 512}
_LATENT = {
    **_COMMON,
    **_EXPERTS,
    "n_routed_experts": 16,
    "n_shared_experts": 1,
    "n_group": 1,
    "topk_group": 1,
    "first_k_dense_replace": 1,
    "num_key_value_heads": 16,
    "q_lora_rank": 512,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "num_nextn_predict_layers": 1,
}


def _named(architecture, model_type, *tables, **fields):
    merged = {key: value for table in tables for key, value in table.items()}
    return {"architectures": [architecture], "model_type": model_type, **merged, **fields}


CONFIGS = {
    "dense": _named("Qwen3ForCausalLM", "qwen3", _COMMON, head_dim=128),
    "experts": _named(
        "Qwen3MoeForCausalLM",
        "qwen3_moe",
        _COMMON,
        _EXPERTS,
        head_dim=128,
        quantization_config={
            "quant_method": "fp8",
            "activation_scheme": "dynamic",
            "weight_block_size": [128, 128],
        },
    ),
    "latent": _named("DeepseekV3ForCausalLM", "deepseek_v3", _LATENT),
    "sparse": _named(
        "DeepseekV32ForCausalLM",
        "deepseek_v32",
        _LATENT,
        index_topk=2048,
        index_n_heads=64,
        index_head_dim=128,
    ),
    "windowed": _named(
        "GptOssForCausalLM",
        "gpt_oss",
        _COMMON,
        head_dim=64,
        num_local_experts=16,
        num_experts_per_tok=2,
        sliding_window=128,
        layer_types=["sliding_attention", "full_attention"] * 2,
    ),
    "hybrid": _named(
        "Qwen3NextForCausalLM",
        "qwen3_next",
        _COMMON,
        _EXPERTS,
        head_dim=128,
        layer_types=[*["linear_attention"] * 3, "full_attention"],
    ),
}


def write(folder, kind, **changes):
    """Returns the file's path."""
    path = folder / f"{kind}.json"
    path.write_text(json.dumps(CONFIGS[kind] | changes))
    return str(path)

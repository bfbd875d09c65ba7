"""A tiny Llama with random weights and a made-up vocabulary, written without any download.

vLLM's own dummy weights are so small that the output ignores the context. With these it changes
when any part of the KV does, so equal output means something.
"""

import json
from pathlib import Path

import numpy as np

VOCABULARY, HIDDEN, HEAD = 4096, 128, 64
CHAT_TEMPLATE = "{% for m in messages %}{{ m['content'] }} {% endfor %}"


def write(folder: Path, *, layers: int = 2, max_tokens: int = 8192, seed: int = 0) -> Path:
    from safetensors.numpy import save_file
    from tokenizers import Tokenizer, models, pre_tokenizers

    folder.mkdir(parents=True, exist_ok=True)
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "dtype": "float32",
        "vocab_size": VOCABULARY,
        "hidden_size": HIDDEN,
        "intermediate_size": 2 * HIDDEN,
        "num_hidden_layers": layers,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "head_dim": HEAD,
        "max_position_embeddings": max_tokens,
        "tie_word_embeddings": False,
        "bos_token_id": 0,
        "eos_token_id": 0,
    }
    (folder / "config.json").write_text(json.dumps(config))

    rng = np.random.default_rng(seed)
    shapes = {"model.embed_tokens": (VOCABULARY, HIDDEN), "lm_head": (VOCABULARY, HIDDEN)}
    shapes["model.norm"] = (HIDDEN,)
    for layer in range(layers):
        for name, shape in {
            "input_layernorm": (HIDDEN,),
            "post_attention_layernorm": (HIDDEN,),
            "self_attn.q_proj": (2 * HEAD, HIDDEN),
            "self_attn.k_proj": (HEAD, HIDDEN),
            "self_attn.v_proj": (HEAD, HIDDEN),
            "self_attn.o_proj": (HIDDEN, 2 * HEAD),
            "mlp.gate_proj": (2 * HIDDEN, HIDDEN),
            "mlp.up_proj": (2 * HIDDEN, HIDDEN),
            "mlp.down_proj": (HIDDEN, 2 * HIDDEN),
        }.items():
            shapes[f"model.layers.{layer}.{name}"] = shape
    weights = {
        f"{name}.weight": np.ones(shape) if len(shape) == 1 else rng.normal(0, 0.12, shape)
        for name, shape in shapes.items()
    }
    save_file({k: w.astype(np.float32) for k, w in weights.items()}, folder / "model.safetensors")

    tokenizer = Tokenizer(models.WordLevel({f"w{i}": i for i in range(VOCABULARY)}, "w1"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(folder / "tokenizer.json"))
    about = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": CHAT_TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(about))
    return folder


def kv_bytes_per_token(layers: int = 2) -> int:
    return layers * 2 * HEAD * 4

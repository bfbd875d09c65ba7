"""Tiny models of real architectures with random weights, and transformers' answers for them."""

import json

import torch
import transformers
from safetensors.torch import save_file

from testkit import tiny_model

SHAPE = {
    "vocab_size": tiny_model.VOCABULARY,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 1024,
    "initializer_range": 0.12,  # With the usual 0.02 the output ignores the context.
    "tie_word_embeddings": False,
}
ARCHITECTURES = {
    "full": ("llama", {"num_hidden_layers": 2}),
    "window and full": (
        "gemma3_text",
        {
            "num_hidden_layers": 3,
            "layer_types": ["sliding_attention", "sliding_attention", "full_attention"],
            "sliding_window": 80,
            "query_pre_attn_scalar": 32,
        },
    ),
    "gated delta": (
        "qwen3_5_text",
        {
            "num_hidden_layers": 3,
            "layer_types": ["linear_attention", "linear_attention", "full_attention"],
            "linear_num_key_heads": 1,
            "linear_num_value_heads": 2,
            "linear_key_head_dim": 32,
            "linear_value_head_dim": 32,
        },
    ),
}


def write(name, folder):
    """Returns the model as transformers runs it."""
    model_type, own = ARCHITECTURES[name]
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **SHAPE | own)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    for weight_name, weight in model.named_parameters():
        if weight_name.endswith("A_log"):  # Long memories, so that a wrong state shows.
            weight.data.fill_(-4)
    tiny_model.write(folder)  # For its tokenizer.
    model.save_pretrained(folder)
    return model


def write_adapter(model, folder, seed):
    """A LoRA on every layer's keys and values. Returns the weights' changes, by name."""
    generator, tensors, changes = torch.Generator().manual_seed(seed), {}, {}
    for name, module in model.named_modules():
        if name.endswith(("k_proj", "v_proj")):
            down = torch.randn(8, module.in_features, generator=generator) * 0.2
            up = torch.randn(module.out_features, 8, generator=generator) * 0.2
            tensors[f"base_model.model.{name}.lora_A.weight"] = down
            tensors[f"base_model.model.{name}.lora_B.weight"] = up
            changes[f"{name}.weight"] = up @ down
    folder.mkdir(exist_ok=True)
    save_file(tensors, folder / "adapter_model.safetensors")
    about = {"r": 8, "lora_alpha": 8, "target_modules": ["k_proj", "v_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(about))
    return changes


def is_greedy(model, prompt, answer, changes=None):
    """Whether each token is the reference's best, or ties with it to within rounding."""
    weights = {name: model.get_parameter(name) + by for name, by in (changes or {}).items()}
    with torch.no_grad():
        output = torch.func.functional_call(
            model, weights, torch.tensor([prompt + answer]), {"use_cache": False}
        )
    logits = output.logits[0, len(prompt) - 1 : -1]
    return bool((logits.max(-1).values - logits[range(len(answer)), answer] < 2e-3).all())

"""The check's two models with random weights, and the flags that their engines start with."""

import os
from pathlib import Path

from gpu_check import host
from gpu_check.stage_run import StageRun
from testkit import tiny_model

GIB = 1 << 30
GAIN = 1.36
"""Of each matrix. With the usual initialisation, the output would ignore the context."""
SHARPNESS = {"full": 3, "hybrid": 5}
"""Multiplies attention scores. Nearly equal weights would average a long context away, and very
unequal ones amplify rounding from layer to layer. The hybrid has one such layer."""


def _architecture(kind: str, has_gpu: bool) -> tuple[str, dict[str, object]]:
    """Qwen3-Coder-30B's attention heads, or Qwen3.5-35B's. Both are dense, narrow and shallow."""
    if kind == "full":
        heads = {"num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128}
        return "qwen3", heads | {"num_hidden_layers": 4 if has_gpu else 2}
    layers = ["linear_attention"] * (3 if has_gpu else 2) + ["full_attention"]
    heads = {"num_attention_heads": 16, "num_key_value_heads": 2, "head_dim": 256}
    # The CPU's recurrence is a loop over tokens, and a state must fit in a short block.
    key_heads, size = (16, 128) if has_gpu else (1, 32)
    return "qwen3_5_text", heads | {
        "num_hidden_layers": len(layers),
        "layer_types": layers,
        "linear_num_key_heads": key_heads,
        "linear_num_value_heads": 2 * key_heads,
        "linear_key_head_dim": size,
        "linear_value_head_dim": size,
    }


def window(has_gpu: bool) -> int:
    """On a GPU it is long enough for the tiers to use chunks of several blocks, as in serving."""
    return 40_960 if has_gpu else 768


def write_config(kind: str, folder: Path, *, has_gpu: bool):
    """All but the weights. Returns transformers' configuration."""
    import transformers

    model_type, own = _architecture(kind, has_gpu)
    hidden = 1024 if has_gpu else 64
    config = transformers.AutoConfig.for_model(
        model_type,
        vocab_size=tiny_model.VOCABULARY,
        hidden_size=hidden,
        intermediate_size=2 * hidden,
        max_position_embeddings=window(has_gpu),
        tie_word_embeddings=False,
        dtype="bfloat16" if has_gpu else "float32",
        **own,
    )
    config.architectures = [transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)].__name__]
    tiny_model.write(folder)  # For its tokenizer.
    config.save_pretrained(folder)
    return config


def write(kind: str, folder: Path, *, has_gpu: bool):
    """Returns the model as transformers runs it."""
    import torch
    from transformers import AutoModelForCausalLM

    config = write_config(kind, folder, has_gpu=has_gpu)
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    for name, weight in model.named_parameters():
        if name.endswith("embed_tokens.weight"):
            weight.normal_()
        elif weight.dim() == 2:
            weight.normal_(std=GAIN / weight.shape[1] ** 0.5)
        elif name.endswith("q_norm.weight"):  # Qwen3 starts at 1; Qwen3.5 at 0, and adds 1.
            weight += SHARPNESS[kind] - 1
        elif name.endswith("A_log"):  # Long memories, so that a wrong state shows.
            weight.fill_(-6)
    model.save_pretrained(folder)
    return model


class Engine:
    """How every stage starts an engine on one of the models."""

    def __init__(self, run: StageRun, kind: str) -> None:
        self._run, self._kind = run, kind
        self.folder, self.window = run.work / kind, window(run.has_gpu)
        self.dram_bytes = 3 * GIB if run.has_gpu else GIB // 8
        self.dram_flag = f"--dram={self.dram_bytes}"
        self._uncompiled = run.work / f"{kind}.uncompiled"

    def flags(self, *, is_served: bool = False) -> list[str]:
        """Serving sizes the KV cache by the card's free memory, which only a lone engine can."""
        flags = [str(self.folder), f"--max-model-len={self.window}", "--max-num-seqs=32"]
        if not self._run.has_gpu:
            memory = f"--kv-cache-memory-bytes={GIB // 32}"
            return [*flags, "--block-size=32", "--max-num-batched-tokens=256", memory]
        if self._kind == "hybrid" and not host.installed("flashinfer-python"):
            flags.append("--gdn-prefill-backend=triton")
            self._run.stand_in(
                "vLLM's Triton kernel stands in for FlashInfer's gated-delta prefill."
            )
        if not is_served:
            flags += [f"--kv-cache-memory-bytes={GIB}", "--gpu-memory-utilization=0.05"]
        return flags

    def tier_flags(self, disk: str) -> list[str]:
        return [self.dram_flag, f"--disk={disk}", f"--disk-size={2 * self.dram_bytes}"]

    def environment(self) -> dict[str, str]:
        environment = dict(os.environ)
        if self._run.has_gpu and not host.installed("flashinfer-python"):
            environment["VLLM_USE_FLASHINFER_SAMPLER"] = "0"
            self._run.stand_in("vLLM's own sampler stands in for FlashInfer's.")
        if self._uncompiled.exists():
            environment["VLLM_USE_BREAKABLE_CUDAGRAPH"] = "1"
            self._run.stand_in(
                f"Breakable CUDA graphs stand in for torch.compile on the {self._kind} model, "
                f"because stock vLLM failed with it: {self._uncompiled.read_text()}"
            )
        return environment

    def avoid_compiling(self, cause: str) -> None:
        """From now on, in every stage."""
        self._uncompiled.write_text(cause)

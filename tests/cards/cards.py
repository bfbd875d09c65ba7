"""NVIDIA's cards as their driver describes them, and the configs of models to serve on them."""

import json
import os
from typing import NamedTuple

from coda.engine.start import models


class Card(NamedTuple):
    name: str
    mebibytes: int
    capability: tuple[int, int]


CARDS = {
    "RTX4090": Card("NVIDIA GeForce RTX 4090", 24564, (8, 9)),
    "RTX5090": Card("NVIDIA GeForce RTX 5090", 32607, (12, 0)),
    "A100-40": Card("NVIDIA A100-SXM4-40GB", 40960, (8, 0)),
    "L40S": Card("NVIDIA L40S", 46068, (8, 9)),
    "A100-80": Card("NVIDIA A100-SXM4-80GB", 81920, (8, 0)),
    "H100": Card("NVIDIA H100 80GB HBM3", 81559, (9, 0)),
    "H200": Card("NVIDIA H200", 143771, (9, 0)),
    "B200": Card("NVIDIA B200", 183359, (10, 0)),
}

_QWEN3 = {
    "dtype": "bfloat16",
    "vocab_size": 151936,
    "num_attention_heads": 32,
    "head_dim": 128,
    "max_position_embeddings": 262144,
    "quantization_config": {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "weight_block_size": [128, 128],
    },
}
CONFIGS = {
    models.GPU_DEFAULT: _QWEN3
    | {"architectures": ["Qwen3MoeForCausalLM"], "model_type": "qwen3_moe"}
    | {"num_hidden_layers": 48, "hidden_size": 2048, "num_key_value_heads": 4}
    | {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768},
    models.SMALL_GPU_DEFAULT: _QWEN3
    | {"architectures": ["Qwen3ForCausalLM"], "model_type": "qwen3"}
    | {"num_hidden_layers": 36, "hidden_size": 2560, "num_key_value_heads": 8}
    | {"intermediate_size": 9728},
}


def write_model(folder, config):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder)


def plug_in(monkeypatch, folder, card, count=1, mask=None, mig=()):
    """Put an `nvidia-smi` on the PATH that reports `count` cards, the first in `mig` instances."""
    name, mebibytes, (major, minor) = CARDS[card]
    table = [f"GPU-{i}abc, {mebibytes}, {major}.{minor}" for i in range(count)]
    listing = [f"GPU {i}: {name} (UUID: GPU-{i}abc)" for i in range(count)]
    listing[1:1] = [f"  MIG {kind}     Device  {i}: (UUID: MIG-{i})" for i, kind in enumerate(mig)]
    table, listing = "\n".join(table), "\n".join(listing)
    script = f"#!/bin/sh\ncase $1 in --list-gpus) echo '{listing}';; *) echo '{table}';; esac\n"
    (folder / "nvidia-smi").write_text(script)
    (folder / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(folder), prepend=os.pathsep)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if mask is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", mask)

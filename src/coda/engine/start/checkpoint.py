"""What a model's checkpoint says about the GPUs that it needs. Imports no vLLM."""

import json
import math
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from coda.engine.start import models
from coda.settings import parse_size

GPU_MEMORY_UTILIZATION = 0.92
"""The share of a GPU that is left for weights and KV, unless vLLM's flag gives another."""
_MIN_FP8_BLOCK = 32


@dataclass(frozen=True, slots=True)
class Checkpoint:
    config: Mapping[str, Any] = field(default_factory=dict)
    """Its `config.json`. Empty if that could not be read."""
    weight_bytes: int = 0
    """0 if unknown."""
    weight_names: Collection[str] = ()
    """Empty if unknown."""

    @property
    def shape(self) -> Mapping[str, Any]:
        """The language model's part of the config."""
        return _table(self.config, "text_config") or self.config

    @property
    def num_layers(self) -> int:
        return _count(self.shape, "num_hidden_layers")

    @property
    def has_mtp_head(self) -> bool:
        """By the weights, since quantizers often drop the head and leave it in the config."""
        marks = "mtp.", "mtp_layers.", f"model.layers.{self.num_layers}."
        return any(mark in name for name in self.weight_names for mark in marks)

    @property
    def is_recurrent(self) -> bool:
        """Whether the config speaks of Mamba, linear attention or convolution layers."""
        words = f"{[*self.shape]} {self.shape.get('layer_types')}"
        return any(mark in words for mark in ("mamba", "linear_", "ssm_", "conv", "hybrid"))

    def kv_bytes(self, gpu_bytes: int, vllm_flags: Mapping[str, Any]) -> int:
        """An estimate of the KV cache of a worker whose GPUs have `gpu_bytes` together."""
        share = GPU_MEMORY_UTILIZATION
        with suppress(KeyError, ValueError, TypeError):  # vLLM reports a value that is no number.
            share = min(1.0, max(0.0, float(vllm_flags["gpu_memory_utilization"])))
        return max(0, int(gpu_bytes * share) - self.weight_bytes)

    def loads_on(self, tensor_size: int, *, has_fp8: bool, is_expert_parallel: bool) -> bool:
        """Whether vLLM can shard the model over this many GPUs. True where the config is unclear.

        Each GPU must get whole heads, and whole quantization blocks of each MLP. On GPUs with FP8
        arithmetic, vLLM subdivides the blocks of FP8 experts down to 32.
        """
        shape, quantization = self.shape, _table(self.config, "quantization_config")
        block = expert_block = _block_size(quantization)
        if has_fp8 and quantization.get("quant_method") == "fp8":
            expert_block = math.gcd(block, _MIN_FP8_BLOCK)
        units = {
            "num_attention_heads": 1,
            "linear_num_key_heads": 1,
            "mamba_num_heads": 1,
            "shared_expert_intermediate_size": block,
        }
        if not shape.get("moe_intermediate_size") or shape.get("first_k_dense_replace"):
            units["intermediate_size"] = expert_block if shape.get("num_local_experts") else block
        if not is_expert_parallel:  # Otherwise each GPU gets whole experts.
            units["moe_intermediate_size"] = expert_block
        kv_heads = _count(shape, "num_key_value_heads")  # Fewer of them than GPUs are replicated.
        return tensor_size == 1 or (
            (kv_heads % tensor_size == 0 or tensor_size % kv_heads == 0)
            and all(_count(shape, name) % (tensor_size * unit) == 0 for name, unit in units.items())
        )


_FP8_BLOCKS = {"quant_method": "fp8", "weight_block_size": [128, 128]}
_HEADS = {"num_attention_heads": 32, "quantization_config": _FP8_BLOCKS}
DEFAULTS = {
    models.GPU_DEFAULT: Checkpoint(
        {**_HEADS, "num_key_value_heads": 4, "moe_intermediate_size": 768}, parse_size("29.1GiB")
    ),
    models.SMALL_GPU_DEFAULT: Checkpoint(
        {**_HEADS, "num_key_value_heads": 8, "intermediate_size": 9728}, parse_size("4.3GiB")
    ),
}
"""The default models, so that one can be chosen before anything is downloaded."""


def read(model: str, vllm_flags: Mapping[str, Any]) -> Checkpoint:
    """From the model's folder or the hub. What cannot be read is left for vLLM to report."""
    if model in DEFAULTS:
        return DEFAULTS[model]
    index = _read_json(model, "model.safetensors.index.json", vllm_flags)
    weight_bytes = _count(_table(index, "metadata"), "total_size")
    with suppress(OSError):
        weight_bytes = weight_bytes or (Path(model) / "model.safetensors").stat().st_size
    config = _read_json(model, "config.json", vllm_flags)
    return Checkpoint(config, weight_bytes, tuple(_table(index, "weight_map")))


def _read_json(model: str, name: str, vllm_flags: Mapping[str, Any]) -> Mapping[str, Any]:
    from huggingface_hub import hf_hub_download

    with suppress(Exception):  # The hub's client has many errors, and none of them is fatal here.
        path = Path(model, name)
        if not path.parent.is_dir():
            revision, cache = vllm_flags.get("revision"), vllm_flags.get("download_dir")
            token = vllm_flags.get("hf_token")
            path = Path(
                hf_hub_download(model, name, revision=revision, cache_dir=cache, token=token)
            )
        return dict(json.loads(path.read_bytes()))
    return {}


def _block_size(quantization: Mapping[str, Any]) -> int:
    """How many columns of a weight share a scale, as FP8, AWQ, GPTQ and llm-compressor write it."""
    groups = _table(quantization, "config_groups")
    schemes = [quantization, *(_table(_table(groups, name), "weights") for name in groups)]
    names = ("weight_block_size", "block_structure", "group_size")
    return max(1, *(_count(scheme, name) for scheme in schemes for name in names))


def _table(parent: Mapping[str, Any], name: str) -> Mapping[str, Any]:
    return value if isinstance(value := parent.get(name), dict) else {}


def _count(table: Mapping[str, Any], name: str) -> int:
    """0 unless it is a positive number. Of a list of them, their greatest common divisor."""
    values = value if isinstance(value := table.get(name), list) else [value]
    return math.gcd(*(each for each in values if isinstance(each, int) and each > 0))

"""vLLM's configuration for a model that has capacities but no weights. It needs no network."""

import json
import pickle
import tempfile
from pathlib import Path

import torch
from vllm import EngineArgs
from vllm.config import VllmConfig
from vllm.v1.core.kv_cache_planning import get_global_kv_cache_groups, get_kv_cache_configs
from vllm.v1.core.kv_cache_utils import generate_scheduler_kv_cache_config
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheConfig

from coda.costs.setup import Capacity, KvLayout
from coda.engine.start import launch
from coda.engine.start.additions import write_settings
from coda.errors import UserError
from coda.policy.admission import FRONTIER
from coda.settings import Admission, Policy, WorkerSettings

_SHAPE = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "dtype": "float32",
    "num_hidden_layers": 1,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_attention_heads": 1,
    "vocab_size": 64,
}


def engine_config(
    capacity: Capacity,
    policy: Policy,
    layout: KvLayout | None = None,
    has_remote: bool = False,
    blocks_per_chunk: int = 1,
) -> tuple[VllmConfig, KVCacheConfig]:
    """The counts of blocks are the capacity's. Their bytes are one GPU's, or a stand-in model's."""
    num_blocks = capacity.gpu_bytes // capacity.block_bytes
    if layout is None and (num_blocks - 1) * capacity.block_size < capacity.max_model_len:
        raise UserError(
            f"The GPU's KV memory holds no context of {capacity.max_model_len:,} tokens."
        )
    is_cache_aware = policy.admission is Admission.CACHE_AWARE
    with tempfile.TemporaryDirectory() as folder:
        shape = {**_SHAPE, "max_position_embeddings": capacity.max_model_len}
        Path(folder, "config.json").write_text(json.dumps(shape))
        config = EngineArgs(
            model=folder,
            skip_tokenizer_init=True,
            enforce_eager=True,
            async_scheduling=False,
            block_size=capacity.block_size,
            max_num_batched_tokens=capacity.max_num_batched_tokens,
            max_num_seqs=capacity.max_num_seqs,
            cache_aware_admission_window=FRONTIER * is_cache_aware,
            cache_aware_admission_threshold=policy.queueing.cache_aware_threshold,
            additional_config={"coda": write_settings(WorkerSettings(policy))},
        ).create_engine_config()

    if layout is None:
        kv_config = _full_attention(config, num_blocks)
    else:
        config.cache_config, kv_config = pickle.loads(layout.configs)

    if dram_blocks := capacity.dram_bytes // capacity.block_bytes:
        disk = Path() if capacity.disk_bytes else None
        block_bytes = kv_config.kv_cache_tensors[0].size // kv_config.num_blocks
        sizes = launch.TierSizes(
            "virtual", dram_blocks * block_bytes, disk, remote="virtual" if has_remote else None
        )
        config.kv_transfer_config = launch.transfer_config(sizes)
        config.kv_transfer_config.kv_connector_extra_config.update(
            spec_name="VirtualSpec",
            spec_module_path="coda.engine.virtual.tiers",
            blocks_per_chunk=blocks_per_chunk,
        )
    return config, kv_config


def _full_attention(config: VllmConfig, num_blocks: int) -> KVCacheConfig:
    block_size = config.cache_config.block_size
    spec = AttentionSpec(block_size=block_size, num_kv_heads=1, head_size=64, dtype=torch.float32)
    layers = [{"layer": FullAttentionManager.layer_config(spec)}]
    config.cache_config.kv_cache_layout = "LBHNC"
    groups = get_global_kv_cache_groups(config, layers)
    kv_configs = get_kv_cache_configs(config, layers, [num_blocks * spec.page_size_bytes], groups)
    kv_config = generate_scheduler_kv_cache_config(kv_configs)
    kv_config.hash_block_size = kv_config.cache_hit_alignment_tokens = block_size
    config.cache_config.num_gpu_blocks = kv_config.num_blocks
    return kv_config

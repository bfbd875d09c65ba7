"""Each kind of model on the real scheduler. vLLM's own planner turns its layers into groups.

Layer counts and head sizes are those of real models. Windows, states and blocks are smaller, so
that a context of 40 blocks slides through several windows and passes many checkpoints.
"""

import copy
import functools
import json
import random
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from unittest.mock import patch

import torch
from vllm import EngineArgs
from vllm.config import VllmConfig
from vllm.lora.request import LoRARequest
from vllm.model_executor.layers.mamba.mamba_utils import MambaStateShapeCalculator as Shapes
from vllm.v1.attention.backends.registry import MambaAttentionBackendEnum as Recurrence
from vllm.v1.core import kv_cache_planning as planning
from vllm.v1.core import kv_cache_utils as kv_utils
from vllm.v1.core import single_type_kv_cache_manager as managers
from vllm.v1.kv_cache_interface import AttentionSpec, KVQuantMode, MambaSpec, MLAAttentionSpec
from vllm.v1.outputs import DraftTokenIds

from coda.engine.compat.speculation import allow_suffix_on_the_cpu
from coda.engine.start import launch
from coda.engine.start.additions import write_settings
from coda.engine.virtual import worker as virtual
from coda.engine.virtual.config import _SHAPE
from coda.policy.admission import Prefix
from coda.settings import WorkerSettings
from tests.engine.rig import BLOCK, Rig

NUM_DRAFTS = 3
FP8 = {"dtype": torch.uint8, "kv_quant_mode": KVQuantMode.FP8_PER_TENSOR}


def attention(block_size=BLOCK, heads=8, head_size=128, **more):
    fields = {"num_kv_heads": heads, "head_size": head_size, "dtype": torch.bfloat16} | more
    return AttentionSpec(block_size=block_size, **fields)


def full(**spec):
    return managers.FullAttentionManager.layer_config(attention(**spec))


def window(tokens, **spec):
    return managers.SlidingWindowManager.layer_config(attention(**spec), sliding_window=tokens)


def chunked(tokens):
    kind = managers.ChunkedLocalAttentionManager
    return kind.layer_config(attention(), attention_chunk_size=tokens)


def mla(head_size=576, dtype=torch.bfloat16):
    spec = MLAAttentionSpec(block_size=BLOCK, num_kv_heads=1, head_size=head_size, dtype=dtype)
    return managers.FullAttentionManager.layer_config(spec)


def state(kind, block_size=BLOCK, **params):
    """Padded to an attention layer's page, as vLLM's platforms do."""
    shapes = {
        Recurrence.MAMBA2: Shapes.mamba2_state_shape(1, 256, 1, 4, 64, 64, 4),
        Recurrence.GDN_ATTN: Shapes.gated_delta_net_state_shape(1, 2, 4, 64, 64, 4),
    }[kind]
    spec = MambaSpec(
        block_size=block_size,
        shapes=shapes,
        dtypes=(torch.bfloat16, torch.float32),
        page_size_padded=attention(block_size).page_size_bytes,
        mamba_type=kind,
    )
    return managers.MambaManager.layer_config(spec, enable_prefix_caching=True, **params)


@dataclass(frozen=True, eq=False)
class Model:
    layers: list
    flags: dict = field(default_factory=dict)
    drafter: str | None = None


def delta(block_size=BLOCK, **params):
    return [*[state(Recurrence.GDN_ATTN, block_size, **params)] * 3, full(block_size=block_size)]


CHECKPOINTING = {"num_prefill_checkpoint_blocks": 1, "prefill_checkpoint_alignment": BLOCK}
MODELS = {
    "mla": Model([mla()] * 61),
    "mla with an indexer": Model([mla(), mla(132, torch.uint8)] * 61),
    "fp8": Model([full(**FP8)] * 48),
    "window": Model([window(128)] * 32),
    "window and full": Model([window(128, head_size=64), full(head_size=64)] * 18),
    "five windows and full": Model([*[window(96)] * 5, full()] * 8),
    "window and fp8 full": Model([window(128), full(**FP8)] * 18),
    "chunked and full": Model([*[chunked(256)] * 3, full()] * 12),
    "mamba": Model([state(Recurrence.MAMBA2)] * 64),
    "mamba and full": Model([*[state(Recurrence.MAMBA2)] * 6, full()] * 4),
    "gated delta": Model(delta() * 12),
    "gated delta, hits inside blocks": Model(
        delta(2 * BLOCK, **CHECKPOINTING) * 12, {"prefix_match_unit": BLOCK}
    ),
    "gated delta with a drafter": Model(
        [*delta(num_speculative_blocks=NUM_DRAFTS) * 12, full()], drafter="eagle"
    ),
    "eagle": Model([full()] * 33, drafter="eagle"),
    "ngram": Model([full()] * 32, drafter="ngram"),
    "lora": Model([full()] * 32, {"enable_lora": True, "max_loras": 2}),
    "tensor parallel": Model(
        [window(128, heads=4), full(heads=4)] * 18, {"tensor_parallel_size": 2}
    ),
}


@functools.cache
def _base_config(drafter, max_tokens, **flags):
    # The CPU's model runner has no speculative decoding, but no model runs here.
    allow_suffix_on_the_cpu()  # It patches once, so within the next patch it would be undone.
    allow = patch.object(
        VllmConfig, "_get_standalone_cpu_model_runner_unsupported_features", lambda _: []
    )
    with tempfile.TemporaryDirectory() as folder, allow:
        shape = _SHAPE | {"max_position_embeddings": max_tokens, "num_attention_heads": 2}
        Path(folder, "config.json").write_text(json.dumps(shape))
        drafters = {"eagle": {"model": folder}, "ngram": {"prompt_lookup_max": 3}}
        if drafter:
            asked = {"method": drafter, "num_speculative_tokens": NUM_DRAFTS}
            flags["speculative_config"] = asked | drafters[drafter]
        return EngineArgs(
            model=folder,
            skip_tokenizer_init=True,
            enforce_eager=True,
            block_size=BLOCK,
            max_num_batched_tokens=max(256, max_tokens // 16),
            max_num_seqs=16,
            **flags,
        ).create_engine_config()


class _Worker(virtual.VirtualWorker):
    """Adds what the simulator's worker leaves out: drafts, adapters and ranks."""

    def request(self, job):
        request, lookahead = super().request(job), self.scheduler.num_hash_lookahead_tokens
        request._block_hasher = lambda r: [
            job.new_hash() for _ in range(len(r.block_hashes), (r.num_tokens - lookahead) // BLOCK)
        ]
        if self.scheduler.lora_config and (number := self.adapter_of(job)):
            request.lora_request = LoRARequest(f"adapter {number}", number, "adapters")
        return request

    def adapter_of(self, job):
        return sum((job.session or "").encode()) % 4

    def start_step(self):
        step, sampled, duration_ms = super().start_step()
        for request_id, tokens in zip(step.num_scheduled_tokens, sampled, strict=True):
            tokens *= 1 + self.rng.randint(
                0, len(step.scheduled_spec_decode_tokens.get(request_id, ()))
            )
        return step, sampled, duration_ms

    def end_step(self, step, sampled):
        scheduler, ranks = self.scheduler, self.scheduler.parallel_config.world_size
        metadata = virtual.OffloadingWorkerMetadata
        with patch.object(
            virtual, "OffloadingWorkerMetadata", lambda jobs: metadata(dict.fromkeys(jobs, ranks))
        ):
            super().end_step(step, sampled)
        if scheduler.num_spec_tokens and not scheduler.scheduler_config.async_scheduling:
            rows = list(step.num_scheduled_tokens)
            scheduler.update_draft_token_ids(DraftTokenIds(rows, [[7] * NUM_DRAFTS for _ in rows]))

    def _count_hits(self, request):
        self._jobs[request.request_id].hit_tokens["restored"] = request.num_computed_tokens


class ModelRig(Rig):
    """Sizes are in multiples of what one request of `max_blocks` blocks holds at most."""

    def __init__(self, name, preset="coda", *, gpu=1.5, dram=0, disk=0, max_blocks=44, **more):
        self.model, self._sizes, self._max_tokens = (
            MODELS[name],
            (gpu, dram, disk),
            max_blocks * BLOCK,
        )
        super().__init__(preset, **more)

    def _worker(self, setup, policy, is_async, **options):
        config, kv_config = self._configs(policy, is_async)
        block_size, hash_block_size = kv_utils.resolve_kv_cache_block_sizes(kv_config, config)
        kv_config.hash_block_size = hash_block_size
        kv_config.cache_hit_alignment_tokens = kv_utils.resolve_cache_hit_alignment_tokens(
            kv_config, config, block_size, hash_block_size
        )
        sizes = {"block_size": block_size, "hash_block_size": hash_block_size}

        def sized(base):
            return type(
                base.__name__, (base,), {"__init__": lambda *a, **k: base.__init__(*a, **k | sizes)}
            )

        with patch.multiple(
            virtual,
            engine_config=lambda *_: (config, kv_config),
            CodaScheduler=sized(virtual.CodaScheduler),
            CodaAsyncScheduler=sized(virtual.CodaAsyncScheduler),
        ):
            worker = _Worker(setup, policy, self.host, is_async=is_async, **options)
        worker.rng = random.Random(0)
        self.host.disk.max_bytes = self._sizes[2] * self.one_request * self.host.disk.chunk_bytes
        return worker

    def _configs(self, policy, is_async):
        """The steps of `EngineCore._initialize_kv_caches`."""
        model, (gpu, dram, disk) = self.model, self._sizes
        config = copy.deepcopy(_base_config(model.drafter, self._max_tokens, **model.flags))
        config.additional_config = {"coda": write_settings(WorkerSettings(policy))}
        config.scheduler_config.async_scheduling = is_async
        config.cache_config.kv_cache_layout = "LBHNC"
        ranks = config.parallel_config.world_size
        layers = [{f"model.layers.{i}.mixer": kv for i, kv in enumerate(model.layers)}] * ranks
        groups = planning.get_global_kv_cache_groups(config, layers)
        self.one_request = sum(
            g.manager_cls.max_allocated_blocks_per_request(
                g.manager_config, g.block_size, False, config
            )
            for g in groups
        )
        self.one_request = max(self.one_request, 8)  # A state alone takes two.
        block_bytes = max(group.page_size_bytes for group in groups)
        memory = [(int(gpu * self.one_request) + 1) * block_bytes] * ranks
        kv_configs = planning.get_kv_cache_configs(config, layers, memory, groups)
        kv_config = kv_utils.generate_scheduler_kv_cache_config(kv_configs)
        config.cache_config.num_gpu_blocks = kv_config.num_blocks
        config.cache_config.block_size = min(g.block_size for g in kv_config.kv_cache_groups)
        if dram:
            dram_bytes = int(dram * self.one_request) * block_bytes * ranks
            tiers = launch.TierSizes(
                "virtual",
                dram_bytes,
                Path() if disk else None,
                remote=self.host.network and "virtual",
            )
            config.kv_transfer_config = launch.transfer_config(tiers)
            config.kv_transfer_config.kv_connector_extra_config.update(
                spec_name="VirtualSpec", spec_module_path="coda.engine.virtual.tiers"
            )
        return config, kv_config

    def run_until(self, condition, max_steps=3000):
        super().run_until(condition, max_steps)

    def locate(self, hashes):
        return self.scheduler.coda.residency.locate(hashes, len(hashes) * BLOCK, Prefix())

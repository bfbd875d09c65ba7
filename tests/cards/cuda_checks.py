"""Run by test_cuda.py, in a process of its own: a worker's start on each card, up to the weights.

vLLM's own code parses the flags, builds the configuration, picks the attention and expert kernels,
resolves the CUDA graph mode and fits the window. No kernel runs, and the memory that is left for KV
is assumed: the card's, less the weights and `OVERHEAD_BYTES`.
"""

import os
from dataclasses import replace
from types import SimpleNamespace

import pytest

from tests.cards import cards, cuda_platform

# isort: split
import torch
from vllm import EngineArgs, ModelRegistry
from vllm.config import set_current_vllm_config
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.models.qwen3 import Qwen3ForCausalLM
from vllm.model_executor.models.qwen3_moe import Qwen3MoeForCausalLM
from vllm.platforms import current_platform
from vllm.usage.usage_lib import UsageContext
from vllm.utils import flashinfer
from vllm.utils.import_utils import resolve_obj_by_qualname
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.attention.backends.registry import AttentionBackendEnum
from vllm.v1.core.kv_cache_planning import get_global_kv_cache_groups, get_kv_cache_configs
from vllm.v1.worker.gpu.attn_utils import get_kv_cache_layer_configs
from vllm.v1.worker.gpu_worker import Worker
from vllm.v1.worker.utils import AttentionGroup

from coda.cli import gpu_sizing
from coda.engine.attention import gpu
from coda.engine.attention.report import report
from coda.engine.config import configuration
from coda.engine.start import checkpoint, launch, models
from coda.settings import WorkerSettings
from tests.engine.attention.profiles import always_splitting, configure

LARGE, SMALL = models.GPU_DEFAULT, models.SMALL_GPU_DEFAULT
OVERHEAD_BYTES = 3 << 30
FULL_WINDOW = 262_144

for kind in (Qwen3ForCausalLM, Qwen3MoeForCausalLM):  # Or vLLM inspects each in a new process.
    ModelRegistry.register_model(kind.__name__, kind)


def build_layers(worker):
    """In place of loading the model: its attention layers alone."""
    config = worker.vllm_config
    model, parallel = config.model_config, config.parallel_config
    heads, kv_heads = model.get_num_attention_heads(parallel), model.get_num_kv_heads(parallel)
    with set_current_vllm_config(config), set_default_torch_dtype(model.dtype):
        for i in range(model.get_num_layers(parallel)):
            shape = (heads, model.get_head_size(), 1.0, kv_heads)
            Attention(*shape, cache_config=config.cache_config, prefix=f"model.layers.{i}.attn")


@pytest.fixture
def configured(monkeypatch, tmp_path):
    """What `coda serve` chooses on a host, as vLLM's configuration of its first worker."""

    def build(card, *flags, count=1, workers=None):
        cards.plug_in(monkeypatch, tmp_path, card, count)
        cuda_platform.use(card)
        name = gpu_sizing.default_model(flags, workers)
        share = gpu_sizing.divide(name, flags, workers)[0]
        folder = cards.write_model(tmp_path / name, cards.CONFIGS[name])
        flags = [*flags, *share.flags, "--skip-tokenizer-init"]
        args = launch.arguments(folder, flags, WorkerSettings(), launch.TierSizes("id", 32 << 30))
        config = EngineArgs.from_cli_args(args).create_engine_config(UsageContext.OPENAI_API_SERVER)
        return name, config

    monkeypatch.setattr(os, "environ", os.environ.copy())
    monkeypatch.setenv("VLLM_HAS_FLASHINFER_CUBIN", "1")  # As after `vllm download-kernels`.
    yield build
    for name in gpu.BACKENDS.values():
        AttentionBackendEnum[name].clear_override()


@pytest.fixture
def start(monkeypatch):
    """Take a configuration through Coda's worker, and say what would serve."""

    def run(name, config):
        worker = resolve_obj_by_qualname(config.parallel_config.worker_cls)(config)
        worker.load_model()
        with set_current_vllm_config(config):
            current_platform.update_block_size_for_backend(config)
            layers = get_kv_cache_layer_configs(config)
            layer = config.compilation_config.static_forward_context[next(iter(layers))]
            backend, spec = layer.attn_backend, layers[layer.layer_name].spec
            group = AttentionGroup(backend, list(layers), spec, 0)
            if backend.get_name() == "FLASHINFER":  # Its builder allocates on the card.
                group.metadata_builders = [SimpleNamespace()]
            else:
                group.create_metadata_builders(config, torch.device("cpu"))
            support = backend.get_builder_cls().get_cudagraph_support(config, spec)
        graphs = config.compilation_config.resolve_cudagraph_mode_and_sizes(support, "")
        worker.model_runner = SimpleNamespace(attn_groups=[[group]])

        tensor = config.parallel_config.tensor_parallel_size
        weight_bytes = checkpoint.DEFAULTS[name].weight_bytes // tensor
        free_bytes = current_platform.get_device_total_memory() - weight_bytes - OVERHEAD_BYTES
        config.cache_config.kv_cache_layout = "LBNHC"
        groups = get_global_kv_cache_groups(config, [layers])
        get_kv_cache_configs(config, [layers], [free_bytes], groups)
        attention = report(worker)
        version = getattr(layer.impl, "vllm_flash_attn_version", "")
        return SimpleNamespace(
            window=config.model_config.max_model_len,
            backend=f"{backend.get_name()}{version}",
            graphs=graphs.name,
            plan=attention.plan,
            notes=" ".join(attention.notes),
        )

    monkeypatch.setattr(Worker, "__init__", lambda w, c: vars(w).update(vllm_config=c, rank=0))
    monkeypatch.setattr(Worker, "load_model", build_layers)
    # FlashInfer's layers allocate a counter on the card.
    for name in ("get_device_sm_count", "_get_multi_ctas_kv_counter_buffer"):
        monkeypatch.setattr(f"vllm.v1.attention.backends.flashinfer.{name}", lambda *_: 1)
    return run


@pytest.mark.parametrize(
    ("card", "model", "window", "backend"),
    [
        ("RTX4090", SMALL, 121_000, "FLASH_ATTN2"),
        ("A100-40", LARGE, 86_000, "FLASH_ATTN2"),
        ("L40S", LARGE, 141_000, "FLASH_ATTN2"),
        ("A100-80", LARGE, FULL_WINDOW, "FLASH_ATTN2"),
        ("H100", LARGE, FULL_WINDOW, "FLASH_ATTN3"),
        ("H200", LARGE, FULL_WINDOW, "FLASH_ATTN3"),
        ("B200", LARGE, FULL_WINDOW, "FLASHINFER"),
    ],
)
def test_the_defaults_start(configured, start, card, model, window, backend):
    name, config = configured(card)
    assert config.scheduler_config.async_scheduling
    assert config.cache_config.enable_extensible_kv_cache
    assert config.parallel_config.tensor_parallel_size == 1
    assert len(configuration(config)) == 10, "as in a version 1 profile, which is thus found"
    served = start(name, config)
    assert (name, served.window) == (model, pytest.approx(window, abs=1000))
    assert (served.backend, served.graphs, served.plan) == (backend, "FULL_AND_PIECEWISE", "whole")


def test_the_users_window_is_kept_even_where_it_cannot_fit(configured, start):
    assert start(*configured("A100-40", "--max-model-len=50000")).window == 50_000
    with pytest.raises(ValueError, match="KV cache"):
        start(*configured("A100-40", f"--max-model-len={FULL_WINDOW}"))


def experts_load(config, **sizes):
    """Whether vLLM finds a kernel for the large model's experts, and can shard their scales."""
    from vllm.model_executor.layers import fused_moe as moe
    from vllm.model_executor.layers.quantization.fp8 import Fp8MoEMethod

    parallel = replace(moe.config.FusedMoEParallelConfig.make_no_parallel(), **sizes)
    experts = moe.config.FusedMoEConfig(
        *(128, 8, 2048, 768, 128, 128, moe.activation.MoEActivation.SILU, "cuda"),
        *(moe.config.RoutingMethodType.Renormalize, parallel, torch.bfloat16),
    )
    try:
        with set_current_vllm_config(config):
            Fp8MoEMethod(config.quant_config, SimpleNamespace(moe_config=experts))
    except NotImplementedError:
        return False
    return True


@pytest.mark.parametrize(
    ("card", "tensor"),
    [
        *(("A100-40", 2), ("A100-80", 2)),
        *((c, 4) for c in ("RTX4090", "L40S", "H100", "H200", "B200")),
    ],
)
def test_two_workers_on_eight_cards_get_the_largest_size_that_loads(
    configured, start, card, tensor
):
    name, config = configured(card, count=8, workers=2)
    assert (name, config.parallel_config.tensor_parallel_size) == (LARGE, tensor)
    assert max(size for size in (1, 2, 4) if experts_load(config, tp_size=size)) == tensor
    assert start(name, config).window == FULL_WINDOW


def test_whole_experts_let_an_a100_worker_span_four_cards(configured):
    _, config = configured("A100-80", "--enable-expert-parallel", count=8, workers=2)
    assert config.parallel_config.tensor_parallel_size == 4
    assert experts_load(config, ep_size=4, use_ep=True)


COHORTS_WIN = always_splitting(cohorts=0.8, balanced=0.9)


@pytest.mark.parametrize(
    ("card", "flags", "asked", "version", "plan", "graphs"),
    [
        ("A100-80", [], "balanced", 2, "balanced", "FULL_AND_PIECEWISE"),
        ("H100", [], "auto", 2, "cohorts", "PIECEWISE"),
        ("H100", [], "auto", 1, "balanced", "FULL_AND_PIECEWISE"),
        ("H100", ["--enforce-eager"], "auto", 2, "cohorts", "NONE"),
        ("H100", ["-cc.cudagraph_mode=FULL"], "auto", 2, "balanced", "FULL_AND_PIECEWISE"),
        (
            "H100",
            ["-cc.cudagraph_mode=FULL_DECODE_ONLY"],
            "auto",
            2,
            "balanced",
            "FULL_DECODE_ONLY",
        ),
        ("B200", [], "cohorts", 2, "whole", "FULL_AND_PIECEWISE"),
        (
            "B200",
            ["--attention-backend=TRITON_ATTN"],
            "balanced",
            2,
            "balanced",
            "FULL_AND_PIECEWISE",
        ),
    ],
)
def test_the_plan_and_the_graphs_that_result(
    configured, start, tmp_path, card, flags, asked, version, plan, graphs
):
    name, config = configured(card, *flags)
    configure(config, asked, tmp_path, COHORTS_WIN, version)
    measured_for = configuration(config)
    served = start(name, config)
    assert (served.plan, served.graphs) == (plan, graphs)
    assert ("vLLM's own FLASHINFER" in served.notes) == (plan == "whole")
    assert configuration(config) == measured_for, "the scheduler looks for the profile later"


def test_a_profile_that_changes_while_serving_is_not_read_again(configured, start, tmp_path):
    name, config = configured("H100")
    configure(config, "auto", tmp_path, always_splitting(balanced=1.5))
    assert "No profile shows a faster plan" in start(name, config).notes
    (tmp_path / "profile.json").write_text("damaged")
    backend = AttentionBackendEnum.FLASH_ATTN.get_class()
    assert "No profile shows a faster plan" in gpu.why_undivided(config, backend)


def test_a_breakable_graph_model_keeps_graphs_under_cohorts(
    configured, start, tmp_path, monkeypatch
):
    monkeypatch.setenv("VLLM_USE_BREAKABLE_CUDAGRAPH", "1")
    name, config = configured("H100")
    configure(config, "cohorts", tmp_path, COHORTS_WIN)
    served = start(name, config)
    assert (served.plan, served.graphs) == ("cohorts", "PIECEWISE")


def test_each_kind_of_speculation_has_its_own_profile(configured):
    def facts(tokens):
        flag = f'{{"method": "ngram", "num_speculative_tokens": {tokens}}}'
        return configuration(configured("H100", f"--speculative-config={flag}")[1])

    assert facts(3) == facts(3) != facts(5)
    assert "speculation" not in configuration(configured("H100")[1])


def test_a_plain_vllm_serve_finds_ninja_in_codas_worker(configured, start, monkeypatch):
    name, config = configured("H100")
    monkeypatch.setattr(flashinfer, "has_flashinfer_cubin", lambda: False)
    monkeypatch.setattr(flashinfer, "_flashinfer_nvcc_path", lambda: "nvcc")
    monkeypatch.setenv("PATH", "/nowhere")
    flashinfer.has_flashinfer.cache_clear()
    assert not flashinfer.has_flashinfer()
    start(name, config)
    assert flashinfer.has_flashinfer()

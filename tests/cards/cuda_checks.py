"""Run by test_cuda.py, in a process of its own: a worker's start on each card, up to the weights.

vLLM's own code parses the flags, builds the configuration, picks the attention and expert kernels,
resolves the CUDA graph mode and fits the window. No kernel runs, and the memory that is left for KV
is assumed: the card's, less the weights and `OVERHEAD_BYTES`.
"""

import json
import os
import pickle
from dataclasses import astuple, replace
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
from vllm.v1.core.kv_cache_planning import get_global_kv_cache_groups, get_kv_cache_configs
from vllm.v1.worker.gpu.attn_utils import (
    get_kv_cache_layer_configs,
    get_varlen_cudagraph_unsupported_backend,
)
from vllm.v1.worker.gpu_worker import Worker
from vllm.v1.worker.utils import AttentionGroup

from coda.cli import gpu_sizing
from coda.engine.attention import verdict
from coda.engine.attention.report import report
from coda.engine.attention.selection import chosen_plan
from coda.engine.attention.verdict import Outcome, Verdict
from coda.engine.config import configuration
from coda.engine.start import checkpoint, drafters, launch, models
from coda.settings import PRESETS, WorkerSettings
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

    def build(card, *flags, count=1, workers=None, preset=None):
        """Only with a `preset` does the worker get its drafter."""
        cards.plug_in(monkeypatch, tmp_path, card, count)
        cuda_platform.use(card)
        name = gpu_sizing.default_model(flags, workers)
        share = gpu_sizing.divide(name, flags, workers)[0]
        folder = cards.write_model(tmp_path / name, cards.CONFIGS[name])
        flags = [*flags, *share.flags, "--skip-tokenizer-init"]
        settings = WorkerSettings(PRESETS[preset or "coda"], preset=preset or "coda")
        args = launch.arguments(folder, flags, settings, launch.TierSizes("id", 32 << 30))
        if preset:
            drafters.add_to(args)
        config = EngineArgs.from_cli_args(args).create_engine_config(UsageContext.OPENAI_API_SERVER)
        return name, config

    monkeypatch.setattr(os, "environ", os.environ.copy())
    monkeypatch.setenv("VLLM_HAS_FLASHINFER_CUBIN", "1")  # As after `vllm download-kernels`.
    monkeypatch.setenv("CODA_HOME", str(tmp_path / "home"))
    return build


@pytest.fixture
def checks(monkeypatch):
    """In place of the process that checks the kernel: what it was asked, and what it finds."""
    checks = SimpleNamespace(requests=[], finds=Verdict(Outcome.PASSED, "was faster"))

    def run_check(command, request, log):
        checks.requests.append(pickle.loads(request))
        return checks.finds

    monkeypatch.setattr(verdict, "run_check", run_check)
    return checks


@pytest.fixture
def start(monkeypatch, checks):
    """Take a configuration through Coda's worker, and say what would serve."""

    def run(name, config):
        worker = resolve_obj_by_qualname(config.parallel_config.worker_cls)(config)
        worker.load_model()
        with set_current_vllm_config(config):
            current_platform.update_block_size_for_backend(config)
            worker.determine_available_memory()
            worker.compile_or_warm_up_model()
            layers = get_kv_cache_layer_configs(config)
            layer = config.compilation_config.static_forward_context[next(iter(layers))]
            backend, spec = layer.attn_backend, layers[layer.layer_name].spec
            group = AttentionGroup(backend, list(layers), spec, 0)
            if backend.get_name() == "FLASHINFER":  # Its builder allocates on the card.
                group.metadata_builders = [SimpleNamespace()]
            else:
                group.create_metadata_builders(config, torch.device("cpu"))
            support = backend.get_builder_cls().get_cudagraph_support(config, spec)
        query_len = 1 + config.num_speculative_tokens
        graphs = config.compilation_config.resolve_cudagraph_mode_and_sizes(support, "", query_len)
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
            group=group,
        )

    def initialize(worker, config):
        vars(worker).update(vllm_config=config, rank=0, device=torch.device("cpu"))

    def gather(everyone, own, group):
        everyone[:] = [own, getattr(checks, "of_other_rank", own)]

    monkeypatch.setattr(Worker, "__init__", initialize)
    monkeypatch.setattr(Worker, "load_model", build_layers)
    monkeypatch.setattr(Worker, "determine_available_memory", lambda _: 0)
    monkeypatch.setattr(Worker, "compile_or_warm_up_model", lambda _: None)
    monkeypatch.setattr(torch.cuda, "get_device_properties", cuda_platform.properties)
    monkeypatch.setattr(torch.distributed, "all_gather_object", gather)
    ranks = SimpleNamespace(world_size=2, cpu_group=None)
    monkeypatch.setattr("coda.engine.attention.gpu_worker.get_tp_group", lambda: ranks)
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
    assert (served.backend, served.graphs) == (backend, "FULL_AND_PIECEWISE")
    assert served.plan == ("whole" if backend == "FLASHINFER" else "balanced")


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
    assert "The profile shows no faster plan" in start(name, config).notes
    (tmp_path / "profile.json").write_text("damaged")
    assert chosen_plan(config, may_balance=True) == "whole"


def test_the_kernel_is_checked_once_for_each_card_driver_shape_and_source(
    configured, start, checks, monkeypatch
):
    def is_checked(card, *flags):
        before = len(checks.requests)
        assert start(*configured(card, *flags)).plan == "balanced"
        return len(checks.requests) > before

    assert is_checked("H100") and not is_checked("H100")
    (shape,) = checks.requests[0].shapes
    assert astuple(shape) == ("FLASH_ATTN", 32, 4, 128, torch.bfloat16, "auto")
    assert not pickle.loads(checks.requests[0].config).compilation_config.static_forward_context
    assert is_checked("H200")
    assert is_checked("H100", "--kv-cache-dtype=fp8")
    assert is_checked("H100", "--block-size=32")
    monkeypatch.setattr(cuda_platform, "driver", "999.1")
    assert is_checked("H100")
    monkeypatch.setattr(verdict, "source_digest", lambda: "edited")
    assert is_checked("H100")


@pytest.mark.parametrize("outcome", [Outcome.SLOWER, Outcome.FAILED, Outcome.UNFINISHED])
def test_a_kernel_that_did_not_pass_stays_off_with_one_line_whatever_the_profile_says(
    configured, start, checks, tmp_path, coda_log, outcome
):
    checks.finds = Verdict(outcome, "did badly")
    name, config = configured("A100-80")
    configure(config, "auto", tmp_path, always_splitting(balanced=0.5))
    served = start(name, config)
    assert served.plan == "whole" and served.group.backend.__module__.startswith("vllm.")
    assert [line for line in coda_log() if "ttention" in line] == [served.notes]
    assert "did badly" in served.notes


def test_adaptive_verification_keeps_its_graphs_of_unequal_drafts(configured, start):
    flag = '--speculative-config={"method": "suffix", "num_speculative_tokens": 7}'
    name, config = configured("H100", flag, "--attention-backend=TRITON_ATTN")
    group = start(name, config).group
    assert get_varlen_cudagraph_unsupported_backend([[group]], config, 8) is None
    assert get_varlen_cudagraph_unsupported_backend([[group]], config, 9)


def test_the_kernel_stays_off_unless_every_rank_passed(configured, start, checks):
    checks.of_other_rank = (Verdict(Outcome.UNFINISHED, "ran out of GPU memory"), "")
    served = start(*configured("H100", count=2, workers=1))
    assert served.plan == "whole" and "ran out of GPU memory" in served.notes


@pytest.mark.parametrize(
    ("card", "asked", "plan"),
    [("H100", "balanced", "balanced"), ("H100", "whole", "whole"), ("B200", "auto", "whole")],
)
def test_nothing_is_checked_for_a_named_plan_or_another_backend(
    configured, start, checks, tmp_path, card, asked, plan
):
    name, config = configured(card)
    configure(config, asked, tmp_path)
    assert (start(name, config).plan, checks.requests) == (plan, [])


@pytest.mark.parametrize("card", ["A100-80", "H100"])
def test_the_kernel_and_full_graphs_stay_on_under_drafts(configured, start, card):
    flag = '--speculative-config={"method": "suffix", "num_speculative_tokens": 7}'
    name, config = configured(card, flag)
    served = start(name, config)
    assert (served.plan, served.graphs) == ("balanced", "FULL_AND_PIECEWISE")
    assert served.group.get_metadata_builder().kernel.decoder.max_query_len == 8
    assert served.group.supports_draft_decode_metadata_update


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


@pytest.mark.parametrize(
    ("card", "preset", "flags", "outcome", "backend", "plan"),
    [
        ("A100-80", "coda", [], Outcome.PASSED, "FLASH_ATTN2", "balanced"),
        ("A100-80", "coda", [], Outcome.FAILED, "TRITON_ATTN", "whole"),
        ("A100-80", "vllm-tuned", [], None, "FLASHINFER", "whole"),
        ("A100-80", "vllm-tuned", ["--attention-backend=FLASH_ATTN"], None, "FLASH_ATTN2", "whole"),
        ("H100", "coda", [], Outcome.FAILED, "FLASH_ATTN3", "whole"),
        ("B200", "coda", [], None, "FLASHINFER", "whole"),
    ],
)
def test_drafts_start_on_a_backend_that_suits_them(
    configured, start, checks, monkeypatch, card, preset, flags, outcome, backend, plan
):
    from vllm.platforms import cuda

    monkeypatch.setattr(cuda, "_get_backend_priorities", cuda._get_backend_priorities)
    checks.finds = Verdict(outcome, "was checked")
    name, config = configured(card, *flags, preset=preset)
    drafter = config.speculative_config.speculator_config
    assert config.speculative_config.method == "suffix" and config.scheduler_config.async_scheduling
    assert configuration(config) == configuration(configured(card, *flags)[1])
    served = start(name, config)
    assert (served.backend, served.plan) == (backend, plan)
    assert resolve_obj_by_qualname(drafter.speculator_class).__module__ == "coda.engine.drafts.gpu"


def test_a_model_with_an_mtp_head_starts_with_it(configured, tmp_path):
    config = {"architectures": ["Glm4MoeForCausalLM"], "model_type": "glm4_moe"}
    layers = {"num_hidden_layers": 46, "num_nextn_predict_layers": 1}
    for name in ("Glm4MoeForCausalLM", "Glm4MoeMTPModel"):  # Or each is inspected in a new process.
        ModelRegistry.register_model(name, ModelRegistry.models[name].load_model_cls())
    folder = cards.write_model(tmp_path / "glm", config | layers)
    index = {"weight_map": {"model.layers.46.eh_proj.weight": "file"}}
    (tmp_path / "glm/model.safetensors.index.json").write_text(json.dumps(index))
    cuda_platform.use("H100")
    sizes = launch.TierSizes("id", 32 << 30)
    args = launch.arguments(folder, ["--skip-tokenizer-init"], WorkerSettings(), sizes)
    drafters.add_to(args)
    assert args.speculative_config["method"] == "mtp"

"""Run by test_gpu.py, in a process of its own: vLLM's real layers, builders and operators."""

import copy
from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from vllm import EngineArgs
from vllm.config import set_current_vllm_config
from vllm.model_executor.layers.attention import Attention
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.attention.backend import AttentionCGSupport
from vllm.v1.attention.backends.registry import AttentionBackendEnum
from vllm.v1.worker.utils import AttentionGroup

from benchmarks.attention import drafts, gpu_variants, racing
from benchmarks.attention import variants as attention_variants
from coda.engine.attention import gpu, trial
from coda.engine.attention.planner import BALANCED, WHOLE, Division, steps_by_plan
from coda.engine.attention.profiler import LayerTimer
from coda.engine.attention.selection import chosen_plan
from coda.engine.attention.steps import make_step
from coda.engine.attention.verdict import Outcome
from coda.engine.compat.attention_scales import scale_tensors
from coda.kernels.geometry import Geometry
from coda.kernels.gpu.attention import FP8, Card, Decoder
from testkit import tiny_model
from tests.engine.attention.profiles import always_splitting, configure
from tests.kernels.cases import make_case
from tests.kernels.triton_process import DEVICE

GEOMETRY, DTYPE = Geometry(4, 2, 32, 16), torch.float16
TRITON = AttentionBackendEnum.TRITON_ATTN.get_class()
LAYER = "layers.0.attn"
needs_fp8 = pytest.mark.skipif(
    DEVICE.type == "cuda" and not Card.of(DEVICE).has_fp8, reason="vLLM's Triton backend needs it"
)


@pytest.fixture(scope="module")
def base_config(tmp_path_factory):
    model = tiny_model.write(tmp_path_factory.mktemp("model"), max_tokens=512)
    config = EngineArgs(str(model), max_num_seqs=8).create_engine_config()
    config.model_config.dtype, config.cache_config.block_size = DTYPE, GEOMETRY.block_size
    return config


@pytest.fixture
def config(base_config):
    config = copy.deepcopy(base_config)
    with set_current_vllm_config(config), set_default_torch_dtype(DTYPE):
        yield config


def speculate(config, drafts):
    """What attention reads of the configuration. The CPU platform has no drafter of a GPU's."""
    config.speculative_config = SimpleNamespace(
        num_speculative_tokens=drafts,
        max_num_new_slots_for_drafting=0,
        speculator_config=SimpleNamespace(parallel_drafting=False),
    )


def make_layer(config, name=LAYER, backend=TRITON, **features):
    heads = (GEOMETRY.num_heads, GEOMETRY.head_size, GEOMETRY.head_size**-0.5)
    options = {"cache_config": config.cache_config, "prefix": name, "attn_backend": backend}
    return Attention(*heads, GEOMETRY.num_kv_heads, **options, **features).to(DEVICE)


def make_group(config, **features):
    """A layer and its group, as a worker under the configured plan would have them."""
    layer = make_layer(config, **features)
    gpu.install(config, chosen_plan(config, may_balance=False))
    spec = layer.get_kv_cache_config(config).spec
    group = AttentionGroup(layer.attn_backend, [layer.layer_name], spec, 0)
    group.create_metadata_builders(config, DEVICE)
    return layer, group


def step_of(case):
    return make_step(case.starts, case.lengths, case.table, DEVICE)


def forward(layer, case, metadata):
    query, cache = case.query.to(DEVICE), case.gpu_cache().to(DEVICE)
    out = case.poisoned_output().to(DEVICE)
    return layer.impl.forward(layer, query, None, None, cache, metadata, out)


def serve(config, case, **features):
    """The step's output, the plan that was counted, and the launches: ours, then vLLM's."""
    layer, group = make_group(config, **features)
    before = Counter(steps_by_plan())
    metadata = group.build_metadata(step_of(case))
    (counted,) = Counter(steps_by_plan()) - before or ["stock"]
    launches = getattr(metadata, "coda_launches", None)
    shape = launches and (
        launches.balanced is not None,
        [len(m.seq_lens) for _, m in launches.parts],
    )
    return forward(layer, case, metadata), counted, shape


@pytest.mark.parametrize(
    ("plan", "drafts", "lengths", "query_lens", "counted", "launches"),
    [
        ("cohorts", 0, [1, 16, 17, 90, 300], None, "cohorts", (False, [2, 3])),
        ("cohorts", 0, [300, 1, 16, 17, 90], None, "whole", None),
        ("cohorts", 3, [1, 16, 17, 90, 300], [1, 1, 1, 1, 4], "whole", None),
        ("balanced", 0, [300, 1, 16, 0], [1, 1, 1, 0], "balanced", (True, [])),
        ("balanced", 0, [300, 17, 40, 20], [1, 1, 9, 20], "balanced", (True, [2])),
        ("balanced", 0, [300, 40, 17], [1, 9, 1], "balanced", (True, [2])),
        ("balanced", 0, [40, 300], [9, 1], "balanced", None),
        ("balanced", 7, [300, 8, 70, 0], [3, 8, 1, 0], "balanced", (True, [])),
        ("balanced", 7, [300, 17, 40], [8, 8, 9], "balanced", (True, [1])),
        ("balanced", 16, [100, 17], [17, 1], "stock", None),
    ],
)
def test_a_divided_step_matches_float64(
    config, tmp_path, plan, drafts, lengths, query_lens, counted, launches
):
    configure(config, plan, tmp_path, always_splitting())
    chosen_plan(config, may_balance=False)  # The profile is read before there is a drafter.
    if drafts:
        speculate(config, drafts)
    case = make_case(GEOMETRY, lengths, query_lens, DTYPE)
    out, *how = serve(config, case)
    case.check(out)
    assert how == [counted, launches]


def test_the_hosts_query_starts_may_hold_more_rows_than_the_step(config, tmp_path):
    configure(config, "balanced", tmp_path)
    (layer, group), case = make_group(config), make_case(GEOMETRY, [40, 17, 3], dtype=DTYPE)
    padded = torch.tensor([0, 1, 2, 3, 3], dtype=torch.int32)
    metadata = group.build_metadata(step_of(case).replace(query_start_loc_cpu=padded))
    assert metadata.coda_launches.balanced
    case.check(forward(layer, case, metadata))


def test_a_step_of_more_requests_than_the_kernel_takes_is_left_to_vllm(config, tmp_path):
    configure(config, "balanced", tmp_path)
    _, group = make_group(config)
    before = Counter(steps_by_plan())
    metadata = group.build_metadata(step_of(make_case(GEOMETRY, [2] * 129, dtype=DTYPE)))
    assert not hasattr(metadata, "coda_launches")
    assert Counter(steps_by_plan()) - before == {"whole": 1}


PER_HEAD = torch.tensor([0.01, 0.02, 0.5, 1.0], dtype=torch.float32)


@pytest.mark.parametrize(
    ("plan", "layer_has", "reference_has", "counted"),
    [
        ("balanced", {"per_layer_sliding_window": 20}, {"window": 20}, "stock"),
        ("balanced", {"sinks": PER_HEAD.to(DEVICE)}, {"sinks": PER_HEAD}, "stock"),
        ("balanced", {"logits_soft_cap": 1.0}, {"soft_cap": 1.0}, "stock"),
        ("balanced", {"alibi_slopes": PER_HEAD.tolist()}, {"alibi_slopes": PER_HEAD}, "stock"),
        ("cohorts", {"per_layer_sliding_window": 20}, {"window": 20}, "stock"),
        ("cohorts", {"sinks": PER_HEAD.to(DEVICE)}, {"sinks": PER_HEAD}, "cohorts"),
    ],
)
def test_other_kinds_of_layer_work_or_fall_back(
    config, tmp_path, plan, layer_has, reference_has, counted
):
    configure(config, plan, tmp_path, always_splitting())
    case = make_case(GEOMETRY, [2, 9, 30, 60], dtype=DTYPE)
    out, ran, _ = serve(config, case, **layer_has)
    case.check(out, **reference_has)
    assert ran == counted


def test_an_output_that_a_cached_graph_quantizes_is_scaled(config, tmp_path):
    configure(config, "balanced", tmp_path)
    case = make_case(GEOMETRY, [2, 9, 30], dtype=DTYPE)
    layer, group = make_group(config)
    metadata = group.build_metadata(step_of(case))
    query, cache = case.query.to(DEVICE), case.gpu_cache().to(DEVICE)
    half = torch.tensor(0.5, device=DEVICE)
    out = layer.impl.forward(layer, query, None, None, cache, metadata, query.clone(), half)
    case.check(out * half)


@needs_fp8
@pytest.mark.parametrize("query_dtype", [DTYPE, FP8])
def test_an_fp8_cache_is_read_with_the_layers_scales(config, tmp_path, query_dtype):
    configure(config, "balanced", tmp_path)
    config.cache_config.cache_dtype = "fp8"
    layer, group = make_group(config)
    for scale, value in zip(scale_tensors(layer), (0.5, 2, 0.25), strict=True):
        scale.fill_(value)
    case = make_case(GEOMETRY, [2, 90], dtype=DTYPE)
    query, keys, values = case.query.to(query_dtype), case.keys.to(FP8), case.values.to(FP8)
    as_bytes = replace(case, keys=keys.view(torch.uint8), values=values.view(torch.uint8))
    metadata, out = group.build_metadata(step_of(case)), case.poisoned_output().to(DEVICE)
    assert metadata.coda_launches.balanced
    cache = as_bytes.gpu_cache().to(DEVICE)
    layer.impl.forward(layer, query.to(DEVICE), None, None, cache, metadata, out)
    case.query = query.to(DTYPE) * (0.5 if query_dtype == FP8 else 1)
    case.keys, case.values = keys.double() * 2, values.double() * 0.25
    case.check(out)


@needs_fp8
@pytest.mark.parametrize("kind", ["fp8_e5m2", "int8_per_token_head"])
def test_other_quantised_caches_are_not_balanced(config, kind):
    config.cache_config.cache_dtype = kind
    make_layer(config)
    assert not gpu.install(config, gpu.Plan.BALANCED)


@pytest.fixture
def plans_made(monkeypatch):
    made, plan = [], Decoder.plan
    monkeypatch.setattr(Decoder, "plan", lambda *args: made.append(plan(*args)))
    return made


def test_metadata_captured_for_a_graph_serves_later_steps(config, tmp_path):
    """A full graph keeps the captured launches, and the runner refills the buffers that they read.

    The host's lengths stay the dummy's, as under adaptive verification.
    """
    configure(config, "balanced", tmp_path)
    speculate(config, 7)
    layer, group = make_group(config)
    dummy = step_of(make_case(GEOMETRY, [3, 3, 3], [3, 3, 3], DTYPE))
    case = make_case(GEOMETRY, [200, 33, 0], [8, 1, 0], DTYPE)
    step = step_of(case)
    dummy.block_table_tensor = torch.zeros_like(step.block_table_tensor)
    before = steps_by_plan()
    captured = group.build_metadata_for_cudagraph_capture(dummy)
    assert steps_by_plan() == before
    assert captured.coda_launches.parts == []
    for buffer in ("query_start_loc", "seq_lens", "block_table_tensor"):
        getattr(dummy, buffer).copy_(getattr(step, buffer))
    case.check(forward(layer, case, captured))


def test_layers_share_a_plan_until_a_drafter_moves_on(config, tmp_path, plans_made):
    """A drafter advances the lengths in place, under the same metadata."""
    configure(config, "balanced", tmp_path)
    second = make_layer(config, "layers.1.attn")
    first, group = make_group(config)
    case = make_case(GEOMETRY, [65, 9], dtype=DTYPE)
    case.lengths -= 2
    metadata = group.build_metadata(step := step_of(case))
    for layer in (first, second):
        case.check(forward(layer, case, metadata))
    assert len(plans_made) == 1
    for layer in (first, second):
        case.lengths += 1
        step.seq_lens += 1
        if layer is second:  # It has not run under the latest plan, so only this call tells.
            group.update_draft_decode_metadata({LAYER: metadata})
        case.check(forward(layer, case, metadata))
    assert len(plans_made) == 3


def test_cohorts_are_built_anew_for_each_step_of_a_drafter(config, tmp_path):
    configure(config, "cohorts", tmp_path, always_splitting())
    assert not make_group(config)[1].supports_draft_decode_metadata_update


@pytest.mark.parametrize("name", gpu.BACKENDS)
@pytest.mark.parametrize(
    ("plan", "support"),
    [("cohorts", AttentionCGSupport.NEVER), ("balanced", AttentionCGSupport.UNIFORM_BATCH)],
)
def test_no_full_graph_can_skip_a_decision_made_in_python(config, name, plan, support):
    backend = gpu.dividing(AttentionBackendEnum[name].get_class(), gpu.Plan(plan))
    assert backend.get_builder_cls().get_cudagraph_support(config, None) == support


def test_only_plain_layers_of_vllms_own_backends_are_taken_over(config):
    plain = make_layer(config)
    windowed = make_layer(config, "layers.1.attn", per_layer_sliding_window=20)
    foreign = make_layer(config, "layers.2.attn", own := type("Own", (TRITON,), {}))
    assert not gpu.install(config, gpu.Plan.WHOLE) and plain.attn_backend is TRITON
    assert gpu.install(config, gpu.Plan.BALANCED)
    assert isinstance(plain.impl, gpu.DividingImpl)
    assert plain.attn_backend.get_name() == "TRITON_ATTN"
    assert plain.attn_backend.full_cls_name() != TRITON.full_cls_name(), "vLLM groups by it"
    assert (windowed.attn_backend, foreign.attn_backend) == (TRITON, own)


def try_kernel(config, kv_cache_dtype="auto"):
    """The start-up check's verdict, and the last one that would hold if its process died."""
    if DEVICE.type == "cpu":
        config.model_config.max_model_len, config.scheduler_config.max_num_seqs = 40, 3
    shape, reports = trial.Shape("TRITON_ATTN", 2, 1, 32, DTYPE, kv_cache_dtype), []
    request = trial.Request(b"", DEVICE, [shape], GEOMETRY.block_size, "LBNHC")
    return trial.try_kernel(config, request, reports.append), reports[-1]


@pytest.mark.parametrize("kv_cache_dtype", ["auto", pytest.param("fp8", marks=needs_fp8)])
def test_the_start_up_check_finds_the_kernel_right_and_times_it(config, kv_cache_dtype):
    speculate(config, 3)
    verdict, _ = try_kernel(config, kv_cache_dtype)
    assert verdict.outcome in (Outcome.PASSED, Outcome.SLOWER), verdict
    assert len(verdict.relative_time) == 5
    assert sum("3 drafts" in name for name in verdict.relative_time) == 2


@pytest.mark.parametrize("fault", ["sees no new token", "writes nothing", "ignores a scale"])
def test_the_start_up_check_catches_a_wrong_kernel(config, monkeypatch, fault):
    plan, run = Decoder.plan, Decoder.run
    if fault == "sees no new token":
        monkeypatch.setattr(Decoder, "plan", lambda d, s, n, t: plan(d, s, n - (n > 1).int(), t))
    elif fault == "writes nothing":
        monkeypatch.setattr(Decoder, "run", lambda *_: None)
    elif needs_fp8.args[0]:
        pytest.skip(needs_fp8.kwargs["reason"])
    else:
        monkeypatch.setattr(Decoder, "run", lambda *a: run(*a[:-1], a[-1]._replace(key=None)))
    verdict, if_it_died = try_kernel(config, "fp8" if fault == "ignores a scale" else "auto")
    assert verdict.outcome == if_it_died.outcome == Outcome.FAILED
    assert "was off by" in verdict.detail


@pytest.mark.skipif(DEVICE.type == "cuda", reason="stands in for an operator that needs a GPU")
def test_flash_attention_gets_each_cohorts_own_rows_and_no_shared_schedule(
    config, tmp_path, monkeypatch
):
    from vllm.v1.attention.backends import flash_attn
    from vllm.v1.attention.ops.triton_unified_attention import unified_attention

    schedules = []

    def operator(*, scheduler_metadata, **given):
        schedules.append(scheduler_metadata)
        wanted = "q k v out cu_seqlens_q max_seqlen_q seqused_k max_seqlen_k softmax_scale causal"
        wanted += " window_size block_table softcap"
        unscaled = dict.fromkeys(["q_descale", "k_descale", "v_descale"])
        unified_attention(**{name: given[name] for name in wanted.split()}, **unscaled)

    monkeypatch.setattr(flash_attn, "_FA4_DENSE_ATTENTION_KERNEL", operator)
    monkeypatch.setattr(flash_attn, "get_flash_attn_version", lambda **_: 3)
    monkeypatch.setattr(
        flash_attn, "get_scheduler_metadata", lambda **_: torch.ones(9), raising=False
    )
    configure(config, "cohorts", tmp_path, always_splitting())
    case = make_case(GEOMETRY, [1, 16, 17, 90], dtype=DTYPE)
    out, counted, _ = serve(config, case, backend=flash_attn.FlashAttentionBackend)
    case.check(out)
    assert (counted, schedules) == ("cohorts", [None, None])


def test_the_profiler_times_every_plan_beside_vllms_own_backend(config):
    layer, group = make_group(config)
    layer.kv_cache = torch.randn(12, *GEOMETRY.block_shape, device=DEVICE)
    timer = LayerTimer(config, group, gpu.dividing(TRITON, gpu.Plan.BALANCED))
    lengths = np.array([3, 5, 20, 40])
    for division in (WHOLE, Division(gpu.Plan.COHORTS, 2), BALANCED):
        assert timer.prepare(lengths, division)() > 0
    for division in (WHOLE, BALANCED):
        assert timer.prepare(lengths, division, new_tokens=9)() > 0
    assert isinstance(timer.impl, gpu.DividingImpl)
    assert type(layer.impl) is TRITON.get_impl_cls()


def test_the_benchmarks_gpu_variants_pass_its_check():
    pool = attention_variants.Pool((4, 2, 32), 1 << 18, DTYPE, DEVICE, for_gpu_kernel=True)
    lengths, rng = np.array([12, 130], np.int32), np.random.default_rng(0)
    for query_len in (1, 9):
        batch = attention_variants.Batch("mixed", pool, lengths, rng, query_len=query_len)
        racing.check("ours", gpu_variants.balanced(batch), batch)
        racing.check("vLLM's", gpu_variants.vllm_triton(batch), batch)
    with pytest.raises(SystemExit, match="differs"):
        racing.check("nothing", lambda: None, batch)
    assert drafts.fp8_over_16_bits(pool, lengths, 1, rng, query_lens=[2])[2] > 0

"""Run by test_gpu.py, in a process of its own: vLLM's real layers, builders and operators."""

import copy
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from vllm import EngineArgs
from vllm.config import set_current_vllm_config
from vllm.model_executor.layers.attention import Attention
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.attention.backend import AttentionCGSupport, CommonAttentionMetadata
from vllm.v1.attention.backends.registry import AttentionBackendEnum
from vllm.v1.kv_cache_interface import AttentionSpec
from vllm.v1.worker.utils import AttentionGroup

from benchmarks.attention import decode as attention
from benchmarks.attention import variants as attention_variants
from coda.engine.attention import gpu
from coda.engine.attention.planner import BALANCED, WHOLE, Division, steps_by_plan
from coda.engine.attention.profiler import LayerTimer
from coda.kernels.geometry import Geometry
from testkit import tiny_model
from tests.engine.attention.profiles import always_splitting, configure
from tests.kernels.cases import make_case
from tests.kernels.triton_process import DEVICE

GEOMETRY, DTYPE = Geometry(4, 2, 32, 16), torch.float16
REGISTERED = [AttentionBackendEnum[name] for name in gpu.BACKENDS.values()]


@pytest.fixture(scope="module")
def base_config(tmp_path_factory):
    model = tiny_model.write(tmp_path_factory.mktemp("model"), max_tokens=512)
    config = EngineArgs(str(model), max_num_seqs=8).create_engine_config()
    config.model_config.dtype = DTYPE
    return config


@pytest.fixture
def config(base_config):
    config = copy.deepcopy(base_config)
    with set_current_vllm_config(config), set_default_torch_dtype(DTYPE):
        yield config
    for backend in REGISTERED:
        backend.clear_override()


def make_group(config, backend=None, cache_dtype=DTYPE, **features):
    backend = backend or gpu.TritonAttentionBackend
    heads = (
        GEOMETRY.num_heads,
        GEOMETRY.head_size,
        GEOMETRY.head_size**-0.5,
        GEOMETRY.num_kv_heads,
    )
    layer = Attention(*heads, prefix="layers.0.attn", attn_backend=backend, **features).to(DEVICE)
    spec = AttentionSpec(block_size=16, num_kv_heads=2, head_size=32, dtype=cache_dtype)
    group = AttentionGroup(backend, [layer.layer_name], spec, 0)
    group.create_metadata_builders(config, DEVICE)
    return layer, group


def step_of(case):
    starts, lengths, table = map(torch.from_numpy, (case.starts, case.lengths, case.table))
    return CommonAttentionMetadata(
        query_start_loc=starts.to(DEVICE),
        query_start_loc_cpu=starts.clone(),
        seq_lens=lengths.to(DEVICE),
        seq_lens_cpu_upper_bound=lengths.clone(),
        num_reqs=len(lengths),
        num_actual_tokens=len(case.query),
        max_query_len=int(starts.diff().max()),
        max_seq_len=int(lengths.max()),
        block_table_tensor=table.to(DEVICE),
        slot_mapping=torch.full((len(case.query),), -1, device=DEVICE),
    )


def forward(layer, case, metadata):
    query, cache = case.query.to(DEVICE), case.gpu_cache().to(DEVICE)
    out = case.poisoned_output().to(DEVICE)
    return layer.impl.forward(layer, query, None, None, cache, metadata, out)


def serve(config, case, **features):
    """The step's output, the plan that was counted, and the launches: ours, then vLLM's."""
    layer, group = make_group(config, **features)
    before = Counter(steps_by_plan())
    metadata = group.build_metadata(step_of(case))
    (counted,) = Counter(steps_by_plan()) - before
    launches = getattr(metadata, "coda_launches", None)
    shape = launches and (
        launches.decoder is not None,
        [len(m.seq_lens) for _, m in launches.parts],
    )
    return forward(layer, case, metadata), counted, shape


@pytest.mark.parametrize(
    ("plan", "lengths", "query_lens", "counted", "launches"),
    [
        ("cohorts", [1, 16, 17, 90, 300], None, "cohorts", (False, [2, 3])),
        ("cohorts", [300, 1, 16, 17, 90], None, "whole", None),
        ("cohorts", [1, 16, 17, 90, 300], [1, 1, 1, 1, 4], "whole", None),
        ("balanced", [300, 1, 16, 0], [1, 1, 1, 0], "balanced", (True, [])),
        ("balanced", [300, 17, 40, 20], [1, 1, 9, 20], "balanced", (True, [2])),
        ("balanced", [300, 40, 17], [1, 9, 1], "balanced", (True, [2])),
        ("balanced", [40, 300], [9, 1], "balanced", (True, [2])),
    ],
)
def test_a_divided_step_matches_float64(
    config, tmp_path, plan, lengths, query_lens, counted, launches
):
    configure(config, plan, tmp_path, always_splitting())
    case = make_case(GEOMETRY, lengths, query_lens, DTYPE)
    out, *how = serve(config, case)
    case.check(out)
    assert how == [counted, launches]


PER_HEAD = torch.tensor([0.01, 0.02, 0.5, 1.0], dtype=torch.float32)


@pytest.mark.parametrize(
    ("plan", "layer_has", "reference_has", "counted"),
    [
        ("balanced", {"per_layer_sliding_window": 20}, {"window": 20}, "whole"),
        ("balanced", {"sinks": PER_HEAD.to(DEVICE)}, {"sinks": PER_HEAD}, "whole"),
        ("balanced", {"logits_soft_cap": 1.0}, {"soft_cap": 1.0}, "whole"),
        ("balanced", {"alibi_slopes": PER_HEAD.tolist()}, {"alibi_slopes": PER_HEAD}, "whole"),
        ("cohorts", {"per_layer_sliding_window": 20}, {"window": 20}, "whole"),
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


def test_a_quantised_cache_is_not_balanced(config, tmp_path):
    configure(config, "balanced", tmp_path)
    _, group = make_group(config, cache_dtype=torch.uint8)
    assert group.get_metadata_builder().planner.plan == "whole"


def test_metadata_captured_for_a_graph_serves_later_steps(config, tmp_path):
    """A full graph keeps the captured launch, and the runner refills the buffers that it reads."""
    configure(config, "balanced", tmp_path)
    layer, group = make_group(config)
    dummy = step_of(make_case(GEOMETRY, [1, 1, 1], dtype=DTYPE))
    case = make_case(GEOMETRY, [200, 33, 0], [1, 1, 0], DTYPE)
    step = step_of(case)
    dummy.block_table_tensor = torch.zeros_like(step.block_table_tensor)
    before = steps_by_plan()
    captured = group.build_metadata_for_cudagraph_capture(dummy)
    assert steps_by_plan() == before
    assert captured.coda_launches.parts == []
    for buffer in ("query_start_loc", "seq_lens", "block_table_tensor"):
        getattr(dummy, buffer).copy_(getattr(step, buffer))
    case.check(forward(layer, case, captured))


@pytest.mark.parametrize("backend", gpu.BACKENDS)
@pytest.mark.parametrize(
    ("plan", "support"),
    [
        ("cohorts", AttentionCGSupport.NEVER),
        ("balanced", AttentionCGSupport.UNIFORM_SINGLE_TOKEN_DECODE),
    ],
)
def test_no_full_graph_can_skip_a_decision_made_in_python(config, tmp_path, backend, plan, support):
    configure(config, plan, tmp_path, always_splitting())
    assert getattr(gpu, backend).get_builder_cls().get_cudagraph_support(config, None) == support


@pytest.mark.parametrize(
    ("plan", "profile", "speculating", "installed"),
    [
        ("whole", None, False, False),
        ("auto", None, False, False),
        ("cohorts", None, False, False),
        ("auto", always_splitting(balanced=0.99), False, False),
        ("auto", always_splitting(balanced=0.8), False, True),
        ("cohorts", always_splitting(), False, True),
        ("balanced", None, False, True),
        ("balanced", None, True, False),
    ],
)
def test_vllms_backends_stay_unless_a_plan_needs_ours(
    config, tmp_path, plan, profile, speculating, installed
):
    configure(config, plan, tmp_path, profile)
    config.speculative_config = SimpleNamespace() if speculating else None
    gpu.install(config)
    for registered in REGISTERED:
        backend = registered.get_class()
        assert issubclass(backend.get_impl_cls(), gpu.DividingImpl) == installed
        assert backend.get_name() == registered.name
        # The platform hands a backend on by this path.
        assert ".".join(backend.full_cls_name()) == registered.get_path()


def test_the_worker_installs_the_backends_before_vllm_builds_a_layer(config, tmp_path, monkeypatch):
    from vllm.v1.worker.gpu_worker import Worker

    from coda.engine.attention.gpu_worker import GpuWorker

    seen = []
    monkeypatch.setattr(
        Worker, "__init__", lambda *_, **__: seen.append(REGISTERED[0].is_overridden())
    )
    configure(config, "balanced", tmp_path)
    GpuWorker(vllm_config=config, rank=0)
    assert seen == [True]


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
    out, counted, _ = serve(config, case, backend=gpu.FlashAttentionBackend)
    case.check(out)
    assert (counted, schedules) == ("cohorts", [None, None])


def test_the_profiler_times_every_plan_beside_vllms_own_backend(config):
    stock = AttentionBackendEnum.TRITON_ATTN.get_class()
    layer, group = make_group(config, backend=stock)
    layer.kv_cache = torch.randn(12, *GEOMETRY.block_shape, device=DEVICE)
    timer = LayerTimer(config, group, gpu.dividing(stock))
    lengths = np.array([3, 5, 20, 40])
    for division in (WHOLE, Division(gpu.Plan.COHORTS, 2), BALANCED):
        assert timer.prepare(lengths, division)() > 0
    for division in (WHOLE, BALANCED):
        assert timer.prepare(lengths, division, new_tokens=9)() > 0
    assert isinstance(timer.impl, gpu.DividingImpl)
    assert type(layer.impl) is stock.get_impl_cls()


def test_the_benchmarks_gpu_variants_pass_its_check():
    pool = attention_variants.Pool((4, 2, 32), 1 << 18, DTYPE, DEVICE, for_gpu_kernel=True)
    lengths = np.array([3, 20, 130, 200], np.int32)
    batch = attention_variants.Batch("mixed", pool, lengths, np.random.default_rng(0))
    launches = attention_variants._gpu(batch) | {"vllm": attention_variants._vllm_triton(batch)}
    for name, launch in launches.items():
        attention.check(name, launch, batch)
    with pytest.raises(SystemExit, match="differs"):
        attention.check("nothing", lambda: None, batch)

"""Models that vLLM builds without weights. They share one process, for an H100."""

import json
from dataclasses import replace

import pytest

from coda.costs import gpu as gpus
from coda.costs.model import Precision
from coda.engine.virtual.steps import StepTimer
from coda.errors import UserError
from coda.settings import PRESETS, Policy, Slo, Speculation
from coda.sim import setups
from coda.sim.batch import Case, simulate
from coda.sim.models import Model
from coda.sim.run import Simulation
from coda.traces.model import Round
from testkit.command import coda
from tests.sim import configs
from tests.sim.small import SESSIONS, load

H100 = gpus.find("h100")
BRIEF = "--warmup=0", "--duration=1"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("configs")
    return lambda kind, **changes: Model(configs.write(folder, kind, **changes), H100)


def step_ms(setup, *step):
    return StepTimer(setup, Policy()).step_ms(*step)


@pytest.mark.parametrize(
    ("kind", "token_bytes", "has_checkpoints"),
    [
        ("dense", 4 * 4 * 2 * 128 * 2, False),
        ("experts", 4 * 4 * 2 * 128 * 2, False),
        ("latent", 4 * 576 * 2, False),
        ("sparse", 4 * (576 * 2 + 132), False),
        ("windowed", 2 * 4 * 2 * 64 * 2, True),
        ("hybrid", 1 * 4 * 2 * 128 * 2, True),
    ],
)
def test_each_kind_of_model_runs_with_the_kv_that_vllm_plans(
    model, kind, token_bytes, has_checkpoints
):
    setup = model(kind).setup(1, Policy())
    assert setup.layout.token_bytes == pytest.approx(token_bytes, rel=0.01)
    assert bool(setup.layout.request_bytes) == has_checkpoints
    assert setup.layout.is_recurrent == (kind == "hybrid")
    assert 70 << 30 < setup.capacity.gpu_bytes < H100.memory_bytes
    setup = setups.with_tiers(setup, 1, 1 << 30, 1 << 30)
    given = load(2, scale=0.1, warmup_s=0, duration_s=3, max_gap_s=0.2)
    result = simulate(SESSIONS, Case(given, setup, PRESETS["paper"]))
    assert result.requests > 10 and result.reuse["gpu"] > 0.5
    assert "NVIDIA measured them on h100" in result.notes[0]


@pytest.mark.parametrize(("kind", "cached_tokens"), [("dense", 8192), ("hybrid", 7680)])
def test_a_hybrid_model_computes_the_last_rounds_output_again(model, kind, cached_tokens):
    """Its state is kept only where a block of 768 ends, and this output reaches no such end."""
    setup = setups.with_tiers(model(kind).setup(1, Policy()), 1, 1 << 30, 0)
    session = [Round(8000, 300, (), 10), Round(8400, 1, (), 60_000), Round(1, 1)]
    simulation = Simulation([session], load(1, scale=1, duration_s=30), setup, Policy())
    simulation.run(Slo())
    assert simulation.rounds[1].record.cached_tokens == cached_tokens


def test_sparse_and_windowed_layers_spare_long_contexts(model):
    def growth_ms(kind):
        setup = model(kind).setup(1, Policy())
        return step_ms(setup, [120_000] * 32) - step_ms(setup, [20_000] * 32)

    assert growth_ms("sparse") < growth_ms("latent") / 4
    assert growth_ms("windowed") == pytest.approx(growth_ms("dense") / 4, rel=0.15)


def test_tensor_parallelism_divides_kv_heads_but_not_latent_kv(model):
    def tokens(kind, num_gpus):
        setup = model(kind).setup(num_gpus, Policy())
        return setup.capacity.gpu_bytes / setup.layout.token_bytes

    assert tokens("dense", 2) / tokens("dense", 1) == pytest.approx(2, rel=0.02)
    assert tokens("latent", 2) / tokens("latent", 1) == pytest.approx(1, rel=0.02)


def test_fp8_kv_takes_half_the_memory(model):
    plain, narrow = model("dense"), replace(model("dense"), kv_cache_dtype="fp8")
    setup = narrow.setup(1, Policy())
    assert 2 * setup.layout.token_bytes == plain.setup(1, Policy()).layout.token_bytes
    assert "--kv-cache-dtype=fp8" in setup.serve_arguments


def test_quantized_weights_are_read_at_their_size(model):
    [experts] = model("experts").shape().experts
    assert (experts.count, experts.num_experts, experts.precision) == (4, 16, Precision.FP8)


def test_a_models_own_head_drafts_and_takes_memory(model):
    mtp = Policy(speculation=Speculation.MTP)
    plain, drafting = (model("latent").setup(1, policy) for policy in (Policy(), mtp))
    assert plain.mtp is None and drafting.mtp.kv_bytes_per_token == 576 * 2
    assert drafting.layout.token_bytes == plain.layout.token_bytes * 5 / 4
    given = load(2, scale=0.1, warmup_s=0, duration_s=2, max_gap_s=0.2)
    for kind in ("latent", "hybrid"):
        policy = replace(PRESETS["coda"], speculation=Speculation.MTP)
        setup = setups.with_tiers(model(kind).setup(1, policy), 1, 1 << 30, 0)
        assert simulate(SESSIONS, Case(given, setup, policy)).tokens_per_step > 2
    with pytest.raises(UserError, match=r"--speculation mtp cannot work.* no MTP head"):
        model("dense").setup(1, mtp)


def test_a_configuration_as_people_save_it_reads_like_a_clean_one(model, tmp_path):
    text = json.dumps(configs.CONFIGS["dense"], indent=2).replace("\n", "\r\n")
    (tmp_path / "config.json").write_text(text, "utf-8-sig")
    setup = Model(str(tmp_path), H100).setup(1, Policy())
    assert setup.capacity == model("dense").setup(1, Policy()).capacity
    assert setup.serve_arguments[0] == str(tmp_path)


def test_simulate_divides_the_gpus_among_workers(model):
    words = "--gpu=H100", "--gpus=4", "--tensor-parallel-size=2", "--warmup=0", "--duration=2"
    result = json.loads(coda("simulate", "--model", model("dense").name, *words, "--json"))
    assert "on 2 x h100, 2 workers, 384 GiB DRAM" in result["model"] and result["requests"]


@pytest.mark.parametrize(
    ("changes", "flags", "message"),
    [
        ({"intermediate_size": 1 << 23}, [], "does not fit on 1 x h100. Its weights take 192"),
        ({"architectures": ["Nonesuch"], "model_type": "nonesuch"}, [], "cannot start .*nonesuch"),
        ({"hidden_size": "wide"}, [], "cannot start .*hidden_size"),
        ({"num_hidden_layers": 5000}, [], "num_hidden_layers must be from 1 to 1,000"),
        ({}, ["--tensor-parallel-size=3"], r"heads \(16\) must be divisible"),
        ({}, ["--gpus=6", "--workers=4"], "--gpus 6 must be the number of workers times"),
        ({}, ["--gpu=h9000"], "Unknown GPU 'h9000'. Choose one of a100"),
        ({}, ["--setup=h100-qwen3-30b"], "either --setup or --model"),
        ({"architectures": None}, [], 'is broken: it names no "architectures"'),
    ],
)
@pytest.mark.parametrize("command", ["simulate", "plan"])
def test_what_cannot_start_names_the_cause(model, command, changes, flags, message):
    with pytest.raises(UserError, match=message):
        coda(command, "--model", model("dense", **changes).name, "--gpu=h100", *flags, *BRIEF)


@pytest.mark.parametrize("text", ["", '{"architectures": [', "[1]", "[" * 100_000, "\udcff"])
def test_a_broken_configuration_is_named(tmp_path, text):
    (path := tmp_path / "config.json").write_text(text, errors="surrogateescape")
    with pytest.raises(UserError, match=r"The configuration .*config\.json is broken"):
        coda("simulate", "--model", path, "--gpu=h100")


@pytest.mark.slow
def test_the_backend_is_the_one_that_vllm_picks_for_the_gpu(model):
    def on_a100(kind, **changes):
        return replace(model(kind), gpu=gpus.find("a100"), **changes).setup(1, Policy())

    assert on_a100("dense").steps.fa2_decodes
    assert not on_a100("dense", kv_cache_dtype="fp8").steps.fa2_decodes
    assert not model("dense").setup(1, Policy()).steps.fa2_decodes

from dataclasses import replace
from pathlib import Path

import pytest

from benchmarks.simulated import paper_setup
from coda.costs import profile as profiles
from coda.engine.virtual.steps import StepTimer
from coda.settings import PRESETS, Attention, Policy, Speculation
from coda.sim import setups
from coda.sim.estimates import DEPLOYMENTS, GIB

A100, H100 = setups.named("a100-qwen3-30b"), setups.named("h100-qwen3-30b")
MIXED = [20_000, 25_000, 30_000, 80_000, 90_000, 100_000]


def test_the_a100_has_the_papers_capacities():
    capacity = A100.capacity
    assert (capacity.block_size, capacity.kv_bytes_per_token) == (256, 96 * 1024)
    assert capacity.gpu_bytes == int(33.91 * GIB)
    assert (capacity.dram_bytes, capacity.disk_bytes) == (96 * GIB, 512 * GIB)


def timer(setup, attention=Attention.WHOLE, **more):
    return StepTimer(setup, Policy(attention=attention, **more))


def test_the_times_of_the_papers_setup_are_frozen():
    """The paper's reproduction rests on these."""
    setup = paper_setup.named("a100-qwen3-30b")
    whole, cohorts = timer(setup), timer(setup, Attention.COHORTS)
    times_ms = (
        whole.step_ms([60_000]),
        whole.step_ms(MIXED),
        cohorts.step_ms(MIXED),
        whole.step_ms(MIXED, [(2042, 60_000)]),
        setup.state.prefill.with_context(46_000, 0),
        setup.state.restore(GIB),
        setup.state.load(GIB),
    )
    assert times_ms == pytest.approx(
        (14.568, 66.809, 56.086, 810.3, 8618.9, 34.087, 155.61), rel=1e-4
    )


@pytest.mark.parametrize(("setup", "layer_ms"), [(A100, 0.343), (H100, 0.186)])
def test_attention_takes_about_what_nvidia_measured(setup, layer_ms):
    long_ms, short_ms = (timer(setup).step_ms([tokens] * 8) for tokens in (32_768, 1))
    launch_ms = 0.02 if setup is A100 else 0.012
    assert (long_ms - short_ms) / 48 + launch_ms == pytest.approx(layer_ms, rel=0.1)


def test_mixed_lengths_cost_what_the_paper_found():
    mixed = [12_044, 39_522, 67_000, 94_478, 121_956]
    slowdown = timer(A100).step_ms(mixed) / timer(A100).step_ms([67_000] * 5)
    assert slowdown == pytest.approx(1.2595, abs=0.01)


@pytest.mark.parametrize(
    ("name", "total"), [("a100-qwen3-30b", 30.5e9), ("8xa100-qwen3-235b", 235e9)]
)
def test_a_models_shape_gives_its_published_size(name, total):
    shape = DEPLOYMENTS[name].shape  # Only the embeddings and the output head take two bytes.
    assert shape.weight_bytes - shape.other_bytes == pytest.approx(total, rel=0.01)


def test_flash_attention_2_alone_loses_its_split_with_drafts_and_beside_a_prefill():
    def slowdowns(timer):
        plain_ms = timer.step_ms(MIXED)
        steps = timer.step_ms(MIXED, (), [1] * 6), timer.step_ms(MIXED, [(16, 0)])
        return [step_ms / plain_ms for step_ms in steps]

    assert min(slowdowns(timer(A100))) > 2.5
    for kept in (timer(H100), timer(A100, tuned_backend=True), timer(A100, Attention.BALANCED)):
        assert 1 < min(slowdowns(kept)) <= max(slowdowns(kept)) < 1.4


def test_more_drafts_wake_more_experts_until_all_are_awake():
    none, few, many, more = (timer(H100).step_ms([100] * 8, (), [n] * 8) for n in (0, 3, 12, 15))
    assert few - none > 5 * (more - many) > 0


@pytest.mark.parametrize("name", DEPLOYMENTS)
@pytest.mark.parametrize("step", [(), ((), [4] * 6), ((), [0, 1, 7, 2, 0, 3]), ([(300, 9000)],)])
def test_codas_kernel_is_credited_with_no_more_than_vllms_best(name, step):
    setup = setups.find(name)
    tuned_ms = StepTimer(setup, PRESETS["vllm-tuned"]).step_ms(MIXED, *step)
    for plan in (Attention.AUTO, Attention.BALANCED, Attention.WHOLE):
        ours = StepTimer(setup, replace(PRESETS["coda"], attention=plan))
        assert ours.step_ms(MIXED, *step) >= tuned_ms
    equal = [50_000] * 6
    assert timer(setup, Attention.BALANCED).step_ms(equal) == timer(setup).step_ms(equal)


def test_an_mtp_head_takes_a_pass_for_each_draft_when_it_is_the_drafter():
    small = DEPLOYMENTS["h100-qwen3-30b"].deployment
    one_layer = {
        name: tuple(replace(each, count=1) for each in getattr(small.shard, name))
        for name in ("linears", "attention", "experts")
    }
    head = replace(small.shard, num_layers=1, **one_layer)
    setup = replace(small, mtp=head).setup("with a head", H100.capacity, ())
    assert setup.mtp.kv_bytes_per_token * 48 == setup.capacity.kv_bytes_per_token
    mtp, plain = timer(setup, speculation=Speculation.MTP), timer(setup)
    one, three = (
        mtp.step_ms(MIXED, (), [n] * 6) - plain.step_ms(MIXED, (), [n] * 6) for n in (1, 3)
    )
    assert three == pytest.approx(3 * one, rel=0.15) and one > 0.5


@pytest.mark.parametrize("drafts", [(), [2] * 6, [7] * 6])
@pytest.mark.parametrize("preset", ["vllm", "vllm-tuned"])
@pytest.mark.parametrize("setup", [A100, H100], ids=["a100", "h100"])
def test_the_costs_that_policies_read_follow_the_steps(setup, preset, drafts):
    steps = StepTimer(setup, PRESETS[preset])
    expected_ms = steps.step_ms(MIXED, (), drafts)
    assert steps.decode.step_ms(MIXED, drafts) == pytest.approx(expected_ms, rel=0.15)


def test_a_result_says_which_gain_it_takes_on_trust():
    def said(setup, attention, **more):
        return " ".join(setups.caveats(setup, Policy(attention=attention, **more)))

    assert "NVIDIA measured them on a100" in said(A100, Attention.WHOLE)
    assert "26%" in said(A100, Attention.COHORTS)
    assert "never timed" in said(A100, Attention.BALANCED) == said(A100, Attention.AUTO)
    assert "FlashInfer" in said(A100, Attention.AUTO, tuned_backend=True)
    assert "credited" not in said(A100, Attention.WHOLE) + said(H100, Attention.AUTO)


def test_workers_divide_the_hosts_tiers():
    capacity = setups.with_tiers(A100, 4, 100 * GIB, None).capacity
    assert (capacity.dram_bytes, capacity.disk_bytes) == (25 * GIB, 512 * GIB)
    assert setups.with_tiers(A100, 4, 0, None).capacity.disk_bytes == 0


def test_a_profile_with_drafts_says_that_its_steps_include_them():
    plain = profiles.read(Path(__file__).parents[1] / "costs/profile-v1.json")
    drafting = replace(plain, configuration=plain.configuration | {"speculation": "ngram"})
    for profile in (plain, drafting):
        notes = setups.caveats(setups.from_profile(profile, "name"), PRESETS["coda"])
        assert (setups.TIMED_WITH_DRAFTS in notes) == (profile is drafting)

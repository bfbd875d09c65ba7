from dataclasses import replace
from pathlib import Path

import pytest

from coda.costs import profile as profiles
from coda.engine.virtual.steps import StepTimer
from coda.settings import PRESETS, Attention
from coda.sim import setups
from coda.sim.estimates import DEPLOYMENTS, GIB, QWEN3_30B, QWEN3_235B

A100 = setups.named("a100-qwen3-30b")
MIXED = [20_000, 25_000, 30_000, 80_000, 90_000, 100_000]


def test_the_a100_has_the_papers_capacities():
    capacity = A100.capacity
    assert (capacity.block_size, capacity.kv_bytes_per_token) == (256, 96 * 1024)
    assert capacity.gpu_bytes == int(33.91 * GIB)
    assert (capacity.dram_bytes, capacity.disk_bytes) == (96 * GIB, 512 * GIB)


def test_the_a100s_times_are_frozen():
    """Published figures rest on these. Add a setup rather than change this one."""
    whole, cohorts = StepTimer(A100, Attention.WHOLE), StepTimer(A100, Attention.COHORTS)
    times_ms = (
        whole.step_ms([60_000]),
        whole.step_ms(MIXED),
        cohorts.step_ms(MIXED),
        whole.step_ms(MIXED, [(2042, 60_000)]),
        A100.state.prefill.with_context(46_000, 0),
        A100.state.restore(GIB),
        A100.state.load(GIB),
    )
    assert times_ms == pytest.approx(
        (14.568, 66.809, 56.086, 810.3, 8618.9, 34.087, 155.61), rel=1e-4
    )


def test_mixed_lengths_cost_what_the_paper_found():
    timer, mixed = StepTimer(A100, Attention.WHOLE), [12_044, 39_522, 67_000, 94_478, 121_956]
    assert timer.step_ms(mixed) / timer.step_ms([67_000] * 5) == pytest.approx(1.2595, abs=1e-3)


@pytest.mark.parametrize(
    ("model", "total", "active"), [(QWEN3_30B, 30.5e9, 3.3e9), (QWEN3_235B, 235e9, 22e9)]
)
def test_a_models_shape_gives_its_published_size(model, total, active):
    embeddings = model.vocab_size * model.hidden_size
    assert model.parameters(128) + embeddings == pytest.approx(total, rel=0.01)
    assert model.bytes_read(1) + embeddings == pytest.approx(active, rel=0.02)


@pytest.mark.parametrize("name", DEPLOYMENTS)
def test_coda_is_credited_with_no_kernel_that_was_never_timed(name):
    setup = setups.find(name)
    ours, papers = (StepTimer(setup, PRESETS[p].attention) for p in ("coda", "paper"))
    assert ours.step_ms(MIXED) == papers.step_ms(MIXED)
    assert "estimate" in setups.caveats(setup, PRESETS["vllm"])[0]


def test_a_result_says_which_gain_it_takes_on_trust():
    def said(setup, attention):
        return " ".join(setups.caveats(setup, replace(PRESETS["coda"], attention=attention)))

    assert "26%" in said(A100, Attention.AUTO)
    assert "never timed" in said(A100, Attention.BALANCED)
    assert "26%" not in said(A100, Attention.WHOLE)
    assert "26%" not in said(setups.named("h100-qwen3-30b"), Attention.AUTO)


def test_workers_divide_the_hosts_tiers():
    capacity = setups.with_tiers(A100, 4, 100 * GIB, None).capacity
    assert (capacity.dram_bytes, capacity.disk_bytes) == (25 * GIB, 512 * GIB)
    assert setups.with_tiers(A100, 4, 0, None).capacity.disk_bytes == 0


def test_a_profile_with_drafts_says_that_the_simulator_accepts_none():
    plain = profiles.read(Path(__file__).parents[1] / "costs/profile-v1.json")
    drafting = replace(plain, configuration=plain.configuration | {"speculation": "ngram"})
    for profile in (plain, drafting):
        notes = setups.caveats(setups.from_profile(profile, "name"), PRESETS["coda"])
        assert (setups.NO_DRAFTS in notes) == (profile is drafting)

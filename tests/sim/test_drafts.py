"""Simulated drafts, and the choice of their number, on the real scheduler."""

from dataclasses import replace

import pytest

from coda.costs import acceptance
from coda.costs.curve import Curve
from coda.engine.virtual.drafter import Drafter, Response
from coda.settings import PRESETS, Slo
from coda.sim.run import Simulation
from tests.engine.rig import Rig, context
from tests.sim.small import DECODE, SESSIONS, SETUP, load

RUNS = acceptance.recorded_runs(is_shared=True)


def mean_gain(drafter):
    response = Response(drafter, 1234)
    return sum(response.step(drafter.max_drafts) for _ in range(60_000)) / 60_000


@pytest.mark.parametrize("num_drafts", [0, 2, 7])
def test_suffix_drafts_give_what_the_recorded_runs_say(num_drafts):
    expected = acceptance.tokens_per_step(RUNS, num_drafts)
    assert mean_gain(Drafter(num_drafts, False, RUNS)) == pytest.approx(expected, rel=0.02)


def test_a_head_gives_what_its_docstring_says():
    assert mean_gain(Drafter(3, False, RUNS, head_drafts=3)) == pytest.approx(3.0, abs=0.05)


def run(setup, tokens_per_step=None, **switches):
    given = load(2, output_scale=8, duration_s=60, tokens_per_step=tokens_per_step)
    return Simulation(SESSIONS, given, setup, PRESETS["coda"].override(**switches)).run(Slo())


def test_drafts_are_kept_where_they_pay_and_dropped_where_they_do_not():
    cheap = replace(SETUP, decode=replace(DECODE, rows=Curve((1, 16), (20, 22))))
    dear = replace(SETUP, decode=replace(DECODE, rows=Curve((1, 16), (20, 320))))
    assert run(cheap).tokens_per_step > 2
    sized, unsized = run(dear, 1.2), run(dear, 1.2, size_drafts=False)
    assert sized.tokens_per_step < 1.05 < unsized.tokens_per_step
    assert sized.output_tps > 2 * unsized.output_tps


@pytest.mark.parametrize("is_async", [False, True])
def test_every_row_verifies_the_chosen_number_of_drafts(is_async):
    class Drafting(Rig):
        def _worker(self, *arguments, **options):
            return super()._worker(*arguments, drafter=Drafter(7, True, RUNS), **options)

    rig, seen = Drafting("coda", is_async=is_async), []
    start_step = rig.worker.start_step

    def watched():
        step, *rest = start_step()
        seen.append({len(drafts) for drafts in step.scheduled_spec_decode_tokens.values()} or {0})
        return step, *rest

    rig.worker.start_step = watched
    for name in "abc":
        rig.add(name, context(name, 2), output=150)
    rig.drain()
    assert len(rig.ended) == 3
    assert {tuple(sizes) for sizes in seen} == {(0,), (2,), (4,), (7,)}

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from coda.settings import PRESETS
from coda.sim.batch import Case, simulate
from coda.sim.capacity import RESOLUTION, largest
from coda.sim.planning import tau
from tests.sim.small import SESSIONS, SETUP, load


@given(limit=st.integers(0, 12_000), guess=st.integers(0, 12_000))
def test_the_search_finds_the_limit_from_any_guess(limit, guess):
    tried = []
    found = largest(lambda count: tried.append(count) or count <= limit, guess, most=10_000)
    assert 0 <= min(limit, 10_000) - found < max(1, RESOLUTION * found)
    assert len(set(tried)) == len(tried) <= 24
    assert all(1 <= count <= 10_000 for count in tried)


def test_a_right_guess_takes_two_runs():
    tried = []
    assert largest(lambda count: tried.append(count) or count <= 12, 12, most=100) == 12
    assert tried == [12, 13]


@pytest.mark.parametrize(
    ("slo_tps", "longest_wait_s", "agents", "advice"),
    [(120, 50, 1, 500), (103, 50, 1, None), (120, 51, 1, None), (120, 50, 12, None)],
    ids=["gain", "noise", "longer wait", "capacity lost"],
)
def test_another_tau_is_advised_only_for_a_clear_gain(slo_tps, longest_wait_s, agents, advice):
    case = Case(load(agents, duration_s=10), SETUP, PRESETS["paper"])
    own = replace(simulate(SESSIONS, case), slo_tps=100, longest_wait_s=50)
    other = replace(own, slo_tps=slo_tps, longest_wait_s=longest_wait_s)
    assert tau.better(SESSIONS, case, [tau.Tau(500, other), tau.Tau(5000, own)], simulate) == advice


def test_the_sweep_runs_each_tau_under_overload():
    sweep = tau.sweep(SESSIONS, Case(load(8, duration_s=15), SETUP, PRESETS["paper"]), simulate)
    assert {each.result.load.agents for each in sweep} == {10}
    assert sweep[0].result.ttft_s != sweep[-1].result.ttft_s

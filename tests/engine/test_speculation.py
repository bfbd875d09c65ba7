"""The bound on a decode step, on the real scheduler with drafts."""

from types import SimpleNamespace

import pytest

from coda.costs.curve import Curve
from coda.costs.decode import DecodeCosts
from tests.engine.layouts import NUM_DRAFTS, ModelRig
from tests.engine.rig import context
from tests.engine.test_slo_first import FAST, either_scheduler


@either_scheduler
@pytest.mark.parametrize(("num_accepted", "most_at_once"), [(0, 2), (1, 5), (NUM_DRAFTS, 6)])
def test_a_step_may_take_as_long_as_the_slo_allows_for_its_accepted_tokens(
    num_accepted, most_at_once, is_async
):
    decode = DecodeCosts(Curve((1, 64), (10, 20)), 0.03, 0)
    rig, most = ModelRig("eagle", gpu=6, costs=FAST, decode=decode, is_async=is_async), 0
    rig.worker.rng = SimpleNamespace(randint=lambda _, num_drafts: min(num_drafts, num_accepted))
    rig.add("earlier", context("earlier", 1), output=200)
    rig.drain()
    for name in "abcdef":
        rig.add(name, context(name, 30), output=120)  # 29 ms of each step, of 90 for each token.
    while len(rig.ended) < 7:
        rig.step()
        most = max(most, len(rig.scheduler.running))
    assert most == most_at_once

"""The runs of `tasks.py` that are not plain simulations. Apart, as their source keys the cache."""

from dataclasses import replace
from unittest.mock import patch

from coda.sim.batch import simulate
from coda.sim.planning.speeds import find_speed

SPEED_TPS = 20


def agents_at_speed(sessions, case):
    """The agents that all the workers hold, and what each load that was tried came to."""
    runs = {}
    speed = find_speed(sessions, case, SPEED_TPS, runs, simulate)
    tried = (f"{n}: {r.user_tps:.1f}, {r.longest_wait_s:.0f}" for n, r in sorted(runs.items()))
    return speed.agents_per_gpu * case.num_workers, "; ".join(tried)


def with_head_and_suffix(sessions, case):
    """A method that vLLM lacks: the suffix drafter goes on from the drafts of the MTP head.

    The recurrent states that the further drafts would reserve are not charged, which favours it.
    """
    from coda.engine.virtual.drafter import Drafter

    by_head = Drafter.of(case.setup, case.policy, case.load.tokens_per_step)
    by_both = replace(by_head, max_drafts=case.policy.drafts.max_drafts)
    with patch.object(Drafter, "of", return_value=by_both):
        return simulate(sessions, case)

"""Simulations that report more than a result. Apart, because their source keys the cache."""

from itertools import count
from statistics import fmean

from coda.bench.metrics import summarize
from coda.wire import session_key

NUM_LIGHT_USERS = 4


def with_progress(sessions, case):
    """The result, and the slowest agent's output over the mean agent's."""
    from coda.sim.run import Simulation

    simulation = Simulation(sessions, case.load, case.setup, case.policy, case.num_workers)
    result, tokens = simulation.run(case.slo), {}
    for round_ in simulation.rounds:
        tokens[round_.agent] = tokens.get(round_.agent, 0) + round_.record.window_tokens
    return result, min(tokens.values()) / fmean(tokens.values())


def with_one_heavy_user(sessions, case):
    """A few users have one agent each, and another has all the rest. Their results, then its."""
    from coda.sim.run import Simulation

    users = (min(agent, NUM_LIGHT_USERS) for agent in count())

    class Company(Simulation):
        def _script(self, agent):
            user, turns = str(next(users)), super()._script(agent)
            return ((session_key(user, session), *rest) for session, *rest in turns)

    simulation = Company(sessions, case.load, case.setup, case.policy, case.num_workers)
    simulation.run(case.slo)
    return [
        summarize(
            [r.record for r in simulation.rounds if (r.agent < NUM_LIGHT_USERS) == is_light],
            simulation.workload,
            case.slo,
            end_s=case.load.end_s,
            wall_s=0,
            simulated=True,
        )
        for is_light in (True, False)
    ]

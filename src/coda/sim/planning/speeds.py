"""How many agents can each be given some number of output tokens a second."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import ceil, exp, log

from coda.bench.metrics import Result, Spread
from coda.bench.workload import MAX_AGENTS
from coda.sim.batch import Case
from coda.sim.capacity import Run, largest, with_agents
from coda.traces.model import Session

SPEEDS_TPS = (10, 20, 50)
RESOLUTION = 0.5
"""The answer is interpolated between two loads that are at most this share apart."""


@dataclass(frozen=True, slots=True)
class Speed:
    user_tps: int
    agents_per_gpu: float
    """0 if even a lone agent is slower."""
    task_s: Spread
    """Under the heaviest load that was simulated and reached the speed."""


def find_speed(
    sessions: Sequence[Session], case: Case, tps: int, runs: dict[int, Result], run: Run
) -> Speed:
    """The case's number of agents is the first guess. `runs`, by agents, are used and added to."""

    def reached(agents: int) -> float:
        if agents not in runs:
            runs[agents] = run(sessions, with_agents(case, agents))
        return max(runs[agents].user_tps or 0, 1e-3)

    high = min((n for n in runs if reached(n) < tps), default=MAX_AGENTS + 1)
    low = max((n for n in runs if n < high), default=0)
    guess = min(
        max(case.load.agents or 1, int(low * (1 + RESOLUTION))), ceil(high / (1 + RESOLUTION))
    )
    low = largest(lambda n: reached(n) >= tps, guess, high - 1, RESOLUTION, known_to_hold=low)
    agents: float = low
    if low and (high := min((n for n in runs if n > low), default=0)) > low + 1:
        share = log(reached(low) / tps) / log(reached(low) / reached(high))
        agents = low * exp(share * log(high / low))
    num_gpus = case.num_workers * case.setup.num_gpus
    return Speed(tps, round(agents / num_gpus, 2), runs[low].task_s if low else Spread())

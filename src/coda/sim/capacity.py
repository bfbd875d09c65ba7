"""The most agents that a setup serves within the SLO."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from math import ceil

from coda.bench.metrics import Result
from coda.bench.workload import MAX_AGENTS
from coda.errors import UserError
from coda.sim.batch import Case, simulate
from coda.traces.model import Session
from coda.wire import INTERACTIVE

Run = Callable[[Sequence[Session], Case], Result]

TARGET = 0.9
"""The share of requests that must meet the SLO."""
RESOLUTION = 0.05
"""A search ends within this share of the answer, or within one agent."""


@dataclass(frozen=True, slots=True)
class Capacity:
    agents: int
    """0 if even one agent misses the SLO."""
    runs: list[Result]
    """Every load that was tried, by number of agents."""

    @property
    def result(self) -> Result:
        return next(run for run in self.runs if run.load.agents == max(self.agents, 1))


def largest(
    holds: Callable[[int], bool],
    guess: int,
    most: int,
    resolution: float = RESOLUTION,
    *,
    known_to_hold: int = 0,
) -> int:
    """A count that holds, next to one that fails: found by growing steps, then by bisection."""
    low, high, step = known_to_hold, most + 1, resolution
    count, held, failed = min(max(guess, low + 1), most), False, False
    while high - low > max(1, resolution * low):
        if holds(count):
            low, held = count, True
        else:
            high, failed = count, True
        if not failed:
            count = int(low * (1 + step))
        elif not held:
            count = ceil(high / (1 + step))
        else:
            count = (low + high) // 2
        count, step = min(max(count, low + 1), high - 1), min(1.0, step * 2)
    return low


def with_agents(case: Case, agents: int) -> Case:
    return replace(case, load=replace(case.load, agents=agents))


def interactive(result: Result) -> Result:
    """The figures of the requests that people wait for. `classes` still holds the others'."""
    if (own := result.classes.get(INTERACTIVE)) is None:
        return result
    kept = "model", "notes", "classes", "reuse", "tokens_per_step", "workload_id"
    return replace(own, **{name: getattr(result, name) for name in kept})


def meets_target(result: Result) -> bool:
    if result.slo_attainment is None:
        raise UserError("No request ended in the window. Raise --duration, or lower --max-gap.")
    return result.slo_attainment >= TARGET


def find_capacity(
    sessions: Sequence[Session], case: Case, run: Run = simulate, resolution: float = RESOLUTION
) -> Capacity:
    """The case's number of agents is the first guess."""
    runs: dict[int, Result] = {}

    def holds(agents: int) -> bool:
        runs[agents] = run(sessions, with_agents(case, agents))
        return meets_target(runs[agents])

    agents = largest(holds, case.load.agents or 1, MAX_AGENTS, resolution)
    return Capacity(agents, [runs[count] for count in sorted(runs)])

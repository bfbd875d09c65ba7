"""The simulations behind a plan: which are run, on how many workers, and from which first guess."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from math import ceil
from typing import Protocol, TypeVar

from coda.bench.metrics import Result
from coda.bench.workload import MAX_AGENTS, Workload
from coda.costs.curve import Curve
from coda.sim import capacity
from coda.sim.batch import Case, run_all, simulate
from coda.sim.capacity import Capacity, with_agents
from coda.sim.planning.speeds import SPEEDS_TPS, Speed, find_speed
from coda.sim.planning.steady import simulate_steady
from coda.sim.planning.traffic import Forecast, Traffic
from coda.traces.model import Session

T = TypeVar("T")

STEADY_RESOLUTION = 0.125
"""Short runs are too noisy to resolve more."""
MANY_AGENTS = 64
"""With more on a worker, a run takes several times as long. Changes get a coarser search."""
MAX_ROUNDS = 60_000
"""A short run draws on about this many of a trace's rounds, in whole sessions."""


class Progress(Protocol):
    def begin(self, label: str, until: float, num_runs: int) -> None:
        """A stage of about `num_runs` simulations, after which the share `until` is done."""

    def tick(self) -> None:
        """A simulation has ended, in this process or in a forked one."""


@dataclass(frozen=True, slots=True)
class Found:
    """The capacity of `case`, as it was found on `unit`: all of its workers, or one of them."""

    case: Case
    unit: Case
    capacity: Capacity

    @property
    def per_worker(self) -> float:
        return self.capacity.agents / self.unit.num_workers

    @property
    def agents(self) -> int:
        return self.capacity.agents * self.case.num_workers // self.unit.num_workers

    @property
    def num_gpus(self) -> int:
        return self.case.num_workers * self.case.setup.num_gpus


class Search:
    def __init__(
        self, sessions: Sequence[Session], case: Case, progress: Progress, *, is_steady: bool
    ) -> None:
        """With `is_steady` each run is a short one, of one worker. Otherwise it is that of
        `coda simulate`. All cases must have the load of `case`, but for the number of agents.
        """
        every = sum(map(len, sessions)) // MAX_ROUNDS + 1 if is_steady else 1
        self.sessions, self.is_steady = sessions[::every], is_steady
        self.traffic = Traffic(Workload(self.sessions, case.load))
        self._progress = progress

    def run(self, sessions: Sequence[Session], case: Case) -> Result:
        """Its figures are those of the interactive requests."""
        if self.is_steady:
            result = simulate_steady(self.traffic, sessions, case)
        else:
            result = capacity.interactive(simulate(sessions, case))
        self._progress.tick()
        return result

    def together(self, jobs: Sequence[Callable[[], T]]) -> list[T]:
        """Each job's answer. They run on all cores."""
        return list(run_all(self.sessions, jobs, lambda _, job: job()))

    def unit(self, case: Case) -> Case:
        """One worker alone has its share of the background agents, and of the disk's rate."""
        if not self.is_steady:
            return case
        state = case.setup.state
        times_ms = tuple(ms * case.workers_per_host for ms in state.load.times_ms)
        setup = replace(case.setup, state=replace(state, load=Curve(state.load.sizes, times_ms)))
        share = ceil(case.load.background_agents / case.num_workers)
        load = replace(case.load, background_agents=share)
        return replace(case, load=load, setup=setup, num_workers=1, num_hosts=1)

    def forecast(self, case: Case) -> Forecast:
        return Forecast.of(self.traffic, self.unit(case))

    def forecast_per_worker(self, case: Case) -> float:
        """The capacity within the SLO."""
        agents = self.forecast(case).agents_at(1e3 / case.slo.tbt_ms, may_queue=True)
        return agents / self.unit(case).num_workers

    def capacity(self, case: Case, like: Found | None = None, coarseness: int = 1) -> Found:
        """The first guess is the forecast, corrected by its error on a case that is `like` this."""
        unit, guess = self.unit(case), self.forecast_per_worker(case)
        if like:
            guess *= like.per_worker / self.forecast_per_worker(like.case)
        resolution = coarseness * STEADY_RESOLUTION if self.is_steady else capacity.RESOLUTION
        first = _at(unit, round(guess * unit.num_workers))
        return Found(case, unit, capacity.find_capacity(self.sessions, first, self.run, resolution))

    def changed_capacity(self, case: Case, best: Found) -> Found:
        """Of a change to the best case, which is only offered."""
        return self.capacity(case, best, coarseness=2 if best.per_worker > MANY_AGENTS else 1)

    def speeds(self, found: Found) -> list[Speed]:
        """One after another, so that each search uses the others' runs."""
        runs, forecast = (
            {r.load.agents or 0: r for r in found.capacity.runs},
            self.forecast(found.case),
        )
        guesses = ((tps, _at(found.unit, forecast.agents_at(tps))) for tps in SPEEDS_TPS)
        return [find_speed(self.sessions, case, tps, runs, self.run) for tps, case in guesses]

    def under(self, found: Found, agents_per_worker: float) -> Result:
        return self.run(self.sessions, _at(found.unit, agents_per_worker * found.unit.num_workers))


def _at(case: Case, agents: float) -> Case:
    return with_agents(case, min(max(1, ceil(agents)), MAX_AGENTS))

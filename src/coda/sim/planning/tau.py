"""The sweep of tau, the wait that halves a request's cost under `tiered-aging`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import ceil

from coda.bench.metrics import Result
from coda.bench.workload import MAX_AGENTS
from coda.sim.batch import Case, run_all
from coda.sim.capacity import Run, meets_target, with_agents
from coda.traces.model import Session

TAUS_MS = (500.0, 2_000.0, 5_000.0, 20_000.0, 60_000.0)
OVERLOAD = 1.25
"""Tau is swept at this many times the capacity: with no queue, there is nothing to reorder."""
MIN_GAIN = 1.05
"""Less than this is within the noise of one run."""


@dataclass(frozen=True, slots=True)
class Tau:
    tau_ms: float
    result: Result


def _with_tau(case: Case, tau_ms: float) -> Case:
    return replace(case, policy=case.policy.override(tau_ms=tau_ms))


def sweep(sessions: Sequence[Session], case: Case, run: Run) -> list[Tau]:
    overloaded = with_agents(case, min(ceil(OVERLOAD * (case.load.agents or 1)), MAX_AGENTS))
    taus_ms = sorted({*TAUS_MS, case.policy.queueing.tau_ms})
    results = run_all(sessions, [_with_tau(overloaded, tau_ms) for tau_ms in taus_ms], run)
    return [Tau(tau_ms, result) for tau_ms, result in zip(taus_ms, results, strict=True)]


def better(sessions: Sequence[Session], case: Case, swept: Sequence[Tau], run: Run) -> float | None:
    """One that gains under overload, lengthens no longest wait, and keeps the capacity."""
    own = next(tau.result for tau in swept if tau.tau_ms == case.policy.queueing.tau_ms)
    fair = (tau for tau in swept if tau.result.longest_wait_s <= own.longest_wait_s)
    best = max(fair, key=lambda tau: tau.result.slo_tps)
    if best.result.slo_tps <= MIN_GAIN * own.slo_tps:
        return None
    return best.tau_ms if meets_target(run(sessions, _with_tau(case, best.tau_ms))) else None

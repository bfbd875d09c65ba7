"""A setup's capacity, what more hardware would buy, and the settings to serve with."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from math import ceil
from statistics import fmean

from coda.bench.metrics import Result
from coda.bench.report import left_out
from coda.bench.workload import MAX_AGENTS, Workload
from coda.settings import PRESETS, Admission, format_size
from coda.sim import setups
from coda.sim.batch import Case, run_all, simulate
from coda.sim.capacity import TARGET, Capacity, find_capacity, meets_target, with_agents
from coda.traces.model import Session

PLAN_VERSION = 1
TAUS_MS = (500.0, 2_000.0, 5_000.0, 20_000.0, 60_000.0)
SWEEP_OVERLOAD = 1.25
"""Tau is swept at this many times the capacity: with no queue, there is nothing to reorder."""
MIN_TAU_GAIN = 1.05
"""Less than this is within the noise of one run."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Option:
    label: str
    policy: str
    workers: int
    dram_bytes: int
    """The host's, as is the disk."""
    disk_bytes: int
    agents: int
    result: Result
    """At that capacity; with one agent if it is 0."""
    runs: list[Result]


@dataclass(frozen=True, slots=True)
class Tau:
    tau_ms: float
    result: Result


@dataclass(frozen=True, slots=True, kw_only=True)
class Plan:
    """The object that `--json` prints. docs/simulator.md defines each key."""

    version: int = PLAN_VERSION
    simulated: bool = True
    setup: str
    target: float = TARGET
    agents: int
    policy: str
    tau_ms: float | None
    """Where the sweep found a better one than the policy's own."""
    policies: list[Option]
    upgrades: list[Option]
    tau_policy: str
    tau_sweep: list[Tau]
    notes: list[str]
    command: str = ""


def make_plan(
    sessions: Sequence[Session], cases: Mapping[str, Case], say: Callable[[str], None]
) -> Plan:
    """`cases` differ only in their policy. The first of those with the most capacity is chosen."""
    say(f"Finding the capacity of {', '.join(cases)}")
    guess = _guess(sessions, next(iter(cases.values())))
    searches = [with_agents(case, guess) for case in cases.values()]
    policies = [
        _option(name, name, cases[name], found)
        for name, found in zip(cases, run_all(sessions, searches, find_capacity), strict=True)
    ]
    best = max(policies, key=lambda option: option.agents)
    case = with_agents(cases[best.policy], max(best.agents, 1))

    changed = _upgrades(case)
    say(f"It is {best.agents}. Trying {', '.join(changed)}")
    found = run_all(sessions, [*changed.values()], find_capacity)
    upgrades = [
        _option(label, best.policy, changed[label], capacity)
        for label, capacity in zip(changed, found, strict=True)
    ]

    say("Sweeping tau")
    has_tau = case.policy.admission is Admission.TIERED_AGING
    sweep = _sweep(sessions, case if has_tau else replace(case, policy=PRESETS["paper"]))
    notes = [*best.result.notes]
    if not best.agents:
        notes.append("Even one agent misses the SLO. Loosen it, or choose a faster setup.")
    notes += left_out(best.result)
    return Plan(
        setup=setups.describe(case.setup, case.num_workers, case.num_hosts),
        agents=best.agents,
        policy=best.policy,
        tau_ms=_better_tau(sessions, case, sweep) if has_tau else None,
        policies=policies,
        upgrades=upgrades,
        tau_policy=best.policy if has_tau else "paper",
        tau_sweep=sweep,
        notes=notes,
    )


def _guess(sessions: Sequence[Session], case: Case) -> int:
    """An agent is idle about half of the time, and memory holds the others' contexts."""
    capacity = case.setup.capacity
    load = Workload(sessions, setups.fitted(case.load, case.setup)).load
    mean_tokens = load.scale * fmean(r.input_tokens for session in sessions for r in session)
    context_bytes = min(mean_tokens + 1, capacity.max_model_len) * capacity.kv_bytes_per_token
    per_worker = min(2 * capacity.gpu_bytes / context_bytes, 32)
    return min(ceil(per_worker * case.num_workers), MAX_AGENTS)


def _upgrades(case: Case) -> dict[str, Case]:
    capacity, count = case.setup.capacity, case.num_workers

    def resized(dram_bytes: int, disk_bytes: int) -> Case:
        sizes = replace(capacity, dram_bytes=dram_bytes, disk_bytes=disk_bytes)
        return replace(case, setup=replace(case.setup, capacity=sizes))

    more_dram = 2 * (capacity.dram_bytes or capacity.gpu_bytes)
    upgrades = {
        f"{format_size(more_dram * case.workers_per_host)} DRAM": resized(
            more_dram, capacity.disk_bytes
        )
    }
    if more_disk := 2 * capacity.disk_bytes or 4 * capacity.dram_bytes:
        upgrades[f"{format_size(more_disk * case.workers_per_host)} disk"] = resized(
            capacity.dram_bytes, more_disk
        )
    agents = min(2 * (case.load.agents or 1), MAX_AGENTS)
    upgrades[f"{2 * count} workers"] = replace(with_agents(case, agents), num_workers=2 * count)
    return upgrades


def _option(label: str, policy: str, case: Case, found: Capacity) -> Option:
    return Option(
        label=label,
        policy=policy,
        workers=case.num_workers,
        dram_bytes=case.setup.capacity.dram_bytes * case.workers_per_host,
        disk_bytes=case.setup.capacity.disk_bytes * case.workers_per_host,
        agents=found.agents,
        result=found.result,
        runs=found.runs,
    )


def _with_tau(case: Case, tau_ms: float) -> Case:
    return replace(case, policy=case.policy.override(tau_ms=tau_ms))


def _sweep(sessions: Sequence[Session], case: Case) -> list[Tau]:
    overloaded = with_agents(case, min(ceil(SWEEP_OVERLOAD * (case.load.agents or 1)), MAX_AGENTS))
    taus_ms = sorted({*TAUS_MS, case.policy.queueing.tau_ms})
    results = run_all(sessions, [_with_tau(overloaded, tau_ms) for tau_ms in taus_ms], simulate)
    return [Tau(tau_ms, result) for tau_ms, result in zip(taus_ms, results, strict=True)]


def _better_tau(sessions: Sequence[Session], case: Case, sweep: Sequence[Tau]) -> float | None:
    """One that gains under overload, lengthens no longest wait, and keeps the capacity."""
    own = next(tau.result for tau in sweep if tau.tau_ms == case.policy.queueing.tau_ms)
    fair = (tau for tau in sweep if tau.result.longest_wait_s <= own.longest_wait_s)
    best = max(fair, key=lambda tau: tau.result.slo_tps)
    if best.result.slo_tps <= MIN_TAU_GAIN * own.slo_tps:
        return None
    return best.tau_ms if meets_target(simulate(sessions, _with_tau(case, best.tau_ms))) else None

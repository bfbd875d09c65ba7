"""Makes a plan: the best way to divide the GPUs, what it serves, and what a change would buy."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from math import ceil, inf
from typing import Any

from coda.bench.metrics import Spread
from coda.bench.report import left_out
from coda.settings import PRESETS, Admission, format_size
from coda.sim import GPUS_PER_HOST, setups
from coda.sim.batch import Case
from coda.sim.capacity import with_agents
from coda.sim.planning import prices, tau
from coda.sim.planning.answer import Needed, Option, Plan
from coda.sim.planning.prices import Prices
from coda.sim.planning.search import Found, Progress, Search
from coda.traces.model import Session, task_numbers
from coda.traces.team import Team, describe_team

CONTENDER_SHARE = 0.8
"""A second way to divide the GPUs is simulated if its forecast is this share of the first's."""
AMPLE_SHARE = 0.5
"""DRAM is no limit while all agents' contexts take at most this share of it."""
AMPLE_DISK_SHARE = 0.8
"""The same for the disk, which needs no room for transfers."""
NOTABLE_DISK_SHARE = 0.01
"""The disk's rate matters once this share of the prompts' tokens is read from it."""
RUNS_PER_SEARCH = 4
NO_TEAM = (
    "The trace does not say who worked when, so each developer is taken to run one agent at the "
    "peak. With your own team's logs, the peak is theirs."
)


@dataclass(frozen=True, slots=True, kw_only=True)
class Question:
    cases: Mapping[str, Sequence[Case]]
    """By preset, one for each way to divide the GPUs among workers."""
    is_steady: bool
    """Whether runs are short ones from the steady state, or those of `coda simulate`."""
    developers: int | None = None
    is_size_open: bool = False
    """Whether the plan is for as many workers as `developers` need, and not for the cases' own."""
    with_fp8: Callable[[Case], Case | None] = lambda _: None
    sweeps_tau: bool = False
    """It is swept in any case if the chosen preset has a tau."""
    prices: Prices = field(default_factory=Prices)


def make_plan(
    sessions: Sequence[Session], question: Question, progress: Progress
) -> tuple[Plan, Case]:
    """Also returns the chosen case. Of those with the most capacity, it is the first."""
    return _Planner(sessions, question, progress).plan()


class _Planner:
    def __init__(self, sessions: Sequence[Session], question: Question, progress: Progress) -> None:
        self._sessions, self._question, self._progress = sessions, question, progress
        self._cases = _on_the_same_rounds(question.cases, sessions)
        first = next(iter(self._cases.values()))[0]
        self._search = Search(sessions, first, progress, is_steady=question.is_steady)
        self._own_team = describe_team(sessions, first.load.max_gap_s)
        self._team = self._own_team or Team(
            developers=1, peak_agents=1, busiest_hour_agents=1, span_days=0, untimed_sessions=0
        )
        self._peak = self._team.agents_needed(question.developers or 0)

    def plan(self) -> tuple[Plan, Case]:
        tried = self._try_divisions()
        bests = {name: min(found, key=self._rank) for name, found in tried.items()}
        preset = min(bests, key=lambda name: self._rank(bests[name]))
        best = bests[preset]

        changed = self._changes(best)
        jobs: dict[str, Callable[[], Any]] = {"speeds": partial(self._search.speeds, best)}
        jobs |= {
            label: partial(self._search.changed_capacity, case, best)
            for label, case in changed.items()
            if self._may_differ(best, case)
        }
        if workers := self._workers_needed(best):
            jobs["needed"] = partial(self._search.under, best, self._peak / workers)
        self._progress.begin("Trying speeds, tiers and KV types", 0.95, 3 * len(jobs) + 1)
        answers = dict(zip(jobs, self._search.together([*jobs.values()]), strict=True))
        upgrades = [
            self._option(label, preset, answers[label])
            if label in answers
            else replace(self._option(label, preset, replace(best, case=case)), runs=[])
            for label, case in changed.items()
        ]

        case, result = best.case, best.capacity.result
        tau_policy, sweep, tau_ms = self._sweep_tau(preset, best)
        needed = self._question.developers and Needed(
            developers=self._question.developers,
            agents=self._peak,
            workers=workers,
            gpus=workers and workers * case.setup.num_gpus,
            task_s=answers["needed"].task_s if workers else Spread(),
        )
        plan = Plan(
            setup=setups.describe(case.setup, case.num_workers, case.num_hosts),
            developers=self._team.developers_served(best.agents),
            agents=best.agents,
            gpus=best.num_gpus,
            task_s=result.task_s,
            speeds=answers["speeds"],
            team=self._own_team,
            needed=needed or None,
            cost=self._cost(best, workers),
            policy=preset,
            tau_ms=tau_ms,
            policies=[self._option(name, name, found) for name, found in bests.items()],
            parallelism=[self._option(_division(f.case), preset, f) for f in tried[preset]],
            upgrades=upgrades,
            tau_policy=tau_policy,
            tau_sweep=sweep,
            notes=self._notes(preset, best, tried[preset]),
        )
        return plan, case

    def _try_divisions(self) -> dict[str, list[Found]]:
        chosen = [(name, c) for name, cases in self._cases.items() for c in self._shortlist(cases)]
        self._progress.begin("Finding the capacity", 0.45, RUNS_PER_SEARCH * len(chosen))
        answers = self._search.together([partial(self._sized_capacity, c) for _, c in chosen])
        tried: dict[str, list[Found]] = {name: [] for name in self._cases}
        for (name, _), found in zip(chosen, answers, strict=True):
            tried[name].append(found)
        return tried

    def _sized_capacity(self, case: Case) -> Found:
        """Where the size is open, workers are added until they serve the peak."""
        found = self._search.capacity(case)
        while self._question.is_size_open and 0 < found.agents < self._peak:
            more = _resized(found.case, ceil(self._peak / found.per_worker))
            if self._crowds_disk(found, more):
                found = self._search.capacity(more, found)
            else:
                found = replace(found, case=more)
        return found

    def _crowds_disk(self, found: Found, case: Case) -> bool:
        """Whether the workers read from the disk, and get another share of its rate in `case`."""
        is_read = (found.capacity.result.reuse.get("disk") or 0) >= NOTABLE_DISK_SHARE
        return is_read and case.workers_per_host != found.case.workers_per_host

    def _shortlist(self, cases: Sequence[Case]) -> list[Case]:
        def worth(case: Case) -> float:
            """The agents that a GPU serves. A worker's room beyond the peak is worth nothing."""
            agents = self._search.forecast_per_worker(case)
            is_capped = self._question.is_size_open
            return (min(agents, self._peak) if is_capped else agents) / case.setup.num_gpus

        first, *others = sorted(cases, key=worth, reverse=True)
        return [first, *(c for c in others[:1] if worth(c) >= CONTENDER_SHARE * worth(first))]

    def _rank(self, found: Found) -> tuple[float, float, float]:
        """The best is the least: by GPUs, then by capacity, then by the median task's time."""
        gpus = found.num_gpus if found.agents else inf
        return gpus, -found.agents, found.capacity.result.task_s.p50 or inf

    def _workers_needed(self, found: Found) -> int | None:
        if not (self._peak and found.agents):
            return None
        if self._question.is_size_open:
            return found.case.num_workers
        return _resized(found.case, ceil(self._peak / found.per_worker)).num_workers

    def _changes(self, best: Found) -> dict[str, Case]:
        """By label."""
        case, own = best.case, best.case.setup.capacity

        def with_tiers(dram_bytes: int, disk_bytes: int) -> Case:
            sizes = replace(own, dram_bytes=dram_bytes, disk_bytes=disk_bytes)
            return replace(case, setup=replace(case.setup, capacity=sizes))

        def on_host(worker_bytes: int) -> str:
            return format_size(worker_bytes * case.workers_per_host)

        dram = 2 * (own.dram_bytes or own.gpu_bytes)
        changes = {f"{on_host(dram)} DRAM": with_tiers(dram, own.disk_bytes)}
        if disk := 2 * own.disk_bytes or 4 * own.dram_bytes:
            changes[f"{on_host(disk)} disk"] = with_tiers(own.dram_bytes, disk)
        twice = replace(case, num_workers=2 * case.num_workers)
        if twice.workers_per_host * case.setup.num_gpus > GPUS_PER_HOST:
            twice = replace(twice, num_hosts=2 * case.num_hosts)
        changes[f"{twice.num_workers} workers"] = twice
        if self._is_ample(best, own.dram_bytes) and (less := own.dram_bytes // 4) > own.block_bytes:
            changes[f"Only {on_host(less)} DRAM"] = with_tiers(less, own.disk_bytes)
        if narrow := self._question.with_fp8(case):
            changes["FP8 KV"] = narrow
        return changes

    def _is_ample(self, best: Found, tier_bytes: int, share: float = AMPLE_SHARE) -> bool:
        held_bytes = best.per_worker * self._search.forecast(best.case).context_bytes
        return self._question.is_steady and held_bytes <= share * tier_bytes

    def _may_differ(self, best: Found, case: Case) -> bool:
        """A short run is of one worker, and never sees a tier grow that holds everything."""
        if not self._question.is_steady or case.setup.name != best.case.setup.name:
            return True
        own, new = best.case.setup.capacity, case.setup.capacity
        if new == own:
            return self._crowds_disk(best, case)
        if new.dram_bytes != own.dram_bytes:
            return not self._is_ample(best, min(own.dram_bytes, new.dram_bytes))
        if own.disk_bytes > own.dram_bytes:
            return not self._is_ample(best, own.disk_bytes, AMPLE_DISK_SHARE)
        return not self._is_ample(best, own.dram_bytes)

    def _sweep_tau(self, preset: str, best: Found) -> tuple[str, list[tau.Tau], float | None]:
        """The preset that is swept, the sweep, and a better tau for the plan if there is one."""
        sessions, run = self._search.sessions, self._search.run
        case = with_agents(best.unit, max(1, best.capacity.agents))
        has_tau = case.policy.admission is Admission.TIERED_AGING
        if not (has_tau or self._question.sweeps_tau):
            return "paper", [], None
        self._progress.begin("Sweeping tau", 1.0, len(tau.TAUS_MS))
        if not has_tau:
            return "paper", tau.sweep(sessions, replace(case, policy=PRESETS["paper"]), run), None
        sweep = tau.sweep(sessions, case, run)
        return preset, sweep, tau.better(sessions, case, sweep, run)

    def _cost(self, best: Found, workers_needed: int | None) -> prices.Cost | None:
        """Of the developers who were asked about, or else of as many as are served."""
        traffic, team, result = self._search.traffic, self._own_team, best.capacity.result
        agents = self._peak if workers_needed else best.agents
        if team:
            timed = (s for s in self._sessions if any(r.sent_at_ms is not None for r in s))
            per_day = sum(len({*task_numbers(s)}) for s in timed) / max(1, team.span_days)
            asked = self._question.developers if workers_needed else team.developers_served(agents)
            tasks = per_day * prices.MONTH_HOURS / 24 * (asked or 0) / team.developers
        else:
            rounds = (result.rounds_per_hour or 0) * agents / (result.load.agents or 1)
            tasks = rounds * prices.WORKING_HOURS * traffic.num_tasks / len(traffic.task)
        num_gpus = (workers_needed or best.case.num_workers) * best.case.setup.num_gpus
        return prices.cost(self._question.prices, traffic, num_gpus, tasks)

    def _option(self, label: str, preset: str, found: Found) -> Option:
        case = found.case
        return Option(
            label=label,
            policy=preset,
            workers=case.num_workers,
            gpus=found.num_gpus,
            dram_bytes=case.setup.capacity.dram_bytes * case.workers_per_host,
            disk_bytes=case.setup.capacity.disk_bytes * case.workers_per_host,
            agents=found.agents,
            developers=self._team.developers_served(found.agents),
            simulated_workers=found.unit.num_workers,
            result=found.capacity.result,
            runs=found.capacity.runs,
            changes_output=label == "FP8 KV",
        )

    def _notes(self, preset: str, best: Found, tried: Sequence[Found]) -> list[str]:
        result = best.capacity.result
        notes = [*result.notes, *left_out(result), *[NO_TEAM] * (self._own_team is None)]
        if not best.agents:
            notes.append("Even one agent misses the SLO. Loosen it, or choose a faster setup.")
        if background := best.case.load.background_agents:
            notes.append(
                f"The figures are those of the interactive agents, beside {background:,} "
                "background agents."
            )
        if (from_disk := result.reuse.get("disk") or 0) >= NOTABLE_DISK_SHARE:
            notes.append(
                f"{from_disk:.0%} of prompt tokens come from the disk, at "
                f"{_disk_gb_per_s(best.case):.2g} GB/s for each host."
            )
        sizes = {case.setup.num_gpus for case in self._question.cases[preset]}
        if skipped := sorted(sizes - {found.case.setup.num_gpus for found in tried}):
            notes.append(
                f"Tensor parallelism of {', '.join(map(str, skipped))} also starts, but holds a "
                "shorter context or was forecast to serve fewer. --tensor-parallel-size tries one."
            )
        if self._question.is_steady:
            notes.append(
                "Each run is a short one of one worker, so capacities may be off by 15%. "
                "--warmup and --duration make longer runs of all the workers."
            )
        return notes


def _on_the_same_rounds(
    cases: Mapping[str, Sequence[Case]], sessions: Sequence[Session]
) -> dict[str, list[Case]]:
    """A case that holds a shorter context would leave the hardest rounds out, and look better."""

    def limit(case: Case) -> int:
        return setups.fitted(case.load, case.setup).max_context or 0

    load = next(iter(cases.values()))[0].load
    longest = max(
        (
            r.input_tokens * load.scale + r.output_tokens * load.output_scale
            for s in sessions
            for r in s
        ),
        default=0,
    )
    enough = min(longest, *(max(map(limit, each)) for each in cases.values()))
    kept = {name: [c for c in each if limit(c) >= enough] for name, each in cases.items()}
    load = replace(load, max_context=min(limit(c) for each in kept.values() for c in each))
    return {name: [replace(case, load=load) for case in each] for name, each in kept.items()}


def _resized(case: Case, num_workers: int) -> Case:
    """With at least so many workers, equally many on each host."""
    hosts = ceil(num_workers / max(1, GPUS_PER_HOST // case.setup.num_gpus))
    return replace(case, num_workers=ceil(num_workers / hosts) * hosts, num_hosts=hosts)


def _disk_gb_per_s(case: Case) -> float:
    curve = case.setup.state.load
    return curve.sizes[-1] / curve.times_ms[-1] / 1e6


def _division(case: Case) -> str:
    workers, gpus = case.num_workers, case.setup.num_gpus
    return f"{workers} worker{'s' * (workers != 1)} of {gpus} GPU{'s' * (gpus != 1)}"

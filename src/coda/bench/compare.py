"""Compares servers or presets on the same tasks, and estimates the noise of each difference.

A seed gives each agent the same rounds in the same order on any server, but a faster server gets
further. Task lengths are heavy-tailed, so two runs' own `task_s` mostly tell which tasks each of
them happened to reach. These rules make the work equal, and leave nothing to gain from starving
or dropping a request:

- A task is compared if every run began it, and it reached into the window of at least one. So a
  task that one server starves counts, although the others finished it during their warm-up.
- It is compared over the rounds that every run sent. Otherwise a slow server would be charged
  for half of its last task, and a fast one for all of it.
- A round with no answer counts with its wait until the run's end, and never with less than the
  best time in which another run answered it.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np
from scipy.special import stdtrit

from coda.bench.metrics import Result, Spread, Task
from coda.errors import UserError

MIN_AGENTS_FOR_NOISE = 4


@dataclass(frozen=True, slots=True)
class Ratio:
    """Above 1 is better. The bounds are None if there were too few agents to estimate them."""

    value: float
    low: float | None = None
    high: float | None = None

    @property
    def is_clear(self) -> bool:
        """Whether the difference is larger than its noise."""
        return self.low is not None and self.high is not None and not self.low <= 1 <= self.high


@dataclass(frozen=True, slots=True)
class Gain:
    """One contender against another. A ratio is None if either side has nothing to measure."""

    task_speed: Ratio | None
    """The other's mean task time over this one's."""
    rounds_per_hour: Ratio | None


@dataclass(frozen=True, slots=True, kw_only=True)
class Standing:
    """One contender's figures over all of its runs."""

    task_s: Spread
    """On the tasks that are compared."""
    rounds_per_hour: float
    longest_wait_s: float
    failed: int
    """Requests."""
    against: dict[str, Gain]


@dataclass(frozen=True, slots=True, kw_only=True)
class Comparison:
    tasks: int
    """How many were compared. 0 if a result has no log of its tasks, or none is in common."""
    whole_tasks: int
    """Those among them that every contender finished."""
    runs: int
    """Of each contender."""
    standings: dict[str, Standing]


def compare(contenders: Mapping[str, Result | Sequence[Result]]) -> Comparison:
    """Each contender has one result, or one for each seed or repetition, in the same order."""
    runs = {name: [r] if isinstance(r, Result) else [*r] for name, r in contenders.items()}
    _check_comparable(runs)
    trials = [_Trial(results) for results in zip(*runs.values(), strict=True)]
    seconds, rounds = [t.seconds_by_agent for t in trials], [t.rates_by_agent for t in trials]
    standings = {
        name: Standing(
            task_s=Spread.of([times_s[i] for trial in trials for times_s in trial.task_times_s]),
            rounds_per_hour=fmean(result.request_rps for result in results) * 3600,
            longest_wait_s=max(result.longest_wait_s for result in results),
            failed=sum(result.failed for result in results),
            against={
                other: Gain(_ratio(seconds, j, i), _ratio(rounds, i, j))
                for j, other in enumerate(runs)
                if j != i
            },
        )
        for i, (name, results) in enumerate(runs.items())
    }
    return Comparison(
        tasks=sum(len(trial.task_times_s) for trial in trials),
        whole_tasks=sum(trial.num_whole for trial in trials),
        runs=len(trials),
        standings=standings,
    )


def _check_comparable(runs: Mapping[str, Sequence[Result]]) -> None:
    if len({len(results) for results in runs.values()}) != 1 or not all(runs.values()):
        counts = ", ".join(f"{name} has {len(results)}" for name, results in runs.items())
        raise UserError(f"Each side of a comparison needs the same number of runs, but {counts}.")
    for results in zip(*runs.values(), strict=True):
        known = {
            r.workload_id: name for name, r in zip(runs, results, strict=True) if r.workload_id
        }
        if len(known) > 1:
            raise UserError(
                f"{' and '.join(known.values())} did not replay the same tasks. Run each with the "
                "same trace, --agents or --rate, --seed, scales, --max-gap and --max-context."
            )


class _Trial:
    """One run of each contender, on one seed. Every array has a column for each contender."""

    def __init__(self, results: Sequence[Result]) -> None:
        logs = [{(task.replay, task.number): task for task in r.task_log} for r in results]
        seconds: dict[int, np.ndarray] = defaultdict(lambda: np.zeros(len(results)))
        rates: dict[int, np.ndarray] = defaultdict(lambda: np.zeros(len(results)))
        self.task_times_s: list[list[float]] = []
        self.num_whole = 0
        for key in logs[0]:
            versions = [log[key] for log in logs if key in log]
            if len(versions) == len(logs) and any(task.in_window for task in versions):
                self.task_times_s.append(_times_s(versions))
                seconds[versions[0].agent] += self.task_times_s[-1]
                self.num_whole += all(task.is_finished for task in versions)
        if all(result.workload_id for result in results):
            for column, result in enumerate(results):
                for task in result.task_log:
                    rates[task.agent][column] += task.window_rounds / result.window_s
        else:  # A result from before tasks were logged has only its total.
            rates[0] += [result.request_rps for result in results]
        self.seconds_by_agent = np.reshape([*seconds.values()], (-1, len(results)))
        self.rates_by_agent = np.reshape([*rates.values()], (-1, len(results)))


def _times_s(versions: Sequence[Task]) -> list[float]:
    """One task's time in each run, over the rounds that all of them sent."""
    times_s = [0.0] * len(versions)
    for index in range(min(len(task.round_s) for task in versions)):
        best_s = min((t.round_s[index] for t in versions if index < t.answered), default=0.0)
        for column, task in enumerate(versions):
            times_s[column] += max(task.round_s[index], best_s)
    return times_s


def _ratio(trials: Sequence[np.ndarray], above: int, below: int) -> Ratio | None:
    """The ratio of two columns' sums, with a 95% interval from a jackknife over agents.

    Agents of one run share a server, so they vary less than runs do. With several runs, the
    interval is therefore widened until it holds the ratio of each.
    """
    pairs = np.concatenate(trials)[:, [above, below]]
    totals, count = pairs.sum(axis=0), len(pairs)
    if not totals.all():
        return None
    value, others = float(totals[0] / totals[1]), totals - pairs
    if count < MIN_AGENTS_FOR_NOISE or (others <= 0).any():
        return Ratio(value)
    error = math.sqrt((count - 1) * np.log(others[:, 0] / others[:, 1]).var())
    factor = math.exp(stdtrit(count - 1, 0.975) * error)
    each = [float(t[:, above].sum() / t[:, below].sum()) for t in trials if t[:, below].any()]
    return Ratio(value, min(value / factor, *each), max(value * factor, *each))

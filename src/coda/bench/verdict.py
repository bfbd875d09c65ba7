"""A comparison in words: who is faster, by how much, and how sure that is."""

from collections.abc import Mapping, Sequence

from coda.bench.compare import Comparison, Ratio, compare
from coda.bench.metrics import Result
from coda.wire import CLASSES

MIN_TASKS = 30
"""Task lengths are heavy-tailed, so a mean over fewer mostly tells which were drawn."""
MIN_TASKS_PER_WINDOW = 3
"""A window shorter than so many mean task times cuts off most of the long tasks."""

Runs = Mapping[str, Sequence[Result]]
"""For each server or preset, its result for each seed or repetition."""


def figure(value: float | None, scale: float = 1) -> str:
    if value is None:
        return "-"
    value *= scale
    if value >= 100 or isinstance(value, int):
        return f"{value:,.0f}"
    return f"{value:.1f}" if value >= 1 else f"{value:.2g}"


def verdict(runs: Runs) -> list[str]:
    """Paragraphs. With background agents, each class of service is judged by itself."""
    if not all(result.classes for results in runs.values() for result in results):
        return _judge(runs)
    return [
        paragraph
        for name in CLASSES
        for paragraph in (
            f"For the {name} agents:",
            *_judge({who: [r.classes[name] for r in results] for who, results in runs.items()}),
        )
    ]


def short_run_warning(num_finished: int, mean_task_s: float | None, window_s: float) -> list[str]:
    if num_finished < MIN_TASKS:
        cause = f"only {num_finished} task{'s' * (num_finished != 1)} finished"
    elif mean_task_s and window_s < MIN_TASKS_PER_WINDOW * mean_task_s:
        cause = f"a task takes {figure(mean_task_s)} s of a window of {figure(window_s)} s"
    else:
        return []
    return [f"Warning: this run is too short to judge task time, as {cause}. Raise --duration."]


def _judge(runs: Runs) -> list[str]:
    compared = compare(runs)
    standings = compared.standings
    if compared.tasks:
        best = min(standings, key=lambda name: standings[name].task_s.mean or 0)
    else:
        best = max(standings, key=lambda name: standings[name].rounds_per_hour)
    paragraphs = [_opening(compared, best)]
    paragraphs += (_against(compared, best, other) for other in standings[best].against)
    paragraphs.append(_noise(compared, best))
    if failures := [f"{s.failed:,} under {name}" for name, s in standings.items() if s.failed]:
        paragraphs.append(
            f"Requests failed: {', '.join(failures)}. Each counts as waiting until the run's end."
        )
    if compared.tasks:
        slowest_s = max(standing.task_s.mean or 0 for standing in standings.values())
        window_s = min(result.window_s for results in runs.values() for result in results)
        paragraphs += short_run_warning(compared.whole_tasks, slowest_s, window_s)
    return paragraphs


def _opening(compared: Comparison, best: str) -> str:
    if not compared.tasks:
        return (
            "Task times cannot be compared: the runs have no task in common, or one was stored "
            f"before Coda measured them. {best} completed the most rounds."
        )
    standing = compared.standings[best]
    close = [n for n, g in standing.against.items() if not (g.task_speed and g.task_speed.is_clear)]
    mean = f"{figure(standing.task_s.mean)} s on average over the same {compared.tasks:,} tasks"
    if not close:
        return f"{best} finishes tasks soonest, in {mean}."
    return (
        f"There is no clear winner. {best} has the lowest task time, {mean}, "
        f"but its lead over {' and '.join(close)} may be noise."
    )


def _against(compared: Comparison, best: str, other: str) -> str:
    ours, theirs = compared.standings[best], compared.standings[other]
    gain, claims = ours.against[other], []
    if gain.task_speed:
        claims.append(f"finishes tasks {_times(gain.task_speed, 'as fast')}")
    if gain.rounds_per_hour:
        claims.append(f"completes {_times(gain.rounds_per_hour, 'as many rounds per hour')}")
    opening = f"Against {other}, {best} {' and '.join(claims)}. " if claims else ""
    return (
        f"{opening}The longest wait for a token is {figure(ours.longest_wait_s)} s under {best} "
        f"and {figure(theirs.longest_wait_s)} s under {other}."
    )


def _times(ratio: Ratio, what: str) -> str:
    if ratio.low is None:
        return f"{ratio.value:.2f} times {what}"
    doubt = "" if ratio.is_clear else ", within the noise"
    return f"{ratio.value:.2f} times {what} ({ratio.low:.2f} to {ratio.high:.2f}{doubt})"


def _noise(compared: Comparison, best: str) -> str:
    gains = compared.standings[best].against.values()
    ratios = [ratio for gain in gains for ratio in (gain.task_speed, gain.rounds_per_hour) if ratio]
    if all(ratio.low is None for ratio in ratios):
        return "The noise is unknown: estimating it takes the task times of at least four agents."
    ranges = "The ranges are 95% intervals from the differences between agents"
    if compared.runs > 1:
        return f"{ranges}, widened to hold each of the {compared.runs} runs."
    return f"{ranges} in one run. Another seed may fall outside them."

"""Results of one load side by side, as a table and as a page of plots."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from operator import attrgetter
from pathlib import Path
from statistics import mean

import numpy as np

from coda.bench.compare import compare
from coda.bench.metrics import Result
from coda.bench.report_page import Page, Table
from coda.bench.verdict import Runs, figure, short_run_warning, verdict
from coda.wire import CLASSES

_TIERS = {
    "gpu": ("GPU", "#2a6fbb"),
    "dram": ("DRAM", "#7db4e6"),
    "disk": ("Disk", "#e9c46a"),
    "remote": ("Other hosts", "#6bb58b"),
    "other": ("Elsewhere", "#a3a9b3"),
    "total": ("Reused", "#2a6fbb"),
    "recomputed": ("Computed", "#d1603d"),
}
_COLOURS = ("#9cc3e6", "#2a6fbb")
_LOWER, _HIGHER = "lower", "higher"

_Getter = Callable[[Result], float | None]

_ROWS: tuple[tuple[str, str, _Getter, float], ...] = (
    ("Output that 9 in 10 requests get, tokens/s", _HIGHER, lambda r: r.user_tps, 1),
    ("Tokens per step", _HIGHER, lambda r: r.tokens_per_step, 1),
    ("Output, tokens/s", _HIGHER, lambda r: r.output_tps, 1),
    ("Within the SLO, tokens/s", _HIGHER, lambda r: r.slo_tps, 1),
    ("Within the SLO, % of requests", _HIGHER, lambda r: r.slo_attainment, 100),
    ("Useful, tokens/s", _HIGHER, lambda r: r.useful_tps, 1),
    ("Requests completed", _HIGHER, lambda r: r.requests, 1),
    ("Failed or overdue", _LOWER, lambda r: r.failed + r.overdue, 1),
    ("First token p50, s", _LOWER, lambda r: r.ttft_s.p50, 1),
    ("First token p95, s", _LOWER, lambda r: r.ttft_s.p95, 1),
    ("Between tokens, ms", _LOWER, lambda r: r.tbt_s.mean, 1e3),
    ("Reused, %", _HIGHER, lambda r: r.reuse.get("total"), 100),
    ("Decoding, on average", "", lambda r: r.decode_concurrency, 1),
    ("Awaiting a first token", _LOWER, lambda r: r.queue_length, 1),
)
"""A row's label, which way is better, its value and its scale."""

DEFINITIONS = (
    "A task is all that an agent does for one message of a person, and a round is one request of "
    "it. Task time adds up the times of those requests, without the tools'.",
    "Useful tokens are the output and the input that is new to a session. History that is sent "
    "again does not count. Reused is the share of prompt tokens that came from a cache.",
)


def comparison(runs: Runs) -> Table:
    """Task times are those of the same tasks. The other rows are means over the runs."""
    standings = compare(runs).standings.values()
    rows: list[tuple[str, str, Sequence[float | None], float]] = [
        ("Task time, mean, s", _LOWER, [s.task_s.mean for s in standings], 1),
        ("Task time, p50, s", _LOWER, [s.task_s.p50 for s in standings], 1),
        ("Task time, p95, s", _LOWER, [s.task_s.p95 for s in standings], 1),
        *_class_rows(runs),
        ("Rounds per hour", _HIGHER, [s.rounds_per_hour for s in standings], 1),
        ("Longest wait, s", _LOWER, [s.longest_wait_s for s in standings], 1),
        *((label, better, _means(runs, get), scale) for label, better, get, scale in _ROWS),
    ]
    cells = ([label, *(figure(v, k) for v in values), way] for label, way, values, k in rows)
    return [["", *runs, "better is"], *cells]


def _class_rows(runs: Runs) -> Iterator[tuple[str, str, list[float | None], float]]:
    if not all(result.classes for results in runs.values() for result in results):
        return
    for name in CLASSES:
        own = {label: [r.classes[name] for r in results] for label, results in runs.items()}
        means_s = [standing.task_s.mean for standing in compare(own).standings.values()]
        yield f"Task time of {name} agents, mean, s", _LOWER, means_s, 1
        yield f"Output of {name} agents, tokens/s", _HIGHER, _means(own, lambda r: r.output_tps), 1


def _means(runs: Runs, get: _Getter) -> list[float | None]:
    known = ([value for r in results if (value := get(r)) is not None] for results in runs.values())
    return [mean(values) if values else None for values in known]


def headline(result: Result) -> str:
    load, kind = result.load, "Simulated" if result.simulated else "Measured"
    offered = f"{load.agents} agents" if load.agents else f"{load.rate:g} requests/s offered"
    if load.background_agents:
        offered += f" and {load.background_agents} background agents"
    return f"{kind} for {result.window_s:.0f} s: {result.model}, {offered}"


def remarks(results: Iterable[Result]) -> list[str]:
    lines: list[str] = []
    for result in results:
        lines += (f"{count:,} failed with: {cause}" for cause, count in result.errors.items())
        lines += left_out(result)
        if not result.knows_tasks:
            lines.append("The trace does not say where tasks begin, so each round counts as one.")
        lines += result.notes
    return list(dict.fromkeys(lines))


def left_out(result: Result) -> list[str]:
    """The longest rounds are those left out, so they hold more than their share of the tokens."""
    if not (count := result.rounds_left_out):
        return []
    if result.rounds_in_trace is None or result.token_share_left_out is None:
        return [f"Left out {count:,} rounds longer than the context limit."]
    return [
        f"Left out {count:,} of the trace's {result.rounds_in_trace:,} rounds, which are longer "
        f"than the context limit. They hold {figure(result.token_share_left_out, 100)}% of its "
        "tokens."
    ]


def warnings(result: Result) -> list[str]:
    """For a result that stands alone. A comparison's verdict has its own."""
    num_finished = result.tasks - result.tasks_unfinished
    return short_run_warning(num_finished, result.task_s.mean, result.window_s)


def captions(runs: Runs) -> list[str]:
    """What was run: one line if that is the same for all, and else one for each."""
    lines = {name: headline(results[0]) for name, results in runs.items()}
    is_shared = len(set(lines.values())) == 1
    shown = [*lines.values()][:1] if is_shared else [f"{n}. {line}" for n, line in lines.items()]
    if (count := len(next(iter(runs.values())))) > 1:
        shown = [f"{line}, {count} runs" for line in shown]
    if len({result.slo for results in runs.values() for result in results}) > 1:
        shown.append("The runs were judged by different SLOs, so those rows do not compare.")
    return shown


def conditions(result: Result) -> list[str]:
    load, slo = result.load, result.slo
    gaps = "Gaps are kept whole" if load.max_gap_s is None else f"Gaps end at {load.max_gap_s:g} s"
    return [
        f"Seed {load.seed}; {load.warmup_s:g} s of warm-up, then {result.window_s:.0f} s. Input is "
        f"scaled by {load.scale:g} and output by {load.output_scale:g}. {gaps}.",
        f"The SLO: a first token within {slo.ttft_s:g} s plus {slo.ttft_ms_per_1k:g} ms for each "
        f"1,000 prompt tokens, then one every {slo.tbt_ms:g} ms on average.",
    ]


def write_report(runs: Runs, path: Path) -> None:
    each, names = [result for results in runs.values() for result in results], [*runs]
    title, *more = captions(runs)
    page = Page(title)
    page.paragraphs([*more, *(verdict(runs) if len(runs) > 1 else warnings(each[0]))])
    page.table(comparison(runs))
    page.paragraphs([*DEFINITIONS, *conditions(each[0]), *remarks(each)])

    def plot(title: str, better: str, series: Mapping[str, _Getter], scale: float = 1) -> None:
        values = {label: _means(runs, get) for label, get in series.items()}
        bars(page, f"{title} ({better} is better)", names, values, scale)

    standings = compare(runs).standings.values()
    tasks = {"mean": [s.task_s.mean for s in standings], "p95": [s.task_s.p95 for s in standings]}
    bars(page, "Task time, s (lower is better)", names, tasks)
    plot("Rounds per hour", _HIGHER, {"": lambda r: r.request_rps}, 3600)
    waits = {"": [s.longest_wait_s for s in standings]}
    bars(page, "Longest wait for a token, s (lower is better)", names, waits)
    throughput = {"All": attrgetter("output_tps"), "Within the SLO": attrgetter("slo_tps")}
    plot("Output, tokens/s", _HIGHER, throughput)
    for title, key, scale in (
        ("Time to first token, s", "ttft_s", 1),
        ("Time between tokens, ms", "tbt_s", 1e3),
        ("End to end, s", "e2e_s", 1),
    ):
        plot(title, _LOWER, {p: attrgetter(f"{key}.{p}") for p in ("p50", "p95")}, scale)
    if any(r.reuse.get("total") is not None for r in each):
        _reuse(page, runs)
    page.write(path)


def bars(
    page: Page,
    title: str,
    names: Sequence[str],
    series: Mapping[str, Sequence[float | None]],
    scale: float = 1,
) -> None:
    """One or two bars for each name."""
    thickness, places = 0.8 / len(series), np.arange(len(names))
    with page.plot(title, _height(len(names))) as axes:
        for i, (label, values) in enumerate(series.items()):
            drawn = axes.barh(
                places - 0.4 + (i + 0.5) * thickness,
                [(value or 0) * scale for value in values],
                thickness,
                label=label,
                color=_COLOURS[i - len(series)],
            )
            axes.bar_label(drawn, [figure(value, scale) for value in values], padding=3)
        axes.set_yticks(places, names)
        axes.invert_yaxis()
        axes.margins(x=0.12)
        axes.set_xlim(left=0)


def _reuse(page: Page, runs: Runs) -> None:
    has_tiers = all("gpu" in r.reuse for results in runs.values() for r in results)
    with page.plot("Where prompt tokens came from, %", _height(len(runs))) as axes:
        left = np.zeros(len(runs))
        for tier, (label, colour) in _TIERS.items():
            shares = np.array(
                [100 * mean(r.reuse.get(tier) or 0 for r in x) for x in runs.values()]
            )
            if shares.any() and (tier == "recomputed" or has_tiers != (tier == "total")):
                axes.barh([*runs], shares, left=left, label=label, color=colour)
                left += shares
        axes.invert_yaxis()
        axes.set_xlim(0, 100)


def _height(num_names: int) -> float:
    return 1.1 + 0.5 * num_names

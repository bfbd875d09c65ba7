"""Results of one load side by side, as a table and as a page of plots."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np

from coda.bench.metrics import Result
from coda.bench.report_page import Page, Table

_TIERS = {
    "gpu": ("GPU", "#2a6fbb"),
    "dram": ("DRAM", "#7db4e6"),
    "disk": ("Disk", "#e9c46a"),
    "other": ("Elsewhere", "#a3a9b3"),
    "total": ("Reused", "#2a6fbb"),
    "recomputed": ("Computed", "#d1603d"),
}
_COLOURS = ("#9cc3e6", "#2a6fbb")


def figure(value: float | None, scale: float = 1) -> str:
    if value is None:
        return "-"
    value *= scale
    if value >= 100 or isinstance(value, int):
        return f"{value:,.0f}"
    return f"{value:.1f}" if value >= 1 else f"{value:.2g}"


_ROWS: dict[str, Callable[[Result], str]] = {
    "Output, tokens/s": lambda r: figure(r.output_tps),
    "Within the SLO, tokens/s": lambda r: figure(r.slo_tps),
    "Within the SLO, % of requests": lambda r: figure(r.slo_attainment, 100),
    "Useful, tokens/s": lambda r: figure(r.useful_tps),
    "Requests completed": lambda r: f"{r.requests:,}",
    "Failed or overdue": lambda r: f"{r.failed + r.overdue:,}",
    "First token p50, s": lambda r: figure(r.ttft_s.p50),
    "First token p95, s": lambda r: figure(r.ttft_s.p95),
    "Between tokens, ms": lambda r: figure(r.tbt_s.mean, 1e3),
    "Longest wait, s": lambda r: figure(r.longest_wait_s),
    "Reused, %": lambda r: figure(r.reuse["total"], 100),
    "Decoding, on average": lambda r: figure(r.decode_concurrency),
    "Awaiting a first token": lambda r: figure(r.queue_length),
}


def comparison(results: Mapping[str, Result]) -> Table:
    rows = ([label, *map(cell, results.values())] for label, cell in _ROWS.items())
    return [["", *results], *rows]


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
        if count := result.rounds_left_out:
            lines.append(f"Left out {count:,} rounds longer than the context limit.")
        lines += result.notes
    return list(dict.fromkeys(lines))


def conditions(result: Result) -> list[str]:
    load, slo = result.load, result.slo
    gaps = "Gaps are kept whole" if load.max_gap_s is None else f"Gaps end at {load.max_gap_s:g} s"
    return [
        f"Seed {load.seed}; {load.warmup_s:g} s of warm-up, then {result.window_s:.0f} s. Input is "
        f"scaled by {load.scale:g} and output by {load.output_scale:g}. {gaps}.",
        f"The SLO: a first token within {slo.ttft_s:g} s plus {slo.ttft_ms_per_1k:g} ms for each "
        f"1,000 prompt tokens, then one every {slo.tbt_ms:g} ms on average.",
    ]


def write_report(results: Mapping[str, Result], path: Path) -> None:
    first, names, each = next(iter(results.values())), [*results], [*results.values()]
    page = Page(headline(first))
    page.paragraphs([*conditions(first), *remarks(each)])
    page.table(comparison(results))
    throughput = {"All": [r.output_tps for r in each], "Within the SLO": [r.slo_tps for r in each]}
    bars(page, "Output, tokens/s", names, throughput)
    bars(page, "Longest wait for a token, s", names, {"": [r.longest_wait_s for r in each]})
    for title, spreads, scale in (
        ("Time to first token, s", [r.ttft_s for r in each], 1),
        ("Time between tokens, ms", [r.tbt_s for r in each], 1e3),
        ("End to end, s", [r.e2e_s for r in each], 1),
    ):
        series = {"p50": [s.p50 for s in spreads], "p95": [s.p95 for s in spreads]}
        bars(page, title, names, series, scale)
    if any(r.reuse["total"] is not None for r in each):
        _reuse(page, results)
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


def _reuse(page: Page, results: Mapping[str, Result]) -> None:
    with page.plot("Where prompt tokens came from, %", _height(len(results))) as axes:
        left, has_tiers = np.zeros(len(results)), all("gpu" in r.reuse for r in results.values())
        for tier, (label, colour) in _TIERS.items():
            shares = np.array([100 * (r.reuse.get(tier) or 0) for r in results.values()])
            if shares.any() and (tier == "recomputed" or has_tiers != (tier == "total")):
                axes.barh([*results], shares, left=left, label=label, color=colour)
                left += shares
        axes.invert_yaxis()
        axes.set_xlim(0, 100)


def _height(num_names: int) -> float:
    return 1.1 + 0.5 * num_names

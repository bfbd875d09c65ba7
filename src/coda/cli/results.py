"""Printing a run's result."""

from dataclasses import astuple
from typing import TYPE_CHECKING

import msgspec
from rich.console import Console
from rich.table import Table

from coda.bench.metrics import RESULT_VERSION, Result

if TYPE_CHECKING:
    from coda.bench.report_page import Table as Rows
    from coda.bench.verdict import Runs

_TIER_LABELS = {
    "gpu": "GPU",
    "dram": "DRAM",
    "disk": "disk",
    "remote": "other hosts",
    "other": "elsewhere",
}


def plain_console() -> Console:
    """Prints what servers and files supplied as it is, never as markup."""
    return Console(markup=False, highlight=False, emoji=False)


def print_json(value: object) -> None:
    print(msgspec.json.encode(value).decode())


def number_table(first: str, *columns: str) -> Table:
    table = Table(first, box=None, pad_edge=False)
    for column in columns:
        table.add_column(column, justify="right")
    return table


def format_seconds(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    return f"{seconds * 1000:.3g} ms" if seconds < 0.9995 else f"{seconds:,.1f} s"


def format_share(share: float | None) -> str:
    return "-" if share is None else f"{share:.1%}"


def print_table(caption: str, rows: "Rows") -> None:
    console, table = plain_console(), number_table(*rows[0])
    for row in rows[1:]:
        table.add_row(*row)
    widths = [max(map(len, column)) + 2 for column in zip(*rows, strict=False)]
    console.width = max(console.width, sum(widths))  # Narrower would cut figures off.
    console.print(caption, style="bold", soft_wrap=True)
    console.print(table)
    console.print()


def print_comparison(runs: "Runs") -> None:
    from coda.bench import report
    from coda.bench.verdict import verdict

    console = plain_console()
    if len(runs) > 1:
        console.print(*verdict(runs), "", sep="\n", soft_wrap=True)
    print_table("\n".join(report.captions(runs)), report.comparison(runs))
    remarks = report.remarks(result for results in runs.values() for result in results)
    console.print(*report.DEFINITIONS, *remarks, sep="\n", soft_wrap=True)


def comparison_json(runs: "Runs") -> dict[str, object]:
    from coda.bench.compare import compare
    from coda.bench.verdict import verdict

    return {
        "version": RESULT_VERSION,
        "simulated": any(result.simulated for results in runs.values() for result in results),
        "verdict": verdict(runs) if len(runs) > 1 else [],
        "comparison": compare(runs),
    }


def print_result(result: Result) -> None:
    from coda.bench import report

    console = plain_console()
    console.print(f"{report.headline(result)}\n", style="bold")
    console.print(_totals(result))
    console.print()
    latencies = number_table("", "mean", "p50", "p95", "max")
    for label, spread in (
        ("Task time", result.task_s),
        *((f"  of {name} agents", part.task_s) for name, part in result.classes.items()),
        ("Time to first token", result.ttft_s),
        ("Time between tokens", result.tbt_s),
        ("End to end", result.e2e_s),
    ):
        latencies.add_row(label, *map(format_seconds, astuple(spread)))
    console.print(latencies)
    if remarks := [*report.warnings(result), *report.remarks([result])]:
        console.print("", *remarks, sep="\n", soft_wrap=True)


def _totals(result: Result) -> Table:
    reuse = "not reported by the server"
    if result.reuse["total"] is not None:
        reuse = f"{format_share(result.reuse['total'])} of prompt tokens" + "".join(
            f", {format_share(result.reuse[tier])} {label}"
            for tier, label in _TIER_LABELS.items()
            if tier in result.reuse
        )
    table = Table(box=None, pad_edge=False, show_header=False)
    table.add_row("Tasks", f"{result.tasks:,}, of which {result.tasks_unfinished:,} are unfinished")
    table.add_row("Rounds per hour", f"{result.rounds_per_hour:,.0f}")
    table.add_row(
        "Requests",
        f"{result.requests:,} completed ({result.request_rps:.2f}/s), {result.failed:,} failed, "
        f"{result.unfinished:,} unfinished ({result.overdue:,} overdue)",
    )
    table.add_row("Output", f"{result.output_tps:,.1f} tokens/s")
    for name, part in result.classes.items():
        wait = format_seconds(part.longest_wait_s)
        table.add_row(
            f"  of {name} agents", f"{part.output_tps:,.1f} tokens/s, longest wait {wait}"
        )
    if result.user_tps is not None:
        table.add_row("9 in 10 requests get", f"{result.user_tps:,.1f} tokens/s or more")
    if result.tokens_per_step is not None:
        table.add_row("Tokens per step", f"{result.tokens_per_step:.2f}")
    table.add_row(
        "Within the SLO",
        f"{result.slo_tps:,.1f} tokens/s, {format_share(result.slo_attainment)} of requests",
    )
    table.add_row("Useful", f"{result.useful_tps:,.1f} tokens/s of output and new input")
    table.add_row("Reused", reuse)
    table.add_row(
        "On average",
        f"{result.decode_concurrency:.1f} decoding, {result.queue_length:.1f} awaiting a token",
    )
    table.add_row("Longest wait", format_seconds(result.longest_wait_s))
    return table

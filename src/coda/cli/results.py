"""Printing a run's result."""

from dataclasses import astuple

import msgspec
from rich.console import Console
from rich.table import Table

from coda.bench import report
from coda.bench.metrics import Result

_TIER_LABELS = {"gpu": "GPU", "dram": "DRAM", "disk": "disk", "other": "elsewhere"}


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


def print_result(result: Result) -> None:
    console = plain_console()
    console.print(f"{report.headline(result)}\n", style="bold")
    console.print(_totals(result))
    console.print()
    latencies = number_table("", "mean", "p50", "p95", "max")
    for label, spread in (
        ("Time to first token", result.ttft_s),
        ("Time between tokens", result.tbt_s),
        ("End to end", result.e2e_s),
    ):
        latencies.add_row(label, *map(format_seconds, astuple(spread)))
    console.print(latencies)
    if remarks := report.remarks([result]):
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
    table.add_row(
        "Requests",
        f"{result.requests:,} completed ({result.request_rps:.2f}/s), {result.failed:,} failed, "
        f"{result.unfinished:,} unfinished ({result.overdue:,} overdue)",
    )
    table.add_row("Output", f"{result.output_tps:,.1f} tokens/s")
    table.add_row(
        "Within the SLO",
        f"{result.slo_tps:,.1f} tokens/s, {format_share(result.slo_attainment)} of requests",
    )
    table.add_row("Useful", f"{result.useful_tps:,.1f} tokens/s")
    table.add_row("Reused", reuse)
    table.add_row(
        "On average",
        f"{result.decode_concurrency:.1f} decoding, {result.queue_length:.1f} awaiting a token",
    )
    table.add_row("Longest wait", format_seconds(result.longest_wait_s))
    return table

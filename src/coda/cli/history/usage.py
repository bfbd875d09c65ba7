"""`coda usage`."""

import calendar
import csv
import json
import re
import sys
from collections.abc import Sequence
from datetime import UTC, date, datetime, timedelta
from typing import Annotated

from typer import Option

from coda.cli import load
from coda.cli.groups import with_groups
from coda.cli.history.sources import Sources, printable, warn
from coda.errors import UserError

JSON_VERSION = 1
DEFAULT_DAYS = 30
_TITLES = {
    "requests": "Requests",
    "refused": "Refused",
    "tasks": "Tasks",
    "prompt_tokens": "Prompt tokens",
    "cached_tokens": "Cached",
    "output_tokens": "Output tokens",
    "gpu_s": "GPU seconds",
}
# What a spreadsheet would run as a formula, also where its locale splits cells at semicolons.
_FORMULA = re.compile(r"""(^|;)(?=[\s"]*[-=+@\uff0d\uff1d\uff0b\uff20])""")
_NUMBER_OR_DATE = re.compile(r"[\s$(.]*\d[-\d\s.,/:%e+)]*|true|false", re.IGNORECASE)

Row = dict[str, str | float]


@with_groups
def usage(
    *,
    by: Annotated[
        list[str] | None,
        Option(
            metavar="GROUPS",
            help="Some of user, team, model, class and day, with commas between them.  "
            "[default: user,team,model]",
        ),
    ] = None,
    since: Annotated[
        str | None,
        Option(
            metavar="DATE", help=f"The first day, in UTC.  [default: {DEFAULT_DAYS} days in all]"
        ),
    ] = None,
    until: Annotated[
        str | None, Option(metavar="DATE", help="The last day, in UTC.  [default: today]")
    ] = None,
    month: Annotated[str | None, Option(metavar="YYYY-MM", help="A whole month instead.")] = None,
    user: Annotated[str | None, Option(help="Only this user.")] = None,
    sources: Sources,
    as_csv: Annotated[bool, Option("--csv", help="Print CSV, for a spreadsheet.")] = False,
    as_json: load.Json = False,
) -> None:
    """Show the tokens, tasks and GPU time used, by user, team, model and day."""
    from coda.gateway.history.questions import USAGE_PATH
    from coda.gateway.history.usage import GROUPS

    if as_csv and as_json:
        raise UserError("Choose either --csv or --json.")
    words = ",".join(by or ["user,team,model"]).replace(",", " ").lower().split()
    groups = list(dict.fromkeys(words))
    if not groups or not GROUPS.keys() >= set(groups):
        raise UserError(f"--by takes some of {', '.join(GROUPS)}.")
    first, last = _days(since, until, month)
    query = {"by": ",".join(groups), "since": str(first), "until": str(last)}
    answers = sources.ask(USAGE_PATH, query | ({"user": user} if user else {}), needs_all=True)
    found: dict[tuple[str, ...], list[Sequence[int]]] = {}
    for answer in answers:
        for key, used in answer.usage:
            found.setdefault(key, []).append(used)
    rows: list[Row] = [
        {**dict(zip(groups, key, strict=True)), **_sum(found[key])} for key in sorted(found)
    ]
    total = _sum([used for parts in found.values() for used in parts])
    if as_json:
        span = {"since": str(first), "until": str(last)}
        print(json.dumps({"version": JSON_VERSION, **span, "rows": rows, "total": total}))
    elif as_csv:
        _print_csv(rows, [*groups, *total])
    else:
        own = "" if all(answer.sees_all for answer in answers) else ", of this key's user only"
        print(f"Usage from {first} through {last} (UTC){own}\n")
        _print_table([*rows, {**dict.fromkeys(groups, ""), groups[0]: "Total", **total}], groups)
    if total["estimated"]:
        warn(f"The tokens of {total['estimated']:,} of the requests are estimates.")
    if total["without_gpu_time"]:
        warn(
            f"The GPU time of {total['without_gpu_time']:,} of the requests is not known. "
            "Only Coda's workers report it."
        )


def _days(since: str | None, until: str | None, month: str | None) -> tuple[date, date]:
    if month and (since or until):
        raise UserError("Give either --month, or --since and --until.")
    today = datetime.now(UTC).date()
    named = {"today": today, "yesterday": today - timedelta(1)}
    try:
        if month:
            first = date.fromisoformat(f"{month}-01")
            return first, first.replace(day=calendar.monthrange(first.year, first.month)[1])
        last = named.get(until or "today") or date.fromisoformat(until or "")
        first = last - timedelta(DEFAULT_DAYS - 1)
        if since:
            first = named.get(since) or date.fromisoformat(since)
    except (ValueError, OverflowError):
        raise UserError("Write a day like 2026-01-31, and a month like 2026-01.") from None
    if first > last:
        raise UserError(f"--since is after the last day, {last}.")
    return first, last


def _sum(parts: Sequence[Sequence[int]]) -> Row:
    from coda.gateway.history.usage import Usage

    row: Row = {}
    for name, value in Usage(*map(sum, zip(*parts, strict=True)))._asdict().items():
        is_time = name.endswith("_ms")
        row[name.replace("_ms", "_s")] = value / 1000 if is_time else value
    return row


def _as_text(name: str) -> str:
    """A leading apostrophe makes a spreadsheet take a cell as text."""
    name = printable(name)
    return f"'{name}" if _NUMBER_OR_DATE.fullmatch(name) else _FORMULA.sub(r"\1'", name)


def _print_csv(rows: list[Row], columns: list[str]) -> None:
    writer = csv.DictWriter(sys.stdout, columns, lineterminator="\n")
    writer.writeheader()
    for row in rows:
        names = {k: _as_text(v) for k, v in row.items() if isinstance(v, str) and k != "day"}
        writer.writerow(row | names)


def _print_table(rows: list[Row], groups: list[str]) -> None:
    from rich.cells import cell_len

    def cell(value: str | float) -> str:
        if isinstance(value, str):
            return printable(value)
        return f"{value:,.1f}" if isinstance(value, float) else f"{value:,}"

    titles = {name: name.capitalize() for name in groups} | _TITLES
    lines = [list(titles.values()), *([cell(row[name]) for name in titles] for row in rows)]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        pads = [" " * (width - cell_len(text)) for text, width in zip(line, widths, strict=True)]
        cells = zip(titles, line, pads, strict=True)
        print("  ".join(text + pad if name in groups else pad + text for name, text, pad in cells))

"""`coda compare`: sets stored results side by side."""

from pathlib import Path
from typing import Annotated

from typer import Argument

from coda.cli.load import Json
from coda.cli.simulate import ReportPath
from coda.errors import UserError


def compare(
    results: Annotated[
        list[Path],
        Argument(
            help="For each server, a file with what `coda bench --json` or `coda simulate --json` "
            "printed. A file may hold several runs, such as one for each seed."
        ),
    ],
    as_json: Json = False,
    report: ReportPath = None,
) -> None:
    """Compare runs on the same tasks, and say whether they differ by more than the noise."""
    from coda.bench.report import write_report
    from coda.bench.report_page import check_destination
    from coda.bench.stored import read_runs
    from coda.cli.results import comparison_json, print_comparison, print_json

    check_destination(report)
    runs = read_runs(results)
    if len(runs) < 2:
        raise UserError("A comparison needs two sides. Give one file for each server or preset.")
    if as_json:
        print_json(comparison_json(runs))
    else:
        print_comparison(runs)
    if report:
        write_report(runs, report)

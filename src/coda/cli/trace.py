"""`coda trace`: describes, converts and generates traces."""

import sys
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from coda.cli.load import Json, read_sessions
from coda.errors import UserError

if TYPE_CHECKING:
    from coda.sim.recorded_drafts import DraftStats
    from coda.traces.model import Session
    from coda.traces.stats import Stats

app = typer.Typer(
    help="Read, describe and make workloads.", no_args_is_help=True, rich_markup_mode=None
)

_PATHS_HELP = "Files or folders: logs of Claude Code, Codex or OpenCode, or traces."
Output = Annotated[
    Path | None,
    typer.Option("--output", "-o", help="A name ending in .gz is compressed. Default: stdout."),
]
Force = Annotated[bool, typer.Option("--force", help="Replace the output file if it exists.")]


@app.command()
def stats(
    paths: Annotated[
        list[Path] | None, typer.Argument(help=f"{_PATHS_HELP} Default: the generated workload.")
    ] = None,
    plot: Annotated[
        Path | None, typer.Option(help="Also draw the distributions: a .png, .svg or .pdf file.")
    ] = None,
    drafts: Annotated[
        str | None,
        typer.Option(
            metavar="MODEL",
            help="Also measure suffix drafts on the logs' text, with this model's tokenizer.",
        ),
    ] = None,
    as_json: Json = False,
) -> None:
    """Describe a workload: context growth, tool times and reuse."""
    from coda.cli.results import print_json
    from coda.traces.stats import describe
    from coda.traces.write import write_plots

    sessions = read_sessions(paths)
    if plot is not None:
        write_plots(sessions, plot)
    described = describe(sessions)
    drafted = None if drafts is None else _measure_drafts(paths or [], drafts)
    if as_json:
        return print_json(asdict(described) | ({"drafts": drafted} if drafted else {}))
    _print_stats(described)
    if drafted:
        print(
            f"\nSuffix drafts would give {drafted.tokens_per_step:.2f} tokens a step, over "
            f"{drafted.output_tokens:,} output tokens. `coda plan --tokens-per-step` takes that."
        )


def _measure_drafts(paths: list[Path], tokenizer: str) -> "DraftStats":
    from coda.traces.text import read_spans

    try:
        from coda.sim import recorded_drafts
    except ImportError as error:
        raise UserError(f"--drafts needs {error.name}: pip install numba tokenizers.") from None
    return recorded_drafts.measure(read_spans(paths), recorded_drafts.load_tokenizer(tokenizer))


@app.command()
def convert(
    paths: Annotated[list[Path], typer.Argument(help=_PATHS_HELP)],
    output: Output = None,
    force: Force = False,
    team: Annotated[
        bool,
        typer.Option(help="Keep who worked when: a number for each developer, and start times."),
    ] = True,
) -> None:
    """Write logs or traces as one Coda trace: numbers and tool names, no text."""
    from coda.traces.developers import forget_team

    _refuse_to_replace(output, force)
    sessions = read_sessions(paths)
    if not team:
        forget_team(sessions)
    _emit(sessions, output)


@app.command()
def generate(
    path: Annotated[Path | None, typer.Argument(help="The same as --output.")] = None,
    output: Output = None,
    sessions: Annotated[int, typer.Option(help="How many sessions to make.")] = 400,
    seed: Annotated[int, typer.Option(help="The same seed gives the same trace.")] = 0,
    force: Force = False,
) -> None:
    """Make a trace with the distributions of real Claude Code and Codex sessions."""
    from coda.traces import generate as generator

    if path and output:
        raise UserError("Name the file once: either as the argument or with --output.")
    _refuse_to_replace(path or output, force)
    _emit(generator.generate(sessions, seed), path or output)


def _refuse_to_replace(output: Path | None, force: bool) -> None:
    try:
        is_taken = output is not None and output.is_file() and output.stat().st_size > 0
    except OSError as error:
        raise UserError(f"Cannot write {output}: {error.strerror}.") from None
    if is_taken and not force:
        raise UserError(f"{output} exists. Choose another name, or replace it with --force.")


def _emit(sessions: "list[Session]", output: Path | None) -> None:
    from coda.traces.formats.native import encode
    from coda.traces.write import write_trace

    if output is None or str(output) == "-":
        sys.stdout.buffer.writelines(encode(sessions))
        return
    write_trace(sessions, output)
    num_rounds = sum(map(len, sessions))
    print(f"Wrote {len(sessions):,} sessions, {num_rounds:,} rounds to {output}", file=sys.stderr)


def _print_stats(stats: "Stats") -> None:
    from coda.cli.results import format_share, number_table, plain_console
    from coda.traces.stats import LABELS

    console = plain_console()
    console.print(
        f"{stats.sessions:,} sessions, {stats.tasks:,} tasks, {stats.rounds:,} rounds, "
        f"{stats.tool_calls:,} tool calls, {stats.compactions:,} compactions\n"
        f"{stats.input_tokens:,} input and {stats.output_tokens:,} output tokens\n"
        f"A perfect cache would serve {format_share(stats.reuse)} of the input."
    )
    if stats.tool_follow_ups:
        console.print(
            f"{format_share(stats.tool_follow_ups)} of rounds follow a tool call, "
            f"and reuse {format_share(stats.tool_follow_up_reuse)} of their input."
        )
    if team := stats.team:
        console.print(
            f"{team.developers:,} developer{'s' * (team.developers != 1)} over "
            f"{team.span_days:,.1f} days. Agents at work at once: {team.peak_agents:,} at the "
            f"peak, and {team.busiest_hour_agents:,.1f} on average in the busiest hour."
        )
        if team.untimed_sessions:
            console.print(f"That leaves out {team.untimed_sessions:,} sessions with no times.")
    labelled = {LABELS[name]: spread for name, spread in stats.distributions.items()}
    for title, rows in (("", labelled), ("Seconds by tool", stats.tool_s)):
        table = number_table(title, "count", "p50", "p90", "p95", "p99", "max")
        for label, d in rows.items():
            if d.count:
                table.add_row(label, *map(_number, (d.count, d.p50, d.p90, d.p95, d.p99, d.max)))
        if table.row_count:
            console.print()
            console.print(table)


def _number(value: float | None) -> str:
    return f"{value:,.0f}" if value is not None and value >= 100 else f"{value:.3g}"

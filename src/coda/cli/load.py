"""The flags that describe a load, and reading its trace."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

if TYPE_CHECKING:
    from coda.traces.model import Session

DEFAULT_AGENTS = 8

TracePaths = Annotated[
    list[Path] | None,
    Argument(
        metavar="[TRACE]...",
        help="Files or folders in any format that `coda trace` reads. "
        "Default: a generated workload.",
    ),
]
Agents = Annotated[
    int | None,
    Option(help=f"Agents, each replaying one session after another. Default: {DEFAULT_AGENTS}."),
]
BackgroundAgents = Annotated[
    int, Option(help="More agents, whose requests are of the background class.")
]
Rate = Annotated[
    float | None,
    Option(help="Instead of --agents: sessions arrive to offer about this many requests a second."),
]
Seed = Annotated[int, Option(help="Decides which sessions are drawn, and when.")]
Scale = Annotated[float, Option(help="Multiplies input tokens.")]
OutputScale = Annotated[float, Option(help="Multiplies output tokens.")]
MaxGap = Annotated[float | None, Option(help="Shortens longer pauses to this many seconds.")]
MaxContext = Annotated[
    int | None,
    Option(help="Leaves out rounds with more tokens, after scaling. Default: the model's limit."),
]
Warmup = Annotated[float, Option(help="Seconds to run before measuring.")]
Duration = Annotated[float, Option(help="Seconds to measure.")]
SloTtft = Annotated[float, Option(help="Seconds allowed until the first token.")]
SloTtftPer1k = Annotated[
    float,
    Option("--slo-ttft-ms-per-1k", help="Milliseconds added to that per 1,000 prompt tokens."),
]
SloTbt = Annotated[float, Option(help="Milliseconds allowed between tokens, on average.")]
Json = Annotated[bool, Option("--json", help="Print one JSON object instead of a table.")]


def read_sessions(paths: list[Path] | None) -> "list[Session]":
    """The trace at `paths`, or the generated one. Says on stderr what reading skipped."""
    if not paths:
        from coda.traces.generate import generate

        return generate()

    from coda.traces.read import read_trace

    trace = read_trace(paths)
    for note in trace.notes:
        print(f"coda: {note}", file=sys.stderr)
    return trace.sessions

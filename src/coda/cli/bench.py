"""`coda bench`: replays a trace against a running server."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Annotated

import typer

from coda.cli import load as flags
from coda.cli.simulate import ReportPath
from coda.errors import UserError
from coda.settings import Slo

if TYPE_CHECKING:
    from coda.bench.workload import Load

INTERRUPTED_EXIT_CODE = 130

_SLO = Slo()


def bench(
    trace: flags.TracePaths = None,
    url: Annotated[str, typer.Option(help="The server's address.")] = "http://127.0.0.1:8000",
    model: Annotated[
        str | None, typer.Option(help="Default: the first that the server lists.")
    ] = None,
    api_key: Annotated[
        str | None, typer.Option(envvar="CODA_API_KEY", help="Sent as a Bearer token.")
    ] = None,
    agents: flags.Agents = None,
    rate: flags.Rate = None,
    background_agents: flags.BackgroundAgents = 0,
    seed: flags.Seed = 0,
    scale: flags.Scale = 1.0,
    output_scale: flags.OutputScale = 1.0,
    max_gap: flags.MaxGap = None,
    max_context: flags.MaxContext = None,
    warmup: flags.Warmup = 0.0,
    duration: flags.Duration = 60.0,
    slo_ttft: flags.SloTtft = _SLO.ttft_s,
    slo_ttft_ms_per_1k: flags.SloTtftPer1k = _SLO.ttft_ms_per_1k,
    slo_tbt_ms: flags.SloTbt = _SLO.tbt_ms,
    as_json: flags.Json = False,
    report: ReportPath = None,
) -> None:
    """Replay coding agents against any OpenAI-compatible server."""
    import asyncio
    import signal

    import uvloop

    from coda.bench.live import run_bench
    from coda.bench.metrics import Result, check_slo
    from coda.bench.report import write_report
    from coda.bench.report_page import check_destination
    from coda.bench.workload import Load
    from coda.cli.results import print_json, print_result

    load = Load(
        agents=flags.DEFAULT_AGENTS if agents is None and rate is None else agents,
        rate=rate,
        background_agents=background_agents,
        seed=seed,
        scale=scale,
        output_scale=output_scale,
        max_gap_s=max_gap,
        max_context=max_context,
        warmup_s=warmup,
        duration_s=duration,
    )
    slo = check_slo(Slo(slo_ttft, slo_ttft_ms_per_1k, slo_tbt_ms))
    check_destination(report)
    sessions = flags.read_sessions(trace)
    interrupted = asyncio.Event()

    async def run() -> Result:
        asyncio.get_running_loop().add_signal_handler(signal.SIGINT, interrupted.set)
        with _progress_bar(load) as on_progress:
            return await run_bench(
                sessions,
                load,
                slo,
                url=url,
                model=model,
                api_key=api_key,
                on_progress=on_progress,
                stop=interrupted,
            )

    result = uvloop.run(run())
    if as_json:
        print_json(result)
    else:
        print_result(result)
    if report:
        write_report({"Measured": [result]}, report)
    if interrupted.is_set():
        raise typer.Exit(INTERRUPTED_EXIT_CODE)
    if result.failed and not result.requests:
        raise UserError(f"No request succeeded. Most failed with: {next(iter(result.errors))}")


@contextmanager
def _progress_bar(load: "Load") -> Iterator[Callable[[float, int, int], None]]:
    from rich.console import Console
    from rich.progress import BarColumn, Progress

    console = Console(stderr=True)
    with Progress(
        "{task.description}",
        BarColumn(),
        "{task.completed:.0f}/{task.total:.0f} s {task.fields[counts]}",
        console=console,
        transient=True,
        auto_refresh=False,
        disable=not console.is_terminal,
    ) as progress:
        task = progress.add_task("Connecting", total=load.end_s, counts="")

        def on_progress(now_s: float, num_completed: int, num_failed: int) -> None:
            progress.update(
                task,
                description="Warming up" if now_s < load.warmup_s else "Measuring",
                completed=now_s,
                counts=f"{num_completed:,} completed, {num_failed:,} failed",
                refresh=True,
            )

        yield on_progress

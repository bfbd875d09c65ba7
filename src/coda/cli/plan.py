"""`coda plan`: searches simulated runs for how many developers some GPUs serve."""

import shlex
from contextlib import suppress
from dataclasses import astuple, dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Annotated

from typer import Option

from coda.cli import load as flags
from coda.cli.engine_flags import SloFlags, Switches, as_flags
from coda.cli.groups import with_groups
from coda.cli.hardware import KvCacheDtype
from coda.cli.progress import ProgressBar
from coda.cli.simulate import CaseFlags, ReportPath
from coda.errors import UserError
from coda.settings import format_size

if TYPE_CHECKING:
    from coda.costs.setup import Setup
    from coda.sim.batch import Case
    from coda.sim.planning.answer import Plan

DISK_FOLDER = "kv-cache"
MAX_DEVELOPERS = 100_000


@dataclass(frozen=True)
class PriceFlags:
    gpu_price: Annotated[float | None, Option(help="The price of one GPU for an hour.")] = None
    api_input_price: Annotated[
        float | None, Option(help="An API's price for a million tokens of new input.")
    ] = None
    api_cached_price: Annotated[
        float | None, Option(help="The same for cached input. Default: as for new input.")
    ] = None
    api_output_price: Annotated[float | None, Option(help="The same for output.")] = None


@with_groups
def plan(
    *,
    trace: flags.TracePaths = None,
    given: CaseFlags,
    developers: Annotated[
        int | None, Option(min=1, max=MAX_DEVELOPERS, help="Ask how many GPUs so many need.")
    ] = None,
    priced: PriceFlags,
    sweep_tau: Annotated[
        bool, Option("--sweep-tau", help="Try values of --tau-ms, even if the preset has no tau.")
    ] = False,
    aim: SloFlags,
    switches: Switches,
    as_json: flags.Json = False,
    report: ReportPath = None,
) -> None:
    """Find how many developers some GPUs serve, how long their tasks take, and at what cost.

    Runs are short ones from the steady state, with --max-gap 300. With --warmup or --duration,
    each is instead that of `coda simulate` with the same flags.
    """
    from coda.bench.report_page import check_destination
    from coda.cli.results import print_json
    from coda.sim.planning.plan import Question, make_plan
    from coda.sim.planning.prices import Prices
    from coda.sim.planning.report import write_report
    from coda.traces.team import DEFAULT_MAX_GAP_S

    is_steady = given.warmup is None and given.duration is None
    if is_steady and given.max_gap is None:
        given = replace(given, max_gap=DEFAULT_MAX_GAP_S)
    is_size_open = bool(developers) and not (given.gpus or given.workers or given.hosts)
    sizes = given.tensor_sizes(None if is_size_open else 1)
    divisions = given.divisions(switches, aim, sizes, agents=1)
    prices = Prices(*astuple(priced))
    check_destination(report)
    sessions = flags.read_sessions(trace)
    with ProgressBar() as progress:
        progress.begin("Loading vLLM and the model's configuration", 0.15, 1)
        question = Question(
            cases={name: list(cases) for name, cases in divisions.items()},
            is_steady=is_steady,
            developers=developers,
            is_size_open=is_size_open,
            with_fp8=partial(_with_fp8, given),
            # Before there was --model, the JSON always held the sweep, and scripts may read it.
            sweeps_tau=sweep_tau or (as_json and given.model is None),
            prices=prices,
        )
        made, case = make_plan(sessions, question, progress)
    chosen = as_flags(replace(switches, tau_ms=made.tau_ms or switches.tau_ms))
    chosen += as_flags(aim) if aim != SloFlags() else []
    chosen += [f"--routing={given.routing}"] if given.routing else []
    made = replace(made, command=_serve_line(case, made.policy, chosen))

    if as_json:
        print_json(made)
    else:
        _print(made, is_profiled=not case.setup.is_estimate)
    if report:
        write_report(made, report)


def _with_fp8(given: CaseFlags, case: "Case") -> "Case | None":
    """The same case with FP8 KV. None if it has that already, or if vLLM would refuse it."""
    if given.kv_cache_dtype is KvCacheDtype.AUTO and (model := given.chosen_model()):
        with suppress(UserError):
            setup = replace(model, kv_cache_dtype="fp8").setup(case.setup.num_gpus, case.policy)
            own = case.setup.capacity
            sizes = replace(setup.capacity, dram_bytes=own.dram_bytes, disk_bytes=own.disk_bytes)
            if _token_bytes(setup) < _token_bytes(case.setup):
                return replace(case, setup=replace(setup, capacity=sizes))
    return None


def _token_bytes(setup: "Setup") -> float:
    return setup.layout.token_bytes if setup.layout else setup.capacity.kv_bytes_per_token


def _print(made: "Plan", *, is_profiled: bool) -> None:
    from coda.cli.results import plain_console, print_table
    from coda.sim.planning import report

    console = plain_console()
    console.print(report.headline(made), style="bold", soft_wrap=True)
    serve = f"Serve with{', and the flags that you profiled' * is_profiled}:"
    console.print(*report.summary(made), f"{serve}\n", sep="\n", soft_wrap=True)
    print(f"{made.command}\n", flush=True)
    for caption, table in (report.tables(made) | report.tau_table(made)).items():
        print_table(caption, table)
    console.print(*made.notes, sep="\n", soft_wrap=True)


def _serve_line(case: "Case", preset: str, switches: list[str]) -> str:
    """The `coda serve` command that runs the simulated case for real."""

    def host_size(worker_bytes: int) -> str:
        return (
            format_size(worker_bytes * case.workers_per_host).replace(" ", "")
            if worker_bytes
            else "0"
        )

    capacity, (model, *vllm_flags) = case.setup.capacity, case.setup.serve_arguments
    words = ["coda", "serve", model]
    if case.num_workers > 1:
        words.append(f"--workers={case.num_workers}")
    if case.num_hosts > 1:
        words.append("--ray=auto")
    words += [f"--policy={preset}", *switches, f"--dram={host_size(capacity.dram_bytes)}"]
    if capacity.disk_bytes:
        words += [f"--disk={DISK_FOLDER}", f"--disk-size={host_size(capacity.disk_bytes)}"]
    return shlex.join([*words, *vllm_flags])

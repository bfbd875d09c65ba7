"""`coda plan`: searches simulated runs for the most agents that a setup can serve."""

import shlex
from dataclasses import replace
from typing import TYPE_CHECKING

from coda.cli import load as flags
from coda.cli.engine_flags import SloFlags, Switches, as_flags
from coda.cli.groups import with_groups
from coda.cli.simulate import CaseFlags, ReportPath, show_progress
from coda.settings import format_size

if TYPE_CHECKING:
    from coda.sim.batch import Case

DISK_FOLDER = "kv-cache"


@with_groups
def plan(
    *,
    trace: flags.TracePaths = None,
    given: CaseFlags,
    aim: SloFlags,
    switches: Switches,
    as_json: flags.Json = False,
    report: ReportPath = None,
) -> None:
    """Find how many agents a setup serves within the SLO, and what more hardware would buy."""
    from coda.bench.report_page import check_destination
    from coda.cli.results import plain_console, print_json, print_table
    from coda.sim import plan_report
    from coda.sim.plan import make_plan

    cases = given.cases(switches, aim, agents=1)
    check_destination(report)
    made = make_plan(flags.read_sessions(trace), cases, show_progress)
    chosen = as_flags(replace(switches, tau_ms=made.tau_ms or switches.tau_ms))
    chosen += as_flags(aim) if aim != SloFlags() else []
    chosen += [f"--routing={given.routing}"] if given.routing else []
    made = replace(made, command=_serve_line(cases[made.policy], made.policy, chosen))

    if as_json:
        print_json(made)
    else:
        console = plain_console()
        console.print(f"{plan_report.headline(made)}\n", style="bold", soft_wrap=True)
        for caption, table in plan_report.tables(made).items():
            print_table(caption, table)
        profiled = (
            "" if cases[made.policy].setup.is_estimate else ", and the flags that you profiled"
        )
        console.print(*made.notes, f"Serve with{profiled}:\n", sep="\n", soft_wrap=True)
        print(made.command)
    if report:
        plan_report.write_report(made, report)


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

"""`coda simulate`, and the flags that it shares with `coda plan`."""

import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from coda.cli import load as flags
from coda.cli.engine_flags import SloFlags, Switches
from coda.cli.groups import with_groups
from coda.cli.hardware import HardwareFlags
from coda.settings import DEFAULT_PRESET, PRESETS, Policy, Routing, parse_size

if TYPE_CHECKING:
    from coda.bench.workload import Load
    from coda.costs.setup import Setup
    from coda.sim.batch import Case

WARMUP_S, DURATION_S = 600.0, 1800.0
MAX_LINK_GBIT = 100_000

ReportPath = Annotated[
    Path | None, Option("--report", metavar="FILE", help="Also write an HTML page of plots.")
]


@dataclass(frozen=True)
class CaseFlags(HardwareFlags):
    """What to simulate: the hardware, the presets, and how the trace is replayed."""

    policy: Annotated[
        list[str] | None,
        Option(help=f"{', '.join(PRESETS)}. Give several to compare. Default: {DEFAULT_PRESET}."),
    ] = None
    dram: Annotated[
        str | None, Option(metavar="SIZE", help="Each host's DRAM for KV. Default: the setup's.")
    ] = None
    disk_size: Annotated[
        str | None, Option(metavar="SIZE", help="Each host's disk for KV. Default: the setup's.")
    ] = None
    link: Annotated[
        float | None,
        Option(metavar="GBIT", help="Give the hosts a remote tier, on links of so many Gbit/s."),
    ] = None
    background_agents: flags.BackgroundAgents = 0
    seed: flags.Seed = 0
    scale: flags.Scale = 1.0
    output_scale: flags.OutputScale = 1.0
    max_gap: flags.MaxGap = None
    max_context: flags.MaxContext = None
    tokens_per_step: Annotated[
        float | None,
        Option(help="What suffix drafts give, from `coda trace stats --drafts`. Default: 2.4."),
    ] = None
    warmup: Annotated[
        float | None, Option(help=f"Seconds to run before measuring. Default: {WARMUP_S:g}.")
    ] = None
    duration: Annotated[
        float | None, Option(help=f"Seconds to measure. Default: {DURATION_S:g}.")
    ] = None
    routing: Annotated[Routing | None, Option(help="Which worker gets a request.")] = None

    def cases(
        self, switches: Switches, aim: SloFlags, agents: int | None, rate: float | None = None
    ) -> "dict[str, Case]":
        """One case for each preset, by name. Each policy aims at the SLO that judges it."""
        divisions = self.divisions(switches, aim, self.tensor_sizes(), agents, rate)
        return {name: next(cases) for name, cases in divisions.items()}

    def divisions(
        self,
        switches: Switches,
        aim: SloFlags,
        sizes: list[int],
        agents: int | None,
        rate: float | None = None,
    ) -> "dict[str, Iterator[Case]]":
        """By preset, a case for each of those tensor-parallel sizes at which vLLM would start."""
        from coda.bench.metrics import check_slo
        from coda.bench.workload import Load

        names = (
            name.strip() for given in self.policy or [DEFAULT_PRESET] for name in given.split(",")
        )
        slo = check_slo(aim.slo())
        policies = {name: replace(switches.apply(name), slo=slo) for name in names}
        if self.routing:
            policies = {name: replace(p, routing=self.routing) for name, p in policies.items()}
        load = Load(
            agents=agents,
            rate=rate,
            background_agents=self.background_agents,
            seed=self.seed,
            scale=self.scale,
            output_scale=self.output_scale,
            max_gap_s=self.max_gap,
            max_context=self.max_context,
            tokens_per_step=self.tokens_per_step,
            warmup_s=WARMUP_S if self.warmup is None else self.warmup,
            duration_s=DURATION_S if self.duration is None else self.duration,
        )
        return {name: self._cases(load, policy, sizes) for name, policy in policies.items()}

    def _cases(self, load: "Load", policy: Policy, sizes: list[int]) -> "Iterator[Case]":
        return (self.case(load, setup, policy) for setup in self.setups(policy, sizes))

    def case(self, load: "Load", setup: "Setup", policy: Policy) -> "Case":
        from coda.bench.workload import check_range
        from coda.sim import setups
        from coda.sim.batch import Case

        check_range("--link", self.link, MAX_LINK_GBIT)
        tiers = (None if size is None else parse_size(size) for size in (self.dram, self.disk_size))
        count, hosts = self.num_workers(setup), self.num_hosts()
        setup = setups.with_tiers(setup, setups.workers_per_host(count, hosts), *tiers)
        return Case(load, setup, policy, count, policy.slo, hosts, self.link)


@with_groups
def simulate(
    *,
    trace: flags.TracePaths = None,
    agents: flags.Agents = None,
    rate: flags.Rate = None,
    seeds: Annotated[
        int, Option(min=1, max=100, help="Run each preset on this many seeds, from --seed on.")
    ] = 1,
    given: CaseFlags,
    aim: SloFlags,
    switches: Switches,
    as_json: flags.Json = False,
    report: ReportPath = None,
) -> None:
    """Replay coding agents against the real scheduler, on a virtual clock. It needs no GPU."""
    from coda.bench.report import write_report
    from coda.bench.report_page import check_destination
    from coda.cli.results import comparison_json, print_comparison, print_json, print_result
    from coda.sim import batch

    if agents is None and rate is None:
        agents = flags.DEFAULT_AGENTS
    cases = given.cases(switches, aim, agents, rate)
    check_destination(report)
    sessions = flags.read_sessions(trace)
    end_s = next(iter(cases.values())).load.end_s
    show_progress(f"Simulating {end_s:,.0f} s under {', '.join(cases)}")
    seeded = [
        replace(case, load=replace(case.load, seed=case.load.seed + offset))
        for case in cases.values()
        for offset in range(seeds)
    ]
    answers = list(batch.run_all(sessions, seeded, batch.simulate))
    runs = {name: answers[i * seeds : (i + 1) * seeds] for i, name in enumerate(cases)}

    if len(answers) == 1:
        (print_json if as_json else print_result)(answers[0])
    elif as_json:
        firsts = {"results": {name: results[0] for name, results in runs.items()}}
        print_json(comparison_json(runs) | firsts | ({"runs": runs} if seeds > 1 else {}))
    else:
        print_comparison(runs)
    if report:
        write_report(runs, report)


def show_progress(progress: str) -> None:
    if sys.stderr.isatty():
        print(f"{progress}...", file=sys.stderr, flush=True)

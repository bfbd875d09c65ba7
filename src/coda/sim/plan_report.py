"""A plan as tables, and as a page of plots."""

from collections.abc import Sequence
from pathlib import Path

from coda.bench.metrics import Result
from coda.bench.report import bars, conditions
from coda.bench.report_page import Page, Table
from coda.bench.verdict import figure
from coda.sim.plan import Option, Plan

_COLUMNS = ("In SLO, %", "SLO tokens/s", "TTFT p95, s", "Longest wait, s")


def headline(plan: Plan) -> str:
    return f"Capacity, simulated: {plan.agents} agent{'s' * (plan.agents != 1)} on {plan.setup}"


def tables(plan: Plan) -> dict[str, Table]:
    """By caption."""

    def options(first: str, each: Sequence[Option]) -> Table:
        rows = ([option.label, str(option.agents), *_cells(option.result)] for option in each)
        return [[first, "Agents", *_COLUMNS], *rows]

    overload = plan.tau_sweep[0].result.load.agents
    return {
        f"The most agents at which {plan.target:.0%} of requests meet the SLO": options(
            "Policy", plan.policies
        ),
        f"What more would buy, under {plan.policy}": options("With", plan.upgrades),
        f"Tau, under {plan.tau_policy} with {overload} agents": [
            ["Tau, ms", *_COLUMNS],
            *([f"{tau.tau_ms:,g}", *_cells(tau.result)] for tau in plan.tau_sweep),
        ],
    }


def _cells(result: Result) -> list[str]:
    values = result.slo_tps, result.ttft_s.p95, result.longest_wait_s
    return [figure(result.slo_attainment, 100), *map(figure, values)]


def write_report(plan: Plan, path: Path) -> None:
    page = Page(headline(plan))
    page.paragraphs([*conditions(plan.policies[0].result), *plan.notes])
    page.code(plan.command)
    for caption, table in tables(plan).items():
        page.heading(caption)
        page.table(table)

    options = [*plan.policies, *plan.upgrades]
    bars(page, "Capacity, agents", [o.label for o in options], {"": [o.agents for o in options]})
    with page.plot("Requests within the SLO, %") as axes:
        for option in options:
            agents = [run.load.agents or 0 for run in option.runs]
            shares = [100 * (run.slo_attainment or 0) for run in option.runs]
            axes.plot(agents, shares, "o-", label=option.label)
        axes.axhline(100 * plan.target, color="grey", linestyle=":")
        axes.set_xlabel("Agents")
        axes.locator_params("x", integer=True)
    taus, results = (
        [f"{t.tau_ms:,g} ms" for t in plan.tau_sweep],
        [t.result for t in plan.tau_sweep],
    )
    bars(page, "Within the SLO by tau, tokens/s", taus, {"": [r.slo_tps for r in results]})
    bars(page, "Longest wait by tau, s", taus, {"": [r.longest_wait_s for r in results]})
    page.write(path)

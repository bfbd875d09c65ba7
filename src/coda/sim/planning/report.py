"""A plan in words, as tables, and as a page of plots."""

from collections.abc import Sequence
from pathlib import Path

from coda.bench.metrics import Result, Spread
from coda.bench.report import bars, conditions
from coda.bench.report_page import Page, Table
from coda.bench.verdict import figure
from coda.sim.planning.answer import Option, Plan
from coda.sim.planning.prices import WORKING_HOURS

_TASK_COLUMNS = ("Median task, s", "Slow task, s")


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def headline(plan: Plan) -> str:
    served = f"{_count(plan.developers, 'developer')}, {_count(plan.agents, 'agent')} at their peak"
    return f"Capacity, simulated: {served}, on {plan.setup}"


def summary(plan: Plan) -> list[str]:
    """The answers that come first, after the headline."""

    def times(task_s: Spread) -> str:
        return f"{figure(task_s.p50)} s at the median, and a slow one (p95) {figure(task_s.p95)} s"

    lines = []
    if (needed := plan.needed) and needed.gpus and needed.workers:
        lines.append(
            f"For {_count(needed.developers, 'developer')}, with {_count(needed.agents, 'agent')} "
            f"at their peak, it takes {_count(needed.gpus, 'GPU')} in "
            f"{_count(needed.workers, 'worker')}. A task then takes {times(needed.task_s)}."
        )
    elif needed:
        lines.append(f"No number of these workers serves {_count(needed.developers, 'developer')}.")
    if team := plan.team:
        lines.append(
            f"In the logs, {_count(team.developers, 'developer')} ran at most "
            f"{_count(team.peak_agents, 'agent')} at once."
        )
    each = (f"{figure(s.agents_per_gpu)} at {s.user_tps}" for s in plan.speeds)
    lines.append(f"Agents per GPU, by the tokens a second that each gets: {', '.join(each)}.")
    lines.append(f"At capacity a task takes {times(plan.task_s)}.")
    return lines


def tables(plan: Plan) -> dict[str, Table]:
    """By caption."""

    def options(first: str, each: Sequence[Option]) -> Table:
        rows = (
            [
                option.label
                + " (changes the output)" * option.changes_output
                + " (inferred)" * (not option.runs),
                f"{option.developers:,}",
                f"{option.agents:,}",
                *_task_cells(option.result.task_s),
                figure(option.result.longest_wait_s),
            ]
            for option in each
        )
        return [[first, "Developers", "Agents", *_TASK_COLUMNS, "Longest wait, s"], *rows]

    made = _cost_table(plan)
    made["The most agents at which nine requests in ten reach a speed, queueing included"] = [
        ["Tokens/s", "Agents per GPU", *_TASK_COLUMNS],
        *([str(s.user_tps), figure(s.agents_per_gpu), *_task_cells(s.task_s)] for s in plan.speeds),
    ]
    made[f"The most at which {plan.target:.0%} of requests meet the SLO"] = options(
        "Policy", plan.policies
    )
    if len(plan.parallelism) > 1:
        made[f"Ways to divide the GPUs, under {plan.policy}"] = options("As", plan.parallelism)
    made[f"What a change would buy, under {plan.policy}"] = options("With", plan.upgrades)
    return made


def tau_table(plan: Plan) -> dict[str, Table]:
    def cells(result: Result) -> list[str]:
        values = result.slo_tps, result.ttft_s.p95, result.longest_wait_s
        return [figure(result.slo_attainment, 100), *map(figure, values)]

    if not plan.tau_sweep:
        return {}
    return {
        f"Tau, under {plan.tau_policy} with {plan.tau_sweep[0].result.load.agents} agents": [
            ["Tau, ms", "In SLO, %", "SLO tokens/s", "TTFT p95, s", "Longest wait, s"],
            *([f"{tau.tau_ms:,g}", *cells(tau.result)] for tau in plan.tau_sweep),
        ]
    }


def _task_cells(task_s: Spread) -> list[str]:
    return [figure(task_s.p50), figure(task_s.p95)]


def _money(amount: float | None) -> str:
    return f"{amount:,.2f}" if amount and 0.1 <= amount < 100 else figure(amount)


def _cost_table(plan: Plan) -> dict[str, Table]:
    if not (cost := plan.cost):
        return {}
    pace = "the logs' pace" if plan.team else f"{WORKING_HOURS} hours at the peak"
    rows = [
        [label, _money(per_task), _money(per_month)]
        for label, per_task, per_month in (
            ("These GPUs", cost.gpus_per_task, cost.gpus_per_month),
            ("The API", cost.api_per_task, cost.api_per_month),
        )
        if per_month is not None
    ]
    caption = f"Cost at your prices, for {cost.tasks_per_month:,.0f} tasks a month ({pace})"
    return {caption: [["On", "A task", "A month"], *rows]}


def write_report(plan: Plan, path: Path) -> None:
    page = Page(headline(plan))
    page.paragraphs(summary(plan))
    page.code(plan.command)
    for caption, table in (tables(plan) | tau_table(plan)).items():
        page.heading(caption)
        page.table(table)

    options = [*plan.policies, *plan.upgrades]
    bars(page, "Capacity, agents", [o.label for o in options], {"": [o.agents for o in options]})
    with page.plot("Requests within the SLO, %") as axes:
        for option in (option for option in options if option.runs):
            scale = option.workers / option.simulated_workers
            agents = [scale * (run.load.agents or 0) for run in option.runs]
            shares = [100 * (run.slo_attainment or 0) for run in option.runs]
            axes.plot(agents, shares, "o-", label=option.label)
        axes.axhline(100 * plan.target, color="grey", linestyle=":")
        axes.set_xlabel("Agents")
        axes.locator_params("x", integer=True)
    if plan.tau_sweep:
        taus = [f"{tau.tau_ms:,g} ms" for tau in plan.tau_sweep]
        results = [tau.result for tau in plan.tau_sweep]
        bars(page, "Within the SLO by tau, tokens/s", taus, {"": [r.slo_tps for r in results]})
        bars(page, "Longest wait by tau, s", taus, {"": [r.longest_wait_s for r in results]})
    page.paragraphs([*conditions(plan.policies[0].result), *plan.notes])
    page.write(path)

"""The paper's evaluation, simulated on the real trace. docs/paper.md explains each table.

python -m benchmarks.simulated.paper [SECTION ...] [--trace PATH]
"""

import argparse
from dataclasses import replace
from pathlib import Path
from statistics import fmean

import numpy as np

from benchmarks.simulated import paper_runs
from benchmarks.simulated.paper_setup import named
from benchmarks.simulated.simulations import TRACE, real_sessions, reference, results, table
from coda.policy.routing import Reason
from coda.settings import PRESETS, Admission, Attention, Reclaim, Routing
from coda.sim.batch import Case
from coda.traces.stats import describe

A100, BIG = "a100-qwen3-30b", "8xa100-qwen3-235b"
LEVELS = {1: 14, 2: 17, 3: 20}
"""Agents for each A100 at the paper's three loads, chosen by how overloaded FIFO is."""
SEEDS = (0, 1)
"""For one worker. Four workers hold four times the sessions, and get one seed."""

PAPER = PRESETS["paper"]
SYSTEMS = {name: PRESETS[name] for name in ("vllm", "smetric", "cachewise", "paper")}
NO_COHORTS = {"paper, no cohorts": replace(PAPER, attention=Attention.WHOLE)}
ABLATIONS = {
    "paper, no routing": replace(PAPER, routing=Routing.SESSION),
    "paper, no admission": replace(PRESETS["smetric"], routing=PAPER.routing),
}
TIERED_AGING = replace(PRESETS["cachewise"], admission=Admission.TIERED_AGING)
CUMULATIVE = {
    "FIFO": PRESETS["smetric"],
    "cachewise": PRESETS["cachewise"],
    "+ Tiered-Aging": TIERED_AGING,
    "+ cohorts": replace(TIERED_AGING, attention=Attention.COHORTS),
}
COLUMNS = {
    "Output": lambda r: r.output_tps,
    "SLO": lambda r: r.slo_tps,
    "Useful": lambda r: r.useful_tps,
    "Requests/s": lambda r: r.request_rps,
    "TTFT p50": lambda r: r.ttft_s.p50,
    "TTFT p95": lambda r: r.ttft_s.p95,
    "TBT ms": lambda r: r.tbt_s.mean * 1e3,
    "E2E p50": lambda r: r.e2e_s.p50,
    "E2E p95": lambda r: r.e2e_s.p95,
    "Reuse %": lambda r: r.reuse["total"] * 100,
    "GPU hit %": lambda r: r.reuse["gpu"] * 100,
    "Decoding": lambda r: r.decode_concurrency,
}


def prototype(name=A100):
    """The paper's prototype has no disk tier."""
    setup = named(name)
    return replace(setup, capacity=replace(setup.capacity, disk_bytes=0))


def one_worker(agents, policy):
    """A ten-minute window, as in the paper."""
    loads = [reference(agents, seed, duration_s=600) for seed in SEEDS]
    return [Case(load, prototype(), policy) for load in loads]


def several_workers(level, policy, setup=None, num_workers=4):
    """A five-minute window, as in the paper. Agents grow with a worker's KV memory."""
    setup, base = setup or prototype(), named(A100).capacity
    ratio = (setup.capacity.gpu_bytes / setup.capacity.block_bytes) / (
        base.gpu_bytes / base.block_bytes
    )
    load = reference(round(LEVELS[level] * ratio) * num_workers, duration_s=300)
    return [Case(load, setup, policy, num_workers)]


def run(sessions, groups):
    """For each key, the answers to its cases."""
    answers = iter(results(sessions, sum(groups.values(), []), paper_runs.decisions))  # noqa: RUF017
    return {key: [next(answers) for _ in cases] for key, cases in groups.items()}


def row(seeds):
    means = [fmean(column(result) for result in seeds) for column in COLUMNS.values()]
    return [*means, max(result.longest_wait_s for result in seeds)]


def compare(sessions, groups):
    answers = run(sessions, groups)
    table(
        ["Load", "System", *COLUMNS, "Longest wait"],
        [[*key, *row([answer.result for answer in seeds])] for key, seeds in answers.items()],
    )
    return answers


def gains(answers, *pairs):
    loads = list(dict.fromkeys(load for load, _ in answers))

    def gain(load, system, baseline, field):
        ours, theirs = (
            fmean(getattr(answer.result, field) for answer in answers[load, name])
            for name in (system, baseline)
        )
        return f"{ours / theirs - 1:+.1%}" if theirs else "from 0"

    fields = {"output": "output_tps", "SLO": "slo_tps"}
    table(
        ["Gain", *(f"{load} {label}" for label in fields for load in loads)],
        [
            [" over ".join(pair), *(gain(n, *pair, f) for f in fields.values() for n in loads)]
            for pair in pairs
        ],
    )


def calibration(sessions):
    """Contexts and outputs are shortened to the paper's: twelve fill the GPU."""
    loads = [reference(n, scale=0.42, output_scale=0.65, duration_s=600) for n in (11, 16, 22)]
    cases = {load.agents: [Case(load, prototype(), PRESETS["cachewise"])] for load in loads}
    compare(sessions, {(f"{n} agents", "cachewise"): each for n, each in cases.items()})


def findings(sessions):
    case = Case(reference(48, duration_s=1800), named(A100), PRESETS["smetric"], 4)
    [found], stats = results(sessions, [case], paper_runs.character), describe(sessions)
    growth, tool_s = stats.distributions["context_growth"], stats.distributions["tool_s"]
    num_resumed = sum(map(len, found.startup_s.values()))
    rows = [
        [1, f"Resumed from {p}, %", 100 * len(s) / num_resumed] for p, s in found.startup_s.items()
    ]
    rows += [
        [2, f"Replaced in {tier}", f"{min(shares):.0%} to {max(shares):.0%}"]
        for tier, shares in found.turnover.items()
    ]
    rows += [
        [3, f"Start-up from {path}, p50 / p95", f"{np.median(s):.2f} / {np.quantile(s, 0.95):.2f}"]
        for path, s in found.startup_s.items()
        if s
    ]
    rows += [[4, f"Context growth, {p}", getattr(growth, p)] for p in ("p50", "p90", "p99")]
    rows += [[4, f"Tool time, {p}", getattr(tool_s, p)] for p in ("p50", "p90", "p95", "p99")]
    rows += [[5, "Steps at 4x or more, %", 100 * found.length_ratio["4x"]]]
    rows += [[5, f"Length ratio, {p}", found.length_ratio[p]] for p in ("p50", "p95")]
    rows += [[5, f"Variation, {p}", value] for p, value in found.variation.items()]
    rows += [
        [6, "Tool follow-ups, %", 100 * stats.tool_follow_ups],
        [6, "Their reuse, %", 100 * stats.tool_follow_up_reuse],
        [6, "Time in pure decode, %", 100 * found.pure_decode_share],
        [7, "Median slowdown, %", 100 * found.median_slowdown],
        [8, "Not settled by affinity, %", 100 * found.open_share],
    ]
    table(["Finding", "", "Here"], rows)


def single(sessions):
    groups = {(f"M{n}", s): one_worker(LEVELS[n], p) for n in LEVELS for s, p in CUMULATIVE.items()}
    answers = compare(sessions, groups)
    gains(
        answers,
        ("+ cohorts", "FIFO"),
        ("+ Tiered-Aging", "FIFO"),
        ("+ Tiered-Aging", "cachewise"),
        ("+ cohorts", "+ Tiered-Aging"),
    )
    table(
        ["Load", "Requests", "Admissions changed"],
        [
            [load, fmean(a.result.requests for a in s), fmean(a.num_admissions_changed for a in s)]
            for (load, system), s in answers.items()
            if system == "+ cohorts"
        ],
    )


def cluster(sessions):
    systems = SYSTEMS | NO_COHORTS | ABLATIONS
    groups = {(f"Q{n}", s): several_workers(n, p) for n in LEVELS for s, p in systems.items()}
    answers = compare(sessions, groups)
    gains(
        answers,
        *(("paper", other) for other in systems if other != "paper"),
        *(("paper, no cohorts", other) for other in SYSTEMS if other != "paper"),
    )
    rows = []
    for level in LEVELS:
        routed = answers[f"Q{level}", "paper"][0].routed
        changed = [decision for decision in routed if decision.reason is Reason.LENGTH]
        before = fmean([decision.distance_before for decision in changed] or [np.nan])
        after = fmean([decision.distance_after for decision in changed] or [np.nan])
        rows.append([f"Q{level}", len(routed), len(changed), before, after])
    table(["Load", "Routed", "Changed", "Distance before", "Distance after"], rows)


def large_model(sessions):
    systems, setup = {n: SYSTEMS[n] for n in ("smetric", "cachewise", "paper")}, prototype(BIG)
    groups = {("Q2", s): several_workers(2, p, setup, 2) for s, p in (systems | NO_COHORTS).items()}
    pairs = [(a, b) for a in ("paper", *NO_COHORTS) for b in ("cachewise", "smetric")]
    gains(compare(sessions, groups), *pairs)


def reclaim(sessions):
    """Under Tiered-Aging. The oracle knows when each idle session will return."""
    rows = []
    for agents in (11, LEVELS[1]):
        lru = one_worker(agents, replace(TIERED_AGING, reclaim=Reclaim.LRU))
        aware = one_worker(agents, TIERED_AGING)
        for name, seeds in run(sessions, {"LRU": lru, "Tool-aware": aware}).items():
            rows.append([agents, name, *row([answer.result for answer in seeds])])
        rows.append([agents, "Oracle", *row(results(sessions, aware, paper_runs.with_oracle))])
    table(["Agents", "Reclaim", *COLUMNS, "Longest wait"], rows)


def threshold(sessions):
    """Tunes the baseline `vllm-cache-aware`, which the paper does not have."""
    policies = {
        f"threshold {share}": PRESETS["vllm-cache-aware"].override(cache_aware_threshold=share)
        for share in (0.0, 0.75, 0.9)
    }
    compare(sessions, {("M2", name): one_worker(LEVELS[2], p) for name, p in policies.items()})


SECTIONS = {
    section.__name__.replace("_", "-"): section
    for section in (
        calibration,
        findings,
        single,
        cluster,
        large_model,
        reclaim,
        threshold,
    )
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=", ".join(SECTIONS))
    parser.add_argument("--trace", type=Path, default=TRACE)
    arguments = parser.parse_args()
    if unknown := set(arguments.sections) - set(SECTIONS):
        parser.error(f"no section {unknown.pop()}; choose from {', '.join(SECTIONS)}")
    for name in arguments.sections or SECTIONS:
        print(f"## {name} (simulated)\n", flush=True)
        SECTIONS[name](real_sessions(arguments.trace))


if __name__ == "__main__":
    main()

"""`coda` beside the other presets: `python -m benchmarks.simulated.policies [EXPERIMENT]...`.

loads       the reference load at 8 to 24 agents, three seeds; `--plot FILE` adds the capacity
ablation    `coda` without each of its levers, at 16 and 24 agents
levers      what the four smaller levers gain, seed by seed, also where DRAM is short
fairness    one user with twenty agents, beside four users with one each
elsewhere   `coda` over `paper` at 24 agents, in conditions that it was not tuned on
capacity    the most agents that four workers serve within the SLO

Every preset is charged the same attention time, so a gain is scheduling's alone.
"""

import argparse
from dataclasses import replace
from pathlib import Path
from statistics import fmean, geometric_mean, stdev

from benchmarks.simulated.policy_runs import with_one_heavy_user, with_progress
from benchmarks.simulated.simulations import (
    SEEDS,
    TRACE,
    real_sessions,
    reference,
    results,
    table,
)
from coda.settings import PRESETS, Admission, Attention, PrefillCost, Reclaim, Slo
from coda.sim import DEFAULT_SETUP
from coda.sim.batch import Case
from coda.sim.capacity import find_capacity
from coda.sim.setups import named, with_tiers
from coda.traces.generate import generate

AGENTS = (8, 12, 16, 24)
COMPARED = ("vllm", "vllm-cache-aware", "cachewise", "paper", "coda")
"""With one worker, `smetric` is `vllm`."""
AFFINE = ("smetric", *COMPARED[1:])
"""The presets that keep a session with its KV."""
FIRST_GUESSES = {"vllm": 30, "smetric": 40, "vllm-cache-aware": 40, "cachewise": 42, "coda": 63}
"""Of four workers' capacity; otherwise 44. A good guess only shortens the search."""
A100 = named(DEFAULT_SETUP)


def policy(name, **switches):
    return PRESETS[name].override(attention=Attention.WHOLE, **switches)


def figures(sessions, groups):
    """For each list of cases: the means over its seeds, but the worst wait and progress."""
    cases = [case for group in groups.values() for case in group]
    answers, summaries = iter(results(sessions, cases, with_progress)), {}
    for name, group in groups.items():
        runs, progress = zip(*(next(answers) for _ in group), strict=True)
        summaries[name] = {
            "SLO tokens/s": fmean(r.slo_tps for r in runs),
            "Output tokens/s": fmean(r.output_tps for r in runs),
            "Within SLO, %": fmean(100 * r.slo_attainment for r in runs),
            "TTFT p95, s": fmean(r.ttft_s.p95 for r in runs),
            "Whole request p95, s": fmean(r.e2e_s.p95 for r in runs),
            "Longest wait, s": max(r.longest_wait_s for r in runs),
            "Slowest agent, % of mean": 100 * min(progress),
        }
    return summaries


def show(labels, summaries):
    rows = [[*key, *summary.values()] for key, summary in summaries.items()]
    table([*labels, *next(iter(summaries.values()))], rows)


def loads(args):
    groups = {
        (agents, name): [Case(reference(agents, seed), A100, policy(name)) for seed in SEEDS]
        for agents in AGENTS
        for name in COMPARED
    }
    summaries = figures(real_sessions(args.trace), groups)
    show(["Agents", "Preset"], summaries)
    ours, theirs = (
        geometric_mean(summaries[agents, name]["SLO tokens/s"] for agents in (16, 24))
        for name in ("coda", "paper")
    )
    print(f"SLO throughput over 16 and 24 agents: {ours / theirs:.2f} times `paper`'s.\n")
    if args.plot:
        plot(summaries, {name: f.agents for name, f in capacities(args, AFFINE).items()}, args.plot)


def plot(summaries, capacity, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 3.4), layout="constrained")
    titles, colors = (
        ("SLO tokens/s", "Longest wait, s"),
        {n: f"C{i}" for i, n in enumerate(PRESETS)},
    )
    *panels, bars = figure.subplots(1, 3)
    for panel, title in zip(panels, titles, strict=True):
        for name in COMPARED:
            values = [summaries[agents, name][title] for agents in AGENTS]
            width = 3 if name == "coda" else 1.2
            panel.plot(AGENTS, values, "o-", label=name, linewidth=width, color=colors[name])
        panel.set(title=title, xlabel="Agents on one GPU", xticks=AGENTS)
    panels[0].legend(frameon=False, fontsize=8)
    panels[1].set_yscale("log")
    bars.bar_label(bars.barh(list(capacity), capacity.values(), color=[*map(colors.get, capacity)]))
    bars.set(title="Capacity of four GPUs", xlabel="Agents, with 90% of requests within the SLO")
    for panel in (*panels, bars):
        panel.spines[["top", "right"]].set_visible(False)
    figure.suptitle("Simulated: A100s serving Qwen3-Coder-30B to real agent sessions")
    figure.savefig(path, dpi=110)


def ablation(args):
    levers = {
        "nothing": {},
        "SLO-first admission": {"admission": Admission.TIERED_AGING},
        "pauses": {"pause": False},
        "holds": {"hold_ms": 0},
        "headroom": {"headroom": 0},
        "pauses and holds": {"pause": False, "hold_ms": 0},
        "pauses and headroom": {"pause": False, "headroom": 0},
        "patience beyond 20 s": {"patience": 0},
        "the context's cost": {"prefill_cost": PrefillCost.TOKENS},
        "session-aware tiers, prefetch": {"reclaim": Reclaim.TOOL_AWARE, "prefetch": False},
    }
    groups = {
        (agents, lever): [Case(reference(agents), A100, policy("coda", **switches))]
        for agents in (16, 24)
        for lever, switches in levers.items()
    }
    show(["Agents", "Without"], figures(real_sessions(args.trace), groups))


def levers(args):
    """Paired by seed: `coda`'s SLO throughput less that of `coda` without the lever."""
    switches = {
        "`coda` itself": {},
        "Holds": {"hold_ms": 0},
        "Headroom": {"headroom": 0},
        "The context's cost": {"prefill_cost": PrefillCost.TOKENS},
        "Session-aware eviction": {"reclaim": Reclaim.TOOL_AWARE},
    }
    conditions = {
        "Reference load": (A100, {}),
        "DRAM is short": (with_tiers(A100, 1, 64 << 30, 0), {"warmup_s": 300, "duration_s": 1200}),
    }
    rows = {name: [name] for name in switches}
    for setup, window in conditions.values():
        whole = None
        for name, changes in switches.items():
            seeds = (reference(24, seed, **window) for seed in range(5))
            cases = [Case(load, setup, policy("coda", **changes)) for load in seeds]
            tps = [result.slo_tps for result in results(real_sessions(args.trace), cases)]
            values = [a - b for a, b in zip(whole, tps, strict=True)] if whole else tps
            rows[name].append(f"{fmean(values):.1f} ± {stdev(values) / len(values) ** 0.5:.1f}")
            whole = whole or tps
    table(["SLO tokens/s gained, ± the standard error", *conditions], rows.values())


def fairness(args):
    policies = {
        "`paper`": policy("paper"),
        "`coda --no-fair-users`": policy("coda", fair_users=False),
        "`coda`": policy("coda"),
    }
    rows = []
    for name, each in policies.items():
        cases = [Case(reference(24, seed), A100, each) for seed in SEEDS]
        runs = results(real_sessions(args.trace), cases, with_one_heavy_user)
        shares = [fmean(100 * r.slo_attainment for r in group) for group in zip(*runs, strict=True)]
        total_tps = fmean(light.slo_tps + heavy.slo_tps for light, heavy in runs)
        rows.append([name, *shares, total_tps, max(r.longest_wait_s for run in runs for r in run)])
    table(["", "The four within SLO, %", "The one, %", "SLO tokens/s", "Longest wait, s"], rows)


def elsewhere(args):
    real, base = real_sessions(args.trace), Case(reference(24, seed=3), A100, policy("coda"))
    [(served, _)] = results(real, [base], with_progress)
    [(unqueued, _)] = results(real, [replace(base, load=reference(8, 3))], with_progress)
    achieved, offered = (
        replace(base, load=replace(base.load, agents=None, rate=round(rate, 2)))
        for rate in (served.request_rps, 3 * unqueued.request_rps)
    )
    h100 = named("h100-qwen3-30b")
    as_crowded = round(24 * h100.capacity.gpu_bytes / A100.capacity.gpu_bytes)
    conditions = {
        "Other sessions (seed 3)": base,
        "No disk": replace(base, setup=with_tiers(A100, 1, None, 0)),
        f"Open arrivals at what 24 agents offer, {offered.load.rate} a second": offered,
        f"Open arrivals at what they achieve, {achieved.load.rate} a second": achieved,
        "SLO halved": replace(base, slo=Slo(0.5, 31.25, 50)),
        "SLO halved, 12 agents": replace(base, slo=Slo(0.5, 31.25, 50), load=reference(12, 3)),
        "SLO doubled": replace(base, slo=Slo(2, 125, 200)),
        f"H100, {as_crowded} agents": replace(base, setup=h100, load=reference(as_crowded, 3)),
    }
    rows = []
    for sessions, each in ((real, conditions), (generate(), {"Generated sessions": base})):
        cases = [
            replace(case, policy=policy(name, slo=case.slo))
            for case in each.values()
            for name in ("coda", "paper")
        ]
        tps = iter(result.slo_tps for result, _ in results(sessions, cases, with_progress))
        for name, ours, theirs in zip(each, tps, tps, strict=False):
            rows.append([name, ours, theirs, ours / theirs if theirs else "-"])
    table(["SLO tokens/s", "`coda`", "`paper`", "Ratio"], rows)


def capacities(args, names=None):
    policies = {name: policy(name) for name in PRESETS} | {
        "paper, own attention": PRESETS["paper"],
        "coda, own attention": PRESETS["coda"],
    }
    names = names or policies
    guesses = (FIRST_GUESSES.get(name.partition(",")[0], 44) for name in names)
    cases = [
        Case(reference(guess, duration_s=1200), A100, policies[name], num_workers=4)
        for name, guess in zip(names, guesses, strict=True)
    ]
    found = results(real_sessions(args.trace), cases, find_capacity)
    return dict(zip(names, found, strict=True))


def capacity(args):
    rows = [
        [
            name,
            f.agents,
            f.result.longest_wait_s,
            ", ".join(f"{r.load.agents}: {r.slo_attainment:.1%}" for r in f.runs),
        ]
        for name, f in capacities(args, args.policy).items()
    ]
    table(["Preset", "Agents", "Longest wait, s", "Within SLO, by agents tried"], rows)


if __name__ == "__main__":
    experiments = {
        run.__name__: run for run in (loads, ablation, levers, fairness, elsewhere, capacity)
    }
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("experiments", nargs="*", default=list(experiments))
    parser.add_argument("--trace", type=Path, default=TRACE)
    parser.add_argument("--policy", action="append", help="For capacity: only these presets.")
    parser.add_argument("--plot", type=Path)
    arguments = parser.parse_args()
    for experiment in arguments.experiments:
        experiments[experiment](arguments)

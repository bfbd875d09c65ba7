"""Task time beside `vllm` and `vllm-tuned`: `python -m benchmarks.simulated.tasks [PART]...`.

a100, h100  the reference load at four degrees of overload; `--plot FILE` draws the A100's
kernel      `coda` with the gain that its GPU kernel is designed for, which no card has timed
reasoning   the same sessions at a reasoning model's 1.4 tokens a step
hybrid      a hybrid model with an MTP head, and that head together with suffix drafts
capacity    the agents to whom four workers give 20 tokens a second each
sweep       the options of vLLM's that `vllm-tuned` was chosen among

The script fails if a target is missed.
"""

import argparse
import sys
from dataclasses import replace
from pathlib import Path

from benchmarks.simulated.simulations import TRACE, real_sessions, reference, results, table
from benchmarks.simulated.task_runs import agents_at_speed, with_head_and_suffix
from coda.bench.compare import compare
from coda.costs import gpu as gpus
from coda.settings import PRESETS, Admission, Attention, Speculation
from coda.sim.batch import Case
from coda.sim.models import Model
from coda.sim.setups import named

BASELINES = ("vllm", "vllm-tuned")
POLICIES = {name: PRESETS[name] for name in (*BASELINES, "coda")}
WITH_KERNEL = PRESETS["coda"].override(attention=Attention.BALANCED)
A100, H100 = named("a100-qwen3-30b"), named("h100-qwen3-30b")
AGENTS = {A100.name: (8, 12, 16, 24), H100.name: (11, 16, 21, 32)}
"""A faster GPU needs more agents to be as crowded, since more of them are away in a tool call."""

misses: list[str] = []


def expect(what, value, *, at_least=0.0, at_most=float("inf")):
    if not at_least <= value <= at_most:
        misses.append(f"{what} is {value:.2f}; the target is {at_least or at_most}.")


def standings(args, setup, agents, policies=POLICIES, seeds=(0,), **changes):
    loads = [reference(agents, seed, **changes) for seed in seeds]
    cases = [Case(load, setup, policy) for policy in policies.values() for load in loads]
    answers = iter(results(real_sessions(args.trace), cases))
    return compare({name: [next(answers) for _ in seeds] for name in policies}).standings


def show(label, by_load):
    """Each row's ratios are against the baselines at the same load."""

    def times(ratio):
        return f"{ratio.value:.2f} ({ratio.low:.2f} to {ratio.high:.2f})"

    rows = []
    for load, each in by_load.items():
        for name, s in each.items():
            gains = [s.against[other] if name not in BASELINES else None for other in BASELINES]
            figures = s.task_s.mean, s.task_s.p50, s.task_s.p95, s.rounds_per_hour, s.longest_wait_s
            speeds = [times(gain.task_speed) if gain else "" for gain in gains]
            rates = [times(gain.rounds_per_hour) if gain else "" for gain in gains]
            rows.append([load, f"`{name}`", *figures, *speeds, *rates])
    figures = "Mean task, s", "p50", "p95", "Rounds an hour", "Longest wait, s"
    ratios = (f"{what} over `{name}`" for what in ("Speed", "Rounds") for name in BASELINES)
    table([label, "Preset", *figures, *ratios], rows)


def loads(args, setup):
    by_load = {
        agents: standings(args, setup, agents, seeds=range(args.seeds))
        for agents in AGENTS[setup.name]
    }
    show(f"Agents on {setup.name}", by_load)
    _, busy, _, overloaded = (each["coda"].against for each in by_load.values())
    name = setup.name
    expect(f"{name}, busy: task speed over vllm", busy["vllm"].task_speed.value, at_least=2)
    for other, least in zip(BASELINES, (1.6, 1.15), strict=True):
        rounds = overloaded[other].rounds_per_hour.value
        expect(f"{name}, overloaded: rounds over {other}", rounds, at_least=least)
    for agents, each in by_load.items():
        p95 = each["coda"].task_s.p95 / each["vllm-tuned"].task_s.p95
        expect(f"{name}, {agents} agents: p95 task time over vllm-tuned", p95, at_most=1.1)
    return by_load


def a100(args):
    by_load = loads(args, A100)
    if args.plot:
        plot(by_load, args.plot)


def h100(args):
    loads(args, H100)


def kernel(args):
    policies = POLICIES | {"coda --attention balanced": WITH_KERNEL}
    for setup in (A100, H100):
        show(setup.name, {n: standings(args, setup, n, policies) for n in AGENTS[setup.name][1::2]})


def reasoning(args):
    for setup in (A100, H100):
        loads = AGENTS[setup.name][1::2]
        show(setup.name, {n: standings(args, setup, n, tokens_per_step=1.4) for n in loads})


def hybrid(args):
    model, sessions = Model(args.hybrid, gpus.known()["a100"]), real_sessions(args.trace)
    setups = {name: model.setup(1, policy) for name, policy in POLICIES.items()}
    by_load = {}
    for agents in AGENTS[A100.name][1::2]:
        cases = {name: Case(reference(agents), setups[name], p) for name, p in POLICIES.items()}
        runs = dict(zip(cases, results(sessions, [*cases.values()]), strict=True))
        runs["coda, with suffix drafts too"] = results(
            sessions, [cases["coda"]], with_head_and_suffix
        )
        by_load[agents] = compare(runs).standings
    show(f"Agents on {setups['coda'].name}", by_load)


def capacity(args):
    first_guesses = {"vllm": 24, "vllm-tuned": 56, "coda": 64}  # They only shorten the search.
    cases = [
        Case(reference(first_guesses[name], duration_s=1200), A100, policy, num_workers=4)
        for name, policy in POLICIES.items()
    ]
    found = results(real_sessions(args.trace), cases, agents_at_speed)
    table(
        ["Preset", "Agents", "Tokens a second and longest wait in s, by agents tried"],
        [[name, *each] for name, each in zip(POLICIES, found, strict=True)],
    )
    expect("Agents at 20 tokens a second over vllm-tuned", found[2][0] / found[1][0], at_least=1.3)


def sweep(args):
    tuned = PRESETS["vllm-tuned"]
    options = {
        "2 drafts": tuned.override(max_drafts=2),
        "7 drafts": tuned.override(max_drafts=7),
        "no drafts": tuned.override(speculation=Speculation.OFF),
        "FlashAttention 2": replace(tuned, tuned_backend=False),
        "cache-aware admission": tuned.override(admission=Admission.CACHE_AWARE),
    }
    policies = {name: PRESETS[name] for name in BASELINES} | options
    window = {"warmup_s": 300, "duration_s": 1200}
    show("Agents", {n: standings(args, A100, n, policies, **window) for n in (12, 24)})


def plot(by_load, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 3.4), layout="constrained")
    panels = {
        "Mean task time, s (lower is better)": lambda s: s.task_s.mean,
        "Rounds an hour (higher is better)": lambda s: s.rounds_per_hour,
        "Longest wait, s (lower is better)": lambda s: s.longest_wait_s,
    }
    for panel, (title, value) in zip(figure.subplots(1, 3), panels.items(), strict=True):
        for name, color in zip(POLICIES, ("gray", "C1", "C0"), strict=True):
            values = [value(each[name]) for each in by_load.values()]
            panel.plot([*by_load], values, "o-", label=name, color=color)
        panel.set(title=title, xlabel="Agents on one GPU", xticks=[*by_load], ylim=0)
        panel.spines[["top", "right"]].set_visible(False)
    figure.axes[0].legend(frameon=False)
    figure.suptitle("Simulated: an A100 serving Qwen3-Coder-30B to real agent sessions")
    figure.savefig(path, dpi=110)


if __name__ == "__main__":
    parts = {run.__name__: run for run in (a100, h100, kernel, reasoning, hybrid, capacity, sweep)}
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("parts", nargs="*", default=["a100"])
    parser.add_argument("--trace", type=Path, default=TRACE)
    parser.add_argument("--seeds", type=int, default=3, help="For a100 and h100.")
    parser.add_argument(
        "--hybrid", default="nvidia/Qwen3.6-35B-A3B-NVFP4", help="A name or a file."
    )
    parser.add_argument("--plot", type=Path)
    arguments = parser.parse_args()
    for part in arguments.parts:
        parts[part](arguments)
    sys.exit("\n".join(misses) or None)

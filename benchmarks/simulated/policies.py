"""What admission and eviction add: `python -m benchmarks.simulated.policies [EXPERIMENT]...`.

presets     `coda`'s scheduling beside the other presets', and without each of its levers
levers      the four smaller levers together, where DRAM is short
fairness    one user with twenty agents, beside four users with one each

Every preset gets `coda`'s drafts, tokenizer and attention, so a difference is scheduling's alone.
"""

import argparse
from pathlib import Path
from statistics import fmean

from benchmarks.simulated.policy_runs import with_one_heavy_user, with_progress
from benchmarks.simulated.simulations import SEEDS, TRACE, real_sessions, reference, results, table
from coda.bench.compare import compare
from coda.settings import PRESETS, Attention, PrefillCost, Reclaim
from coda.sim import DEFAULT_SETUP
from coda.sim.batch import Case
from coda.sim.setups import named, with_tiers

A100 = named(DEFAULT_SETUP)
SHARED = "speculation", "drafts", "fast_tokenizer", "reuse_hashes", "tuned_backend"


def policy(name, **switches):
    shared = {field: getattr(PRESETS["coda"], field) for field in SHARED}
    return PRESETS[name].override(attention=Attention.WHOLE, **shared, **switches)


def overload(seed):
    return reference(24, seed, warmup_s=300, duration_s=1200)


def show(args, policies, setup=A100):
    """Means over the seeds, but the worst wait and progress."""
    runs, progress = {}, {}
    for name, each in policies.items():
        cases = [Case(overload(seed), setup, each) for seed in range(args.seeds)]
        answers = results(real_sessions(args.trace), cases, with_progress)
        runs[name], progress[name] = zip(*answers, strict=True)
    rows = {
        name: {
            "Mean task, s": s.task_s.mean,
            "p50": s.task_s.p50,
            "p95": s.task_s.p95,
            "Rounds an hour": s.rounds_per_hour,
            "Within SLO, %": fmean(100 * r.slo_attainment for r in runs[name]),
            "TTFT p50, s": fmean(r.ttft_s.p50 for r in runs[name]),
            "Longest wait, s": s.longest_wait_s,
            "Slowest agent, % of the mean": 100 * min(progress[name]),
        }
        for name, s in compare(runs).standings.items()
    }
    table(["", *rows["`coda`"]], [[name, *row.values()] for name, row in rows.items()])


def presets(args):
    others = ("smetric", "vllm-cache-aware", "cachewise", "paper", "coda")
    levers = {
        "--no-pause": {"pause": False},
        "--max-debt-ms 1e9": {"max_debt_ms": 1e9},
        "--patience 3": {"patience": 3},
    }
    policies = {f"`{name}`": policy(name) for name in others}
    show(args, policies | {f"`coda {flag}`": policy("coda", **on) for flag, on in levers.items()})


def levers(args):
    off = policy(
        "coda", hold_ms=0, headroom=0, prefill_cost=PrefillCost.TOKENS, reclaim=Reclaim.TOOL_AWARE
    )
    show(args, {"`coda`": policy("coda"), "Without": off}, with_tiers(A100, 1, 64 << 30, 0))


def fairness(args):
    policies = {
        "`coda --no-fair-users`": policy("coda", fair_users=False),
        "`coda`": policy("coda"),
    }
    rows = []
    for name, each in policies.items():
        cases = [Case(overload(seed), A100, each) for seed in range(args.seeds)]
        runs = results(real_sessions(args.trace), cases, with_one_heavy_user)
        groups = [*zip(*runs, strict=True)]
        shares = [fmean(100 * r.slo_attainment for r in group) for group in groups]
        rates = [fmean(r.rounds_per_hour for r in group) for group in groups]
        rows.append([name, *shares, *rates, max(r.longest_wait_s for run in runs for r in run)])
    shares = "The four within SLO, %", "The one, %"
    table(["", *shares, "The four's rounds an hour", "The one's", "Longest wait, s"], rows)


if __name__ == "__main__":
    experiments = {run.__name__: run for run in (presets, levers, fairness)}
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("experiments", nargs="*", default=list(experiments))
    parser.add_argument("--trace", type=Path, default=TRACE)
    parser.add_argument("--seeds", type=int, default=len(SEEDS))
    arguments = parser.parse_args()
    for experiment in arguments.experiments:
        experiments[experiment](arguments)

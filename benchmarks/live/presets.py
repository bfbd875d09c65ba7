"""The live load on the real engine: `python -m benchmarks.live.presets [EXPERIMENT]...`.

presets     one worker under `vllm`, `paper`, `coda` and vllm-router: 3 minutes for each seed
routing     two workers under `vllm`, `smetric` and `paper` (7 minutes)
simulator   the simulator's prediction beside three short live runs at three sizes (9 minutes)

Runs are kept in `$CODA_HOME/benchmarks` by their inputs. `--fresh` measures again.
"""

import argparse
import hashlib
from dataclasses import replace
from math import nan
from pathlib import Path
from statistics import mean

import msgspec

from benchmarks.live import live_load, program_router
from benchmarks.simulated.simulations import SEEDS, TRACE, real_sessions, results, table
from coda.bench.compare import compare
from coda.bench.metrics import Result
from coda.bench.verdict import verdict
from coda.settings import PRESETS, home

SHORT_RUN_S = 75
SIZES = (8, 14, live_load.AGENTS)
"""For the simulator: agents whose contexts fit in the engine, that just fill it, and that queue."""
FIGURES = {
    "Rounds per hour": lambda r: r.rounds_per_hour,
    "Output tokens/s": lambda r: r.output_tps,
    "SLO tokens/s": lambda r: r.slo_tps,
    "TTFT p50, s": lambda r: r.ttft_s.p50,
    "TTFT p95, s": lambda r: r.ttft_s.p95,
    "Longest wait, s": lambda r: r.longest_wait_s,
    "Between tokens p50, ms": lambda r: 1e3 * r.tbt_s.p50,
    "Reuse, %": lambda r: 100 * (r.reuse["total"] or nan),
    "From GPU, %": lambda r: 100 * (r.reuse["gpu"] or nan),
}


def loads(args, agents):
    """Full runs at the live load's own size, and a short one at any other."""
    if agents == live_load.AGENTS:
        seeds = range(args.seeds)
        return [replace(live_load.load(agents, s), duration_s=args.duration) for s in seeds]
    return [replace(live_load.load(agents), duration_s=min(args.duration, SHORT_RUN_S))]


def measure(args, preset, wanted, workers=1):
    """One server for all the runs that are not kept yet."""
    inputs = args.trace.name, preset, workers, live_load.ENGINE_FLAGS, live_load.SLO
    names = (hashlib.sha256(repr((inputs, load)).encode()).hexdigest()[:16] for load in wanted)
    paths = [home() / "benchmarks" / f"live-{name}.json" for name in names]
    missing = [run for run in zip(paths, wanted, strict=True) if args.fresh or not run[0].exists()]
    if missing:
        is_peer = preset == program_router.NAME
        with program_router.serving() if is_peer else live_load.serving(preset, workers) as server:
            live_load.compile_kernels(args.trace, server.url)
            for path, load in missing:
                result = live_load.replay(args.trace, server.url, load)
                if result.failed:
                    raise SystemExit(f"Requests failed under {preset}: {result.errors}")
                path.write_bytes(msgspec.json.encode(result))
    return [msgspec.json.decode(path.read_bytes(), type=Result) for path in paths]


def spread(values):
    def short(value):
        return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"

    span = f" ({short(min(values))} to {short(max(values))})" * (len(values) > 1)
    return short(mean(values)) + span


def task_times_s(runs):
    """For each side, its mean task time on each seed, over the tasks that all sides share."""
    seeds = zip(*runs.values(), strict=True)
    compared = [compare(dict(zip(runs, each, strict=True))) for each in seeds]
    return [[found.standings[name].task_s.mean for found in compared] for name in runs]


def show(runs):
    if len(runs) > 1:
        print(*verdict(runs), "", sep="\n")
    rows = [["Task time, s", *map(spread, task_times_s(runs))]]
    for name, figure in FIGURES.items():
        rows.append([name, *(spread([figure(r) for r in each]) for each in runs.values())])
    table(["", *(f"`{preset}`" for preset in runs)], rows)


def presets(args):
    names = args.policy or ("vllm", "paper", "coda", program_router.NAME)
    show({name: measure(args, name, loads(args, live_load.AGENTS)) for name in names})


def routing(args):
    names = args.policy or ("vllm", "smetric", "paper")
    wanted = loads(args, 2 * live_load.AGENTS)
    show({name: measure(args, name, wanted, workers=2) for name in names})


def simulator(args):
    from coda.sim.batch import Case
    from coda.sim.setups import find

    wanted = [
        replace(live_load.load(agents, seed), warmup_s=10, duration_s=40)
        for seed in range(args.seeds)
        for agents in SIZES
    ]
    shown, rows = ("Rounds per hour", "TTFT p50, s", "TTFT p95, s"), []
    for name in args.policy or ["vllm"]:
        live = measure(args, name, wanted)
        setup, policy = find(str(live_load.profile())), PRESETS[name].override(slo=live_load.SLO)
        cases = [Case(load, setup, policy, slo=live_load.SLO) for load in wanted]
        both = {"live": live, "simulated": results(real_sessions(args.trace), cases)}
        for size in SIZES:
            runs = {side: [r for r in each if r.load.agents == size] for side, each in both.items()}
            pairs = [[[*map(FIGURES[label], each)] for each in runs.values()] for label in shown]
            rows.append([f"`{name}`", size])
            for real, predicted in (task_times_s(runs), *pairs):
                rows[-1] += [spread(real), f"{mean(predicted) / mean(real) - 1:+.0%}"]
    labels = (cell for label in ("Task time, s", *shown) for cell in (label, "Simulated"))
    table(["Preset", "Agents", *labels], rows)


if __name__ == "__main__":
    experiments = {run.__name__: run for run in (presets, routing, simulator)}
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("experiments", nargs="*", default=["presets"])
    parser.add_argument("--trace", type=Path, default=TRACE)
    parser.add_argument("--policy", action="append")
    parser.add_argument("--seeds", type=int, default=len(SEEDS))
    parser.add_argument("--duration", type=int, default=live_load.load().duration_s)
    parser.add_argument("--fresh", action="store_true")
    arguments = parser.parse_args()
    for experiment in arguments.experiments:
        experiments[experiment](arguments)

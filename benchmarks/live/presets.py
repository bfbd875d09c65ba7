"""The live load on the real engine: `python -m benchmarks.live.presets [EXPERIMENT]...`.

presets     one worker under `vllm`, `paper`, `coda` and vllm-router: 3 minutes for each seed
routing     two workers under `vllm`, `smetric` and `paper` (7 minutes)
simulator   the simulator's prediction beside live runs, at three sizes (9 minutes more)

Runs are kept in `$CODA_HOME/benchmarks` by their inputs. `--fresh` measures again.
"""

import argparse
import hashlib
import json
from dataclasses import replace
from math import nan
from pathlib import Path
from statistics import mean

from benchmarks.live import live_load, program_router
from benchmarks.simulated.simulations import SEEDS, TRACE, real_sessions, results, table
from coda.settings import PRESETS, home

SHORT_RUN_S = 75
SIZES = (12, live_load.AGENTS, 28)
FIGURES = {
    "Requests": lambda r: r["requests"],
    "Output tokens/s": lambda r: r["output_tps"],
    "SLO tokens/s": lambda r: r["slo_tps"],
    "TTFT p50, s": lambda r: r["ttft_s"]["p50"],
    "TTFT p95, s": lambda r: r["ttft_s"]["p95"],
    "Longest wait, s": lambda r: r["longest_wait_s"],
    "Between tokens p50, ms": lambda r: 1e3 * r["tbt_s"]["p50"],
    "Reuse, %": lambda r: 100 * (r["reuse"]["total"] or nan),
    "From GPU, %": lambda r: 100 * (r["reuse"]["gpu"] or nan),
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
            for path, load in missing:
                result = live_load.replay(args.trace, server.url, load)
                if result["failed"]:
                    raise SystemExit(f"Requests failed under {preset}: {result['errors']}")
                path.write_text(json.dumps(result))
    return [json.loads(path.read_text()) for path in paths]


def spread(values):
    def short(value):
        return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"

    span = f" ({short(min(values))} to {short(max(values))})" * (len(values) > 1)
    return short(mean(values)) + span


def compare(runs):
    rows = [
        [name, *(spread([figure(r) for r in each]) for each in runs.values())]
        for name, figure in FIGURES.items()
    ]
    table(["", *(f"`{preset}`" for preset in runs)], rows)


def presets(args):
    names = args.policy or ("vllm", "paper", "coda", program_router.NAME)
    compare({name: measure(args, name, loads(args, live_load.AGENTS)) for name in names})


def routing(args):
    names = args.policy or ("vllm", "smetric", "paper")
    compare(
        {name: measure(args, name, loads(args, 2 * live_load.AGENTS), workers=2) for name in names}
    )


def simulator(args):
    from dataclasses import asdict

    from coda.sim.batch import Case
    from coda.sim.setups import find

    names, wanted = args.policy or ("vllm", "paper"), [x for n in SIZES for x in loads(args, n)]
    live = [run for name in names for run in measure(args, name, wanted)]
    setup = find(str(live_load.profile()))
    cases = [
        Case(load, setup, PRESETS[name].override(slo=live_load.SLO), slo=live_load.SLO)
        for name in names
        for load in wanted
    ]
    simulated = [asdict(result) for result in results(real_sessions(args.trace), cases)]
    shown, rows = ("Output tokens/s", "TTFT p50, s", "TTFT p95, s"), []
    for name in names:
        for size in SIZES:
            runs = [
                pair
                for case, *pair in zip(cases, live, simulated, strict=True)
                if (case.policy.admission, case.load.agents) == (PRESETS[name].admission, size)
            ]
            rows.append([f"`{name}`", size])
            for figure in map(FIGURES.get, shown):
                real, predicted = ([figure(pair[i]) for pair in runs] for i in (0, 1))
                error = mean(predicted) / mean(real) - 1
                rows[-1] += [spread(real), f"{spread([mean(predicted)])} ({error:+.0%})"]
    table(["Preset", "Agents", *(x for name in shown for x in (name, "simulated"))], rows)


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

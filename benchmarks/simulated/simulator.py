"""The simulator's own speed and memory, and how its time grows. Nothing is cached.

python -m benchmarks.simulated.simulator
"""

import resource

from benchmarks.simulated.simulations import real_sessions, reference, table
from coda.settings import PRESETS
from coda.sim.batch import Case, import_engine, simulate
from coda.sim.setups import named


def run(agents, num_workers=1, **changes):
    load = reference(agents * num_workers, **changes)
    case = Case(load, named("a100-qwen3-30b"), PRESETS["coda"], num_workers)
    return simulate(real_sessions(), case)


def main():
    import_engine()
    loads = {agents: run(agents) for agents in (8, 16, 24)}
    table(
        ["Agents", "Seconds", "Times real time"],
        [[agents, r.wall_s, r.load.end_s / r.wall_s] for agents, r in loads.items()],
    )
    print(f"Peak memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20:.2f} GiB\n")

    short = {"warmup_s": 0, "duration_s": loads[8].load.end_s / 10}
    base_s = sum(run(8, seed=seed, **short).wall_s for seed in range(3)) / 3
    table(
        ["Ten times the", "Times the time"],
        [["duration", loads[8].wall_s / base_s], ["workers", run(8, 10, **short).wall_s / base_s]],
    )


if __name__ == "__main__":
    main()

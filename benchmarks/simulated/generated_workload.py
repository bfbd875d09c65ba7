"""The generated workload beside the real one: their shapes, and simulated throughput.

    python -m benchmarks.simulated.generated_workload

One A100 worker under the reference load, with Coda's preset.
"""

import numpy as np

from benchmarks.simulated.simulations import SEEDS, real_sessions, reference, results
from coda.settings import PRESETS
from coda.sim.batch import Case
from coda.sim.setups import named
from coda.traces.generate import generate
from coda.traces.stats import describe

AGENTS = (8, 16)


def main():
    setup = named("a100-qwen3-30b")
    for label, sessions in (("real", real_sessions()), ("generated", generate())):
        shape = describe(sessions).distributions
        print(label)
        for name in ("input_tokens", "output_tokens", "gap_s"):
            print(f"  {name}: p50 {shape[name].p50:,.2f}, p90 {shape[name].p90:,.2f}")
        for agents in AGENTS:
            cases = [
                Case(reference(agents, seed), setup, PRESETS["coda"], num_workers=1)
                for seed in SEEDS
            ]
            tps = [result.output_tps for result in results(sessions, cases)]
            print(
                f"  {agents} agents: {np.mean(tps):.0f} simulated tokens/s "
                f"({min(tps):.0f} to {max(tps):.0f})",
                flush=True,
            )


if __name__ == "__main__":
    main()

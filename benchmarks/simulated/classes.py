"""People beside background agents on one worker: `python -m benchmarks.simulated.classes`.

Six interactive agents replay the same tasks with the worker to themselves, and then beside thirty
background agents: without classes, with vLLM's own priority scheduling, and at each share of time.
It fails if, at the default share, their tasks take over 1.5 times as long as alone, or if the total
output is under 85% of that without classes.
"""

import argparse
from dataclasses import replace
from statistics import mean
from unittest.mock import patch

from benchmarks.simulated.simulations import REFERENCE, real_sessions, reference, results, table
from coda import wire
from coda.bench.compare import compare
from coda.settings import PRESETS, Admission
from coda.sim import DEFAULT_SETUP, setups
from coda.sim.batch import Case, simulate

PEOPLE, JOBS = 6, 30
MAX_SLOWDOWN, MIN_OUTPUT = 1.5, 0.85
CODA = PRESETS["coda"]
BY_PRIORITY = CODA.override(classes=False, admission=Admission.FIFO)
"""vLLM orders the queue by itself. Drafts, tiers and eviction are as in the other rows."""
ALONE, NO_CLASSES, PRIORITY = "People alone", "No classes", "vLLM's priority scheduling"


def share_name(share):
    return f"`--background-share {share:g}`"


def run(sessions, case):
    if case.policy != BY_PRIORITY:
        return simulate(sessions, case)
    from coda.engine.virtual.worker import VirtualWorker

    class ByPriority(VirtualWorker):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, by_priority=True, **kwargs)

        def request(self, job):
            request = super().request(job)
            request.priority = int(wire.is_background(job.session))
            return request

    with patch("coda.sim.run.VirtualWorker", ByPriority):
        return simulate(sessions, case)


def report(runs):
    """Prints the table. Returns each arrangement's slowdown of people's tasks, and its output."""
    people = {n: [r.classes.get(wire.INTERACTIVE, r) for r in each] for n, each in runs.items()}
    output = {name: mean(r.output_tps for r in each) for name, each in runs.items()}
    rows, figures = [], {}
    for name, each in runs.items():
        # In pairs, or the slowest arrangement would cut every comparison to the tasks it reached.
        alone, own = compare({"alone": people[ALONE], "own": people[name]}).standings.values()
        slowdown, share = own.task_s.mean / alone.task_s.mean, output[name] / output[NO_CLASSES]
        figures[name] = slowdown, share
        jobs = [r.classes[wire.BACKGROUND] for r in each if r.classes]
        first_token_s = mean(r.ttft_s.mean for r in people[name])
        rows.append([name, f"{slowdown:.2f}", first_token_s, output[name], f"{share:.0%}"])
        rows[-1].append(mean(r.output_tps for r in jobs) if jobs else "")
        rows[-1].append(max(r.longest_wait_s for r in jobs) if jobs else "")
    header = ["", "People's task time, times alone", "Their first token, s", "Output, tokens/s"]
    header += ["Of that without classes", "Background output, tokens/s", "Its longest wait, s"]
    table(header, rows)
    return figures


def main():
    default = CODA.background.share
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("--setup", default=DEFAULT_SETUP)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--duration", type=float, default=REFERENCE.duration_s)
    parser.add_argument("--shares", type=float, nargs="+", default=[0.1, default, 0.5, 1])
    args = parser.parse_args()
    policies = {ALONE: CODA, NO_CLASSES: CODA.override(classes=False), PRIORITY: BY_PRIORITY}
    for share in sorted({*args.shares, default}):
        policies[share_name(share)] = CODA.override(background_share=share)
    loads = [reference(PEOPLE, seed, duration_s=args.duration) for seed in range(args.seeds)]
    setup, runs = setups.find(args.setup), {}
    for name, policy in policies.items():
        mixed = (replace(load, background_agents=JOBS * (name != ALONE)) for load in loads)
        runs[name] = results(real_sessions(), [Case(load, setup, policy) for load in mixed], run)
    slowdown, output = report(runs)[share_name(default)]
    if slowdown > MAX_SLOWDOWN or output < MIN_OUTPUT:
        raise SystemExit(f"At the default share: {slowdown:.2f} times alone, {output:.0%} output.")


if __name__ == "__main__":
    main()

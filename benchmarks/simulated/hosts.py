"""Eight hosts, with and without the remote tier: `python -m benchmarks.simulated.hosts [NAME]...`.

capacity   one host's capacity, and the fleet at 95% of eight times that
restart    the fleet at 80% of eight times that, while one worker after another restarts
hosts      the same, with a whole host's workers restarting at once

A run of the fleet takes about as long as it simulates, so the runs are short.
"""

import argparse
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean

from benchmarks.simulated.host_runs import with_moves
from benchmarks.simulated.policies import A100, policy
from benchmarks.simulated.simulations import TRACE, real_sessions, reference, results, table
from coda.sim.batch import Case
from coda.sim.capacity import TARGET, largest

PER_HOST, LINKS_GBIT = 4, (None, 25, 200)
EXPERIMENTS = {"capacity": (0.95, 0), "restart": (0.8, 1), "hosts": (0.8, PER_HOST)}
"""The share of the capacity, and the workers that restart at once."""


@dataclass(frozen=True, slots=True)
class FleetCase(Case):
    restarting: int = 0
    boot_s: float = 30


def case(args, agents, hosts=1, seed=0, **more):
    load = reference(agents, seed, warmup_s=args.warmup, duration_s=args.duration)
    return FleetCase(load, A100, policy("coda"), PER_HOST * hosts, num_hosts=hosts, **more)


def one_host(args):
    """The most agents at which 90% of requests meet the SLO, as the mean over the seeds."""
    rows = []

    def holds(agents):
        cases = [case(args, agents, seed=seed) for seed in range(args.seeds)]
        shares = [run.slo_attainment for run in results(real_sessions(args.trace), cases)]
        rows.append([agents, 100 * fmean(shares), ", ".join(f"{100 * s:.1f}" for s in shares)])
        return fmean(shares) >= TARGET

    capacity = largest(holds, args.guess, 1000)
    table(["Agents on one host", "Within SLO, %", "By seed"], sorted(rows))
    return capacity


def fleet(args, capacity, share, restarting):
    agents = round(share * args.hosts * capacity)
    plain = case(args, agents, args.hosts, restarting=restarting)
    cases = [replace(plain, link_gbit=link or None) for link in args.links]
    runs = results(real_sessions(args.trace), cases, with_moves)
    print(f"{agents} agents on {args.hosts} hosts, with {restarting} restarting at a time:\n")
    table(
        ["Link", *runs[0]],
        [
            [f"{link:g} Gbit/s" if link else "No remote tier", *run.values()]
            for link, run in zip(args.links, runs, strict=True)
        ],
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("experiments", nargs="*", metavar="EXPERIMENT", default=[*EXPERIMENTS])
    parser.add_argument("--trace", type=Path, default=TRACE)
    parser.add_argument("--hosts", type=int, default=8)
    parser.add_argument("--links", type=float, nargs="*", default=LINKS_GBIT, help="0 for none")
    parser.add_argument("--warmup", type=float, default=120)
    parser.add_argument("--duration", type=float, default=150)
    parser.add_argument("--seeds", type=int, default=2, help="for one host's capacity")
    parser.add_argument("--guess", type=int, default=92, help="of one host's capacity")
    parser.add_argument("--capacity", type=int, help="of one host, to skip the search")
    arguments = parser.parse_args()
    found = arguments.capacity or one_host(arguments)
    for name in arguments.experiments:
        fleet(arguments, found, *EXPERIMENTS[name])

"""People beside background agents on the CPU engine: `python -m benchmarks.live.classes`.

The arrangements of `benchmarks.simulated.classes` at one share, under the live load. They
take turns on one worker, which is called directly because the gateway removes `priority`. It fails
unless people's tasks are fastest alone, then with classes, then by priority, then without classes.
"""

import argparse
import asyncio
import subprocess
from dataclasses import replace
from unittest.mock import patch

from benchmarks.live import live_load
from benchmarks.simulated import classes
from benchmarks.simulated.classes import ALONE, JOBS, NO_CLASSES, PEOPLE, PRIORITY
from benchmarks.simulated.simulations import TRACE, real_sessions
from coda import wire
from coda.bench import live
from coda.bench.client import Client
from testkit.servers import CODA, running

ADMIN_KEY = "benchmark"


def client_for(name):
    class Relabelling(Client):
        async def _attempt(self, request, headers, *args):
            if name in (NO_CLASSES, PRIORITY) and wire.CLASS_HEADER in headers:
                headers = {key: v for key, v in headers.items() if key != wire.CLASS_HEADER}
                request = request | {"priority": int(name == PRIORITY)}
            return await super()._attempt(request, headers, *args)

    return Relabelling


def main():
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("--duration", type=float, default=120, help="Of each arrangement.")
    parser.add_argument("--warmup", type=float, default=15)
    parser.add_argument("--share", type=float, default=classes.CODA.background.share)
    args = parser.parse_args()
    with_classes = classes.share_name(args.share)
    people = replace(live_load.load(PEOPLE), duration_s=args.duration, warmup_s=args.warmup)
    flags = [*live_load.ENGINE_FLAGS, *live_load.SLO_FLAGS, "--scheduling-policy=priority"]
    flags += [f"--dram={live_load.DRAM_BYTES}", f"--profile={live_load.profile()}"]
    flags += [f"--background-share={args.share}"]
    environment, runs = live_load.ENVIRONMENT | {wire.ADMIN_KEY_VARIABLE: ADMIN_KEY}, {}
    with running(*CODA, "worker", live_load.model(), *flags, env=environment) as worker:
        live_load.compile_kernels(TRACE, worker.url)
        for name in (ALONE, with_classes, NO_CLASSES, PRIORITY):
            if name == PRIORITY:  # vLLM's own order, with the drafts left on.
                switch = [*CODA, "switch", worker.url, "vllm-tuned"]
                subprocess.run(switch, env=environment, check=True, stdout=2)
            load = replace(people, background_agents=JOBS * (name != ALONE))
            with patch.object(live, "Client", client_for(name)):
                replay = live.run_bench(real_sessions(), load, live_load.SLO, url=worker.url)
                result = asyncio.run(replay)
            if result.failed:
                raise SystemExit(f"Requests failed in {name!r}: {result.errors}")
            runs[name] = [result]
    figures = classes.report(runs)
    if sorted(figures, key=figures.get) != [ALONE, with_classes, PRIORITY, NO_CLASSES]:
        raise SystemExit("The arrangements rank otherwise than in the simulator.")


if __name__ == "__main__":
    main()

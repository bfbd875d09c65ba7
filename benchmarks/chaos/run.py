"""Kills and freezes two real engines under `coda serve`, fills their disk, and judges the result.

    python -m benchmarks.chaos.run                  # 20 minutes of faults
    python -m benchmarks.chaos.run --faults freeze-core kill-front --no-timing

One worker is down at a time, so that a request always has somewhere to go. The run has Linux
namespaces of its own (`unshare`): it needs no root for its small disk, it sees and signals only
its own processes, and whatever is in its `/dev/shm` is its own. It exits with 1 if a verdict fails.
"""

import argparse
import asyncio
import itertools
import os
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

import aiohttp
import psutil

from benchmarks.chaos import faults
from benchmarks.chaos.clients import MODEL, Agents, Manner
from benchmarks.chaos.faults import KILLS, Fault, metric
from benchmarks.chaos.reference import Reference
from benchmarks.chaos.verdicts import Observations, judge, judge_timing
from testkit import tiny_model
from testkit.ray_nodes import alive
from testkit.servers import CODA, running

NAMESPACES = ("unshare", "--map-root-user", "--pid", "--fork", "--mount-proc", "--kill-child")
NUM_AGENTS = 5
BURST_REQUESTS = 12
"""Sent just before each fault, so that it finds some requests running and others queued."""
DISK_SIZE = "16m"
SERVE_FLAGS = (
    *("--workers=2", "--dram=8MiB", "--disk-size=1GiB", f"--served-model-name={MODEL}"),
    *("--block-size=32", "--max-model-len=2048", "--max-num-seqs=3"),
    f"--kv-cache-memory-bytes={3072 * tiny_model.kv_bytes_per_token()}",
)


class Run:
    def __init__(self, http: aiohttp.ClientSession, server: psutil.Process, seed: int) -> None:
        self._http, self._server, self._seed = http, server, seed
        self._agents = Agents(http, seed)
        self.seen = Observations(exchanges=self._agents.exchanges)

    async def drive(self, plan: Iterable[Fault], duration_s: float, disk: Path) -> None:
        is_over, disk_is_left_alone = asyncio.Event(), asyncio.Event()
        async with asyncio.TaskGroup() as tasks:
            for _ in range(NUM_AGENTS):
                tasks.create_task(self._agents.work_until(is_over))
            squeezing = tasks.create_task(self._squeeze(disk, disk_is_left_alone))
            await self._strike(plan, duration_s, tasks)
            disk_is_left_alone.set()
            await squeezing
            await self._note_disk_reads()
            is_over.set()
        self.seen.num_moved = await metric(self._http, "coda_gateway_retries_total")
        for _ in range(100):  # The workers may still be ending requests whose clients hung up.
            names = "coda_gateway_open_requests", "coda_gateway_worker_load"
            self.seen.num_open_at_end = sum([await metric(self._http, name) for name in names])
            if not self.seen.num_open_at_end:
                break
            await asyncio.sleep(0.2)

    async def _strike(
        self, plan: Iterable[Fault], duration_s: float, tasks: asyncio.TaskGroup
    ) -> None:
        rng, began = random.Random(f"moments {self._seed}"), time.monotonic()
        urls = list(faults.fronts(self._server))
        for fault in plan:
            await asyncio.sleep(rng.uniform(3, 8))
            if time.monotonic() - began > duration_s:
                return
            await self._note_disk_reads()
            for manner in [Manner.PLAIN] * BURST_REQUESTS + [*Manner]:
                tasks.create_task(self._agents.play_round(manner, max_tokens=128))
            await asyncio.sleep(rng.uniform(0.2, 1))
            at_s = time.monotonic() - began
            outage = await faults.strike(self._http, self._server, rng.choice(urls), fault, at_s)
            self.seen.outages.append(outage)
            if outage.back_s is None:
                return
            times = f"replaced after {outage.replaced_s:4.1f} s, back after {outage.back_s:5.1f} s"
            print(f"{at_s:6.0f} s  {fault:<22} {times}", flush=True)

    async def _squeeze(self, disk: Path, is_over: asyncio.Event) -> None:
        rng = random.Random(f"disk {self._seed}")
        for turn in itertools.count():
            for _ in range(rng.randint(40, 90) if turn else 15):
                if turn and is_over.is_set():
                    return
                await asyncio.sleep(1)
            self.seen.squeezes.append(await faults.squeeze(disk, rng.uniform(10, 25)))

    async def _note_disk_reads(self) -> None:
        """Asked before each fault, because a worker's counters end with it."""
        name = "vllm:prompt_tokens_cached_by_source_total"
        self.seen.has_read_disk |= await metric(self._http, name, source="disk") > 0


def observe(folder: Path, plan: Iterable[Fault], duration_s: float, seed: int) -> Observations:
    (disk := folder / "disk").mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "tmpfs", "/dev/shm"], check=True)
    subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={DISK_SIZE}", "tmpfs", disk], check=True)
    command = *CODA, "serve", folder / "model", f"--disk={disk}", *SERVE_FLAGS

    async def drive() -> Observations:
        connector = aiohttp.TCPConnector(limit=0, force_close=True)
        async with aiohttp.ClientSession(server.url, connector=connector) as http:
            run = Run(http, psutil.Process(server.process.pid), seed)
            await run.drive(plan, duration_s, disk)
        return run.seen

    with running(*command, env=os.environ | {"CODA_HOME": str(folder)}) as server:
        print(f"Both workers served after {server.start_s:.1f} s. Logs: {folder}", flush=True)
        try:
            seen = asyncio.run(drive())
        finally:
            (folder / "logs/serve.log").write_text(server.output())
    seen.start_s = server.start_s
    others = alive(process for process in psutil.process_iter() if process.pid != os.getpid())
    seen.leftovers = [*map(str, others), *map(str, Path("/dev/shm").iterdir())]
    return seen


def report(seen: Observations, verdicts: dict[str, list[str]]) -> None:
    outcomes = Counter(
        "answered" if e.is_answered else "hung up" if e.cut_by == "client" else "failed"
        for e in seen.exchanges
    )
    num_kills = sum(outage.fault in KILLS for outage in seen.outages)
    print(
        f"\n{num_kills} kills, {len(seen.outages) - num_kills} freezes, and "
        f"{len(seen.squeezes)} spells of a full disk.\n"
        f"{len(seen.exchanges):,} requests: {outcomes['answered']:,} answered, "
        f"{outcomes['hung up']:,} given up by their clients, {outcomes['failed']:,} ended in an "
        f"error. {seen.num_moved:,.0f} moved to the other worker.\n"
        f"{sum(len(e.answer) for e in seen.exchanges):,} tokens were checked. The first start took "
        f"{seen.start_s:.1f} s, and the longest outage "
        f"{max((o.back_s or 0 for o in seen.outages), default=0):.1f} s.\n"
    )
    for name, objections in verdicts.items():
        print(f"{'FAILED' if objections else 'ok':<7}{name}")
        for objection in objections[:10]:
            print(f"         {objection}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--duration", type=float, default=1200, help="seconds of faults")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--faults", nargs="+", type=Fault, choices=Fault, help="only these")
    parser.add_argument("--no-timing", action="store_true", help="for a busy machine")
    parser.add_argument("--folder", type=Path, help="an empty one, for the model and the logs")
    flags = parser.parse_args()
    folder = flags.folder or Path(tempfile.mkdtemp(prefix="coda-chaos-"))
    reference = Reference(tiny_model.write(folder / "model"))
    plan = flags.faults or faults.shuffled_faults(random.Random(flags.seed))
    seen = observe(folder, plan, flags.duration, flags.seed)
    verdicts = judge(seen, reference)
    if not flags.no_timing:
        verdicts |= judge_timing(seen, 0 if flags.faults else flags.duration)
    report(seen, verdicts)
    sys.exit(any(verdicts.values()))


if __name__ == "__main__":
    if sys.argv[1:2] != ["--in-namespaces"]:
        command = [sys.executable, "-m", "benchmarks.chaos.run", "--in-namespaces", *sys.argv[1:]]
        os.execvp(NAMESPACES[0], [*NAMESPACES, *command])
    del sys.argv[1]
    main()

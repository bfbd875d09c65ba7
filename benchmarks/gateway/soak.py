"""The real gateway under load, while its workers fail as the real engine does and clients hang up.

    python -m benchmarks.gateway.soak [--minutes 30] [--workers 64] [--sessions 2000] [--seed 0]

Exits with 1 unless every request got exactly one answer or a retryable error, every gauge returned
to zero, and memory stayed flat. The seed fixes each session's requests and the order of faults.
It needs an otherwise idle machine.
"""

import argparse
import asyncio
import contextlib
import itertools
import json
import random
import resource
import signal
import subprocess
import sys
import time
from collections import Counter
from math import inf
from pathlib import Path

import aiohttp
import psutil
import uvloop
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.gateway import soak_worker
from benchmarks.gateway.soak_checks import MAX_GROWTH_MB, judge, memory_mb
from coda.gateway.history.ledger import MAX_AMENDABLE
from testkit import faults
from testkit.servers import CODA, Server, running

ROOT = Path(__file__).parents[2]
FAULTS = tuple(faults.recording())
STALL_TIMEOUT_S = 20
HANG_UP_SHARE = 0.05
STREAM_SHARE = 0.9
MAX_PROMPT_BYTES = 60_000
MAX_OUTAGE_S = 30
"""Past the 20 s after which the gateway gives up on a frozen worker's requests."""
DEADLINE_S = 90
"""A request that meets two outages in a row has still ended by then."""
MAX_REFUSED_SHARE = 0.05
"""A request is refused only if two workers in a row fail it."""
OUTCOMES = ("answered", "refused", "broken", "hung up")
GAUGES = (
    "open_requests",
    "buffered_bytes",
    "buffered_answer_bytes",
    "worker_load",
    "longest_wait_seconds",
)


class MockWorker:
    def __init__(self) -> None:
        self._reservation = soak_worker.reserve()
        self.port = self._reservation.getsockname()[1]
        self.sound_since = 0.0
        self.start()

    def start(self) -> None:
        command = [sys.executable, "-m", soak_worker.__name__, str(self.port)]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, bufsize=0, cwd=ROOT)

    def kill(self) -> None:
        self._process.kill()
        self._process.stdin.close()
        self._process.wait()

    def close(self) -> None:
        self.kill()
        self._reservation.close()

    def begin(self, fault: str) -> None:
        if fault == "front end frozen":
            self._process.send_signal(signal.SIGSTOP)
        elif fault == "front end killed":
            self.kill()
        else:
            self._process.stdin.write(f"{fault}\n".encode())

    async def suffer(self, fault: str, outage_s: float) -> None:
        self.sound_since = inf
        self.begin(fault)
        await asyncio.sleep(outage_s)
        if faults.route_ending(fault, "/health") == "refused":
            self.kill()
            self.start()
        else:
            self._process.send_signal(signal.SIGCONT)
            self._process.stdin.write(b"\n")
        self.sound_since = time.monotonic() + 1  # The gateway may be giving up on it just now.


class Soak:
    def __init__(self, options, gateway: Server, workers: list[MockWorker], client) -> None:
        self.options, self.gateway, self.client = options, gateway, client
        self.workers = {worker.port: worker for worker in workers}
        self.process = psutil.Process(gateway.process.pid)
        self.outcomes, self.faults, self.rss_mb = Counter(), Counter(), []
        self.nonces = itertools.count()
        self.ends_at, self.longest_s = inf, 0.0

    async def run(self) -> list[str]:
        """Returns what went wrong."""
        if problems := await self.settle():
            return problems
        self.say("Warming up")
        await asyncio.gather(*map(self.warm_up, range(64)))
        if self.outcomes.keys() != {"answered"}:
            return [f"with no fault at all, requests ended as {dict(self.outcomes)}"]
        self.outcomes.clear()
        self.ends_at = time.monotonic() + 60 * self.options.minutes
        sessions = map(self.session, range(self.options.sessions))
        await asyncio.gather(self.cause_faults(), self.watch(), *sessions)
        self.say("Settling")
        return [*await self.settle(), *await self.check()]

    def say(self, what: str) -> None:
        mb, cpu = self.process.memory_info().rss / 1e6, self.process.cpu_percent()
        counts = f"{self.outcomes.total():,} requests; the gateway has {mb:.1f} MB, {cpu:.0f}% CPU"
        print(f"{time.strftime('%X')} {what}: {counts}", file=sys.stderr, flush=True)

    @property
    def left_s(self) -> float:
        return self.ends_at - time.monotonic()

    async def warm_up(self, number: int) -> None:
        """Fill the gateway's history in memory, so that any later growth is a leak."""
        rng = random.Random(f"{self.options.seed} warm-up {number}")
        while self.outcomes.total() < MAX_AMENDABLE:
            size = MAX_PROMPT_BYTES if self.outcomes.total() < 500 else 100
            await self.request(rng.randrange(self.options.sessions), size, False, (1, 0, 0))

    async def session(self, number: int) -> None:
        rng = random.Random(f"{self.options.seed} session {number}")
        while (gap_s := rng.expovariate(1 / self.options.gap)) < self.left_s:
            await asyncio.sleep(gap_s)
            script = rng.randint(1, 30), rng.randint(0, 1000), rng.randint(20, 80)
            size, is_stream = rng.randint(1000, MAX_PROMPT_BYTES), rng.random() < STREAM_SHARE
            patience_s = rng.uniform(0, 1) if rng.random() < HANG_UP_SHARE else DEADLINE_S
            await self.request(number, size, is_stream, script, patience_s)

    async def request(self, session, size, is_stream, script, patience_s=DEADLINE_S) -> None:
        nonce, sent_at = next(self.nonces), time.monotonic()
        messages = [{"role": "user", "content": "x" * size}]
        body = {"model": "mock", "stream": is_stream, "tools": [{}], "messages": messages}
        headers = {
            "X-Session-ID": str(session),
            "X-Request-Id": ":".join(map(str, (nonce, *script))),
        }
        try:
            async with (
                asyncio.timeout(patience_s),
                self.client.post("/v1/chat/completions", json=body, headers=headers) as response,
            ):
                answer = await response.read()
        except TimeoutError:
            outcome = "hung up" if patience_s < DEADLINE_S else "never ended"
        except aiohttp.ClientError as error:
            outcome = f"lost to {type(error).__name__}"
        else:

            def was_hit(port: int) -> bool:
                return self.workers[port].sound_since > sent_at

            outcome = judge(response.status, answer, nonce, script[0], was_hit)
        self.outcomes[outcome] += 1
        self.longest_s = max(self.longest_s, time.monotonic() - sent_at)

    async def cause_faults(self) -> None:
        """Workers take turns, so that about a tenth of them is out at any time."""
        rng, workers = random.Random(f"{self.options.seed} faults"), list(self.workers.values())
        rng.shuffle(workers)
        max_outage_s = min(MAX_OUTAGE_S, self.left_s / 4)
        plan = zip(itertools.cycle(workers), itertools.cycle(FAULTS))
        async with asyncio.TaskGroup() as outages:
            while self.left_s > max_outage_s:
                worker, fault = next(plan)
                self.faults[fault] += 1
                is_instant_restart = fault == "front end killed" and rng.random() < 0.5
                outage_s = 0 if is_instant_restart else rng.uniform(0.1, 1) * max_outage_s
                outages.create_task(worker.suffer(fault, outage_s))
                await asyncio.sleep(rng.uniform(2, 5) * max_outage_s / len(workers))

    async def watch(self) -> None:
        """As an operator's browser and Prometheus would."""
        interval_s = min(self.left_s / 30, 2)
        for tick in itertools.count():
            if self.left_s <= 0:
                return
            self.rss_mb.append(self.process.memory_info().rss / 1e6)
            async with self.client.get("/dashboard/state", raise_for_status=True) as response:
                await response.read()
            if tick % 8 == 0:
                self.say(f"{self.left_s / 60:.1f} minutes left")
                await self.metrics()
            await asyncio.sleep(interval_s)

    async def metrics(self) -> Counter:
        async with self.client.get("/metrics", raise_for_status=True) as response:
            families = text_string_to_metric_families(await response.text())
        totals = Counter()
        for sample in (sample for family in families for sample in family.samples):
            totals[sample.name.removeprefix("coda_gateway_")] += sample.value
        return totals

    async def settle(self) -> list[str]:
        """`worker_load` includes the requests that the workers themselves report."""
        wanted = {"worker_up": len(self.workers), **dict.fromkeys(GAUGES, 0)}
        deadline = time.monotonic() + DEADLINE_S
        while True:
            totals = await self.metrics()
            found = {name: totals.get(name) for name in wanted}
            if found == wanted or time.monotonic() > deadline:
                return [
                    f"{name} is {n}, not {wanted[name]}"
                    for name, n in found.items() - wanted.items()
                ]
            await asyncio.sleep(0.5)

    async def check(self) -> list[str]:
        outcomes, totals = self.outcomes, await self.metrics()
        problems = [f"{n} requests {what}" for what, n in outcomes.items() if what not in OUTCOMES]
        if outcomes["refused"] > MAX_REFUSED_SHARE * outcomes.total():
            problems.append(f"over {MAX_REFUSED_SHARE:.0%} of the requests were refused")
        num_sent = next(self.nonces)
        for name in ("requests_total", "slo_requests_total"):
            if not num_sent - outcomes["hung up"] <= totals[name] <= num_sent:
                problems.append(f"{name} is {totals[name]:.0f} after {num_sent} requests")
        if " failed with " in (log := self.gateway.output()) or "Traceback" in log:
            problems.append(f"the gateway logged an exception:\n{log[-4000:]}")
        early_mb, late_mb = memory_mb(self.rss_mb)
        if late_mb - early_mb > self.options.max_growth:
            problems.append(f"memory grew by {late_mb - early_mb:.1f} MB")
        figures = {
            "requests": outcomes.total(),
            **outcomes,
            "retried": int(totals["retries_total"]),
            "longest_s": round(self.longest_s, 1),
            **self.faults,
            "early_mb": round(early_mb, 1),
            "late_mb": round(late_mb, 1),
            "peak_mb": round(max(self.rss_mb), 1),
        }
        print(json.dumps(figures))
        return problems


async def _soak(options, gateway: Server, workers: list[MockWorker]) -> list[str]:
    connector, no_limit = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout()
    async with aiohttp.ClientSession(gateway.url, connector=connector, timeout=no_limit) as client:
        return await Soak(options, gateway, workers, client).run()


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--minutes", type=float, default=30)
    parser.add_argument("--workers", type=int, default=64)
    parser.add_argument("--sessions", type=int, default=2000)
    parser.add_argument("--gap", type=float, default=20, help="mean seconds between two rounds")
    parser.add_argument("--max-growth", type=float, default=MAX_GROWTH_MB, help="in MB")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args(arguments)
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 16384)), hard))
    with contextlib.ExitStack() as stack:
        workers = [
            stack.enter_context(contextlib.closing(MockWorker())) for _ in range(options.workers)
        ]
        flags = [f"--worker=http://127.0.0.1:{worker.port}" for worker in workers]
        flags.append(f"--stall-timeout={STALL_TIMEOUT_S}")
        gateway = stack.enter_context(running(*CODA, "gateway", "--history-size=1MiB", *flags))
        problems = uvloop.run(_soak(options, gateway, workers))
    print(*(f"FAILED: {problem}" for problem in problems) if problems else ["Passed."], sep="\n")
    return int(bool(problems))


if __name__ == "__main__":
    sys.exit(main())

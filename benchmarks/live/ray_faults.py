"""The live load on real workers on a Ray cluster of two nodes, one of which is killed.

    python -m benchmarks.live.ray_faults

It fails unless every request is answered or gets an error that a client would retry, none hangs,
and the worker serves again once there is a new node. The client here retries nothing.
"""

import argparse
import asyncio
import json
import secrets
import sys
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

import aiohttp
import psutil
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.live import live_load
from benchmarks.simulated.simulations import TRACE, real_sessions
from coda import wire
from coda.bench.client import RETRIED_STATUSES
from coda.bench.prompts import Context
from coda.bench.workload import Agent, Workload
from coda.fleet import FLEET_PATH
from testkit import ray_nodes
from testkit.servers import CODA, START_TIMEOUT_S, Server, running

ANSWERED, RETRYABLE = "answered", "retryable error"
HANG_S = 240
"""A request has hung after this long without a token."""
DRAM_BYTES = 2 * live_load.DRAM_BYTES
_SERVER_FAULTS = ("api_error", "overloaded_error")


async def ask(
    http: aiohttp.ClientSession, url: str, body: dict[str, Any], session: str
) -> tuple[str, list[dict[str, Any]]]:
    """One streamed completion: how it ended, and its choices."""
    choices: list[dict[str, Any]] = []
    text = b""
    try:
        async with (
            asyncio.timeout(HANG_S) as silence,
            http.post(
                f"{url}/v1/completions",
                json={**body, "stream": True},
                headers={wire.SESSION_HEADER: session},
            ) as response,
        ):
            async for piece in response.content.iter_any():
                text += piece
                if b"data: {" in piece:  # A heartbeat is no sign of work.
                    silence.reschedule(asyncio.get_running_loop().time() + HANG_S)
    except TimeoutError:
        return "hung", choices
    except aiohttp.ClientError:
        return "connection lost", choices
    if response.status != 200:
        is_retried = response.status in RETRIED_STATUSES
        return RETRYABLE if is_retried else f"HTTP {response.status}", choices
    for event in (json.loads(x[5:]) for x in text.splitlines() if x.startswith(b"data: {")):
        if error := event.get("error"):
            return RETRYABLE if error["type"] in _SERVER_FAULTS else error["type"], choices
        choices += event["choices"]
    num_tokens = sum(len(choice.get("token_ids") or [0]) for choice in choices)
    is_whole = num_tokens == body["max_tokens"] and choices[-1]["finish_reason"] == "length"
    return ANSWERED if is_whole else "cut short", choices


class Run:
    def __init__(self, http: aiohttp.ClientSession, server: Server, workload: Workload) -> None:
        self.outcomes: dict[str, Counter[str]] = {}
        """By the phase in which a request ended."""
        self._http, self._url, self._workload = http, server.url, workload
        self._is_over = False
        self._phase = ""

    async def drive(self, cluster: ray_nodes.Cluster, phase_s: float) -> list[str]:
        """Returns what went wrong."""
        await self._until_serving(2)
        before = {worker["url"] for worker in await self._workers()}
        agents = [asyncio.create_task(self._play(agent)) for agent in self._workload.agents()]
        self._enter("two nodes")
        await asyncio.sleep(phase_s)
        victim = cluster.nodes[1]
        await _until(lambda: self._is_busy(victim))

        self._enter("one node")
        await asyncio.to_thread(ray_nodes.kill, victim)
        await _until(self._has_one_waiting)
        await asyncio.sleep(phase_s)

        self._enter("starting again")
        await asyncio.to_thread(cluster.add_node)
        await self._until_serving(2)

        self._enter("two nodes again")
        await asyncio.sleep(phase_s)
        self._is_over = True
        await asyncio.gather(*agents)

        workers = await self._workers()
        (new,) = {worker["url"] for worker in workers} - before
        counts = {
            "requests moved to the other worker": await self._metric("retries_total"),
            "streams ended with an error": await self._metric("broken_streams_total"),
        }
        num_struck = sum(counts.values())
        num_tokens = await self._metric("worker_output_tokens_total", worker=new)
        for name, count in {**counts, "tokens from the new worker": num_tokens}.items():
            print(f"{name}: {count:.0f}")
        total = sum(self.outcomes.values(), Counter())
        checks = {
            "a request ended otherwise": set(total) <= {ANSWERED, RETRYABLE},
            "a phase had no answer": sum(ANSWERED in c for c in self.outcomes.values()) == 4,
            "the kill struck no request": num_struck > 0,
            "the new worker got no work": num_tokens > 0,
            "the workers exceed --dram": sum(w["dram_bytes"] for w in workers) <= DRAM_BYTES,
        }
        return [problem for problem, holds in checks.items() if not holds]

    def _enter(self, phase: str) -> None:
        self._phase = phase
        print(f"{time.strftime('%H:%M:%S')} {phase}", file=sys.stderr)

    async def _play(self, agent: Agent) -> None:
        await asyncio.sleep(agent.start_s)
        for replay in agent.replays:
            context = Context(self._workload.system_tokens, 0, replay.number)
            for step in replay.steps:
                if self._is_over:
                    return
                context.advance(step)
                body = {"prompt": list(context.tokens), "max_tokens": step.output_tokens}
                body |= {"temperature": 0, "ignore_eos": True, "return_token_ids": True}
                outcome, choices = await ask(self._http, self._url, body, str(replay.number))
                self.outcomes.setdefault(self._phase, Counter())[outcome] += 1
                if outcome == ANSWERED:
                    context.append_output([i for choice in choices for i in choice["token_ids"]])
                await asyncio.sleep(step.gap_s)

    async def _workers(self) -> list[dict[str, Any]]:
        async with self._http.get(self._url + FLEET_PATH, raise_for_status=True) as response:
            return (await response.json())["workers"]

    async def _until_serving(self, number: int) -> None:
        async def is_so() -> bool:
            return [worker["state"] for worker in await self._workers()] == ["serving"] * number

        await _until(is_so)

    async def _has_one_waiting(self) -> bool:
        return sorted(w["state"] for w in await self._workers()) == ["serving", "waiting"]

    async def _is_busy(self, node: psutil.Process) -> bool:
        lines = [" ".join(process.cmdline()) for process in ray_nodes.family(node)]
        urls = [worker["url"] for worker in await self._workers()]
        (url,) = (u for u in urls if any(f"--port {u.rpartition(':')[2]}" in x for x in lines))
        return await self._metric("worker_load", worker=url) >= 2

    async def _metric(self, name: str, **labels: str) -> float:
        async with self._http.get(f"{self._url}/metrics") as response:
            families = text_string_to_metric_families(await response.text())
        return sum(
            sample.value
            for family in families
            for sample in family.samples
            if sample.name.removeprefix("coda_gateway_") == name
            and labels.items() <= sample.labels.items()
        )


async def _until(condition: Callable[[], Awaitable[bool]]) -> None:
    async with asyncio.timeout(START_TIMEOUT_S):
        while not await condition():
            await asyncio.sleep(0.5)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trace", type=Path, default=TRACE)
    parser.add_argument("--phase-s", type=float, default=20, help="how long each state is held")
    args = parser.parse_args()
    workload = Workload(real_sessions(args.trace), live_load.load())
    admin_key = secrets.token_hex(16)

    async def drive(server: Server, cluster: ray_nodes.Cluster) -> list[str]:
        async with aiohttp.ClientSession(
            headers={"Authorization": f"Bearer {admin_key}"}, timeout=aiohttp.ClientTimeout()
        ) as http:
            run = Run(http, server, workload)
            try:
                return await run.drive(cluster, args.phase_s)
            finally:
                for phase, counts in run.outcomes.items():
                    print(f"{phase}: {', '.join(f'{n} {name}' for name, n in counts.items())}")
                print(server.output(), file=sys.stderr)

    with ray_nodes.cluster() as cluster:
        cluster.add_node()
        cluster.add_node()
        command = [*CODA, "serve", live_load.model(), *live_load.ENGINE_FLAGS, *live_load.SLO_FLAGS]
        command += [f"--ray={cluster.address}", "--workers=2", f"--dram={DRAM_BYTES}"]
        env = live_load.ENVIRONMENT | cluster.environment | {wire.ADMIN_KEY_VARIABLE: admin_key}
        with running(*command, env=env) as server:
            problems = asyncio.run(drive(server, cluster))
            reachable = ray_nodes.beyond_loopback(psutil.Process())
            problems += [f"beyond loopback: {socket}" for socket in reachable]
    sys.exit(f"FAILED: {'; '.join(problems)}" if problems else 0)


if __name__ == "__main__":
    main()

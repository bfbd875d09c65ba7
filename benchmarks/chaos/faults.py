"""What is done to a running `coda serve` and its disk, and how it recovers."""

import asyncio
import random
import shutil
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path

import aiohttp
import psutil
from prometheus_client.parser import text_string_to_metric_families

from testkit.ray_nodes import alive, family
from testkit.servers import START_TIMEOUT_S


class Fault(StrEnum):
    """The front end is a worker's API server, and the core is its engine's process."""

    KILL_CORE = "kill-core"
    KILL_FRONT = "kill-front"
    FREEZE_THEN_KILL_CORE = "freeze-then-kill-core"
    """So that calls into the core are waiting when it dies."""
    FREEZE_CORE = "freeze-core"
    FREEZE_FRONT = "freeze-front"


KILLS = (Fault.KILL_CORE, Fault.KILL_FRONT, Fault.FREEZE_THEN_KILL_CORE)


@dataclass(frozen=True)
class Outage:
    fault: Fault
    at_s: float
    replaced_s: float | None
    """From the fault until a new process began. None if the worker never came back."""
    back_s: float | None
    """From the fault until the gateway had the worker in service again."""
    survivors: list[str]
    """The old worker's processes that still ran then."""


@dataclass(frozen=True)
class Squeeze:
    """Another program took all of the disk's free space, and later gave it back."""

    was_full: bool
    stored_again: bool


def shuffled_faults(rng: random.Random) -> Iterator[Fault]:
    """Without end. Of every eight, six are kills."""
    while True:
        yield from rng.sample([*Fault, *KILLS], 8)


async def metric(http: aiohttp.ClientSession, name: str, **labels: str) -> float:
    """The sum of the gateway's samples with these labels."""
    async with http.get("/metrics") as response:
        lines = [line for line in (await response.text()).splitlines() if line.startswith(name)]
    samples = (s for f in text_string_to_metric_families("\n".join(lines)) for s in f.samples)
    return sum(s.value for s in samples if s.name == name and labels.items() <= s.labels.items())


def fronts(server: psutil.Process) -> dict[str, psutil.Process]:
    """By the worker's URL. Only descendants of the server that we started are ever signalled."""
    found = {}
    for child in server.children():
        with suppress(psutil.Error, ValueError):
            words = child.cmdline()
            if "worker" in words:
                found[f"http://127.0.0.1:{words[words.index('--port') + 1]}"] = child
    return found


async def strike(
    http: aiohttp.ClientSession, server: psutil.Process, url: str, fault: Fault, at_s: float
) -> Outage:
    """Returns once the worker at `url` is back in service."""
    front = fronts(server)[url]
    processes = family(front)
    [core] = (process for process in processes if "EngineCore" in " ".join(process.cmdline()))
    victim, struck_at = front if fault.endswith("front") else core, time.monotonic()
    if fault.startswith("freeze"):
        victim.suspend()
    if fault in KILLS:
        await asyncio.sleep(1 if fault.startswith("freeze") else 0)
        victim.kill()
    try:
        async with asyncio.timeout(START_TIMEOUT_S):
            while fronts(server).get(url, front) == front:
                await asyncio.sleep(0.1)
            replaced_s = time.monotonic() - struck_at
            while not await _is_in_service(http, url):
                await asyncio.sleep(0.25)
    except TimeoutError:
        return Outage(fault, at_s, None, None, [])
    survivors = list(map(str, alive(processes)))
    return Outage(fault, at_s, replaced_s, time.monotonic() - struck_at, survivors)


async def _is_in_service(http: aiohttp.ClientSession, url: str) -> bool:
    with suppress(aiohttp.ClientError, TimeoutError):
        async with asyncio.timeout(5), aiohttp.request("GET", f"{url}/health") as health:
            return health.ok and await metric(http, "coda_gateway_worker_up", worker=url) == 1
    return False


async def squeeze(disk: Path, seconds: float) -> Squeeze:
    """Needs traffic all the while, and for up to a minute afterwards."""
    filler, was_full, until = disk / "filler", False, time.monotonic() + seconds
    with filler.open("wb", buffering=0) as file:
        while time.monotonic() < until:
            with suppress(OSError):
                while True:
                    file.write(bytes(4096))
            was_full |= shutil.disk_usage(disk).free == 0
            await asyncio.sleep(0.1)
    filler.unlink()
    before = set(disk.glob("*/*.kv"))
    for _ in range(120):
        await asyncio.sleep(0.5)
        if set(disk.glob("*/*.kv")) - before:
            return Squeeze(was_full, True)
    return Squeeze(was_full, False)

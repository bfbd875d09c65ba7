"""The gateway at its limits: a large fleet, large bodies, clients that stop reading, a flood.

python -m benchmarks.gateway.limits
"""

import asyncio
import contextlib
import gzip
import json
import random
import resource
import sys
import time
from collections import Counter
from itertools import pairwise, product
from pathlib import Path

import numpy as np
import uvloop

from benchmarks.gateway import rig
from coda.gateway.workers.placement import Placement, WorkerState
from coda.policy.routing import Router
from coda.settings import Routing
from coda.wire import Residency, Snapshot

MEMORY_CAP_BYTES = 2**30
NUM_STALLED = 100
LARGE_ANSWERS = {"unstreamed": "@whole", "as one event": "@event", "as many events": "@flood"}


def decision_us(
    routing: Routing, min_load: int, max_load: int, num_workers: int = 256
) -> np.ndarray:
    """For a new session. Equal loads are the worst case: every worker's lengths are compared."""
    rng, samples = random.Random(0), []
    books = Placement([WorkerState() for _ in range(num_workers)], Router(routing))
    for number, worker in enumerate(books.workers):
        num_decoders = rng.randint(min_load, max_load)
        snapshot = Snapshot(
            boot_id="",
            sequence=0,
            num_running=num_decoders,
            room_tokens=number * 1000,
            decode_lengths=[int(2 ** rng.uniform(12, 17)) for _ in range(num_decoders)],
            sessions={f"{number}-{i}": Residency(9) for i in range(256)},
        )
        books.end_poll(worker, books.begin_poll(worker), snapshot)
    for number in range(5000):
        size, start = int(2 ** rng.uniform(12, 17)), time.perf_counter()
        ticket = books.place(f"new-{number}", size)
        samples.append((time.perf_counter() - start) * 1e6)
        books.finish(ticket)
    return np.percentile(samples, [50, 99])


async def beside_a_stream(port: int, request: bytes | None) -> str:
    """Sends `request` while another client gets a token every 20 ms."""
    paced = rig.http_request(rig.agent_body(1000, 0, marker="@pace"), 0)
    _, reader, paced_writer = await rig.open_stream(port, paced)

    async def send() -> str:
        if request is None:
            return ""
        await asyncio.sleep(0.2)
        start = time.perf_counter()
        status, _, writer = await rig.open_stream(port, request)
        elapsed_ms = (time.perf_counter() - start) * 1000
        await asyncio.sleep(2)
        writer.transport.abort()
        return f"; HTTP {status} after {elapsed_ms:.0f} ms"

    sending, times = asyncio.create_task(send()), []
    for _ in range(rig.PACED_CHUNKS):
        await reader.readuntil(b" word")
        times.append(time.perf_counter())
    paced_writer.close()
    longest_ms = max(b - a for a, b in pairwise(times)) * 1000
    return f"longest gap {longest_ms:.0f} ms{await sending}"


async def flood(server: rig.Server, request: bytes, num_clients: int) -> str:
    """The workers queue each of these, and never generate."""
    opened = await asyncio.gather(
        *(rig.open_stream(server.port, request) for _ in range(num_clients))
    )
    for _, _, writer in opened:
        writer.transport.abort()
    return str(dict(Counter(status for status, _, _ in opened)))


async def beside_stalled_clients(server: rig.Server, marker: str) -> str:
    """Clients ask for 20 MB each and stop reading. Others then ask for small and large answers."""

    def request(marker: str, session: int) -> bytes:
        body = rig.agent_body(1000, 3, marker=marker, is_stream=marker != "@whole")
        return rig.http_request(body, session)

    async def ask(marker: str) -> float:
        start = time.perf_counter()
        status, reader, writer = await rig.open_stream(server.port, request(marker, 0))
        if marker == "@whole":
            answer = await reader.readexactly(rig.LARGE_ANSWER_BYTES)
        else:
            answer = await reader.readuntil(rig.LAST_CHUNK)
        writer.close()
        if status != 200 or b'"error"' in answer:
            sys.exit(f"A client was not served beside stalled ones: HTTP {status}, {answer[:200]}")
        return (time.perf_counter() - start) * 1000

    stalled = await asyncio.gather(
        *(rig.open_stream(server.port, request(marker, n)) for n in range(NUM_STALLED))
    )
    await asyncio.sleep(3)
    small_ms, large_ms = np.median([await ask("") for _ in range(50)]), await ask("@whole")
    for _, _, writer in stalled:
        writer.transport.abort()
    return (
        f"peak {peak_rss_mb(server):.0f} MB; another client gets a small answer in "
        f"{small_ms:.1f} ms and one of 20 MB in {large_ms:.0f} ms"
    )


@contextlib.contextmanager
def capped_gateway(urls: list[str]):
    with rig.coda(urls) as server:
        server.process.rlimit(resource.RLIMIT_DATA, (MEMORY_CAP_BYTES, MEMORY_CAP_BYTES))
        yield server


def peak_rss_mb(server: rig.Server) -> float:
    lines = Path(f"/proc/{server.process.pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("VmHWM")) * 1.024e-3


def main() -> None:
    for routing, loads in product(
        (Routing.SESSION_MEMORY, Routing.SESSION_LENGTH), ((56, 64), (64, 64))
    ):
        p50, p99 = decision_us(routing, *loads)
        print(f"{routing} over 256 workers, loads {loads}: p50 {p50:.0f} us, p99 {p99:.0f} us")
    bomb = gzip.compress(b" " * 2**24) * 64
    requests = {
        "nothing": None,
        "a client that never reads": rig.http_request(rig.agent_body(1000, 1, marker="@flood"), 1),
        "30 MB of conversation": rig.http_request(rig.agent_body(30_000_000, 1), 1),
        "30 MB of token ids": rig.http_request(
            json.dumps({"prompt": [12345] * 4_300_000}).encode(), 1
        ),
        "40 MB": rig.http_request(b" " * 40_000_000, 1),
        "1 GiB, gzipped": rig.http_request(bomb, 1, "Content-Encoding: gzip\r\n"),
    }
    with rig.mock_workers() as (_, urls), capped_gateway(urls) as server:
        for name, request in requests.items():
            print(f"A stream beside {name}: {uvloop.run(beside_a_stream(server.port, request))}")
        for num_clients, num_bytes in ((3000, 400_000), (60, 30_000_000)):
            request = rig.http_request(rig.agent_body(num_bytes, 2, marker="@queue"), None)
            statuses = uvloop.run(flood(server, request, num_clients))
            print(f"{num_clients} requests of {num_bytes / 1e6:g} MB at once: {statuses}")
            time.sleep(1)
        print(f"Peak memory, under a cap of 1 GiB: {peak_rss_mb(server):.0f} MB")
    for kind, marker in LARGE_ANSWERS.items():
        with rig.mock_workers() as (_, urls), capped_gateway(urls) as server:
            result = uvloop.run(beside_stalled_clients(server, marker))
        print(f"{NUM_STALLED} clients stop reading a large answer, {kind}: {result}")


if __name__ == "__main__":
    main()

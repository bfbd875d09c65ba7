"""The gateway beside vllm-router and sglang-router, before the same mock workers.

    python -m benchmarks.gateway.routers [--requests N]

Requests go to the routers and straight to a worker in shuffled turns, so that all see the same
machine. Added latency is a router's percentile minus the same percentile of the direct requests.
"""

import argparse
import asyncio
import contextlib
import random
import socket
import time

import numpy as np
import uvloop

from benchmarks.gateway import rig

NUM_SESSIONS = 16
NUM_WARM_UPS = 50
NUM_PACED_STREAMS = 200
NUM_HELD_STREAMS = 2000


def latencies_ms(
    ports: dict, num_bytes: int, num_requests: int, is_named: bool, last_role: bytes = b"user"
) -> dict:
    """From the first byte sent to the last received, one request at a time."""
    sockets = {name: socket.create_connection(("127.0.0.1", port)) for name, port in ports.items()}
    for sock in sockets.values():
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    bodies = [rig.agent_body(num_bytes, session) for session in range(NUM_SESSIONS)]
    samples, rng = {name: [] for name in ports}, random.Random(0)
    for number in range(NUM_WARM_UPS + num_requests):
        session = number % NUM_SESSIONS
        ending = b'"%b", "content": "Round %d"'
        body = bodies[session].replace(ending % (b"user", 0), ending % (last_role, number))
        request = rig.http_request(body, session if is_named else None)
        for name in rng.sample(list(ports), len(ports)):
            time.sleep(0.001)  # Whatever the last router does after answering is not the next's.
            start, answer = time.perf_counter(), b""
            sockets[name].sendall(request)
            while not answer.endswith(rig.LAST_CHUNK):
                # sglang-router leaves Nagle's algorithm on: a delayed ACK would cost it 40 ms.
                sockets[name].setsockopt(socket.IPPROTO_TCP, socket.TCP_QUICKACK, 1)
                answer += sockets[name].recv(65536)
                assert answer.startswith(b"HTTP/1.1 200"), (name, answer)
            samples[name].append((time.perf_counter() - start) * 1000)
    for sock in sockets.values():
        sock.close()
    return {name: np.percentile(ms[NUM_WARM_UPS:], [50, 99]) for name, ms in samples.items()}


async def chunks_per_cpu_s(server: rig.Server) -> float:
    """Each stream gets a token every 20 ms, so that no router can gain by merging chunks."""

    async def stream(session: int) -> int:
        await asyncio.sleep(session / NUM_PACED_STREAMS * rig.CHUNK_INTERVAL_S)
        request = rig.http_request(rig.agent_body(1000, session, marker="@pace"), session)
        _, reader, writer = await rig.open_stream(server.port, request)
        answer = await reader.readuntil(b"[DONE]")
        writer.close()
        return answer.count(b" word")

    before = server.cpu_s()
    num_chunks = sum(await asyncio.gather(*map(stream, range(NUM_PACED_STREAMS))))
    assert num_chunks == NUM_PACED_STREAMS * rig.PACED_CHUNKS
    return num_chunks / (server.cpu_s() - before)


async def rss_with_open_streams_mb(server: rig.Server) -> float:
    """Each stream began as a 400 KB request."""
    bodies = [rig.agent_body(400_000, session, marker="@hold") for session in range(NUM_SESSIONS)]
    writers = []
    for number in range(NUM_HELD_STREAMS):
        request = rig.http_request(bodies[number % NUM_SESSIONS], number)
        status, reader, writer = await rig.open_stream(server.port, request)
        assert status == 200
        await reader.readuntil(b" word")
        writers.append(writer)
    rss_mb = server.rss_mb()
    for writer in writers:
        writer.close()
    await asyncio.sleep(0.5)
    return rss_mb


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=2000)
    parser.add_argument("--latency-only", action="store_true")
    options = parser.parse_args()
    with contextlib.ExitStack() as stack:
        direct, urls = stack.enter_context(rig.mock_workers())
        routers = {"coda": stack.enter_context(rig.coda(urls))}
        for package, policy in (
            ("sglang-router", "cache_aware"),
            ("vllm-router", "cache_aware"),
            ("vllm-router", "consistent_hash"),
        ):
            routers[f"{package} {policy}"] = stack.enter_context(rig.peer(package, policy, urls))
        idle_mb = {name: server.rss_mb() for name, server in routers.items()}
        ports = {name: server.port for name, server in {**routers, "direct": direct}.items()}
        for title, num_bytes, is_named, last_role in (
            ("400 KB", 400_000, True, b"user"),
            ("400 KB with no session header", 400_000, False, b"user"),
            ("400 KB with a later instruction, which Coda adapts", 400_000, True, b"system"),
            ("1 KB", 1000, True, b"user"),
        ):
            found = latencies_ms(ports, num_bytes, options.requests, is_named, last_role)
            base = found.pop("direct")
            print(f"\n{title}: added ms, p50 and p99 (direct: {base[0]:.2f}, {base[1]:.2f})")
            for name, (p50, p99) in found.items():
                print(f"  {name:28} {p50 - base[0]:6.2f} {p99 - base[1]:6.2f}", flush=True)
        if not options.latency_only:
            print(f"\nEvents per CPU second; MB when idle, and with {NUM_HELD_STREAMS} streams")
            for name, server in routers.items():
                rate = uvloop.run(chunks_per_cpu_s(server))
                held_mb = uvloop.run(rss_with_open_streams_mb(server))
                print(f"  {name:28} {rate:8,.0f} {idle_mb[name]:6.0f} {held_mb:6.0f}", flush=True)


if __name__ == "__main__":
    main()

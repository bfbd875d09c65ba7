"""KV between two hosts, on the live CPU engine: `python -m benchmarks.live.remote_kv EXPERIMENT`.

fetch   the default small model: a fetch beside a plain TCP copy, and beside recomputing
drain   the live load on two hosts, of which one is drained and then killed

The hosts are network namespaces of this machine, so it takes root. `tc` sets the link's rate.
"""

import argparse
import asyncio
import json
import os
import random
import subprocess
import sys
import time
import urllib.request
from dataclasses import replace
from pathlib import Path
from statistics import median

import msgspec
from huggingface_hub import snapshot_download
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.live import live_load
from benchmarks.simulated.simulations import TRACE, table
from coda import wire
from coda.engine.start.models import CPU_DEFAULT
from coda.gateway.config import GatewayConfig
from coda.gateway.server import serve
from coda.gateway.workers.events import CLIENT_LEFT, Observer
from coda.settings import PRESETS
from testkit import namespaces
from testkit.servers import CODA

REMOTE = f"--remote-kv={namespaces.KV_INTERFACE}"
LINKS_MBIT, SLOW_MBIT, REPEATS = (1_000, 2_500, 10_000, None), 20, 3
RECEIVE = """
import socket, sys
size, server = int(sys.argv[2]), socket.create_server((sys.argv[1], 9000))
target = memoryview(bytearray(b"x") * size)
print(flush=True)
while connection := server.accept()[0]:
    with connection:
        done = 0
        while done < size:
            done += connection.recv_into(target[done:])
        connection.send(b".")
"""
SEND = """
import socket, sys, time
data = b"x" * int(sys.argv[2])
for _ in range(int(sys.argv[3])):
    with socket.create_connection((sys.argv[1], 9000)) as connection:
        started = time.perf_counter()
        connection.sendall(data)
        connection.recv(1)
        print(time.perf_counter() - started)
"""


def tcp_copy_s(source, reader, size):
    receiving = reader.command(sys.executable, "-c", RECEIVE, reader.kv_ip, size)
    with subprocess.Popen(receiving, stdout=subprocess.PIPE) as receiver:
        receiver.stdout.readline()
        try:
            sending = source.command(sys.executable, "-c", SEND, reader.kv_ip, size, REPEATS)
            return median(map(float, subprocess.check_output(sending).split()))
        finally:
            receiver.kill()


def call(server, path, body=None, headers=()):
    headers = {"Authorization": f"Bearer {namespaces.KEY}", **dict(headers)}
    headers["Content-Type"] = "application/json"
    data = None if body is None else json.dumps(body).encode()
    with urllib.request.urlopen(urllib.request.Request(server.url + path, data, headers)) as answer:
        return answer.read()


def first_token(server, prompt, source=""):
    """The seconds until it, the token, and the tokens reused. The headers are the gateway's."""
    body = {"prompt": prompt, "max_tokens": 1, "temperature": 0, "return_token_ids": True}
    headers = {wire.USER_HEADER: "user", wire.SOURCE_HEADER: source}
    started = time.perf_counter()
    answer = json.loads(call(server, "/v1/completions", body, headers))
    reused = answer["usage"]["prompt_tokens_details"]["cached_tokens"]
    return time.perf_counter() - started, answer["choices"][0]["token_ids"], reused


def read_so_far(server):
    """By vLLM's own count: the bytes that the remote tier has read, and the seconds that took."""
    totals = {"bytes": 0.0, "time": 0.0}
    for family in text_string_to_metric_families(call(server, "/metrics").decode()):
        for name, labels, value, *_ in family.samples:
            for kind in totals:
                is_read = name == f"vllm:kv_offload_tiering_read_{kind}_total"
                totals[kind] += value if is_read and "Remote" in labels["tier"] else 0
    return totals["bytes"], totals["time"]


def fetch(args):
    os.environ["VLLM_SERVER_DEV_MODE"] = "1"  # For the route that empties a worker's caches.
    # The hosts cannot reach the hub.
    model = snapshot_download(CPU_DEFAULT, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    flags = model, REMOTE, "--dram=512MiB", f"--kv-cache-memory-bytes={1 << 29}"
    context = random.Random(0).choices(range(100, 40_000), k=args.tokens)
    prompt = [*context, *range(100, 164)]
    with (
        namespaces.two_hosts() as hosts,
        namespaces.workers_on(hosts, *CODA, "worker", *flags) as (old, new),
    ):

        def afresh(source=""):
            call(new, "/reset_prefix_cache?reset_external=true", {})
            before = read_so_far(new)
            outcome = first_token(new, prompt, source)
            time.sleep(0.2)
            return *outcome, *(b - a for a, b in zip(before, read_so_far(new), strict=True))

        address = msgspec.json.decode(
            call(old, wire.SNAPSHOT_PATH), type=wire.Snapshot
        ).remote.address
        first_token(old, [*context, 1])
        first_token(new, context[:200])
        recompute_s, token, *_ = afresh()
        print(f"The first fetch, with its handshake: a token after {afresh(address)[0]:.2f} s.\n")
        rows = []
        for mbit in LINKS_MBIT:
            hosts[0].limit(mbit)
            times_s, tokens, reused, sizes, reads_s = zip(
                *(afresh(address) for _ in range(REPEATS)), strict=True
            )
            assert all(each == token for each in tokens) and min(reused) > 0.9 * args.tokens
            size, fetch_s, token_s = int(sizes[0]), median(reads_s), median(times_s)
            copy_s = tcp_copy_s(*hosts, size)
            rates = size * 8 / copy_s / 1e9, size * 8 / fetch_s / 1e9
            shares = f"{copy_s / fetch_s:.0%}", token_s, f"{token_s / recompute_s:.1%}"
            rows.append([f"{mbit / 1000:g} Gbit/s" if mbit else "No limit", *rates, *shares])
        print(f"{size >> 20} MiB of KV. Recomputed, a token comes after {recompute_s:.1f} s.\n")
        header = "Link", "TCP copy, Gbit/s", "Fetch, Gbit/s", "Share", "First token, s"
        table([*header, "Of recomputing"], rows)
        hosts[0].limit(SLOW_MBIT)
        slow_s, slow_token, reused, *_ = afresh(address)
        assert slow_token == token
        print(
            f"At {SLOW_MBIT} Mbit/s, where the fetch would take {size * 8e-6 / SLOW_MBIT:.0f} "
            f"s: a token after {slow_s:.1f} s, with {reused} tokens fetched."
        )


class Rounds(Observer):
    def __init__(self):
        self.ended = []

    def round_ended(self, round_):
        self.ended.append(round_)


async def drain_under_load(args, servers):
    urls, rounds = [server.url for server in servers], Rounds()
    for url in urls:
        config = GatewayConfig(workers=[url], port=0, worker_key=namespaces.KEY)
        async with serve(config) as gateway:
            await asyncio.to_thread(live_load.compile_kernels, args.trace, gateway.url)
    config = replace(config, workers=urls, routing=PRESETS["coda"].routing)
    async with serve(config) as gateway:
        gateway.observers.append(rounds)
        load = replace(live_load.load(args.agents), warmup_s=0, duration_s=2 * args.seconds)
        replay = asyncio.create_task(
            asyncio.to_thread(live_load.replay, args.trace, gateway.url, load)
        )
        await asyncio.sleep(args.seconds)
        old, began_at = gateway.workers[0], time.monotonic()
        gateway.pool.drain(urls[0])
        while not gateway.pool.drain_status(old).done:
            await asyncio.sleep(0.02)
        drain_s = time.monotonic() - began_at
        namespaces.kill(servers[0])
        await replay
    last, moved, others = {}, [], []
    for round_ in rounds.ended:
        before, last[round_.session] = last.get(round_.session), round_
        if before and round_.status == 200 and round_.placed_at > began_at:
            has_moved = before.decision.worker is old and round_.decision.worker is not old
            (moved if has_moved else others).append((round_, before))
    failed = sum(round_.status not in (200, CLIENT_LEFT) for round_ in rounds.ended)
    print(
        f"{len(rounds.ended)} requests, of which {failed} failed. The drain took {drain_s:.1f} s, "
        f"and handed {old.num_handed_over} sessions over.\n"
    )
    table(
        ["Rounds after the drain began", "Number", "Prompt reused", "Of the last prompt"],
        [
            [name, len(pairs), *reuse(pairs)]
            for name, pairs in {
                "A session's first on the other host": moved,
                "Others": others,
            }.items()
        ],
    )


def reuse(pairs):
    """A prompt also holds new tokens, which nothing could have cached."""
    cached = sum(round_.cached_tokens for round_, _ in pairs)
    old = [min(round_.prompt_tokens, before.prompt_tokens) for round_, before in pairs]
    kept = sum(min(r.cached_tokens, most) for (r, _), most in zip(pairs, old, strict=True))
    return f"{cached / sum(r.prompt_tokens for r, _ in pairs):.1%}", f"{kept / sum(old):.1%}"


def drain(args):
    flags = [*live_load.ENGINE_FLAGS, *live_load.SLO_FLAGS, f"--profile={live_load.profile()}"]
    flags += [f"--dram={int(args.dram * live_load.DRAM_BYTES)}", *[REMOTE] * args.remote]
    with (
        namespaces.two_hosts() as hosts,
        namespaces.workers_on(hosts, *CODA, "worker", live_load.model(), *flags) as servers,
    ):
        asyncio.run(drain_under_load(args, servers))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("experiment", choices=["fetch", "drain"])
    parser.add_argument("--tokens", type=int, default=3072, help="of the fetched context")
    parser.add_argument("--trace", type=Path, default=TRACE)
    parser.add_argument("--agents", type=int, default=live_load.AGENTS)
    parser.add_argument("--seconds", type=float, default=30, help="before the drain, and after")
    parser.add_argument("--dram", type=float, default=1, help="times the live load's")
    parser.add_argument("--remote", action=argparse.BooleanOptionalAction, default=True)
    arguments = parser.parse_args()
    if reason := namespaces.obstacle():
        raise SystemExit(reason)
    {"fetch": fetch, "drain": drain}[arguments.experiment](arguments)

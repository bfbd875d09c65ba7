"""The gateway with its own HTTP client, `net/link.py`, beside the same gateway with aiohttp's.

    python -m benchmarks.gateway.link

Both run at once before the same mock workers. The stand-in leaves out heartbeats and error
handling, which favours aiohttp.
"""

import sys
from functools import cached_property

import aiohttp
import numpy as np
import uvloop

from benchmarks.gateway import rig
from benchmarks.gateway.routers import chunks_per_cpu_s, latencies_ms, rss_with_open_streams_mb
from coda.cli.main import main as run_coda
from coda.gateway.net.link import Link, exchange
from coda.gateway.workers import pool

NUM_REQUESTS = 1000
NUM_CHUNK_RUNS = 3


class AiohttpConnection:
    """As much of `link.Connection` as a successful request uses."""

    def __init__(self, session: aiohttp.ClientSession, url: str) -> None:
        self.status, self.headers, self.is_complete = 0, {}, False
        self.response = self.shortcut = self.waiter = None
        self._session, self._url, self._data = session, url, b""

    def send(self, method: str, target: str, headers: str, body: bytes) -> None:
        pairs = [line.split(": ", 1) for line in headers.splitlines()]
        self._request = self._session.request(method, self._url + target, headers=pairs, data=body)

    async def wait(self) -> None:
        if self.response is None:
            self.response, self._request = await self._request, None
            self.status = self.response.status
            self.headers = {b"content-type": self.response.content_type.encode()}
            return
        content = self.response.content
        while True:
            data = await content.readany()
            self.is_complete = content.at_eof()
            if self.is_complete or not (self.shortcut and self.shortcut(data)):
                self._data = data
                return

    def take(self) -> bytes:
        data, self._data = self._data, b""
        return data

    def wake(self) -> None:
        pass


class AiohttpLink(Link):
    """Clients' requests go through aiohttp. Health probes and snapshots stay as they are."""

    @cached_property
    def _session(self) -> aiohttp.ClientSession:
        return aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            timeout=aiohttp.ClientTimeout(),
            cookie_jar=aiohttp.DummyCookieJar(),
            auto_decompress=False,
        )

    async def acquire(self) -> AiohttpConnection:
        return AiohttpConnection(self._session, self.url)

    def release(self, connection: AiohttpConnection) -> None:
        if connection.response:
            connection.response.release()

    async def fetch(self, *request) -> tuple[int, bytes]:
        connection = await super().acquire()
        try:
            return await exchange(connection, *request)
        finally:
            super().release(connection)


def main() -> None:
    with (
        rig.mock_workers() as (direct, urls),
        rig.coda(urls) as own,
        rig.coda(urls, [sys.executable, "-m", __spec__.name]) as other,
    ):
        servers = {"link.py": own, "aiohttp": other}
        ports = {name: server.port for name, server in {**servers, "direct": direct}.items()}
        for num_bytes in (400_000, 1000):
            p50_ms = {
                n: ms[0] for n, ms in latencies_ms(ports, num_bytes, NUM_REQUESTS, True).items()
            }
            report(
                f"Added ms at {num_bytes // 1000} KB, p50",
                *(p50_ms[n] - p50_ms["direct"] for n in servers),
            )
        rates = [
            [uvloop.run(chunks_per_cpu_s(s)) for s in (own, other)] for _ in range(NUM_CHUNK_RUNS)
        ]
        report("CPU microseconds for a chunk", *(1e6 / np.median(rates, axis=0)))
        report(
            "MB with 2,000 open streams",
            *(uvloop.run(rss_with_open_streams_mb(s)) for s in (own, other)),
        )


def report(title: str, own: float, other: float) -> None:
    print(f"{title}: link.py {own:.2f}, aiohttp {other:.2f} ({other / own:.2f} times)", flush=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["gateway"]:
        pool.Link = AiohttpLink
        run_coda()
    else:
        main()

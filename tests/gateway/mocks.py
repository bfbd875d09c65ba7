"""Scripted workers on real sockets, and a gateway before them."""

import asyncio
import contextlib
import itertools
import json
import uuid
from dataclasses import dataclass, field, replace
from functools import cached_property

import aiohttp
import msgspec
from aiohttp import web
from prometheus_client.parser import text_string_to_metric_families

from coda import wire
from coda.gateway.config import GatewayConfig, Timing
from coda.gateway.server import serve
from testkit import faults
from tests.gateway.answers import APIS, CHAT, COMPLETIONS, MESSAGES, RESPONSES, Turn

QUICK = Timing(
    probe_interval_s=0.05,
    snapshot_interval_s=0.02,
    drain_timeout_s=0,
    reload_interval_s=0.02,
    dns_interval_s=0.02,
)
TOOLS = [{"type": "function", "name": "bash"}]
TRIAL_PROMPT = "1"


async def until(condition, timeout_s=20):
    async with asyncio.timeout(timeout_s):
        while not condition():
            await asyncio.sleep(0.005)


def conversation(path, *turns, system="Be brief.", **extra):
    """A request in which the user and the model spoke by turns."""
    roles = itertools.cycle(("user", "assistant"))
    messages = [{"role": next(roles), "content": text} for text in turns or ["Hello"]]
    if path == MESSAGES:
        body = {"system": system, "messages": messages, "max_tokens": 16}
    elif path == RESPONSES:
        body = {"instructions": system, "input": messages}
    else:
        body = {"messages": [{"role": "system", "content": system}, *messages]}
    return {"model": "mock", "tools": TOOLS, **body, **extra}


@dataclass
class Seen:
    """A request as a worker received it."""

    request: web.BaseRequest
    body: bytes
    worker: "MockWorker"
    is_open: bool = True
    phase: str = "queued"
    """Or "running", once its script has sent a token."""
    response: web.StreamResponse | None = None
    task: asyncio.Task = field(default_factory=asyncio.current_task)
    reaction: faults.Reaction | None = None
    tokens: list[int] | None = None
    """Its prompt, if the worker renders one."""

    @cached_property
    def json(self):
        return json.loads(self.body or b"{}")

    @property
    def session(self):
        return self.request.headers.get(wire.SESSION_HEADER)

    async def stream(self, *pieces):
        if self.response is None:
            self.response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
            await self.response.prepare(self.request)
        for piece in pieces:
            await self.response.write(piece)
        return self.response

    async def answer(self, turn=None):
        turn = turn or Turn()
        if self.json.get("stream"):
            return await self.stream(*turn.events(self.request.path))
        return web.json_response(turn.whole(self.request.path))

    def reaction_to(self, fault, phase):
        return faults.reaction(fault, phase, bool(self.json.get("stream")), self.request.path)

    async def replay(self, reaction):
        """Do what the real engine did."""
        if reaction.is_stream:
            opening = Turn().while_queued(self.request.path) if self.response is None else []
            await self.stream(*opening, reaction.data)
        elif reaction.status:
            answer = {"body": reaction.data, "content_type": "application/json"}
            return web.Response(status=reaction.status, **answer)
        if reaction.ending == "complete":
            return self.response
        if reaction.ending != "silent":
            self.request.transport.close()
        await hang(self)


async def hang(seen):
    await asyncio.Event().wait()


async def stay_queued(seen):
    if seen.json.get("stream"):
        await seen.stream(*Turn().while_queued(seen.request.path))
    await hang(seen)


def finishing_on(event):
    async def script(seen):
        start = Turn().through_first_token(CHAT)
        await seen.stream(*start)
        await event.wait()
        return await seen.stream(*Turn().events(CHAT)[len(start) :])

    return script


async def hang_mid_stream(seen):
    await seen.stream(*Turn().through_first_token(seen.request.path))
    seen.phase = "running"
    await hang(seen)


async def drop_connection(seen):
    seen.request.transport.abort()
    await hang(seen)


@dataclass(eq=False)
class MockWorker:
    """Plain vLLM, or one of Coda's workers where `snapshot` holds the fields to publish."""

    snapshot: dict | None = None
    script: object = Seen.answer
    port: int = 0
    host: str = "127.0.0.1"
    window: int = 131_072
    models: list | None = field(default_factory=lambda: ["mock"])
    """Names, or whole cards. None answers 404."""
    tls: object = None
    health: int = 200
    fault: str | None = None
    """Set by `suffer`, and lasts until it is cleared or the worker starts again."""
    metrics: object = None
    seen: list[Seen] = field(default_factory=list)
    round_ends: list[wire.RoundEnd] = field(default_factory=list)
    num_probes: int = 0
    num_snapshots: int = 0

    @property
    def url(self):
        return f"http{'s' * bool(self.tls)}://{self.host}:{self.port}"

    @property
    def num_open(self):
        return sum(seen.is_open for seen in self.seen)

    def sibling(self, host):
        """Another worker on the same port, as pods have."""
        return MockWorker(host=host, port=self.port)

    async def start(self):
        self._boot_id, self.fault = uuid.uuid4().hex, None
        self._server = web.Server(self._handle, handler_cancellation=True)
        loop = asyncio.get_running_loop()
        self._listener = await loop.create_server(
            self._server, self.host, self.port, backlog=4096, ssl=self.tls
        )
        self.port = self._listener.sockets[0].getsockname()[1]

    async def kill(self):
        self._listener.close()
        await asyncio.sleep(0.01)  # A connection that was just accepted is not listed yet.
        for connection in self._server.connections:
            if connection.transport:
                connection.transport.abort()
        await asyncio.sleep(0)

    async def suffer(self, fault):
        """Behave from now on as the real engine did under one of the recorded faults."""
        self.fault = fault
        for seen in self.seen:
            if seen.is_open and (reaction := seen.reaction_to(fault, seen.phase)):
                seen.reaction = reaction
                seen.task.cancel()
        if faults.route_ending(fault, "/health") == "refused":
            self._listener.close()

    async def published(self):
        """Returns once the gateway holds a snapshot that it asked for after this call."""
        goal = self.num_snapshots + 3
        await until(lambda: self.num_snapshots >= goal)

    async def _play(self, seen):
        return await self.script(seen)

    async def _handle(self, request):
        if self.fault and request.path not in (*APIS, COMPLETIONS):
            route = wire.SNAPSHOT_PATH if request.path.startswith("/coda/") else "/health"
            ending = faults.route_ending(self.fault, route)
            if ending == "refused":
                request.transport.close()
            if ending != "complete":
                await hang(None)
        body = await request.content.read()
        is_coda = self.snapshot is not None
        if request.path == "/health":
            self.num_probes += 1
            return web.Response(status=self.health)
        if request.path == "/metrics" and self.metrics:
            return web.Response(text=self.metrics())
        if request.path == wire.SNAPSHOT_PATH and is_coda:
            self.num_snapshots += 1
            fields = {"boot_id": self._boot_id, "num_running": self.num_open, **self.snapshot}
            snapshot = wire.Snapshot(sequence=self.num_snapshots, **fields)
            return web.Response(body=msgspec.json.encode(snapshot))
        if request.path == wire.ROUND_ENDS_PATH and is_coda:
            self.round_ends += msgspec.json.decode(body, type=list[wire.RoundEnd])
            return web.Response(status=204)
        if request.path == "/v1/models" and self.models is not None:
            cards = [{"id": m} if isinstance(m, str) else m for m in self.models]
            return web.json_response({"data": [{"max_model_len": self.window} | c for c in cards]})
        if request.path == "/v1/messages/count_tokens":
            return web.json_response({"input_tokens": len(body) // 4})
        if request.path in ("/metrics", "/v1/models", wire.SNAPSHOT_PATH):
            return web.json_response({"detail": "Not Found"}, status=404)
        seen = Seen(request, body, self)
        self.seen.append(seen)
        try:
            if self.fault and (reaction := seen.reaction_to(self.fault, "new")):
                return await seen.replay(reaction)
            return await self._play(seen)
        except asyncio.CancelledError:
            if seen.reaction is None:
                raise
            seen.task.uncancel()
            return await seen.replay(seen.reaction)
        finally:
            seen.is_open = False


class Rig:
    def __init__(self, gateway, workers, client):
        self.gateway, self.workers, self.client = gateway, workers, client
        self.url = gateway.url

    @property
    def loads(self):
        return [worker.load for worker in self.gateway.workers]

    @property
    def available(self):
        return [worker.available for worker in self.gateway.workers]

    def script(self, script):
        for worker in self.workers:
            worker.script = script

    async def post(self, path=CHAT, body=None, session=None, headers=None):
        """Returns at the response's headers."""
        headers = {"Content-Type": "application/json", **(headers or {})}
        if session:
            headers["x-session-id"] = session
        body = conversation(path) if body is None else body
        data = json.dumps(body).encode() if isinstance(body, dict) else body
        return await self.client.post(
            self.url + path, data=aiohttp.BytesPayload(data), headers=headers
        )

    async def round(self, *args, **kwargs):
        """One whole successful exchange, as its worker saw it."""
        counts = [len(worker.seen) for worker in self.workers]
        response = await self.post(*args, **kwargs)
        text = await response.text()
        assert response.status == 200, text
        (seen,) = [s for w, n in zip(self.workers, counts, strict=True) for s in w.seen[n:]]
        return seen

    async def metric(self, name, key=None, **labels):
        headers = {"x-api-key": key} if key else {}
        text = await (await self.client.get(self.url + "/metrics", headers=headers)).text()
        return sum(
            sample.value
            for family in text_string_to_metric_families(text)
            for sample in family.samples
            if sample.name.removeprefix("coda_gateway_") == name
            and labels.items() <= sample.labels.items()
        )


@contextlib.asynccontextmanager
async def running(workers):
    """`workers` is a number of plain vLLM servers, or a list."""
    if isinstance(workers, int):
        workers = [MockWorker() for _ in range(workers)]
    async with contextlib.AsyncExitStack() as stack:
        for worker in workers:
            await worker.start()
            stack.push_async_callback(worker.kill)
        yield workers


@contextlib.asynccontextmanager
async def gateway_before(mocks, *, timing=None, **config):
    """It is given the running `mocks`, unless `config` has `workers`. `timing` changes QUICK."""
    timing = replace(QUICK, **(timing or {}))
    config = {"workers": [worker.url for worker in mocks], "port": 0, **config}
    async with (
        serve(GatewayConfig(timing=timing, **config)) as gateway,
        aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0), timeout=aiohttp.ClientTimeout(total=60)
        ) as client,
    ):
        yield Rig(gateway, mocks, client)


@contextlib.asynccontextmanager
async def rig_of(workers=2, **config):
    """Workers, and a gateway that has them all in service."""
    async with running(workers) as mocks, gateway_before(mocks, **config) as rig:
        await until(lambda: all(rig.available))
        for worker in mocks:
            if worker.snapshot is not None:
                await worker.published()
        yield rig

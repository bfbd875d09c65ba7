"""The soak's mock worker: a process of its own, so that it can really be killed and frozen.

It imports little, because 64 run at once. A request scripts its own answer in `X-Request-Id`, as
`NONCE:TOKENS:WAIT_MS:GAP_MS`, and each token says which request, worker and attempt it is from.
A line on standard input names a recorded fault to replay, and an empty line ends the fault.
"""

import asyncio
import itertools
import os
import socket
import sys

import httptools
import msgspec

from coda import wire
from testkit import faults

_STREAM = (
    b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"
)
_WHOLE = b"HTTP/1.1 %d OK\r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n%b"
_CHAT = "/v1/chat/completions"
_ROLE = b'{"choices": [{"delta": {"role": "assistant", "content": ""}}]}'
_TOOL_CALL = {"tool_calls": [{"index": 0, "function": {"name": "bash"}}]}
_MAX_SESSIONS = 256


def reserve(port: int = 0) -> socket.socket:
    """The soak binds each port too, without listening, so that nobody takes it during a restart."""
    sock = socket.socket()
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
    sock.bind(("127.0.0.1", port))
    return sock


class Engine:
    def __init__(self, port: int) -> None:
        self.port, self.boot_id = port, os.urandom(4).hex()
        self.attempts, self._sequence = itertools.count(), itertools.count(1)
        self.num_open = self.progress = 0
        self.sessions: dict[str, wire.Residency] = {}
        self.waits: list[wire.Wait] = []
        self.connections: set[Connection] = set()
        self.fault, self.thawed = "", asyncio.Event()
        self.thawed.set()

    def suffer(self, fault: str, listener: asyncio.Server) -> None:
        self.fault = fault
        if not fault:
            self.thawed.set()
            return
        if faults.route_ending(fault, wire.SNAPSHOT_PATH) != "complete":
            self.thawed.clear()
        has_stopped = faults.route_ending(fault, "/health") == "refused"
        if has_stopped:
            listener.close()
        for connection in list(self.connections):
            if connection.phase:
                connection.react(connection.phase)
            elif has_stopped:
                connection.transport.close()

    def snapshot(self) -> wire.Snapshot:
        waits, self.waits = self.waits, []
        return wire.Snapshot(
            boot_id=self.boot_id,
            sequence=next(self._sequence),
            progress=self.progress,
            num_running=self.num_open,
            decode_lengths=[1000] * self.num_open,
            sessions=self.sessions,
            preset="coda",
            waits=waits,
        )

    def remember(self, session: str, num_tokens: int) -> None:
        self.sessions.pop(session, None)
        self.sessions[session] = wire.Residency(num_tokens)
        if len(self.sessions) > _MAX_SESSIONS:
            del self.sessions[next(iter(self.sessions))]


class Connection(asyncio.Protocol):
    def __init__(self, engine: Engine) -> None:
        self.engine, self.task = engine, None
        self.phase, self.is_stream = "", False
        """`queued` or `running` while a request is being answered."""

    def connection_made(self, transport):
        self.transport, self.parser = transport, httptools.HttpRequestParser(self)
        self.engine.connections.add(self)

    def connection_lost(self, error):
        self.engine.connections.remove(self)
        if self.task:
            self.task.cancel()

    def data_received(self, data):
        self.parser.feed_data(data)

    def on_url(self, url):
        self.path, self.headers, self.body = url.decode(), {}, b""

    def on_header(self, name, value):
        self.headers[name.decode().lower()] = value.decode()

    def on_body(self, piece):
        self.body += piece

    def on_message_complete(self):
        if self.path == _CHAT:
            self.is_stream = b'"stream": true' in self.body
            if not (self.engine.fault and self.react("new")):
                self.task = asyncio.create_task(self.answer())
        elif self.path == wire.SNAPSHOT_PATH:
            self.task = asyncio.create_task(self.send_snapshot())
        elif self.path == "/v1/models":
            self.send_whole({"data": [{"id": "mock"}]})
        else:
            self.send_whole({})

    def react(self, phase: str) -> bool:
        """End the request as the real engine did. False if it goes on, or waits in silence."""
        reaction = faults.reaction(self.engine.fault, phase, self.is_stream, _CHAT)
        if reaction is None or reaction.ending == "silent":
            return False
        if self.task:
            self.task.cancel()
        if reaction.ending != "complete":
            self.transport.close()
        elif reaction.is_stream:
            self.transport.write(b"%x\r\n%b\r\n0\r\n\r\n" % (len(reaction.data), reaction.data))
        else:
            self.transport.write(_WHOLE % (reaction.status, len(reaction.data), reaction.data))
        if faults.route_ending(self.engine.fault, "/health") == "refused":
            self.transport.close()
        return True

    def send_whole(self, value):
        body = msgspec.json.encode(value)
        self.transport.write(_WHOLE % (200, len(body), body))

    def send_event(self, data: bytes):
        self.transport.write(b"%x\r\ndata: %b\n\n\r\n" % (len(data) + 8, data))

    async def send_snapshot(self):
        await self.engine.thawed.wait()
        self.send_whole(self.engine.snapshot())

    async def answer(self):
        self.engine.num_open += 1
        self.phase = "queued"
        try:
            await self.generate(self.headers["x-request-id"], self.is_stream)
        finally:
            self.engine.num_open -= 1
            self.phase = ""

    async def step(self, duration_ms: int):
        await asyncio.sleep(duration_ms / 1000)
        await self.engine.thawed.wait()

    async def generate(self, request_id: str, is_stream: bool):
        engine, session = self.engine, self.headers[wire.SESSION_HEADER.lower()]
        nonce, num_tokens, wait_ms, gap_ms = map(int, request_id.split(":"))
        source = f"{nonce}/{engine.port}/{engine.boot_id}.{next(engine.attempts)}"
        tokens = [f"{source}/{index} " for index in range(num_tokens)]
        usage = {"prompt_tokens": len(self.body) // 4, "completion_tokens": num_tokens}
        if is_stream:
            self.transport.write(_STREAM)
        await self.step(wait_ms)
        spent_ms = {"memory": wait_ms, "prefill": 1}
        engine.waits.append(wire.Wait(f"chatcmpl-{request_id}-{engine.boot_id}", session, spent_ms))
        engine.remember(session, usage["prompt_tokens"])
        self.phase = "running"
        if is_stream:
            self.send_event(_ROLE)
        for token in tokens:
            engine.progress += 1
            if is_stream:
                self.send_event(msgspec.json.encode({"choices": [{"delta": {"content": token}}]}))
            await self.step(gap_ms)
        if is_stream:
            self.send_event(
                msgspec.json.encode({"choices": [{"delta": _TOOL_CALL}], "usage": usage})
            )
            self.send_event(b"[DONE]")
            self.transport.write(b"0\r\n\r\n")
        else:
            message = {"content": "".join(tokens), **_TOOL_CALL}
            self.send_whole({"choices": [{"message": message}], "usage": usage})


async def serve(port: int) -> None:
    engine, loop, soak_has_ended = Engine(port), asyncio.get_running_loop(), asyncio.Event()
    listener = await loop.create_server(
        lambda: Connection(engine), sock=reserve(port), backlog=1024
    )

    def obey() -> None:
        if not (lines := os.read(0, 4096).decode().splitlines()):
            soak_has_ended.set()
        for fault in lines:
            engine.suffer(fault, listener)

    loop.add_reader(sys.stdin, obey)
    await soak_has_ended.wait()


if __name__ == "__main__":
    asyncio.run(serve(int(sys.argv[1])))

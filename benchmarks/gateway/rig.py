"""What the gateway's benchmarks share: mock workers that cost next to nothing, routers, requests.

Run as a module, this is the mock workers' process.
"""

import asyncio
import contextlib
import json
import os
import random
import resource
import subprocess
import sys
import sysconfig
import time
import urllib.request
from functools import cache
from pathlib import Path

import httptools
import psutil
import uvloop

from coda.settings import home
from testkit.servers import CODA, free_port

PEERS = ("vllm-router==0.1.17", "sglang-router==0.3.2")
NUM_WORKERS = 4
CHUNK_INTERVAL_S = 0.02
PACED_CHUNKS = 150
LARGE_ANSWER_BYTES = 20_000_000
LAST_CHUNK = b"0\r\n\r\n"
_OFFLINE = {"HF_HUB_OFFLINE": "1", "PYTHONPATH": os.environ.get("PYTHONPATH", "")}


def _chunk(data: bytes) -> bytes:
    return b"%x\r\n%b\r\n" % (len(data), data)


_TOKEN = _chunk(
    b'data: {"id":"chatcmpl-8c1d6f0e5b7a4c32","object":"chat.completion.chunk","created":1,'
    b'"model":"mock","choices":[{"index":0,"delta":{"content":" word"},"logprobs":null,'
    b'"finish_reason":null,"token_ids":null}]}\n\n'
)
_DONE = _chunk(b"data: [DONE]\n\n") + LAST_CHUNK
_STREAM = (
    b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"
)
_WHOLE = b"HTTP/1.1 200 OK\r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n"
# Tokenizing is free here and its answer is tiny, which flatters a router that asks for it.
_IDS = list(range(64))
_TOKENIZED = {"token_ids": _IDS, "tokens": _IDS, "count": len(_IDS), "max_model_len": 131072}
_JSON_ROUTES = {
    b"/health": {},
    b"/v1/models": {"object": "list", "data": [{"id": "mock", "max_model_len": 131072}]},
    b"/tokenize": _TOKENIZED,
    b"/v1/chat/completions/render": _TOKENIZED,
    b"/server_info": {"model_path": "mock", "served_model_name": "mock", "dp_size": 1},
    b"/model_info": {"model_path": "mock", "is_generation": True},
}


@cache
def _large_answer() -> bytes:
    choice = {"message": {"content": "x" * LARGE_ANSWER_BYTES}, "finish_reason": "stop"}
    return json.dumps({"id": "chatcmpl-1", "choices": [choice]}).encode()


class MockWorker(asyncio.Protocol):
    """Answers a chat request at once, unless a marker in its body asks for something else.

    It is only timed, and never fails. The soak's workers replay the real engine's faults.
    """

    def connection_made(self, transport):
        self.transport, self.parser = transport, httptools.HttpRequestParser(self)

    def data_received(self, data):
        try:
            self.parser.feed_data(data)
        except httptools.HttpParserError:  # A router's probe for gRPC.
            self.transport.close()

    def on_url(self, url):
        self.url, self.opening = url, b""

    def on_body(self, piece):
        self.opening = self.opening or piece[:256]

    def on_message_complete(self):
        if self.url != b"/v1/chat/completions":
            body = json.dumps(_JSON_ROUTES.get(self.url)).encode()
            status = b"200 OK" if self.url in _JSON_ROUTES else b"404 Not Found"
            head = b"HTTP/1.1 %b\r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n"
            self.transport.write(head % (status, len(body)) + body)
        elif b"@pace" in self.opening:
            self.transport.write(_STREAM)
            self.pace(PACED_CHUNKS)
        elif b"@hold" in self.opening:
            self.transport.write(_STREAM + _TOKEN)
        elif b"@flood" in self.opening:
            self.transport.writelines([_STREAM, *[_TOKEN * 200] * 1000])
        elif b"@whole" in self.opening:
            self.transport.writelines([_WHOLE % len(_large_answer()), _large_answer()])
        elif b"@event" in self.opening:
            size = b"%x\r\ndata: " % (len(_large_answer()) + 8)
            self.transport.writelines([_STREAM, size, _large_answer(), b"\n\n\r\n" + _DONE])
        elif b"@queue" in self.opening:
            self.transport.write(_STREAM)
        else:
            self.transport.write(_STREAM + _TOKEN + _DONE)

    def pace(self, num_left):
        if not self.transport.is_closing():
            self.transport.write(_TOKEN if num_left else _DONE)
            if num_left:
                asyncio.get_running_loop().call_later(CHUNK_INTERVAL_S, self.pace, num_left - 1)


@cache
def _source_code() -> str:
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    return "".join(file.read_text(errors="replace") for file in files)


def agent_body(
    num_bytes: int, session: int, round_number: int = 0, marker: str = "", is_stream: bool = True
) -> bytes:
    """A coding agent's request: a shared preamble, then tool calls that returned source code."""
    rng, text = random.Random(session), _source_code()
    messages = [
        {"role": "system", "content": marker + text[: min(num_bytes // 8, 50_000)]},
        {"role": "user", "content": f"Task {session}"},
    ]
    size = len(json.dumps(messages))
    while size < num_bytes - 2000:
        start, id = rng.randrange(len(text) - 4000), f"call_{len(messages)}"
        function = {"name": "read", "arguments": json.dumps({"path": f"src/{start}.py"})}
        call = {"id": id, "type": "function", "function": function}
        messages += [
            {"role": "assistant", "content": "Reading.", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": id, "content": text[start : start + 3500]},
        ]
        size += len(json.dumps(messages[-2:]))
    messages.append({"role": "user", "content": f"Round {round_number}"})
    tool = {"type": "function", "function": {"name": "read", "parameters": {"type": "object"}}}
    body = {"model": "mock", "messages": messages, "tools": [tool], "stream": is_stream}
    return json.dumps(body).encode()


def http_request(body: bytes, session: int | None, extra_headers: str = "") -> bytes:
    name = "" if session is None else f"X-Session-ID: {session}\r\n"
    return (
        "POST /v1/chat/completions HTTP/1.1\r\nHost: 127.0.0.1\r\n"
        f"Content-Type: application/json\r\n{name}{extra_headers}"
        f"Content-Length: {len(body)}\r\n\r\n"
    ).encode() + body


class Server:
    def __init__(self, port: int, pid: int) -> None:
        self.port, self.process = port, psutil.Process(pid)

    def cpu_s(self) -> float:
        return sum(self.process.cpu_times()[:2])

    def rss_mb(self) -> float:
        return self.process.memory_info().rss / 1e6


@contextlib.contextmanager
def running(command: list, port: int):
    process = subprocess.Popen(
        list(map(str, command)), env=_OFFLINE, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )
    try:
        deadline = time.monotonic() + 60
        while not _answers(port):
            if process.poll() is not None or time.monotonic() > deadline:
                sys.exit(f"Did not start: {' '.join(process.args)}")
            time.sleep(0.1)
        yield Server(port, process.pid)
    finally:
        process.kill()
        process.wait()


def _answers(port: int) -> bool:
    request = urllib.request.Request(
        f"http://127.0.0.1:{port}/v1/chat/completions",
        agent_body(1000, 0),
        {"Content-Type": "application/json"},
    )
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as answer:
            return b"[DONE]" in answer.read()
    except OSError:
        return False


@contextlib.contextmanager
def mock_workers():
    """Yields the first worker, and all workers' URLs."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 65536), hard))
    ports = [free_port() for _ in range(NUM_WORKERS)]
    with running([sys.executable, "-m", __name__, *ports], ports[-1]) as server:
        yield server, [f"http://127.0.0.1:{port}" for port in ports]


def coda(urls: list[str], command: list[str] = CODA):
    port = free_port()
    flags = [f"--worker={url}" for url in urls]
    return running([*command, "gateway", f"--port={port}", *flags], port)


def peer(package: str, policy: str, urls: list[str]):
    port = free_port()
    command = [peers_python(), "-m", f"{package.replace('-', '_')}.launch_router"]
    command += ["--host", "127.0.0.1", "--port", port, "--worker-urls", *urls, "--policy", policy]
    command += ["--prometheus-host", "127.0.0.1", "--prometheus-port", free_port()]
    command += ["--worker-startup-check-interval", 1, "--balance-abs-threshold", 4]
    return running([*command, "--log-level", "error"], port)


@cache
def peers_python() -> Path:
    python = home() / "peer-routers/bin/python"
    uv = Path(sys.executable).with_name("uv")
    uv = uv if uv.exists() else "uv"
    if not python.exists():
        subprocess.run([uv, "venv", "-q", "-p", sys.executable, python.parents[1]], check=True)
    subprocess.run([uv, "pip", "install", "-q", "-p", python, *PEERS], check=True)
    return python


async def open_stream(port: int, request: bytes):
    """Returns the status, the reader and the writer once the headers have arrived."""
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    writer.write(request)
    head = await reader.readuntil(b"\r\n\r\n")
    return int(head.split()[1]), reader, writer


async def _serve_mocks(ports: list[int]) -> None:
    for port in ports:
        await asyncio.get_running_loop().create_server(MockWorker, "127.0.0.1", port, backlog=4096)
    await asyncio.Event().wait()


if __name__ == "__main__":
    uvloop.run(_serve_mocks([int(port) for port in sys.argv[1:]]))

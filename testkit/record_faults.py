"""Records what a worker sends, in each API, when it is overloaded, frozen, killed or stopped.

    python -m testkit.record_faults

This starts the real engine three times, with the tiny model, and rewrites `engine_faults.json`.
The mock workers replay that file (see `faults.py`), and a test observes them with this same code.

After SIGTERM, vLLM either aborts the open requests or leaves them silent for good. Both have been
seen, so that part of the recording can change from run to run.
"""

import asyncio
import contextlib
import itertools
import json
import os
import re
import tempfile
import urllib.request
from pathlib import Path

import aiohttp
import psutil

from coda import wire
from coda.fleet import shared_memory
from testkit import tiny_model
from testkit.faults import RECORDING
from testkit.servers import CODA, running

PATHS = ("/v1/chat/completions", "/v1/completions", "/v1/messages", "/v1/responses")
NUM_SLOTS = len(PATHS)
"""The requests that the worker runs at once. Later ones wait in its queue."""
MAX_REQUESTS = 5 * NUM_SLOTS
ENGINE_RUNS = (
    ("overloaded", "aborted", "core frozen", "front end frozen", "core killed"),
    ("front end killed",),
    ("terminated",),
)
"""The faults that one engine suffers in turn. It does not survive the last."""
FATAL = [faults[-1] for faults in ENGINE_RUNS]
_VARYING = {
    r'("(?:id|item_id|system_fingerprint)": ?)"[^"]*"': r'\1""',
    r'("(?:created|created_at|sequence_number|\w+_tokens)": ?)[1-9]\d*': r"\g<1>1",
    r'"text":" ?w[^"]*"': '"text":"w1"',
}


def request_body(path: str, is_stream: bool) -> dict:
    """A request that the tiny model needs most of a minute to answer."""
    body = {"model": "mock", "stream": is_stream, "temperature": 0}
    if path == "/v1/responses":
        return body | {"input": "w5 w6", "max_output_tokens": 8000}
    if path == "/v1/completions":
        return body | {"prompt": "w5 w6", "max_tokens": 8000}
    return body | {"messages": [{"role": "user", "content": "w5 w6"}], "max_tokens": 8000}


class Exchange:
    """One request, and all that has come back so far."""

    def __init__(self, client: aiohttp.ClientSession, path: str, **request) -> None:
        self.status, self.is_stream, self.data, self.ending = None, False, b"", "silent"
        self.task = asyncio.create_task(self._run(client, path, request))

    async def _run(self, client, path, request) -> None:
        try:
            async with client.request("POST" if request else "GET", path, **request) as response:
                self.status = response.status
                self.is_stream = response.content_type == "text/event-stream"
                async for piece in response.content.iter_any():
                    self.data += piece
            self.ending = "complete"
        except aiohttp.ClientConnectorError:
            self.ending = "refused"
        except aiohttp.ClientError:
            self.ending = "cut"

    @property
    def events(self) -> list[str]:
        return [event + "\n\n" for event in self.data.decode().split("\n\n")[:-1]]

    @property
    def has_output(self) -> bool:
        return any(map(_is_token, self.events))

    def summary(self, was_running: bool) -> dict:
        """`opening` names the events before the first token. `last` is what the fault caused."""
        summary = {"status": self.status, "ending": self.ending}
        if not self.is_stream:
            return summary | {"body": _steady(self.data.decode())}
        events = self.events
        tokens = [number for number, event in enumerate(events) if _is_token(event)]
        if was_running:  # A few more tokens may have been on their way.
            opening, last = events[: tokens[0]], events[tokens[-1] + 1 :]
        else:
            start = sum(map(_needs_no_engine, events))
            opening, last = events[:start], events[start:]
        return summary | {"opening": [*map(_name, opening)], "last": [*map(_steady, last)]}


def _steady(text: str) -> str:
    """Without the ids, times, counts and words that differ from run to run. A zero stays."""
    for pattern, replacement in _VARYING.items():
        text = re.sub(pattern, replacement, text)
    return text


def _name(event: str) -> str:
    return event.split()[1] if event.startswith("event:") else "chunk"


def _is_token(event: str) -> bool:
    is_delta = _name(event) == "chunk" or _name(event).endswith("delta")
    return is_delta and bool(re.search(r'"(?:content|text|delta)": ?"[^"]', event))


def _needs_no_engine(event: str) -> bool:
    return _name(event) in ("response.created", "response.in_progress")


async def observe(url: str, fault: str, cause, settle_s: float, paths=PATHS, headers=None) -> dict:
    """Fill the worker's slots and its queue, `await cause(fault)`, and then send new requests.

    `settle_s` is the time in which the worker does all that it is going to do. `headers` may give
    the requests of each phase their own headers.
    """
    connector = aiohttp.TCPConnector(force_close=True)
    async with aiohttp.ClientSession(url, connector=connector) as client:
        seen: dict[str, Exchange] = {}

        def start(phase: str, path: str, is_stream: bool) -> Exchange:
            body = request_body(path, is_stream)
            return Exchange(client, path, json=body, headers=(headers or {}).get(phase))

        def send(phase: str, *modes: bool) -> None:
            for path, is_stream in itertools.product(paths, modes):
                name = f"{phase} {'stream' if is_stream else 'whole'} {path}"
                seen[name] = start(phase, path, is_stream)

        send("running", True)
        async with asyncio.timeout(120):
            while not all(exchange.has_output for exchange in seen.values()):
                await asyncio.sleep(0.01)
        send("queued", True, False)
        room = MAX_REQUESTS - len(seen) if fault == "overloaded" else 0
        fillers = [start("queued", paths[0], True) for _ in range(room)]
        await asyncio.sleep(settle_s)
        await cause(fault)
        await asyncio.sleep(settle_s * (3 if fault in FATAL else 1))
        if fault != "aborted":  # It is over, and later requests are served as usual.
            send("new", True, False)
        seen |= {path: Exchange(client, path) for path in ("/health", wire.SNAPSHOT_PATH)}
        await asyncio.sleep(settle_s)
        summaries = {name: seen[name].summary(name.startswith("running")) for name in seen}
        for exchange in (*seen.values(), *fillers):
            exchange.task.cancel()
    del summaries["/health"]["body"], summaries[wire.SNAPSHOT_PATH]["body"]
    if fault == "overloaded":  # The requests that it had accepted go on as usual.
        return {n: s for n, s in summaries.items() if not n.startswith(("running", "queued"))}
    return summaries


def _record_one_engine(model: Path, faults: tuple[str, ...]) -> dict:
    flags = [f"--max-num-seqs={NUM_SLOTS}", f"--max-num-queued-reqs={MAX_REQUESTS}", "--dram=0"]
    flags += ["--served-model-name=mock", "--kv-cache-memory-bytes=64000000"]
    env = os.environ | {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}
    env["VLLM_SERVER_DEV_MODE"] = "1"  # For /abort_requests.
    with running(*CODA, "worker", model, *flags, env=env) as server:
        front = psutil.Process(server.process.pid)
        children = front.children(recursive=True)
        (core,) = [child for child in children if "EngineCor" in child.name()]
        causes = {
            "overloaded": lambda: None,
            "aborted": lambda: urllib.request.urlopen(
                f"{server.url}/abort_requests", b"{}"
            ).close(),
            "core frozen": core.suspend,
            "front end frozen": front.suspend,
            "core killed": core.kill,
            "front end killed": front.kill,
            "terminated": front.terminate,
        }

        async def cause(fault: str) -> None:
            causes[fault]()

        async def suffer_all() -> dict:
            recording = {}
            for fault in faults:
                recording[fault] = await observe(server.url, fault, cause, settle_s=3)
                if fault not in FATAL:
                    core.resume()
                    front.resume()
                    await asyncio.sleep(3)
            return recording

        try:
            return asyncio.run(suffer_all())
        finally:
            for process in (front, *children):
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()


def main() -> None:
    recording = {}
    with tempfile.TemporaryDirectory() as folder:
        model = tiny_model.write(Path(folder))
        for faults in ENGINE_RUNS:
            recording |= _record_one_engine(model, faults)
    RECORDING.write_text(json.dumps(recording, indent=1) + "\n")
    shared_memory.sweep()


if __name__ == "__main__":
    main()

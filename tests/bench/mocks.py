"""A completions server with a perfect prefix cache, on a real socket."""

import asyncio
import json
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

from aiohttp import web
from aiohttp.test_utils import TestServer

from testkit import faults


@dataclass
class Seen:
    body: dict
    headers: dict
    output: list


@dataclass
class MockServer:
    gives_token_ids: bool = True
    is_strict: bool = False
    """Refuses vLLM's extra fields."""
    api_key: str | None = None
    max_model_len: int | None = None
    faults: list = field(default_factory=list)
    """For the next requests in turn: an HTTP status, "cut", "error", "garbage" or "hang"."""
    first_token_s: float = 0.005
    seen: list = field(default_factory=list)
    lookups: int = 1000
    hits: int = 1000
    url: str = ""

    async def models(self, request):
        if self.api_key and request.headers.get("Authorization") != f"Bearer {self.api_key}":
            raise web.HTTPUnauthorized
        return web.json_response({"data": [{"id": "tiny", "max_model_len": self.max_model_len}]})

    async def metrics(self, request):
        name = "vllm:prompt_tokens_cached_by_source_total"
        return web.Response(
            text=f'{name}{{engine="0",source="device"}} {self.hits * 0.5}\n'
            f'{name}{{engine="1",source="device"}} {self.hits * 0.25}\n'
            f'{name}{{engine="0",source="host"}} {self.hits * 0.25}\n'
            f'{name}{{engine="0",source="p2p"}} 0\n'
            f"vllm:prefix_cache_queries_total {self.lookups}\n"
        )

    async def completions(self, request):
        body = await request.json()
        fault = self.faults.pop(0) if self.faults else None
        if body["model"] != "tiny":
            return _error(404, "The model does not exist.")
        for name in ("ignore_eos", "return_token_ids"):
            if self.is_strict and name in body:
                return _error(400, f"Unrecognized request argument supplied: {name}")
        if isinstance(fault, int):
            return _error(fault, "no \x1b[31mroom")

        prompt = body["prompt"]
        output = [1000 + len(self.seen) + i for i in range(body["max_tokens"])]
        earlier = (seen.body["prompt"] + seen.output for seen in self.seen[-50:])
        cached = max((_shared_length(prompt, other) for other in earlier), default=0)
        self.seen.append(Seen(body, dict(request.headers), output))
        self.lookups += len(prompt)
        self.hits += cached

        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        await response.write(b": heartbeat\n\n" + _event({"choices": [{"text": ""}]}))
        await asyncio.sleep(3600 if fault == "hang" else self.first_token_s)
        for start in range(0, len(output), 2):
            choice = {"text": "ab"}
            if self.gives_token_ids and body.get("return_token_ids"):
                choice["token_ids"] = output[start : start + 2]
                choice["prompt_token_ids"] = None if start else prompt
            await response.write(_event({"choices": [choice]}))
        if fault == "error":
            await response.write(faults.reaction("core killed", "running", True, request.path).data)
        elif fault == "garbage":
            await response.write(b"data: <html>\n\n")
        elif fault != "cut":
            details = {"cached_tokens": cached}
            usage = {"completion_tokens": len(output), "prompt_tokens_details": details}
            await response.write(_event({"choices": [], "usage": usage}) + b"data: [DONE]\n\n")
        return response


def _shared_length(a, b):
    differing = (i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y)
    return next(differing, min(len(a), len(b)))


def _event(fields):
    return f"data: {json.dumps(fields)}\r\n\r\n".encode()


def _error(status, message):
    return web.json_response({"error": {"message": message}}, status=status)


@asynccontextmanager
async def mock_server(**options):
    mock = MockServer(**options)
    app = web.Application(client_max_size=2**26)
    app.router.add_get("/v1/models", mock.models)
    app.router.add_get("/metrics", mock.metrics)
    app.router.add_post("/v1/completions", mock.completions)
    async with TestServer(app) as server:
        mock.url = str(server.make_url(""))
        yield mock

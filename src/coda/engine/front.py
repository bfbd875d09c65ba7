"""Coda in a worker's API process: the key that guards every route, and the gateway's routes."""

import asyncio
import hmac
import os
from collections.abc import Iterator
from contextlib import suppress
from typing import Annotated, Any

import msgspec
from prometheus_client.core import CounterMetricFamily
from prometheus_client.registry import Collector
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send
from vllm.v1.engine.exceptions import EngineDeadError
from vllm.v1.metrics.prometheus import get_prometheus_registry

from coda import wire

MAX_BODY_BYTES = 8 << 20
COUNTERS_TIMEOUT_S = 1.0
"""A scrape during a longer step gets the previous counts."""

_RoundEnds = Annotated[list[wire.RoundEnd], msgspec.Meta(max_length=wire.MAX_ROUND_ENDS)]


class WorkerFront:
    """ASGI middleware. vLLM's own `--api-key` leaves routes such as `/invocations` open."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        key = os.environ.get(wire.WORKER_KEY_VARIABLE)
        self._authorization = f"Bearer {key}".encode() if key else None
        self._counters = _Counters()
        get_prometheus_registry().register(self._counters)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._app(scope, receive, send)
        if not self._is_allowed(scope):
            if scope["type"] == "websocket":
                return await send({"type": "websocket.close"})
            refusal = _error(401, "This worker needs its key. Send requests to the gateway.")
            return await refusal(scope, receive, send)
        try:
            response = await self._answer(scope, receive)
        except EngineDeadError:
            response = _error(503, "The engine has stopped.")
        await (response or self._app)(scope, receive, send)

    def _is_allowed(self, scope: Scope) -> bool:
        if self._authorization is None or scope["path"] == "/health":
            return True
        given = dict(scope["headers"]).get(b"authorization", b"")
        return hmac.compare_digest(given, self._authorization)

    async def _answer(self, scope: Scope, receive: Receive) -> Response | None:
        """None for what vLLM answers."""
        route = scope.get("method"), scope["path"]
        if route == ("GET", wire.SNAPSHOT_PATH):
            return Response(await _ask(scope, "coda_snapshot"), media_type="application/json")
        if route == ("POST", wire.ROUND_ENDS_PATH):
            return await _report_round_ends(Request(scope, receive))
        if route == ("GET", "/metrics"):
            with suppress(TimeoutError):
                counting = asyncio.shield(_ask(scope, "coda_counters"))
                self._counters.values = await asyncio.wait_for(counting, COUNTERS_TIMEOUT_S)
        return None


async def _ask(scope: Scope, method: str, *args: object) -> Any:
    return await scope["app"].state.engine_client.engine_core.call_utility_async(method, *args)


async def _report_round_ends(request: Request) -> Response:
    body = bytearray()
    async for part in request.stream():
        body += part
        if len(body) > MAX_BODY_BYTES:
            return _error(413, f"The body is over {MAX_BODY_BYTES >> 20} MiB.")
    try:
        ends = msgspec.json.decode(body, type=_RoundEnds)
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        return _error(400, f"Not a list of round ends: {error}")
    for end in ends:
        end.tools[:] = [name[: wire.MAX_TOOL_NAME_CHARS] for name in end.tools[: wire.MAX_TOOLS]]
    await _ask(request.scope, "coda_round_ends", msgspec.json.encode(ends))
    return Response(status_code=204)


def _error(status: int, message: str) -> Response:
    return JSONResponse({"error": {"message": message, "code": status}}, status)


class _Counters(Collector):
    def __init__(self) -> None:
        self.values: dict[str, int] = {}

    def collect(self) -> Iterator[CounterMetricFamily]:
        yield CounterMetricFamily(
            "coda_worker_admissions_reordered",
            "Admission decisions that moved a request past the head of the queue.",
            self.values.get("admissions_reordered", 0),
        )
        steps = CounterMetricFamily(
            "coda_worker_attention_steps", "Steps with decode rows, by plan.", labels=["plan"]
        )
        for name, value in self.values.items():
            if name.startswith("plan:"):
                steps.add_metric([name.removeprefix("plan:")], value)
        yield steps

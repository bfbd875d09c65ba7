"""Coda in a worker's API process: the gateway's routes, the administrator's, and the counters."""

import asyncio
import os
from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated, Any

import msgspec
from prometheus_client.core import CounterMetricFamily, Metric
from prometheus_client.registry import Collector
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send
from vllm import envs
from vllm.v1.engine.exceptions import EngineDeadError
from vllm.v1.metrics.prometheus import get_prometheus_registry

from coda import wire
from coda.engine.compat import speculation, support
from coda.engine.control.keys import KeyCheck, bears, error, needs_key
from coda.engine.control.watchdog import Watchdog
from coda.engine.start import additions
from coda.errors import UserError
from coda.settings import preset

if TYPE_CHECKING:
    from coda.engine.prompts.front_end import FrontEnd

MAX_BODY_BYTES = 8 << 20
COUNTERS_TIMEOUT_S = 1.0
"""A scrape during a longer step gets the previous counts."""

_RoundEnds = Annotated[list[wire.RoundEnd], msgspec.Meta(max_length=wire.MAX_ROUND_ENDS)]
_SessionKey = Annotated[str, msgspec.Meta(max_length=wire.MAX_SESSION_KEY_CHARS)]


class _Refusal(Exception):
    """Its arguments are the status and the message."""


class WorkerFront:
    """ASGI middleware. Beside another scheduler than Coda's, it adds no routes."""

    def __init__(self, app: ASGIApp) -> None:
        self._vllm = KeyCheck(app)
        self._admin_key = os.environ.get(wire.ADMIN_KEY_VARIABLE)
        self._counters = _Counters()
        self._watchdog: Watchdog | None = None
        self._front_end: FrontEnd | None = None
        get_prometheus_registry().register(self._counters)
        if "drafts" not in support.off():
            speculation.allow_beams_of_listed_tokens()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        response, state = None, scope["app"].state
        self._watchdog = self._watchdog or Watchdog(state)
        if scope["type"] == "lifespan" and state.args.scheduler_cls == additions.SCHEDULER:
            self._start_front_end(state)
        if scope["type"] == "http" and self._watchdog.has_given_up:
            response = error(503, "The engine has stopped.")
        elif scope["type"] == "http" and state.args.scheduler_cls == additions.SCHEDULER:
            scope["headers"] = wire.carry_user(scope["headers"])
            try:
                response = await self._answer(Request(scope, receive))
            except EngineDeadError:
                response = error(503, "The engine has stopped.")
            except _Refusal as refusal:
                response = error(*refusal.args)
        await (response or self._vllm)(scope, receive, send)

    def _start_front_end(self, state: Any) -> None:
        if "prompts" not in support.off():
            from coda.engine.prompts.front_end import FrontEnd

            self._front_end = FrontEnd(state)
            get_prometheus_registry().register(self._front_end)

    async def _answer(self, request: Request) -> Response | None:
        """None for what vLLM answers."""
        scope = request.scope
        route = scope["method"], scope["path"]
        if scope["path"] == wire.POLICY_PATH:
            return await self._administer(request)
        if not self._vllm.admits(scope):
            return None
        if route == ("GET", "/metrics"):
            with suppress(TimeoutError):
                counting = asyncio.shield(_ask(scope, "coda_counters"))
                self._counters.values = await asyncio.wait_for(counting, COUNTERS_TIMEOUT_S)
        if (handler := _GATEWAY_ROUTES.get(route)) is None:
            return None
        api_keys = scope["app"].state.args.api_key or [envs.VLLM_API_KEY]
        if any(api_keys) and not bears(scope, filter(None, api_keys)):
            return needs_key()
        return await handler(request)

    async def _administer(self, request: Request) -> Response:
        if not self._admin_key:
            return error(403, f"Switching is off: the worker has no {wire.ADMIN_KEY_VARIABLE}.")
        if not bears(request.scope, [self._admin_key]):
            return error(401, f"This needs the worker's {wire.ADMIN_KEY_VARIABLE}.")
        if request.method == "POST":
            await _switch(request)
        elif request.method != "GET":
            return error(405, "Use GET or POST.")
        status = msgspec.json.decode(await _ask(request.scope, "coda_status"), type=wire.Status)
        if self._front_end:
            status = await self._front_end.add_to(status)
        return Response(msgspec.json.encode(status), media_type="application/json")


async def _ask(scope: Scope, method: str, *args: object) -> Any:
    return await scope["app"].state.engine_client.engine_core.call_utility_async(method, *args)


def _seen_snapshot(request: Request) -> int | None:
    if (seen := request.query_params.get("seen")) is None:
        return None
    if not (seen.isdecimal() and len(seen) < 19):
        raise _Refusal(400, "seen must be the sequence number of a snapshot.")
    return int(seen)


async def _read(request: Request, kind: Any, name: str) -> Any:
    body = bytearray()
    try:
        async for part in request.stream():
            body += part
            if len(body) > MAX_BODY_BYTES:
                raise _Refusal(413, f"The body is over {MAX_BODY_BYTES >> 20} MiB.")
        return msgspec.json.decode(body, type=kind)
    except (msgspec.DecodeError, ValueError, RecursionError, ClientDisconnect) as problem:
        raise _Refusal(400, f"Not {name}: {problem}") from None


async def _snapshot(request: Request) -> Response:
    snapshot = await _ask(request.scope, "coda_snapshot", _seen_snapshot(request))
    return Response(snapshot, media_type="application/json")


async def _report_round_ends(request: Request) -> Response:
    ends = await _read(request, _RoundEnds, "a list of round ends")
    for end in ends:
        end.tools[:] = [name[: wire.MAX_TOOL_NAME_CHARS] for name in end.tools[: wire.MAX_TOOLS]]
    await _ask(request.scope, "coda_round_ends", msgspec.json.encode(ends))
    return Response(status_code=204)


async def _context(request: Request) -> Response:
    session = await _read(request, _SessionKey, "a session's key")
    context = await _ask(request.scope, "coda_context", session)
    return Response(context, media_type="application/json")


async def _hand_over(request: Request) -> Response:
    handed = await _read(request, wire.HandOver, "a hand-over")
    if wire.session_of(handed.context.session) != handed.context.session:
        raise _Refusal(400, "Not a hand-over: its session's key is empty or too long.")
    num_tokens = await _ask(request.scope, "coda_hand_over", msgspec.json.encode(handed))
    return Response(str(num_tokens), media_type="application/json")


_GATEWAY_ROUTES = {
    ("GET", wire.SNAPSHOT_PATH): _snapshot,
    ("POST", wire.ROUND_ENDS_PATH): _report_round_ends,
    ("POST", wire.CONTEXT_PATH): _context,
    ("POST", wire.HAND_OVER_PATH): _hand_over,
}


async def _switch(request: Request) -> None:
    switch = await _read(request, wire.Switch, "a switch")
    if switch.preset is not None:
        try:
            preset(switch.preset[:100])
        except UserError as unknown:
            raise _Refusal(400, str(unknown)) from None
    if not await _ask(request.scope, "coda_switch", switch.preset, switch.observe):
        raise _Refusal(409, "A policy has failed here. The worker is stock vLLM until it restarts.")


class _Counters(Collector):
    def __init__(self) -> None:
        self.values: dict[str, dict[str, int]] = {}

    def collect(self) -> Iterator[Metric]:
        for name, about in (
            ("admissions_reordered", "Admissions that moved a request past the head of the queue."),
            ("pauses", "Running requests that lent their memory to a more urgent one."),
            ("background_pauses", "Background requests that were paused to make room."),
        ):
            count = self.values.get("scheduler", {}).get(name, 0)
            yield CounterMetricFamily(f"coda_worker_{name}", about, count)
        for name, label, about in (
            ("attention_steps", "plan", "Steps with decode rows, by plan."),
            ("remote_fetches", "outcome", "Contexts that another host was named for, by outcome."),
            ("observed", "kind", "While observing: decisions seen, and those Coda would change."),
        ):
            family = CounterMetricFamily(f"coda_worker_{name}", about, labels=[label])
            for value, count in self.values.get(name, {}).items():
                family.add_metric([value], count)
            yield family

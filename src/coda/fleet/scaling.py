"""The administrator's route that shows the workers on Ray, and changes their number."""

import asyncio
from collections.abc import Callable
from enum import StrEnum
from typing import Annotated

import msgspec
from aiohttp import web

from coda.fleet import FLEET_PATH, MAX_WORKERS
from coda.gateway.request.access import Access, Caller
from coda.gateway.request.protocols import ApiError
from coda.gateway.server import Gateway

_MAX_BODY_BYTES = 1024
_BODY_TIMEOUT_S = 10


class State(StrEnum):
    WAITING = "waiting"
    """No node has room for it yet."""
    STARTING = "starting"
    """It has a node, but is loading, restarting or not answering."""
    SERVING = "serving"
    DRAINING = "draining"


class WorkerStatus(msgspec.Struct, frozen=True):
    name: str
    state: State
    host: str | None
    url: str | None
    dram_bytes: int | None


class FleetStatus(msgspec.Struct, frozen=True):
    num_workers: int
    """The number wanted. `workers` also lists those that are being removed."""
    workers: list[WorkerStatus]


class _Resize(msgspec.Struct, forbid_unknown_fields=True):
    num_workers: Annotated[int, msgspec.Meta(ge=1, le=MAX_WORKERS)]


def mount(
    gateway: Gateway, status: Callable[[], FleetStatus], resize: Callable[[int], None]
) -> None:
    async def handle(request: web.BaseRequest, caller: Caller) -> web.Response:
        if request.method == "PUT":
            resize(await _wanted(request))
        return web.Response(body=msgspec.json.encode(status()), content_type="application/json")

    for method in ("GET", "PUT"):
        gateway.mount(method, FLEET_PATH, handle, Access.ADMIN)


async def _wanted(request: web.BaseRequest) -> int:
    try:
        async with asyncio.timeout(_BODY_TIMEOUT_S):
            await request.content.readexactly(_MAX_BODY_BYTES + 1)
    except asyncio.IncompleteReadError as whole:
        body = whole.partial
    except TimeoutError:
        raise ApiError(408, f"The body did not arrive within {_BODY_TIMEOUT_S} s.") from None
    else:
        raise ApiError(413, f"The body may have at most {_MAX_BODY_BYTES} bytes.")
    try:
        return msgspec.json.decode(body, type=_Resize).num_workers
    except (msgspec.DecodeError, UnicodeDecodeError):
        raise ApiError(400, f'Send {{"num_workers": N}}, N from 1 to {MAX_WORKERS}.') from None

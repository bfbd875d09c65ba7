"""The administrator's route that restarts one of the workers that `coda serve` supervises."""

from collections.abc import Callable

from aiohttp import web

from coda.fleet import RESTART_PATH
from coda.gateway.request.access import Access, Caller
from coda.gateway.request.protocols import ApiError
from coda.gateway.server import Gateway


def mount(gateway: Gateway, restart: Callable[[str], bool]) -> None:
    """`restart` begins to restart the worker at a URL, and returns False if it has none there."""

    async def handle(request: web.BaseRequest, caller: Caller) -> web.Response:
        worker = gateway.pool.find(request.query.get("worker", ""))
        if worker is None or not restart(worker.link.url):
            raise ApiError(404, "This server has started no such worker. Name it as ?worker=URL.")
        return web.Response(status=202)

    gateway.mount("POST", RESTART_PATH, handle, Access.ADMIN)

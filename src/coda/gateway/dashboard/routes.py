"""The dashboard's routes.

The page's files hold no data and need no key. The page sends the key in a header and there is no
cookie, so another site's request carries no authority.
"""

import asyncio
import contextlib
import json
import time
from collections.abc import Iterator
from functools import partial
from importlib.resources import files

from aiohttp import web

from coda.gateway.dashboard import views
from coda.gateway.dashboard.journal import MAX_ENDED, Entry, Journal
from coda.gateway.dashboard.trends import HISTORY_S, SAMPLE_S, Trends
from coda.gateway.history.keeper import History
from coda.gateway.net.pages import HEADERS, send_file
from coda.gateway.reporting.scores import Scores
from coda.gateway.request.access import Access, Caller, Handler
from coda.gateway.request.protocols import ApiError
from coda.gateway.workers.events import Observers
from coda.gateway.workers.pool import Pool

PATH = "/dashboard"
DRAIN_PATH = "/admin/drain"
_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}


class Dashboard:
    def __init__(
        self, pool: Pool, scores: Scores, observers: Observers, has_keys: bool, history: History
    ) -> None:
        self._history = history
        self._pool, self._scores, self._slo, self._has_keys = pool, scores, scores.slo, has_keys
        self._journal = Journal()
        self._trends = Trends(scores, pool.workers)
        observers.append(self._journal)

    def routes(self) -> Iterator[tuple[str, str, Handler, Access]]:
        for file in (files(__package__) / "static").iterdir():
            if content_type := _TYPES.get(file.name.rpartition(".")[2]):
                path = PATH if file.name == "index.html" else f"{PATH}/{file.name}"
                handler = partial(send_file, file.read_bytes(), content_type)
                yield "GET", path, handler, Access.PUBLIC
        yield "GET", f"{PATH}/", _drop_slash, Access.PUBLIC
        yield "GET", f"{PATH}/state", self.state, Access.USER
        yield "GET", f"{PATH}/request", self.request, Access.USER
        for method in ("POST", "DELETE"):
            yield method, DRAIN_PATH, self.drain, Access.ADMIN

    async def sample(self) -> None:
        while True:
            await asyncio.sleep(SAMPLE_S)
            self._trends.sample()

    async def state(self, request: web.BaseRequest, caller: Caller) -> web.Response:
        trend_s = _whole_number(request, "trend_s", 900, HISTORY_S)
        timeline_s = _whole_number(request, "timeline_s", 120, HISTORY_S)
        entries, found = list(self._visible(caller)), None
        if text := request.query.get("find"):
            entries = [entry for entry in entries if views.matches(entry, text)]
            found = next((e.serial for e in entries if e.round.request_id == text), None)
        self._scores.catch_up()
        now, slo, trends, workers = time.monotonic(), self._slo, self._trends, self._pool.workers
        history = [figures for figures in trends.history if figures.at >= now - trend_s]
        return _json(
            {
                "now": now,
                "user": caller.name,
                "is_admin": caller.is_admin,
                "sees_all": caller.is_admin or not self._has_keys,
                "slo": [slo.ttft_ms(0), slo.ttft_ms_per_1k, slo.tbt_ms],
                "history": [figures._asdict() for figures in (*history, trends.of_fleet(now))],
                "policies": views.policies(workers, trends, now),
                "workers": [views.worker_row(worker, trends, now) for worker in workers],
                "sessions": views.sessions(entries, slo, now, timeline_s),
                "found": found,
            }
        )

    async def request(self, request: web.BaseRequest, caller: Caller) -> web.Response:
        serial = _whole_number(request, "serial", 0, 10**15)
        for entry in self._visible(caller):
            if entry.serial == serial:
                return _json(views.request(entry, self._slo, time.monotonic()))
        raise ApiError(404, f"No such request. The gateway remembers the last {MAX_ENDED:,}.")

    async def drain(self, request: web.BaseRequest, caller: Caller) -> web.Response:
        """POST drains the worker, and DELETE puts it back."""
        pool = self._pool
        worker = pool.find(request.query.get("worker", ""))
        if worker is None:
            raise ApiError(404, "No such worker. Name one by its URL, as ?worker=URL.")
        url = worker.link.url
        self._history.drains.set(worker, request.method == "POST")
        return _json(
            {"worker": url, "draining": worker.is_draining, "open_requests": len(worker.tickets)}
        )

    def _visible(self, caller: Caller) -> Iterator[Entry]:
        if caller.is_admin or not self._has_keys:
            return iter(self._journal)
        return (entry for entry in self._journal if entry.round.user_id == caller.id)


def _whole_number(request: web.BaseRequest, name: str, default: int, most: int) -> int:
    with contextlib.suppress(ValueError):
        if 0 <= (value := int(request.query.get(name, default))) <= most:
            return value
    raise ApiError(400, f"{name} must be a whole number from 0 to {most}.")


def _json(value: object) -> web.Response:
    # Unlike msgspec, this survives a name that is not valid Unicode.
    return web.json_response(text=json.dumps(value, separators=(",", ":")), headers=HEADERS)


async def _drop_slash(request: web.BaseRequest, caller: Caller) -> web.Response:
    """The page's links are relative, so that it also works under a proxy's prefix."""
    return web.Response(status=308, headers={"Location": f"..{PATH}"})

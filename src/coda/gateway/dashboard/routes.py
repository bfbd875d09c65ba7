"""The dashboard's routes.

The page's files hold no data and need no key. The page sends the key in a header and there is no
cookie, so another site's request carries no authority.
"""

import json
import time
from collections.abc import Iterator
from functools import partial
from importlib.resources import files
from itertools import islice

from aiohttp import web
from msgspec.structs import asdict

from coda import wire
from coda.gateway.config import GatewayConfig
from coda.gateway.dashboard import health, prefixes, views
from coda.gateway.dashboard.trends import Json, Trends
from coda.gateway.history import figures
from coda.gateway.history.figures import Span
from coda.gateway.history.keeper import History
from coda.gateway.history.questions import MAX_TIME_S, text, whole_number
from coda.gateway.history.routes import visible_to
from coda.gateway.net.pages import HEADERS, send_file
from coda.gateway.reporting.scores import Scores
from coda.gateway.request.access import ANYONE, Access, Caller, Handler
from coda.gateway.request.protocols import ApiError
from coda.gateway.workers.pool import Pool

MAX_LISTED = 50
MAX_DRAWN = 2000
"""The timeline is made from at most this many of its span's latest requests."""
_MAX_TIMELINE_S = 3600
_MAX_KEPT_TRENDS = 16
PATH = "/dashboard"
_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}


class Dashboard:
    def __init__(self, config: GatewayConfig, pool: Pool, history: History, scores: Scores) -> None:
        self._config, self._pool, self._history, self._scores = config, pool, history, scores
        self._started_at = time.time()
        self._kept_trends: dict[tuple[Span, str], tuple[float, Trends]] = {}

    def routes(self) -> Iterator[tuple[str, str, Handler, Access]]:
        for file in (files(__package__) / "static").iterdir():
            if content_type := _TYPES.get(file.name.rpartition(".")[2]):
                path = PATH if file.name == "index.html" else f"{PATH}/{file.name}"
                handler = partial(send_file, file.read_bytes(), content_type)
                yield "GET", path, handler, Access.PUBLIC
        yield "GET", f"{PATH}/", _drop_slash, Access.PUBLIC
        yield "GET", f"{PATH}/state", self.state, Access.USER
        yield "GET", f"{PATH}/request", self.request, Access.USER
        yield "GET", f"{PATH}/prefixes", self.lost_prefixes, Access.USER
        for method in ("POST", "DELETE"):
            yield method, wire.DRAIN_PATH, self.drain, Access.ADMIN
        yield "GET", wire.DRAIN_PATH, self.drains, Access.ADMIN

    async def state(self, request: web.BaseRequest, caller: Caller) -> web.Response:
        """The workers and the health line are shown even if the history cannot be read."""
        query, config, history, pool = request.query, self._config, self._history, self._pool
        max_span_s = config.history.days * 86400
        span_s = min(max(whole_number(query, "span_s", 900, MAX_TIME_S), 60), max_span_s)
        timeline_s = whole_number(query, "timeline_s", 60, _MAX_TIMELINE_S, least=1)
        end = whole_number(query, "until", 0, MAX_TIME_S)
        service_class = (
            wire.BACKGROUND if query.get("class") == wire.BACKGROUND else wire.INTERACTIVE
        )
        user_id, find = visible_to(caller, config.has_keys), text(query, "find")
        await history.catch_up()
        now = time.time()
        until = min(end or now, now)
        span = Span.covering(until - span_s, until, now)
        trends, unread = Trends(span, service_class), ""
        recent: dict[figures.Source, figures.Totals] = {}
        requests: Json = {"sessions": {"total": 0, "shown": []}, "listed": [], "exact": None}
        try:
            last = Span.covering(now - health.WINDOW_S, now, now)
            recent = await history.read(partial(figures.by_source, span=last))
            trends = await self._trends(span, service_class, now)
            requests = await self._requests(user_id, find, until, span_s, timeline_s, service_class)
        except ApiError as error:
            unread = error.message
        ledger, slo = history.ledger, config.slo
        verdict = health.judge(pool.workers, recent, self._scores.longest_wait_s(), history.problem)
        return _json(
            {
                "now": now,
                "started_at": self._started_at,
                "user": None if caller is ANYONE else caller.name,
                "is_admin": caller.is_admin,
                "sees_all": user_id is None,
                "takes_keys": config.has_keys or config.admin_key is not None,
                "is_in_file": history.is_in_file,
                "max_span_s": max_span_s,
                "unread": unread,
                "health": verdict._asdict(),
                "slo": [slo.ttft_ms(0), slo.ttft_ms_per_1k, slo.tbt_ms],
                "target": health.TARGET_ATTAINMENT,
                "since": until - span_s,
                "until": until,
                "step": span.step,
                "total": trends.summaries()[()],
                "points": trends.points,
                "parts": trends.parts(),
                "classes": trends.classes(),
                "policies": views.policies(pool, ledger, trends),
                "workers": views.workers(pool, ledger, trends),
                **requests,
            }
        )

    async def _trends(self, span: Span, service_class: str, now: float) -> Trends:
        """Figures that were slow to read are kept for a while, so that open pages cost little."""
        kept, key = self._kept_trends, (span, service_class)
        if key in kept and time.monotonic() < kept[key][0]:
            return kept[key][1]
        began = time.monotonic()
        trends = await self._history.read(lambda db: Trends.read(db, span, service_class, now))
        if (took_s := time.monotonic() - began) > 0.1 and span.step > figures.FINEST_STEP_S:
            if len(kept) >= _MAX_KEPT_TRENDS:
                kept.clear()
            kept[key] = time.monotonic() + 20 * took_s, trends
        return trends

    async def _requests(
        self,
        user_id: str | None,
        find: str | None,
        until: float,
        span_s: int,
        timeline_s: int,
        service_class: str,
    ) -> Json:
        search = partial(self._history.search, user_id)
        until_ms = int(until * 1000)
        since_ms, drawn_since_ms = until_ms - span_s * 1000, until_ms - timeline_s * 1000
        # A tool call that began before the timeline does may still reach into it.
        drawn = await search(
            lambda s: s.open_between(drawn_since_ms - timeline_s * 1000, until_ms, MAX_DRAWN)
        )
        # The longest open requests matter most, and may have arrived before all of those.
        oldest = [entry.id for entry in islice(self._history.ledger.open.values(), MAX_LISTED)]
        if missing := list({*oldest} - {record.id for record in drawn}):
            drawn += (
                r for r in await search(lambda s: s.by_rows(missing)) if r.arrived_ms < until_ms
            )
        exact = []
        if find:
            exact = await search(lambda s: s.by_id(find, MAX_LISTED))
            others = await search(lambda s: s.matching(find, since_ms, until_ms, MAX_LISTED))
            listed = list({record.id: record for record in exact + others}.values())
            drawn = [record for record in drawn if record.matches(find)]
        else:
            listed = await search(lambda s: s.notable(since_ms, until_ms, MAX_LISTED))
        return {
            "sessions": views.sessions(drawn, drawn_since_ms, until_ms, service_class),
            "listed": [views.listed(record) for record in listed[:MAX_LISTED]],
            "exact": str(exact[0].id) if exact else None,
        }

    async def request(self, request: web.BaseRequest, caller: Caller) -> web.Response:
        row = whole_number(request.query, "row", None, 2**63 - 1)
        user_id = visible_to(caller, self._config.has_keys)
        for record in await self._history.search(user_id, lambda search: search.by_rows([row])):
            return _json(views.request(record))
        raise ApiError(404, "The history does not have this request, or no longer has it.")

    async def lost_prefixes(self, request: web.BaseRequest, caller: Caller) -> web.Response:
        since, until = (
            whole_number(request.query, n, None, MAX_TIME_S) for n in ("since", "until")
        )
        user_id = visible_to(caller, self._config.has_keys)
        await self._history.catch_up()
        return _json(await self._history.read(lambda db: prefixes.read(db, since, until, user_id)))

    async def drain(self, request: web.BaseRequest, caller: Caller) -> web.Response:
        """POST drains the worker, and DELETE puts it back."""
        worker = self._pool.find(request.query.get("worker", ""))
        if worker is None:
            raise ApiError(404, "No such worker. Name one by its URL, as ?worker=URL.")
        self._history.drains.set(worker, request.method == "POST")
        return _json(asdict(self._pool.drain_status(worker)))

    async def drains(self, request: web.BaseRequest, caller: Caller) -> web.Response:
        return _json([asdict(self._pool.drain_status(worker)) for worker in self._pool.workers])


def _json(value: object) -> web.Response:
    # Unlike msgspec, this survives a name that is not valid Unicode.
    return web.json_response(text=json.dumps(value, separators=(",", ":")), headers=HEADERS)


async def _drop_slash(request: web.BaseRequest, caller: Caller) -> web.Response:
    """The page's links are relative, so that it also works under a proxy's prefix."""
    return web.Response(status=308, headers={"Location": f"..{PATH}"})

"""The routes behind `coda why` and `coda usage`. A user's key shows only that user's requests."""

from collections.abc import Iterator

import msgspec
from aiohttp import web

from coda.gateway.history.keeper import History
from coda.gateway.history.questions import QUESTIONS
from coda.gateway.history.record import Record, mark_cut_off
from coda.gateway.request.access import Access, Caller, Handler
from coda.gateway.request.protocols import ApiError


class HistoryRoutes:
    def __init__(self, history: History, has_keys: bool) -> None:
        self._history, self._has_keys = history, has_keys

    def routes(self) -> Iterator[tuple[str, str, Handler, Access]]:
        for path in QUESTIONS:
            yield "GET", path, self._answer, Access.USER

    async def _answer(self, request: web.BaseRequest, caller: Caller) -> web.Response:
        history, query, question = self._history, request.query, QUESTIONS[request.path]
        user_id = visible_to(caller, self._has_keys)
        if user_id and query.get("user", user_id) not in (caller.id, caller.name):
            raise ApiError(403, "This key shows only its own user. Use the administrator's key.")
        await history.wait_for_accounts()
        await history.catch_up()
        answer = await history.read(lambda db: question(db, query, user_id))
        mark_cut_off(answer.requests, history.ledger.run)
        answer.is_in_file, answer.problem = history.is_in_file, history.problem
        answer.sees_all = user_id is None
        answer.requests = [Record(**msgspec.structs.asdict(row)) for row in answer.requests]
        return web.Response(
            body=msgspec.json.encode(answer),
            content_type="application/json",
            headers={"Cache-Control": "no-store"},
        )


def visible_to(caller: Caller, has_keys: bool) -> str | None:
    """The id of the one user whose requests the caller may see, or None for everybody's."""
    return None if caller.is_admin or not has_keys else caller.id

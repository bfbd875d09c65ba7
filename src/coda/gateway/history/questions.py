"""What `coda why` and `coda usage` ask of a history, through a gateway or in its file."""

import contextlib
import sqlite3
from collections.abc import Mapping
from datetime import date
from typing import Any

import msgspec

from coda.gateway.history import file, usage
from coda.gateway.history.record import Record
from coda.gateway.history.search import Search
from coda.gateway.history.usage import Usage
from coda.gateway.request.protocols import ApiError

REQUESTS_PATH = "/history/requests"
USAGE_PATH = "/history/usage"
MAX_REQUESTS = 1000
MAX_TEXT_CHARS = 256
MAX_TIME_S = 2**32
Query = Mapping[str, str]


class Answer(msgspec.Struct):
    history: str
    """The same for gateways that share a file."""
    kept_since_ms: int | None
    """When the oldest request that is still kept arrived."""
    is_in_file: bool = True
    problem: str = ""
    sees_all: bool = True
    requests: list[Record] = []
    usage: list[tuple[tuple[str, ...], Usage]] = []


def whole_number(query: Query, name: str, default: int | None, most: int, least: int = 0) -> int:
    if default is not None and name not in query:
        return default
    with contextlib.suppress(ValueError):
        if least <= (value := int(query.get(name, ""))) <= most:
            return value
    raise ApiError(400, f"{name} must be a whole number from {least} to {most}.")


def text(query: Query, name: str) -> str | None:
    value = query.get(name)
    if value and len(value) > MAX_TEXT_CHARS:
        raise ApiError(400, f"{name} must have at most {MAX_TEXT_CHARS} characters.")
    return value and value.encode(errors="replace").decode()


def find_requests(db: sqlite3.Connection, query: Query, user_id: str | None) -> Answer:
    """By `id`, or those open between `since` and `until`, perhaps of one `user`."""
    search = Search(db, user_id)
    if id_ := text(query, "id"):
        return _answer(db, requests=search.by_id(id_, MAX_REQUESTS))
    since, until = (whole_number(query, name, None, MAX_TIME_S) for name in ("since", "until"))
    found = search.open_between(since * 1000, until * 1000, MAX_REQUESTS, text(query, "user"))
    return _answer(db, requests=found)


def sum_usage(db: sqlite3.Connection, query: Query, user_id: str | None) -> Answer:
    """From the day `since` through the day `until`, grouped `by`, perhaps of one `user`."""
    by = [name for name in query.get("by", "").split(",") if name]
    if len(by) > len(usage.GROUPS) or not usage.GROUPS.keys() >= set(by):
        raise ApiError(400, f"by must list some of {', '.join(usage.GROUPS)}.")
    try:
        first, last = (date.fromisoformat(query.get(name, "")) for name in ("since", "until"))
    except ValueError:
        raise ApiError(400, "since and until must be dates, like 2026-01-31.") from None
    rows = usage.summed(db, by, first, last, user_id, text(query, "user"))
    if len(rows) > usage.MAX_ROWS:
        raise ApiError(400, f"That is over {usage.MAX_ROWS:,} rows. Ask for fewer days or groups.")
    return _answer(db, usage=rows)


def _answer(db: sqlite3.Connection, **found: Any) -> Answer:
    return Answer(file.history_id(db), file.oldest_arrival_ms(db), **found)


QUESTIONS = {REQUESTS_PATH: find_requests, USAGE_PATH: sum_usage}

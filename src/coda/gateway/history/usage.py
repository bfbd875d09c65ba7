"""What each user has used on each day. It is summed as requests end, and outlasts their rows."""

import sqlite3
from collections.abc import Sequence
from datetime import date
from typing import NamedTuple

import msgspec

from coda.gateway.history.record import REFUSALS, Record

DAY_MS = 86_400_000
GROUPS = {
    "day": "date(day * 86400, 'unixepoch')",
    "user": "user",
    "team": "team",
    "model": "model",
    "class": "service_class",
}
"""What usage can be grouped by, and the SQL for each."""
MAX_ROWS = 50_000
_EPOCH = date(1970, 1, 1)


class Consumer(NamedTuple):
    """The key of the table `days`."""

    day: int
    """The UTC day on which a request arrived, counted from the Unix epoch."""
    user_id: str
    user: str
    team: str
    model: str
    service_class: str


class Usage(NamedTuple):
    requests: int = 0
    refused: int = 0
    tasks: int = 0
    task_ms: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    """A part of `prompt_tokens`."""
    output_tokens: int = 0
    gpu_ms: int = 0
    estimated: int = 0
    """The requests that reached a worker, and whose tokens that worker did not report."""
    without_gpu_time: int = 0
    """The requests with output whose worker gave no account, as stock vLLM does not."""


def usage_of(record: Record) -> tuple[Consumer, Usage]:
    r, has_output = record, record.output_tokens > 0
    was_served = has_output or (bool(r.worker) and r.status == 499)
    consumer = Consumer(r.arrived_ms // DAY_MS, r.user_id, r.user, r.team, r.model, r.service_class)
    return consumer, Usage(
        requests=1,
        refused=int(r.status in REFUSALS),
        tasks=int(r.task_ms is not None),
        task_ms=r.task_ms or 0,
        prompt_tokens=r.used_prompt_tokens,
        cached_tokens=min(r.cached_tokens or 0, r.used_prompt_tokens),
        output_tokens=r.output_tokens,
        gpu_ms=round(r.gpu_ms or 0),
        estimated=int(was_served and (r.is_prompt_estimated or r.is_output_estimated)),
        without_gpu_time=int(has_output and r.gpu_ms is None),
    )


def summed(
    db: sqlite3.Connection,
    by: Sequence[str],
    first: date,
    last: date,
    user_id: str | None = None,
    user: str | None = None,
) -> list[tuple[tuple[str, ...], Usage]]:
    """The usage of each group, from the day `first` through `last`. At most `MAX_ROWS` + 1."""
    return _summed(db, [GROUPS[name] for name in by], first, last, user_id, user)


def by_user_id(db: sqlite3.Connection, day: date) -> dict[str, Usage]:
    return {key: usage for (key,), usage in _summed(db, ["user_id"], day, day, None, None)}


def _summed(
    db: sqlite3.Connection,
    keys: list[str],
    first: date,
    last: date,
    user_id: str | None,
    user: str | None,
) -> list[tuple[tuple[str, ...], Usage]]:
    sums = ", ".join(f"sum({name})" for name in Usage._fields)
    (text,) = db.execute(
        f"""SELECT json_group_array(json(row)) FROM (
            SELECT json_array(json_array({", ".join(keys)}), json_array({sums})) AS row FROM days
            WHERE day BETWEEN :first AND :last AND user_id = coalesce(:id, user_id)
                AND (:user IS NULL OR :user IN (user, user_id))
            GROUP BY {", ".join(keys) or "NULL"} LIMIT {MAX_ROWS + 1})""",
        {"first": (first - _EPOCH).days, "last": (last - _EPOCH).days, "id": user_id, "user": user},
    ).fetchone()
    return msgspec.json.decode(text, type=list[tuple[tuple[str, ...], Usage]])

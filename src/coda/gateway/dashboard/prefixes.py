"""The panel of lost prefixes: the hit rate and the losses in a span, by cause, user and client."""

import sqlite3
from collections import Counter, defaultdict
from typing import Any, NamedTuple

import msgspec

from coda.gateway.history.record import ID_TIME_SHIFT
from coda.gateway.prefixes.causes import advice

MAX_REQUESTS = 100_000
"""In a span with more requests, only the latest are summed, so that the panel stays quick."""
MAX_USERS = 10


class _Sums(NamedTuple):
    user_id: str
    user: str
    client: str
    cause: str
    num_requests: int
    prompt_tokens: int
    """Of the requests whose cache hit is known."""
    cached_tokens: int
    lost_tokens: int
    lost_ms: int


def read(db: sqlite3.Connection, since: int, until: int, user_id: str | None) -> dict[str, Any]:
    """The times are in seconds since the Unix epoch. `user_id` leaves out all other users."""
    (text,) = db.execute(
        f"""SELECT json_group_array(json(row)) FROM (
            SELECT json_array(user_id, max(user), client, loss_cause, count(),
                sum(prompt_tokens * is_known), sum(coalesce(cached_tokens, 0) * is_known),
                sum(lost_tokens), sum(lost_ms)) AS row
            FROM (SELECT *, cached_tokens NOT NULL AND output_tokens > 0 AS is_known FROM requests
                WHERE id BETWEEN :first AND :last AND status > 0 AND worker != ''
                {"AND user_id = :user" if user_id else ""} ORDER BY id DESC LIMIT :limit)
            GROUP BY user_id, client, loss_cause)""",
        {
            "first": since * 1000 << ID_TIME_SHIFT,
            "last": until * 1000 << ID_TIME_SHIFT,
            "user": user_id,
            "limit": MAX_REQUESTS,
        },
    ).fetchone()
    rows = msgspec.json.decode(text, type=list[_Sums])
    names = {row.user_id: row.user for row in rows}
    users = _grouped(rows, "user_id")
    num_requests = sum(row.num_requests for row in rows)
    return {
        **_summary(rows),
        "num_requests": num_requests,
        "is_cut": num_requests == MAX_REQUESTS,
        "causes": [
            group | advice(group["key"])._asdict()
            for group in _grouped([row for row in rows if row.cause], "cause")
        ],
        "users": [group | {"name": names[group["key"]]} for group in users[:MAX_USERS]],
        "num_users": len(users),
        "clients": _grouped(rows, "client"),
    }


def _grouped(rows: list[_Sums], field: str) -> list[dict[str, Any]]:
    """The group that has lost most comes first."""
    groups = defaultdict(list)
    for row in rows:
        groups[getattr(row, field)].append(row)
    summaries = [{"key": key, **_summary(group)} for key, group in groups.items()]
    return sorted(summaries, key=lambda summary: (-summary["lost_tokens"], summary["key"]))


def _summary(rows: list[_Sums]) -> dict[str, Any]:
    lost: Counter[str] = Counter()
    for row in rows:
        lost[row.cause] += row.lost_tokens
    prompt_tokens = sum(row.prompt_tokens for row in rows)
    return {
        "hit_rate": sum(row.cached_tokens for row in rows) / prompt_tokens
        if prompt_tokens
        else None,
        "num_losses": sum(row.num_requests for row in rows if row.cause),
        "lost_tokens": lost.total(),
        "lost_s": sum(row.lost_ms for row in rows) / 1000,
        "main_cause": max(+lost, key=lost.__getitem__, default=""),
    }

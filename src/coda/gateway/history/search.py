"""Finding requests in the history. Each search uses an index, or looks at a bounded number."""

import re
import sqlite3
from dataclasses import dataclass

import msgspec
import xxhash

from coda.gateway.history.file import COLUMNS, JSON_COLUMNS
from coda.gateway.history.record import ID_TIME_SHIFT, SEARCHED_FIELDS, Record

LOOKBACK_MS = 30 * 60 * 1000
"""A search for what was open at some time finds the requests that had arrived this long before."""
MAX_SCANNED = 100_000
_MAX_USERS = 20
_STATUS = re.compile(r"200|[45]\d\d")
_ROW = ", ".join(f"json({name})" if name in JSON_COLUMNS else name for name in COLUMNS)


class _Row(Record, array_like=True):
    pass


_decode_rows = msgspec.json.Decoder(list[_Row], strict=False).decode


def key_of(id_: str) -> int:
    return xxhash.xxh32_intdigest(id_.encode()) - 2**31


def request_id_in(response_id: str) -> str:
    """vLLM makes an answer's id from the request's, in every API but Responses."""
    return response_id.removeprefix("chatcmpl-").removeprefix("cmpl-")


@dataclass(frozen=True, slots=True)
class Search:
    """Each method returns the newest requests first."""

    db: sqlite3.Connection
    user_id: str | None = None
    """Only this user's requests are found, or everybody's if it is None."""

    def by_rows(self, rows: list[int]) -> list[Record]:
        listed = "requests NOT INDEXED WHERE id IN (SELECT value FROM json_each(:rows))"
        return self._select(listed, len(rows), rows=str(rows))

    def by_id(self, text: str, limit: int) -> list[Record]:
        """By the request's id, or by the id in its answer."""
        found = self._select(
            "requests INDEXED BY requests_by_response "
            "WHERE response_key = :key AND response_id = :text",
            limit,
            key=key_of(text),
            text=text,
        )
        for request_id in {text, request_id_in(text)}:
            found += self._select(
                "requests INDEXED BY requests_by_id "
                "WHERE request_key = :key AND request_id = :text",
                limit,
                key=key_of(request_id),
                text=request_id,
            )
        return _newest(found, limit)

    def open_between(
        self, since_ms: int, until_ms: int, limit: int, user: str | None = None
    ) -> list[Record]:
        """`user` is a user's name or id."""
        overlaps = (
            "id BETWEEN :first AND :last AND arrived_ms + duration_ms >= :since "
            "AND (:user IS NULL OR :user IN (user, user_id))"
        )
        values = {**_ids(since_ms - LOOKBACK_MS, until_ms), "since": since_ms, "user": user}
        if user is None or self.user_id is not None:
            return self._select(f"requests WHERE {overlaps}", limit, **values)
        # A user who is not in `days` yet has only open requests, which are among the latest.
        ids = self._user_ids(":text IN (user, user_id)", user, since_ms - LOOKBACK_MS, until_ms)
        if not ids:
            return self._select(f"{_latest('')} WHERE {overlaps}", limit, **values)
        searches = (Search(self.db, user_id) for user_id in ids)
        return _newest(
            [
                r
                for search in searches
                for r in search.open_between(since_ms, until_ms, limit, user)
            ],
            limit,
        )

    def notable(self, since_ms: int, until_ms: int, limit: int) -> list[Record]:
        """Those that missed the SLO, failed, were refused or stalled."""
        index = "notable_requests" if self.user_id is None else "notable_requests_by_user"
        return self._select(
            f"requests INDEXED BY {index} WHERE is_notable = 1 AND id BETWEEN :first AND :last",
            limit,
            **_ids(since_ms, until_ms),
        )

    def matching(self, text: str, since_ms: int, until_ms: int, limit: int) -> list[Record]:
        """By a user's name. Among the span's latest, also by a part of any name or by a status."""
        holds = " OR ".join(f"instr({name}, :text)" for name in SEARCHED_FIELDS)
        span = _ids(since_ms, until_ms)
        mine = "" if self.user_id is None else "AND user_id = :user_id"
        where = "CAST(status AS TEXT) = :text" if _STATUS.fullmatch(text) else holds
        found = self._select(f"{_latest(mine)} WHERE ({where})", limit, text=text, **span)
        if self.user_id is None and len(found) < limit:
            for user_id in self._user_ids("user = :text", text, since_ms, until_ms):
                in_span = "requests WHERE id BETWEEN :first AND :last"
                found += Search(self.db, user_id)._select(in_span, limit, **span)
        return _newest(found, limit)

    def _user_ids(self, condition: str, text: str, since_ms: int, until_ms: int) -> list[str]:
        rows = self.db.execute(
            "SELECT DISTINCT user_id FROM days WHERE day BETWEEN :since / 86400000 "
            f"AND :until / 86400000 AND {condition} LIMIT {_MAX_USERS}",
            {"since": since_ms, "until": until_ms, "text": text},
        )
        return [user_id for (user_id,) in rows]

    def _select(self, source: str, limit: int, **values: object) -> list[Record]:
        """`source` is all from the table's name to the end of a condition."""
        mine = "" if self.user_id is None else "AND user_id = :user_id"
        (text,) = self.db.execute(
            f"SELECT json_group_array(json_array({_ROW})) FROM "
            f"(SELECT * FROM {source} {mine} ORDER BY id DESC LIMIT {limit})",
            {"user_id": self.user_id, **values},
        ).fetchone()
        return _newest(list(_decode_rows(text)), limit)


def _latest(condition: str) -> str:
    """The span's last `MAX_SCANNED` requests, as a table."""
    in_span = f"FROM requests WHERE id BETWEEN :first AND :last {condition}"
    return (
        f"(SELECT * FROM requests WHERE id <= :last AND id >= coalesce((SELECT id {in_span} "
        f"ORDER BY id DESC LIMIT 1 OFFSET {MAX_SCANNED}), :first))"
    )


def _ids(since_ms: int, until_ms: int) -> dict[str, int]:
    return {"first": since_ms << ID_TIME_SHIFT, "last": (until_ms + 1 << ID_TIME_SHIFT) - 1}


def _newest(records: list[Record], limit: int) -> list[Record]:
    unique = {record.id: record for record in records}
    return [unique[id_] for id_ in sorted(unique, reverse=True)[:limit]]

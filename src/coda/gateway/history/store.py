"""Writing the history, and keeping it within its limits. Every method may block.

Each table gets its rows as one JSON array, in one statement. A statement for each row would have
to win Python's interpreter lock back from the event loop for each row.
"""

import contextlib
import os
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec
import xxhash

from coda.gateway.config import MIB
from coda.gateway.history import file
from coda.gateway.history.figures import STEPS_S, Source
from coda.gateway.history.ledger import Changes
from coda.gateway.history.record import ID_TIME_SHIFT, Record
from coda.gateway.history.search import key_of, request_id_in
from coda.gateway.history.usage import Consumer, Usage

_PRUNED_ROWS = 2000
"""So many rows of a table are deleted at once, so that new ones never wait long."""


def _insert(into: str, num_columns: int) -> str:
    columns = ", ".join(f"json_extract(value, '$[{i}]')" for i in range(num_columns))
    return f"{into} SELECT {columns} FROM json_each(?) WHERE true"


_STATEMENTS = (
    _insert("REPLACE INTO requests", len(file.COLUMNS + file.SEARCH_COLUMNS)),
    _insert("REPLACE INTO sources", 2 + len(Source._fields)),
    f"""INSERT INTO figures
        SELECT step, at / step * step, source, counts.key, counts.value
        FROM (SELECT json_extract(value, '$[0]') AS at, json_extract(value, '$[1]') AS source,
                json_extract(value, '$[2]') AS json FROM json_each(?)) AS rows,
            json_each(rows.json) AS counts,
            (SELECT value AS step FROM json_each('{list(STEPS_S)}'))
        WHERE counts.value ON CONFLICT DO UPDATE SET value = value + excluded.value""",
    _insert("INSERT INTO days", len(Consumer._fields + Usage._fields))
    + " ON CONFLICT DO UPDATE SET "
    + ", ".join(f"{name} = {name} + excluded.{name}" for name in Usage._fields),
    "REPLACE INTO drains SELECT key FROM json_each(?) WHERE value",
    "DELETE FROM drains WHERE worker IN (SELECT key FROM json_each(?) WHERE NOT value)",
)


class Batch(NamedTuple):
    arguments: list[str]
    """One for each of `_STATEMENTS`."""
    num_requests: int
    has_drains: bool
    made_at: float

    @classmethod
    def of(cls, changes: Changes) -> "Batch":
        now = int(time.time())
        ids = {source: _source_id(source) for _, source in changes.figures}
        tables = (
            [_row(record) for record in changes.records.values()],
            [(id_, now, *source) for source, id_ in ids.items()],
            [(at, ids[source], counts) for (at, source), counts in changes.figures.items()],
            [consumer + usage for consumer, usage in changes.usage.items()],
            changes.drains,
            changes.drains,
        )
        arguments = [msgspec.json.encode(rows).decode() for rows in tables]
        num_ended = sum(bool(record.status) for record in changes.records.values())
        return cls(arguments, num_ended, bool(changes.drains), time.monotonic())

    @property
    def size(self) -> int:
        return sum(map(len, self.arguments))


def _source_id(source: Source) -> int:
    return xxhash.xxh3_64_intdigest(msgspec.json.encode(source)) >> 17  # Six bytes in SQLite.


def _row(record: Record) -> tuple[object, ...]:
    response_id, response_key = record.response_id, None
    if response_id and request_id_in(response_id) != record.request_id:
        response_key = key_of(response_id)
    keys = key_of(record.request_id), response_key, record.is_notable
    return msgspec.structs.astuple(record) + keys


class Store:
    """A history in the file at `path`, or in memory. Several gateways can write to one file."""

    def __init__(self, path: Path | None, max_age_s: float, max_bytes: int) -> None:
        self.path, self._max_age_s, self._max_bytes = path, max_age_s, max_bytes
        self._aged_at = -float("inf")
        with contextlib.ExitStack() as stack:
            if path:
                self._open_file(path, stack)
            else:
                self._db = self.reader = file.connect(None, "rw")
                stack.callback(self._db.close)
                file.create_tables(self._db)
            self.drained = {name for (name,) in self._db.execute("SELECT worker FROM drains")}
            self._resources = stack.pop_all()

    def _open_file(self, path: Path, stack: contextlib.ExitStack) -> None:
        """The reader is opened before the writer and closed after it.

        The last connection to close copies SQLite's log into the file, unless it is read-only. So
        a file that turns out to be damaged is left exactly as it is.
        """
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NONBLOCK, 0o600)
        stack.callback(os.close, self._descriptor)
        size = os.fstat(self._descriptor).st_size
        if size or not path.is_file():
            file.check_header(self._descriptor)
        if not size or Path(f"{path}-journal").exists():  # That is left if creation was cut short.
            with contextlib.closing(file.connect(path, "rw")) as db:
                file.create_tables(db)
        self.reader = stack.enter_context(contextlib.closing(file.connect(path, "ro")))
        file.check_version(self.reader)
        if size <= file.MAX_CHECKED_BYTES:
            file.check_pages(self.reader)
        self._db = stack.enter_context(contextlib.closing(file.connect(path, "rw")))
        for setting in (
            "journal_mode = WAL",
            "synchronous = NORMAL",
            f"journal_size_limit = {4 * MIB}",
            f"cache_size = -{16 * 1024}",
        ):
            self._db.execute(f"PRAGMA {setting}")
        file.check_version(self.reader)  # This makes it join the log.

    def close(self, *, is_sound: bool) -> None:
        if is_sound and self.path:
            self.reader.close()
        self._resources.close()

    def write(self, batches: Sequence[Batch]) -> None:
        """All of them, or none."""
        with self._transaction():
            for batch in batches:
                for statement, rows in zip(_STATEMENTS, batch.arguments, strict=True):
                    if len(rows) > len("[]"):
                        self._db.execute(statement, [rows])

    def prune(self) -> bool:
        """Delete some of what is too old or does not fit. Returns whether there may be more."""
        if self._bytes("page_count") > self._max_bytes:
            with self._transaction():
                if self._bytes("page_count") - self._bytes("freelist_count") > self._max_bytes:
                    return self._delete_oldest()
            # The limit has been lowered, or new rows came before their room was made.
            num_pages = (self._bytes("page_count") - self._max_bytes) // self._pragma("page_size")
            self._db.executescript(f"PRAGMA incremental_vacuum({min(num_pages + 1, 1024)})")
            return True
        if time.monotonic() < self._aged_at + 60:
            return False
        with self._transaction():
            has_more = self._delete_aged(time.time())
        self._aged_at = self._aged_at if has_more else time.monotonic()
        return has_more

    def _transaction(self) -> contextlib.AbstractContextManager[object]:
        if self.path:
            if not self.path.exists() or not self.path.samefile(f"/dev/fd/{self._descriptor}"):
                raise file.Unusable("has been moved or deleted")
            file.check_header(self._descriptor)
            file.check_version(self._db)
        return file.transaction(self._db)

    def _pragma(self, name: str) -> int:
        return int(self._db.execute(f"PRAGMA {name}").fetchone()[0])

    def _bytes(self, pages: str) -> int:
        return self._pragma(pages) * self._pragma("page_size")

    def _delete_aged(self, now: float) -> bool:
        cutoff = int(now - self._max_age_s)
        num_deleted = [self._delete_requests(before=max(cutoff, 0) * 1000 << ID_TIME_SHIFT)]
        for step, kept_s in STEPS_S.items():
            num_deleted.append(self._delete_figures(step, max(cutoff, now - kept_s) - step))
        self._db.execute("DELETE FROM days WHERE day < ?", [cutoff // 86400])
        self._db.execute("DELETE FROM sources WHERE seen_at < ?", [cutoff - max(STEPS_S)])
        return max(num_deleted) >= _PRUNED_ROWS

    def _delete_oldest(self) -> bool:
        """Figures reach no further back than requests do. The usage by day goes last."""
        db = self._db
        until = (file.oldest_arrival_ms(db) or time.time() * 1000) / 1000
        if sum(self._delete_figures(step, until - step) for step in STEPS_S):
            return True
        # At most a few percent of a small history at once.
        if self._delete_requests(before=2**63 - 1, limit=min(self._max_bytes >> 14, _PRUNED_ROWS)):
            return True
        return bool(db.execute("DELETE FROM days WHERE day = (SELECT min(day) FROM days)").rowcount)

    def _delete_requests(self, before: int, limit: int = _PRUNED_ROWS) -> int:
        return self._db.execute(
            "DELETE FROM requests WHERE id IN "
            "(SELECT id FROM requests WHERE id < ? ORDER BY id LIMIT ?)",
            [before, limit],
        ).rowcount

    def _delete_figures(self, step: int, until: float) -> int:
        """It deletes whole steps of time, so it may go a little beyond `_PRUNED_ROWS`."""
        return self._db.execute(
            """DELETE FROM figures WHERE step = :step AND at <= (SELECT max(at) FROM
                (SELECT at FROM figures WHERE step = :step AND at <= :until ORDER BY at LIMIT :n))
            """,
            {"step": step, "until": int(until), "n": _PRUNED_ROWS},
        ).rowcount

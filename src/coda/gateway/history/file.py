"""The history's file: its format, and making sure that a file is ours before it is written to."""

import contextlib
import os
import sqlite3
import stat
import uuid
from pathlib import Path

from coda.gateway.history.figures import Source
from coda.gateway.history.record import Record
from coda.gateway.history.usage import Consumer, Usage

VERSION = 1
APPLICATION_ID = int.from_bytes(b"Coda")
MAX_CHECKED_BYTES = 32 << 20
"""A file up to this size is checked whole on opening. In a larger one, damage shows when met."""
LOCK_WAIT_S = 0.5

COLUMNS = Record.__struct_fields__
JSON_COLUMNS = {name for name in COLUMNS if isinstance(getattr(Record(id=0), name), dict | list)}
SEARCH_COLUMNS = ("request_key", "response_key", "is_notable")
"""A key is a hash of an id, which makes its index a third of the size."""
_SCHEMA = (
    "CREATE TABLE about (name TEXT PRIMARY KEY, value)",
    "CREATE TABLE drains (worker TEXT PRIMARY KEY)",
    f"CREATE TABLE requests (id INTEGER PRIMARY KEY, {', '.join(COLUMNS[1:] + SEARCH_COLUMNS)})",
    "CREATE INDEX requests_by_id ON requests (request_key)",
    "CREATE INDEX requests_by_response ON requests (response_key) WHERE response_key NOT NULL",
    "CREATE INDEX requests_by_user ON requests (user_id)",
    "CREATE INDEX notable_requests ON requests (is_notable) WHERE is_notable = 1",
    "CREATE INDEX notable_requests_by_user ON requests (user_id) WHERE is_notable = 1",
    f"CREATE TABLE sources (id INTEGER PRIMARY KEY, seen_at INTEGER, {', '.join(Source._fields)})",
    """CREATE TABLE figures (step INTEGER, at INTEGER, source INTEGER, name TEXT, value INTEGER,
        PRIMARY KEY (step, at, source, name)) WITHOUT ROWID""",
    f"""CREATE TABLE days ({", ".join(Consumer._fields + Usage._fields)},
        PRIMARY KEY ({", ".join(Consumer._fields)})) WITHOUT ROWID""",
)


class Unusable(Exception):
    """The file must be left as it is. The message is a verb phrase, such as "is damaged"."""


def is_temporary(error: Exception) -> bool:
    """Whether the file is locked or its disk is full or failing, so that a retry may succeed."""
    code = getattr(error, "sqlite_errorcode", 0) & 0xFF
    return code in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR)


def is_damage(error: Exception) -> bool:
    code = getattr(error, "sqlite_errorcode", 0) & 0xFF
    return code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)


def describe(error: Exception) -> str:
    """What is wrong with the file, as a verb phrase."""
    if isinstance(error, Unusable):
        return str(error)
    if is_damage(error):
        return "is damaged"
    if getattr(error, "sqlite_errorcode", 0) & 0xFF == sqlite3.SQLITE_BUSY:
        return "is locked by another program"
    return f"cannot be used ({getattr(error, 'strerror', None) or error})"


def connect(path: Path | None, mode: str) -> sqlite3.Connection:
    name = f"{path.absolute().as_uri()}?mode={mode}" if path else ":memory:"
    db = sqlite3.connect(name, LOCK_WAIT_S, isolation_level=None, check_same_thread=False, uri=True)
    db.execute("PRAGMA temp_store = MEMORY")  # In a container, /tmp may be read-only.
    return db


def open_to_read(path: Path) -> sqlite3.Connection:
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    try:
        check_header(descriptor)
    finally:
        os.close(descriptor)
    db = connect(path, "ro")
    check_version(db)
    return db


def check_header(descriptor: int) -> None:
    """SQLite is not asked, because merely opening another program's database can change it."""
    if not stat.S_ISREG(os.fstat(descriptor).st_mode):
        raise Unusable("is not a regular file")
    header = os.pread(descriptor, 100, 0)
    is_sqlite = header.startswith(b"SQLite format 3\0")
    if not is_sqlite or int.from_bytes(header[68:72]) != APPLICATION_ID:
        raise Unusable("is damaged, or is not a history of Coda's")
    _check(int.from_bytes(header[60:64]))


def check_version(db: sqlite3.Connection) -> None:
    _check(db.execute("PRAGMA user_version").fetchone()[0])


def check_pages(db: sqlite3.Connection) -> None:
    if db.execute("PRAGMA quick_check(1)").fetchone() != ("ok",):
        raise Unusable("is damaged")


def _check(version: int) -> None:
    if version != VERSION:
        raise Unusable(f"has format version {version}, and this Coda knows only version {VERSION}")


def create_tables(db: sqlite3.Connection) -> None:
    """Does nothing if another gateway has just done the same."""
    db.execute("PRAGMA auto_vacuum = INCREMENTAL")
    with transaction(db):
        if not db.execute("PRAGMA user_version").fetchone()[0]:
            db.execute(f"PRAGMA application_id = {APPLICATION_ID}")
            db.execute(f"PRAGMA user_version = {VERSION}")
            for statement in _SCHEMA:
                db.execute(statement)
            db.execute("INSERT INTO about VALUES ('id', ?)", [uuid.uuid4().hex])


def history_id(db: sqlite3.Connection) -> str:
    """Gateways that share a file have the same one."""
    return str(db.execute("SELECT value FROM about WHERE name = 'id'").fetchone()[0])


def oldest_arrival_ms(db: sqlite3.Connection) -> int | None:
    row = db.execute("SELECT arrived_ms FROM requests ORDER BY id LIMIT 1").fetchone()
    return row and row[0]


def transaction(db: sqlite3.Connection) -> contextlib.AbstractContextManager[object]:
    db.execute("BEGIN IMMEDIATE")
    return db

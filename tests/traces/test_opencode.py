"""The objects here have the shapes that OpenCode 1.19 writes. tests/clients reads real ones."""

import json
import sqlite3
from contextlib import closing
from itertools import count

import pytest

from coda.errors import UserError
from coda.traces.model import Round, ToolCall, task_numbers
from coda.traces.read import read_trace
from tests.traces.samples import SECRET, bare, inputs


def user(at_ms, part_type="text", **part):
    return {"role": "user", "time": {"created": at_ms}}, [
        {"type": part_type, "text": SECRET} | part
    ]


def reply(at_ms, tokens, tool=None, **fields):
    cache = {"read": tokens - 10, "write": 4}
    usage = {"total": tokens + 7, "input": 6, "output": 5, "reasoning": 2, "cache": cache}
    parts = [{"type": "text", "text": SECRET, "time": {"start": at_ms + 50, "end": at_ms + 100}}]
    if tool:
        state = {"output": SECRET, "time": {"start": at_ms + 100, "end": at_ms + 900}}
        parts.append({"type": "tool", "tool": tool, "state": state})
    times = {"created": at_ms, "completed": at_ms + 950}
    info = {"role": "assistant", "time": times, "tokens": usage} | fields
    return info, [{"type": "step-start"}, *parts, {"type": "step-finish", "tokens": usage}]


FIRST = [user(1000), reply(1010, 100, "bash"), reply(2010, 200, "private_search"), reply(3010, 300)]
FORK = [
    *FIRST,
    user(9000),
    reply(9010, 400, "read"),
    user(10_000, "compaction"),
    reply(10_010, 500, mode="compaction", summary=True),
    user(11_000, synthetic=True),
    reply(11_010, 60),
    ({"role": "assistant", "time": {"created": 12_000}, "tokens": {"input": 0}}, []),
]


def exports():
    """Session ids fall as time passes, and all other ids rise."""
    ids = (f"{number:04}" for number in count())
    for session, messages in (("ses_9", FIRST), ("ses_1", FORK)):
        exported = []
        for info, parts in messages:
            own = {"id": next(ids), "sessionID": session}
            parts = [part | own | {"id": next(ids), "messageID": own["id"]} for part in parts]
            exported.append({"info": info | own, "parts": parts})
        yield {"info": {"id": session, "title": SECRET}, "messages": exported}


def items():
    for message in (message for export in exports() for message in export["messages"]):
        yield "message", message["info"]
        yield from (("part", part) for part in message["parts"])


def fill(database):
    database.execute("PRAGMA journal_mode = WAL")
    database.execute("CREATE TABLE session (id)")
    for table in ("message", "part"):
        database.execute(f"CREATE TABLE {table} (id, session_id, message_id, data)")
    for table, item in items():
        ids = [item.pop(key, None) for key in ("id", "sessionID", "messageID")]
        database.execute(f"INSERT INTO {table} VALUES (?, ?, ?, ?)", (*ids, json.dumps(item)))
    database.commit()


def as_database(folder):
    with closing(sqlite3.connect(folder / "opencode.db")) as database:
        fill(database)


def as_exports(folder):
    for export in exports():
        (folder / f"{export['info']['id']}.json").write_text(json.dumps(export, indent=2))


def as_files(folder):
    for table, item in items():
        parent = folder / "storage" / table / item.get("messageID", item["sessionID"])
        parent.mkdir(parents=True, exist_ok=True)
        (parent / f"{item['id']}.json").write_text(json.dumps(item, indent=2))


@pytest.mark.parametrize(
    "stores", [[as_database], [as_exports], [as_files], [as_database, as_exports, as_files]]
)
def test_each_request_counts_once_however_the_sessions_are_stored(stores, tmp_path):
    for store in stores:
        store(tmp_path)
    before = sorted(tmp_path.rglob("*"))
    trace = read_trace([tmp_path])
    assert inputs(trace) == [[100, 200, 300], [400, 500, 60]]
    assert bare(trace.sessions)[0] == [
        Round(100, 7, (ToolCall("bash", 800),), 900),
        Round(200, 7, (ToolCall("mcp", 800),), 900),
        Round(300, 7, ()),
    ]
    assert [task_numbers(session) for session in trace.sessions] == [[0, 0, 0], [0, 0, 1]]
    assert [round_.after_compaction for round_ in trace.sessions[1]] == [False, False, True]
    assert {round_.developer for session in trace.sessions for round_ in session} == {0}
    assert "Interrupted responses" in trace.notes[0]
    assert sorted(tmp_path.rglob("*")) == before


def test_a_database_is_read_whole_while_opencode_has_it_open(tmp_path):
    with closing(sqlite3.connect(tmp_path / "open #1?.db")) as database:
        fill(database)
        assert inputs(read_trace([tmp_path])) == [[100, 200, 300], [400, 500, 60]]


def test_a_damaged_or_foreign_database_is_named_as_such(tmp_path):
    as_database(tmp_path)
    path = tmp_path / "opencode.db"
    path.write_bytes(path.read_bytes()[:5000])
    with pytest.raises(UserError, match=r"opencode\.db: cannot read the database"):
        read_trace([path])
    with closing(sqlite3.connect(tmp_path / "other.db")) as database:
        database.execute("CREATE TABLE threads (id)")
    with pytest.raises(UserError, match="not a trace in any known format"):
        read_trace([tmp_path / "other.db"])

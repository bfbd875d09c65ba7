"""OpenCode's sessions: its database under ~/.local/share/opencode, or `opencode export`'s JSON.

Both hold the same objects, as did the folders of JSON files that came before the database. A
session is a list of messages, and a message is a list of parts. Each request ends with a
`step-finish` part, which has its token counts.
"""

import sqlite3
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import closing
from typing import Any

import msgspec

from coda.traces.formats.base import Reader
from coda.traces.formats.timeline import Timeline
from coda.traces.model import Session
from coda.traces.source import Count, Moment, Source

_SQLITE_MAGIC = b"SQLite format 3\0"


class _Cache(msgspec.Struct, frozen=True):
    read: Count = 0
    write: Count = 0


class _Tokens(msgspec.Struct, frozen=True):
    input: Count = 0
    """Leaves out the cached ones."""
    output: Count = 0
    reasoning: Count = 0
    total: Count | None = None
    cache: _Cache = _Cache()

    @property
    def prompt_tokens(self) -> int:
        return self.input + self.cache.read + self.cache.write

    @property
    def output_tokens(self) -> int:
        """Some versions count reasoning within `output`, which the total gives away."""
        is_within = self.total == self.prompt_tokens + self.output
        return self.output + (0 if is_within else self.reasoning)


class _Times(msgspec.Struct, frozen=True):
    created: Moment | None = None
    completed: Moment | None = None
    start: Moment | None = None
    end: Moment | None = None


class _ToolState(msgspec.Struct, frozen=True):
    time: _Times = _Times()


class _Item(msgspec.Struct):
    """A message, which has a role, or one of its parts, which has a type."""

    id: str = ""
    session_id: str = msgspec.field(name="sessionID", default="")
    message_id: str = msgspec.field(name="messageID", default="")
    role: str | None = None
    type: str | None = None
    mode: str | None = None
    tool: str = ""
    synthetic: bool = False
    tokens: _Tokens | None = None
    time: _Times = _Times()
    state: _ToolState = _ToolState()


class _ExportedMessage(msgspec.Struct):
    info: _Item
    parts: list[_Item] = []


class _Record(_Item):
    """One item, or a whole exported session."""

    messages: list[_ExportedMessage] | None = None


def is_database(source: Source) -> bool:
    try:
        with source.path.open("rb") as file:
            if file.read(len(_SQLITE_MAGIC)) != _SQLITE_MAGIC:
                return False
    except OSError:
        return False  # Reading it as text will name the cause.
    return {"session", "message", "part"} <= _tables(source)


def _tables(source: Source) -> set[str]:
    return {name for (name,) in _query(source, "SELECT name FROM sqlite_master")}


def _query(source: Source, sql: str) -> Iterator[tuple[Any, ...]]:
    """Writes nothing. While OpenCode runs, its latest messages are in the write-ahead log."""
    path = source.path.resolve()
    mode = "mode=ro" if path.with_name(f"{path.name}-wal").exists() else "immutable=1"
    try:
        with closing(sqlite3.connect(f"{path.as_uri()}?{mode}", uri=True)) as database:
            yield from database.execute(sql)
    except sqlite3.Error as error:
        raise source.error(f"cannot read the database ({error}).") from None


class OpenCodeReader(Reader):
    def __init__(self) -> None:
        super().__init__()
        # By id, so that a session which is both in the database and exported counts once.
        self._messages: dict[str, dict[str, _Item]] = defaultdict(dict)
        self._parts: dict[str, dict[str, _Item]] = defaultdict(dict)
        self._sources: dict[str, Source] = {}

    @staticmethod
    def recognises(record: Mapping[str, object]) -> bool:
        is_export = record.keys() >= {"info", "messages"}
        return is_export or (
            record.keys() >= {"id", "sessionID"} and ("role" in record or "messageID" in record)
        )

    def read(self, source: Source) -> None:
        if is_database(source):
            self._read_database(source)
            return
        for record in source.rows(_Record):
            self._add(source, record)
            for message in record.messages or ():
                self._add(source, message.info)
                for part in message.parts:
                    part.message_id = message.info.id
                    self._add(source, part)

    def _read_database(self, source: Source) -> None:
        for sql in (
            "SELECT id, session_id, '', data FROM message",
            "SELECT id, session_id, message_id, data FROM part",
        ):
            for *ids, data in _query(source, sql):
                if (item := source.decode(str(data), _Item, f"row {ids[0]!a}: ")) is not None:
                    item.id, item.session_id, item.message_id = map(str, ids)
                    self._add(source, item)
        if "session_message" in _tables(source):
            for _ in _query(source, "SELECT 1 FROM session_message WHERE type = 'assistant'"):
                source.note("Responses in OpenCode 2's table, which Coda cannot read yet, skipped")

    def _add(self, source: Source, item: _Item) -> None:
        if item.role:
            self._messages[item.session_id][item.id] = item
            self._sources.setdefault(item.session_id, source)
        elif item.type:
            self._parts[item.message_id][item.id] = item

    def finish(self) -> list[Session]:
        """A fork copies its parent's messages under later ids, with the same times and counts."""
        seen: set[tuple[_Times, _Tokens | None]] = set()
        for session_id, by_id in sorted(self._messages.items(), key=lambda pair: min(pair[1])):
            source = self._sources[session_id]
            timeline = Timeline(source)
            for message in sorted(by_id.values(), key=lambda m: (m.time.created or 0, m.id)):
                parts = [part for _, part in sorted(self._parts[message.id].items())]
                if message.role == "user":
                    is_agents = parts and all(p.synthetic or p.type == "compaction" for p in parts)
                    timeline.add_message(message.time.created, is_persons=not is_agents)
                elif message.time.created is None or (message.time, message.tokens) not in seen:
                    seen.add((message.time, message.tokens))
                    _add_response(source, timeline, message, parts)
                if message.mode == "compaction":
                    timeline.compact()
            self.sessions.append(timeline.rounds)
        return self.sessions


def _add_response(source: Source, timeline: Timeline, message: _Item, parts: list[_Item]) -> None:
    """Older versions put all the requests of a task in one message."""
    timeline.add_message(message.time.created, is_persons=False)
    steps: list[tuple[_Tokens | None, list[_Item]]] = []
    output: list[_Item] = []
    for part in parts:
        if part.type == "step-finish":
            steps.append((part.tokens, output))
            output = []
        else:
            output.append(part)
    for tokens, output in steps or [(message.tokens, parts)]:
        if tokens is None or not tokens.prompt_tokens:
            source.note("Interrupted responses without token counts skipped")
            continue
        round_ = timeline.begin_round()
        round_.input_tokens, round_.output_tokens = tokens.prompt_tokens, tokens.output_tokens
        # A message is completed only once its tools have ended.
        written_ms = [ms for part in output if (ms := part.time.end or part.state.time.start)]
        timeline.last_output_ms = max(written_ms, default=message.time.completed)
        for call in sorted(output, key=lambda part: part.state.time.end or 0):
            if call.type == "tool":
                timeline.add_call(call.id, _tool_name(call.tool), call.state.time.start)
                timeline.add_result(call.id, call.state.time.end)


def _tool_name(name: str) -> str:
    """OpenCode calls an MCP tool `server_tool`, which would reveal a private server's name."""
    return "mcp" if "_" in name and name not in ("apply_patch", "plan_enter", "plan_exit") else name

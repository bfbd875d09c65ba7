"""Codex's own logs, as found under ~/.codex/sessions.

The log of a fork or of a sub-agent may begin with a copy of its parent's, under new timestamps.
A copied request is known by its token counts together with the running totals that follow it.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping
from typing import Any

import msgspec

from coda.traces.formats.base import Reader, timestamp_ms
from coda.traces.formats.timeline import Timeline
from coda.traces.model import Round, Session
from coda.traces.source import MAX_TOKENS, Count, Source

_CALLS = ("function_call", "custom_tool_call", "local_shell_call", "tool_search_call")

ThreadId = str | int


class _Usage(msgspec.Struct, frozen=True, gc=False):
    input_tokens: Count = 0
    """Includes the cached ones."""
    output_tokens: Count = 0
    """Includes reasoning."""


class _Totals(msgspec.Struct, frozen=True, gc=False):
    input_tokens: int = 0
    output_tokens: int = 0


class _Info(msgspec.Struct):
    total_token_usage: _Totals | None = None
    last_token_usage: _Usage | None = None


class _Payload(msgspec.Struct):
    type: str | None = None
    id: ThreadId | None = None
    role: str | None = None
    name: str | None = None
    call_id: str | None = None
    info: _Info | None = None
    # Of a session_meta:
    forked_from_id: ThreadId | None = None
    parent_thread_id: ThreadId | None = None
    source: Any = None
    # Of a token_usage_record:
    response_id: str | None = None
    usage: _Usage | None = None

    @property
    def parent(self) -> ThreadId | None:
        spawner = self.source
        for key in ("subagent", "thread_spawn", "parent_thread_id"):
            spawner = spawner.get(key) if isinstance(spawner, dict) else None
        named = self.forked_from_id or self.parent_thread_id
        return named or (spawner if isinstance(spawner, str) else None)


class _Row(msgspec.Struct):
    type: str | None = None
    timestamp: str | None = None
    payload: _Payload | None = None


class CodexReader(Reader):
    def __init__(self) -> None:
        super().__init__()
        self._threads: list[_Thread] = []

    @staticmethod
    def recognises(record: Mapping[str, object]) -> bool:
        kinds = ("session_meta", "response_item", "event_msg", "turn_context")
        return "payload" in record and record.get("type") in kinds

    def read(self, source: Source) -> None:
        thread = _Thread(source, None)
        self._threads.append(thread)
        for row in source.rows(_Row):
            payload = row.payload or _Payload()
            if row.type == "session_meta":
                if not thread.adopts(payload):
                    thread.abort()
                    self._threads.append(thread := _Thread(source, payload))
            elif row.type == "compacted":
                thread.timeline.compact()
            elif row.type == "response_item":
                thread.add_item(payload, timestamp_ms(source, row.timestamp))
            elif row.type == "token_usage_record" and payload.usage:
                thread.add_record(payload.usage, payload.response_id)
            elif payload.type == "token_count" and payload.info:
                thread.add_count(payload.info)
            elif payload.type == "turn_aborted":
                thread.abort()
        thread.abort()

    def finish(self) -> list[Session]:
        """Copies are removed only now, because a parent's file may come after its child's."""
        parents = {thread.id: thread.parent for thread in self._threads if thread.parent}
        logged: dict[ThreadId, set[Hashable]] = defaultdict(set)
        for thread in self._threads:
            logged[thread.id].update(mark for marks in thread.marks for mark in marks)
        # Of two files with one thread, or two children of an absent parent, the first has a round.
        taken: dict[ThreadId, set[Hashable]] = defaultdict(set)
        for thread in self._threads:
            ancestors = list(_ancestors(thread.id, parents))
            inherited = [logged[ancestor] for ancestor in ancestors if ancestor in logged]
            claims = [taken[thread.id], *(taken[a] for a in ancestors if a not in logged)]
            self.sessions.append(session := [])
            for round_, marks in zip(thread.timeline.rounds, thread.marks, strict=True):
                if not marks or not any(marks[0] in known for known in (*inherited, *claims)):
                    session.append(round_)
                for claimed in claims:
                    claimed.update(marks)
        return self.sessions


def _ancestors(thread: ThreadId, parents: Mapping[ThreadId, ThreadId]) -> Iterator[ThreadId]:
    seen = {thread}
    while (thread := parents.get(thread, thread)) not in seen:
        seen.add(thread)
        yield thread


class _Thread:
    """One conversation. A round opens with the model's first output, and closes with its usage."""

    def __init__(self, source: Source, meta: _Payload | None) -> None:
        self.id: ThreadId = (meta and meta.id) or source.where
        self.parent = meta and meta.parent
        self.timeline = Timeline(source)
        self.marks: list[list[Hashable]] = []
        """For each round, what a copy of it would share with it. The surest mark comes first."""
        self._source = source
        self._has_meta = meta is not None
        self._open: Round | None = None
        self._last_totals: _Totals | None = None
        self._last_usage: _Usage | None = None
        self._awaits_count = False

    def adopts(self, meta: _Payload) -> bool:
        """Whether another header belongs to this log, and does not begin one joined to it."""
        if self._has_meta and not self.timeline.rounds and meta.id != self.id:
            self.parent = self.parent or meta.id  # The copied history begins with its own header.
            return True
        return meta.id is not None and meta.id in (self.id, self.parent)

    def add_item(self, item: _Payload, at_ms: float | None) -> None:
        kind = item.type or ""
        if kind.endswith("_output"):
            self.timeline.add_result(item.call_id or "", at_ms)
        elif kind == "message" and item.role != "assistant":
            self.timeline.add_message(at_ms, is_persons=item.role == "user")
        elif kind in ("message", "reasoning") or kind.endswith("_call"):
            self._open = self._open or self.timeline.begin_round()
            self.timeline.last_output_ms = at_ms
            if kind in _CALLS:
                name = item.name or kind.removesuffix("_call")
                self.timeline.add_call(item.call_id or "", name, at_ms)

    def add_record(self, usage: _Usage, response_id: str | None) -> None:
        """Newer logs give each response's usage twice: in this record, and then in a count."""
        if usage.input_tokens:
            self._close_round(usage, [(response_id, usage)] if response_id else [])
            self._awaits_count = True

    def add_count(self, info: _Info) -> None:
        totals = info.total_token_usage
        usage = info.last_token_usage or self._growth(totals)
        if usage is None or not usage.input_tokens or (totals and totals == self._last_totals):
            return
        self._last_totals = totals
        marks: list[Hashable] = [(totals, usage)] if totals else []
        if self._awaits_count and usage == self._last_usage:
            self.marks[-1] += marks
        elif totals or self._open or usage != self._last_usage:
            self._close_round(usage, marks)
        self._awaits_count = False

    def abort(self) -> None:
        if self._open:
            self._source.note("Interrupted responses without token counts skipped")
            self.timeline.drop_round()
            self._open = None

    def _growth(self, totals: _Totals | None) -> _Usage | None:
        """A request's own size, from a log that gives only running totals."""
        if totals is None:
            return None
        before = self._last_totals
        if before is None or before.input_tokens > totals.input_tokens:
            before = _Totals()
        counts = (
            totals.input_tokens - before.input_tokens,
            totals.output_tokens - before.output_tokens,
        )
        return _Usage(*counts) if all(0 <= count <= MAX_TOKENS for count in counts) else None

    def _close_round(self, usage: _Usage, marks: list[Hashable]) -> None:
        round_, self._open = self._open or self.timeline.begin_round(), None
        round_.input_tokens, round_.output_tokens = usage.input_tokens, usage.output_tokens
        self._last_usage = usage
        self.marks.append(marks)

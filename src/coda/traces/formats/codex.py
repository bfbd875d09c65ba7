"""Codex's own logs, as found under ~/.codex/sessions."""

from collections.abc import Mapping

import msgspec

from coda.traces.formats.base import Reader, timestamp_ms
from coda.traces.formats.timeline import Timeline
from coda.traces.model import Round
from coda.traces.source import Count, Source

_CALLS = ("function_call", "custom_tool_call", "local_shell_call", "tool_search_call")


class _Usage(msgspec.Struct, frozen=True):
    input_tokens: Count = 0
    """Includes the cached ones."""
    output_tokens: Count = 0


class _Totals(msgspec.Struct, frozen=True, gc=False):
    input_tokens: int = 0
    output_tokens: int = 0


class _Info(msgspec.Struct):
    total_token_usage: _Totals | None = None
    last_token_usage: _Usage | None = None


class _Payload(msgspec.Struct):
    type: str | None = None
    id: str | int | None = None
    role: str | None = None
    name: str | None = None
    call_id: str | None = None
    info: _Info | None = None


class _Row(msgspec.Struct):
    type: str | None = None
    timestamp: str | None = None
    payload: _Payload | None = None


class CodexReader(Reader):
    def __init__(self) -> None:
        super().__init__()
        self._totals_seen: dict[str | int, set[_Totals]] = {}

    @staticmethod
    def recognises(record: Mapping[str, object]) -> bool:
        kinds = ("session_meta", "response_item", "event_msg", "turn_context")
        return "payload" in record and record.get("type") in kinds

    def read(self, source: Source) -> None:
        conversation = _Conversation(source, set())
        for row in source.rows(_Row):
            payload = row.payload or _Payload()
            if row.type == "session_meta":
                self.sessions.append(conversation.close())
                seen = self._totals_seen.setdefault(payload.id or source.where, set())
                conversation = _Conversation(source, seen)
            elif row.type == "compacted":
                conversation.timeline.compact()
            elif row.type == "response_item":
                conversation.add_item(payload, timestamp_ms(source, row.timestamp))
            elif payload.type == "token_count" and payload.info:
                conversation.add_usage(payload.info)
            elif payload.type == "turn_aborted":
                conversation.abort()
        self.sessions.append(conversation.close())


class _Conversation:
    """A round opens with the model's first output, and closes with its token count."""

    def __init__(self, source: Source, totals_seen: set[_Totals]) -> None:
        self.timeline = Timeline()
        self._source = source
        self._totals_seen = totals_seen
        self._last_totals: _Totals | None = None
        self._open: Round | None = None

    def add_item(self, item: _Payload, at_ms: float | None) -> None:
        kind = item.type or ""
        if kind.endswith("_output"):
            self.timeline.last_input_ms = at_ms
            self.timeline.add_result(item.call_id or "", at_ms)
        elif kind == "message" and item.role != "assistant":
            self.timeline.last_input_ms = at_ms
        elif kind in ("message", "reasoning") or kind.endswith("_call"):
            self._open = self._open or self.timeline.begin_round()
            self.timeline.last_output_ms = at_ms
            if kind in _CALLS:
                name = item.name or kind.removesuffix("_call")
                self.timeline.add_call(item.call_id or "", name, at_ms)

    def add_usage(self, info: _Info) -> None:
        totals, usage = info.total_token_usage, info.last_token_usage
        if usage is None or not usage.input_tokens or (totals and totals == self._last_totals):
            return
        self._last_totals = totals
        round_, self._open = self._open or self.timeline.begin_round(), None
        round_.input_tokens, round_.output_tokens = usage.input_tokens, usage.output_tokens
        if totals in self._totals_seen:  # A fork's copy of an earlier round.
            self.timeline.drop_round()
        elif totals:
            self._totals_seen.add(totals)

    def abort(self) -> None:
        if self._open:
            self._source.note("Interrupted responses without token counts skipped")
            self.timeline.drop_round()
            self._open = None

    def close(self) -> list[Round]:
        self.abort()
        return self.timeline.rounds

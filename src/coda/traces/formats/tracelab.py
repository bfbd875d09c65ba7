"""TraceLab's release rows and its replay table."""

from collections.abc import Mapping
from itertools import pairwise, takewhile

import msgspec

from coda.traces.formats.base import (
    NumberedRounds,
    Reader,
    elapsed_ms,
    infer_compactions,
    non_negative,
    timestamp_ms,
)
from coda.traces.model import Round, ToolCall, Trigger, tool_name
from coda.traces.source import Count, Duration, Source
from coda.traces.table import Table

_INPUT_EVENTS = ("user_message", "tool_result")
_OUTPUT_EVENTS = ("reasoning", "text", "tool_call")


class _Event(msgspec.Struct):
    event_type: str
    timestamp: str | None = None


class _Tool(msgspec.Struct):
    tool_name: str | None = None
    tool_wall_latency_ms: Duration | None = None
    tool_internal_latency_ms: Duration | None = None

    def call(self) -> ToolCall:
        wall_ms = self.tool_wall_latency_ms
        ms = self.tool_internal_latency_ms if wall_ms is None else wall_ms
        return ToolCall(tool_name(self.tool_name or ""), non_negative(ms))


class _Row(msgspec.Struct):
    session_id: str | int
    input_tokens_total: Count
    output_tokens: Count
    round_index: Count | None = None
    project: str | None = None
    user: str | int | None = None
    timing_events: list[_Event] | None = None
    tools: list[_Tool] | None = None


class TraceLabReader(Reader):
    @staticmethod
    def recognises(record: Mapping[str, object]) -> bool:
        return "input_tokens_total" in record

    def read(self, source: Source) -> None:
        rounds = NumberedRounds()
        spans_ms: dict[int, tuple[float | None, float | None]] = {}
        for row in source.rows(_Row):
            tools = tuple(tool.call() for tool in row.tools or ())
            round_ = Round(row.input_tokens_total, row.output_tokens, tools)
            rounds.add(source, (row.project, row.session_id), row.round_index, round_)
            spans_ms[id(round_)] = _span_ms(source, row.timing_events or [])
            round_.sent_at_ms = spans_ms[id(round_)][0]
            round_.trigger = _trigger(row.timing_events or [])
            if row.user is not None:
                round_.developer = source.developers.named(str(row.user))
        for session in rounds.sessions():
            for round_, following in pairwise(session):
                round_.gap_ms = elapsed_ms(spans_ms[id(round_)][1], spans_ms[id(following)][0])
                if round_.gap_ms is None:
                    round_.gap_ms = max((c.ms for c in round_.tools or () if c.ms), default=None)
            self.sessions.append(infer_compactions(session))


def _trigger(events: list[_Event]) -> Trigger | None:
    inputs = {e.event_type for e in takewhile(lambda e: e.event_type not in _OUTPUT_EVENTS, events)}
    return next((trigger for trigger in Trigger if trigger.value in inputs), None)


def _span_ms(source: Source, events: list[_Event]) -> tuple[float | None, float | None]:
    """When the round's last input came, and its last output."""
    sent = ended = None
    for event in events:
        if event.event_type in _OUTPUT_EVENTS:
            ended = event.timestamp or ended
        elif event.event_type in _INPUT_EVENTS and ended is None:
            sent = event.timestamp or sent
    return timestamp_ms(source, sent), timestamp_ms(source, ended)


class TraceLabTableReader(Reader):
    @staticmethod
    def recognises(record: Mapping[str, object]) -> bool:
        return record.keys() >= {"input_len", "output_len"}

    def read(self, source: Source) -> None:
        table = Table(source, self.recognises)
        session_column = "session_id" if "session_id" in table.columns else "id"
        table.require(session_column, "round_idx", "prefix_len", "tool_wait_after_ms")
        rounds = NumberedRounds()
        for row in table.rows(["round_idx", "prefix_len", "input_len", "output_len"]):
            if not row[session_column]:
                raise source.error(f"`{session_column}` is empty.")
            round_ = Round(
                table.count(row, "prefix_len") + table.count(row, "input_len"),
                table.count(row, "output_len"),
                gap_ms=non_negative(table.duration(row, "tool_wait_after_ms")),
            )
            rounds.add(source, row[session_column], table.count(row, "round_idx"), round_)
        self.sessions += map(infer_compactions, rounds.sessions())

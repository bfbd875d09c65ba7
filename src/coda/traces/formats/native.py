"""Coda's own format: a header line, then one JSON object for each round."""

from collections.abc import Iterable, Iterator, Mapping

import msgspec

from coda.traces.formats.base import NumberedRounds, Reader, non_negative
from coda.traces.model import Round, Session, ToolCall, Trigger, tool_name
from coda.traces.source import Count, Duration, Moment, Source

FORMAT = "coda-trace"
VERSION = 2
"""Version 2 added `trigger`, `sent_at_ms` and `developer`, all optional."""

_TRIGGERS = {trigger.value: trigger for trigger in Trigger}


class _Call(msgspec.Struct):
    name: str | None = None
    ms: Duration | None = None


class _Row(msgspec.Struct):
    """The header, or a round."""

    format: str | None = None
    version: int = VERSION
    session: str | int | None = None
    round: Count | None = None
    input_tokens: Count | None = None
    output_tokens: Count | None = None
    tools: list[_Call] | None = None
    gap_ms: Duration | None = None
    after_compaction: bool | None = None
    trigger: object = None
    sent_at_ms: Moment | None = None
    developer: str | int | None = None


class NativeReader(Reader):
    @staticmethod
    def recognises(record: Mapping[str, object]) -> bool:
        return record.get("format") == FORMAT or record.keys() >= {"session", "input_tokens"}

    def read(self, source: Source) -> None:
        rounds = NumberedRounds()
        num_headers = 0  # Files may be joined, and each numbers its sessions from 0.
        for row in source.rows(_Row):
            if row.format == FORMAT:
                if row.version > VERSION:
                    raise source.error(f"trace version {row.version} needs a newer Coda.")
                num_headers += 1
                continue
            if row.session is None or row.input_tokens is None or row.output_tokens is None:
                raise source.error("a round needs `session`, `input_tokens` and `output_tokens`.")
            tools = None
            if row.tools is not None:
                tools = tuple(
                    ToolCall(tool_name(c.name or ""), non_negative(c.ms)) for c in row.tools
                )
            round_ = Round(
                row.input_tokens,
                row.output_tokens,
                tools,
                non_negative(row.gap_ms),
                bool(row.after_compaction),
                _TRIGGERS.get(str(row.trigger)),
                row.sent_at_ms,
            )
            if isinstance(row.developer, int):  # Each trace numbers its developers from 0, too.
                round_.developer = source.developers.named((source, num_headers, row.developer))
            elif row.developer:
                round_.developer = source.developers.named(row.developer)
            rounds.add(source, (num_headers, str(row.session)), row.round, round_)
        self.sessions += rounds.sessions()


def encode(sessions: Iterable[Session]) -> Iterator[bytes]:
    """The file's lines. Sessions are numbered, so that no identifier is carried over."""
    yield msgspec.json.encode({"format": FORMAT, "version": VERSION}) + b"\n"
    for number, session in enumerate(sessions):
        for index, round_ in enumerate(session):
            row = {"session": str(number), "round": index} | msgspec.structs.asdict(round_)
            yield msgspec.json.encode(row) + b"\n"

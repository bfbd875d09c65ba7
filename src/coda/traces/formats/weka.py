"""Sessions of WEKA's kv-cache-tester."""

from collections.abc import Mapping

import msgspec

from coda.traces.formats.base import Reader, infer_compactions, non_negative
from coda.traces.model import Round, Session
from coda.traces.source import Count, Duration, Source


class _Entry(msgspec.Struct):
    """A request, or a sub-agent with requests of its own. Times are in seconds."""

    input_tokens: Count | None = msgspec.field(name="in", default=None)
    output_tokens: Count | None = msgspec.field(name="out", default=None)
    t: Duration | None = None
    api_time: Duration | None = None
    think_time: Duration | None = None
    """The gap before this request."""
    requests: "list[_Entry] | None" = None


class WekaReader(Reader):
    @staticmethod
    def recognises(record: Mapping[str, object]) -> bool:
        requests = record.get("requests")
        return isinstance(requests, list) and any(
            isinstance(entry, dict) and ("in" in entry or "requests" in entry) for entry in requests
        )

    def read(self, source: Source) -> None:
        for root in source.rows(_Entry):
            if root.requests is None:
                raise source.error("a session needs `requests`.")
            self._add_session(source, root.requests)

    def _add_session(self, source: Source, entries: list[_Entry]) -> None:
        session: Session = []
        self.sessions.append(session)
        previous = None
        for number, entry in enumerate(entries, 1):
            if entry.requests is not None:
                self._add_session(source, entry.requests)
                continue
            if entry.input_tokens is None or entry.output_tokens is None:
                raise source.error(f"request {number} needs `in` and `out`.")
            if previous is not None:
                session[-1].gap_ms = non_negative(_gap_ms(previous, entry))
            session.append(Round(entry.input_tokens, entry.output_tokens))
            previous = entry
        infer_compactions(session)


def _gap_ms(previous: _Entry, entry: _Entry) -> float | None:
    if entry.think_time is not None:
        return entry.think_time * 1000
    if entry.t is None or previous.t is None:
        return None
    return (entry.t - previous.t - (previous.api_time or 0)) * 1000

"""Mooncake's traces, which name no sessions. Sessions are rebuilt from the prompts' hashes."""

from collections.abc import Mapping

import msgspec

from coda.traces.formats.base import Reader, elapsed_ms
from coda.traces.model import Round, Session
from coda.traces.source import Count, Source

MIN_SHARED_BLOCKS = 2
"""Unrelated requests share the first block, their system prompt."""


class _Row(msgspec.Struct):
    input_length: Count
    output_length: Count
    timestamp: float | None = None
    """In milliseconds."""
    hash_ids: list[int] = []


class MooncakeReader(Reader):
    @staticmethod
    def recognises(record: Mapping[str, object]) -> bool:
        return record.keys() >= {"input_length", "output_length"}

    def read(self, source: Source) -> None:
        """A request continues a session if it begins with the full blocks of its last prompt."""
        # A hash stands for its block and all before it, so the last whole block's is enough.
        by_last_block: dict[int, tuple[Session, float | None]] = {}
        for row in source.rows(_Row):
            shared = next((h for h in reversed(row.hash_ids) if h in by_last_block), None)
            if shared is None:
                session: Session = []
                self.sessions.append(session)
            else:
                session, sent_ms = by_last_block.pop(shared)
                session[-1].gap_ms = elapsed_ms(sent_ms, row.timestamp)
            session.append(Round(row.input_length, row.output_length))
            if len(row.hash_ids) > MIN_SHARED_BLOCKS:
                by_last_block[row.hash_ids[-2]] = (session, row.timestamp)

"""What the readers share."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator, Mapping
from datetime import UTC, datetime
from itertools import pairwise
from operator import itemgetter

from coda.traces.model import Round, Session
from coda.traces.source import Source


class Reader(ABC):
    """Reads all of a trace's files of one format, since a session may span several."""

    def __init__(self) -> None:
        self.sessions: list[Session] = []

    @staticmethod
    @abstractmethod
    def recognises(record: Mapping[str, object]) -> bool:
        """Whether a record, by its field names, is of this format."""

    @abstractmethod
    def read(self, source: Source) -> None:
        """Adds the file's rounds to `sessions`, or keeps them for `finish`."""

    def finish(self) -> list[Session]:
        """The sessions, once all files have been read."""
        return self.sessions


class NumberedRounds:
    """Sorts rows that name their session and round into sessions, in whatever order they come."""

    def __init__(self) -> None:
        self._passes: dict[Hashable, list[list[tuple[int, Round]]]] = {}

    def add(self, source: Source, session: Hashable, index: int | None, round_: Round) -> None:
        """Every row is kept. If a session's first round number recurs, a new session begins."""
        passes = self._passes.setdefault(session, [[]])
        if passes[-1] and index == passes[-1][0][0]:
            source.note("Sessions that start over, each read as another session")
            passes.append([])
        passes[-1].append((len(passes[-1]) if index is None else index, round_))

    def sessions(self) -> Iterator[Session]:
        for passes in self._passes.values():
            for rounds in passes:
                yield [round_ for _, round_ in sorted(rounds, key=itemgetter(0))]


def infer_compactions(session: Session) -> Session:
    """For formats that mark none, count it as a compaction when a context shrinks by over half."""
    for previous, current in pairwise(session):
        current.after_compaction = current.input_tokens < previous.input_tokens / 2
    return session


def timestamp_ms(source: Source, text: str | None) -> float | None:
    if text is None:
        return None
    try:
        moment = datetime.fromisoformat(text)
    except ValueError:
        raise source.error("the timestamp is not ISO 8601, like 2026-06-01T05:40:20Z.") from None
    return round(moment.replace(tzinfo=moment.tzinfo or UTC).timestamp() * 1000)


def elapsed_ms(start_ms: float | None, end_ms: float | None) -> float | None:
    return None if start_ms is None or end_ms is None else max(0, end_ms - start_ms)


def non_negative(duration: float | None) -> float | None:
    return elapsed_ms(0, duration)

"""Reading files and folders of any format, recognised by content."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from coda.errors import UserError
from coda.traces.developers import Developers, renumber
from coda.traces.formats.base import Reader
from coda.traces.formats.claude import ClaudeReader
from coda.traces.formats.codex import CodexReader
from coda.traces.formats.mooncake import MooncakeReader
from coda.traces.formats.native import NativeReader
from coda.traces.formats.opencode import OpenCodeReader, is_database
from coda.traces.formats.tracelab import TraceLabReader, TraceLabTableReader
from coda.traces.formats.weka import WekaReader
from coda.traces.model import Session
from coda.traces.source import Notes, Source, parse_object
from coda.traces.table import find_header

MAX_RECORDS_TO_RECOGNISE = 1000

_JSON_READERS = (
    NativeReader,
    ClaudeReader,
    CodexReader,
    OpenCodeReader,
    TraceLabReader,
    WekaReader,
    MooncakeReader,
)
_KNOWN = (
    "Give Claude Code, Codex or OpenCode logs, "
    "or a TraceLab, kv-cache-tester, Mooncake or Coda trace."
)


@dataclass(frozen=True, slots=True)
class Trace:
    sessions: list[Session]
    notes: list[str]
    """What was skipped or estimated."""


def read_trace(paths: Sequence[Path]) -> Trace:
    notes = Notes()
    readers: dict[type[Reader], Reader] = {}
    for source, kind in sources(paths, notes):
        readers.setdefault(kind, kind()).read(source)
    sessions = [session for reader in readers.values() for session in reader.finish() if session]
    if not sessions:
        found = f"Found no rounds in {', '.join(map(str, paths))}. {_KNOWN}"
        raise UserError("\n".join([found, *notes.lines()]))
    renumber(sessions)
    for session in sessions:
        session[-1].gap_ms = None
    lines = notes.lines()
    if num_untimed := sum(r.gap_ms is None for session in sessions for r in session[:-1]):
        lines.append(f"Rounds with no known gap, replayed without a pause: {num_untimed:,}")
    return Trace(sessions, lines)


def sources(paths: Sequence[Path], notes: Notes) -> Iterator[tuple[Source, type[Reader]]]:
    """A named file must be a trace. In a folder, other files are skipped and counted."""
    developers = Developers()
    for path, is_named in _files(paths):
        source = Source(path, notes, developers)
        try:
            kind = _recognise(source)
        except UserError:
            if is_named:
                raise
            source.note("Unreadable files skipped")
            continue
        source.line = 0
        if kind is not None:
            yield source, kind
        elif is_named:
            raise source.error(f"{_why_unknown(source)}. {_KNOWN}")
        else:
            source.note("Files of no known format skipped")


def _files(paths: Sequence[Path]) -> Iterator[tuple[Path, bool]]:
    """Each file once, and whether it was named itself."""
    seen = set()
    for path in paths:
        try:
            path = path.expanduser()
            is_folder = path.is_dir()
            if not is_folder and not path.is_file():
                problem = "is not a regular file" if path.exists() else "does not exist"
                raise UserError(f"{path} {problem}. Give a trace file, or a folder of them.")
            files = (p for p in path.rglob("*") if p.is_file()) if is_folder else [path]
            found = sorted(files, key=str)  # A session's file comes before its sub-agents' folder.
        except (OSError, RuntimeError) as error:
            raise UserError(f"Cannot read {path}: {error}") from None
        for file in found:
            if (identity := file.resolve()) not in seen:
                seen.add(identity)
                yield file, not is_folder


def _recognise(source: Source) -> type[Reader] | None:
    if is_database(source):
        return OpenCodeReader
    for text in islice(source.records(), MAX_RECORDS_TO_RECOGNISE):
        if (record := parse_object(text)) is not None:
            for reader in _JSON_READERS:
                if reader.recognises(record):
                    return reader
    return TraceLabTableReader if find_header(source, TraceLabTableReader.recognises) else None


def _why_unknown(source: Source) -> str:
    first = next(source.records(), "").lstrip()
    if first.startswith(("{", "[")):
        try:
            json.loads(first)
        except (ValueError, RecursionError):
            return "the JSON is damaged or cut off"
    source.line = 0
    return "not a trace in any known format" if first else "the file is empty"

"""One file as numbered lines and typed JSON rows, however it was saved."""

import codecs
import io
import json
import re
from collections import Counter
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, closing
from functools import cache
from pathlib import Path
from typing import Annotated, TypeVar

import msgspec

from coda.errors import UserError
from coda.traces import unpack
from coda.traces.developers import Developers

MAX_RECORD_CHARS = 2**26
"""The longest line, and the largest JSON document that spans lines."""
MAX_TOKENS = 10**9
MAX_MS = 10**12

Count = Annotated[int, msgspec.Meta(ge=0, le=MAX_TOKENS)]
Duration = Annotated[float, msgspec.Meta(ge=-MAX_MS, le=MAX_MS)]
"""Clocks step back now and then; readers count a negative duration as zero."""

Moment = Annotated[float, msgspec.Meta(ge=0, le=100 * MAX_MS)]
"""Milliseconds since 1970."""

Row = TypeVar("Row")

_OPENS_DOCUMENT = re.compile(r"\s*(\[\s*\{|[\[{]\s*\n)")
"""An array of objects, or a bracket alone on its line."""
_ROW_OF_ARRAY = re.compile(r"\s*+[\[,]?\s*+(\{.*\})\s*+[,\]]?\s*+")


class Notes:
    """Counts what reading skipped or estimated, and remembers where each kind first occurred."""

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        self._first: dict[str, str] = {}

    def add(self, what: str, where: str) -> None:
        self._counts[what] += 1
        self._first.setdefault(what, where)

    def lines(self) -> list[str]:
        return [f"{what}: {n:,} (first: {self._first[what]})" for what, n in self._counts.items()]


class Source:
    """Each iteration reads the file afresh, and keeps `line` at the line last returned."""

    def __init__(self, path: Path, notes: Notes, developers: Developers) -> None:
        self.path, self.developers = path, developers
        self.line = 0
        self._notes = notes

    def again(self) -> "Source":
        """The same file, for a second pass while one is under way."""
        return Source(self.path, self._notes, self.developers)

    @property
    def where(self) -> str:
        name = "".join(c if c.isprintable() else "?" for c in str(self.path))
        return f"{name}, line {self.line}" if self.line else name

    def error(self, cause: str) -> UserError:
        return UserError(f"{self.where}: {cause}")

    def note(self, what: str) -> None:
        self._notes.add(what, self.where)

    def skip_line(self) -> None:
        self.note("Stray or cut-off lines skipped")

    def lines(self) -> Generator[str]:
        self.line = 0
        try:
            with ExitStack() as stack:
                raw = unpack.open_unpacked(self.path, stack)
                is_wide = raw.peek(2).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
                text = io.TextIOWrapper(raw, "utf-16" if is_wide else "utf-8", "replace")
                while line := text.readline(MAX_RECORD_CHARS):
                    self.line += 1
                    if len(line) == MAX_RECORD_CHARS:
                        raise self.error(f"the line is over {MAX_RECORD_CHARS >> 20} MiB long.")
                    yield line.removeprefix("\ufeff")  # Each joined file may bring its own BOM.
        except unpack.DAMAGE:
            cause = "the zstd or gzip data is damaged or cut off. Copy the file again."
            raise self.error(cause) from None
        except OSError as error:
            raise self.error(f"cannot read it ({error.strerror}).") from None

    def records(self) -> Iterator[str]:
        """Each JSON record's text: a line, an element of an array, or the whole document."""
        document = self._document()
        if document is None:
            yield from (_bare_row(line) for line in self.lines() if not line.isspace())
        else:
            self.line = 0
            yield from map(json.dumps, document if isinstance(document, list) else [document])

    def rows(self, kind: type[Row]) -> Iterator[Row]:
        """Skips and counts what is not a JSON object. An object of another shape is an error."""
        for number, record in enumerate(self.records(), 1):
            row = self.decode(record, kind, "" if self.line else f"record {number}: ")
            if row is not None:
                yield row

    def decode(self, record: str, kind: type[Row], place: str) -> Row | None:
        """One record of `rows`, or None if it is skipped."""
        decode: Callable[[str | bytes], Row] = _decoder(kind)  # type: ignore[arg-type]
        try:
            return decode(record)
        except (msgspec.DecodeError, RecursionError):
            # JavaScript writes half a surrogate pair where it cuts a string; msgspec refuses.
            if (fields := parse_object(record)) is None:
                self.skip_line()
                return None
        try:
            return decode(json.dumps(fields, ensure_ascii=False).encode(errors="replace"))
        except (msgspec.DecodeError, RecursionError) as error:
            raise self.error(f"{place}{error}.") from None

    def _document(self) -> object | None:
        """The file's value, if it is a JSON array or one object spread over lines."""
        with closing(self.lines()) as lines:
            first = next((line for line in lines if not line.isspace()), "").strip()
            if not first.startswith(("[", "{")) or parse_object(first) is not None:
                return None
            parts, size = ["\n" * (self.line - 1) + first + "\n"], len(first)
            for line in lines:
                parts.append(line)
                size += len(line)
                if len(parts) == 2 and first[0] == "{" and parse_object(line) is not None:
                    return None  # Rows, of which the first is cut off.
                if size > MAX_RECORD_CHARS:
                    break
        text = "".join(parts)
        try:
            document = json.loads(text, parse_constant=_as_null)
        except (ValueError, RecursionError) as error:
            # Read as lines, a document would yield only the rows that have no comma after them.
            is_valid_so_far = len(parts) > 1 and getattr(error, "pos", 0) == len(text)
            if not (is_valid_so_far or _OPENS_DOCUMENT.match(text)):
                return None
            if size <= MAX_RECORD_CHARS:
                self.line = getattr(error, "lineno", 0)
                raise self.error("the JSON is damaged or cut off here.") from None
        if size > MAX_RECORD_CHARS:
            self.line = 0
            raise self.error(
                f"this JSON document is over the limit of {MAX_RECORD_CHARS >> 20} MiB. "
                "JSON Lines may have any size, and `jq -c '.[]'` turns an array into them."
            )
        return document


@cache
def _decoder(kind: type[Row]) -> Callable[[str | bytes], Row]:
    return msgspec.json.Decoder(kind, strict=False).decode


def _bare_row(line: str) -> str:
    """An array that follows a stray line, or has lost its start, is read a line at a time."""
    match = _ROW_OF_ARRAY.fullmatch(line)
    return match[1] if match else line


def _as_null(_: str) -> None:
    """Python and pandas write a missing number as NaN."""


def parse_object(text: str) -> dict[str, object] | None:
    try:
        value = json.loads(text, parse_constant=_as_null)
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None

"""Tables as spreadsheets save them: any delimiter, title rows, numbers in any locale."""

import csv
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from functools import cached_property
from itertools import islice

from coda.traces.source import MAX_MS, MAX_TOKENS, Source

MAX_TITLE_LINES = 50

_EMPTY = ("", "na", "n/a", "#n/a", "nan", "null", "none", "-")
_GROUPING_SPACE = re.compile(r"(?<=\d)[\s'\u2019](?=\d{3}(?!\d))")
_NUMBER_BY_DECIMAL_MARK = {
    decimal: re.compile(
        rf"[+-]?(\d+|[1-9]\d{{0,2}}(\{group}\d{{2,3}})*\{group}\d{{3}})(\{decimal}\d*)?(e[+-]?\d+)?",
        re.IGNORECASE | re.ASCII,
    )
    for decimal, group in (".,", ",.")
}

IsHeader = Callable[[Mapping[str, object]], bool]


def find_header(source: Source, is_header: IsHeader) -> tuple[int, str, list[str]] | None:
    """The header's line number, its delimiter and its names in snake case."""
    with closing(source.lines()) as lines:
        for line in islice(lines, MAX_TITLE_LINES):
            for delimiter in ",;\t|":
                names = [_snake_case(cell) for cell in line[:10_000].split(delimiter)]
                if is_header(dict.fromkeys(names)):
                    return source.line, delimiter, names
    return None


def _snake_case(name: str) -> str:
    return "_".join(re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name))).lower()


def _readings(text: str) -> dict[str, float]:
    """A cell's value under each decimal mark that makes it a number."""
    text = _GROUPING_SPACE.sub("", text)
    return {
        mark: float(text.replace("," if mark == "." else ".", "").replace(",", "."))
        for mark, pattern in _NUMBER_BY_DECIMAL_MARK.items()
        if pattern.fullmatch(text)
    }


class Table:
    def __init__(self, source: Source, is_header: IsHeader) -> None:
        header = find_header(source, is_header)
        if header is None:
            raise source.error("found no header row.")
        self._source = source
        self._header_line, self._delimiter, self.columns = header
        for name in self.columns:
            if name and self.columns.count(name) > 1:
                raise source.error("two columns have the same name. Remove one.")

    def require(self, *names: str) -> None:
        for name in names:
            if name not in self.columns:
                raise self._source.error(f"the header has no `{name}` column.")

    def rows(self, numeric: Sequence[str]) -> Iterator[dict[str, str]]:
        """The data rows. Totals, rows with no number and a cut-off last row are skipped."""
        cut_off_line = None
        for cells in self._cells(self._source):
            row = dict(zip(self.columns, cells, strict=False))
            is_total = any(cell.lower().rstrip(":s") in ("total", "sum") for cell in cells)
            if is_total or not any(_readings(row.get(name, "")) for name in numeric):
                self._source.skip_line()
                continue
            if cut_off_line is not None:
                self._source.line = cut_off_line
                raise self._source.error("the row has fewer cells than the header.")
            if any(cells[len(self.columns) :]):
                raise self._source.error(
                    "the row has more cells than the header. Quote numbers that hold a comma."
                )
            if any(self.columns[len(cells) :]):
                cut_off_line = self._source.line
                self._source.skip_line()
            else:
                yield row

    def count(self, row: Mapping[str, str], column: str) -> int:
        value = self._number(row, column, float.is_integer)
        if not 0 <= value <= MAX_TOKENS:
            raise self._source.error(f"`{column}` must be from 0 to {MAX_TOKENS:,}.")
        return int(value)

    def duration(self, row: Mapping[str, str], column: str) -> float | None:
        if row[column].lower() in _EMPTY:
            return None
        return self._number(row, column, lambda value: abs(value) <= MAX_MS)

    def _number(self, row: Mapping[str, str], column: str, fits: Callable[[float], bool]) -> float:
        readings = {mark: value for mark, value in _readings(row[column]).items() if fits(value)}
        values = set(readings.values())
        if not values:
            kind = "whole number" if fits is float.is_integer else "duration"
            raise self._source.error(f"`{column}` is not a {kind}.")
        if len(values) == 1:
            return values.pop()
        if self._decimal_mark is None:
            raise self._source.error(
                f"`{column}` is {row[column]}, which may mean {min(values):g} or {max(values):g}. "
                "Save the file without thousands separators, or with more decimals."
            )
        return readings[self._decimal_mark]

    @cached_property
    def _decimal_mark(self) -> str | None:
        """The mark that the file's unambiguous numbers agree on."""
        rows = self._cells(self._source.again())
        readings = (_readings(cell) for cells in rows for cell in cells)
        marks = {next(iter(reading)) for reading in readings if len(reading) == 1}
        if not marks and self._delimiter == ",":
            return "."
        return marks.pop() if len(marks) == 1 else None

    def _cells(self, source: Source) -> Iterator[list[str]]:
        lines = islice(source.lines(), self._header_line, None)
        try:
            for row in csv.reader(lines, delimiter=self._delimiter, skipinitialspace=True):
                if any(cells := [cell.strip() for cell in row]):
                    yield cells
        except csv.Error as error:
            raise source.error(f"{error}. Look for an unclosed quote.") from None

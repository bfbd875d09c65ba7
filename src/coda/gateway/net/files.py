"""Small files that are read again when they change: keys, users, workers, the certificate."""

import asyncio
import logging
import re
from collections.abc import Callable, Sequence
from pathlib import Path

from coda.errors import UserError
from coda.settings import format_size

logger = logging.getLogger(__name__)

MAX_FILE_BYTES = 4 * 2**20


def read_bytes(path: Path, flag: str) -> bytes:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Check {flag}.") from None
    if len(data) > MAX_FILE_BYTES:
        raise UserError(f"{path} is larger than {format_size(MAX_FILE_BYTES)}. Check {flag}.")
    return data


def _decode(data: bytes, path: Path) -> str:
    # Bad bytes are tolerated in comments. UTF-16 would decode as ASCII, so its zeros are checked.
    if b"\0" in data:
        raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8.")
    return data.decode("utf-8-sig", errors="replace")


async def watch(
    paths: Sequence[Path], flag: str, apply: Callable[..., None], interval_s: float
) -> None:
    """Call `apply` with the files' bytes whenever they have changed and two reads in a row agree.

    `apply` refuses the new contents by raising `UserError`, which is logged once.
    """
    seen: list[bytes] | str | None = None
    handled: list[bytes] | str | None = None

    def read() -> list[bytes] | str:
        try:
            return [read_bytes(path, flag) for path in paths]
        except UserError as error:
            return str(error)

    while True:
        await asyncio.sleep(interval_s)
        before, seen = seen, await asyncio.to_thread(read)
        if seen != before or seen == handled:
            continue
        handled = seen
        try:
            if isinstance(seen, str):
                raise UserError(seen)
            apply(*seen)
        except UserError as error:
            logger.warning("%s Until then, what %s last held stays in force.", error, flag)


class TextFile:
    def __init__(self, path: Path, flag: str) -> None:
        self.path, self._flag = path, flag
        self.text = _decode(read_bytes(path, flag), path)
        """The latest contents that were accepted."""

    async def watch_text(self, apply: Callable[[str], None], interval_s: float) -> None:
        # A line that was cut short may well be valid: the first letters of a key, or of a port.
        ends_its_lines = not self.text or self.text.endswith("\n")

        def reload(data: bytes) -> None:
            text = _decode(data, self.path)
            if text == self.text:
                return
            if ends_its_lines and text and not text.endswith("\n"):
                raise UserError(f"{self.path} looks half written. End it with a line break.")
            apply(text)
            self.text = text

        if self.path.is_file():  # A pipe can be read only once.
            await watch([self.path], self._flag, reload, interval_s)


class ListFile(TextFile):
    """A file with one entry on each line. A line that begins with `#` is a comment."""

    def __init__(self, path: Path, flag: str) -> None:
        super().__init__(path, flag)
        self.lines = _entries(self.text, path)
        """The entries at the start, by line number."""
        self._doubted: set[int] = set()

    def warn_once(self, number: int, line: str, doubt: str) -> None:
        """For an entry that loads, but probably not as its writer meant. It is never quoted."""
        if hash(line) not in self._doubted:
            self._doubted.add(hash(line))
            logger.warning("On line %d of %s, %s", number, self.path, doubt)

    async def watch(self, apply: Callable[[dict[int, str]], None], interval_s: float) -> None:
        await self.watch_text(lambda text: apply(_entries(text, self.path)), interval_s)


def _entries(text: str, path: Path) -> dict[int, str]:
    entries = {}
    # `splitlines` also splits at U+2028 and others, and so could turn part of a name into a key.
    for number, line in enumerate(map(str.strip, re.split(r"\r\n?|\n", text)), 1):
        if line and not line.startswith("#"):
            if "\N{REPLACEMENT CHARACTER}" in line:
                raise UserError(f"Line {number} of {path} is not UTF-8 text. Save it as UTF-8.")
            entries[number] = line
    return entries

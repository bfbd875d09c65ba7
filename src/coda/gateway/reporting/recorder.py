"""Writing the gateway's traffic as a trace: lengths, times, tool names and user ids, never text."""

import asyncio
import contextlib
import logging
import os
import time
from collections import OrderedDict
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import BinaryIO

import msgspec

from coda.errors import UserError
from coda.traces.formats import native
from coda.traces.formats.base import infer_compactions
from coda.traces.model import Round, ToolCall, tool_name

logger = logging.getLogger(__name__)

_FLUSH_INTERVAL_S = 1.0


@dataclass(slots=True)
class _LastRound:
    """A session's latest round, which is written once the gap after it is known."""

    session: int
    index: int
    round: Round
    ended_s: float
    is_estimated: bool
    user: str | None


class Recorder:
    def __init__(self, max_sessions: int) -> None:
        self.lines = list(native.encode([]))
        self._last: OrderedDict[str, _LastRound] = OrderedDict()
        self._numbers = count()
        self._max_sessions = max_sessions

    def add(
        self,
        session: str | None,
        input_tokens: int,
        output_tokens: int,
        tools: Sequence[str],
        started_s: float,
        ended_s: float,
        is_estimated: bool = False,
        user: str | None = None,
    ) -> None:
        """Times are on the monotonic clock. `user` is an id that outlasts a restart, not a name."""
        round_ = Round(input_tokens, output_tokens, tuple(ToolCall(tool_name(t)) for t in tools))
        round_.sent_at_ms = round((time.time() - time.monotonic() + started_s) * 1000)
        if previous := self._last.pop(session or "", None):
            previous.round.gap_ms = round(max(started_s - previous.ended_s, 0) * 1000, 1)
            infer_compactions([previous.round, round_])
            self._write(previous)
            number, index = previous.session, previous.index + 1
        else:
            number, index = next(self._numbers), 0
        last = _LastRound(number, index, round_, ended_s, is_estimated, user)
        if session is None:
            self._write(last)
        else:
            self._last[session] = last
            self.end_sessions(keep=self._max_sessions)

    def end_sessions(self, keep: int = 0) -> None:
        while len(self._last) > keep:
            self._write(self._last.popitem(last=False)[1])

    def _write(self, last: _LastRound) -> None:
        row = {"session": str(last.session), "round": last.index}
        if last.is_estimated:
            row["tokens_estimated"] = True
        row |= msgspec.structs.asdict(last.round) | {"developer": last.user}
        self.lines.append(msgspec.json.encode(row) + b"\n")


def open_trace(path: Path) -> BinaryIO:
    """Open the file for appending. One that holds anything but a trace is refused."""
    try:
        file = path.open("a+b", buffering=0)
        file.seek(0)
        if not (opening := file.read(64)):
            return file
        if native.FORMAT.encode() in opening:
            file.seek(-1, os.SEEK_END)
            if file.read() != b"\n":
                file.write(b"\n")
            return file
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror}. Check --record.") from None
    file.close()
    raise UserError(f"{path} exists and is not a recorded trace. Give --record another file.")


@contextlib.asynccontextmanager
async def recording(path: Path | None, max_sessions: int) -> AsyncIterator[Recorder | None]:
    if path is None:
        yield None
        return
    recorder, stop = Recorder(max_sessions), asyncio.Event()
    with open_trace(path) as file:
        writer = asyncio.create_task(_keep_writing(recorder, file, stop))
        try:
            yield recorder
        finally:
            recorder.end_sessions()
            stop.set()
            await writer


async def _keep_writing(recorder: Recorder, file: BinaryIO, stop: asyncio.Event) -> None:
    """Write in a thread, so that a slow or full disk harms only the trace and no request."""
    is_broken = False
    while recorder.lines or not stop.is_set():
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(stop.wait(), _FLUSH_INTERVAL_S)
        lines, recorder.lines = recorder.lines, []
        try:
            if lines and not is_broken:
                await asyncio.to_thread(file.write, b"".join(lines))
        except OSError as error:
            is_broken = True
            logger.warning("Recording has stopped: %s: %s.", file.name, error.strerror)

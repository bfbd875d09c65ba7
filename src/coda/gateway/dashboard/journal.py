"""The open requests and the latest ended ones, each with its worker's account of its wait."""

import re
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, count

from coda import wire
from coda.gateway.workers.events import Observer, Round
from coda.gateway.workers.worker import Worker

MAX_ENDED = 10_000

# vLLM builds a request's id from X-Request-Id, or for the Responses API from the response's id,
# and adds eight random characters.
_ENGINE_ID = re.compile(
    r"(?:0_)?(?:chatcmpl-(.+)|cmpl-(.+)-0|(resp_[0-9a-f]+)(?:_0)?)-\w{8}", re.DOTALL
)


@dataclass(slots=True, eq=False)
class Entry:
    serial: int
    round: Round
    wait: wire.Wait | None = None
    key: tuple[str, str] = ("", "")

    @property
    def worker(self) -> Worker | None:
        return self.round.decision.worker if self.round.decision else None


class Journal(Observer):
    def __init__(self) -> None:
        self._serials = count(1)
        self._open: dict[Round, Entry] = {}
        self._ended: deque[Entry] = deque()
        self._by_key: dict[tuple[str, str], Entry] = {}
        self._unnamed: set[Entry] = set()
        """Open calls of the Responses API whose id is still to come."""

    def __iter__(self) -> Iterator[Entry]:
        """The open requests, and then the ended ones with the most recent first."""
        return chain(self._open.values(), reversed(self._ended))

    def round_started(self, round_: Round) -> None:
        entry = self._open[round_] = Entry(next(self._serials), round_)
        if round_.endpoint == "responses":
            self._unnamed.add(entry)
        else:
            self._index(entry)

    def round_placed(self, round_: Round) -> None:
        entry = self._open[round_]
        entry.wait = None
        if round_.endpoint == "responses":  # Each worker gives the response an id of its own.
            self._forget_key(entry)
            self._unnamed.add(entry)

    def round_ended(self, round_: Round) -> None:
        entry = self._open.pop(round_)
        if entry in self._unnamed:
            self._index(entry)
        self._ended.append(entry)
        if len(self._ended) > MAX_ENDED:
            self._forget_key(self._ended.popleft())

    def snapshot_taken(self, worker: Worker, snapshot: wire.Snapshot) -> None:
        if not snapshot.waits:
            return
        for unnamed in [entry for entry in self._unnamed if entry.round.response_id]:
            self._index(unnamed)
        for wait in snapshot.waits:
            if match := _ENGINE_ID.fullmatch(wait.request):
                entry = self._by_key.get((match[1] or match[2] or match[3], wait.session))
                if entry and entry.worker is worker:
                    entry.wait = wait

    def _forget_key(self, entry: Entry) -> None:
        if self._by_key.get(entry.key) is entry:
            del self._by_key[entry.key]

    def _index(self, entry: Entry) -> None:
        self._unnamed.discard(entry)
        round_ = entry.round
        name = round_.response_id if round_.endpoint == "responses" else round_.request_id
        if name:
            # Clients may choose their requests' ids. The session keeps two users' apart.
            entry.key = name, "" if round_.is_side_call else round_.session or ""
            self._by_key[entry.key] = entry

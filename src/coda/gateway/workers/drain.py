"""Which sessions a draining worker still has to hand over, and who takes each.

Like `placement.py` it has no I/O and no clock, so the simulator drives it too.
"""

from dataclasses import dataclass
from typing import Generic

from coda.gateway.workers.placement import PlacedRound, Placement, W, held_tokens
from coda.policy.reclaim import AWAY_MS

MAX_AT_ONCE = 2
"""One session's copy overlaps the calls for the next. More would only share the same link."""
MAX_IDLE_MS = AWAY_MS
"""A session that has been idle for longer stays behind. It would push out likelier ones."""


@dataclass(slots=True, eq=False)
class Transfer(Generic[W]):
    session: str
    heir: W
    source: str
    """Where the heir fetches from. Empty if it shares the host."""
    last: PlacedRound[W] | None

    @property
    def prompt_tokens(self) -> int:
        return self.last.num_tokens if self.last and self.last.is_measured else 0


class Drain(Generic[W]):
    def __init__(self, placement: Placement[W], worker: W) -> None:
        self._placement, self._worker = placement, worker
        self._tried: set[str] = set()
        self._num_open = 0

    @property
    def is_done(self) -> bool:
        """Ask when `begin` has returned None. Nothing needs the worker's memory any more."""
        worker = self._worker
        if not (worker.is_healthy and worker.kv_format):
            return not (worker.tickets or self._num_open)
        is_read = any(
            ticket.keeper is worker for other in self._placement.workers for ticket in other.tickets
        )
        is_seen = worker.snapshot_tick > worker.changed_tick
        return is_seen and not (worker.tickets or worker.num_adopting or self._num_open or is_read)

    def begin(self) -> Transfer[W] | None:
        """The most recently active idle session that has not been tried, if a copy may start."""
        worker = self._worker
        if self._num_open >= MAX_AT_ONCE or not (worker.is_healthy and worker.kv_format):
            return None
        session = next(filter(self._is_due, worker.sessions), None)
        if session is None or (heir := self._choose_heir()) is None:
            return None
        self._tried.add(session)
        self._num_open += 1
        heir.num_adopting += 1
        self._placement.pass_turn(heir)
        source = worker.remote.address if worker.remote and heir.host != worker.host else ""
        return Transfer(session, heir, source, self._placement.sessions.get(session))

    def end(self, transfer: Transfer[W], num_tokens: int) -> None:
        """`num_tokens` is what the heir now holds. After a failure, that may be a system prompt."""
        self._num_open -= 1
        transfer.heir.num_adopting -= 1
        if num_tokens > held_tokens(self._worker, transfer.session) / 2:
            self._worker.num_handed_over += 1
            self._placement.rehome(transfer.session, transfer.last, transfer.heir)

    def _is_due(self, session: str) -> bool:
        if session in self._tried:
            return False
        worker = self._worker
        if last := self._placement.sessions.get(session):
            return last.worker is worker and last.end_tick is not None
        # Another gateway placed it. A host's workers all list what any of them holds.
        elsewhere = (w for w in self._placement.workers if w.available and w.host != worker.host)
        return all(held_tokens(w, session) < held_tokens(worker, session) for w in elsewhere)

    def _choose_heir(self) -> W | None:
        """A worker of the same host needs no network, and reads the same disk."""
        worker = self._worker
        able = [
            other
            for other in self._placement.workers
            if other.available
            and other.kv_format == worker.kv_format
            and (other.host == worker.host or (other.remote and worker.remote))
        ]
        return min(able, key=lambda other: (other.host != worker.host, other.turn), default=None)

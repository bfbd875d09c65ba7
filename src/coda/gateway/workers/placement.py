"""The records that routing needs: each worker's load, and where each session's KV lies.

There is no I/O and no clock here. Events are ordered by the calls that report them, so a
simulator can drive the same code on its own time.
"""

from collections import OrderedDict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import count, islice
from typing import Generic, NamedTuple, TypeVar

from coda.policy.routing import Arrival, Decision, Reason, Router, hit_tokens, log_lengths
from coda.wire import BACKGROUND, INTERACTIVE, Residency, Snapshot

_MAX_SAMPLED_LENGTHS = 64
"""Without snapshots, a worker's decoding lengths are sampled from this many of our requests."""


class WorkerState:
    """One worker as routing sees it. Its owner sets `available`; `Placement` keeps the rest."""

    def __init__(self) -> None:
        self.available = True
        self.load = 0
        self.turn = 0
        self.epoch = 0
        """Grows whenever the worker's cache is lost."""
        self.tickets: dict[Ticket, None] = {}
        """An ordered set."""
        self.num_dispatched = 0
        self.snapshot: Snapshot | None = None
        self.snapshot_tick = 0
        """When the snapshot was asked for. It reflects every round that ended earlier."""
        self.sessions: dict[str, Residency] = {}
        self._other_load = 0
        self.decoders = b""
        self.host = ""
        self.room: int | None = None
        self.num_tokens = 0
        """The prompt tokens of this gateway's open requests on the worker."""
        self._room_without_ours: int | None = None
        """The worker's free KV memory, in tokens, if those requests were not there."""
        self.num_background = 0
        """How many of this gateway's open requests on the worker are background ones."""
        self.background_tokens = 0
        self._other_interactive_load = 0
        self._interactive_room_without_ours: int | None = None

    @property
    def has_classes(self) -> bool:
        """Whether the worker itself puts interactive requests before background ones."""
        return self.snapshot is not None and self.snapshot.num_background is not None

    @property
    def num_interactive(self) -> int:
        """How many of this gateway's open requests on the worker are interactive ones."""
        return len(self.tickets) - self.num_background

    def without_background(self) -> tuple[int, int | None]:
        """The load and the room that an interactive request finds, since the rest gives way."""
        if not self.has_classes:
            return self.load, self.room
        room = self._interactive_room_without_ours
        if room is not None:
            room -= self.num_tokens - self.background_tokens
        return self.num_interactive + self._other_interactive_load, room

    def recount(self) -> None:
        self.load = len(self.tickets) + self._other_load
        self.room = (
            None if self._room_without_ours is None else self._room_without_ours - self.num_tokens
        )
        if self.snapshot is None:
            sample = islice(reversed(self.tickets), _MAX_SAMPLED_LENGTHS)
            self.decoders = log_lengths([ticket.round.num_tokens for ticket in sample])

    def set_snapshot(self, snapshot: Snapshot | None, tick: int = 0, num_own: int = 0) -> None:
        """Without a snapshot, routing goes by what was sent from here."""
        self.snapshot = snapshot
        self.snapshot_tick = tick if snapshot and snapshot.knows_sessions else 0
        self.sessions = snapshot.sessions if snapshot else {}
        reported = snapshot.num_running + snapshot.num_waiting if snapshot else 0
        self._other_load = max(reported - num_own, 0)
        room = snapshot.room_tokens if snapshot else None
        self._room_without_ours = None if room is None else room + self.num_tokens
        if snapshot:
            others = max((snapshot.num_background or 0) - self.num_background, 0)
            self._other_interactive_load = max(self._other_load - others, 0)
            if snapshot.interactive_room_tokens is not None:
                room = snapshot.interactive_room_tokens
            ours = self.num_tokens - self.background_tokens
            self._interactive_room_without_ours = None if room is None else room + ours
            self.host = snapshot.host
            self.decoders = log_lengths(snapshot.decode_lengths)
        self.recount()

    def forget_cache(self) -> None:
        self.epoch += 1
        self.set_snapshot(None)


W = TypeVar("W", bound=WorkerState)


@dataclass(slots=True)
class PlacedRound(Generic[W]):
    """Where a round ran, and its length. Each session's latest one guides its next placement."""

    worker: W
    epoch: int
    size: int
    """The prompt's tokens as estimated from the request alone."""
    num_tokens: int
    """The same, corrected by what workers have reported for the session."""
    is_measured: bool = False
    end_tick: int | None = None
    """When it ended. None while it runs and for side calls, which no snapshot reflects."""


@dataclass(slots=True, eq=False)
class Ticket(Generic[W]):
    """One request on one worker, from `place` until `finish`."""

    session: str | None
    is_side_call: bool
    decision: Decision[W]
    round: PlacedRound[W]
    replaced: PlacedRound[W] | None
    is_background: bool = False


class _ForPeople(Generic[W]):
    """A worker as a candidate for an interactive request."""

    def __init__(self, worker: W) -> None:
        self.worker, self.turn, self.host = worker, worker.turn, worker.host
        self.decoders = worker.decoders
        self.load, self.room = worker.without_background()


class Poll(NamedTuple):
    tick: int
    num_finished: int


def _has_background(worker: WorkerState) -> bool:
    return bool(worker.num_background or (worker.snapshot and worker.snapshot.num_background))


def _count(ticket: Ticket[W], sign: int) -> None:
    worker, num_tokens = ticket.round.worker, sign * ticket.round.num_tokens
    worker.num_tokens += num_tokens
    if ticket.is_background:
        worker.num_background += sign
        worker.background_tokens += num_tokens
    worker.recount()


class Placement(Generic[W]):
    def __init__(self, workers: Sequence[W], router: Router, max_sessions: int = 100_000) -> None:
        self.workers = workers
        self.sessions: OrderedDict[str, PlacedRound[W]] = OrderedDict()
        self._router = router
        self._max_sessions = max_sessions
        self._ticks = count(1)

    def place(
        self,
        session: str | None,
        size: int,
        *,
        is_side_call: bool = False,
        among: Collection[W] | None = None,
        service_class: str = INTERACTIVE,
    ) -> Ticket[W] | None:
        """Choose a worker for a prompt of about `size` tokens, and count the request against it.

        A side call follows its session but leaves the session's record as it is. Returns None
        when no worker is available.
        """
        workers = [w for w in (self.workers if among is None else among) if w.available]
        if not workers:
            return None
        last = self.sessions.get(session) if session else None
        arrival = self._arrival(workers, session, last, size)
        is_background = service_class == BACKGROUND
        if is_background or not any(map(_has_background, workers)):
            decision = self._router.choose(workers, arrival)
        else:
            decision = self._choose_for_people(workers, arrival)
        worker = decision.worker
        placed = PlacedRound(worker, worker.epoch, size, arrival.num_tokens)
        ticket = Ticket(session, is_side_call, decision, placed, last, is_background)
        if session and not (is_side_call and last):
            self.sessions[session] = placed
            self.sessions.move_to_end(session)
            if len(self.sessions) > self._max_sessions:
                self.sessions.popitem(last=False)
        if decision.reason is not Reason.AFFINITY:
            worker.turn = next(self._ticks)
        worker.num_dispatched += 1
        worker.tickets[ticket] = None
        _count(ticket, 1)
        return ticket

    def finish(self, ticket: Ticket[W], *, served: bool = True, prompt_tokens: int = 0) -> None:
        """Release the load. If the request was not `served`, its session's record is restored."""
        placed, session = ticket.round, ticket.session
        del placed.worker.tickets[ticket]
        _count(ticket, -1)
        if prompt_tokens > 0:
            placed.num_tokens, placed.is_measured = prompt_tokens, True
        # A worker is not told a side call's session, so its snapshots say nothing of it.
        if not ticket.is_side_call:
            placed.end_tick = next(self._ticks)
        if not served and session and self.sessions.get(session) is placed:
            if ticket.replaced:
                self.sessions[session] = ticket.replaced
            else:
                del self.sessions[session]

    def begin_poll(self, worker: W) -> Poll:
        """Call this when asking for a snapshot, and pass the result along with the answer."""
        return Poll(next(self._ticks), worker.num_dispatched - len(worker.tickets))

    def end_poll(self, worker: W, poll: Poll, snapshot: Snapshot) -> None:
        if known := worker.snapshot:
            if snapshot.boot_id != known.boot_id:
                worker.forget_cache()
            elif snapshot.sequence < known.sequence:
                return
        # Any request of ours that overlapped the poll may be among those that the worker counted.
        worker.set_snapshot(snapshot, poll.tick, worker.num_dispatched - poll.num_finished)

    def _choose_for_people(self, workers: list[W], arrival: Arrival[W]) -> Decision[W]:
        seen = {worker: _ForPeople(worker) for worker in workers}
        hits = {seen[worker]: hit for worker, hit in arrival.hits.items()}
        previous = seen[arrival.previous] if arrival.previous else None
        chosen = self._router.choose(
            [*seen.values()],
            Arrival(arrival.num_tokens, hits, arrival.expected_hit, previous, arrival.host),
        )
        return Decision(
            chosen.worker.worker, chosen.reason, chosen.distance_before, chosen.distance_after
        )

    def _arrival(
        self, workers: list[W], session: str | None, last: PlacedRound[W] | None, size: int
    ) -> Arrival[W]:
        if session is None:
            return Arrival(size)
        hits = {w: hit_tokens(w.sessions[session]) for w in workers if session in w.sessions}
        if last is None:
            return Arrival(size, hits)
        if size >= last.size:
            num_tokens = last.num_tokens + size - last.size
        else:
            num_tokens = last.num_tokens * size // last.size
        arrival = Arrival(num_tokens, hits, min(last.num_tokens, num_tokens) * last.is_measured)
        worker = last.worker
        arrival.host = worker.host
        if worker.epoch == last.epoch and worker in workers:
            arrival.previous = worker
            if last.end_tick is None or last.end_tick > worker.snapshot_tick:
                hits[worker] = max(last.num_tokens, 1, *hits.values())
        return arrival

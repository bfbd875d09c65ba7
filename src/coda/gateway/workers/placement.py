"""The records that routing needs: each worker's load, and where each session's KV lies.

There is no I/O and no clock here. Events are ordered by the calls that report them, so a
simulator can drive the same code on its own time.
"""

from collections import OrderedDict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from itertools import count, islice
from typing import Generic, NamedTuple, TypeVar

from coda.policy.routing import Arrival, Decision, Kept, Reason, Router, hit_tokens, log_lengths
from coda.wire import BACKGROUND, INTERACTIVE, Remote, Residency, Snapshot, is_address

MAX_MOVES = 2
"""Of one waiting request, to workers that can start it sooner."""
_MAX_SAMPLED_LENGTHS = 64
"""Without snapshots, a worker's decoding lengths are sampled from this many of our requests."""


class WorkerState:
    """One worker as routing sees it. Its owner sets `available` and `is_healthy`."""

    def __init__(self) -> None:
        self.available = self.is_healthy = True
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
        self.changed_tick = 0
        """When a round last ended on it, or it took a session over."""
        self.host = self.kv_format = ""
        self.remote: Remote | None = None
        self.num_adopting = self.num_handed_over = 0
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
        self.kv_format = snapshot.kv_format if snapshot else ""
        remote = snapshot.remote if snapshot else None
        self.remote = remote if remote and is_address(remote.address) else None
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
    keeper: W | None = None
    """The other worker whose KV it may still have to read. Clear it at the first token."""
    source: str = ""
    """The keeper's address, if that is on another host and holds more than this worker."""
    tag: str = ""
    """Its name in the worker's snapshots."""
    move: Callable[[W], bool] | None = None
    """Set by its owner if it may be moved while it waits. Returns False if it is too late."""


class _ForPeople(Generic[W]):
    """A worker as a candidate for an interactive request."""

    def __init__(self, worker: W) -> None:
        self.worker, self.turn, self.host = worker, worker.turn, worker.host
        self.decoders, self.kv_format, self.remote = (
            worker.decoders,
            worker.kv_format,
            worker.remote,
        )
        self.load, self.room = worker.without_background()


class Poll(NamedTuple):
    tick: int
    num_finished: int


def held_tokens(worker: WorkerState, session: str) -> int:
    held = worker.sessions.get(session)
    return held.gpu_tokens + held.dram_tokens + held.disk_tokens if held else 0


def _as_people_see(
    workers: Sequence[W], arrival: Arrival[W]
) -> tuple[dict[W, _ForPeople[W]], Arrival[_ForPeople[W]]]:
    seen = {worker: _ForPeople(worker) for worker in workers}
    hits = {seen[worker]: hit for worker, hit in arrival.hits.items()}
    previous = seen[arrival.previous] if arrival.previous else None
    size, expected = arrival.num_tokens, arrival.expected_hit
    return seen, Arrival(size, hits, expected, previous, arrival.host, arrival.kept)


def _kept(keeper: WorkerState, num_tokens: int) -> Kept:
    return Kept(num_tokens, keeper.host, keeper.kv_format if keeper.remote else "")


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
        keeper, num_kept = self._keeper(session, last) if session else (None, 0)
        if keeper:
            arrival.kept = _kept(keeper, min(num_kept, arrival.num_tokens))
        is_background = service_class == BACKGROUND
        if is_background or not any(map(_has_background, workers)):
            decision = self._router.choose(workers, arrival)
        else:
            decision = self._choose_for_people(workers, arrival)
        worker = decision.worker
        placed = PlacedRound(worker, worker.epoch, size, arrival.num_tokens)
        ticket = Ticket(session, is_side_call, decision, placed, last, is_background)
        if session and keeper and keeper is not worker and keeper.kv_format == worker.kv_format:
            if keeper.host == worker.host:
                ticket.keeper = keeper
            elif keeper.remote and worker.remote and num_kept > held_tokens(worker, session):
                ticket.keeper, ticket.source = keeper, keeper.remote.address
        if session and not (is_side_call and last):
            self.sessions[session] = placed
            self.sessions.move_to_end(session)
            if len(self.sessions) > self._max_sessions:
                self.sessions.popitem(last=False)
        if decision.reason is not Reason.AFFINITY:
            self.pass_turn(worker)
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
            placed.end_tick = placed.worker.changed_tick = next(self._ticks)
        if not served and session and self.sessions.get(session) is placed:
            if ticket.replaced:
                self.sessions[session] = ticket.replaced
            else:
                del self.sessions[session]

    def pass_turn(self, worker: W) -> None:
        worker.turn = next(self._ticks)

    def rehome(self, session: str, last: PlacedRound[W] | None, heir: W) -> None:
        """The heir has taken the session over, as it was after the round `last`."""
        tick = heir.changed_tick = next(self._ticks)
        if last and self.sessions.get(session) is last:
            self.sessions[session] = replace(last, worker=heir, epoch=heir.epoch, end_tick=tick)

    def move_waiting(self, worker: W) -> None:
        """Call this after a snapshot. It moves one request at most, which changes every room."""
        if not (worker.remote and (waited_ms := worker.remote.waited_ms)):
            return
        alike = (other for other in self.workers if other.kv_format == worker.kv_format)
        others = [other for other in alike if other.available and other is not worker]
        for ticket in worker.tickets:
            if ticket.move and ticket.tag in waited_ms and not ticket.is_background:
                session, num_tokens = ticket.session or "", ticket.round.num_tokens
                hits = {w: held_tokens(w, session) for w in others if session in w.sessions}
                kept = _kept(worker, min(held_tokens(worker, session), num_tokens))
                seen, arrival = _as_people_see(
                    [worker, *others], Arrival(num_tokens, hits, kept=kept)
                )
                here, *elsewhere = seen.values()
                sooner = self._router.move(elsewhere, here, arrival, waited_ms[ticket.tag])
                if sooner and ticket.move(sooner.worker):
                    return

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
        seen, theirs = _as_people_see(workers, arrival)
        chosen = self._router.choose([*seen.values()], theirs)
        return Decision(
            chosen.worker.worker, chosen.reason, chosen.distance_before, chosen.distance_after
        )

    def _keeper(self, session: str, last: PlacedRound[W] | None) -> tuple[W | None, int]:
        """The worker that can give others the most of the session, and how many tokens."""
        held = {w: held_tokens(w, session) for w in self.workers if session in w.sessions}
        previous = last.worker if last and last.worker.epoch == last.epoch else None
        if last and previous and (last.end_tick is None or last.end_tick > previous.snapshot_tick):
            held[previous] = max(last.num_tokens, 1, *held.values())
        able = (worker for worker in held if worker.kv_format and worker.is_healthy)
        keeper = max(able, key=lambda worker: (held[worker], worker is previous), default=None)
        return keeper, held[keeper] if keeper else 0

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

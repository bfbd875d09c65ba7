"""Follows requests on the event loop, and gathers what is to be written. It does no I/O."""

import random
import time
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import count
from operator import add, sub

from coda import wire
from coda.gateway.history.entry import Entry, Place, Policy, policy_of
from coda.gateway.history.figures import FINEST_STEP_S, Counts, Source, outcome_of, work_of
from coda.gateway.history.record import ID_TIME_SHIFT, STOCK, Record
from coda.gateway.history.usage import Consumer, Usage, usage_of
from coda.gateway.reporting.scores import meets_slo
from coda.gateway.workers.events import CLIENT_LEFT, Observer, Round
from coda.gateway.workers.worker import Worker
from coda.settings import Slo

HOLD_S = 0.75
"""A request is written at most this long after it has arrived, and again after it has ended.

In that time most workers' accounts arrive. One that comes later amends what was written.
"""
AMEND_S = 150.0
"""How long an ended request's account is waited for. A worker gives none during a step."""
_OTHER_CHOICES_S = 2.0
"""After its first account, how long those of its other choices are waited for."""
MAX_AMENDABLE = 10_000
_NO_USAGE = Usage()


@dataclass(slots=True)
class Changes:
    records: dict[int, Record] = field(default_factory=dict)
    figures: dict[tuple[int, Source], Counts] = field(default_factory=dict)
    """What is to be added, by the time and the source."""
    usage: dict[Consumer, tuple[int, ...]] = field(default_factory=dict)
    drains: dict[str, bool] = field(default_factory=dict)
    """By the worker's name."""

    def __bool__(self) -> bool:
        return bool(self.records or self.figures or self.usage or self.drains)

    def count(self, at: int, source: Source, counts: Counts, sign: int = 1) -> None:
        totals = self.figures.setdefault((at, source), {})
        for name, value in counts.items():
            totals[name] = totals.get(name, 0) + sign * value

    def use(self, record: Record, sign: int = 1) -> None:
        consumer, usage = usage_of(record)
        so_far = self.usage.get(consumer, _NO_USAGE)
        self.usage[consumer] = tuple(map(add if sign > 0 else sub, so_far, usage))


class Ledger(Observer):
    def __init__(self, slo: Slo, max_sessions: int) -> None:
        self.run = random.SystemRandom().getrandbits(31)
        self.changes = Changes()
        self.on_use: Callable[[Record, int], None] = lambda record, sign: None
        """Called with 1 for each request that has ended, and with -1 before it is amended."""
        self.open: dict[Round, Entry] = {}
        self._slo, self._max_sessions = slo, max_sessions
        self._serials = count(self.run)
        self._held: OrderedDict[Entry, None] = OrderedDict()
        """The ended requests that wait for their workers' accounts, oldest first."""
        self._by_tag: dict[str, Entry] = {}
        self._amendable: OrderedDict[str, float] = OrderedDict()
        """When each ended request in `_by_tag` ended."""
        self._accounted: deque[tuple[float, str]] = deque()
        self._tasks: OrderedDict[str, tuple[int, int]] = OrderedDict()
        """By session: the time and the number of rounds of its task so far."""
        self._policies: dict[Worker, Policy] = {}

    def last_policy(self, worker: Worker) -> Policy:
        """What the worker runs, or what it ran before it went down."""
        if policy := policy_of(worker):
            self._policies[worker] = policy
        return policy or (None if worker.is_healthy else self._policies.get(worker)) or ("", "")

    def is_holding(self, ended_by: float) -> bool:
        oldest = next(iter(self._held), None)
        return oldest is not None and (oldest.round.ended_at or 0) <= ended_by

    def take(self) -> Changes:
        changes, self.changes = self.changes, Changes()
        return changes

    def advance(self) -> None:
        """Call this several times a second."""
        now, at = time.monotonic(), _present_step()
        self.settle_held(ended_by=now - HOLD_S)
        while self._amendable and next(iter(self._amendable.values())) < now - AMEND_S:
            self._forget_oldest()
        while self._accounted and self._accounted[0][0] < now - _OTHER_CHOICES_S:
            _, tag = self._accounted.popleft()
            self._amendable.pop(tag, None)
            self._by_tag.pop(tag, None)
        for round_, entry in self.open.items():
            if not entry.is_saved and round_.started_at < now - HOLD_S:
                self.save_open([entry])
            if entry.places and entry.places[-1].learn_policy() is None:
                continue
            self._count_output(entry, round_.output_tokens, at)
            # A request that starves misses the SLO now, and not when it ends.
            if not entry.counted and meets_slo(round_, self._slo, now) is False:
                entry.counted = [(at, entry.source(0), {"missed": 1})]
                self.changes.count(*entry.counted[0])

    def save_open(self, entries: Iterable[Entry]) -> None:
        """Write these as they stand now, unless they have ended."""
        now = time.monotonic()
        for entry in entries:
            if entry.round.ended_at is None:
                entry.is_saved = True
                self.changes.records[entry.id] = entry.as_record(self._slo, self.run, now)

    def settle_held(self, ended_by: float) -> None:
        while self.is_holding(ended_by):
            self._settle(next(iter(self._held)))

    def request_refused(self, round_: Round) -> None:
        self._end(self._new_entry(round_))

    def round_started(self, round_: Round) -> None:
        entry = self.open[round_] = self._new_entry(round_)
        self._by_tag[round_.tag] = entry

    def round_placed(self, round_: Round) -> None:
        assert round_.decision and round_.placed_at is not None
        entry, worker = self.open[round_], round_.decision.worker
        load = max(worker.load - 1, 0)
        entry.places.append(Place(worker, round_.placed_at, worker.epoch, load, policy_of(worker)))
        entry.wait, entry.accounts = None, []

    def round_ended(self, round_: Round) -> None:
        entry = self.open.pop(round_)
        self._end(entry)
        if entry.places and entry.places[-1].policy != (STOCK, ""):
            self._amendable[round_.tag] = time.monotonic()
            if len(self._amendable) > MAX_AMENDABLE:
                self._forget_oldest()
        else:
            self._by_tag.pop(round_.tag, None)

    def snapshot_taken(self, worker: Worker, snapshot: wire.Snapshot) -> None:
        self.last_policy(worker)
        for wait in snapshot.waits:
            if entry := self._placed_on(worker, wait.tag):
                entry.wait = wait
        amended: dict[Entry, None] = {}
        for account in snapshot.accounts or ():
            if entry := self._placed_on(worker, account.wait.tag):
                # After a failed poll, a worker sends its recent accounts again.
                if account not in entry.accounts:
                    entry.accounts.append(account)
                    amended[entry] = None
                if entry.places[-1].policy in (None, (STOCK, "")):
                    entry.places[-1].policy = policy_of(worker)
        for entry in amended:
            if entry.round not in self.open:
                self._settle(entry)

    def worker_removed(self, worker: Worker) -> None:
        self._policies.pop(worker, None)

    def _placed_on(self, worker: Worker, tag: str) -> Entry | None:
        entry = self._by_tag.get(tag)
        return entry if entry and entry.places and entry.places[-1].worker is worker else None

    def _forget_oldest(self) -> None:
        self._by_tag.pop(self._amendable.popitem(last=False)[0], None)

    def _new_entry(self, round_: Round) -> Entry:
        age_s = time.monotonic() - round_.started_at + round_.upload_s
        serial = next(self._serials) % (1 << ID_TIME_SHIFT)
        return Entry(int((time.time() - age_s) * 1000) << ID_TIME_SHIFT | serial, round_)

    def _end(self, entry: Entry) -> None:
        self._follow_task(entry)
        if entry.expects_more:
            self._held[entry] = None
        else:
            self._settle(entry)

    def _follow_task(self, entry: Entry) -> None:
        """A task ends with the first round that calls no tool, or whose client leaves."""
        round_, session = entry.round, entry.round.session
        if round_.is_side_call or round_.ended_at is None:
            return
        task_ms, num_rounds = self._tasks.pop(session or "", (0, 0))
        task_ms += round((round_.upload_s + round_.ended_at - round_.started_at) * 1000)
        if round_.status == CLIENT_LEFT or (round_.status == 200 and not round_.tools):
            entry.task = task_ms, num_rounds + 1
        elif session:
            self._tasks[session] = task_ms, num_rounds + 1
            if len(self._tasks) > self._max_sessions:
                self._tasks.popitem(last=False)

    def _settle(self, entry: Entry) -> None:
        """Write an ended request, and count it in place of what was counted of it before."""
        self._held.pop(entry, None)
        if entry.accounts:
            self._accounted.append((time.monotonic(), entry.round.tag))
        changes = self.changes
        record = changes.records[entry.id] = entry.as_record(self._slo, self.run, time.monotonic())
        for counted in entry.counted:
            changes.count(*counted, sign=-1)
        if entry.counted_record:
            changes.use(entry.counted_record, sign=-1)
            self.on_use(entry.counted_record, -1)
        at = record.ended_ms // 1000 // FINEST_STEP_S * FINEST_STEP_S
        entry.counted_record = record
        entry.counted = [
            (at, entry.source(0), outcome_of(record)),
            (at, entry.source(-1), work_of(record)),
        ]
        for counted in entry.counted:
            changes.count(*counted)
        changes.use(record)
        self.on_use(record, 1)
        self._count_output(entry, record.output_tokens, at)

    def _count_output(self, entry: Entry, num_tokens: int, at: int) -> None:
        if num_new := min(num_tokens, 2**31) - entry.counted_tokens:
            entry.counted_tokens += num_new
            self.changes.count(at, entry.source(-1), {"output": num_new})


def _present_step() -> int:
    return int(time.time()) // FINEST_STEP_S * FINEST_STEP_S

"""How well requests are served, counted for the metrics.

The SLO is the latency target: a deadline for the first token, and a mean time between tokens. The
gateway times both itself, so stock workers and Coda's are measured alike.
"""

import time
from bisect import bisect_left
from collections import deque
from dataclasses import dataclass, field

from coda import wire
from coda.gateway.workers.events import CLIENT_LEFT, Observer, Round
from coda.gateway.workers.worker import Worker
from coda.settings import Slo

TTFT_BOUNDS_S = (0.05, 0.1, 0.25, 0.5, 1, 2, 4, 8, 16, 32, 64, 125, 250)
WAIT_CAUSES = ("intake", "busy", "memory", "order", "loading", "prefill")
ACCOUNT_WAIT_S = 5.0
"""How long an ended stream without usage waits for its worker's count of tokens."""


def meets_slo(round_: Round, slo: Slo, now: float) -> bool | None:
    """None if it is too early to say, if the request was bad, or if its client left on time.

    Also None for a background request, which nobody waits for, and at a limit of the user's own.
    """
    if round_.service_class == wire.BACKGROUND or round_.is_at_user_limit:
        return None
    status, first = round_.status, round_.first_token_at
    if round_.ended_at is not None:
        if status >= 500 or status == 429:
            return False
        if status not in (200, CLIENT_LEFT):
            return None
        now = round_.ended_at
    is_complete = round_.ended_at is not None and status == 200
    due = round_.started_at + slo.ttft_ms(round_.prompt_tokens) / 1000
    decode_s = slo.decode_ms(max(round_.output_tokens - 1, 0)) / 1000
    if not round_.is_stream:  # Its first token cannot be seen, so the two allowances are added up.
        return now <= due + decode_s if is_complete else None
    if (now if first is None else first) > due:
        return False
    if round_.ended_at is None:
        return None
    if first is not None and now - first > max(decode_s, slo.tbt_ms / 1000):
        return False
    return True if is_complete else None


@dataclass(slots=True)
class Tally:
    """Counts that only grow."""

    num_met: int = 0
    num_missed: int = 0
    output_tokens: int = 0
    ttft_sum_s: float = 0
    ttft_counts: list[int] = field(default_factory=lambda: [0] * (len(TTFT_BOUNDS_S) + 1))


@dataclass(slots=True)
class WorkerScores:
    tally: Tally = field(default_factory=Tally)
    waited_s: dict[str, float] = field(default_factory=lambda: dict.fromkeys(WAIT_CAUSES, 0.0))
    counted_waits: set[str] = field(default_factory=set)
    """The requests counted from the last snapshot, which the next one may list again."""


@dataclass(slots=True)
class _Open:
    charged: tuple[Tally, ...]
    """The SLO counts for the fleet and for the first worker tried, which caused any retry."""
    producing: tuple[Tally, ...]
    output_tokens: int = 0
    is_judged: bool = False


class Scores(Observer):
    def __init__(self, slo: Slo) -> None:
        self.slo = slo
        self.fleet = Tally()
        self._workers: dict[Worker, WorkerScores] = {}
        self._open: dict[Round, _Open] = {}
        self._estimated: deque[tuple[Round, _Open]] = deque()
        """Ended rounds into which the history's ledger is about to put their workers' counts."""

    def of(self, worker: Worker) -> WorkerScores:
        """Call this only for a worker that is in the pool, or its entry would never be removed."""
        if worker not in self._workers:
            self._workers[worker] = WorkerScores()
        return self._workers[worker]

    def catch_up(self) -> None:
        """Count the open requests, so that a late one misses the SLO now and not when it ends."""
        now = time.monotonic()
        for round_, entry in self._open.items():
            self._count(round_, entry, now)
        self._count_accounted(now)

    def longest_wait_s(self) -> float:
        """The age of the oldest interactive stream that has no token yet."""
        streams = (r for r in self._open if r.is_stream and r.service_class != wire.BACKGROUND)
        waiting = (r for r in streams if r.first_token_at is None)
        now = time.monotonic()
        return now - next((round_.started_at for round_ in waiting), now)

    def request_refused(self, round_: Round) -> None:
        self.fleet.num_missed += meets_slo(round_, self.slo, round_.started_at) is False

    def round_started(self, round_: Round) -> None:
        self._open[round_] = _Open((self.fleet,), (self.fleet,))

    def round_placed(self, round_: Round) -> None:
        assert round_.decision
        entry = self._open[round_]
        entry.producing = self.fleet, self.of(round_.decision.worker).tally
        if len(entry.charged) == 1:
            entry.charged = entry.producing

    def round_first_token(self, round_: Round) -> None:
        assert round_.first_token_at is not None
        if round_.service_class == wire.BACKGROUND:
            return
        ttft_s = round_.first_token_at - round_.started_at
        for tally in self._open[round_].charged:
            tally.ttft_sum_s += ttft_s
            tally.ttft_counts[bisect_left(TTFT_BOUNDS_S, ttft_s)] += 1

    def round_ended(self, round_: Round) -> None:
        entry, now = self._open.pop(round_), time.monotonic()
        snapshot = round_.decision.worker.snapshot if round_.decision else None
        has_accounts = snapshot is not None and snapshot.accounts is not None
        # With drafts one event holds several tokens, so a count of events would be too low.
        if has_accounts and round_.is_output_estimated and round_.first_token_at is not None:
            self._estimated.append((round_, entry))
        else:
            self._count(round_, entry, now)
        self._count_accounted(now)

    def snapshot_taken(self, worker: Worker, snapshot: wire.Snapshot) -> None:
        scores = self.of(worker)
        ended = {wait.request: wait for wait in snapshot.waits if not wait.cause}
        for request in ended.keys() - scores.counted_waits:
            for cause, ms in ended[request].spent_ms.items():
                if cause in scores.waited_s and ms > 0:
                    scores.waited_s[cause] += ms / 1000
        scores.counted_waits = set(ended)

    def worker_removed(self, worker: Worker) -> None:
        self._workers.pop(worker, None)

    def _count_accounted(self, now: float) -> None:
        while self._estimated:
            round_, entry = self._estimated[0]
            if round_.is_output_estimated and now < (round_.ended_at or 0) + ACCOUNT_WAIT_S:
                return
            self._estimated.popleft()
            self._count(round_, entry, now)

    def _count(self, round_: Round, entry: _Open, now: float) -> None:
        if (num_new := round_.output_tokens - entry.output_tokens) > 0:
            entry.output_tokens += num_new
            for tally in entry.producing:
                tally.output_tokens += num_new
        if not entry.is_judged and (is_met := meets_slo(round_, self.slo, now)) is not None:
            entry.is_judged = True
            for tally in entry.charged:
                tally.num_met += is_met
                tally.num_missed += not is_met

"""Puts the scheduler's questions and pulls to other hosts, through vLLM's `p2p` tier."""

import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Executor, Future
from dataclasses import dataclass

import numpy as np
from vllm.v1.kv_offload.base import LookupResult, ReqContext
from vllm.v1.kv_offload.tiering.base import SecondaryTierManager, TransferJob

from coda.engine.tiers.remote.staging import CHUNK, PROBE, Staging, name_prefix
from coda.engine.tiers.remote.transfers import Pull, Question

ANSWER_TIMEOUT_S = 3.0
"""For a question, with the handshake if it is the first to that source."""


class _Lookup:
    """One request of the `p2p` tier. A source answers for all of its names at once."""

    def __init__(self, p2p: SecondaryTierManager, number: int, source: str, names: list[bytes]):
        host, _, port = source.rpartition(":")
        place = {"kv_request_id": str(number), "remote_host": host, "remote_port": port}
        self.context = ReqContext(str(number), {"remote_kv_source": place})
        self.names, self.is_sent, self._p2p = names, False, p2p
        p2p.on_new_request(self.context)

    def hits(self) -> list[bool] | None:
        """None until the source has answered. If it has gone since, all are misses."""
        first = self._p2p.lookup(self.names[0], self.context)
        if not self.is_sent and first is LookupResult.MISS:  # There is no connection yet.
            return None
        if self.is_sent and first is LookupResult.RETRY:
            return None
        hits = [self._p2p.lookup(name, self.context) is LookupResult.HIT for name in self.names]
        was_sent, self.is_sent = self.is_sent, True
        return hits if was_sent else None

    def close(self) -> None:
        self._p2p.on_request_finished(self.context)


@dataclass(eq=False, slots=True)
class _Batch:
    """It is looked up, then written into its bay by the source, then copied into DRAM."""

    pull: Pull
    first: int
    bay: range
    lookup: _Lookup
    num_held: int = 0
    job_id: int | None = None
    copying: Future[list[bool]] | None = None


class Inbox:
    """Pulls are served in the order of their arrival."""

    def __init__(
        self,
        p2p: SecondaryTierManager,
        staging: Staging,
        fingerprint: str,
        copiers: Executor,
        job_ids: Iterator[int],
        now_ms: Callable[[], float],
    ) -> None:
        self._p2p, self._staging, self._copiers = p2p, staging, copiers
        self._job_ids, self._now_ms = job_ids, now_ms
        self._probe, self._chunk = (name_prefix(kind, fingerprint) for kind in (PROBE, CHUNK))
        self._questions: dict[Question, tuple[_Lookup, float]] = {}
        self._pulls: dict[Pull, int] = {}  # With the number of its chunks that were asked for.
        self._batches: list[_Batch] = []
        self.arrivals: deque[Question | Pull] = deque()
        """Any thread may append to this."""

    @property
    def is_busy(self) -> bool:
        return bool(self._questions or self._pulls)

    def advance(self, ended_jobs: Mapping[int, bool]) -> None:
        """`ended_jobs` says whether each job of the `p2p` tier that has just ended succeeded."""
        while self.arrivals:
            self._begin(self.arrivals[0])
            self.arrivals.popleft()
        self._collect_answers()
        for batch in list(self._batches):
            if self._advance(batch, ended_jobs):
                batch.lookup.close()
                self._batches.remove(batch)
                self._staging.inbound.append(batch.bay)
        for pull in list(self._pulls):
            self._send_batches(pull)

    def give_up(self) -> None:
        """End everything as a miss. Call it only when no copy is running."""
        while self.arrivals or self._questions or self._pulls:
            waiting = self._questions or self._pulls
            work = waiting.popitem()[0] if waiting else self.arrivals.popleft()
            if isinstance(work, Question):
                work.has_ended = True
            else:
                work.ended.set()
        self._batches.clear()

    def _begin(self, work: Question | Pull) -> None:
        if isinstance(work, Question):
            lookup = self._look_up(work.source, self._probe, work.keys)
            self._questions[work] = lookup, time.monotonic() + ANSWER_TIMEOUT_S
        else:
            self._pulls[work] = 0

    def _look_up(self, source: str, prefix: bytes, keys: Sequence[bytes]) -> _Lookup:
        return _Lookup(self._p2p, next(self._job_ids), source, [prefix + key for key in keys])

    def _collect_answers(self) -> None:
        for question, (lookup, deadline) in list(self._questions.items()):
            if (hits := lookup.hits()) is not None:
                pairs = zip(question.keys, hits, strict=True)
                question.held = frozenset(key for key, is_held in pairs if is_held)
            elif time.monotonic() < deadline:
                continue
            lookup.close()
            question.has_ended = True
            del self._questions[question]

    def _send_batches(self, pull: Pull) -> None:
        """A pull has one batch on its way at first, and one more for each that has arrived. So
        little is left in a slow link when the pull is abandoned.
        """
        num_chunks, bays = len(pull.chunks), self._staging.inbound
        while bays and not pull.is_abandoned:
            if (first := self._pulls[pull]) == num_chunks or first > 2 * pull.num_done:
                break
            if not first:
                pull.progressed_ms = now_ms = self._now_ms()
                pull.started_ms = now_ms
            bay = bays.popleft()
            keys = [key for key, _ in pull.chunks[first : first + len(bay)]]
            self._pulls[pull] += len(keys)
            batch = _Batch(pull, first, bay, self._look_up(pull.source, self._chunk, keys))
            self._batches.append(batch)
            batch.lookup.hits()
        is_over = pull.is_abandoned or self._pulls[pull] == num_chunks
        if is_over and not any(batch.pull is pull for batch in self._batches):
            del self._pulls[pull]
            pull.ended.set()

    def _advance(self, batch: _Batch, ended_jobs: Mapping[int, bool]) -> bool:
        """Returns whether the batch is over."""
        pull = batch.pull
        if batch.copying:
            if not batch.copying.done():
                return False
            results = batch.copying.result()
            pull.results[batch.first : batch.first + len(results)] = results
            pull.num_done, pull.progressed_ms = pull.num_done + sum(results), self._now_ms()
            if sum(results) < len(batch.lookup.names):
                pull.is_abandoned = True
            return True
        if batch.job_id is None:
            self._fetch_when_ready(batch)
        elif ended_jobs.get(batch.job_id):
            batch.copying = self._copiers.submit(self._copy, batch)
            return False
        elif batch.job_id in ended_jobs:
            pull.is_abandoned = True
        return pull.is_abandoned

    def _fetch_when_ready(self, batch: _Batch) -> None:
        lookup = batch.lookup
        hits = lookup.hits()
        if hits is None and lookup.is_sent:
            return
        batch.num_held = [*(hits or ()), False].index(False)
        if not batch.num_held or batch.pull.is_abandoned:
            batch.pull.is_abandoned = True
            return
        batch.job_id = next(self._job_ids)
        names, rows = lookup.names[: batch.num_held], np.array(batch.bay[: batch.num_held])
        self._p2p.submit_load(TransferJob(batch.job_id, names, rows, True, lookup.context))

    def _copy(self, batch: _Batch) -> list[bool]:
        chunks = batch.pull.chunks[batch.first : batch.first + batch.num_held]
        return [
            self._staging.empty(row, name, target)
            for row, name, (_, target) in zip(batch.bay, batch.lookup.names, chunks, strict=False)
        ]

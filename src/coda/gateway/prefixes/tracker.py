"""Follows each session from round to round, and puts the verdict on each round's record."""

import asyncio
import time
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from math import gcd

import msgspec

from coda import wire
from coda.gateway.config import MIB
from coda.gateway.prefixes.metrics import PrefixMetrics
from coda.gateway.prefixes.outline import Kind, Outline, outline_of
from coda.gateway.prefixes.verdict import ASSUMED_BLOCK_SIZE, Prompt, judge
from coda.gateway.request.fields import Fields, read_fields
from coda.gateway.request.protocols import Protocol
from coda.gateway.workers.events import Observer, Round, log_failure
from coda.gateway.workers.worker import Worker

MAX_BYTES = 32 * MIB
"""For the sessions' outlines: about 5,000 sessions of 200 messages. The longest idle go first."""
READ_DELAY_S = 0.01
"""A body is outlined this long after it was sent, while its worker is busy with it."""
REPORT_WAIT_S = 5.0
"""How long after a round's end its worker's report may still change the verdict."""
_MIN_HITS_FOR_BLOCK_SIZE = 3


@dataclass(slots=True, frozen=True)
class Hints:
    """What a request's headers and fields say about its place in its session."""

    protocol: Protocol
    names_session: bool
    continues: bool
    """It refers to a stored response in place of its history."""
    is_compaction: bool


@dataclass(slots=True, eq=False)
class _Followed:
    """A round, from when it is sent until its verdict is final."""

    round: Round
    hints: Hints
    worker: Worker
    epoch: int
    body: Fields | bytes | bytearray | None
    timer: asyncio.TimerHandle | None = None
    prompt: Prompt | None = None
    last: "_Session | None" = None
    wait: wire.Wait | None = None


@dataclass(slots=True, eq=False)
class _Session:
    key: str
    prompt: Prompt
    tail: tuple[str, str, int | None]
    """The user, the model and `Outline.tail`. It finds a session whose key has changed."""
    is_workers_last: bool = True
    """False once a later round has failed: its worker may compare the next one with that."""


class PrefixTracker(Observer):
    """It must be notified before the observers that store or log a round."""

    def __init__(self) -> None:
        self.metrics = PrefixMetrics(before_scrape=self._count_overdue)
        self._open: dict[str, _Followed] = {}
        self._ended: OrderedDict[str, _Followed] = OrderedDict()
        """Those whose worker's report is still to come. Both are by the round's tag."""
        self._sessions: OrderedDict[str, _Session] = OrderedDict()
        self._by_tail: dict[tuple[str, str, int | None], _Session] = {}
        self._num_bytes = 0
        self._hits: dict[Worker, tuple[int, int, int]] = {}
        """Of a worker's cache hits: their common divisor, their number and the latest."""

    def note_sent(self, round_: Round, hints: Hints, body: Fields | bytes | bytearray) -> None:
        """Call this for each attempt, with the very bytes that the worker gets, or their fields."""
        if not (self.metrics.is_on and round_.decision):
            return
        if (earlier := self._open.get(round_.tag)) and earlier.timer:
            earlier.timer.cancel()
        worker = round_.decision.worker
        followed = self._open[round_.tag] = _Followed(round_, hints, worker, worker.epoch, None)
        if round_.session and not round_.is_side_call:
            followed.body = body
            followed.timer = asyncio.get_running_loop().call_later(
                READ_DELAY_S, self._read_later, followed
            )

    def round_ended(self, round_: Round) -> None:
        with self._guard():
            if followed := self._open.pop(round_.tag, None):
                self._end(followed)
            self._count_overdue()

    def snapshot_taken(self, worker: Worker, snapshot: wire.Snapshot) -> None:
        with self._guard():
            for wait in (*snapshot.waits, *(account.wait for account in snapshot.accounts or ())):
                followed = self._open.get(wait.tag) or self._ended.get(wait.tag)
                if followed and followed.worker is worker and not (wait.cause or followed.wait):
                    followed.wait = wait
                    if self._ended.pop(wait.tag, None):
                        self._judge(followed)
                        self._count(followed)
            self._count_overdue()

    def worker_removed(self, worker: Worker) -> None:
        self._hits.pop(worker, None)

    @contextmanager
    def _guard(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.metrics.is_on = False
            for table in (self._open, self._ended, self._sessions, self._by_tail):
                table.clear()
            log_failure("Explaining lost prefixes, which is now switched off,", error)

    def _read_later(self, followed: _Followed) -> None:
        with self._guard():
            self._read(followed)

    def _read(self, followed: _Followed) -> None:
        body, followed.body, round_ = followed.body, None, followed.round
        if followed.timer:
            followed.timer.cancel()
            followed.timer = None
        if body is None or not self.metrics.is_on:
            return
        hints, last = followed.hints, self._sessions.get(round_.session or "")
        with suppress(msgspec.DecodeError, UnicodeError, RecursionError):
            known = last.prompt.outline if last else None
            fields = body if isinstance(body, Fields) else read_fields(body)[0]
            outline = outline_of(fields, hints.protocol, known, continues=hints.continues)
            place = followed.worker.link.url, followed.epoch
            prompt = Prompt(outline, place, followed.worker.host, is_compaction=hints.is_compaction)
            if last is None and not (hints.names_session or hints.continues):
                tail = outline.tail(outline.start_of_last_answer())
                last = self._by_tail.get((round_.user_id, round_.model, tail)) if tail else None
                prompt.has_new_session = last is not None
            followed.prompt, followed.last = prompt, last

    def _end(self, followed: _Followed) -> None:
        round_ = followed.round
        if round_.status != 200 and round_.first_token_at is None:
            followed.body = None
            if session := self._sessions.get(round_.session or ""):
                session.is_workers_last = False
            return
        self._read(followed)
        self._judge(followed)
        if followed.prompt and round_.session:
            self._remember(followed, round_.session, followed.prompt)
        snapshot = followed.worker.snapshot
        if not followed.wait and snapshot and snapshot.accounts is not None:
            self._ended[round_.tag] = followed
        else:
            self._count(followed)

    def _judge(self, followed: _Followed) -> None:
        round_, prompt, last, wait = followed.round, followed.prompt, followed.last, followed.wait
        if prompt is None:
            return
        prompt.num_tokens, prompt.cached_tokens = _counts(followed)
        prompt.is_exact = bool(wait) or not round_.is_prompt_estimated
        prompt.block_size = (wait and wait.block_size) or self._guess_block_size(followed)
        before = last.prompt if last else None
        asks = before is None or Kind.USER in prompt.outline.kinds[len(before.outline) :]
        task_tokens = before.earlier_tokens[1] if before and not asks else prompt.num_tokens
        prompt.earlier_tokens = before.num_tokens if before else 0, task_tokens
        if last is None:
            return
        is_comparable = last.is_workers_last and last.prompt.place == prompt.place
        prompt.shared_tokens = wait.shared_tokens if wait and is_comparable else None
        loss = judge(last.prompt, prompt)
        round_.loss_cause, round_.lost_tokens, round_.loss_message = loss or ("", 0, None)
        num_computed = max(prompt.num_tokens - (prompt.cached_tokens or 0), round_.lost_tokens, 1)
        if prompt.cached_tokens is None and loss:
            num_computed = loss.num_tokens + max(prompt.num_tokens - last.prompt.num_tokens, 0)
        round_.lost_ms = _prefill_ms(followed) * round_.lost_tokens / num_computed

    def _guess_block_size(self, followed: _Followed) -> int:
        """Stock vLLM does not say, but each of its hits is a whole number of blocks."""
        divisor, num_hits, latest = self._hits.get(followed.worker, (0, 0, 0))
        if (hit := followed.round.cached_tokens) and hit != latest and followed.worker.is_healthy:
            divisor, num_hits = gcd(divisor, hit), num_hits + 1
            self._hits[followed.worker] = divisor, num_hits, hit
        return divisor if num_hits >= _MIN_HITS_FOR_BLOCK_SIZE else ASSUMED_BLOCK_SIZE

    def _remember(self, followed: _Followed, key: str, prompt: Prompt) -> None:
        round_, outline = followed.round, prompt.outline
        for replaced in {key, followed.last.key if followed.last else key}:
            self._forget(replaced)
        tail = round_.user_id, round_.model, outline.tail(len(outline))
        session = self._sessions[key] = _Session(key, prompt, tail)
        if not followed.hints.names_session:
            self._by_tail[tail] = session
        self._num_bytes += _size(outline)
        while self._num_bytes > MAX_BYTES:
            self._forget(next(iter(self._sessions)))

    def _forget(self, key: str) -> None:
        if session := self._sessions.pop(key, None):
            self._num_bytes -= _size(session.prompt.outline)
            if self._by_tail.get(session.tail) is session:
                del self._by_tail[session.tail]

    def _count(self, followed: _Followed) -> None:
        self.metrics.count(followed.round, *_counts(followed))

    def _count_overdue(self) -> None:
        cutoff = time.monotonic() - REPORT_WAIT_S
        while self._ended and (next(iter(self._ended.values())).round.ended_at or 0) < cutoff:
            self._count(self._ended.popitem(last=False)[1])


def _size(outline: Outline) -> int:
    """The bytes that a session takes here."""
    return 1200 + 27 * len(outline)


def _counts(followed: _Followed) -> tuple[int, int | None]:
    """The prompt's tokens, and those that were cached."""
    if wait := followed.wait:
        return max(wait.prompt_tokens, 0), max(sum(wait.reused_tokens.values()), 0)
    return followed.round.prompt_tokens, followed.round.cached_tokens


def _prefill_ms(followed: _Followed) -> float:
    """Without the worker's report, the time to the first token, which includes the queue."""
    round_ = followed.round
    if followed.wait:
        return max(followed.wait.spent_ms.get("prefill", 0), 0)
    if round_.first_token_at is None or round_.placed_at is None:
        return 0
    return (round_.first_token_at - round_.placed_at) * 1000

"""Joins what the gateway saw of a request with its worker's account, into a `Record`."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import islice

from coda import wire
from coda.gateway.history.figures import Counts, Source
from coda.gateway.history.record import ID_TIME_SHIFT, OPEN, STOCK, Record
from coda.gateway.reporting.scores import meets_slo
from coda.gateway.workers.events import STALL_S, Round
from coda.gateway.workers.worker import Worker
from coda.settings import Slo

# A worker's reports are kept within these bounds, so that a faulty one cannot spoil the history.
_MAX_COUNT = 2**31
_MAX_LABEL_CHARS = 64
_MAX_LABELS = 16

Policy = tuple[str, str]
"""A preset and a mode."""


def policy_of(worker: Worker) -> Policy | None:
    """None from a worker's restart until it has been asked for a snapshot."""
    if snapshot := worker.snapshot:
        return snapshot.preset[:_MAX_LABEL_CHARS] or "Coda", snapshot.mode[:_MAX_LABEL_CHARS]
    return (STOCK, "") if worker.stock_epoch == worker.epoch else None


@dataclass(slots=True)
class Place:
    """An attempt at a request: its worker, and the policy which that worker then ran."""

    worker: Worker
    at: float
    epoch: int
    load: int
    policy: Policy | None

    def learn_policy(self) -> Policy | None:
        if self.policy is None and self.worker.epoch == self.epoch:
            self.policy = policy_of(self.worker)
        return self.policy


@dataclass(slots=True, eq=False)
class Entry:
    id: int
    round: Round
    places: list[Place] = field(default_factory=list)
    wait: wire.Wait | None = None
    accounts: list[wire.Account] = field(default_factory=list)
    task: tuple[int, int] | tuple[None, None] = (None, None)
    """If it ends a task: that task's time and its number of rounds."""
    is_saved: bool = False
    counted_tokens: int = 0
    """The output that the figures already include."""
    counted: list[tuple[int, Source, Counts]] = field(default_factory=list)
    """All else that they include of it, which is taken back if it has to be counted again."""
    counted_record: Record | None = None

    def source(self, attempt: int) -> Source:
        round_ = self.round
        if not self.places:
            return Source("", "", "", round_.model, round_.service_class)
        place = self.places[attempt]
        preset, mode = place.learn_policy() or ("", "")
        return Source(place.worker.link.url, preset, mode, round_.model, round_.service_class)

    @property
    def expects_more(self) -> bool:
        """Whether the worker's next snapshot is likely to say more about it."""
        if not self.places or self.accounts:
            return False
        place = self.places[-1]
        snapshot = place.worker.snapshot
        return place.learn_policy() is None or bool(snapshot and snapshot.accounts is not None)

    def as_record(self, slo: Slo, run: int, now: float) -> Record:
        round_, accounts = self.round, self.accounts
        is_open, ended_at = round_.ended_at is None, round_.ended_at or now
        if accounts and not is_open:
            _adopt_counts(round_, accounts)
        waits = [account.wait for account in accounts] or ([self.wait] if self.wait else [])
        reused = _total(wait.reused_tokens for wait in waits)
        cached = round_.cached_tokens
        if cached is None and (accounts or reused):
            cached = sum(reused.values())
        source, place = self.source(-1), self.places[-1] if self.places else None
        last_gap_s = ended_at - (round_.last_output_at or ended_at)
        parts = self._parts(ended_at, last_gap_s)
        first_at, prompt_tokens = round_.first_token_at, _count(round_.prompt_tokens)
        return Record(
            id=self.id,
            run=run,
            arrived_ms=self.id >> ID_TIME_SHIFT,
            request_id=round_.request_id,
            response_id=round_.response_id and round_.response_id[: wire.MAX_REQUEST_ID_CHARS],
            trace_id=round_.trace_id,
            user_id=round_.user_id,
            user=_unicode(round_.user),
            team=_unicode(round_.team),
            service_class=round_.service_class,
            client=round_.client,
            session=round_.session,
            is_side_call=round_.is_side_call,
            model=round_.model,
            endpoint=round_.endpoint,
            is_stream=round_.is_stream,
            status=OPEN if is_open else round_.status,
            failure=_unicode(round_.failure),
            worker=source.worker,
            preset=source.preset,
            mode=source.mode,
            reason=round_.decision.reason if round_.decision else "",
            worker_load=_count(place.load) if place else 0,
            num_attempts=round_.num_attempts,
            duration_ms=sum(parts.values()),
            parts_ms=parts,
            waiting_for=self._waiting_for() if is_open else "",
            first_token_ms=None if first_at is None else _ms(first_at - round_.started_at),
            allowed_first_token_ms=round(slo.ttft_ms(prompt_tokens)),
            allowed_ms_per_token=slo.tbt_ms,
            met_slo=meets_slo(round_, slo, now),
            longest_gap_ms=_ms(max(round_.longest_gap_s, last_gap_s)),
            num_pauses=_count(sum(account.num_pauses for account in accounts)),
            prompt_tokens=prompt_tokens,
            cached_tokens=None if cached is None else _count(cached),
            reused_tokens=reused,
            output_tokens=_count(round_.output_tokens),
            is_prompt_estimated=round_.is_prompt_estimated,
            is_output_estimated=round_.is_output_estimated,
            gpu_ms=min(max(sum(a.gpu_ms for a in accounts), 0), _MAX_COUNT) if accounts else None,
            loss_cause=round_.loss_cause,
            loss_message=round_.loss_message,
            lost_tokens=_count(round_.lost_tokens),
            lost_ms=round(round_.lost_ms),
            adaptations=sorted(round_.adaptations),
            tools=list(round_.tools),
            task_ms=self.task[0],
            task_rounds=self.task[1],
        )

    def _waiting_for(self) -> str:
        has_token = self.round.first_token_at is not None
        return self.wait.cause[:_MAX_LABEL_CHARS] if self.wait and not has_token else ""

    def _parts(self, ended_at: float, last_gap_s: float) -> dict[str, int]:
        round_, places = self.round, self.places
        parts = {"upload": _ms(round_.upload_s)}
        parts["held"] = _ms((places[0].at if places else ended_at) - round_.started_at)
        if places:
            parts["retry"] = _ms(places[-1].at - places[0].at)
            parts |= self._parts_on_worker(places[-1].at, ended_at)
            # The gateway sees that a stream stood still, and the causes that are known come first.
            stalled_ms = _ms(round_.stalled_s + last_gap_s * (last_gap_s >= STALL_S))
            blocked_ms = _ms(round_.blocked_s)
            _split_off(parts, "client", blocked_ms, ("transit",) if self.accounts else ("decode",))
            stalled_ms -= parts.get("paused", 0) + blocked_ms
            _split_off(parts, "stalled", stalled_ms, ("transit", "decode"))
        return {name: ms for name, ms in parts.items() if ms}

    def _parts_on_worker(self, placed_at: float, ended_at: float) -> dict[str, int]:
        round_, total_ms = self.round, _ms(ended_at - placed_at)
        first_at = round_.first_token_at
        if self.accounts:  # Of several choices, the answer has waited for the slowest.
            account = max(self.accounts, key=_duration_ms)
            reported = _total([account.wait.spent_ms])
            reported |= {"decode": _count(account.decode_ms), "paused": _count(account.paused_ms)}
            return _fitted(reported, total_ms, rest="transit")
        if self.wait and not (self.wait.cause and first_at):
            rest = self.wait.cause[:_MAX_LABEL_CHARS] or "decode"
            return _fitted(_total([self.wait.spent_ms]), total_ms, rest)
        if first_at is not None:
            return _fitted({"waiting": _ms(first_at - placed_at)}, total_ms, rest="decode")
        return {"waiting" if round_.is_stream else "worker": total_ms}


def _adopt_counts(round_: Round, accounts: list[wire.Account]) -> None:
    """An answer's own usage stands: after a stop string, the engine may run a step further."""
    if round_.is_prompt_estimated or len(accounts) > 1:
        round_.prompt_tokens = sum(account.wait.prompt_tokens for account in accounts)
    if round_.is_output_estimated or len(accounts) > 1:
        round_.output_tokens = sum(account.output_tokens for account in accounts)
    round_.is_prompt_estimated = round_.is_output_estimated = False


def _duration_ms(account: wire.Account) -> int:
    return sum(account.wait.spent_ms.values()) + account.decode_ms + account.paused_ms


def _fitted(parts: dict[str, int], total_ms: int, rest: str) -> dict[str, int]:
    """Make the parts add up. A worker goes on for a moment after its client has left."""
    for name, ms in parts.items():
        parts[name] = min(ms, total_ms)
        total_ms -= parts[name]
    parts[rest] = parts.get(rest, 0) + total_ms
    return parts


def _split_off(parts: dict[str, int], name: str, ms: int, sources: tuple[str, ...]) -> None:
    if ms > 0:
        source = max(sources, key=lambda other: parts.get(other, 0))
        parts[name] = min(ms, parts.get(source, 0))
        parts[source] = parts.get(source, 0) - parts[name]


def _total(reports: Iterable[dict[str, int]]) -> dict[str, int]:
    total: dict[str, int] = {}
    for report in reports:
        for name, value in islice(report.items(), _MAX_LABELS):
            name = name[:_MAX_LABEL_CHARS]
            total[name] = _count(total.get(name, 0) + value)
    return total


def _count(number: int) -> int:
    return number if 0 <= number <= _MAX_COUNT else _MAX_COUNT * (number > 0)


def _ms(seconds: float) -> int:
    return round(seconds * 1000) if seconds > 0 else 0


def _unicode(name: str) -> str:
    """A name from a file or a header may hold bytes that are not UTF-8."""
    return name if name.isascii() else name.encode(errors="replace").decode()

"""Computes a run's result from a record of each request. It has no clock and does no I/O.

Times are seconds since the run began. The window is the measured part, after the warm-up.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from coda.bench.workload import Load, Step, Workload, check_range
from coda.settings import Slo
from coda.wire import CLASSES, INTERACTIVE, TIERS

RESULT_VERSION = 1
USER_TPS_SHARE = 0.9
"""The share of requests that reach `user_tps`."""


@dataclass(slots=True, kw_only=True)
class Record:
    """What happened to one request. A request that has not ended is unfinished."""

    window_start_s: float
    sent_s: float
    """The first attempt's time, whatever retries follow."""
    prompt_tokens: int
    new_tokens: int
    """The part of the prompt that is new to its session."""
    agent: int = 0
    replay: int = 0
    task: int = 0
    """Its number in the replayed session."""
    ends_task: bool = True
    service_class: str = INTERACTIVE
    cached_tokens: int | None = None
    first_token_s: float | None = None
    last_token_s: float | None = None
    ended_s: float | None = None
    error: str | None = None
    output_tokens: int = 0
    window_tokens: float = 0
    longest_wait_s: float = 0
    """The longest wait for a token, among those that ended in the window."""

    @classmethod
    def begin(
        cls, workload: Workload, agent: int, replay: int, step: Step, now_s: float, new_tokens: int
    ) -> "Record":
        return cls(
            window_start_s=workload.load.warmup_s,
            sent_s=now_s,
            prompt_tokens=step.prompt_tokens,
            new_tokens=new_tokens,
            agent=agent,
            replay=replay,
            task=step.task,
            ends_task=step.ends_task,
            service_class=step.service_class,
        )

    @property
    def in_window(self) -> bool:
        return self.ended_s is None or self.ended_s >= self.window_start_s

    @property
    def is_answered(self) -> bool:
        return self.ended_s is not None and self.error is None

    def add_tokens(self, now_s: float, count: int) -> None:
        if now_s >= self.window_start_s:
            self.window_tokens += count
            self.longest_wait_s = max(self.longest_wait_s, self.waited_s(now_s))
        if self.first_token_s is None:
            self.first_token_s = now_s
        self.last_token_s = now_s
        self.output_tokens += count

    def correct_count(self, output_tokens: int) -> None:
        """Use the server's total, for a server whose chunks had to be counted as one token each."""
        self.window_tokens *= output_tokens / self.output_tokens
        self.output_tokens = output_tokens

    def end(self, now_s: float, error: str | None = None) -> None:
        self.ended_s = now_s
        self.error = error

    def waited_s(self, now_s: float) -> float:
        return now_s - (self.sent_s if self.last_token_s is None else self.last_token_s)

    def ttft_s(self, now_s: float) -> float:
        """The time to the first token. If none has come yet, the wait so far."""
        return (now_s if self.first_token_s is None else self.first_token_s) - self.sent_s

    def tbt_s(self, now_s: float) -> float | None:
        """The mean time between tokens. If unfinished, as if the next token came now."""
        if self.first_token_s is None or self.last_token_s is None:
            return None
        if self.ended_s is None:
            return (now_s - self.first_token_s) / self.output_tokens
        if self.output_tokens < 2:
            return None
        return (self.last_token_s - self.first_token_s) / (self.output_tokens - 1)

    def output_tps(self, now_s: float) -> float:
        """Its output over its whole time, queueing included. A failed request delivered nothing."""
        taken_s = (now_s if self.ended_s is None else self.ended_s) - self.sent_s
        return self.output_tokens / taken_s if self.error is None and taken_s > 0 else 0.0

    def meets(self, slo: Slo, now_s: float) -> bool:
        """Whether the request met the SLO or, if unfinished, still keeps to it."""
        return (
            self.error is None
            and self.ttft_s(now_s) <= slo.ttft_ms(self.prompt_tokens) / 1000
            and (self.tbt_s(now_s) or 0) * 1000 <= slo.tbt_ms
        )


def check_slo(slo: Slo) -> Slo:
    check_range("--slo-ttft", slo.ttft_s, 1_000_000, zero=True)
    check_range("--slo-ttft-ms-per-1k", slo.ttft_ms_per_1k, 1_000_000, zero=True)
    check_range("--slo-tbt-ms", slo.tbt_ms, 1_000_000)
    return slo


@dataclass(frozen=True, slots=True)
class CacheCounts:
    """The server's own count over the window: prompt tokens looked up, and found by tier."""

    prompt_tokens: float
    hit_tokens: Mapping[str, float]


@dataclass(frozen=True, slots=True)
class Spread:
    """A summary of some values. Every field is None if there were none."""

    mean: float | None = None
    p50: float | None = None
    p95: float | None = None
    max: float | None = None

    @classmethod
    def of(cls, values: Sequence[float]) -> "Spread":
        if not values:
            return cls()
        return cls(float(np.mean(values)), *np.quantile(values, [0.5, 0.95, 1]).tolist())


@dataclass(frozen=True, slots=True, kw_only=True)
class Task:
    """What one run did of one task: enough to compare runs on the same work afterwards."""

    agent: int
    replay: int
    number: int
    """With `replay`, it names the same task in every run of one workload."""
    round_s: list[float]
    """The whole-request time of each round that was sent."""
    answered: int
    """How many rounds were answered before the first that failed or was still open."""
    is_finished: bool
    in_window: bool
    """Whether any of its rounds was open during the window."""
    window_rounds: int
    """How many of its rounds were completed in the window."""

    @classmethod
    def of(cls, records: Sequence[Record], end_s: float) -> "Task":
        """A request that failed is never answered, so it counts like one that is starved.

        It takes all the time until the run's end, which leaves none for the task's later rounds.
        """
        first = records[0]
        round_s, answered = [0.0] * len(records), 0
        for index, record in enumerate(records):
            if record.ended_s is None or record.error is not None:
                round_s[index] = end_s - record.sent_s
                break
            round_s[index] = record.ended_s - record.sent_s
            answered += 1
        return cls(
            agent=first.agent,
            replay=first.replay,
            number=first.task,
            round_s=[round(seconds, 4) for seconds in round_s],
            answered=answered,
            is_finished=answered == len(records) and records[-1].ends_task,
            in_window=records[-1].in_window,
            window_rounds=sum(r.in_window and r.is_answered for r in records),
        )


@dataclass(frozen=True, slots=True, kw_only=True)
class Result:
    """The object that `--json` prints. docs/bench.md defines each key.

    A field that was added after a release has a default, so that stored results still open.
    """

    version: int = RESULT_VERSION
    simulated: bool
    task_s: Spread = Spread()
    """Of the tasks that this run reached. To compare runs, use `coda.bench.compare`."""
    tasks: int = 0
    tasks_unfinished: int = 0
    rounds_per_hour: float | None = None
    user_tps: float | None = None
    tokens_per_step: float | None = None
    requests: int
    failed: int
    unfinished: int
    overdue: int
    output_tps: float
    slo_tps: float
    slo_attainment: float | None
    request_rps: float
    useful_tps: float
    longest_wait_s: float
    ttft_s: Spread
    tbt_s: Spread
    e2e_s: Spread
    reuse: dict[str, float | None]
    decode_concurrency: float
    queue_length: float
    window_s: float
    wall_s: float
    rounds_left_out: int
    rounds_in_trace: int | None = None
    token_share_left_out: float | None = None
    errors: dict[str, int]
    load: Load
    slo: Slo
    model: str | None = None
    notes: list[str] = field(default_factory=list)
    knows_tasks: bool = True
    """False if the trace does not say where tasks begin, so that each round counted as one."""
    workload_id: str | None = None
    task_log: list[Task] = field(default_factory=list, repr=False)
    classes: "dict[str, Result]" = field(default_factory=dict, repr=False)
    """With background agents, the result of each class of service by itself."""


def summarize(
    records: Sequence[Record],
    workload: Workload,
    slo: Slo,
    *,
    end_s: float,
    wall_s: float,
    simulated: bool,
    cache: CacheCounts | None = None,
    tokens_per_step: float | None = None,
) -> Result:
    """Measures from the warm-up's end to `end_s`, after which no record may have changed."""
    run = workload, slo, end_s, wall_s, simulated
    result = _summarize(records, *run, cache, tokens_per_step)
    if not (num_background := workload.load.background_agents):
        return result
    classes = {
        name: _summarize([r for r in records if r.service_class == name], *run) for name in CLASSES
    }
    return replace(result, classes=classes, workload_id=f"{workload.id}+{num_background}")


def _summarize(
    records: Sequence[Record],
    workload: Workload,
    slo: Slo,
    end_s: float,
    wall_s: float,
    simulated: bool,
    cache: CacheCounts | None = None,
    tokens_per_step: float | None = None,
) -> Result:
    start_s = workload.load.warmup_s
    window_s = end_s - start_s
    seen = [r for r in records if r.in_window]
    failed = [r for r in seen if r.error is not None]
    served = [r for r in seen if r.error is None]
    completed = [r for r in served if r.ended_s is not None]
    unfinished = [r for r in served if r.ended_s is None]
    overdue = [r for r in unfinished if not r.meets(slo, end_s)]
    num_judged = len(completed) + len(failed) + len(overdue)
    num_met = sum(r.meets(slo, end_s) for r in completed)

    def until_s(record: Record) -> float:
        return end_s if record.ended_s is None else record.ended_s

    def mean_count(spans: Sequence[tuple[float, float]]) -> float:
        return sum(max(0, last - max(first, start_s)) for first, last in spans) / window_s

    # Late requests with no token count with their wait so far: starving one must not lower TTFT.
    starving = [r for r in overdue if r.first_token_s is None]
    started = [r for r in served if r.first_token_s is not None and r.first_token_s >= start_s]
    rates = [r.output_tps(end_s) for r in completed + failed + overdue]
    task_log = _task_log(records, end_s)
    tasks = [task for task in task_log if task.in_window]
    return Result(
        simulated=simulated,
        task_s=Spread.of([math.fsum(task.round_s) for task in tasks]),
        tasks=len(tasks),
        tasks_unfinished=sum(not task.is_finished for task in tasks),
        rounds_per_hour=len(completed) / window_s * 3600,
        user_tps=float(np.quantile(rates, 1 - USER_TPS_SHARE, method="lower")) if rates else None,
        tokens_per_step=tokens_per_step,
        requests=len(completed),
        failed=len(failed),
        unfinished=len(unfinished),
        overdue=len(overdue),
        output_tps=sum(r.window_tokens for r in served) / window_s,
        slo_tps=sum(r.window_tokens for r in served if r.meets(slo, end_s)) / window_s,
        slo_attainment=num_met / num_judged if num_judged else None,
        request_rps=len(completed) / window_s,
        useful_tps=sum(r.new_tokens + r.window_tokens for r in completed) / window_s,
        longest_wait_s=max(
            [r.longest_wait_s for r in seen]
            + [r.waited_s(until_s(r)) for r in failed + unfinished],
            default=0.0,
        ),
        ttft_s=Spread.of([r.ttft_s(end_s) for r in started + starving]),
        tbt_s=Spread.of([s for r in completed + overdue if (s := r.tbt_s(end_s)) is not None]),
        e2e_s=Spread.of([until_s(r) - r.sent_s for r in completed]),
        reuse=_reuse(completed, cache),
        decode_concurrency=mean_count(
            [(r.first_token_s, until_s(r)) for r in seen if r.first_token_s is not None]
        ),
        queue_length=mean_count([(r.sent_s, r.sent_s + r.ttft_s(until_s(r))) for r in seen]),
        window_s=window_s,
        wall_s=wall_s,
        rounds_left_out=workload.num_left_out,
        rounds_in_trace=workload.num_rounds + workload.num_left_out,
        token_share_left_out=workload.token_share_left_out,
        errors=dict(Counter(r.error for r in failed if r.error).most_common(10)),
        load=workload.load,
        slo=slo,
        knows_tasks=workload.knows_tasks,
        workload_id=workload.id,
        task_log=task_log,
    )


def _task_log(records: Sequence[Record], end_s: float) -> list[Task]:
    by_task: dict[tuple[int, int], list[Record]] = defaultdict(list)
    for record in records:
        by_task[record.replay, record.task].append(record)
    return [Task.of(rounds, end_s) for rounds in by_task.values()]


def _reuse(completed: Sequence[Record], cache: CacheCounts | None) -> dict[str, float | None]:
    """Our own requests' usage gives the total; the server's counters divide it among tiers."""
    hit_tokens = math.fsum(cache.hit_tokens.values()) if cache else 0
    if any(r.cached_tokens is not None for r in completed):
        # Some servers leave the field out when it is zero.
        cached_tokens = sum(r.cached_tokens or 0 for r in completed)
        total = cached_tokens / sum(r.prompt_tokens for r in completed)
    elif cache and cache.prompt_tokens:
        total = hit_tokens / cache.prompt_tokens
    else:
        return {"total": None}
    total = min(total, 1.0)
    reuse: dict[str, float | None] = {"total": total}
    if cache and (hit_tokens or not total):
        for tier, tokens in (dict.fromkeys(TIERS, 0.0) | dict(cache.hit_tokens)).items():
            reuse[tier] = total * tokens / hit_tokens if hit_tokens else 0.0
    return reuse | {"recomputed": 1 - total}

"""Replaying a workload against a running server, on the real clock."""

import asyncio
import resource
import secrets
import time
from collections.abc import Callable, Sequence
from contextlib import aclosing, suppress
from dataclasses import replace

from coda.bench import counters
from coda.bench.client import Client, RequestError
from coda.bench.metrics import Record, Result, summarize
from coda.bench.prompts import Context
from coda.bench.workload import MAX_AGENTS, Agent, Load, Step, Workload, fitting_flags
from coda.errors import UserError
from coda.settings import Slo
from coda.traces.model import Session

PAUSE_AFTER_FAILURE_S = 1.0
"""Keeps agents from racing through their sessions while a server is down."""
MAX_FAILURES_AT_START = 10
PROGRESS_INTERVAL_S = 0.5

OnProgress = Callable[[float, int, int], None]
"""Called with the seconds passed, and the requests completed and failed so far."""


async def run_bench(
    sessions: Sequence[Session],
    load: Load,
    slo: Slo,
    *,
    url: str,
    model: str | None = None,
    api_key: str | None = None,
    on_progress: OnProgress = lambda *_: None,
    stop: asyncio.Event | None = None,
) -> Result:
    """Runs for the load's warm-up and duration, or until `stop` is set."""
    async with aclosing(Client(url, api_key)) as client:
        served = await client.find_model(model)
        if load.max_context is None and served.max_model_len:
            load = replace(load, max_context=served.max_model_len)
        workload = Workload(sessions, load)
        run = _Run(client, served.id, workload, stop or asyncio.Event())
        result = await run.measure(slo, on_progress)
    if workload.num_left_out > workload.num_rounds:
        result.notes.append(f"Most rounds were too long. Try {fitting_flags(sessions, load)}.")
    return result


class _Run:
    def __init__(self, client: Client, model: str, workload: Workload, stop: asyncio.Event) -> None:
        self._client = client
        self._model = model
        self._workload = workload
        self._load = workload.load
        self._stop = stop
        self._id = secrets.randbits(48)
        self._agents = workload.agents()
        _allow_connections(len(self._agents))
        self._records: list[Record] = []
        self._num_completed = self._num_failed = self._num_ended_early = self._num_without_ids = 0
        self._fatal: RequestError | None = None
        self._counts_before: counters.Counters | None = None
        self._started = 0.0

    def _now_s(self) -> float:
        return time.monotonic() - self._started

    async def measure(self, slo: Slo, on_progress: OnProgress) -> Result:
        if not self._load.warmup_s:
            self._counts_before = await self._client.read_counters()
        self._started = time.monotonic()
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(self._play(*each)) for each in enumerate(self._agents)]
            tasks.append(group.create_task(self._show_progress(on_progress)))
            if self._load.warmup_s:
                tasks.append(group.create_task(self._count_after_warmup()))
            with suppress(TimeoutError):
                async with asyncio.timeout(self._load.end_s - self._now_s()):
                    await self._stop.wait()
            end_s = max(self._now_s(), 0 if self._stop.is_set() else self._load.end_s)
            for task in tasks:
                task.cancel()
        if self._fatal:
            raise UserError(
                f"{self._client.address} served no request: {self._fatal.cause}\n"
                + _advice(self._fatal.status)
            )
        if end_s <= self._load.warmup_s:
            raise UserError("Stopped during the warm-up, so nothing was measured.")
        grown = counters.growth(self._counts_before, await self._client.read_counters())
        result = summarize(
            self._records,
            self._workload,
            slo,
            end_s=end_s,
            wall_s=self._now_s(),
            simulated=False,
            cache=counters.cache_counts(grown),
            tokens_per_step=counters.tokens_per_step(grown),
        )
        return replace(result, model=self._model, notes=self._notes(end_s))

    async def _show_progress(self, on_progress: OnProgress) -> None:
        while True:
            on_progress(self._now_s(), self._num_completed, self._num_failed)
            await asyncio.sleep(PROGRESS_INTERVAL_S)

    async def _count_after_warmup(self) -> None:
        await asyncio.sleep(self._load.warmup_s)
        self._counts_before = await self._client.read_counters()

    async def _play(self, number: int, agent: Agent) -> None:
        await asyncio.sleep(agent.start_s)
        for replay in agent.replays:
            context = Context(self._workload.system_tokens, self._id, replay.number)
            for step in replay.steps:
                succeeded = await self._send(number, replay.number, context, step)
                await asyncio.sleep(max(step.gap_s, 0 if succeeded else PAUSE_AFTER_FAILURE_S))

    async def _send(self, agent: int, replay: int, context: Context, step: Step) -> bool:
        session, new_tokens = f"bench-{self._id:x}-{replay}", context.advance(step)
        record = Record.begin(self._workload, agent, replay, step, self._now_s(), new_tokens)
        self._records.append(record)
        try:
            token_ids = await self._client.complete(
                self._model, session, context.tokens, step, record, self._now_s
            )
        except RequestError as error:
            record.end(self._now_s(), error.cause)
            self._num_failed += 1
            self._give_up_if_hopeless(error)
            return False
        record.end(self._now_s())
        context.append_output(token_ids)
        self._num_completed += 1
        self._num_ended_early += record.output_tokens < step.output_tokens
        self._num_without_ids += not token_ids
        return True

    def _give_up_if_hopeless(self, error: RequestError) -> None:
        is_misconfigured = error.status in (401, 403, 404, 405)
        is_overload = error.is_transient and error.status is not None
        if self._num_completed or is_overload:
            return
        if is_misconfigured or (
            self._num_failed >= MAX_FAILURES_AT_START
            and not any(record.output_tokens for record in self._records)
        ):
            self._fatal = error
            self._stop.set()

    def _notes(self, end_s: float) -> list[str]:
        notes = []
        if end_s < self._load.end_s:
            notes.append("Stopped early: the window is shorter than --duration.")
        if self._num_ended_early:
            notes.append(
                f"{self._num_ended_early:,} responses ended short of their forced length: "
                "the server does not honour ignore_eos, or counts no tokens."
            )
        if self._num_without_ids:
            notes.append(
                "The server returns no token ids (return_token_ids), so prompts held filler in "
                "place of earlier output, and generated KV could not be reused."
            )
        return notes


def _allow_connections(count: int) -> None:
    """Raise the limit on open files, or running out of sockets would look like server failures."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    needed = min(count, MAX_AGENTS) + 64
    if 0 <= soft < needed:
        try:
            resource.setrlimit(resource.RLIMIT_NOFILE, (needed, hard))
        except (ValueError, OSError):
            raise UserError(
                f"This load needs {needed:,} open files. Raise `ulimit -n`, or lower the load."
            ) from None


def _advice(status: int | None) -> str:
    if status in (401, 403):
        return "Give its key with --api-key."
    if status in (404, 405):
        return "Check --url and --model. The server must offer /v1/completions."
    return "It must stream /v1/completions from token ids. If prompts are too long, lower --scale."

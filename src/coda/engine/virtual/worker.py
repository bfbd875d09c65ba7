"""vLLM's engine loop, on virtual time."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
from vllm import SamplingParams
from vllm.config import VllmConfig
from vllm.distributed.kv_transfer.kv_connector.v1.offloading.common import OffloadingWorkerMetadata
from vllm.v1.core.kv_cache_utils import resolve_kv_cache_block_sizes
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.outputs import DraftTokenIds, KVConnectorOutput, ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus
from vllm.v1.structured_output import StructuredOutputManager

from coda.costs.setup import Setup
from coda.engine.compat.view import SchedulerView
from coda.engine.control.telemetry import Telemetry
from coda.engine.controller import Controller
from coda.engine.scheduler import CodaAsyncScheduler, CodaScheduler
from coda.engine.tiers.stack import Tiers
from coda.engine.virtual.clock import Link
from coda.engine.virtual.coarse import CoarseChunks
from coda.engine.virtual.config import engine_config
from coda.engine.virtual.drafter import Drafter, Response
from coda.engine.virtual.skipping import TOKEN, Row, SkippedSteps
from coda.engine.virtual.steps import StepTimer
from coda.engine.virtual.tiers import Host
from coda.settings import Policy
from coda.wire import HandOver, Snapshot, tier_of

EMPTY_STEP_MS = 1.0
"""vLLM sleeps this long after a step in which the model did not run."""
SETTLING_STEPS = 2
"""How many steps are not skipped after an event. The tiers may see it only after the first."""


@dataclass(eq=False, slots=True, kw_only=True)
class Job:
    """A request as a simulated client sees it."""

    request_id: str
    session: str | None
    prompt_tokens: int
    output_tokens: int
    block_hashes: list[bytes]
    """Of the prompt's whole blocks. The worker appends those of the output."""
    new_hash: Callable[[], bytes]
    on_token: Callable[[int], None] = lambda _: None
    """Called once for each step that gives the request tokens, with how many."""
    on_end: Callable[[], None] = lambda: None
    hit_tokens: dict[str, int] = field(default_factory=dict)
    """The prompt tokens found in each tier. They are known once it is admitted."""


class VirtualWorker:
    """Steps in which only tokens are appended bypass the scheduler, unless `skip` is off."""

    def __init__(
        self,
        setup: Setup,
        policy: Policy,
        host: Host,
        *,
        drafter: Drafter | None = None,
        shared_tokens: int = 0,
        skip: bool = True,
        is_async: bool = False,
        by_priority: bool = False,
        without: Collection[str] = ("waits",),
    ) -> None:
        self._setup, self._clock, self._skip, self._drafter = setup, host.clock, skip, drafter
        self.timer = StepTimer(setup, policy, shared_tokens)
        self._restores, self._stores = Link(host.clock), Link(host.clock)
        config, _ = configs = engine_config(
            setup.capacity, policy, setup.layout, bool(host.network), setup.blocks_per_chunk
        )
        config.scheduler_config.async_scheduling = is_async
        config.scheduler_config.policy = "priority" if by_priority else "fcfs"
        if drafter:
            drafter.configure(config)
        profiled = replace(setup, decode=self.timer.decode)
        self.scheduler = _scheduler(configs, profiled, host, self._wake, without)
        self.coda, self.telemetry = self.scheduler.coda, Telemetry(self.scheduler.coda)
        self._coarse = CoarseChunks(setup) if setup.blocks_per_chunk > 1 else None
        self._jobs: dict[str, Job] = {}
        self._responses: dict[str, Response] = {}
        self._inbox: list[Callable[[], object]] = []
        self._ended_transfers: dict[int, str | None] = {}  # By job: the request that it restored.
        self._is_looping = False
        self._num_unsettled = 0
        self._spans: dict[str, tuple[int, int]] = {}  # What the last real step computed of each.
        self._skipped: SkippedSteps | None = None

    def submit(self, job: Job) -> None:
        self._inbox.append(partial(self.scheduler.add_request, self.request(job)))
        self._wake()

    def abort(self, job: Job) -> None:
        """The job's client hears nothing more of it."""
        job.on_token, job.on_end = lambda _: None, lambda: None

        def abort() -> None:
            self._catch_up()
            self._skipped = None
            if self._jobs.pop(job.request_id, None):
                self._responses.pop(job.request_id, None)
                self.scheduler.finish_requests(job.request_id, RequestStatus.FINISHED_ABORTED)

        self._inbox.append(abort)
        self._wake()

    def adopt(self, handed: HandOver, on_end: Callable[[int], None]) -> None:
        self._inbox.append(partial(self.telemetry.adopt, handed, on_end))
        self._wake()

    def end_round(self, session: str, tools: Sequence[str]) -> None:
        self._inbox.append(partial(self.coda.sessions.end_round, session, tools))
        self._wake()

    def ask_snapshot(self, on_answer: Callable[[Snapshot], None]) -> None:
        """Answered between two steps, as a live worker does."""

        def answer() -> None:
            self._catch_up()
            on_answer(self.telemetry.snapshot())

        if self._is_looping:
            self._inbox.append(answer)
        else:
            answer()

    def request(self, job: Job) -> Request:
        size = self._setup.capacity.block_size
        request = Request(
            job.request_id,
            np.zeros(job.prompt_tokens, np.int32),
            SamplingParams(max_tokens=job.output_tokens, ignore_eos=True),
            None,
            arrival_time=self._clock.now_ms / 1e3,
            session_id=job.session,
            block_hashes=job.block_hashes,
            block_hasher=lambda r: [
                job.new_hash() for _ in range(len(r.block_hashes), r.num_tokens // size)
            ],
        )
        job.block_hashes = request.block_hashes
        self._jobs[job.request_id] = job
        if self._drafter:
            self._responses[job.request_id] = Response(self._drafter, job.prompt_tokens)
        return request

    def start_step(self) -> tuple[SchedulerOutput, list[list[int]], float]:
        """Schedule. Returns the step, the tokens that it will sample, and its duration."""
        scheduler = self.scheduler
        step = scheduler.schedule()
        decoding, drafts, prefills, self._spans = [], [], [], {}
        sampled: list[list[int]] = []
        for request_id, num_new in step.num_scheduled_tokens.items():
            request, response = scheduler.requests[request_id], self._responses.get(request_id)
            start = request.num_computed_tokens - num_new
            self._spans[request_id] = start, request.num_computed_tokens
            num_drafts = len(step.scheduled_spec_decode_tokens.get(request_id, ()))
            if request.is_prefill_chunk:
                sampled.append([])
            else:
                sampled.append([TOKEN] * (response.step(num_drafts) if response else 1))
            free = self._coarse.free_tokens(request, start) if self._coarse else 0
            if num_new == 1 + num_drafts:
                decoding.append(request.num_computed_tokens)
                drafts.append(num_drafts)
            else:
                prefills.append((num_new - free, start + free))
        duration_ms = EMPTY_STEP_MS
        if sampled:
            duration_ms = self.timer.step_ms(decoding, prefills, drafts if self._drafter else ())
        self._start_transfers(step, duration_ms)
        if prefills or step.scheduled_new_reqs or step.preempted_req_ids:
            self._num_unsettled = SETTLING_STEPS
        return step, sampled, duration_ms

    def end_step(self, step: SchedulerOutput, sampled: list[list[int]]) -> None:
        request_ids = list(step.num_scheduled_tokens)
        output = ModelRunnerOutput(req_ids=request_ids, sampled_token_ids=sampled)
        if ended := self._ended_transfers:
            self._ended_transfers, self._num_unsettled = {}, SETTLING_STEPS
            output.kv_connector_output = KVConnectorOutput(
                finished_recving=sorted(filter(None, ended.values())),
                kv_connector_worker_meta=OffloadingWorkerMetadata(dict.fromkeys(ended, 1)),
            )
        for batch in self.scheduler.update_from_output(step, output).values():
            for result in batch.outputs:
                job = self._jobs[result.request_id]
                if result.prefill_stats is not None:
                    job.hit_tokens["gpu"] = result.prefill_stats.num_local_cached_tokens
                if result.new_token_ids:
                    job.on_token(len(result.new_token_ids))
                if result.finished:
                    del self._jobs[result.request_id]
                    self._responses.pop(result.request_id, None)
                    self._num_unsettled = SETTLING_STEPS
                    job.on_end()
        if self._drafter and not self.scheduler.scheduler_config.async_scheduling:
            drafts = [[TOKEN] * step.num_spec_tokens_to_schedule for _ in request_ids]
            self.scheduler.update_draft_token_ids(DraftTokenIds(request_ids, drafts))

    def _wake(self) -> None:
        self._num_unsettled = SETTLING_STEPS
        if not self._is_looping:
            self._is_looping = True
            self._clock.after(0, self._loop)

    def _loop(self) -> None:
        inbox, self._inbox = self._inbox, []
        for message in inbox:
            message()
        is_settled = not self._num_unsettled and self._clock.now_ms < self.coda.wake_at_ms
        if is_settled and self._skipped and (rows := self._skipped.start()):
            duration_ms = self.timer.step_ms(rows[0], (), rows[1])
            self._clock.after(duration_ms, partial(self._end_skipped_step, self._skipped))
            return
        self._catch_up()
        self._skipped = None
        if not self.scheduler.has_requests() or (is_settled and not self.scheduler.running):
            self._is_looping = False  # A live engine polls, and finds nothing until the next event.
            if self.coda.wake_at_ms < float("inf") and self.scheduler.has_requests():
                self._clock.at(self.coda.wake_at_ms, self._wake)
            return
        self._num_unsettled = max(0, self._num_unsettled - 1)
        step, sampled, duration_ms = self.start_step()
        self._clock.after(duration_ms, partial(self._end_real_step, step, sampled))

    def _end_real_step(self, step: SchedulerOutput, sampled: list[list[int]]) -> None:
        self.end_step(step, sampled)
        running = self.scheduler.running
        is_steady = all(sampled) and self._spans.keys() == {r.request_id for r in running}
        if running and is_steady and self._skip:
            self._skipped = SkippedSteps(self.coda, [*map(self._row, running)])
        self._loop()

    def _row(self, request: Request) -> Row:
        name, size = request.request_id, self._setup.capacity.block_size
        start, end = self._spans[name]
        block_end, allocated = (start // size + 1) * size, -(-end // size) * size
        return Row(
            request, self._responses.get(name), self._jobs[name].on_token, block_end, allocated
        )

    def _end_skipped_step(self, skipped: SkippedSteps) -> None:
        skipped.end()
        if self._ended_transfers:  # A real step would have reported them at its end.
            self._catch_up()
            self.end_step(SchedulerOutput.make_empty(), [])
        self._loop()

    def _catch_up(self) -> None:
        if self._skipped:
            self._skipped.catch_up()

    def _start_transfers(self, step: SchedulerOutput, duration_ms: float) -> None:
        """As on a GPU: both start once the step's forward pass has been launched."""
        transfers = step.kv_connector_metadata
        if transfers is None or not (transfers.load_jobs or transfers.store_jobs):
            return
        self._num_unsettled = SETTLING_STEPS
        curve, block_bytes = self._setup.state.restore, self._setup.capacity.block_bytes
        for job_id, load in transfers.load_jobs.items():
            self._count_hits(self.scheduler.requests[load.req_id])
            time_ms = curve(len(load.dst_spec.block_ids) * block_bytes)
            self._restores.carry(time_ms, partial(self._end_transfer, job_id, load.req_id))
        for job_id, store in transfers.store_jobs.items():
            time_ms = curve(len(store.src_spec.block_ids) * block_bytes)
            on_done = partial(self._end_transfer, job_id, None)
            self._clock.after(duration_ms, partial(self._stores.carry, time_ms, on_done))

    def _count_hits(self, request: Request) -> None:
        if not request.num_preemptions:
            num_tokens = request.prefill_stats.num_external_cached_tokens
            sources = self.scheduler.connector.get_external_cache_hit_sources(request, num_tokens)
            for source, count in sources.items():
                self._jobs[request.request_id].hit_tokens[tier_of(source.value)] = count

    def _end_transfer(self, job_id: int, restored: str | None) -> None:
        self._ended_transfers[job_id] = restored
        self._wake()


def _scheduler(
    configs: tuple[VllmConfig, KVCacheConfig],
    setup: Setup,
    host: Host,
    wake: Callable[[], None],
    without: Collection[str],
) -> CodaScheduler:
    config, kv_config = configs

    def controller(view: SchedulerView) -> Controller:
        if tiers := Tiers.of(view.connector):
            chunk_blocks = tiers.groups[0].tokens_per_chunk // tiers.groups[0].tokens_per_block
            tiers.chunk_bytes = chunk_blocks * setup.capacity.block_bytes
            host.attach(tiers, setup.state.restore, setup.state.load, wake)
        return Controller(view, tiers, lambda: setup.state, setup.decode, without)

    base: Any = CodaAsyncScheduler if config.scheduler_config.async_scheduling else CodaScheduler

    class Virtual(base):
        def _build_kv_connector_meta(self, connector: Any, step: SchedulerOutput) -> Any:
            step.finished_req_ids = sorted(step.finished_req_ids)  # A set's order varies by run.
            return super()._build_kv_connector_meta(connector, step)

    scheduler: CodaScheduler = Virtual(
        controller,
        lambda: host.clock.now_ms,
        vllm_config=config,
        kv_cache_config=kv_config,
        structured_output_manager=StructuredOutputManager(config),
        block_size=resolve_kv_cache_block_sizes(kv_config, config)[0],
        hash_block_size=setup.capacity.block_size,
    )
    return scheduler

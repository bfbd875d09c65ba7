"""Coda's hooks in vLLM's scheduler. Allocation, preemption and execution stay vLLM's."""

import time
from collections.abc import Callable, Collection
from typing import Any

from vllm.config import VllmConfig
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.sched.request_queue import RequestQueue, SchedulingPolicy, create_request_queue
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request

from coda.engine.admission.queue import WaitingQueue, with_head
from coda.engine.admission.state_costs import state_costs
from coda.engine.compat import batch
from coda.engine.compat.view import SchedulerView
from coda.engine.config import load_profile, worker_settings
from coda.engine.control import telemetry
from coda.engine.controller import Controller
from coda.engine.prompts.hashes import RememberingHasher
from coda.engine.tiers.stack import Tiers
from coda.errors import UserError
from coda.wire import age_ms_of


def create(
    vllm_config: VllmConfig, without: Collection[str] = (), **kwargs: Any
) -> "CodaScheduler":
    """The scheduler of a live worker, `without` the parts that are off."""
    if vllm_config.diffusion_config is not None:
        raise UserError("A diffusion model needs vLLM's own scheduler. Serve it without Coda.")
    profile = load_profile(vllm_config)  # Outside the guard: the user must mend a wrong one.
    if "telemetry" not in without:
        telemetry.install()
    if "prompts" not in without:
        from coda.engine.compat.prompt_path import wrap_block_hasher

        settings = worker_settings(vllm_config)
        reuses = settings.policy.reuse_hashes and not settings.observe
        wrap_block_hasher(RememberingHasher if reuses else None)

    def controller(view: SchedulerView) -> Controller:
        if tiers := None if "dram" in without else Tiers.of(view.connector):
            tiers.open(vllm_config, view.kv_cache_manager.kv_cache_config)
        decode = profile.decode_with_drafts if profile else None
        return Controller(view, tiers, lambda: state_costs(vllm_config), decode, without)

    kind = CodaAsyncScheduler if vllm_config.scheduler_config.async_scheduling else CodaScheduler
    return kind(controller, lambda: time.time() * 1e3, vllm_config=vllm_config, **kwargs)


class CodaScheduler(Scheduler):
    """Passes each event to `coda`, and carries out its decisions: whom to admit, whom to pause,
    which background requests give way in a step, and how many drafts to make.

    Relies on `_next_waiting_queue` being asked before each admission, and on `_free_request` and
    `_preempt_request` being called before a request's blocks are freed.
    """

    def __init__(
        self,
        controller: Callable[[SchedulerView], Controller],
        now_ms: Callable[[], float],
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        queue = WaitingQueue(
            self.policy is SchedulingPolicy.PRIORITY,
            on_enter=lambda request: self.coda.on_queued(request),
            on_leave=lambda request: self.coda.on_dequeued(request),
        )
        # With --enable-logging-iteration-details, vLLM wraps its queue in one that keeps a tally.
        tally = getattr(self, "queued_workload_tally", None)
        self.waiting: RequestQueue = queue if tally is None else type(self.waiting)(queue, tally)
        self._paused: Request | None = None  # In this step.
        self.view = SchedulerView(self, now_ms)
        self.coda = controller(self.view)

    def add_request(self, request: Request) -> None:
        is_new = request.request_id not in self.requests
        if is_new:
            request.arrival_time -= age_ms_of(request.session_id) / 1e3
        super().add_request(request)
        if is_new:
            self.coda.on_arrival(request)

    def has_requests(self) -> bool:
        adopter = self.coda.adopter
        return bool(super().has_requests() or (adopter and adopter.is_busy))

    def schedule(self, *args: Any, **kwargs: Any) -> SchedulerOutput:
        self._paused = self.coda.before_step()
        if self._paused is not None:
            self.running.remove(self._paused)
            self._preempt_request(self._paused, time.monotonic(), self.requires_kv_delivery)
        if (classes := self.coda.classes) and classes.num_background:
            batch.put_last(self, classes.last)
            batch.leave_out(self, classes.left_out)
        self.cache_aware_window, self.cache_aware_threshold = self.coda.cache_aware
        self.dynamic_sd_lookup = self.coda.draft_schedule
        output = super().schedule(*args, **kwargs)
        self.coda.after_step(output)
        return output

    def update_from_output(self, step: SchedulerOutput, output: ModelRunnerOutput) -> Any:
        self.coda.on_output(step, output)
        return super().update_from_output(step, output)

    def reset_prefix_cache(self, *args: Any, **kwargs: Any) -> bool:
        was_reset: bool = super().reset_prefix_cache(*args, **kwargs)
        if was_reset:
            self.coda.on_cache_reset()
        return was_reset

    def shutdown(self) -> None:
        self.coda.close()
        super().shutdown()

    def _next_waiting_queue(self, take_async_kv: bool) -> RequestQueue:
        queue = super()._next_waiting_queue(take_async_kv)
        if queue is not self.waiting or not queue:
            return queue
        # As after vLLM's own preemptions, a paused request's blocks may be free only next step.
        chosen = None if self._paused else self.coda.choose(queue.peek_request())
        if chosen is None:
            return create_request_queue(self.policy)
        return with_head(queue, chosen, self.view.by_priority)

    def _preempt_request(self, request: Request, *args: Any, **kwargs: Any) -> None:
        self.coda.on_preemption(request)
        super()._preempt_request(request, *args, **kwargs)

    def _free_request(self, request: Request, *args: Any, **kwargs: Any) -> Any:
        self.coda.on_finish(request)
        return super()._free_request(request, *args, **kwargs)


class CodaAsyncScheduler(CodaScheduler, AsyncScheduler):
    pass

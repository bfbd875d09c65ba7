"""Coda inside vLLM's scheduler. Allocation, preemption and execution stay vLLM's."""

import time
from collections import Counter
from itertools import chain
from math import inf
from typing import Any

from vllm.config import VllmConfig
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.interface import PauseState
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.sched.request_queue import (
    RequestQueue,
    SchedulingPolicy,
    TalliedRequestQueue,
    create_request_queue,
)
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.kv_offload.config import OffloadAccessMode
from vllm.v1.request import Request

from coda.costs.decode import DecodeCosts
from coda.costs.state import StateCosts
from coda.engine.admission.frontier import Frontier, Pricing
from coda.engine.admission.gates import Gate, gate
from coda.engine.admission.hybrid import residency_of
from coda.engine.admission.observer import Observer
from coda.engine.admission.pauser import Pauser
from coda.engine.admission.prefetch import Prefetch
from coda.engine.admission.queue import Chosen, WaitingQueue, reorderable_requests
from coda.engine.admission.residency import Residency
from coda.engine.admission.slo_gate import Batch, SloGate
from coda.engine.admission.state_costs import state_costs
from coda.engine.config import load_profile, worker_settings
from coda.engine.control import telemetry
from coda.engine.control.waits import Waits
from coda.engine.guard import Guard
from coda.engine.kv.adapters import adapter_slots
from coda.engine.kv.layout import Layout
from coda.engine.kv.reclaim import BlockReclaim
from coda.engine.kv.sessions import Sessions
from coda.engine.log import logger
from coda.engine.tiers.stack import Tiers
from coda.errors import UserError
from coda.policy.admission import FRONTIER
from coda.policy.steps import TokensPerStep
from coda.settings import Admission, Attention, Policy, PrefillCost, Reclaim
from coda.wire import session_of


def create(vllm_config: VllmConfig, **kwargs: Any) -> "CodaScheduler":
    """The scheduler of a live worker."""
    if vllm_config.diffusion_config is not None:
        raise UserError("A diffusion model needs vLLM's own scheduler. Serve it without Coda.")
    load_profile(vllm_config)  # A wrong one is the user's to mend, so it must not reach the guard.
    telemetry.install()
    is_async = vllm_config.scheduler_config.async_scheduling
    kind = CodaAsyncScheduler if is_async else CodaScheduler
    scheduler = kind(vllm_config=vllm_config, **kwargs)
    scheduler.waits = Waits(scheduler)
    if scheduler.guard.is_observing:
        logger.info("Observing: every decision is vLLM's own.")
    return scheduler


class CodaScheduler(Scheduler):
    """Relies on `_next_waiting_queue` being asked before each admission, on `_free_request` and
    `_preempt_request` coming before blocks are freed, and on the reservations of running prefills.

    All of Coda's code runs under `guard`, and no call of `super()` does.
    """

    cache_aware_window: int
    cache_aware_threshold: float
    residency: Residency | None
    frontier: Frontier | None
    gate: Gate | None
    pauser: Pauser | None
    _prefetch: Prefetch | None
    _observer: Observer | None

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.settings = settings = worker_settings(self.vllm_config)
        self.preset, self.preset_name = Policy(), settings.preset
        self.guard = Guard(on_failure=self._step_aside)
        self.counters: Counter[str] = Counter()
        self.sessions = Sessions(Reclaim.LRU, self.now_ms, self.guard)
        self._paused: Request | None = None  # In this step.
        self.tokens_per_step = TokensPerStep(self.num_spec_tokens)
        self._tried: list[Request] = []  # In this step.
        self._by_priority = self.policy is SchedulingPolicy.PRIORITY
        queue = WaitingQueue(self._by_priority, self._on_queued, self._on_dequeued)
        tally = self.queued_workload_tally
        self.waiting: RequestQueue = queue if tally is None else TalliedRequestQueue(queue, tally)
        self.waits: Waits | None = None
        self.waits_guard = Guard("Explaining waits failed; serving on without.")
        self.tiers = Tiers.of(self.connector)
        if self.tiers:
            self._open_tiers(self.tiers)
        if self.tiers and self.tiers.disk:
            self.tiers.disk.now_ms = self.now_ms
        self._own_cache_aware = self.cache_aware_window, self.cache_aware_threshold

        self.reclaim: BlockReclaim | None = None
        self.layout: Layout | None = None
        self._step_aside()  # Until `follow` has built the policies.
        with self.guard:
            self.layout = Layout(self.vllm_config, self.kv_cache_manager)
            if self.layout.obstacle:
                logger.warning(
                    "%s: requests are admitted in vLLM's own order.", self.layout.obstacle
                )
            else:
                self.residency = residency_of(self.layout, self.tiers)
                self._costs = self._state_costs()
                self._batch = Batch(
                    self._decode_costs(),
                    lambda: chain(self.running, self.kv_holding_waiting),
                    self.hash_block_size,
                    self._by_priority,
                    self.tokens_per_step,
                )
        self.follow(settings.policy, observe=settings.observe)

    @property
    def holds_until_ms(self) -> float:
        """When the gate may admit a request that it now keeps out. Infinite if it keeps none."""
        return self.gate.wake_at_ms if self.gate and not self._observer else inf

    @property
    def wake_at_ms(self) -> float:
        """When a decision may change although nothing else has happened."""
        pause_ms = self.pauser.wake_at_ms if self.pauser and self.running else inf
        return min(self.holds_until_ms, pause_ms)

    def now_ms(self) -> float:
        """On the clock of `Request.arrival_time`."""
        return time.time() * 1e3

    def follow(self, policy: Policy, *, observe: bool) -> None:
        """Decide by `policy` from the next step on, or only count what it would decide."""
        self.guard.is_observing = observe
        if self.tiers:  # They are still filled, to count what they would have saved.
            mode = OffloadAccessMode.WRITE if observe else OffloadAccessMode.READWRITE
            self.connector.scheduler.access_mode = mode
        if self.guard.is_sound:
            with self.guard:
                if policy.reclaim is not self.preset.reclaim:
                    self._choose_reclaim(policy.reclaim)
                self._choose_admission(policy, observe)
                self._sorts_rows = policy.attention is not Attention.WHOLE and not observe
        self.preset = policy

    def add_request(self, request: Request) -> None:
        is_new = request.request_id not in self.requests
        super().add_request(request)
        if is_new and self.guard.is_sound:
            with self.guard:
                self._on_arrival(request)
        if is_new and self.waits:
            self._explain(self.waits.arrive, request)

    def schedule(self, *args: Any, **kwargs: Any) -> SchedulerOutput:
        self._paused, self._tried = None, []
        if self.gate or self._prefetch:
            with self.guard:
                self._start_step()
        if self._paused is not None:
            self.counters["pauses"] += 1
            self.running.remove(self._paused)
            self._preempt_request(self._paused, time.monotonic(), self.requires_kv_delivery)
        if self.waits:
            self._explain(self.waits.start_step)
        output = super().schedule(*args, **kwargs)
        self.counters["scheduled_tokens"] += output.total_num_scheduled_tokens
        if self.guard.is_sound:
            with self.guard:
                self._end_step(output)
        if self.waits:
            self._explain(self.waits.end_step, output)
        return output

    def update_from_output(self, step: SchedulerOutput, output: Any) -> Any:
        with self.guard:
            self.tokens_per_step.observe(output.sampled_token_ids or ())
        return super().update_from_output(step, output)

    def reset_prefix_cache(self, *args: Any, **kwargs: Any) -> bool:
        was_reset: bool = super().reset_prefix_cache(*args, **kwargs)
        if was_reset and self.reclaim:
            with self.guard:
                self.reclaim.ownership.clear()
        return was_reset

    def shutdown(self) -> None:
        if self.tiers:
            self.tiers.close()
        super().shutdown()

    def _step_aside(self) -> None:
        """The tiers and `reclaim` look at the guard themselves."""
        self.residency = self.frontier = self.gate = self.pauser = None
        self._prefetch = self._observer = None
        self._sorts_rows = False
        self.cache_aware_window, self.cache_aware_threshold = self._own_cache_aware

    def _choose_reclaim(self, reclaim: Reclaim) -> None:
        """Who owns what is learnt anew, from each session's next round."""
        assert self.layout is not None
        if self.reclaim:
            self.reclaim.close()
        self.sessions.switch(reclaim)
        self.reclaim = None
        if reclaim is not Reclaim.LRU:
            self.reclaim = BlockReclaim(self.layout.pool, self.sessions, self.layout.windows)
        if self.tiers:
            self.tiers.dram.follow(self.sessions if reclaim is Reclaim.SESSION_AWARE else None)

    def _choose_admission(self, policy: Policy, observe: bool) -> None:
        self.cache_aware_window, self.cache_aware_threshold = self._own_cache_aware
        if self.residency is None:
            return
        is_vllms_own = policy.admission is Admission.CACHE_AWARE and not observe
        if is_vllms_own and self.policy is SchedulingPolicy.FCFS and not self.cache_aware_window:
            self.cache_aware_window = FRONTIER
            self.cache_aware_threshold = policy.cache_aware_threshold
        pricing = Pricing(self._costs, policy.prefill_cost is PrefillCost.CONTEXT)
        self.frontier = frontier = Frontier(
            self.residency, self.tiers, self.block_size, pricing, has_slot=adapter_slots(self)
        )
        for request in self.requests.values():
            if not request.is_finished():
                frontier.add(request.request_id)
        self.gate = gate(policy, frontier, self.sessions, self._batch)
        for request in self.waiting:
            self._on_queued(request)
        self._observer = Observer(self.guard.observed, frontier) if observe else None
        self._prefetch = self.pauser = None
        if policy.pause and isinstance(self.gate, SloGate) and self.tiers and not observe:
            self.pauser = Pauser(self.gate, frontier, self.kv_cache_manager, self.deferred_waiting)
        if policy.prefetch and self.tiers and not observe:
            self._prefetch = Prefetch(self.connector, self.tiers, frontier)

    def _explain(self, note: Any, *args: Any) -> None:
        with self.waits_guard:
            return note(*args)
        self.waits = None

    def _start_step(self) -> None:
        now_ms = self.now_ms()
        if self.gate:
            self.gate.start_step(now_ms)
        if self.pauser and now_ms >= self.pauser.wake_at_ms and self._can_pause():
            usable = self._usable_blocks()
            self._paused = self.pauser.choose(self._equals(), self.running, usable, now_ms)
        if self._prefetch and self._prefetch.is_due:
            self._prefetch.run(self.waiting)

    def _can_pause(self) -> bool:
        """Not while blocks are on their way back, nor while the engine admits nobody."""
        is_admitting = self.pause_state is PauseState.UNPAUSED
        return bool(self.running) and is_admitting and not self.deferred_frees

    def _equals(self) -> list[Request]:
        return reorderable_requests(self.waiting, self._by_priority)

    def _on_queued(self, request: Request) -> None:
        if self.gate:
            with self.guard:
                self.gate.on_queued(request)

    def _on_dequeued(self, request: Request) -> None:
        if self.gate:
            with self.guard:
                self.gate.on_dequeued(request)

    def _end_step(self, output: SchedulerOutput) -> None:
        for started in output.scheduled_new_reqs:
            self.sessions.start(started.req_id)
            if self.gate:
                self.gate.on_admitted(self.requests[started.req_id], self.now_ms())
            if self._observer:
                self._observer.on_admitted(started.req_id)
        if self._prefetch and (output.scheduled_new_reqs or output.finished_req_ids):
            self._prefetch.is_due = True
        if self._sorts_rows:
            self._order_rows_by_length(output)

    def _next_waiting_queue(self, take_async_kv: bool) -> RequestQueue:
        queue = super()._next_waiting_queue(take_async_kv)
        if not ((self.gate or self._observer) and queue is self.waiting and queue):
            return queue
        if self._paused:  # As after vLLM's own preemptions: the blocks may be free only next step.
            return create_request_queue(self.policy)
        if sum(request in self.deferred_waiting for request in self._tried) >= FRONTIER:
            # vLLM passed over each of them, and would go through the whole queue in this step.
            return queue if self._observer else create_request_queue(self.policy)
        with self.guard:
            head, winner = queue.peek_request(), self._choose()
            self._tried.append(head if self._observer or not winner else self.requests[winner])
            if self._observer:
                self._observer.consider(head, winner)
            elif winner is None:
                return create_request_queue(self.policy)
            elif (request := self.requests[winner]) is not head:
                self.counters["admissions_reordered"] += 1
                if self.policy is SchedulingPolicy.PRIORITY:
                    return Chosen(queue, request)
                queue.remove_request(request)
                queue.prepend_request(request)
        return queue

    def _choose(self) -> str | None:
        """The id of the request that vLLM should try, if any."""
        if self.gate:
            winner = self.gate.choose(self._equals(), self._usable_blocks(), self.now_ms())
            is_busy = self.running or self.kv_holding_waiting or self._parked_reservations
            # With nothing to wait for, no more room will come: vLLM may try its own choice.
            if winner is not None or is_busy or self.gate.wake_at_ms < inf:
                return winner
        return str(self.waiting.peek_request().request_id)

    def _usable_blocks(self) -> int:
        manager = self.kv_cache_manager
        spoken_for = self._inflight_prefill_reserved_blocks()
        if self.running:
            spoken_for += manager.watermark_blocks + self._spec_decode_step_blocks
        return int(manager.block_pool.get_num_free_blocks() - spoken_for)

    def _on_arrival(self, request: Request) -> None:
        key = session_of(request.session_id)
        previous, shared = self.sessions.arrive(request.request_id, key, request.block_hashes)
        if self.frontier:
            self.frontier.add(request.request_id)
        if self._prefetch:
            self._prefetch.is_due = True
        if self.pauser:
            self.pauser.on_queued()
        if self.tiers and self.tiers.disk and self.preset.reclaim is Reclaim.SESSION_AWARE:
            self.tiers.disk.evict_first(self.tiers.keys(previous, shared))
            self.tiers.disk.evict_last((self.residency or self.tiers).keys(request.block_hashes))

    def _preempt_request(self, request: Request, *args: Any, **kwargs: Any) -> None:
        if self.guard.is_sound:
            with self.guard:
                self._claim_blocks(request)
                self.sessions.preempt(request.request_id)
                if self.gate:
                    self.gate.on_preempted(request, self.now_ms())
                if self.pauser:
                    self.pauser.on_queued()
        super()._preempt_request(request, *args, **kwargs)

    def _free_request(self, request: Request, *args: Any, **kwargs: Any) -> Any:
        if self.waits:
            self._explain(self.waits.finish, request)
        if self.guard.is_sound:
            with self.guard:
                self._claim_blocks(request)
                self.sessions.finish(request.request_id)
                if self.frontier:
                    self.frontier.remove(request.request_id)
                if self.gate:
                    self.gate.forget(request.request_id)
                if self._observer:
                    self._observer.forget(request.request_id)
        return super()._free_request(request, *args, **kwargs)

    def _claim_blocks(self, request: Request) -> None:
        if self.reclaim and (session := self.sessions.of(request.request_id)):
            self.reclaim.claim(session, self.kv_cache_manager.get_blocks(request.request_id).blocks)

    def _order_rows_by_length(self, output: SchedulerOutput) -> None:
        """The model runner keeps this order among rows of one token, so cohorts are slices."""
        rows = output.num_scheduled_tokens
        if output.total_num_scheduled_tokens == len(rows) > 1:
            ordered = sorted(rows, key=lambda row: self.requests[row].num_computed_tokens)
            output.num_scheduled_tokens = dict.fromkeys(ordered, 1)

    def _open_tiers(self, tiers: Tiers) -> None:
        tiers.open(self.vllm_config, self.kv_cache_config)

    def _state_costs(self) -> StateCosts:
        return state_costs(self.vllm_config)

    def _decode_costs(self) -> DecodeCosts | None:
        profile = load_profile(self.vllm_config)
        return profile.decode if profile else None


class CodaAsyncScheduler(CodaScheduler, AsyncScheduler):
    pass

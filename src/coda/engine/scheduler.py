"""Coda inside vLLM's scheduler. Allocation, preemption and execution stay vLLM's."""

import time
from collections import Counter
from math import inf
from typing import Any

from vllm.config import VllmConfig
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.sched.request_queue import RequestQueue, SchedulingPolicy, create_request_queue
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.request import Request

from coda.costs.state import StateCosts
from coda.engine import telemetry
from coda.engine.admission import Gate, gate
from coda.engine.config import worker_settings
from coda.engine.frontier import Frontier, Pricing
from coda.engine.guard import Guard
from coda.engine.log import logger
from coda.engine.prefetch import Prefetch
from coda.engine.reclaim import BlockReclaim
from coda.engine.residency import Residency
from coda.engine.sessions import Sessions
from coda.engine.state_costs import state_costs
from coda.engine.tiers.stack import Tiers
from coda.settings import Attention, PrefillCost, Reclaim
from coda.wire import MAX_SESSION_KEY_CHARS


def create(vllm_config: VllmConfig, **kwargs: Any) -> "CodaScheduler":
    """The value of `--scheduler-cls`. Only now has vLLM decided on asynchronous scheduling."""
    telemetry.install()
    is_async = vllm_config.scheduler_config.async_scheduling
    return (CodaAsyncScheduler if is_async else CodaScheduler)(vllm_config=vllm_config, **kwargs)


class CodaScheduler(Scheduler):
    """Relies on `_next_waiting_queue` being asked before each admission, on `_free_request` and
    `_preempt_request` coming before blocks are freed, and on the reservations of running prefills.
    """

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.preset = preset = worker_settings(self.vllm_config).policy
        self.guard = Guard()
        self.counters: Counter[str] = Counter()
        self.sessions = Sessions(preset.reclaim, self.now_ms, self.guard)
        self.tiers = Tiers.of(self.connector)
        if self.tiers:
            self._open_tiers(self.tiers)
        if self.tiers and self.tiers.disk:
            self.tiers.disk.now_ms = self.now_ms
        pool = self.kv_cache_manager.block_pool

        self.reclaim = None
        if preset.reclaim is not Reclaim.LRU:
            self.reclaim = BlockReclaim(pool, self.sessions)
        if preset.reclaim is Reclaim.SESSION_AWARE and self.tiers:
            self.tiers.dram.follow(self.sessions)

        self.residency: Residency | None = None
        self.frontier: Frontier | None = None
        self.gate: Gate | None = None
        self._prefetch: Prefetch | None = None
        if obstacle := self._obstacle():
            logger.warning("%s: requests are admitted in vLLM's own order.", obstacle)
            return
        self.residency = Residency(pool, self.block_size, self.tiers)
        pricing = Pricing(self._state_costs(), preset.prefill_cost is PrefillCost.CONTEXT)
        self.frontier = Frontier(self.residency, self.tiers, self.block_size, pricing)
        self.gate = gate(preset, self.frontier, self.sessions)
        if preset.prefetch and self.tiers:
            self._prefetch = Prefetch(self.connector, self.tiers, self.frontier)

    @property
    def wake_at_ms(self) -> float:
        """When a decision may change although nothing else has happened."""
        return self.gate.wake_at_ms if self.gate else inf

    def now_ms(self) -> float:
        """On the clock of `Request.arrival_time`."""
        return time.time() * 1e3

    def add_request(self, request: Request) -> None:
        is_new = request.request_id not in self.requests
        super().add_request(request)
        if is_new:
            with self.guard:
                self._on_arrival(request)

    def schedule(self, *args: Any, **kwargs: Any) -> SchedulerOutput:
        if self.guard.is_sound:
            with self.guard:
                self._start_step()
        output = super().schedule(*args, **kwargs)
        self.counters["scheduled_tokens"] += output.total_num_scheduled_tokens
        for started in output.scheduled_new_reqs:
            self.sessions.start(started.req_id)
            if self.gate:
                self.gate.on_admitted(self.requests[started.req_id], self.now_ms())
        if self._prefetch and (output.scheduled_new_reqs or output.finished_req_ids):
            self._prefetch.is_due = True
        if self.preset.attention is not Attention.WHOLE:
            self._order_rows_by_length(output)
        return output

    def reset_prefix_cache(self, *args: Any, **kwargs: Any) -> bool:
        was_reset: bool = super().reset_prefix_cache(*args, **kwargs)
        if was_reset and self.reclaim:
            self.reclaim.ownership.clear()
        return was_reset

    def shutdown(self) -> None:
        if self.tiers:
            self.tiers.close()
        super().shutdown()

    def _start_step(self) -> None:
        if self.gate:
            self.gate.start_step()
        if self._prefetch and self._prefetch.is_due:
            self._prefetch.run(self.waiting)

    def _next_waiting_queue(self, take_async_kv: bool) -> RequestQueue:
        queue = super()._next_waiting_queue(take_async_kv)
        if not (self.gate and queue is self.waiting and queue and self.guard.is_sound):
            return queue
        with self.guard:
            winner = self.gate.choose(queue, self._usable_blocks(), self.now_ms())
            if winner is None:
                # With nothing to wait for, no more room will come: vLLM may try its own choice.
                is_busy = self.running or self.kv_holding_waiting or self._parked_reservations
                if is_busy or self.gate.wake_at_ms < inf:
                    return create_request_queue(self.policy)
            elif (request := self.requests[winner]) is not queue.peek_request():
                queue.remove_request(request)
                queue.prepend_request(request)
                self.counters["admissions_reordered"] += 1
        return queue

    def _usable_blocks(self) -> int:
        manager = self.kv_cache_manager
        spoken_for = self._inflight_prefill_reserved_blocks()
        if self.running:
            spoken_for += manager.watermark_blocks + self._spec_decode_step_blocks
        return int(manager.block_pool.get_num_free_blocks() - spoken_for)

    def _on_arrival(self, request: Request) -> None:
        key = request.session_id
        key = key if key and len(key) <= MAX_SESSION_KEY_CHARS else None
        previous, shared = self.sessions.arrive(request.request_id, key, request.block_hashes)
        if self.frontier:
            self.frontier.add(request.request_id)
        if self._prefetch:
            self._prefetch.is_due = True
        if self.tiers and self.tiers.disk and self.preset.reclaim is Reclaim.SESSION_AWARE:
            self.tiers.disk.evict_first(self.tiers.keys(previous, shared))
            self.tiers.disk.evict_last(self.tiers.keys(request.block_hashes))

    def _preempt_request(self, request: Request, *args: Any, **kwargs: Any) -> None:
        with self.guard:
            self._claim_blocks(request)
            self.sessions.preempt(request.request_id)
        super()._preempt_request(request, *args, **kwargs)

    def _free_request(self, request: Request, *args: Any, **kwargs: Any) -> Any:
        with self.guard:
            self._claim_blocks(request)
        self.sessions.finish(request.request_id)
        if self.frontier:
            self.frontier.remove(request.request_id)
        return super()._free_request(request, *args, **kwargs)

    def _claim_blocks(self, request: Request) -> None:
        session = self.sessions.of(request.request_id)
        if self.reclaim and session and self.guard.is_sound:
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

    def _obstacle(self) -> str | None:
        """Why `Residency` cannot speak for this engine, if it cannot."""
        managers = self.kv_cache_manager.coordinator.single_type_managers
        if not self.cache_config.enable_prefix_caching:
            return "Prefix caching is off"
        if self.policy is not SchedulingPolicy.FCFS:
            return "Priority scheduling is on"
        if [type(manager) for manager in managers] != [FullAttentionManager]:
            return "This model has layers other than full attention"
        if self.hash_block_size != self.block_size:
            return "Prefixes are hashed in parts of a block"
        return None


class CodaAsyncScheduler(CodaScheduler, AsyncScheduler):
    pass

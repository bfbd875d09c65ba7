"""What Coda's mechanisms may read of vLLM's scheduler."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from itertools import chain

from vllm.v1.core.sched.interface import PauseState
from vllm.v1.core.sched.request_queue import SchedulingPolicy
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.request import Request

from coda.policy.steps import TokensPerStep


class SchedulerView:
    """Nothing here changes the scheduler, and only this class reads its private members."""

    def __init__(self, scheduler: Scheduler, now_ms: Callable[[], float]) -> None:
        """`now_ms` reads the clock of `Request.arrival_time`."""
        self._scheduler, self.now_ms = scheduler, now_ms
        self.config, self.connector = scheduler.vllm_config, scheduler.connector
        self.kv_cache_manager = scheduler.kv_cache_manager
        self.block_size: int = scheduler.block_size
        self.hash_block_size: int = scheduler.hash_block_size
        self.by_priority: bool = scheduler.policy is SchedulingPolicy.PRIORITY
        self.cache_aware = scheduler.cache_aware_window, scheduler.cache_aware_threshold
        """vLLM's cache-aware admission, as the user's own flags set it."""
        self.tokens_per_step = TokensPerStep(scheduler.num_spec_tokens)
        self.draft_schedule: Sequence[int] | None = scheduler.dynamic_sd_lookup
        """The drafts for each size of batch, if vLLM's configuration has a schedule of them."""
        self.request_counts: Callable[[], tuple[int, int]] = scheduler.get_request_counts
        self.requests: Mapping[str, Request] = scheduler.requests
        self.waiting: Collection[Request] = scheduler.waiting
        self.waiting_with_blocks: Collection[Request] = scheduler.kv_holding_waiting
        self.deferred: Collection[Request] = scheduler.deferred_waiting
        """The waiting requests that vLLM could not start yet, for want of their KV or grammar."""

    @property
    def running(self) -> Sequence[Request]:
        return self._scheduler.running

    def batch(self) -> Iterable[Request]:
        """The requests that a newly admitted one would decode with."""
        return chain(self.running, self.waiting_with_blocks)

    def usable_blocks(self) -> int:
        """The free blocks that vLLM has not promised to a running prefill or to a restore."""
        scheduler, manager = self._scheduler, self.kv_cache_manager
        promised = scheduler._inflight_prefill_reserved_blocks()
        if scheduler.running:
            promised += manager.watermark_blocks + scheduler._spec_decode_step_blocks
        return int(manager.block_pool.get_num_free_blocks() - promised)

    def holds_blocks(self) -> bool:
        """Whether any request holds blocks, so that waiting can bring more room."""
        return bool(
            self.running or self.waiting_with_blocks or self._scheduler._parked_reservations
        )

    def can_pause(self) -> bool:
        """Not while freed blocks are still on their way back, nor while vLLM admits nobody."""
        is_admitting = self._scheduler.pause_state is PauseState.UNPAUSED
        return bool(self.running) and is_admitting and not self._scheduler.deferred_frees

    def is_full(self, num_scheduled_tokens: int) -> bool:
        """Whether a step of this size leaves no slot or no token budget for another request."""
        return bool(
            len(self.running) >= self._scheduler.max_num_active_reqs
            or num_scheduled_tokens >= self._scheduler.max_num_scheduled_tokens
        )

    def is_load_deferred(self, request: Request) -> bool:
        """Whether it has its blocks, but the connector has yet to plan its restore."""
        return request.request_id in self._scheduler.deferred_loads

    def has_adapter_slot(self, request: Request) -> bool:
        """Whether `--max-loras` leaves room for the request's LoRA adapter."""
        requests = chain([request], self.running, self._scheduler._parked_reservations)
        adapters = {r.lora_request.lora_int_id for r in requests if r.lora_request}
        return not self.config.lora_config or len(adapters) <= self.config.lora_config.max_loras

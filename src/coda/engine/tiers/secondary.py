"""The peers' DRAM and the disk, as tiers that vLLM promotes chunks from into this worker's DRAM."""

import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from vllm.v1.kv_offload.base import (
    LookupResult,
    Medium,
    OffloadPolicy,
    ReqContext,
    ScheduleEndContext,
)
from vllm.v1.kv_offload.tiering.base import (
    JobResult,
    SecondaryTierManager,
    TransferJob,
)

from coda.engine.compat.offloading import tier_request_context
from coda.engine.tiers.copier import Batch, Copier, ThreadCopier

READ_THREADS = 4
MAX_PROMOTIONS = 3
"""Of one chunk for one request. Requests that evict each other's chunks must still end."""
WAITING_BONUS_NS = 600 * 10**9
"""A waiting request's chunks count as used this far in the future."""


class Store(Protocol):
    def __contains__(self, key: bytes) -> bool: ...

    def read(self, key: bytes, target: memoryview) -> bool: ...


class PeerStore(Store, Protocol):
    def refresh(self) -> None: ...


class WritableStore(Store, Protocol):
    def write(self, key: bytes, source: memoryview, stamp_ns: int) -> bool: ...

    def touch(self, stamps_ns: Iterable[tuple[bytes, int]]) -> None: ...

    def evict_first(self, keys: Sequence[bytes]) -> None: ...


@dataclass(slots=True)
class _RequestState:
    context: ReqContext
    promotions: Counter[bytes] = field(default_factory=Counter)
    declined: bool = False
    stamp_ns: int | None = None


class LowerTier(SecondaryTierManager):
    """Only the scheduler's thread calls it. `store` is set once the engine's identity is known."""

    store: Store
    dram_has_room: Callable[[], bool]
    max_tokens: int

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._rows = kwargs["primary_kv_view"].cast("B")
        self._num_rows = kwargs["offloading_spec"].num_chunks
        self.readers: Copier = ThreadCopier(READ_THREADS)
        self._jobs: list[tuple[TransferJob, Batch]] = []
        self._requests: dict[str, _RequestState] = {}

    @property
    def num_queued_reads(self) -> int:
        return sum(batch.num_pending for job, batch in self._jobs if job.is_promotion)

    def decline(self, request_id: str, declined: bool) -> None:
        """Have the request recompute what only this tier holds."""
        self._requests[request_id].declined = declined

    def is_declined(self, request_id: str) -> bool:
        return self._requests[request_id].declined

    def context_of(self, request_id: str) -> ReqContext:
        return self._requests[request_id].context

    def on_new_request(self, req_context: ReqContext) -> Any:
        self._requests[req_context.req_id] = _RequestState(req_context)
        return tier_request_context(receives_stores=False)

    def on_request_finished(self, req_context: ReqContext) -> None:
        self._requests.pop(req_context.req_id, None)

    def lookup(self, key: bytes, req_context: ReqContext) -> LookupResult:
        state = self._requests[req_context.req_id]
        if state.declined or state.promotions[key] >= MAX_PROMOTIONS:
            return LookupResult.MISS
        # A prefix longer than the DRAM tier would evict its own head on the way up.
        fits = (req_context.get_offload_key_position(key) or 0) <= self.max_tokens
        if not (fits and key in self.store):
            return LookupResult.MISS
        # vLLM would turn a hit that it cannot promote into a miss. The pins end with the transfers.
        return LookupResult.HIT if self.dram_has_room() else LookupResult.RETRY

    def submit_load(self, job: TransferJob) -> None:
        if state := self._requests.get(job.req_context.req_id):
            state.promotions.update(job.keys)
        self._jobs.append((job, self.readers.copy(self.store.read, self._chunks(job))))

    def submit_store(self, job: TransferJob) -> None:
        raise NotImplementedError("This tier asks for no stores.")

    def get_finished_jobs(self) -> Iterable[JobResult]:
        jobs, self._jobs, results = self._jobs, [], []
        for job, batch in jobs:
            if batch.num_pending:
                self._jobs.append((job, batch))
            else:
                results.append(self._result(job, batch.results))
        return results

    def drain_jobs(self) -> None:
        for _, batch in self._jobs:
            batch.wait()

    def shutdown(self) -> None:
        self.readers.shutdown()
        self._rows.release()

    def _chunks(self, job: TransferJob) -> list[tuple[bytes, memoryview]]:
        size = self.block_size_bytes
        rows = (self._rows[row * size : (row + 1) * size] for row in job.chunk_ids.tolist())
        return list(zip(job.keys, rows, strict=True))

    def _result(self, job: TransferJob, succeeded: list[bool]) -> JobResult:
        result = JobResult(
            job.job_id,
            success=all(succeeded),
            transfer_time=time.monotonic() - job.submit_time,
            transfer_bytes=sum(succeeded) * self.block_size_bytes,
        )
        if job.is_promotion and not result.success:
            result.successful_keys = {k for k, ok in zip(job.keys, succeeded, strict=True) if ok}
            if state := self._requests.get(job.req_context.req_id):
                state.promotions.update(
                    {key: MAX_PROMOTIONS for key in job.keys if key not in result.successful_keys}
                )
        return result


class PeerTier(LowerTier):
    medium = Medium.CPU
    store: PeerStore
    _is_fresh = False

    def holds(self, key: bytes) -> bool:
        """The peers' tables are read at most once a step, and only in steps that ask."""
        if not self._is_fresh:
            self.store.refresh()
            self._is_fresh = True
        return key in self.store

    def lookup(self, key: bytes, req_context: ReqContext) -> LookupResult:
        return super().lookup(key, req_context) if self.holds(key) else LookupResult.MISS

    def on_new_request(self, req_context: ReqContext) -> Any:
        self._is_fresh = False
        return super().on_new_request(req_context)

    def on_schedule_end(self, context: ScheduleEndContext) -> None:
        self._is_fresh = False


class DiskTier(LowerTier):
    medium = Medium.STORAGE
    store: WritableStore
    now_ms: Callable[[], float]

    def __init__(
        self, directory: str, max_bytes: int, max_bytes_per_day: int = 0, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.directory, self.max_bytes = Path(directory), max_bytes
        self.max_bytes_per_day = max_bytes_per_day
        self.writer: Copier = ThreadCopier(1)

    def evict_last(self, keys: Sequence[bytes]) -> None:
        stamp_ns = int(self.now_ms() * 1e6) + WAITING_BONUS_NS
        self.writer.call(self.store.touch, [(key, stamp_ns - i) for i, key in enumerate(keys)])

    def evict_first(self, keys: Sequence[bytes]) -> None:
        if keys:
            self.writer.call(self.store.evict_first, keys)

    def on_new_request(self, req_context: ReqContext) -> Any:
        """Ask for all of a request's chunks, to refresh those that are there and mend gaps."""
        super().on_new_request(req_context)
        return tier_request_context(policy=OffloadPolicy.REQUEST_LEVEL)

    def submit_store(self, job: TransferJob) -> None:
        context = job.req_context
        state = self._requests[context.req_id]
        state.stamp_ns = state.stamp_ns or int(self.now_ms() * 1e6)
        # A queued write pins its DRAM. Past half of the tier, a later round writes the chunk.
        room = (self._num_rows + 1) // 2 - sum(
            batch.num_pending for job, batch in self._jobs if not job.is_promotion
        )
        present: list[tuple[bytes, int]] = []
        missing: list[tuple[bytes, memoryview, int]] = []
        for key, row in self._chunks(job):
            stamp_ns = state.stamp_ns - (context.get_offload_key_position(key) or 0)  # Tails first.
            if key in self.store:
                present.append((key, stamp_ns))
            elif len(missing) < room:
                missing.append((key, row, stamp_ns))
        if present:
            self.writer.call(self.store.touch, present)
        self._jobs.append((job, self.writer.copy(self.store.write, missing)))

    def drain_jobs(self) -> None:
        super().drain_jobs()
        self.writer.drain()

    def shutdown(self) -> None:
        self.writer.shutdown()
        super().shutdown()

"""The peers' DRAM and the disk, as tiers that vLLM promotes chunks from into this worker's DRAM."""

import time
from collections import Counter
from collections.abc import Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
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
    SecondaryTierRequestContext,
    TransferJob,
)

from coda.engine.tiers.disk import DiskStore
from coda.engine.tiers.peers import Peers

READ_THREADS = 4
MAX_PROMOTIONS = 3
"""Of one chunk for one request. Requests that evict each other's chunks must still end."""
WAITING_BONUS_NS = 600 * 10**9
"""A waiting request's chunks count as used this far in the future."""


class Store(Protocol):
    def __contains__(self, key: bytes) -> bool: ...

    def read(self, key: bytes, target: memoryview) -> bool: ...


@dataclass(slots=True)
class _RequestState:
    promotions: Counter[bytes] = field(default_factory=Counter)
    declined: bool = False
    stamp_ns: int | None = None


class _ThreadedTier(SecondaryTierManager):
    """Copies on threads. Only the scheduler's thread calls it."""

    store: Store

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        spec = kwargs["offloading_spec"]
        self._rows = kwargs["primary_kv_view"].cast("B")
        self._num_rows = spec.num_chunks
        self._max_tokens = spec.num_chunks * spec.blocks_per_chunk * max(spec.tokens_per_block)
        self._readers = ThreadPoolExecutor(READ_THREADS, "coda-read")
        self._jobs: list[tuple[TransferJob, list[Future[bool]]]] = []
        self._requests: dict[str, _RequestState] = {}

    @property
    def queued_bytes(self) -> int:
        """Still to be read."""
        return self._num_pending(promotions=True) * self.block_size_bytes

    def decline(self, request_id: str, declined: bool) -> None:
        """Have the request recompute what only this tier holds."""
        self._requests[request_id].declined = declined

    def is_declined(self, request_id: str) -> bool:
        return self._requests[request_id].declined

    def on_new_request(self, req_context: ReqContext) -> SecondaryTierRequestContext:
        self._requests[req_context.req_id] = _RequestState()
        return SecondaryTierRequestContext(receives_stores=False)

    def on_request_finished(self, req_context: ReqContext) -> None:
        self._requests.pop(req_context.req_id, None)

    def lookup(self, key: bytes, req_context: ReqContext) -> LookupResult:
        state = self._requests[req_context.req_id]
        if state.declined or state.promotions[key] >= MAX_PROMOTIONS:
            return LookupResult.MISS
        # A prefix longer than the DRAM tier would evict its own head on the way up.
        fits = (req_context.get_offload_key_position(key) or 0) <= self._max_tokens
        return LookupResult.HIT if fits and key in self.store else LookupResult.MISS

    def submit_load(self, job: TransferJob) -> None:
        if state := self._requests.get(job.req_context.req_id):
            state.promotions.update(job.keys)
        reads = [self._readers.submit(self.store.read, key, row) for key, row in self._chunks(job)]
        self._jobs.append((job, reads))

    def submit_store(self, job: TransferJob) -> None:
        self._jobs.append((job, []))

    def get_finished_jobs(self) -> Iterable[JobResult]:
        jobs, self._jobs, results = self._jobs, [], []
        for job, parts in jobs:
            if all(part.done() for part in reversed(parts)):
                results.append(self._result(job, [part.result() for part in parts]))
            else:
                self._jobs.append((job, parts))
        return results

    def drain_jobs(self) -> None:
        wait([part for _, parts in self._jobs for part in parts])

    def shutdown(self) -> None:
        self._readers.shutdown(cancel_futures=True)
        self._rows.release()

    def _chunks(self, job: TransferJob) -> list[tuple[bytes, memoryview]]:
        size = self.block_size_bytes
        rows = (self._rows[row * size : (row + 1) * size] for row in job.chunk_ids.tolist())
        return list(zip(job.keys, rows, strict=True))

    def _num_pending(self, *, promotions: bool) -> int:
        jobs = (parts for job, parts in self._jobs if job.is_promotion == promotions)
        return sum(not part.done() for parts in jobs for part in parts)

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


class PeerTier(_ThreadedTier):
    medium = Medium.CPU
    store: Peers
    _is_fresh = False

    def open(self, own_table: Path, fingerprint: str) -> None:
        self.store = Peers(own_table, fingerprint)

    def holds(self, key: bytes) -> bool:
        """The peers' tables are read at most once a step, and only in steps that ask."""
        if not self._is_fresh:
            self.store.refresh()
            self._is_fresh = True
        return key in self.store

    def lookup(self, key: bytes, req_context: ReqContext) -> LookupResult:
        return super().lookup(key, req_context) if self.holds(key) else LookupResult.MISS

    def on_new_request(self, req_context: ReqContext) -> SecondaryTierRequestContext:
        self._is_fresh = False
        return super().on_new_request(req_context)

    def on_schedule_end(self, context: ScheduleEndContext) -> None:
        self._is_fresh = False


class DiskTier(_ThreadedTier):
    medium = Medium.STORAGE
    store: DiskStore

    def __init__(self, directory: str, max_bytes: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._directory, self._max_bytes = Path(directory), max_bytes
        self._writer = ThreadPoolExecutor(1, "coda-write")

    def open(self, fingerprint: str) -> None:
        self.store = DiskStore(self._directory, self._max_bytes, fingerprint)

    def evict_last(self, keys: Sequence[bytes]) -> None:
        stamp_ns = time.time_ns() + WAITING_BONUS_NS
        self._writer.submit(self.store.touch, [(key, stamp_ns - i) for i, key in enumerate(keys)])

    def evict_first(self, keys: Sequence[bytes]) -> None:
        if keys:
            self._writer.submit(self.store.evict_first, keys)

    def on_new_request(self, req_context: ReqContext) -> SecondaryTierRequestContext:
        """Ask for all of a request's chunks, to refresh those that are there and mend gaps."""
        super().on_new_request(req_context)
        return SecondaryTierRequestContext(policy=OffloadPolicy.REQUEST_LEVEL)

    def submit_store(self, job: TransferJob) -> None:
        context = job.req_context
        state = self._requests[context.req_id]
        state.stamp_ns = state.stamp_ns or time.time_ns()
        # A queued write pins its DRAM. Past half of the tier, a later round writes the chunk.
        room = (self._num_rows + 1) // 2 - self._num_pending(promotions=False)
        present, missing = [], []
        for key, row in self._chunks(job):
            stamp_ns = state.stamp_ns - (context.get_offload_key_position(key) or 0)  # Tails first.
            if key in self.store:
                present.append((key, stamp_ns))
            elif len(missing) < room:
                missing.append((key, row, stamp_ns))
        if present:
            self._writer.submit(self.store.touch, present)
        self._jobs.append((job, [self._writer.submit(self.store.write, *m) for m in missing]))

    def drain_jobs(self) -> None:
        super().drain_jobs()
        self._writer.submit(lambda: None).result()

    def shutdown(self) -> None:
        self._writer.shutdown(cancel_futures=True)
        super().shutdown()

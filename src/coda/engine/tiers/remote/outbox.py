"""Answers other hosts' lookups, from the DRAM of any worker on this host and from its disk.

It reads as the host's other workers do, without a lock or a pin, so it never waits for a step.
"""

import time
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import Executor, Future
from dataclasses import dataclass, field

import numpy as np
from vllm.v1.kv_offload.base import LookupResult, ReqContext, RequestOffloadingContext
from vllm.v1.kv_offload.tiering.base import ParentManager, TransferJob

from coda.engine.tiers.remote.staging import CHUNK, PROBE, Staging, name_prefix
from coda.engine.tiers.secondary import PeerStore, Store

LOAN_S = 15.0
"""A bay is taken back after this long. By then vLLM has made its reader give up."""


@dataclass(eq=False, slots=True)
class _Loan:
    """A bay, lent to one lookup until the reader has fetched its chunks."""

    bay: range
    ends_at: float
    rows: dict[bytes, tuple[int, Future[bool]]] = field(default_factory=dict)
    """By name: the chunk's row, and whether it could be read."""
    job_ids: set[int] = field(default_factory=set)
    is_answered: bool = False


class Outbox(ParentManager):
    """Stands where vLLM's `p2p` tier expects the tiering manager."""

    def __init__(
        self,
        staging: Staging,
        fingerprint: str,
        dram: PeerStore,
        disk: Store | None,
        copiers: Executor,
        job_ids: Iterator[int],
    ) -> None:
        self._staging, self._copiers, self._job_ids = staging, copiers, job_ids
        self._dram, self._stores = dram, [dram] if disk is None else [dram, disk]
        self._probe, self._chunk = (name_prefix(kind, fingerprint) for kind in (PROBE, CHUNK))
        self._loans: dict[str, _Loan] = {}
        self.asked_at = 0.0
        """When a reader last asked for anything, by the monotonic clock."""

    def on_new_request(self, req_context: ReqContext) -> RequestOffloadingContext:
        self.asked_at = time.monotonic()
        self._dram.refresh()
        return RequestOffloadingContext()

    def lookup(self, key: bytes, req_context: ReqContext) -> LookupResult:
        if key.startswith(self._probe):
            own_key = key.removeprefix(self._probe)
            return _hit_if(any(own_key in store for store in self._stores))
        if not key.startswith(self._chunk):
            return LookupResult.MISS
        if (loan := self._loans.get(req_context.req_id)) is None:
            if not self._staging.outbound:
                return LookupResult.RETRY
            loan = _Loan(self._staging.outbound.popleft(), time.monotonic() + LOAN_S)
            self._loans[req_context.req_id] = loan
        if key not in loan.rows:
            if len(loan.rows) == len(loan.bay):
                return LookupResult.MISS
            row = loan.bay[len(loan.rows)]
            loan.rows[key] = row, self._copiers.submit(self._fill, row, key)
        _, filling = loan.rows[key]
        return _hit_if(filling.result()) if filling.done() else LookupResult.HIT_PENDING

    def create_store_job(self, keys: Collection[bytes], req_context: ReqContext) -> TransferJob:
        job_id, loan = next(self._job_ids), self._loans.get(req_context.req_id)
        filled = loan.rows if loan else {}
        rows = [filled[key][0] if key in filled else self._staging.blank_row for key in keys]
        if loan:
            loan.job_ids.add(job_id)
        return TransferJob(job_id, keys, np.array(rows, np.int32), False, req_context)

    def on_request_finished(self, req_context: ReqContext) -> None:
        if loan := self._loans.get(req_context.req_id):
            loan.is_answered = True

    def on_demand(self, keys: Collection[bytes], at: float) -> None:
        pass

    def take_back_bays(self, ended_job_ids: Sequence[int]) -> None:
        for name, loan in list(self._loans.items()):
            loan.job_ids.difference_update(ended_job_ids)
            is_over = (loan.is_answered and not loan.job_ids) or time.monotonic() > loan.ends_at
            if is_over and all(filling.done() for _, filling in loan.rows.values()):
                self._staging.outbound.append(self._loans.pop(name).bay)

    def _fill(self, row: int, name: bytes) -> bool:
        key = name.removeprefix(self._chunk)
        return self._staging.fill(row, name, lambda to: any(s.read(key, to) for s in self._stores))


def _hit_if(is_held: bool) -> LookupResult:
    return LookupResult.HIT if is_held else LookupResult.MISS

"""Moves KV between the CPU platform's cache and the DRAM tier, beside the running step."""

import time
from concurrent.futures import Future, ThreadPoolExecutor, wait

import numba
import numpy as np
from vllm.v1.kv_offload.base import (
    BlockIDsLoadStoreSpec,
    CanonicalKVCaches,
    DevicePointers,
    OffloadingWorker,
    TransferResult,
)
from vllm.v1.kv_offload.cpu.shared_offload_region import SharedOffloadRegion
from vllm.v1.kv_offload.pointer_utils import iter_pointer_groups

_memcpy = numba.types.ExternalFunction(
    "memcpy", numba.uint64(numba.uint64, numba.uint64, numba.uint64)
)


@numba.njit("void(uint64[::1], uint64[::1], uint64[::1])", nogil=True, cache=True)
def _copy_all(targets: np.ndarray, sources: np.ndarray, sizes: np.ndarray) -> None:
    """One call for a whole transfer: taking the GIL between pages would stall it."""
    for i in range(len(sizes)):
        _memcpy(targets[i], sources[i], sizes[i])


class HostCopyWorker(OffloadingWorker):
    """One thread a direction. A chunk holds each tensor's pages in turn, and each
    rank's after the one before, as it does on a GPU.
    """

    def __init__(
        self, caches: CanonicalKVCaches, region: SharedOffloadRegion, blocks_per_chunk: int
    ) -> None:
        self._caches, self._region, self._blocks_per_chunk = caches, region, blocks_per_chunk
        page_bytes = [tensor.page_size_bytes for tensor in caches.tensors]
        self._offsets = np.cumsum([0, *page_bytes]) * blocks_per_chunk
        self._offsets += region.rank * region.cpu_page_size
        self._loads, self._stores = ThreadPoolExecutor(1), ThreadPoolExecutor(1)
        self._jobs: dict[int, Future[TransferResult]] = {}

    def submit_store(
        self, job_id: int, device_ptrs: DevicePointers, dst_spec: BlockIDsLoadStoreSpec
    ) -> bool:
        pages = self._addresses(dst_spec, device_ptrs)
        self._jobs[job_id] = self._stores.submit(
            _transfer, job_id, pages, device_ptrs.ptrs, device_ptrs.sizes
        )
        return True

    def submit_load(
        self,
        job_id: int,
        src_spec: BlockIDsLoadStoreSpec,
        device_ptrs: DevicePointers,
        expedited: bool = False,
    ) -> bool:
        pages = self._addresses(src_spec, device_ptrs)
        self._jobs[job_id] = self._loads.submit(
            _transfer, job_id, device_ptrs.ptrs, pages, device_ptrs.sizes
        )
        return True

    def get_finished(self) -> list[TransferResult]:
        done = [job_id for job_id, job in self._jobs.items() if job.done()]
        return [self._jobs.pop(job_id).result() for job_id in done]

    def wait(self, job_ids: set[int]) -> None:
        wait([self._jobs[job_id] for job_id in job_ids & self._jobs.keys()])

    def shutdown(self) -> None:
        self._loads.shutdown()
        self._stores.shutdown()
        self._region.cleanup()

    def _addresses(self, chunks: BlockIDsLoadStoreSpec, device: DevicePointers) -> np.ndarray:
        """Where in the region each of `device.ptrs` has its counterpart."""
        region = self._region
        row_bytes = region.total_size_bytes // region.num_chunks
        rows = region.base_tensor.data_ptr() + chunks.block_ids.astype(np.int64) * row_bytes
        addresses = [np.empty(0, np.int64)]
        for group in iter_pointer_groups(device, self._blocks_per_chunk):
            chunk, page = np.divmod(
                group.skip + np.arange(group.group_size), self._blocks_per_chunk
            )
            for ref in self._caches.group_data_refs[group.group_idx]:
                page_bytes = self._caches.tensors[ref.tensor_idx].page_size_bytes
                addresses.append(rows[chunk] + self._offsets[ref.tensor_idx] + page * page_bytes)
            rows = rows[group.n_chunks :]
        return np.concatenate(addresses).astype(np.uint64)


def _transfer(
    job_id: int, targets: np.ndarray, sources: np.ndarray, sizes: np.ndarray
) -> TransferResult:
    started = time.perf_counter()
    _copy_all(targets, sources, sizes)
    return TransferResult(job_id, True, int(sizes.sum()), time.perf_counter() - started)

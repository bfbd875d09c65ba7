"""Made-up steps for vLLM's attention backends, and clocks to time them with."""

import time
from collections.abc import Callable

import numpy as np
import torch
from vllm.v1.attention.backend import CommonAttentionMetadata


def make_step(
    starts: np.ndarray, lengths: np.ndarray, table: np.ndarray, device: torch.device
) -> CommonAttentionMetadata:
    """A step that writes no KV. Its tensors are copies."""

    def tensor(array: np.ndarray, on: torch.device | str) -> torch.Tensor:
        return torch.tensor(array, dtype=torch.int32, device=on)

    return CommonAttentionMetadata(
        query_start_loc=tensor(starts, device),
        query_start_loc_cpu=tensor(starts, "cpu"),
        seq_lens=tensor(lengths, device),
        seq_lens_cpu_upper_bound=tensor(lengths, "cpu"),
        num_reqs=len(lengths),
        num_actual_tokens=int(starts[-1]),
        max_query_len=int(np.diff(starts).max()),
        max_seq_len=int(lengths.max()),
        block_table_tensor=tensor(table, device),
        slot_mapping=torch.full((int(starts[-1]),), -1, device=device),
    )


def measure_ms(run: Callable[[], object], device: torch.device) -> float:
    if device.type != "cuda":
        began = time.perf_counter()
        run()
        return (time.perf_counter() - began) * 1e3
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    # The host queues the launches while the device spins, so that the device's time alone counts.
    torch.cuda._sleep(4_000_000)
    start.record()
    run()
    end.record()
    end.synchronize()
    return start.elapsed_time(end)

"""The GPU kernel's interface: one `Decoder` for a model, one `run()` a layer."""

import math
from dataclasses import dataclass
from typing import Any

import torch
import triton

from coda.kernels.geometry import Geometry
from coda.kernels.gpu.kernel import decode

MAX_HEAD_SIZE = 256
MAX_GROUP = 32
_LOG2_E = math.log2(math.e)


@dataclass(frozen=True, slots=True)
class Tuning:
    """The kernel's launch parameters. They are chosen to fit, and were never tuned on a GPU."""

    tile_bytes: int = 32 * 1024
    """The KV that a program reads at a time. It keeps two such tiles in shared memory."""
    programs_per_sm: int = 2
    num_warps: int = 4
    num_stages: int = 5
    """The block table's lookup takes stages too: five is the least that double-buffers the KV."""

    @classmethod
    def fitting(cls, shared_bytes_per_sm: int) -> "Tuning":
        """Half-size tiles for the 100 KiB of sm_86, sm_89 and sm_120, so two programs still fit."""
        return cls() if shared_bytes_per_sm >= 160 * 1024 else cls(tile_bytes=16 * 1024)

    @classmethod
    def default(cls, device: torch.device) -> "Tuning":
        if device.type != "cuda":
            return cls()
        return cls.fitting(
            torch.cuda.get_device_properties(device).shared_memory_per_multiprocessor
        )


def supports(geometry: Geometry, dtype: torch.dtype) -> bool:
    return (
        dtype in (torch.float16, torch.bfloat16)
        and geometry.head_size <= MAX_HEAD_SIZE
        and geometry.group <= MAX_GROUP
    )


class Decoder:
    """The kernel and its workspace, for up to `max_rows` requests, on one stream at a time.

    `run` allocates nothing and never waits for the device, so it can be captured in a CUDA graph.

    Args:
        geometry: The layers' heads and blocks.
        max_rows: The most requests in a step, padding included.
        device: Where the tensors lie. The CPU serves under `TRITON_INTERPRET=1`.
        num_programs: For each KV head. By default, what fills the device once.
        splits: If not 0, cut every request into this many parts whatever its length. This is the
            baseline that balancing is measured against.
        tuning: Launch parameters. By default, those that fit the device.
    """

    def __init__(
        self,
        geometry: Geometry,
        max_rows: int,
        device: torch.device,
        *,
        num_programs: int | None = None,
        splits: int = 0,
        tuning: Tuning | None = None,
    ) -> None:
        tuning = tuning or Tuning.default(device)
        self.geometry, self.max_rows, self.splits = geometry, max_rows, splits
        self.num_programs = (
            max_rows * splits or num_programs or programs_per_head(geometry, device, tuning)
        )
        heads = triton.next_power_of_2(geometry.group)
        dims = max(16, triton.next_power_of_2(geometry.head_size))
        padded_rows = max(16, triton.next_power_of_2(max_rows))
        self.constants = {
            "GROUP": geometry.group,
            "HEAD_SIZE": geometry.head_size,
            "BLOCK_SIZE": geometry.block_size,
            "MAX_ROWS": padded_rows,
            "HEADS": heads,
            "DOT_HEADS": max(16, heads),
            "DIMS": dims,
            "TILE": min(128, tuning.tile_bytes // (4 * dims)),
            "CHUNK": min(16, max(1, 8192 // (heads * dims))),
        }
        self.options = {"num_warps": tuning.num_warps, "num_stages": tuning.num_stages}
        slots = (geometry.num_kv_heads, 2 * self.num_programs, geometry.group)
        self._workspace = (
            torch.empty(*slots, dims, dtype=torch.float32, device=device),
            torch.empty(*slots, 2, dtype=torch.float32, device=device),
            torch.zeros(geometry.num_kv_heads, padded_rows, dtype=torch.int32, device=device),
        )

    def run(
        self,
        query: torch.Tensor,
        cache: torch.Tensor,
        out: torch.Tensor,
        query_starts: torch.Tensor,
        lengths: torch.Tensor,
        block_table: torch.Tensor,
        scale: float,
    ) -> None:
        """Write the attention of each request with exactly one query token; leave the rest alone.

        Args:
            query: `[tokens, num_heads, head_size]`, each token contiguous.
            cache: `[num_blocks, num_kv_heads, block_size, 2 * head_size]`, key then value, with
                the first three dimensions in any order in memory.
            out: Like `query`.
            query_starts: `[requests + 1]` int32. Request `i`'s first token is `query_starts[i]`.
            lengths: `[requests]` int32, this step's token included. Length 0 gives zeros.
            block_table: `[requests, max_blocks]` int32.
            scale: Multiplies the scores.
        """
        arguments = self.arguments(query, cache, out, query_starts, lengths, block_table, scale)
        grid = (self.geometry.num_kv_heads, self.num_programs)
        decode[grid](*arguments, **self.constants, **self.options)

    def arguments(
        self,
        query: torch.Tensor,
        cache: torch.Tensor,
        out: torch.Tensor,
        query_starts: torch.Tensor,
        lengths: torch.Tensor,
        block_table: torch.Tensor,
        scale: float,
    ) -> tuple[Any, ...]:
        geometry, num_rows = self.geometry, lengths.shape[0]
        if num_rows > self.max_rows:
            raise ValueError(f"{num_rows} requests exceed the workspace's {self.max_rows}.")
        if not (
            supports(geometry, cache.dtype)
            and query.dtype == cache.dtype
            and cache.shape[1:] == geometry.block_shape
            and query.shape[1:] == out.shape[1:] == (geometry.num_heads, geometry.head_size)
            and cache.stride(3) == block_table.stride(1) == 1
            and query.stride()[1:] == out.stride()[1:] == (geometry.head_size, 1)
        ):
            raise ValueError(
                f"The balanced kernel for {geometry} cannot take a {query.dtype} query "
                f"{query.shape} and a {cache.dtype} cache {cache.shape} in this layout."
            )
        return (
            *(query, cache, out, query_starts, lengths, block_table, *self._workspace),
            *(num_rows, self.splits, scale * _LOG2_E),
            *(query.stride(0), out.stride(0), block_table.stride(0), *cache.stride()[:3]),
        )


def programs_per_head(geometry: Geometry, device: torch.device, tuning: Tuning) -> int:
    """As many programs as the GPU runs at once. One more would wait, and double the time."""
    on_gpu = device.type == "cuda"
    processors = torch.cuda.get_device_properties(device).multi_processor_count if on_gpu else 4
    return max(1, processors * tuning.programs_per_sm // geometry.num_kv_heads)

"""The GPU kernel's interface: one `Decoder` for a model, `plan()` once a step, `run()` a layer."""

import math
from typing import Any, NamedTuple

import torch
import triton

from coda.kernels.geometry import MAX_DECODE_TOKENS, Geometry
from coda.kernels.gpu import plan
from coda.kernels.gpu.kernel import decode
from coda.kernels.gpu.tuning import Card, Tuning, padded

MAX_HEAD_SIZE = 256
MAX_GROUP = 32
MAX_BANDS = 128
FP8 = torch.float8_e4m3fn
_LOG2_E = math.log2(math.e)


class Scales(NamedTuple):
    """What FP8 numbers are multiplied by: float32 on the device, one or one for each KV head."""

    query: torch.Tensor | None = None
    key: torch.Tensor | None = None
    value: torch.Tensor | None = None


class Call(NamedTuple):
    """A launch of a Triton kernel. A test compiles it for cards that are not there."""

    kernel: Any
    grid: tuple[int, ...]
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]

    def launch(self) -> None:
        self.kernel[self.grid](*self.arguments, **self.keywords)


def supports(geometry: Geometry, dtype: torch.dtype) -> bool:
    """Whether the kernel serves these heads in a model of this type."""
    return (
        dtype in (torch.float16, torch.bfloat16)
        and geometry.head_size <= MAX_HEAD_SIZE
        and geometry.group <= MAX_GROUP
    )


class Decoder:
    """The kernel, its plan and its workspace, for one stream at a time.

    `plan` and `run` allocate nothing and never wait for the device, so both can be captured in a
    CUDA graph. Only the number of requests, padding included, is then fixed.

    Args:
        geometry: The layers' heads and blocks.
        device: Where the tensors lie. The CPU serves under `TRITON_INTERPRET=1`.
        max_query_len: A request with up to this many query tokens is decoding. The kernel leaves
            the output of the others alone.
        is_fp8: Whether the cache holds FP8 (E4M3).
        card: By default, the device's.
        tuning: By default, what fits the card.

    Attributes:
        max_rows: The most requests in a step, padding included.
    """

    def __init__(
        self,
        geometry: Geometry,
        device: torch.device,
        max_query_len: int = 1,
        *,
        is_fp8: bool = False,
        card: Card | None = None,
        tuning: Tuning | None = None,
    ) -> None:
        if not 1 <= max_query_len <= MAX_DECODE_TOKENS:
            raise ValueError(f"A decoding request has 1 to {MAX_DECODE_TOKENS} query tokens.")
        self.card = card = card or Card.of(device)
        self.tuning = tuning = tuning or Tuning.fitting(card, geometry, max_query_len, is_fp8)
        self.geometry, self.max_query_len, self.is_fp8 = geometry, max_query_len, is_fp8
        group, num_kv_heads, dims = (
            geometry.group,
            geometry.num_kv_heads,
            padded(geometry.head_size),
        )
        band, heads = tuning.rows // group, triton.next_power_of_2(group)
        self._bands_per_row = triton.cdiv(max_query_len, band)
        self.max_rows = MAX_BANDS // self._bands_per_row
        # As many as the GPU runs at once. One more would wait, and double the time.
        self.num_programs = max(1, card.processors * tuning.programs_per_sm // num_kv_heads)
        constants = {
            "ROWS": tuning.rows,
            "NARROW_ROWS": padded(group),
            "STRIP": min(dims, tuning.strip),
            "BAND": band,
            "NARROW_BAND": padded(group) // group,
            "MAX_BANDS": MAX_BANDS,
            "MAX_QUERY": max_query_len,
            "MIN_SHARED": tuning.min_shared,
            "GROUP": group,
            "HEADS": heads,
            "HEAD_SIZE": geometry.head_size,
            "DIMS": dims,
            "BLOCK_SIZE": geometry.block_size,
            "TILE": tuning.tile,
            "CHUNK": min(16, max(1, 8192 // (heads * dims))),
            "HAS_FP8": card.has_fp8,
        }

        def keywords(kernel: Any, **options: int) -> dict[str, Any]:
            return {name: constants[name] for name in kernel.arg_names if name.isupper()} | options

        self._sort_keywords = keywords(plan.sort_bands, num_warps=4)
        self._layout_keywords = keywords(plan.lay_out, num_warps=16)
        self._keywords = keywords(decode, num_warps=tuning.num_warps, num_stages=tuning.num_stages)

        def integers(*shape: int) -> torch.Tensor:
            return torch.zeros(shape, dtype=torch.int32, device=device)

        max_tokens, num_phases = self.max_rows * max_query_len, plan.NUM_PHASES.value
        self._sorted = integers(MAX_BANDS), integers(MAX_BANDS)
        self.spans = integers(num_phases, MAX_BANDS, plan.SPAN_COLUMNS.value)
        ends, totals = integers(num_phases, MAX_BANDS), integers(num_phases + 1)
        self._layout = (self.spans, ends, totals, integers(max_tokens, plan.TOKEN_COLUMNS.value))
        self._phase_rows = self.num_programs * tuning.rows + max_tokens * group
        slots = (num_kv_heads, num_phases, self._phase_rows)
        self._workspace = (
            torch.empty(*slots, dims, dtype=torch.float32, device=device),
            torch.empty(*slots, 2, dtype=torch.float32, device=device),
            integers(num_kv_heads),
        )

    def plan(
        self, query_starts: torch.Tensor, lengths: torch.Tensor, block_table: torch.Tensor
    ) -> None:
        """Plan a step for all its layers. Plan again whenever the numbers in these tensors change.

        Args:
            query_starts: `[requests + 1]` int32. Request `i` has query tokens
                `[starts[i], starts[i + 1])`, which are the last of its context.
            lengths: `[requests]` int32, this step's tokens included. Length 0 gives zeros.
            block_table: `[requests, max_blocks]` int32.
        """
        for call in self.plan_calls(query_starts, lengths, block_table):
            call.launch()

    def run(
        self,
        query: torch.Tensor,
        cache: torch.Tensor,
        out: torch.Tensor,
        block_table: torch.Tensor,
        scale: float,
        scales: Scales = Scales(),  # noqa: B008
    ) -> None:
        """Write one layer's causal attention for the decoding requests of the planned step.

        Args:
            query: `[tokens, num_heads, head_size]`, each head contiguous. With an FP8 cache it
                may be FP8 too.
            cache: `[num_blocks, num_kv_heads, block_size, 2 * head_size]`, key then value, with
                the first three dimensions in any order in memory.
            out: Shaped like `query`, in the model's type, each token contiguous.
            block_table: The one that was planned with.
            scale: Multiplies the scores. It is positive.
            scales: Those of the tensors that are FP8.
        """
        self.run_call(query, cache, out, block_table, scale, scales).launch()

    def plan_calls(
        self, query_starts: torch.Tensor, lengths: torch.Tensor, block_table: torch.Tensor
    ) -> tuple[Call, Call]:
        num_rows = lengths.shape[0]
        if num_rows > self.max_rows:
            raise ValueError(f"{num_rows} requests exceed the kernel's {self.max_rows}.")
        if query_starts.shape[0] <= num_rows or block_table.shape[0] < num_rows:
            raise ValueError("Query starts, lengths and block table differ in their requests.")
        num_bands, rows = num_rows * self._bands_per_row, (query_starts, lengths)
        to_sort = (*rows, block_table, *self._sorted, num_bands, block_table.stride(0))
        to_lay_out = (*rows, *self._sorted, *self._layout, num_bands, self.num_programs)
        return (
            Call(plan.sort_bands, (num_bands,), to_sort, self._sort_keywords),
            Call(plan.lay_out, (1,), to_lay_out, self._layout_keywords),
        )

    def run_call(
        self,
        query: torch.Tensor,
        cache: torch.Tensor,
        out: torch.Tensor,
        block_table: torch.Tensor,
        scale: float,
        scales: Scales,
    ) -> Call:
        geometry = self.geometry
        if not (
            supports(geometry, out.dtype)
            and cache.dtype == (FP8 if self.is_fp8 else out.dtype)
            and query.dtype in (cache.dtype, out.dtype)
            and cache.shape[1:] == geometry.block_shape
            and query.shape[1:] == out.shape[1:] == (geometry.num_heads, geometry.head_size)
            and query.stride(2) == cache.stride(3) == block_table.stride(1) == 1
            and out.stride()[1:] == (geometry.head_size, 1)
            and all(s is None or s.numel() in (1, geometry.num_kv_heads) for s in scales)
        ):
            raise ValueError(
                f"The balanced kernel for {geometry} cannot take a {query.dtype} query "
                f"{query.shape} and a {cache.dtype} cache {cache.shape} in this layout."
            )
        if self.is_fp8:  # Triton refuses the type on cards that lack it, so it goes as bytes.
            query, cache = (t.view(torch.int8) if t.dtype == FP8 else t for t in (query, cache))
        arguments = (
            *(query, cache, out, block_table, *self._layout, *self._workspace, *scales),
            *(0 if s is None else int(s.numel() > 1) for s in scales),
            *(scale * _LOG2_E, self._phase_rows),
            *(*query.stride()[:2], out.stride(0), block_table.stride(0), *cache.stride()[:3]),
        )
        grid = (geometry.num_kv_heads, 2 * self.num_programs)
        return Call(decode, grid, arguments, self._keywords)

"""The CPU kernel's interface: `plan()` once a step, `run()` once a layer."""

from dataclasses import dataclass

import numpy as np
import torch

from coda.kernels.cpu.cache import KINDS, as_rows, check_cache
from coda.kernels.cpu.kernel import LAUNCH, kernel, scratch_floats
from coda.kernels.cpu.native import run_on_threads
from coda.kernels.cpu.pieces import cut, piece_tokens
from coda.kernels.cpu.simd import LANES
from coda.kernels.geometry import Geometry


@dataclass(frozen=True, slots=True)
class Launch:
    """One launch's work, valid for every layer of one step. It runs one layer at a time."""

    geometry: Geometry
    num_tokens: int
    num_threads: int
    pieces: np.ndarray
    arguments: tuple[int, ...]
    buffers: tuple[object, ...]
    """What `arguments` points into."""


def plan(
    geometry: Geometry,
    query_starts: np.ndarray,
    lengths: np.ndarray,
    block_table: np.ndarray,
    *,
    rows: np.ndarray | None = None,
    balanced: bool = True,
    share_prefixes: bool = True,
    window: int = 0,
) -> Launch:
    """Divide a step's causal attention among torch's threads.

    Args:
        geometry: The layers' heads and blocks.
        query_starts: `[requests + 1]`. Request `i` has query tokens `[starts[i], starts[i + 1])`,
            which are the last of its context. A request with up to `MAX_DECODE_TOKENS` of them
            is decoding, and its KV is read once for them all.
        lengths: `[requests]` context lengths, this step's tokens included. A row of length 0 is
            padding, and its output is zero.
        block_table: `[requests, max_blocks]`. It must not change while the launch is in use.
        rows: The requests to compute, if not all. The others' output is left alone.
        balanced: Cut into near-equal pieces. Otherwise every request gets the same split count.
        share_prefixes: When balanced, read the blocks that decoding requests share once for all.
        window: A sliding window that no layer's exceeds, or 0.
    """
    starts, lengths, table = (
        np.ascontiguousarray(array, np.int32) for array in (query_starts, lengths, block_table)
    )
    if not len(starts) - 1 == len(lengths) <= len(table):
        raise ValueError("Query starts, lengths and block table disagree on the requests' number.")
    everyone = np.arange(len(lengths))
    group, num_kv_heads, head_size = geometry.group, geometry.num_kv_heads, geometry.head_size
    num_threads = torch.get_num_threads()
    pieces, queries, num_slots = cut(
        everyone if rows is None else everyone[rows],
        starts,
        lengths,
        table,
        (group, num_kv_heads, geometry.block_size, window, num_threads),
        balanced,
        balanced and share_prefixes,
    )
    max_rows = -(-piece_tokens(group) * group // LANES) * LANES
    # torch aligns to cache lines, numpy does not.
    scratch = torch.empty(num_threads * max_rows * scratch_floats(head_size), dtype=torch.float32)
    parts = np.empty((num_slots, geometry.num_heads, head_size + 2), np.float32)
    arrivals = np.zeros((len(queries), num_kv_heads), np.int64)
    arguments = (
        *(pieces.ctypes.data, len(pieces), queries.ctypes.data, table.ctypes.data, table.shape[1]),
        *(parts.ctypes.data, arrivals.ctypes.data, scratch.data_ptr()),
        *(max_rows, group, num_kv_heads, head_size),
    )
    buffers = (queries, table, parts, arrivals, scratch)
    return Launch(geometry, int(starts[-1]), num_threads, pieces, arguments, buffers)


def run(
    launch: Launch,
    query: torch.Tensor,
    cache: torch.Tensor,
    out: torch.Tensor,
    scale: float,
    *,
    window: int = 0,
    soft_cap: float = 0.0,
    alibi_slopes: torch.Tensor | None = None,
    sinks: torch.Tensor | None = None,
) -> None:
    """Write one layer's attention into the launch's rows of `out`. The arithmetic is float32.

    Args:
        launch: From `plan`.
        query: `[tokens, num_heads, head_size]`.
        cache: Filled by `write_kv`, this step's tokens included.
        out: Shaped like `query`.
        scale: Multiplies the scores.
        window: A token sees this many tokens, itself included, or all if 0.
        soft_cap: Scores become `soft_cap * tanh(score / soft_cap)`, unless 0.
        alibi_slopes: `[num_heads]`.
        sinks: `[num_heads]`, the logit of an extra token whose value is zero.
    """
    geometry = launch.geometry
    check_cache(cache)
    if (
        cache.shape[1:] != geometry.block_shape
        or query.shape[1:] != (geometry.num_heads, geometry.head_size)
        or query.shape != out.shape
        or query.shape[0] < launch.num_tokens
    ):
        raise ValueError(f"Query {query.shape} or cache {cache.shape} is not the planned shape.")
    query, result = as_rows(query, torch.float32), as_rows(out, torch.float32)
    per_head = [t if t is None else t.float().contiguous() for t in (alibi_slopes, sinks)]
    item = cache.element_size()
    values = (
        *(0, 0, *launch.arguments),
        *(cache.data_ptr(), cache.stride(0) * item, cache.stride(1) * item, geometry.block_size),
        *(query.data_ptr(), query.stride(0), result.data_ptr(), result.stride(0), window),
        *(0 if t is None else t.data_ptr() for t in per_head),
        *(scale, soft_cap),
    )
    record = np.array(values, LAUNCH)
    run_on_threads(kernel(KINDS[cache.dtype]), record.ctypes.data, launch.num_threads)
    if result is not out:
        out.copy_(result)

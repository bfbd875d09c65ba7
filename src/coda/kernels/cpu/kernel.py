"""What each thread runs: take a piece, attend over it tile by tile, merge if it was the last.

Scores are kept in base 2. A row is one query head of one token; all the rows that share a KV head
pass over a tile while it is in the cache, so each KV byte is read from memory once.
"""

import functools
import math
from typing import Any

import numba
import numpy as np

from coda.kernels.cpu.native import compiled, expanded, inlined
from coda.kernels.cpu.pieces import (
    BEGIN,
    COUNT,
    END,
    FIRST,
    NUM_PARTS,
    PART,
    POSITION,
    REQUEST,
    SLOT,
    TOKEN,
)
from coda.kernels.cpu.simd import (
    ITEM_BYTES,
    LANES,
    LINE_BYTES,
    MAX_ROWS,
    STREAMS,
    TILE,
    cast_to,
    fetch_add,
    floats,
    ints,
    longs,
    matmul,
    tile_exp2,
    tile_max,
)

_INTEGERS = (
    *("next_job", "next_thread"),  # counters, at byte 0 and byte 8
    *("pieces", "num_pieces", "queries", "table", "table_stride"),
    *("parts", "arrivals", "scratch", "max_rows", "group", "num_kv_heads", "head_size"),
    *("cache", "block_bytes", "head_bytes", "block_size"),
    *("query", "query_stride", "out", "out_stride", "window", "slopes", "sinks"),
)
LAUNCH = np.dtype([(name, np.int64) for name in _INTEGERS] + [("scale", "f8"), ("soft_cap", "f8")])
"""The kernel's arguments. Arrays are addresses, and zero means none."""

_launch_at = cast_to(numba.from_dtype(LAUNCH))
_LOG2_E = math.log2(math.e)
_NO_SCORE = np.float32(-1e30)  # finite, so that a row that has seen only masked scores is no NaN


@inlined
def scratch_floats(head_size: int) -> int:
    """A thread's room for each row: query, output, scores, sums of weights, top score."""
    return 2 * head_size + TILE + LANES + 1


@inlined
def _scratch(launch: Any, thread: int) -> Any:
    row_bytes = 4 * launch.max_rows
    query = launch.scratch + thread * row_bytes * scratch_floats(launch.head_size)
    out = query + row_bytes * launch.head_size
    scores = out + row_bytes * launch.head_size
    sums = scores + row_bytes * TILE
    return query, out, scores, sums, sums + row_bytes * LANES


@inlined
def _begin(launch: Any, piece: Any, head: int, scratch: Any) -> None:
    query, out, _, sums, tops = scratch
    queries, width = ints(launch.queries + 16 * piece[FIRST]), launch.group * launch.head_size
    scale = np.float32(launch.scale * _LOG2_E)
    for i in range(piece[COUNT]):
        source = floats(
            launch.query + 4 * (queries[4 * i + TOKEN] * launch.query_stride + head * width)
        )
        for j in range(width):
            floats(query)[i * width + j] = source[j] * scale
    rows = piece[COUNT] * launch.group
    for j in range(rows * launch.head_size):
        floats(out)[j] = 0
    for j in range(rows * LANES):
        floats(sums)[j] = 0
    for j in range(rows):
        floats(tops)[j] = _NO_SCORE


@inlined
def _adjust(launch: Any, piece: Any, head: int, start: int, scores: int) -> None:
    """Apply the soft cap, ALiBi and the mask to the scores of the tile that begins at `start`."""
    cap = np.float32(launch.soft_cap * _LOG2_E)
    for i in range(piece[COUNT]):
        here = ints(launch.queries)[4 * (piece[FIRST] + i) + POSITION] - start
        for g in range(launch.group):
            row = floats(scores + 4 * TILE * (i * launch.group + g))
            if cap:
                for t in range(TILE):
                    row[t] = cap * math.tanh(row[t] / cap)
            if launch.slopes:
                slope = floats(launch.slopes)[head * launch.group + g] * _LOG2_E
                for t in range(TILE):
                    row[t] += slope * (t - here)
            for t in range(max(0, here + 1), TILE):
                row[t] = -np.inf
            if launch.window:
                for t in range(min(TILE, here + 1 - launch.window)):
                    row[t] = -np.inf


@inlined
def _weigh(rows: int, head_size: int, scratch: Any) -> None:
    """One step of the online softmax: scores become weights relative to each row's top score."""
    _, out, scores, sums, tops = scratch
    for r in range(rows):
        top = tile_max(scores + 4 * TILE * r)
        if top > floats(tops)[r]:
            decay = np.exp2(floats(tops)[r] - top)
            floats(tops)[r] = top
            for j in range(r * head_size, (r + 1) * head_size):
                floats(out)[j] *= decay
            for j in range(r * LANES, (r + 1) * LANES):
                floats(sums)[j] *= decay
    for r in range(rows):
        tile_exp2(scores + 4 * TILE * r, floats(tops)[r], sums + 4 * LANES * r)


@expanded
def _product(kind: Any, add: Any, matrices: Any, sizes: Any, streams: Any, ahead: int) -> None:
    """`C (+)= A[:, :depth] @ B[:depth]`, for A `[rows, inner]` and B `[inner, columns]` in panels.

    Meanwhile it fetches as many bytes as B has, spread evenly over its passes and over `streams`,
    from `ahead` bytes into each.
    """
    (c, a, b), (rows, columns, inner, depth) = matrices, sizes
    passes = (rows + MAX_ROWS - 1) // MAX_ROWS
    height = (rows + passes - 1) // passes
    width = 2 if 2 * height <= MAX_ROWS and columns % (2 * LANES) == 0 else 1
    panel = inner * LANES * ITEM_BYTES[kind]
    step = (LINE_BYTES + passes - 1) // passes
    for p in range(0, columns // LANES, width):
        for r in range(0, rows, height):
            corner = c + 4 * (r * columns + p * LANES)
            operands = (corner, 4 * columns, a + 4 * r * inner, 4 * inner, b + p * panel, panel)
            fetch = (streams, ahead, step)
            matmul(kind, add, (min(height, rows - r), width, depth), operands, fetch)
            ahead += width * panel * step // (LINE_BYTES * STREAMS)


@inlined
def _route(launch: Any, piece: Any, head: int, begin: int, item_bytes: int) -> Any:
    """How to walk a piece's KV from token `begin`: in `STREAMS` equal stretches side by side.

    Memory is fastest when read in several streams, and the softmax takes tiles in any order.
    """
    stretch = (piece[END] - begin + STREAMS * TILE - 1) // (STREAMS * TILE) * TILE
    blocks = launch.table + 4 * piece[REQUEST] * launch.table_stride
    base, token_bytes = launch.cache + head * launch.head_bytes, 2 * launch.head_size * item_bytes
    return stretch, blocks, base, token_bytes, (piece[END] - 1) // TILE * TILE


@inlined
def _tile(launch: Any, route: Any, first: int, stream: int) -> int:
    stretch, blocks, base, token_bytes, last = route
    block, offset = divmod(min(first + stream * stretch, last), launch.block_size)
    return base + ints(blocks)[block] * launch.block_bytes + offset * token_bytes


@inlined
def _round(launch: Any, route: Any, first: int) -> Any:
    """The address of one tile in each stretch."""
    return (
        _tile(launch, route, first, 0),
        _tile(launch, route, first, 1),
        _tile(launch, route, first, 2),
        _tile(launch, route, first, 3),
    )


@inlined
def _job(launch: Any, job: int) -> Any:
    """A job is one KV head of one piece."""
    index, head = divmod(job, launch.num_kv_heads)
    return ints(launch.pieces + 4 * (PART + 1) * index), head


@expanded
def _attend(kind: Any, launch: Any, piece: Any, head: int, scratch: Any, queue: int) -> int:
    """Each round fetches the next. The last takes the next job, fetches for it and returns it."""
    query, out, scores, _, _ = scratch
    head_size = launch.head_size
    rows = piece[COUNT] * launch.group
    earliest, latest = 1 << 31, 0
    for i in range(piece[FIRST], piece[FIRST] + piece[COUNT]):
        position = ints(launch.queries)[4 * i + POSITION]
        earliest, latest = min(earliest, position), max(latest, position)
    begin, end = np.int64(piece[BEGIN]), np.int64(piece[END])
    if launch.window:
        begin = max(begin, (earliest + 1 - launch.window) // TILE * TILE)
    if begin >= end:
        return fetch_add(queue)

    item = ITEM_BYTES[kind]
    route = _route(launch, piece, head, begin, item)
    stretch, following, job = route[0], _round(launch, route, begin), 0
    for first in range(begin, begin + stretch, TILE):
        tiles = following
        if first + TILE < begin + stretch:
            following = _round(launch, route, first + TILE)
        else:
            job = fetch_add(queue)
            coming, its_head = _job(launch, job)
            if job < launch.num_pieces * launch.num_kv_heads and coming[BEGIN] < coming[END]:
                its_route = _route(launch, coming, its_head, coming[BEGIN], item)
                following = _round(launch, its_route, coming[BEGIN])
        for stream in range(STREAMS):
            start = first + stream * stretch
            if start >= end:
                break
            keys, half = tiles[stream], TILE * launch.head_size * item
            ahead = 2 * half * stream // STREAMS
            sizes = (rows, TILE, head_size, head_size)
            _product(kind, False, (scores, query, keys), sizes, following, ahead)
            masked = start + TILE > earliest + 1 or 0 < launch.window <= latest - start
            if masked or launch.soft_cap or launch.slopes:
                _adjust(launch, piece, head, start, scores)
            _weigh(rows, head_size, scratch)
            # What lies past the end may be anything, NaN included.
            sizes = (rows, head_size, TILE, min(TILE, end - start))
            _product(
                kind, True, (out, scores, keys + half), sizes, following, ahead + half // STREAMS
            )
    return job


@inlined
def _part(launch: Any, slot: int, query_head: int) -> Any:
    """A stored part: the unnormalised output, then its top score and its sum of weights."""
    index = slot * launch.num_kv_heads * launch.group + query_head
    return floats(launch.parts + 4 * index * (launch.head_size + 2))


@inlined
def _finish(launch: Any, piece: Any, head: int, scratch: Any) -> None:
    _, outs, _, sums, tops = scratch
    size, group = launch.head_size, launch.group
    for i in range(piece[COUNT]):
        query = ints(launch.queries + 16 * (piece[FIRST] + i))
        num_parts = query[NUM_PARTS]
        for r in range(i * group, (i + 1) * group):
            for j in range(1, LANES):
                floats(sums)[r * LANES] += floats(sums)[r * LANES + j]
            if num_parts > 1:
                part = _part(launch, query[SLOT] + piece[PART], (head - i) * group + r)
                for d in range(size):
                    part[d] = floats(outs)[r * size + d]
                part[size], part[size + 1] = floats(tops)[r], floats(sums)[r * LANES]
        if num_parts > 1:
            arrivals = launch.arrivals + 8 * ((piece[FIRST] + i) * launch.num_kv_heads + head)
            if fetch_add(arrivals) < num_parts - 1:
                continue
            longs(arrivals)[0] = 0  # ready for the next layer

        for g in range(group):
            r, query_head = i * group + g, head * group + g
            out, top, total = floats(outs + 4 * r * size), floats(tops)[r], floats(sums)[r * LANES]
            if num_parts > 1:
                # Always in the parts' order, so the result is the same whichever came last.
                total = np.float32(0)
                for d in range(size):
                    out[d] = 0
                for slot in range(query[SLOT], query[SLOT] + num_parts):
                    top = max(top, _part(launch, slot, query_head)[size])
                for slot in range(query[SLOT], query[SLOT] + num_parts):
                    part = _part(launch, slot, query_head)
                    weight = np.exp2(part[size] - top)
                    total += weight * part[size + 1]
                    for d in range(size):
                        out[d] += weight * part[d]
            if launch.sinks:
                total += np.exp2(floats(launch.sinks)[query_head] * np.float32(_LOG2_E) - top)
            inverse = np.float32(1) / total if total else np.float32(0)
            result = floats(launch.out + 4 * (query[TOKEN] * launch.out_stride + query_head * size))
            for d in range(size):
                result[d] = out[d] * inverse


@functools.cache
def kernel(kind: int) -> Any:
    """The C function `void work(LAUNCH *)` for a cache of type `kind`. Every thread calls it."""

    def work(address: int) -> None:
        launch = _launch_at(address)
        scratch = _scratch(launch, fetch_add(address + 8))
        job = fetch_add(address)
        while job < launch.num_pieces * launch.num_kv_heads:
            piece, head = _job(launch, job)
            _begin(launch, piece, head, scratch)
            job = _attend(kind, launch, piece, head, scratch, address)
            _finish(launch, piece, head, scratch)

    return compiled(work, numba.void(numba.int64), variant=kind)

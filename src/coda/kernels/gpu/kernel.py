"""Length-balanced paged decode attention in Triton.

All decoding requests' KV is laid end to end and cut into equal stretches, one for each program. A
stretch may hold the end of one request, several whole ones and the start of another. The last
program to finish a part of a request merges its parts by log-sum-exp.

Each program works out its stretch from the lengths in device memory. There is no plan to build or
to go stale, and the grid depends on the device alone, so a CUDA graph replays with any lengths.
"""

# Triton reads annotations as types of its own, so only constants have one.
# mypy: allow-untyped-defs

import triton
import triton.language as tl

_NO_SCORE = tl.constexpr(-1e30)  # finite, so that an empty part weighs zero and is no NaN
# The interpreter's products of bfloat16 are wrong.
_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def _dot(a, b):
    if _INTERPRETED:
        a, b = a.to(tl.float32), b.to(tl.float32)
    return tl.dot(a, b)


@triton.jit
def _attend(
    query,
    cache,
    blocks,
    begin,
    end,
    scale,
    block_stride,
    token_stride,
    BLOCK_SIZE: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    TILE: tl.constexpr,
):
    """Online softmax over tokens `[begin, end)`: unnormalised output, top score, sum of weights."""
    dims = tl.arange(0, query.shape[1])[None, :]
    out = tl.zeros(query.shape, tl.float32)
    top = tl.full([query.shape[0]], _NO_SCORE, tl.float32)
    total = tl.zeros([query.shape[0]], tl.float32)
    for start in range(begin, end, TILE):
        positions = start + tl.arange(0, TILE)
        seen = positions < end
        block = tl.load(blocks + positions // BLOCK_SIZE, seen, 0).to(tl.int64)
        tokens = cache + block * block_stride + (positions % BLOCK_SIZE).to(tl.int64) * token_stride
        mask = seen[:, None] & (dims < HEAD_SIZE)
        keys = tl.load(tokens[:, None] + dims, mask, 0.0)
        values = tl.load(tokens[:, None] + HEAD_SIZE + dims, mask, 0.0)
        scores = tl.where(seen[None, :], _dot(query, tl.trans(keys)) * scale, float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        decay, weights = tl.exp2(top - new_top), tl.exp2(scores - new_top[:, None])
        out = out * decay[:, None] + _dot(weights.to(values.dtype), values)
        total = total * decay + tl.sum(weights, 1)
        top = new_top
    return out, top, total


@triton.jit
def _merge(
    parts,
    stats,
    first_slot,
    first,
    last,
    GROUP: tl.constexpr,
    HEADS: tl.constexpr,
    DIMS: tl.constexpr,
    CHUNK: tl.constexpr,
):
    """Combine the parts that programs `first` to `last` stored, `CHUNK` at a time."""
    heads = tl.arange(0, HEADS)[None, :]
    out = tl.zeros([HEADS, DIMS], tl.float32)
    top = tl.full([HEADS], _NO_SCORE, tl.float32)
    total = tl.zeros([HEADS], tl.float32)
    for start in range(first, last + 1, CHUNK):
        programs = start + tl.arange(0, CHUNK)[:, None]
        at = tl.where(programs == first, first_slot, 2 * programs) * GROUP + heads
        mask = (programs <= last) & (heads < GROUP)
        # Other multiprocessors wrote these, so read past this one's L1 cache.
        tops = tl.load(stats + 2 * at, mask, _NO_SCORE, cache_modifier=".cg")
        totals = tl.load(stats + 2 * at + 1, mask, 0.0, cache_modifier=".cg")
        cells = parts + at[:, :, None] * DIMS + tl.arange(0, DIMS)[None, None, :]
        outs = tl.load(cells, mask[:, :, None], 0.0, cache_modifier=".cg")
        new_top = tl.maximum(top, tl.max(tops, 0))
        decay, weights = tl.exp2(top - new_top), tl.exp2(tops - new_top[None, :])
        out = out * decay[:, None] + tl.sum(outs * weights[:, :, None], 0)
        total = total * decay + tl.sum(totals * weights, 0)
        top = new_top
    return out, total


@triton.jit
def _store(target, out, total, GROUP: tl.constexpr, HEAD_SIZE: tl.constexpr):
    heads, dims = tl.arange(0, out.shape[0])[:, None], tl.arange(0, out.shape[1])[None, :]
    result = out / tl.where(total == 0, 1.0, total)[:, None]
    mask = (heads < GROUP) & (dims < HEAD_SIZE)
    tl.store(target + heads * HEAD_SIZE + dims, result.to(target.dtype.element_ty), mask)


@triton.jit(
    do_not_specialize=["num_rows", "splits"],
    do_not_specialize_on_alignment=["starts", "lengths", "table"],
)
def decode(
    query,
    cache,
    output,
    starts,
    lengths,
    table,
    parts,
    stats,
    arrivals,
    num_rows,
    splits,
    scale,
    query_stride,
    output_stride,
    table_stride,
    block_stride,
    head_stride,
    token_stride,
    GROUP: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    MAX_ROWS: tl.constexpr,
    HEADS: tl.constexpr,
    DOT_HEADS: tl.constexpr,
    DIMS: tl.constexpr,
    TILE: tl.constexpr,
    CHUNK: tl.constexpr,
):
    # Neighbouring programs take the KV heads of one stretch, which are neighbours in memory.
    head, program, num_programs = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    parts += head * 2 * num_programs * GROUP * DIMS
    stats += head * 2 * num_programs * GROUP * 2
    cache += head.to(tl.int64) * head_stride

    # Work is counted in units: a tile when balanced, else one of a request's `splits`.
    rows = tl.arange(0, MAX_ROWS)
    live = rows < num_rows
    decoding = tl.load(starts + rows + 1, live, 0) - tl.load(starts + rows, live, 0) == 1
    tiles = tl.maximum(tl.cdiv(tl.load(lengths + rows, live, 0), TILE), 1)
    units = tl.where(decoding, tl.where(splits > 0, splits, tiles), 0)
    ends = tl.cumsum(units, 0)
    num_units = tl.sum(units, 0)
    share = tl.maximum(tl.cdiv(num_units, num_programs), 1)
    unit = program * share
    stop = tl.minimum(unit + share, num_units)

    heads, dims = tl.arange(0, DOT_HEADS), tl.arange(0, DIMS)[None, :]
    while unit < stop:
        row = tl.sum((ends <= unit).to(tl.int32), 0)
        row_end = tl.sum(tl.where(rows == row, ends, 0), 0)
        length, token = tl.load(lengths + row), tl.load(starts + row).to(tl.int64)
        row_units = tl.where(splits > 0, splits, tl.maximum(tl.cdiv(length, TILE), 1))
        row_start, until = row_end - row_units, tl.minimum(row_end, stop)
        unit_tokens = tl.cdiv(length, row_units * TILE) * TILE

        source = query + token * query_stride + (head * GROUP + heads[:, None]) * HEAD_SIZE + dims
        out, top, total = _attend(
            tl.load(source, (heads[:, None] < GROUP) & (dims < HEAD_SIZE), 0.0),
            cache,
            table + row.to(tl.int64) * table_stride,
            (unit - row_start) * unit_tokens,
            tl.minimum((until - row_start) * unit_tokens, length),
            scale,
            block_stride,
            token_stride,
            BLOCK_SIZE,
            HEAD_SIZE,
            TILE,
        )

        target = output + token * output_stride + head * GROUP * HEAD_SIZE
        first, last = row_start // share, (row_end - 1) // share
        if first == last:
            _store(target, out, total, GROUP, HEAD_SIZE)
        else:
            # A program has two slots: for the part that opens its stretch, and for its last.
            first_slot = 2 * first + (row_start > first * share).to(tl.int32)
            at = tl.where(program == first, first_slot, 2 * program) * GROUP + heads
            tl.store(parts + at[:, None] * DIMS + dims, out, heads[:, None] < GROUP)
            tl.store(stats + 2 * at, top, heads < GROUP)
            tl.store(stats + 2 * at + 1, total, heads < GROUP)
            tl.debug_barrier()  # every thread's stores come before the one thread's release
            counter = arrivals + head * MAX_ROWS + row
            if tl.atomic_add(counter, 1, sem="acq_rel") == last - first:
                tl.store(counter, 0)  # ready for the next launch
                merged, weight = _merge(
                    parts, stats, first_slot, first, last, GROUP, HEADS, DIMS, CHUNK
                )
                _store(target, merged, weight, GROUP, HEAD_SIZE)
        unit = until

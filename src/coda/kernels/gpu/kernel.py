"""Length-balanced paged attention for decoding requests and their drafts, in Triton.

The grid depends on the device alone, and the work comes from the plan in device memory (see
`plan.py`), so a CUDA graph replays the launch with any lengths. For each KV head, the first half
of the programs attend: each takes its stretch of every phase, and stores a part for each span that
the stretch touches. The second half wait for them, and merge each token's parts by log-sum-exp.

That wait relies on the GPU starting programs in the order of their indices, as CUB's scans do.

A row of a product is one query head of one token. Scores are kept in base 2.
"""

# Triton reads annotations as types of its own, so only constants have one.
# mypy: allow-untyped-defs, disable-error-code="assignment"

import triton
import triton.language as tl

from coda.kernels.gpu import plan

_NO_SCORE = tl.constexpr(-1e30)  # finite, so that an empty part weighs zero and is no NaN
# The interpreter's products of bfloat16 are wrong.
_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def _dot(a, b, total=None):
    if _INTERPRETED:
        a, b = a.to(tl.float32), b.to(tl.float32)
    return tl.dot(a, b, total)


@triton.jit
def _load(rows, is_row, columns, HEAD_SIZE: tl.constexpr, HAS_FP8: tl.constexpr):
    """Some columns of some heads. FP8 (E4M3) comes as bytes, and becomes float16 without loss."""
    x = tl.load(rows[:, None] + columns, is_row[:, None] & (columns < HEAD_SIZE), 0)
    if x.dtype == tl.int8:
        if HAS_FP8:
            x = x.to(tl.float8e4nv, bitcast=True).to(tl.float16)
        else:  # Moved into a float16's fields, an E4M3 reads as a 256th of its value.
            bits = (x.to(tl.int16) << 7) & ~0x4000
            x = bits.to(tl.float16, bitcast=True) * 256.0
    return x


@triton.jit
def _attend(
    query,
    limits,
    source,
    begin,
    end,
    scale,
    BLOCK_SIZE: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    TILE: tl.constexpr,
    STRIP: tl.constexpr,
    HAS_FP8: tl.constexpr,
):
    """Online softmax over tokens `[begin, end)`, of which each row sees those below its limit.

    Returns the unnormalised output in strips of `STRIP` columns, the top score, and the sum of
    weights.
    """
    cache, blocks, block_stride, token_stride = source
    NUM_STRIPS: tl.constexpr = query.shape[1] // STRIP
    dims = tl.arange(0, query.shape[1])[None, :]
    outs = ()
    for _ in tl.static_range(NUM_STRIPS):
        outs += (tl.zeros([query.shape[0], STRIP], tl.float32),)
    top = tl.full([query.shape[0]], _NO_SCORE, tl.float32)
    total = tl.zeros([query.shape[0]], tl.float32)
    for start in range(begin, end, TILE):
        positions = start + tl.arange(0, TILE)
        is_there = positions < end
        block = tl.load(blocks + positions // BLOCK_SIZE, is_there, 0).to(tl.int64)
        tokens = cache + block * block_stride + (positions % BLOCK_SIZE) * token_stride
        keys = _load(tokens, is_there, dims, HEAD_SIZE, HAS_FP8)
        is_seen = tl.arange(0, TILE)[None, :] < (limits - start)[:, None]
        scores = tl.where(is_seen, _dot(query, tl.trans(keys)), float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, 1) * scale)
        decay, weights = tl.exp2(top - new_top), tl.exp2(scores * scale - new_top[:, None])
        updated = ()
        for strip in tl.static_range(NUM_STRIPS):
            columns = strip * STRIP + tl.arange(0, STRIP)[None, :]
            values = _load(tokens + HEAD_SIZE, is_there, columns, HEAD_SIZE, HAS_FP8)
            updated += (_dot(weights.to(values.dtype), values, outs[strip] * decay[:, None]),)
        total = total * decay + tl.sum(weights, 1)
        outs, top = updated, new_top
    return outs, top, total


@triton.jit
def _slot(phase, program, token, phase_rows, GROUP: tl.constexpr, ROWS: tl.constexpr):
    """Where a program stores its part of a token's first query head.

    Along a phase, each part has a later program or later tokens than the last, so none overlap.
    """
    return phase * phase_rows + program * ROWS + token * GROUP


@triton.jit
def _attend_phase(
    phase,
    layout,
    queries,
    source,
    workspace,
    scale,
    HEIGHT: tl.constexpr,
    STRIP: tl.constexpr,
    ROWS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    DIMS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    TILE: tl.constexpr,
    MAX_BANDS: tl.constexpr,
    HAS_FP8: tl.constexpr,
):
    """Compute this program's stretch of a phase whose spans have up to `HEIGHT` rows."""
    spans, ends, totals, tokens = layout
    query, query_stride, query_head_stride = queries
    cache, table, table_stride, block_stride, token_stride = source
    parts, stats, phase_rows = workspace
    program, rows, dims = tl.program_id(1), tl.arange(0, HEIGHT), tl.arange(0, DIMS)[None, :]
    ends += phase * MAX_BANDS
    share = tl.load(totals + phase)
    unit = program * share
    stop = unit + share
    bands = tl.arange(0, MAX_BANDS)
    opening, closing = tl.load(ends + bands - 1, bands > 0, 0), tl.load(ends + bands)
    is_mine = tl.maximum(opening, unit) < tl.minimum(closing, stop)
    # What is hoisted out of the outer loops holds registers that the inner one needs.
    for _ in tl.range(tl.sum(is_mine.to(tl.int32), 0), disable_licm=True):
        index = tl.sum((tl.load(ends + bands) <= unit).to(tl.int32), 0)
        span = spans + (phase * MAX_BANDS + index) * plan.SPAN_COLUMNS
        until = tl.minimum(tl.load(ends + index), stop)
        first_tile, origin = tl.load(span + plan.START) + 1, tl.load(span + plan.BEGIN)
        begin = origin + tl.maximum(unit - first_tile, 0) * TILE
        end = tl.minimum(origin + (until - first_tile) * TILE, tl.load(span + plan.END))

        first, is_row = tl.load(span + plan.FIRST), rows < tl.load(span + plan.COUNT) * GROUP
        entries = tokens + (first + rows // GROUP) * plan.TOKEN_COLUMNS
        limits = tl.minimum(tl.load(entries + plan.POSITION, is_row, -1) + 1, end)
        heads = tl.load(entries + plan.TOKEN, is_row, 0) * query_stride
        heads += rows % GROUP * query_head_stride
        packed = _load(query + heads, is_row, dims, HEAD_SIZE, HAS_FP8)
        if cache.dtype.element_ty == tl.int8:
            packed = packed.to(tl.float16)
        blocks = table + tl.load(span + plan.ROW).to(tl.int64) * table_stride
        kv = (cache, blocks, block_stride, token_stride)
        outs, top, total = _attend(
            packed, limits, kv, begin, end, scale, BLOCK_SIZE, HEAD_SIZE, TILE, STRIP, HAS_FP8
        )

        at = _slot(phase, program, first, phase_rows, GROUP, ROWS) + rows
        for strip in tl.static_range(DIMS // STRIP):
            columns = strip * STRIP + tl.arange(0, STRIP)[None, :]
            tl.store(parts + at[:, None] * DIMS + columns, outs[strip], is_row[:, None])
        tl.store(stats + 2 * at, top, is_row)
        tl.store(stats + 2 * at + 1, total, is_row)
        unit = until


@triton.jit
def _merge(
    token,
    layout,
    workspace,
    ROWS: tl.constexpr,
    GROUP: tl.constexpr,
    HEADS: tl.constexpr,
    DIMS: tl.constexpr,
    MAX_BANDS: tl.constexpr,
    CHUNK: tl.constexpr,
):
    """A token's output, from the parts of its own span and of its family's, `CHUNK` at a time."""
    spans, _, _, tokens = layout
    parts, stats, phase_rows = workspace
    own = tl.load(tokens + token * plan.TOKEN_COLUMNS + plan.OWN_SPAN)
    shared = tl.load(tokens + token * plan.TOKEN_COLUMNS + plan.SHARED_SPAN)
    own_span, shared_span = spans + own * plan.SPAN_COLUMNS, spans + shared * plan.SPAN_COLUMNS
    num_own, own_program = tl.load(own_span + plan.NUM_PARTS), tl.load(own_span + plan.PROGRAM)
    num_parts = num_own + tl.load(shared_span + plan.NUM_PARTS, shared >= 0, 0)
    shared_program = tl.load(shared_span + plan.PROGRAM, shared >= 0, 0)

    heads = tl.arange(0, HEADS)[None, :]
    out = tl.zeros([HEADS, DIMS], tl.float32)
    top = tl.full([HEADS], _NO_SCORE, tl.float32)
    total = tl.zeros([HEADS], tl.float32)
    for start in range(0, num_parts, CHUNK):
        part = start + tl.arange(0, CHUNK)[:, None]
        phase = tl.where(part < num_own, own // MAX_BANDS, plan.SHARED)
        program = part + tl.where(part < num_own, own_program, shared_program - num_own)
        at = _slot(phase, program, token, phase_rows, GROUP, ROWS) + heads
        mask = (part < num_parts) & (heads < GROUP)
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
    return out / tl.where(total == 0, 1.0, total)[:, None]


@triton.jit
def _scale_of(scales, stride):
    """This KV head's scale, or 1 if there are none."""
    return 1.0 if scales is None else tl.load(scales + tl.program_id(0) * stride)


@triton.jit(
    do_not_specialize=["table_stride", "phase_rows"], do_not_specialize_on_alignment=["table"]
)
def decode(
    query,
    cache,
    output,
    table,
    spans,
    ends,
    totals,
    tokens,
    parts,
    stats,
    arrivals,
    query_scales,
    key_scales,
    value_scales,
    query_scale_stride,
    key_scale_stride,
    value_scale_stride,
    scale,
    phase_rows,
    query_stride,
    query_head_stride,
    output_stride,
    table_stride,
    block_stride,
    head_stride,
    token_stride,
    ROWS: tl.constexpr,
    NARROW_ROWS: tl.constexpr,
    STRIP: tl.constexpr,
    GROUP: tl.constexpr,
    HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    DIMS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    TILE: tl.constexpr,
    MAX_BANDS: tl.constexpr,
    CHUNK: tl.constexpr,
    HAS_FP8: tl.constexpr,
):
    # Neighbouring programs take the KV heads of one stretch, which are neighbours in memory.
    head, program, num_programs = tl.program_id(0), tl.program_id(1), tl.num_programs(1) // 2
    head_rows = (head * plan.NUM_PHASES * phase_rows).to(tl.int64)
    workspace = (parts + head_rows * DIMS, stats + head_rows * 2, phase_rows)
    layout = (spans, ends, totals, tokens)
    if program < num_programs:
        queries = (query + head * GROUP * query_head_stride, query_stride, query_head_stride)
        cache += head.to(tl.int64) * head_stride
        source = (cache, table, table_stride, block_stride, token_stride)
        scale *= _scale_of(query_scales, query_scale_stride)
        scale *= _scale_of(key_scales, key_scale_stride)
        # fmt: off
        for phase in tl.range(plan.NARROW, disable_licm=True):
            _attend_phase(
                phase, layout, queries, source, workspace, scale,
                ROWS, STRIP, ROWS, GROUP, HEAD_SIZE, DIMS, BLOCK_SIZE, TILE, MAX_BANDS, HAS_FP8,
            )
        _attend_phase(
            plan.NARROW, layout, queries, source, workspace, scale,
            NARROW_ROWS, DIMS, ROWS, GROUP, HEAD_SIZE, DIMS, BLOCK_SIZE, TILE, MAX_BANDS, HAS_FP8,
        )
        # fmt: on
        tl.debug_barrier()  # Every thread's stores come before the one thread's release.
        tl.atomic_add(arrivals + head, 1, sem="release")
    else:
        num_tokens = tl.load(totals + plan.NUM_TOKENS)
        value_scale = _scale_of(value_scales, value_scale_stride)
        while tl.atomic_add(arrivals + head, 0, sem="acquire") < num_programs:
            pass
        tl.debug_barrier()  # Every thread's loads come after the one thread's acquire.
        heads, dims = tl.arange(0, HEADS)[:, None], tl.arange(0, DIMS)[None, :]
        for token in range(program - num_programs, num_tokens, num_programs):
            out = _merge(token, layout, workspace, ROWS, GROUP, HEADS, DIMS, MAX_BANDS, CHUNK)
            at = tl.load(tokens + token * plan.TOKEN_COLUMNS + plan.TOKEN) * output_stride
            target = output + at + (head * GROUP + heads) * HEAD_SIZE + dims
            result = (out * value_scale).to(output.dtype.element_ty)
            tl.store(target, result, (heads < GROUP) & (dims < HEAD_SIZE))
        if tl.atomic_add(arrivals + head, 1, sem="relaxed") == 2 * num_programs - 1:
            tl.store(arrivals + head, 0)  # The last to leave readies it for the next launch.

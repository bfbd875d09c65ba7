"""Plans a step on the device, from the lengths and block tables that only the device knows.

A **band** is a decoding request's query tokens, or as many of them as a program multiplies at
once. `sort_bands` puts the bands that share a prefix next to each other, and such neighbours form
a **family**. `lay_out` then writes the **spans**: some query tokens, and a range of KV that they
all attend to. Each token lies in a span over its own KV, and may lie in one over its family's.

The spans fall into three **phases**, within each of which every tile of KV costs the same. Each
program takes an equal stretch of each phase, so the load is even whatever those costs are.
"""

# Triton reads annotations as types of its own, so only constants have one.
# mypy: allow-untyped-defs

import triton
import triton.language as tl

SHARED, WIDE, NARROW, NUM_PHASES = (tl.constexpr(i) for i in range(4))
"""The phases: families' prefixes, then the own KV of bands with many query heads and with few."""
# A span's columns. Its tokens are `tokens[FIRST : FIRST + COUNT]`. `START` is its first unit of
# work within its phase. `NUM_PARTS` programs, from `PROGRAM` on, each compute a part of it.
ROW, FIRST, COUNT, BEGIN, END, START, PROGRAM, NUM_PARTS, SPAN_COLUMNS = (
    tl.constexpr(i) for i in range(9)
)
# A token's columns: its place in the query and in its context, and its two spans (or -1).
TOKEN, POSITION, OWN_SPAN, SHARED_SPAN, TOKEN_COLUMNS = (tl.constexpr(i) for i in range(5))
NUM_TOKENS = NUM_PHASES
"""`totals` holds each program's number of units in each phase, and then the number of tokens."""
_NUM_PROBES = tl.constexpr(8)
_SCAN_BLOCKS = tl.constexpr(1024)
_NEVER = tl.constexpr(1 << 30)


@triton.jit
def _bands(starts, lengths, band, is_live, MAX_QUERY: tl.constexpr, BAND: tl.constexpr):
    """Each band's request, its first token, its number of tokens, and the context before them."""
    PER_ROW: tl.constexpr = (MAX_QUERY + BAND - 1) // BAND
    row, skipped = band // PER_ROW, band % PER_ROW * BAND
    start = tl.load(starts + row, is_live, 0)
    query_len = tl.load(starts + row + 1, is_live, 0) - start
    count = tl.where(query_len <= MAX_QUERY, tl.minimum(query_len - skipped, BAND), 0)
    context = tl.load(lengths + row, is_live, 0) - query_len + skipped
    return row, start + skipped, tl.maximum(count, 0), tl.where(count > 0, context, 0)


@triton.jit
def _probe(blocks, context, depth, BLOCK_SIZE: tl.constexpr):
    """The block that holds the last of the first `depth` tokens, or -1 unless it is full."""
    index = (depth - 1) // BLOCK_SIZE
    return tl.load(blocks + index, index < context // BLOCK_SIZE, -1)


@triton.jit
def _at(values, is_here):
    return tl.sum(tl.where(is_here, values, 0), 0)


@triton.jit(
    do_not_specialize=["num_bands", "table_stride"],
    do_not_specialize_on_alignment=["starts", "lengths", "table"],
)
def sort_bands(
    starts,
    lengths,
    table,
    order,
    links,
    num_bands,
    table_stride,
    MAX_BANDS: tl.constexpr,
    MAX_QUERY: tl.constexpr,
    BAND: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    MIN_SHARED: tl.constexpr,
):
    """A program finds one band's rank, and its link: the tokens it shares with the band before.

    The order is that of the blocks at depths that double. It is only a guess at who shares most.
    The link is exact, since it compares every block.
    """
    band, bands = tl.program_id(0), tl.arange(0, MAX_BANDS)
    is_live, is_me = bands < num_bands, bands == band
    rows, _, _, contexts = _bands(starts, lengths, bands, is_live, MAX_QUERY, BAND)
    blocks = table + rows.to(tl.int64) * table_stride

    is_before, is_tied = bands < 0, is_live
    for probe in tl.static_range(_NUM_PROBES):
        keys = _probe(blocks, contexts, MIN_SHARED << probe, BLOCK_SIZE)
        key = _at(keys, is_me)
        is_before |= is_tied & (keys < key)
        is_tied &= keys == key
    is_before |= is_tied & (bands < band)
    is_last = is_before
    for probe in tl.static_range(_NUM_PROBES):
        keys = _probe(blocks, contexts, MIN_SHARED << probe, BLOCK_SIZE)
        is_last &= keys == tl.max(tl.where(is_last, keys, -1), 0)
    is_previous = bands == tl.max(tl.where(is_last, bands, -1), 0)

    mine = table + _at(rows, is_me).to(tl.int64) * table_stride
    theirs = table + _at(rows, is_previous).to(tl.int64) * table_stride
    common = tl.maximum(tl.minimum(_at(contexts, is_me), _at(contexts, is_previous)), 0)
    common //= BLOCK_SIZE
    scanned = 0
    while scanned < common:
        at = scanned + tl.arange(0, _SCAN_BLOCKS)
        differs = tl.load(mine + at, at < common, 0) != tl.load(theirs + at, at < common, 0)
        common = tl.min(tl.where(differs, at, common), 0)
        scanned += _SCAN_BLOCKS
    rank = tl.sum(is_before.to(tl.int32), 0)
    tl.store(order + rank, band)
    tl.store(links + rank, common * BLOCK_SIZE)


@triton.jit
def _write_phase(plan, phase, row, first, count, begin, end, num_programs, TILE: tl.constexpr):
    """Work is counted in units: one for each tile, and one for starting on a span."""
    spans, ends, totals = plan
    index = phase * row.shape[0] + tl.arange(0, row.shape[0])
    units = tl.where(count > 0, 1 + tl.cdiv(tl.maximum(end - begin, 0), TILE), 0)
    until = tl.cumsum(units, 0)
    share = tl.maximum(tl.cdiv(tl.sum(units, 0), num_programs), 2)
    program = (until - units) // share
    span = spans + index * SPAN_COLUMNS
    tl.store(span + ROW, row)
    tl.store(span + FIRST, first)
    tl.store(span + COUNT, count)
    tl.store(span + BEGIN, begin)
    tl.store(span + END, end)
    tl.store(span + START, until - units)
    tl.store(span + PROGRAM, program)
    tl.store(span + NUM_PARTS, tl.cdiv(until, share) - program)
    tl.store(ends + index, until)
    tl.store(totals + phase, share)


@triton.jit(
    do_not_specialize=["num_bands", "num_programs"],
    do_not_specialize_on_alignment=["starts", "lengths"],
)
def lay_out(
    starts,
    lengths,
    order,
    links,
    spans,
    ends,
    totals,
    tokens,
    num_bands,
    num_programs,
    MAX_BANDS: tl.constexpr,
    MAX_QUERY: tl.constexpr,
    BAND: tl.constexpr,
    NARROW_BAND: tl.constexpr,
    MIN_SHARED: tl.constexpr,
    TILE: tl.constexpr,
):
    """One program writes the whole plan. Each band has a span in each phase, which may be empty."""
    rank = tl.arange(0, MAX_BANDS)
    is_live = rank < num_bands
    band = tl.load(order + rank, is_live, 0)
    row, token, count, context = _bands(starts, lengths, band, is_live, MAX_QUERY, BAND)
    first = tl.cumsum(count, 0) - count

    # A family shares as much as its shortest link, so a link far shorter than the next is cut.
    link = tl.load(links + rank, is_live, 0)
    before = tl.load(links + rank - 1, is_live & (rank > 0), 0)
    after = tl.load(links + rank + 1, rank + 1 < num_bands, 0)
    is_linked = (link >= MIN_SHARED) & (2 * link >= tl.maximum(before, after))
    family = tl.cumsum(tl.where(is_linked, 0, 1), 0)
    is_kin = family[:, None] == family[None, :]
    shared = tl.min(tl.where(is_kin & is_linked[None, :], link[None, :], _NEVER), 1)
    shared = tl.where(shared == _NEVER, 0, shared)
    eldest = tl.min(tl.where(is_kin, rank[None, :], _NEVER), 1)
    kin_first = tl.min(tl.where(is_kin, first[None, :], _NEVER), 1)
    kin_count = tl.sum(tl.where(is_kin, count[None, :], 0), 1)

    # A family's tokens are packed into full spans, whichever requests they belong to.
    plan, packed = (spans, ends, totals), (rank - eldest) * BAND
    num_packed = tl.where(shared > 0, tl.minimum(kin_count - packed, BAND), 0)
    _write_phase(plan, SHARED, row, kin_first + packed, num_packed, 0, shared, num_programs, TILE)
    own = tl.where(count > NARROW_BAND, WIDE, NARROW)
    for phase in tl.static_range(WIDE, NUM_PHASES):
        num_own = tl.where(own == phase, count, 0)
        _write_phase(plan, phase, row, first, num_own, shared, context + count, num_programs, TILE)

    for i in range(tl.minimum(BAND, MAX_QUERY)):
        entry, is_token = tokens + (first + i) * TOKEN_COLUMNS, i < count
        with_family = SHARED * MAX_BANDS + eldest + (first + i - kin_first) // BAND
        tl.store(entry + TOKEN, token + i, is_token)
        tl.store(entry + POSITION, context + i, is_token)
        tl.store(entry + OWN_SPAN, own * MAX_BANDS + rank, is_token)
        tl.store(entry + SHARED_SPAN, tl.where(shared > 0, with_family, -1), is_token)
    tl.store(totals + NUM_TOKENS, tl.sum(count, 0))

"""Cutting a step's attention into pieces that threads take from a queue.

A piece is some query tokens against a range of one request's KV. A token whose context is cut
into several pieces has one part from each, and the parts are merged by log-sum-exp.
"""

from typing import Any

import numpy as np

from coda.kernels.cpu.native import compiled, inlined
from coda.kernels.cpu.simd import MAX_ROWS, TILE
from coda.kernels.geometry import MAX_DECODE_TOKENS

# A piece's columns. Its queries are `queries[FIRST : FIRST + COUNT]`.
REQUEST, FIRST, COUNT, BEGIN, END, PART = range(6)
# A query's columns. Its parts are kept at `SLOT` and after, unless it has only one.
TOKEN, POSITION, NUM_PARTS, SLOT = range(4)

_PIECE_ROWS = 16 * MAX_ROWS
"""Query heads in a piece: enough to hide reading the KV, few enough to stay in the L2 cache."""
_MIN_TOKENS = 512
_MIN_PART_TOKENS = 8 * TILE
"""Storing and merging a part costs about as much as a tile, however many rows it has."""
_BALANCED_PIECES_PER_THREAD = 64
_UNIFORM_PIECES_PER_THREAD = 4


@inlined
def _cdiv(a: int, b: int) -> int:
    return (a + b - 1) // b


@inlined
def piece_tokens(group: int) -> int:
    """The most query tokens in a piece. A token and all its drafts fit, to read their KV once."""
    return max(MAX_DECODE_TOKENS, _PIECE_ROWS // group)


@inlined
def _add_shared_spans(spans: Any, rows: Any, lengths: Any, table: Any, block_size: int) -> None:
    """Walk the tree of common prefixes, reordering `rows` so that each branch's are adjacent.

    The spans that it adds count their queries in requests, as positions in `rows`.
    """
    branches = [(0, len(rows), 0, 0)]
    while branches:
        low, high, block, begin = branches.pop()
        leader = rows[low]
        if high - low == 1:
            spans.append((leader, low, 1, begin, lengths[leader]))
            continue
        common = table.shape[1]
        for i in range(low, high):
            end, common = min(common, lengths[rows[i]] // block_size), block
            while common < end and table[rows[i], common] == table[leader, common]:
                common += 1
        if common * block_size - begin >= _MIN_TOKENS:
            spans.append((leader, low, high - low, begin, common * block_size))
            begin = common * block_size
        while low < high:
            leader, end = rows[low], low + 1
            if lengths[leader] // block_size > common:
                for i in range(end, high):
                    row = rows[i]
                    if (
                        lengths[row] // block_size > common
                        and table[row, common] == table[leader, common]
                    ):
                        rows[i], rows[end] = rows[end], row
                        end += 1
            branches.append((low, end, common, begin))
            low = end


@inlined
def _spans(rows: Any, starts: Any, lengths: Any, table: Any, sizes: Any, share: bool) -> Any:
    """The queries, and their spans: runs of queries, each with a range of KV that all attend to.

    A span is `(request, first query, queries, begin, end)`.
    """
    group, _, block_size, window, _ = sizes
    order = np.empty(len(rows), np.int64)  # the decoding requests, then the prefills
    num_decodes = num_prefills = 0
    for row in rows:
        count = starts[row + 1] - starts[row]
        if count < 0 or not 0 <= lengths[row] <= table.shape[1] * block_size:
            raise ValueError("A request's length is negative or exceeds its block table.")
        if 0 < count <= MAX_DECODE_TOKENS:
            order[num_decodes] = row
            num_decodes += 1
        else:
            num_prefills += 1
            order[len(rows) - num_prefills] = row

    spans = [(0, 0, 0, 0, 0) for _ in range(0)]
    if share and num_decodes and not window:
        _add_shared_spans(spans, order[:num_decodes], lengths, table, block_size)
    else:
        for i in range(num_decodes):
            spans.append((order[i], i, 1, 0, lengths[order[i]]))

    firsts = np.zeros(len(rows) + 1, np.int64)
    for i, row in enumerate(order):
        firsts[i + 1] = firsts[i] + starts[row + 1] - starts[row]
    queries = np.zeros((firsts[-1], 4), np.int32)
    for i, row in enumerate(order):
        count = firsts[i + 1] - firsts[i]
        for j in range(count):
            queries[firsts[i] + j, TOKEN] = starts[row] + j
            queries[firsts[i] + j, POSITION] = lengths[row] - count + j

    for i, (row, low, count, begin, end) in enumerate(spans):
        spans[i] = (row, firsts[low], firsts[low + count] - firsts[low], begin, end)
    width = piece_tokens(group)
    for i in range(num_decodes, len(rows)):
        for first in range(firsts[i], firsts[i + 1], width):
            count = min(width, firsts[i + 1] - first)
            end = max(0, queries[first + count - 1, POSITION] + 1)
            spans.append((order[i], first, count, 0, end))
    if window:
        for i, (row, first, count, _, end) in enumerate(spans):
            begin = max(0, queries[first, POSITION] + 1 - window) // TILE * TILE
            spans[i] = (row, first, count, begin, end)
    return queries, spans


@compiled
def cut(
    rows: Any, starts: Any, lengths: Any, table: Any, sizes: Any, balanced: bool, share: bool
) -> Any:
    """The pieces and the queries of requests `rows`, and how many slots their parts need."""
    group, num_kv_heads, _, _, num_threads = sizes
    queries, spans = _spans(rows, starts, lengths.astype(np.int64), table, sizes, share)

    # Below `MAX_ROWS` rows a token costs the time to read it; above, the arithmetic.
    total = 0
    for _, _, count, begin, end in spans:
        total += (end - begin) * max(count * group, MAX_ROWS)
    target = max(
        total * num_kv_heads // (num_threads * _BALANCED_PIECES_PER_THREAD),
        _MIN_TOKENS * max(group, MAX_ROWS),
    )
    splits = _cdiv(num_threads * _UNIFORM_PIECES_PER_THREAD, max(1, len(spans)) * num_kv_heads)

    # A span is cut along its KV into parts, and along its queries into bands that fit a piece.
    cuts = np.empty((len(spans), 2), np.int64)
    num_pieces = 0
    for i, (_, _, count, begin, end) in enumerate(spans):
        bands = _cdiv(count, piece_tokens(group))
        cost = (end - begin) * max(count * group, MAX_ROWS) // bands
        parts = _cdiv(cost, target) if balanced else splits
        cuts[i, 0], cuts[i, 1] = max(1, min(parts, _cdiv(end - begin, _MIN_PART_TOKENS))), bands
        num_pieces += cuts[i, 0] * bands

    pieces = np.empty((num_pieces, 6), np.int32)
    num_pieces = 0
    for i, (row, first, count, begin, end) in enumerate(spans):
        parts, bands, tiles = cuts[i, 0], cuts[i, 1], _cdiv(end - begin, TILE)
        for part in range(parts):
            for band in range(bands):
                piece = pieces[num_pieces]
                piece[REQUEST], piece[FIRST] = row, first + count * band // bands
                piece[COUNT] = first + count * (band + 1) // bands - piece[FIRST]
                piece[BEGIN] = begin + tiles * part // parts * TILE
                piece[END] = min(end, begin + tiles * (part + 1) // parts * TILE)
                # A span's queries came down one branch, so they have equally many parts so far.
                piece[PART] = queries[first, NUM_PARTS] + part
                num_pieces += 1
        for j in range(first, first + count):
            queries[j, NUM_PARTS] += parts
    num_slots = 0
    for i in range(len(queries)):
        if queries[i, NUM_PARTS] > 1:
            queries[i, SLOT] = num_slots
            num_slots += queries[i, NUM_PARTS]
    return pieces, queries, num_slots

"""Cutting a step's attention into pieces that threads take from a queue.

A piece is some query tokens against a range of one request's KV. A token whose context is cut
into several pieces has one part from each, and the parts are merged by log-sum-exp.
"""

from typing import Any

import numpy as np

from coda.kernels.cpu.native import compiled, inlined
from coda.kernels.cpu.simd import MAX_ROWS, TILE

# A piece's columns. Its queries are `queries[FIRST : FIRST + COUNT]`.
REQUEST, FIRST, COUNT, BEGIN, END, PART = range(6)
# A query's columns. Its parts are kept at `SLOT` and after, unless it has only one.
TOKEN, POSITION, NUM_PARTS, SLOT = range(4)

PIECE_ROWS = 16 * MAX_ROWS
"""Query heads in a piece: enough to hide reading the KV, few enough to stay in the L2 cache."""
_MIN_TOKENS = 512
_BALANCED_PIECES_PER_THREAD = 64
_UNIFORM_PIECES_PER_THREAD = 4


@inlined
def _cdiv(a: int, b: int) -> int:
    return (a + b - 1) // b


@inlined
def _add_spans(spans: Any, request: int, queries: Any, tokens: Any, width: int) -> None:
    for first in range(queries[0], queries[1], width):
        spans.append((request, first, min(width, queries[1] - first), tokens[0], tokens[1]))


@inlined
def _add_shared_spans(spans: Any, rows: Any, lengths: Any, table: Any, sizes: Any) -> None:
    """Walk the tree of common prefixes, reordering `rows` so that each branch's are adjacent."""
    block_size, width = sizes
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
            _add_spans(spans, leader, (low, high), (begin, common * block_size), width)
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


@compiled
def cut(
    rows: Any, starts: Any, lengths: Any, table: Any, sizes: Any, balanced: bool, share: bool
) -> Any:
    """The pieces and the queries of requests `rows`, and how many slots their parts need."""
    group, num_kv_heads, block_size, window, num_threads = sizes
    lengths = lengths.astype(np.int64)
    width = max(1, PIECE_ROWS // group)
    decodes = np.empty(len(rows), np.int64)
    num_decodes = num_queries = 0
    for row in rows:
        count = starts[row + 1] - starts[row]
        if count < 0 or not 0 <= lengths[row] <= table.shape[1] * block_size:
            raise ValueError("A request's length is negative or exceeds its block table.")
        num_queries += count
        if count == 1:
            decodes[num_decodes] = row
            num_decodes += 1

    spans = [(0, 0, 0, 0, 0) for _ in range(0)]
    if share and num_decodes and not window:
        _add_shared_spans(spans, decodes[:num_decodes], lengths, table, (block_size, width))
    else:
        for i in range(num_decodes):
            spans.append((decodes[i], i, 1, 0, lengths[decodes[i]]))
    queries = np.zeros((num_queries, 4), np.int32)
    for i in range(num_decodes):
        queries[i, TOKEN], queries[i, POSITION] = starts[decodes[i]], lengths[decodes[i]] - 1
    first = num_decodes
    for row in rows:
        count = starts[row + 1] - starts[row]
        if count > 1:
            for i in range(count):
                queries[first + i, TOKEN] = starts[row] + i
                queries[first + i, POSITION] = lengths[row] - count + i
            _add_spans(spans, row, (first, first + count), (0, lengths[row]), width)
            first += count

    # Below `MAX_ROWS` rows a token costs the time to read it; above, the arithmetic.
    total = 0
    for i, (row, first, count, begin, end) in enumerate(spans):
        if starts[row + 1] - starts[row] > 1:
            end = max(0, queries[first + count - 1, POSITION] + 1)
        if window:
            begin = max(0, queries[first, POSITION] + 1 - window) // TILE * TILE
        spans[i] = (row, first, count, begin, end)
        total += (end - begin) * max(count * group, MAX_ROWS)
    target = max(
        total * num_kv_heads // (num_threads * _BALANCED_PIECES_PER_THREAD),
        _MIN_TOKENS * max(group, MAX_ROWS),
    )
    splits = _cdiv(num_threads * _UNIFORM_PIECES_PER_THREAD, max(1, len(spans)) * num_kv_heads)

    pieces = np.empty((len(spans) * splits + total // target, 6), np.int32)
    num_pieces = 0
    for row, first, count, begin, end in spans:
        tiles = _cdiv(end - begin, TILE)
        cost = (end - begin) * max(count * group, MAX_ROWS)
        parts = max(1, min(tiles, _cdiv(cost, target) if balanced else splits))
        for part in range(parts):
            piece = pieces[num_pieces + part]
            piece[REQUEST], piece[FIRST], piece[COUNT] = row, first, count
            piece[BEGIN] = begin + tiles * part // parts * TILE
            piece[END] = min(end, begin + tiles * (part + 1) // parts * TILE)
            # A span's queries came down the same branch, so they have equally many parts so far.
            piece[PART] = queries[first, NUM_PARTS] + part
        num_pieces += parts
        for i in range(first, first + count):
            queries[i, NUM_PARTS] += parts
    num_slots = 0
    for i in range(num_queries):
        if queries[i, NUM_PARTS] > 1:
            queries[i, SLOT] = num_slots
            num_slots += queries[i, NUM_PARTS]
    return pieces[:num_pieces], queries, num_slots

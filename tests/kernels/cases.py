"""Steps of paged attention, hostile to a careless kernel, and their float64 answers."""

from dataclasses import dataclass

import numpy as np
import torch
from hypothesis import strategies as st

from coda.kernels.geometry import Geometry

TOLERANCE = {torch.float32: 2e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2}


@dataclass
class Case:
    """Blocks are shuffled. Every slot and block-table entry that no request owns leads to NaN."""

    geometry: Geometry
    starts: np.ndarray
    lengths: np.ndarray
    table: np.ndarray
    query: torch.Tensor
    keys: torch.Tensor  # [slots, kv heads, head size]
    values: torch.Tensor

    @property
    def scale(self):
        return self.geometry.head_size**-0.5

    def slots(self, row):
        size = self.geometry.block_size
        positions = np.arange(self.lengths[row])
        return torch.from_numpy(self.table[row, positions // size] * size + positions % size).long()

    def poisoned_output(self):
        return torch.full_like(self.query, torch.nan)

    def cpu_cache(self):
        from coda.kernels.cpu.cache import write_kv

        blocks = len(self.keys) // self.geometry.block_size
        cache = torch.empty(blocks, *self.geometry.block_shape, dtype=self.keys.dtype)
        write_kv(cache, self.keys, self.values, torch.arange(len(self.keys)))
        return cache

    def gpu_cache(self):
        """As vLLM's GPU backends hold it: logically head-major, token-major in memory."""
        pairs = torch.cat([self.keys, self.values], dim=-1)
        return pairs.unflatten(0, (-1, self.geometry.block_size)).transpose(1, 2)

    def expected(self, window=0, soft_cap=0.0, alibi_slopes=None, sinks=None):
        out = torch.zeros(self.query.shape, dtype=torch.float64)
        for row, length in enumerate(self.lengths):
            tokens = slice(self.starts[row], self.starts[row + 1])
            query = self.query[tokens].double()
            if length == 0 or len(query) == 0:
                continue
            keys, values = (
                t[self.slots(row)].double().repeat_interleave(self.geometry.group, dim=1)
                for t in (self.keys, self.values)
            )
            scores = torch.einsum("qhd,khd->hqk", query, keys) * self.scale
            behind = torch.arange(length - len(query), length)[:, None] - torch.arange(length)
            if soft_cap:
                scores = soft_cap * torch.tanh(scores / soft_cap)
            if alibi_slopes is not None:
                scores -= alibi_slopes[:, None, None] * behind
            scores.masked_fill_((behind < 0) | (behind >= (window or length)), -torch.inf)
            if sinks is not None:
                scores = torch.cat([scores, sinks[:, None, None].expand(-1, len(query), 1)], -1)
            out[tokens] = torch.einsum("hqk,khd->qhd", scores.softmax(-1)[..., :length], values)
        return out

    def check(self, out, **features):
        tolerance = TOLERANCE[self.query.dtype]
        expected = self.expected(**features)
        torch.testing.assert_close(out.cpu().double(), expected, atol=tolerance, rtol=tolerance)


def make_case(geometry, lengths, query_lens=None, dtype=torch.float32, shared=(), seed=0):
    """`shared` holds `(row, other, tokens)`: `row` begins with that many of `other`'s tokens."""
    rng, generator = np.random.default_rng(seed), torch.Generator().manual_seed(seed)
    size = geometry.block_size
    counts = [-(-length // size) for length in lengths]
    free = iter(1 + rng.permutation(sum(counts)))
    table = np.zeros((len(lengths), max(counts) + 1), np.int32)
    for row, count in enumerate(counts):
        table[row, :count] = [next(free) for _ in range(count)]
    for row, other, tokens in shared:
        count = min(tokens, lengths[row], lengths[other]) // size
        table[row, :count] = table[other, :count]
    starts = np.cumsum([0, *(query_lens or [1] * len(lengths))], dtype=np.int32)

    def random(*shape):
        return torch.randn(*shape, geometry.head_size, generator=generator).to(dtype)

    # A slice of a wider tensor, as the query is of the QKV projection.
    query = random(starts[-1], geometry.num_heads + 2)[:, : geometry.num_heads]
    keys, values = random(2, (sum(counts) + 1) * size, geometry.num_kv_heads)
    case = Case(geometry, starts, np.array(lengths, np.int32), table, query, keys, values)
    unused = torch.ones(len(keys), dtype=torch.bool)
    for row in range(len(lengths)):
        unused[case.slots(row)] = False
    keys[unused] = values[unused] = torch.nan
    return case


@st.composite
def decode_lengths(draw, block_size, longest, max_rows=8):
    """Length 1, the edges of blocks, padded rows, and at times one very long row among them."""
    edges = [blocks * block_size + extra for blocks in (1, 2) for extra in (-1, 0, 1)]
    length = st.sampled_from([0, 1, *edges]) | st.integers(1, longest // 8)
    lengths = draw(st.lists(length, min_size=1, max_size=max_rows))
    if draw(st.booleans()):
        lengths.insert(draw(st.integers(0, len(lengths))), draw(st.integers(longest // 2, longest)))
    return lengths

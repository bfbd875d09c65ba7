"""Where a context can resume, in a model with several KV cache groups or a sparse one.

The dense groups bound the answer, and are bisected. Below that bound the nearest checkpoint has to
be searched for, as vLLM does. A stretch that had none is remembered and searched again only now and
then, so a checkpoint that another request adds inside a long one is found late.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from itertools import chain
from math import lcm
from typing import Any, NamedTuple

from vllm.v1.request import Request

from coda.engine.admission.residency import Holds, LastSeen, Residency, run_end
from coda.engine.kv.layout import Layout, key_suffix
from coda.engine.tiers.stack import Tiers
from coda.policy.admission import Prefix

RECHECKS = 8
"""The positions that a probe searches again, on average."""


class _Search(NamedTuple):
    """What a probe of one tier found. There was no checkpoint in `(end, top]`."""

    end: int = 0
    top: int = 0
    probes_left: int = 0
    dense_end: int = 0


class _Located(Prefix):
    """A prefix that remembers how it was found, for when it comes back as a guess."""

    hashes: Sequence[bytes] | None = None
    searches: list[_Search]


class _Keys(NamedTuple):
    """How one group is keyed in one tier."""

    suffix: bytes
    size: int
    """Tokens a key."""
    first: Callable[[int, int], int] | None
    """The first key that resuming at a position needs, given the request's length. None: all."""


class _Grid:
    """The GPU's blocks, or the lower tiers' chunks."""

    def __init__(self, groups: list[_Keys], hash_tokens: int, step: int) -> None:
        self._dense = [group for group in groups if group.first is None]
        self._sparse = [(*group[:2], group.first) for group in groups if group.first is not None]
        self._hash_tokens, self._step = hash_tokens, step
        self.whole = lcm(*(group.size for group in groups))

    def search(
        self,
        holds: Holds,
        hashes: Sequence[bytes],
        span: tuple[int, int, int],
        last: _Search,
        hints: Collection[int],
    ) -> _Search:
        """`span` is what nearer tiers reach, the furthest position allowed, and the length."""
        start, stop, num_tokens = span
        step, base = self._step, start - start % self.whole
        if stop - stop % step <= start:
            return _Search(start, start)
        dense_end = top = stop
        for suffix, size, _ in self._dense:
            end = size * self.run(holds, hashes, suffix, size, base, top, last.dense_end)
            dense_end, top = min(dense_end, end), min(top, end + max(0, size - step))
        top -= top % step
        if top <= start:
            return _Search(start, start, 0, dense_end)

        positions: Iterator[int] = iter(range(top, start, -step))
        if last.probes_left:
            again = sorted((p for p in hints if last.end < p <= last.top), reverse=True)
            above = range(top, max(start, last.top), -step)
            below = range(min(top, last.end - last.end % step), start, -step)
            positions = chain(above, again, below)
        end = start
        for position in positions:
            if start < position <= top and position % step == 0:
                place = hashes, position, base, num_tokens
                if all(map(holds, self._ends(*place, dense_end))) and (
                    position == last.end or all(map(holds, self.checkpoint(*place)))
                ):
                    end = position
                    break
        probes_left = last.probes_left - 1 if last.probes_left else (top - end) // step // RECHECKS
        return _Search(end, top, probes_left, dense_end)

    def run(
        self,
        holds: Holds,
        hashes: Sequence[bytes],
        suffix: bytes,
        size: int,
        start: int,
        stop: int,
        guess: int,
    ) -> int:
        """How many keys of a dense group hold. The positions are in tokens."""
        stride = size // self._hash_tokens
        return run_end(
            lambda i: holds(hashes[i * stride + stride - 1] + suffix),
            start // size,
            stop // size,
            guess // size,
        )

    def checkpoint(
        self, hashes: Sequence[bytes], position: int, base: int, num_tokens: int
    ) -> list[bytes]:
        """The sparse groups' keys past `base` that resuming at `position` needs."""
        return [
            self._key(hashes, min(position, (index + 1) * size), suffix)
            for suffix, size, first in self._sparse
            for index in range(max(first(position, num_tokens), base // size), -(-position // size))
        ]

    def tails(self, hashes: Sequence[bytes], position: int) -> list[bytes]:
        """The dense groups' keys of a chunk that ends early, at `position`."""
        return [
            self._key(hashes, position, suffix)
            for suffix, size, _ in self._dense
            if position % size
        ]

    def _ends(
        self, hashes: Sequence[bytes], position: int, base: int, num_tokens: int, dense_end: int
    ) -> Iterator[bytes]:
        """A quick test of a position: a window is mostly evicted from either end."""
        for suffix, size, first in self._sparse:
            first_end = (max(first(position, num_tokens), base // size) + 1) * size
            if first_end - size < position:
                yield self._key(hashes, position, suffix)
            if first_end < position:
                yield self._key(hashes, first_end, suffix)
        if position > dense_end:
            yield from self.tails(hashes, position)

    def _key(self, hashes: Sequence[bytes], position: int, suffix: bytes) -> bytes:
        return hashes[position // self._hash_tokens - 1] + suffix


_Level = tuple[_Grid, Holds] | None


class HybridResidency(Residency):
    """Each run of its prefixes ends where the request could resume with only those tiers."""

    def __init__(self, layout: Layout, tiers: Tiers | None) -> None:
        super().__init__(layout.pool, layout.hash_tokens, tiers)
        self._layout, hash_tokens = layout, layout.hash_tokens
        cached = [group for group in layout.groups if group.is_cached]
        self._dense = [group for group in cached if group.is_dense]
        self._num_copies = len(cached) * layout.has_partial_hits
        keys = [
            _Keys(g.suffix, g.block_size, None if g.is_dense else g.first_block) for g in cached
        ]
        self._blocks = self._chunks = _Grid(keys, hash_tokens, layout.hit_tokens)
        self._levels: list[_Level] = [(self._blocks, self._on_gpu)]
        if tiers is not None:
            keys = [
                _Keys(key_suffix(g.group_idx), g.tokens_per_chunk, _first_chunk(g))
                for g in tiers.groups
            ]
            whole = lcm(*(group.size for group in keys))
            self._chunks = _Grid(
                keys, hash_tokens, hash_tokens if tiers.has_partial_hits else whole
            )
            self._levels += [holds and (self._chunks, holds) for holds in self._lower_levels]

    def num_blocks_needed(self, request: Request, seen: LastSeen) -> int:
        """The most blocks that it holds until its first token. vLLM itself demands no more.

        This is asked at every step, so the lower tiers count as they were when last priced.
        """
        hashes, limit = request.block_hashes, request.get_max_cache_hit_length()
        prefix = seen.prefix
        if not (isinstance(prefix, _Located) and prefix.hashes is hashes):
            prefix = seen.prefix = self.locate(hashes, limit, prefix)
        span = 0, min(limit, len(hashes) * self._layout.hash_tokens), limit + 1
        gpu = prefix.searches[0] = self._blocks.search(
            self._on_gpu, hashes, span, prefix.searches[0], ()
        )
        seen.num_blocks_in_use = self._num_blocks_in_use(hashes, gpu.end, seen.num_blocks_in_use)
        position = max(gpu.end, sum(prefix)) if self._tiers else gpu.end
        return self._num_blocks(position, request.num_tokens) - seen.num_blocks_in_use

    def num_blocks_to_resume(self, hashes: Sequence[bytes]) -> int:
        num_tokens = len(hashes) * self._layout.hash_tokens
        in_use = self._num_blocks_in_use(hashes, num_tokens, 0)
        return self._num_blocks(num_tokens, num_tokens + 1) - in_use

    def keys(self, hashes: Sequence[bytes]) -> list[bytes]:
        if self._tiers is None:
            return []
        num_tokens = len(hashes) * self._layout.hash_tokens
        position = sum(self.locate(hashes, num_tokens, Prefix()))
        return self._chunks.checkpoint(hashes, position, 0, num_tokens) + super().keys(hashes)

    def locate(self, hashes: Sequence[bytes], num_tokens: int, guess: Prefix) -> _Located:
        return self._locate(self._levels, hashes, num_tokens, guess)

    def locate_kept(self, hashes: Sequence[bytes], num_tokens: int) -> Prefix:
        levels = [(self._blocks, self._is_shared), *self._levels[1:]]
        return self._locate(levels, hashes, num_tokens, Prefix())

    def _reach(self, hashes: Sequence[bytes], num_tokens: int, holds: Holds) -> int:
        span = 0, min(num_tokens, len(hashes) * self._layout.hash_tokens), num_tokens + 1
        return self._chunks.search(holds, hashes, span, _Search(), ()).end

    def _keys_at(self, hashes: Sequence[bytes], position: int, num_tokens: int) -> list[bytes]:
        grid = self._chunks
        return grid.tails(hashes, position) + grid.checkpoint(hashes, position, 0, num_tokens + 1)

    def _locate(
        self, levels: Sequence[_Level], hashes: Sequence[bytes], num_tokens: int, guess: Prefix
    ) -> _Located:
        previous = [_Search()] * len(levels)
        if isinstance(guess, _Located) and guess.hashes is hashes:
            previous = guess.searches
        hints = {search.end for search in previous}  # A checkpoint moves between the tiers.
        stop = min(num_tokens, len(hashes) * self._layout.hash_tokens)
        runs, searches, end = [], [], 0
        for level, last in zip(levels, previous, strict=True):
            search = _Search(end)
            if level is not None:
                grid, holds = level
                search = grid.search(holds, hashes, (end, stop, num_tokens + 1), last, hints)
            runs.append(search.end - end)
            searches.append(search)
            end = search.end
        located = _Located(*runs)
        located.hashes, located.searches = hashes, searches
        return located

    def _num_blocks(self, position: int, num_tokens: int) -> int:
        held = sum(group.num_blocks(position, num_tokens) for group in self._layout.groups)
        # vLLM has made sure at start-up that any one request fits beside the null block.
        return int(min(held + self._num_copies, self._layout.pool.num_gpu_blocks - 1))

    def _num_blocks_in_use(self, hashes: Sequence[bytes], num_tokens: int, guess: int) -> int:
        """Counts only the dense groups: a checkpoint's few blocks are taken to be unshared."""
        guess //= len(self._dense) or 1
        return sum(
            self._blocks.run(
                self._in_use, hashes, g.suffix, g.block_size, 0, num_tokens, guess * g.block_size
            )
            for g in self._dense
        )

    def _on_gpu(self, key: bytes) -> bool:
        return self._find(key) is not None

    def _in_use(self, key: bytes) -> bool:
        block = self._find(key)
        return block is not None and block.ref_cnt > 0


def residency_of(layout: Layout, tiers: Tiers | None) -> Residency:
    if layout.is_plain:
        return Residency(layout.pool, layout.hash_tokens, tiers)
    return HybridResidency(layout, tiers)


def _first_chunk(group: Any) -> Callable[[int, int], int] | None:
    def first(position: int, num_tokens: int) -> int:
        end = -(-position // group.tokens_per_chunk)
        return max(0, int(end - group.load_window_size_in_chunks(position)))

    return None if group.sliding_window_size_in_chunks is None else first

"""Where a context's KV lies, found without changing anything and without walking its hashes.

Each block's hash covers all the blocks before it, and every tier evicts from a context's tail, so
what a tier holds of a context is one run. Its end is found by bisection; between two steps it
rarely moves, so the previous end is tried first. Where a run has a gap (a damaged file, a shared
prefix evicted before its tail) the answer can be too long. That misprices a request, no more:
vLLM makes its own lookup for the one that it admits.
"""

from bisect import bisect_left
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from itertools import takewhile

from vllm.v1.core.block_pool import BlockPool
from vllm.v1.request import Request

from coda.engine.tiers.stack import Tiers
from coda.policy.admission import Prefix

_GROUP = bytes(4)  # Keys end in their KV cache group, and there is only group 0.

Holds = Callable[[bytes], bool]


def run_end(holds: Callable[[int], bool], start: int, stop: int, guess: int) -> int:
    """The first index from `start` that does not hold, or `stop`."""
    if start >= stop or not holds(start):
        return start
    if start < guess <= stop and holds(guess - 1) and (guess == stop or not holds(guess)):
        return guess
    return bisect_left(range(stop), True, start + 1, key=lambda i: not holds(i))


@dataclass(slots=True)
class LastSeen:
    """The previous answers about one request, which are tried first."""

    num_blocks_in_use: int = 0
    prefix: Prefix = Prefix()  # noqa: RUF009 (immutable)


class Residency:
    """For one KV cache group of full attention or MLA. `HybridResidency` takes the others."""

    def __init__(self, pool: BlockPool, block_size: int, tiers: Tiers | None) -> None:
        self._find = pool.cached_block_hash_to_block.get_one_block
        self._block_size, self._tiers = block_size, tiers
        self._lower_levels = _lower_levels(tiers) if tiers else ()

    def num_blocks_needed(self, request: Request, seen: LastSeen) -> int:
        """Free blocks that admitting it would take. Idle cached ones count: they are free now."""
        seen.num_blocks_in_use = self._num_blocks_in_use(
            request.block_hashes, request.get_max_cache_hit_length(), seen.num_blocks_in_use
        )
        return int(-(-request.num_tokens // self._block_size) - seen.num_blocks_in_use)

    def num_blocks_to_resume(self, hashes: Sequence[bytes]) -> int:
        """The free blocks that a request which continues this context would take."""
        return len(hashes) + 1 - self._num_blocks_in_use(hashes, len(hashes) * self._block_size, 0)

    def keys(self, hashes: Sequence[bytes]) -> list[bytes]:
        """The keys of the chunks below the GPU that a request with this context would use."""
        return self._tiers.keys(hashes) if self._tiers else []

    def is_on_host(self, key: bytes) -> bool:
        """Whether any tier below the GPU holds the chunk."""
        return any(holds(key) for holds in self._lower_levels if holds)

    def resumption(
        self, hashes: Sequence[bytes], num_tokens: int, more: Container[bytes] = ()
    ) -> tuple[int, dict[bytes, int]]:
        """Where the context can resume from the host's tiers and `more`, up to `num_tokens`.

        Also returns the chunks that this takes, in order, with the token at which each ends.
        """
        assert self._tiers is not None
        end = self._reach(hashes, num_tokens, lambda key: key in more or self.is_on_host(key))
        chunks = self._tiers.positions(hashes[: end // self._block_size], self._block_size)
        return end, chunks | dict.fromkeys(self._keys_at(hashes, end, num_tokens), end)

    def in_dram(self, hashes: Sequence[bytes]) -> int:
        """Where the context can resume from this worker's own DRAM."""
        assert self._tiers is not None
        dram = self._tiers.dram.chunks
        return self._reach(hashes, len(hashes) * self._block_size, dram.__contains__)

    def _reach(self, hashes: Sequence[bytes], num_tokens: int, holds: Holds) -> int:
        """Each chunk is tested, because what another host holds may have gaps."""
        assert self._tiers is not None
        keys = self._tiers.keys(hashes[: num_tokens // self._block_size])
        return sum(1 for _ in takewhile(holds, keys)) * self._tiers.chunk_tokens

    def _keys_at(self, hashes: Sequence[bytes], position: int, num_tokens: int) -> list[bytes]:
        """What resuming at `position` needs besides the dense groups' whole chunks."""
        return []

    def _num_blocks_in_use(self, hashes: Sequence[bytes], num_tokens: int, guess: int) -> int:
        """Blocks of the prefix that other requests hold already, and so need no room."""
        find = self._find

        def in_use(i: int) -> bool:
            block = find(hashes[i] + _GROUP)
            return block is not None and block.ref_cnt > 0

        return run_end(in_use, 0, min(len(hashes), num_tokens // self._block_size), guess)

    def locate(self, hashes: Sequence[bytes], num_tokens: int, guess: Prefix) -> Prefix:
        """The reusable part of the first `num_tokens` tokens."""
        find, size = self._find, self._block_size
        stop = min(len(hashes), num_tokens // size)
        end = run_end(lambda i: find(hashes[i] + _GROUP) is not None, 0, stop, guess.gpu // size)
        return self._with_tiers(hashes, end * size, stop, guess)

    def locate_kept(self, hashes: Sequence[bytes], num_tokens: int) -> Prefix:
        """As `locate`, but counting only the GPU blocks that several requests hold."""
        stop = min(len(hashes), num_tokens // self._block_size)
        end = run_end(lambda i: self._is_shared(hashes[i] + _GROUP), 0, stop, 0)
        return self._with_tiers(hashes, end * self._block_size, stop, Prefix())

    def _is_shared(self, key: bytes) -> bool:
        block = self._find(key)
        return block is not None and block.ref_cnt > 1

    def _with_tiers(self, hashes: Sequence[bytes], gpu: int, stop: int, guess: Prefix) -> Prefix:
        """`gpu` is in tokens, and `stop` in blocks."""
        if self._tiers is None:
            return Prefix(gpu)
        chunk = self._tiers.chunk_tokens
        step = chunk // self._block_size
        if gpu // chunk >= stop // step:
            return Prefix(gpu)

        def reach(holds: Holds, start: int, guess: int) -> int:
            return chunk * run_end(
                lambda i: holds(hashes[i * step + step - 1] + _GROUP), start, stop // step, guess
            )

        runs, end, guessed_end = [gpu], gpu, guess.gpu
        for holds, guessed in zip(self._lower_levels, guess[1:], strict=True):
            guessed_end += guessed
            further = reach(holds, end // chunk, guessed_end // chunk) if holds else end
            runs.append(max(0, further - end))
            end += runs[-1]
        return Prefix(*runs)


def _lower_levels(tiers: Tiers) -> tuple[Holds | None, ...]:
    """Three tests of a key: it is in DRAM; it is there or in a peer's; it is in any tier."""
    dram, peers, disk = tiers.dram.chunks, tiers.peers, tiers.disk

    def in_memory(key: bytes) -> bool:
        return key in dram or (peers is not None and peers.holds(key))

    def anywhere(key: bytes) -> bool:
        return in_memory(key) or (disk is not None and key in disk.store)

    return dram.__contains__, in_memory if peers else None, anywhere if disk else None

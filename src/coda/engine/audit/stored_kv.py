"""Compares each stored chunk with the same chunk computed afresh, by a request that runs alone."""

import mmap
import uuid
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from vllm import LLMEngine
from vllm.v1.request import Request

from coda.engine.audit import chunks, pressure
from coda.engine.kv.layout import key_suffix

EXACT = 2e-3
"""The relative error allowed in float32, where sums in another order differ far less."""
ROUNDED = 0.5
"""In narrower types. Rounding can send a token to another expert, which moves its later layers."""


class Place(NamedTuple):
    """What a chunk's key stands for."""

    context: tuple[int, ...]
    """Every token up to the chunk's end."""
    group: int
    """The KV cache group, that is, the layers."""


@dataclass
class Verdict:
    tolerance: float
    checked: Counter[str] = field(default_factory=Counter)
    wrong: Counter[str] = field(default_factory=Counter)
    """Both count chunks, by tier."""
    num_blank: int = 0
    num_unchecked: int = 0
    """Chunks that a request which runs alone does not store."""
    worst: float = 0

    def add(self, tier: str, error: float, is_blank: bool) -> None:
        self.checked[tier] += 1
        self.worst = max(self.worst, error)
        if error > self.tolerance:
            self.wrong[tier] += 1
            self.num_blank += is_blank


class StoredKv:
    def __init__(self, engine: LLMEngine) -> None:
        self._engine, self._scheduler = engine, pressure.scheduler_of(engine)
        self._tiers = self._scheduler.coda.tiers
        self._chunk_tokens = {g.group_idx: g.tokens_per_chunk for g in self._tiers.groups}
        self._ranks = engine.collective_rpc(chunks.parts_by_group)

    @property
    def is_readable(self) -> bool:
        return None not in self._ranks

    def places(self, requests: Iterable[Request]) -> dict[bytes, Place]:
        """Every key under which these requests may have stored a chunk."""
        step = self._scheduler.hash_block_size
        return {
            block_hash + key_suffix(group): Place(context, group)
            for request in requests
            for index, block_hash in enumerate(request.block_hashes, 1)
            for context in [tuple(request.all_token_ids[: index * step])]
            for group in self._chunk_tokens
        }

    def check(self, places: dict[bytes, Place]) -> Verdict:
        """Call it on an idle engine. It reads every chunk first, since computing evicts them."""
        stored: dict[Place, list[tuple[str, torch.Tensor]]] = {}
        for key, place in places.items():
            if copies := list(self._copies(key)):
                stored.setdefault(place, []).extend(copies)
        types = {part.dtype for rank in self._ranks for parts in rank.values() for part in parts}
        verdict = Verdict(EXACT if types == {torch.float32} else ROUNDED)
        for place in sorted(stored, key=lambda place: -len(place.context)):
            if place not in stored:  # A longer context has covered it.
                continue
            fresh = twins = self._compute(place.context, continuation=0)
            if any(self._is_partial(known) for known in fresh.keys() & stored.keys()):
                twins = self._compute(place.context, continuation=1)
            for known in fresh.keys() & twins.keys():
                twin = (twins if self._is_partial(known) else fresh)[known]
                for tier, chunk in stored.pop(known, ()):
                    parts = [rank[known.group] for rank in self._ranks]
                    error = max(chunks.distance(own, chunk, fresh[known], twin) for own in parts)
                    verdict.add(tier, error, not any(part.read(chunk).any() for part in parts[0]))
            verdict.num_unchecked += len(stored.pop(place, ()))
        return verdict

    def _is_partial(self, place: Place) -> bool:
        return bool(len(place.context) % self._chunk_tokens[place.group])

    def _compute(self, context: tuple[int, ...], continuation: int) -> dict[Place, torch.Tensor]:
        """A new salt makes it miss every cache. One more token puts a checkpoint at the end."""
        prompt = [*context, pressure.VOCABULARY[continuation]]
        request = pressure.submit(self._engine, prompt, 2, cache_salt=uuid.uuid4().hex)
        pressure.settle(self._engine)
        found = {place: self._in_dram(key) for key, place in self.places([request]).items()}
        return {place: chunk for place, chunk in found.items() if chunk is not None}

    def _copies(self, key: bytes) -> Iterator[tuple[str, torch.Tensor]]:
        if (chunk := self._in_dram(key)) is not None:
            yield "dram", chunk
        peers, disk = self._tiers.peers, self._tiers.disk
        for name, tier, is_there in (
            ("peer", peers, peers and peers.holds(key)),
            ("disk", disk, disk and key in disk.store),
        ):
            if is_there:
                buffer = memoryview(mmap.mmap(-1, self._tiers.chunk_bytes))  # Aligned to pages.
                if tier.store.read(key, buffer):
                    yield name, torch.frombuffer(buffer, dtype=torch.uint8)

    def _in_dram(self, key: bytes) -> torch.Tensor | None:
        row = self._tiers.read_dram(key)
        return None if row is None else torch.frombuffer(row, dtype=torch.uint8)

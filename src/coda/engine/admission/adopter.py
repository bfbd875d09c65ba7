"""Takes over the idle sessions of a worker that is draining, before their next requests come.

A session is copied into this worker's DRAM: from the other worker's if they share a host, and
otherwise through the fetcher. It then counts as an idle session of this worker, so snapshots list
it and eviction weighs it like any other.
"""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import count

from coda import wire
from coda.engine.admission.fetcher import Fetcher
from coda.engine.admission.residency import Residency
from coda.engine.kv.sessions import Sessions
from coda.engine.mechanism import Mechanism
from coda.engine.tiers.stack import Tiers


@dataclass(slots=True)
class _Adoption:
    handed: wire.HandOver
    lengths: list[int]
    on_end: Callable[[int], None]
    chunks: dict[bytes, int] | None = None
    """Once the fetch is over: the chunks that this host holds, and their positions."""


class Adopter(Mechanism):
    def __init__(
        self,
        sessions: Sessions,
        tiers: Tiers,
        residency: Residency,
        fetcher: Fetcher | None,
        hash_tokens: int,
    ) -> None:
        self._sessions, self._tiers, self._residency = sessions, tiers, residency
        self._fetcher, self._hash_tokens = fetcher, hash_tokens
        self._adoptions: dict[str, _Adoption] = {}
        self._numbers = count()

    @property
    def is_busy(self) -> bool:
        """Whether it needs the engine to step, which is when the tiers do their work."""
        return bool(self._adoptions)

    def describe(self, key: str) -> wire.Context | None:
        """What another worker needs to take the session over."""
        if (session := self._sessions.find(key)) is None:
            return None
        return wire.Context(
            session=key,
            block_hashes=list(session.block_hashes),
            idle_ms=max(0, round(self._sessions.now_ms() - session.since_ms)),
            tools=None if session.tools is None else list(session.tools),
            is_background=session.is_background,
        )

    def adopt(self, handed: wire.HandOver, on_end: Callable[[int], None]) -> None:
        """`on_end` gets the tokens of the context that this worker's DRAM then holds."""
        context, name = handed.context, f"coda-adoption-{next(self._numbers)}"
        known = self._sessions.find(context.session)
        if known and (
            not known.is_idle or self._sessions.now_ms() - known.since_ms < context.idle_ms
        ):
            return on_end(0)  # Its next round has come here already.
        # The next prompt may repeat the last answer, or only the last prompt.
        whole = min(len(context.block_hashes) * self._hash_tokens, self._tiers.dram_tokens)
        lengths = [whole, *([handed.prompt_tokens] if 0 < handed.prompt_tokens < whole else [])]
        self._adoptions[name] = _Adoption(handed, lengths, on_end)
        self._sessions.arrive(name, context.session, context.block_hashes)
        self._tiers.begin_request(name)
        if self._fetcher and wire.is_address(handed.source):
            self._fetcher.begin(name, context.block_hashes, lengths, handed.source)

    def before_step(self) -> None:
        for name, adoption in list(self._adoptions.items()):
            if self._fetcher and name in self._fetcher:
                continue
            if adoption.chunks is None:
                adoption.chunks, hashes = {}, adoption.handed.context.block_hashes
                for length in adoption.lengths:
                    adoption.chunks |= self._residency.resumption(hashes, length)[1]
                self._tiers.promote(name, adoption.chunks)
            if not any(map(self._tiers.is_arriving, reversed(adoption.chunks))):
                self._end(name)

    def _end(self, name: str) -> None:
        adoption = self._adoptions.pop(name)
        context = adoption.handed.context
        self._tiers.end_request(name)
        session = self._sessions.of(name)
        self._sessions.finish(name)
        if session and session.block_hashes is context.block_hashes:
            session.since_ms -= context.idle_ms
            session.is_background = context.is_background
            if context.tools is not None:
                self._sessions.end_round(context.session, context.tools)
        adoption.on_end(self._residency.in_dram(context.block_hashes))

"""What a worker knows of its sessions: their latest context, and what they are doing."""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping, Sequence

from coda.engine.guard import Guard
from coda.engine.kv.checkpoints import CheckpointOwnership
from coda.policy.idle import IdlePredictor
from coda.policy.reclaim import Ownership, Session, SessionAware, ToolAware
from coda.settings import Reclaim

MAX_SESSIONS = 4096
MAX_BLOCK_HASHES = 1 << 21
"""About 170 MB; at 16 tokens a block, 335 contexts of 100,000 tokens."""


class Sessions:
    """Past either limit, the sessions idle longest are forgotten; their KV then ages by LRU."""

    def __init__(self, reclaim: Reclaim, now_ms: Callable[[], float], guard: Guard) -> None:
        self.now_ms, self.guard = now_ms, guard
        self._predictor = IdlePredictor()
        self.set_reclaim(reclaim)
        self._named: dict[str, Session] = {}  # By key, least recently active first.
        self._idle: dict[Session, str | None] = {}  # With their keys, longest idle first.
        self._by_request: dict[str, tuple[str | None, Session]] = {}
        self._sizes: dict[Session, int] = {}
        self._num_hashes = 0
        self._last_finished: tuple[str | None, Session | None] = None, None

    def __len__(self) -> int:
        return len(self._sizes)

    def set_reclaim(self, reclaim: Reclaim) -> None:
        """Switch the eviction policy. Each tier must then call `track` again."""
        self._is_aware = reclaim is Reclaim.SESSION_AWARE
        self._policy = (SessionAware if self._is_aware else ToolAware)(self._predictor.remaining_ms)
        self._ownerships: list[Ownership] = []

    def track(self, windows: Mapping[bytes, int] | None = None) -> Ownership:
        """A new record of which session owns each entry of a tier. It is kept up to date."""
        policy = self._policy
        self._ownerships.append(
            CheckpointOwnership(policy, windows) if windows else Ownership(policy)
        )
        return self._ownerships[-1]

    def of(self, request_id: str) -> Session | None:
        found = self._by_request.get(request_id)
        return found[1] if found else None

    def find(self, key: str) -> Session | None:
        return self._named.get(key)

    def owner_of(self, request_id: str) -> Session | None:
        """As `of`, but also for the request just finished: freeing it caches a Mamba state."""
        last_id, last_session = self._last_finished
        return self.of(request_id) or (last_session if request_id == last_id else None)

    def named(self) -> Iterator[tuple[str, Session]]:
        """The sessions that have a key, most recently active first."""
        return reversed(self._named.items())

    def idle(self) -> Iterator[Session]:
        """The idle sessions that have a key, and so can return. The latest to go idle is first."""
        return (session for session, key in reversed(self._idle.items()) if key)

    def arrive(
        self, request_id: str, key: str | None, block_hashes: Sequence[bytes]
    ) -> tuple[Sequence[bytes], int]:
        """A request with no key is a session of its own. `block_hashes` grows as it decodes.

        Returns the context that this one replaces, and how many hashes the two share.
        """
        now_ms, session = self.now_ms(), Session(self.now_ms())
        if key:
            session = self._named[key] = self._named.pop(key, session)
            self._idle.pop(session, None)
        # Requests that overlap in time are branches, and replace nothing.
        previous = session.block_hashes if session.is_idle else ()
        shared = bisect_left(
            range(min(len(previous), len(block_hashes))),
            True,
            key=lambda i: previous[i] != block_hashes[i],
        )
        if replaced := set(previous[shared:]):
            for ownership in self._ownerships:
                ownership.disown(session, replaced, evict_first=self._is_aware)
        if self._is_aware and session.tools is not None:
            self._predictor.observe(session.tools, max(0.0, now_ms - session.since_ms))
        session.since_ms, session.block_hashes, session.tools = now_ms, block_hashes, None
        session.num_shared_blocks = shared if previous else None
        session.waiting.add(request_id)
        self._by_request[request_id] = key, session
        self._bound(session)
        return previous, shared

    def start(self, request_id: str) -> None:
        if session := self.of(request_id):
            session.waiting.discard(request_id)
            session.running.add(request_id)

    def preempt(self, request_id: str) -> None:
        if (session := self.of(request_id)) and request_id in session.running:
            session.running.remove(request_id)
            session.waiting.add(request_id)

    def finish(self, request_id: str) -> None:
        if request_id in self._by_request:
            key, session = self._by_request.pop(request_id)
            if key:
                self._named[key] = self._named.pop(key)
            session.waiting.discard(request_id)
            session.running.discard(request_id)
            session.since_ms = self.now_ms()
            if session.is_idle:
                self._idle[session] = key
            self._last_finished = request_id, session
            self._bound(session)

    def end_round(self, key: str, tools: Sequence[str]) -> None:
        """Note the tools that a response called, unless the next request has already come."""
        session = self._named.get(key)
        if session is not None and session.is_idle:
            session.tools = tuple(tools)

    def _bound(self, changed: Session) -> None:
        self._num_hashes += len(changed.block_hashes) - self._sizes.get(changed, 0)
        self._sizes[changed] = len(changed.block_hashes)
        while self._idle and (len(self) > MAX_SESSIONS or self._num_hashes > MAX_BLOCK_HASHES):
            session = next(iter(self._idle))
            if key := self._idle.pop(session):
                del self._named[key]
            if session is self._last_finished[1]:
                self._last_finished = None, None
            self._num_hashes -= self._sizes.pop(session)
            for ownership in self._ownerships:
                ownership.drop(session)

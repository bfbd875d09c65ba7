"""Whose KV leaves a full tier first (the paper's section 6)."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice

WINDOW = 64
"""The most idle sessions that one decision compares."""
AWAY_MS = 600_000
"""A session that has been idle this long has no more claim to memory than a background one."""

Key = bytes
"""One entry of a tier: a block's hash, then four bytes that name its KV cache group."""


@dataclass(eq=False, slots=True)
class Session:
    since_ms: float
    """When its latest request arrived or ended."""
    block_hashes: Sequence[bytes] = ()
    """The context of its latest request."""
    num_shared_blocks: int | None = None
    """How many of those hashes the context before it began with. None if it replaced none."""
    waiting: set[str] = field(default_factory=set)
    running: set[str] = field(default_factory=set)
    tools: tuple[str, ...] | None = None
    """The tools that its last response called. Empty: it waits for a person. None: not reported."""
    is_background: bool = False

    @property
    def is_idle(self) -> bool:
        return not (self.waiting or self.running)


def _is_attended(session: Session, now_ms: float) -> bool:
    """Whether a person waits for the session, or is likely to come back to it."""
    is_away = session.is_idle and now_ms - session.since_ms > AWAY_MS
    return not (session.is_background or is_away)


@dataclass(frozen=True, slots=True)
class ToolAware:
    """The session that is predicted to stay idle longest goes first."""

    remaining_ms: Callable[[tuple[str, ...], float], float]
    """The idle time left, from the tools' names and the time elapsed."""

    def can_judge(self, session: Session) -> bool:
        return session.tools is not None or not session.is_idle

    def order(self, sessions: Collection[Session], now_ms: float) -> list[Session]:
        """Sort `sessions`, which come least recently used first, into the order of eviction."""
        idle = [s for s in sessions if s.is_idle and self.can_judge(s)]
        window = sorted(idle[:WINDOW], key=lambda s: -self._idle_ms(s, now_ms))
        order = window + idle[WINDOW:] + self._order_active([s for s in sessions if not s.is_idle])
        if any(s.is_background for s in order):
            order.sort(key=lambda s: _is_attended(s, now_ms))
        return order

    def _idle_ms(self, session: Session, now_ms: float) -> float:
        tools = ("unreported",) if session.tools is None else session.tools
        return self.remaining_ms(tools, now_ms - session.since_ms)

    def _order_active(self, sessions: list[Session]) -> list[Session]:
        return sessions


class SessionAware(ToolAware):
    """Idle sessions go as under `ToolAware`, then running ones, then waiting ones, newest first.

    When sessions take turns, the one served last is needed last: the opposite of LRU.
    """

    def can_judge(self, session: Session) -> bool:
        return True

    def _order_active(self, sessions: list[Session]) -> list[Session]:
        return sorted(sessions, key=lambda s: (bool(s.waiting), -s.since_ms))


class Ownership:
    """Which session each entry of one tier belongs to. It holds no more keys than the tier."""

    def __init__(self, policy: ToolAware) -> None:
        self._policy = policy
        self._owner: dict[Key, Session | None] = {}  # None: shared.
        self._held: dict[Session, dict[Key, None]] = {}  # Each in prefix order.
        self._replaced: dict[Key, None] = {}  # Tails first.

    def __len__(self) -> int:
        return len(self._owner) + len(self._replaced) + len(self._held)

    def claim(self, session: Session, keys: Iterable[Key]) -> None:
        """Note that `session` uses `keys`, given in prefix order."""
        held = self._held.pop(session, {})
        for key in keys:
            owner = self._owner.setdefault(key, session)
            if owner is session:
                held[key] = None
                self._replaced.pop(key, None)
            elif owner is not None:
                self.forget(key)
                self._owner[key] = None
        if held:
            self._held[session] = held

    def forget(self, key: Key) -> None:
        self._replaced.pop(key, None)
        if (owner := self._owner.pop(key, None)) is not None:
            held = self._held[owner]
            del held[key]
            if not held:
                del self._held[owner]

    def disown(self, session: Session, hashes: Collection[bytes], *, evict_first: bool) -> None:
        """The session's context no longer holds these blocks."""
        for key in [key for key in reversed(self._held.get(session, {})) if key[:-4] in hashes]:
            self.forget(key)
            if evict_first:
                self._replaced[key] = None

    def drop(self, session: Session) -> None:
        for key in self._held.pop(session, ()):
            del self._owner[key]

    def clear(self) -> None:
        self._owner.clear()
        self._held.clear()
        self._replaced.clear()

    def choose(
        self,
        count: int,
        lru: Iterable[Key],
        evictable: Callable[[Key], bool],
        now_ms: float,
        *,
        running_are_pinned: bool,
    ) -> tuple[list[Key], list[Key]]:
        """Pick up to `count` victims, given the evictable keys in LRU order.

        An entry with no single owner, or one that the policy cannot judge, goes in its LRU turn.
        Any other is spared, and the tail of the first session in the policy's order goes instead.
        Returns the victims and the spared entries, which the tier must move to its recent end.
        """
        victims = dict.fromkeys(islice(filter(evictable, self._replaced), count))
        substitutes = filter(evictable, self._tails(now_ms, running_are_pinned))
        spared = []
        for key in lru:
            if len(victims) == count:
                break
            owner = self._owner.get(key)
            if owner is not None and self._policy.can_judge(owner):
                spared.append(key)
                key = next(substitutes, key)
            victims[key] = None
        return list(victims), [key for key in spared if key not in victims]

    def _tails(self, now_ms: float, skip_running: bool) -> Iterator[Key]:
        for session in self._policy.order(self._held, now_ms):
            if not (skip_running and session.running):
                yield from reversed(self._held[session])

"""Which of its checkpoints a session still owns."""

from collections.abc import Iterable, Mapping

from coda.policy.reclaim import Key, Ownership, Session, ToolAware

KEPT = 2
"""A round leaves up to two that the next may resume at: after its prompt, and after its output."""


class CheckpointOwnership(Ownership):
    """Each round adds a checkpoint. The earlier ones lose their owner, and so age by LRU: a long
    session would otherwise defend many times the memory that its next round needs.
    """

    def __init__(self, policy: ToolAware, windows: Mapping[bytes, int]) -> None:
        """`windows` are the keys in one checkpoint, by the suffix of each sparse group."""
        super().__init__(policy)
        self._windows = windows
        self._latest: dict[tuple[Session, bytes], dict[Key, None]] = {}  # Each oldest first.

    def claim(self, session: Session, keys: Iterable[Key]) -> None:
        keys = list(keys)
        super().claim(session, keys)
        for key in keys:
            if (window := self._windows.get(key[-4:])) and self._owner.get(key) is session:
                latest = self._latest.setdefault((session, key[-4:]), {})
                latest.pop(key, None)
                latest[key] = None
                if len(latest) > KEPT * window:
                    self.forget(next(iter(latest)))

    def forget(self, key: Key) -> None:
        if (owner := self._owner.get(key)) and (latest := self._latest.get((owner, key[-4:]))):
            latest.pop(key, None)
            if not latest:
                del self._latest[owner, key[-4:]]
        super().forget(key)

    def drop(self, session: Session) -> None:
        for suffix in self._windows:
            self._latest.pop((session, suffix), None)
        super().drop(session)

    def clear(self) -> None:
        self._latest.clear()
        super().clear()

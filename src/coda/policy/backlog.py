"""An index of the waiting requests, so that a decision costs the same on a queue of any length."""

from bisect import bisect_left, insort
from heapq import merge
from itertools import count, islice
from typing import Generic, TypeVar

from coda.policy.fairness import UserCounts

T = TypeVar("T")
_Entry = tuple[float, int, T]


class Backlog(Generic[T]):
    """Sorts requests by times that do not change while they wait."""

    def __init__(self) -> None:
        self.users = UserCounts()
        self._by_age: list[_Entry[T]] = []
        self._starting: list[_Entry[T]] = []  # By the deadline of the first token.
        self._resuming: list[_Entry[T]] = []  # By the deadline of the next token.
        self._places: dict[T, tuple[str, list[tuple[list[_Entry[T]], _Entry[T]]]]] = {}
        self._serials = count()

    def __len__(self) -> int:
        return len(self._places)

    def add(
        self, request: T, user: str, since_ms: float, due_ms: float, has_output: bool, is_late: bool
    ) -> None:
        """Its next token is due at `due_ms`. `is_late` says that its first token came too late."""
        serial = next(self._serials)
        places = [(self._by_age, (min(since_ms, due_ms), serial, request))]
        if not is_late:
            by_deadline = self._resuming if has_output else self._starting
            places.append((by_deadline, (due_ms, serial, request)))
        for entries, entry in places:
            insort(entries, entry)
        self._places[request] = user, places
        self.users.add(user, 1)

    def remove(self, request: T) -> None:
        user, places = self._places.pop(request)
        for entries, entry in places:
            del entries[bisect_left(entries, entry)]
        self.users.add(user, -1)

    def most_pressing(self, num_each: int, now_ms: float) -> list[T]:
        """Those furthest behind, then the nearest deadlines of those that can still meet the SLO.

        A request can be in both parts.
        """
        first = bisect_left(self._starting, (now_ms,))
        in_time = merge(self._starting[first : first + num_each], self._resuming)
        return [entry[2] for entry in (*self._by_age[:num_each], *islice(in_time, num_each))]

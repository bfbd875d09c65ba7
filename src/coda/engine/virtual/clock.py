"""Virtual time."""

import heapq
from collections.abc import Callable
from itertools import count


class Clock:
    """Runs actions in order of time, and those of one time in the order they were given."""

    def __init__(self) -> None:
        self.now_ms = 0.0
        self._events: list[tuple[float, int, Callable[[], object]]] = []
        self._order = count()

    def at(self, time_ms: float, action: Callable[[], object]) -> None:
        heapq.heappush(self._events, (time_ms, next(self._order), action))

    def after(self, delay_ms: float, action: Callable[[], object]) -> None:
        self.at(self.now_ms + delay_ms, action)

    def run_until(self, time_ms: float) -> None:
        events = self._events
        while events and events[0][0] <= time_ms:
            self.now_ms, _, action = heapq.heappop(events)
            action()
        self.now_ms = time_ms


class Link:
    """Carries one transfer at a time, in order."""

    def __init__(self, clock: Clock) -> None:
        self._clock, self._free_at_ms = clock, 0.0

    def carry(self, duration_ms: float, on_done: Callable[[], object]) -> None:
        self._free_at_ms = max(self._free_at_ms, self._clock.now_ms) + duration_ms
        self._clock.at(self._free_at_ms, on_done)

"""Which users are heavy: they have many more requests on a worker than the other users."""

from collections import Counter
from collections.abc import Iterable

FACTOR, SLACK = 2, 1
"""Beside users with one request each, a fourth makes a user heavy."""


class UserCounts:
    """The number of waiting requests of each user. An unknown user, "", is not counted."""

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        self._total = 0

    def add(self, user: str, num_requests: int) -> None:
        if user:
            self._counts[user] += num_requests
            self._total += num_requests
            if not self._counts[user]:
                del self._counts[user]

    def heavy(self, among: Iterable[str], running: Iterable[str]) -> set[str]:
        """The heavy users of `among` and of `running`, which names one for each running request."""
        waiting, more = self._counts, Counter(filter(None, running))
        total = self._total + more.total()
        num_others = len(waiting) + sum(user not in waiting for user in more) - 1
        counts = {user: waiting.get(user, 0) + more.get(user, 0) for user in (*among, *more)}
        return {
            user
            for user, count in counts.items()
            if num_others > 0 and count > FACTOR * (total - count) / num_others + SLACK
        }

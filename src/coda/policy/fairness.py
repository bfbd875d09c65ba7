"""Who has many more requests on a worker than the other users."""

from collections import Counter
from collections.abc import Iterable

FACTOR, SLACK = 2, 1
"""Beside users with one request each, a fourth makes a user heavy."""


def heavy_users(users: Iterable[str]) -> set[str]:
    """`users` has one entry for each request that runs or waits; it is empty if not known."""
    counts = Counter(filter(None, users))
    total, num_others = counts.total(), len(counts) - 1
    return {
        user
        for user, count in counts.items()
        if num_others and count > FACTOR * (total - count) / num_others + SLACK
    }

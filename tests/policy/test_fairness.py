"""Who counts as a heavy user."""

import pytest

from coda.policy.fairness import heavy_users


@pytest.mark.parametrize(
    ("users", "heavy"),
    [("", ""), ("a" * 50, ""), ("abcd", ""), ("aaab", ""), ("aaaab", "a"), ("aaaabbb", "")],
)
def test_heavy_is_far_above_the_other_users_mean(users, heavy):
    assert heavy_users(users) == set(heavy)


def test_two_crowds_are_both_heavy_beside_single_agents():
    assert heavy_users("a" * 20 + "b" * 20 + "cdefgh") == {"a", "b"}

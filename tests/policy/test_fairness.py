"""Who counts as a heavy user."""

import pytest

from coda.policy.fairness import UserCounts


def heavy_users(users):
    """The answer must not depend on which of the requests wait and which run."""
    answers = []
    for num_waiting in range(len(users) + 1):
        counts, waiting = UserCounts(), users[:num_waiting]
        for user in [*waiting, "gone", ""]:
            counts.add(user, 1)
        counts.add("gone", -1)
        answers.append(counts.heavy(among=[*waiting, ""], running=[*users[num_waiting:], ""]))
    assert all(answer == answers[0] for answer in answers)
    return answers[0]


@pytest.mark.parametrize(
    ("users", "heavy"),
    [("", ""), ("a" * 50, ""), ("abcd", ""), ("aaab", ""), ("aaaab", "a"), ("aaaabbb", "")],
)
def test_heavy_is_far_above_the_other_users_mean(users, heavy):
    assert heavy_users(users) == set(heavy)


def test_two_crowds_are_both_heavy_beside_single_agents():
    assert heavy_users("a" * 20 + "b" * 20 + "cdefgh") == {"a", "b"}

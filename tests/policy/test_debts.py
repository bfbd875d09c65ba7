import pytest

from coda.policy import debts as module
from coda.policy.debts import MAX_CREDIT_MS, Debts


def play(debts, session, *waits_ms):
    """One round, which waits before its first token and then in each pause."""
    for wait_ms in waits_ms:
        debts.on_queued("r", 0)
        debts.on_dequeued("r", wait_ms)
    debts.on_finish("r", session, 0)


def test_pauses_and_the_present_wait_count():
    debts = Debts()
    play(debts, "a", 100, 900)
    debts.on_queued("next", 5_000)
    assert debts.of("next", "a", 5_500) - debts.of("next", "b", 5_500) == 1_000
    assert debts.of("next", "a", 5_500) - debts.of("next", "a", 5_000) == 500


def test_waiting_as_long_as_the_others_is_no_debt_and_credit_is_bounded():
    debts = Debts()
    for _ in range(1_000):
        play(debts, None, 8_000)
    for _ in range(20):
        play(debts, "usual", 8_000)
    for _ in range(20):
        play(debts, "lucky", 0)
    assert debts.of("r", "usual", 0) == pytest.approx(debts.of("r", "new", 0), abs=10)
    assert debts.of("r", "lucky", 0) == pytest.approx(debts.of("r", "new", 0) - MAX_CREDIT_MS)


def test_the_session_that_was_away_longest_is_forgotten(monkeypatch):
    monkeypatch.setattr(module, "MAX_SESSIONS", 2)
    debts = Debts()
    for session in "abac":
        play(debts, session, 1_000)
    assert [debts.of("r", session, 0) > 0 for session in "abc"] == [True, False, True]

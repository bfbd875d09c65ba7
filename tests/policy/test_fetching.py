import pytest

from coda.policy.fetching import (
    ASSUMED_BYTES_PER_MS,
    GRACE_MS,
    MAX_SOURCES,
    RETRY_MS,
    STALL_MS,
    LinkRates,
    Progress,
    should_abandon,
)


def test_a_rate_follows_the_latest_fetches_by_their_size():
    rates = LinkRates()
    assert rates.of("a", 0) == ASSUMED_BYTES_PER_MS
    rates.observe("a", 8e9, 1000, 0)
    rates.observe("a", 1e4, 20, 0)  # All latency, which says little about the link.
    assert rates.of("a", 0) == pytest.approx(8e6, rel=0.05)
    for _ in range(6):
        rates.observe("a", 2e9, 1000, 0)
    assert rates.of("a", 0) == pytest.approx(2e6, rel=0.05)


def test_a_fast_link_is_remembered_and_a_slow_one_tried_again():
    rates = LinkRates()
    rates.observe("slow", 1e6, 1000, 0)
    assert (rates.of("slow", 1), rates.of("new", 1)) == (1e3, ASSUMED_BYTES_PER_MS)
    rates.observe("fast", 2e10, 1000, 0)
    assert {rates.of(name, RETRY_MS) for name in ("slow", "fast", "new")} == {2e7}


def test_silence_outweighs_any_earlier_rate():
    rates = LinkRates()
    rates.observe("a", 2e10, 1000, 0)
    rates.note_silence("a", 0)
    assert rates.of("a", 0) < 1


def test_only_so_many_sources_are_remembered():
    rates = LinkRates()
    rates.observe("first", 1, 1, 0)
    for number in range(MAX_SOURCES):
        rates.observe(str(number), 2e6, 1, 0)
    assert rates.of("first", 0) == 2e6


@pytest.mark.parametrize(
    ("fetch", "is_divisible", "expected"),
    [
        (Progress(100, 1, GRACE_MS - 1, 0), True, False),
        (Progress(100, 10, 900, 0), True, False),
        (Progress(100, 10, 1100, 0), True, True),
        (Progress(100, 90, 20_000, 0), True, True),
        (Progress(100, 90, 20_000, 0), False, False),
        (Progress(100, 99, STALL_MS, STALL_MS), False, True),
    ],
)
def test_a_fetch_is_abandoned_once_computing_the_rest_is_faster(fetch, is_divisible, expected):
    assert should_abandon(fetch, 10_000, is_divisible) is expected

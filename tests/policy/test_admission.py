import pytest

from coda.costs.curve import Curve
from coda.costs.state import PrefillCosts, StateCosts
from coda.policy.admission import Candidate, FewestBlocks, Prefix, StateCost, TieredAging

COSTS = StateCosts(PrefillCosts(Curve((1,), (10,)), 0.01, 0), Curve((1,), (1,)), Curve((1,), (3,)))


def chosen(policy, *rows):
    """Rows of wait, cost and new blocks. Returns the winner's index."""
    return int(policy.choose([Candidate(str(i), *row) for i, row in enumerate(rows)]).request_id)


def test_a_wait_of_tau_halves_the_cost():
    assert chosen(TieredAging(), (0, 100, 1), (5000, 199, 1)) == 1
    assert chosen(TieredAging(), (0, 100, 1), (5000, 201, 1)) == 0


def test_oldest_request_wins_after_max_wait():
    assert chosen(TieredAging(), (0, 1, 1), (20_000, 1e9, 1), (20_001, 1e12, 1)) == 2


def test_ties_go_to_raw_cost_then_blocks_then_ready_time():
    assert chosen(TieredAging(), (5000, 200, 1), (0, 100, 9)) == 1
    assert chosen(TieredAging(), (10, 100, 2), (10, 100, 1)) == 1
    assert chosen(TieredAging(), (10, 0, 1), (20, 0, 1)) == 1


def test_fewest_blocks_ignores_cost_and_age():
    assert chosen(FewestBlocks(), (1e6, 1, 5), (0, 900, 4), (7, 900, 4)) == 2


@pytest.mark.parametrize(
    ("prefix", "cost_ms"),
    [
        (Prefix(), 1000),
        (Prefix(gpu=90), 100),
        (Prefix(gpu=50, dram=40), 100 + 7 + 2 * 40),
        (Prefix(gpu=50, peer=40), 100 + 7 + 2 * 80),
        (Prefix(gpu=50, dram=30, disk=10), 100 + 7 + 2 * 40 + 500 + 2 * 3 * 10),
    ],
)
def test_each_part_of_a_prefix_pays_its_own_term_behind_its_queue(prefix, cost_ms):
    assert StateCost(COSTS, 2, False, 7, 500)(100, prefix) == pytest.approx(cost_ms)


def test_a_long_disk_queue_makes_recomputing_faster():
    assert not StateCost(COSTS, 2, False).recompute_beats_disk(100, Prefix(disk=90))
    assert StateCost(COSTS, 2, False, load_queue_ms=500).recompute_beats_disk(100, Prefix(disk=90))

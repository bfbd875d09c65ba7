from dataclasses import dataclass
from math import log2
from statistics import mean

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from coda.policy.routing import Arrival, Reason, Router, hit_tokens, log_lengths
from coda.settings import Routing
from coda.wire import Residency


@dataclass(eq=False)
class Worker:
    load: int
    lengths: tuple = ()
    turn: int = 0

    @property
    def decoders(self):
        return log_lengths(self.lengths)


def distance(worker, length):
    return mean(abs(log2(decoding / length)) for decoding in worker.lengths)


def test_figure_9():
    short = Worker(3, (10_000, 12_000, 8_000))
    long = Worker(4, (40_000, 50_000, 45_000, 48_000))
    assert Router(Routing.SESSION).choose([short, long], Arrival(48_000)).worker is short
    decision = Router().choose([short, long], Arrival(48_000))
    assert (decision.worker, decision.reason) == (long, Reason.LENGTH)
    assert decision.distance_before == pytest.approx(distance(short, 48_000), abs=1e-5)
    assert decision.distance_after == pytest.approx(distance(long, 48_000), abs=1e-5)


@pytest.mark.parametrize("lightest", [Worker(0), Worker(2)])
def test_lightest_worker_is_kept_where_it_decodes_nothing(lightest):
    match = Worker(lightest.load + 1, (500,))
    assert Router().choose([match, lightest], Arrival(500)).worker is lightest


def test_affinity_outranks_load_and_length():
    holder, other = Worker(6, (100,)), Worker(1, (9000,))
    arrival = Arrival(9000, {holder: 8000, other: 2000})
    assert Router().choose([holder, other], arrival).worker is holder


@pytest.mark.parametrize(
    ("load", "other_load", "stays"), [(4, 0, True), (5, 0, False), (24, 10, True), (25, 10, False)]
)
def test_overload_bound_works_with_two_workers(load, other_load, stays):
    holder = Worker(load)
    decision = Router().choose([holder, Worker(other_load)], Arrival(9, {holder: 9}))
    assert (decision.worker is holder) == stays


def test_small_remnant_of_a_prefix_holds_no_session():
    holder, other = Worker(2), Worker(0)
    arrival = Arrival(100_000, {holder: 15_000}, expected_hit=99_000, previous=holder)
    assert Router().choose([holder, other], arrival).worker is other


def test_hit_in_a_faster_tier_is_worth_more():
    assert hit_tokens(Residency(9)) > hit_tokens(Residency(0, 9)) > hit_tokens(Residency(0, 0, 9))


def test_round_robin_takes_the_worker_whose_turn_it_is():
    due, other = Worker(50, turn=1), Worker(0, turn=2)
    assert Router(Routing.ROUND_ROBIN).choose([other, due], Arrival(9, {other: 9})).worker is due


LENGTHS = st.integers(1, 200_000)


@settings(derandomize=True, deadline=None, database=None)
@given(
    st.lists(st.builds(Worker, st.integers(1, 4), st.lists(LENGTHS, min_size=1)), min_size=1),
    LENGTHS,
)
def test_choice_is_the_smallest_distance_within_one_of_the_minimum_load(workers, length):
    eligible = [w for w in workers if w.load <= min(w.load for w in workers) + 1]
    chosen = Router(min_distance_gain=0).choose(workers, Arrival(length)).worker
    assert chosen in eligible
    smallest = min(distance(worker, length) for worker in eligible)
    assert distance(chosen, length) == pytest.approx(smallest, abs=1e-5)


@dataclass(eq=False)
class Roomy(Worker):
    room: int | None = None
    host: str = "a"


by_memory = Router(Routing.SESSION_MEMORY).choose


@pytest.mark.parametrize(
    ("holder_room", "other_room", "other_host", "moves"),
    [
        (9000, 90_000, "a", False),
        (8999, 9000, "a", True),
        (-50_000, 8999, "a", False),
        (0, 90_000, "b", False),
        (0, None, "a", False),
        (None, 90_000, "a", False),
    ],
)
def test_a_session_moves_only_from_no_room_to_room_on_its_host(
    holder_room, other_room, other_host, moves
):
    holder, other = Roomy(3, room=holder_room), Roomy(3, room=other_room, host=other_host)
    decision = by_memory([holder, other], Arrival(9000, {holder: 8000}))
    expected = (other, Reason.MEMORY) if moves else (holder, Reason.AFFINITY)
    assert (decision.worker, decision.reason) == expected


def test_workers_of_unknown_hosts_share_nothing():
    holder, other = Roomy(3, room=0, host=""), Roomy(3, room=90_000, host="")
    assert by_memory([holder, other], Arrival(9000, {holder: 8000})).worker is holder


def test_a_new_session_takes_the_most_room_unless_a_worker_does_not_report_it():
    few, roomy = Roomy(1, room=10_000), Roomy(5, room=50_000)
    assert by_memory([few, roomy], Arrival(9000)).worker is roomy
    assert by_memory([few, roomy, Roomy(3)], Arrival(9000)).worker is few

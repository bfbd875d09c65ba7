"""The books, driven without a network, as a simulator would."""

import pytest

from coda.gateway.workers.placement import Placement, WorkerState
from coda.policy.routing import Reason, Router
from coda.settings import Routing
from coda.wire import BACKGROUND, Residency, Snapshot


@pytest.fixture
def books():
    return Placement([WorkerState(), WorkerState()], Router())


def publish(books, worker, poll=None, **fields):
    snapshot = Snapshot(**{"boot_id": "a", "sequence": 1, **fields})
    books.end_poll(worker, poll or books.begin_poll(worker), snapshot)


def serve_round(books, size=1000, **outcome):
    ticket = books.place("s", size)
    books.finish(ticket, **outcome)
    return ticket.decision


def test_load_is_our_requests_plus_those_that_others_sent(books):
    worker = books.workers[0]
    tickets = [books.place(None, 1, among=[worker]) for _ in range(3)]
    poll = books.begin_poll(worker)
    books.finish(tickets.pop())  # It ends while the snapshot, which counts it, is on its way.
    publish(books, worker, poll, num_running=3, num_waiting=2)
    assert worker.load == 2 + 2


@pytest.mark.parametrize("routing", [Routing.SESSION_LENGTH, Routing.SESSION_MEMORY])
@pytest.mark.parametrize("has_classes", [True, False])
def test_interactive_request_ignores_background_work_that_will_give_way(routing, has_classes):
    books = Placement([WorkerState(), WorkerState()], Router(routing))
    with_jobs, with_person = books.workers
    for _ in range(5):
        books.place(None, 1000, among=[with_jobs], service_class=BACKGROUND)
    books.place(None, 1000, among=[with_person])
    classes = {"num_background": 9, "interactive_room_tokens": 8000} if has_classes else {}
    publish(books, with_jobs, num_running=9, room_tokens=-1000, **classes)
    publish(books, with_person, num_running=1, room_tokens=7000)
    assert books.place(None, 1, service_class=BACKGROUND).decision.worker is with_person
    assert books.place(None, 1000).decision.worker is (with_jobs if has_classes else with_person)


def test_only_a_snapshot_asked_for_after_a_round_can_deny_its_prefix(books):
    home = books.workers[0]
    early = books.begin_poll(home)
    serve_round(books)
    publish(books, home, early)
    assert serve_round(books).reason is Reason.AFFINITY
    publish(books, home)
    assert serve_round(books).reason is Reason.LOAD


def test_older_snapshot_is_ignored_but_a_new_boot_is_not(books):
    worker = books.workers[0]
    publish(books, worker, sequence=5, num_running=1)
    publish(books, worker, sequence=4, num_running=2)
    assert (worker.load, worker.epoch) == (1, 0)
    publish(books, worker, boot_id="b", num_running=3)
    assert (worker.load, worker.epoch) == (3, 1)


def test_round_that_outlives_a_restart_earns_no_credit(books):
    ticket = books.place("s", 1000)
    ticket.decision.worker.forget_cache()
    books.finish(ticket)
    assert serve_round(books).reason is Reason.LOAD


def test_session_is_found_in_snapshots_after_the_gateway_restarted(books):
    publish(books, books.workers[1], num_running=2, sessions={"s": Residency(0, 0, 900)})
    assert serve_round(books).worker is books.workers[1]


def test_arriving_length_is_the_reported_prompt_plus_the_new_input(books):
    serve_round(books, 1000, prompt_tokens=600)
    assert books.place("s", 1100).round.num_tokens == 700


def test_refused_request_leaves_its_session_as_it_was(books):
    serve_round(books, 1000)
    serve_round(books, 999_999, served=False)
    assert books.sessions["s"].num_tokens == 1000


def test_lengths_of_our_own_requests_stand_in_for_a_missing_snapshot(books):
    short, long = (books.place(None, size).decision.worker for size in (2000, 60_000))
    assert books.place(None, 50_000).decision.worker is long is not short


def test_room_follows_our_requests_between_snapshots(books):
    worker = books.workers[0]
    first = books.place(None, 300, among=[worker])
    assert worker.room is None
    publish(books, worker, room_tokens=700)
    books.place(None, 500, among=[worker])
    assert worker.room == 200
    books.finish(first, prompt_tokens=320)
    assert worker.room == 500


def test_a_session_whose_worker_is_gone_stays_on_its_host():
    books = Placement([WorkerState() for _ in range(3)], Router(Routing.SESSION_MEMORY))
    home, mate, stranger = books.workers
    for worker, host, room in ((home, "a", 9000), (mate, "a", 2000), (stranger, "b", 8000)):
        publish(books, worker, host=host, room_tokens=room)
    assert serve_round(books).worker is home
    home.available = False
    home.forget_cache()
    assert serve_round(books).worker is mate
    assert books.place("new", 1000).decision.worker is stranger

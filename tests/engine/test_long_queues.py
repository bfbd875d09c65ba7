"""Thousands of requests wait: a step does no more work, and nobody waits beyond the bound."""

import random
import sys

import pytest
from vllm.v1.core.sched.request_queue import SchedulingPolicy, create_request_queue
from vllm.v1.request import RequestStatus

from coda.engine.admission.queue import WaitingQueue
from coda.engine.kv import sessions
from coda.policy.admission import FRONTIER
from coda.policy.slo_first import MAX_PATIENCE_MS
from tests.engine.rig import Rig, context
from tests.engine.test_slo_first import FAST

either_order = pytest.mark.parametrize("by_priority", [False, True], ids=["fcfs", "priority"])


def num_lines_run(action):
    """A measure of work that does not depend on the machine."""
    count, previous = 0, sys.gettrace()

    def trace(*_):
        nonlocal count
        count += 1
        return trace

    sys.settrace(trace)
    try:
        action()
    finally:
        sys.settrace(previous)
    return count


@pytest.mark.parametrize(
    ("preset", "by_priority", "with_sessions"),
    [("coda", False, True), ("coda", True, False), ("paper", True, False), ("vllm", False, False)],
)
def test_steps_arrivals_and_snapshots_do_no_more_work_on_a_longer_queue(
    preset, by_priority, with_sessions, monkeypatch
):
    monkeypatch.setattr(sessions, "MAX_BLOCK_HASHES", 100)  # Each arrival looks for one to forget.

    def work(num_waiting):
        rig = Rig(preset, dram=64, costs=FAST, by_priority=by_priority, without=())

        def add():
            n = len(rig.jobs)
            rig.add(str(n), context(n, 14), output=3, session=f"{n}-" if with_sessions else None)

        for _ in range(num_waiting):
            add()
        rig.scheduler.deferred_waiting.update(rig.scheduler.waiting)  # As those with a grammar are.
        rig.step()
        actions = (rig.step, add, rig.worker.telemetry.full_snapshot)
        lines = [[num_lines_run(action) for action in actions] for _ in range(8)]
        assert rig.ended and rig.coda.guard.is_sound
        return [sum(each) for each in zip(*lines, strict=True)]

    for short, long in zip(work(300), work(2000), strict=True):
        assert long < 1.25 * short


def test_a_step_ends_although_vllm_passes_over_every_request(monkeypatch):
    rig = Rig("coda", costs=FAST)
    for number in range(5 * FRONTIER):
        rig.add(str(number), context(number, 1))
    with monkeypatch.context() as patch:
        patch.setattr(rig.scheduler, "_handle_blocked_waiting_request", lambda _: False)
        rig.step()
    assert len(rig.scheduler.deferred_waiting) == FRONTIER
    rig.drain()
    assert len(rig.ended) == 5 * FRONTIER


@either_order
def test_past_the_bound_on_waiting_no_later_request_goes_first(by_priority):
    """Small requests that are on time keep coming, and would take all the room for ever."""
    rig = Rig("coda", dram=128, costs=FAST, by_priority=by_priority, patience=1e6)
    rig.add("first", context("first", 1))
    rig.wait(1_000)
    rig.drain()  # With any mean wait, patience is now at its upper limit.
    backlog = [f"{number:04}" for number in range(500)]
    for name in backlog:
        rig.add(name, context(name, 20))
    rig.scheduler.finish_requests(backlog[::5], RequestStatus.FINISHED_ABORTED)
    del backlog[::5]
    bound_ms, num_admitted = rig.clock.now_ms + MAX_PATIENCE_MS, None
    rig.wait(MAX_PATIENCE_MS - 2_000)
    for number in range(400):
        if num_admitted is None and rig.clock.now_ms >= bound_ms:
            num_admitted = len(rig.admitted)
        rig.add(f"small {number}", context(f"small {number}", 25))
        rig.step()
    before, after = rig.admitted[:num_admitted], rig.admitted[num_admitted:]
    overdue = [name for name in backlog if name not in before]
    assert sum(name.startswith("small") for name in before) > 5 and len(overdue) > 300
    assert after[: len(overdue)] == overdue


@pytest.mark.parametrize("policy", SchedulingPolicy)
def test_the_queue_keeps_vllms_order_and_reports_each_change(policy):
    rng, reported, theirs = random.Random(0), set(), create_request_queue(policy)
    ours = WaitingQueue(policy is SchedulingPolicy.PRIORITY, reported.add, reported.remove)
    for number in range(500):
        new, other = (rng.randrange(3), number), (rng.randrange(3), -number - 1)
        changes = [("add_request", new), ("prepend_request", new)]
        changes += [("prepend_requests", [new, other])]
        if theirs:
            old = rng.choice(list(theirs))
            changes += [("pop_request",), ("remove_request", old), ("remove_requests", [old, new])]
        method, *arguments = rng.choice(changes)
        assert getattr(ours, method)(*arguments) == getattr(theirs, method)(*arguments)
        assert list(ours) == list(theirs) and reported == set(theirs)


def test_a_copy_to_disk_that_waits_for_dram_is_retried():
    rig = Rig("vllm", dram=64, disk=64, costs=FAST)
    manager, parked = rig.scheduler.connector.scheduler.manager, set()
    rig.add("first", context("shared", 8), output=9)
    rig.add("second", context("shared", 8), output=9)
    while rig.scheduler.has_unfinished_requests():
        rig.step()
        parked |= {name for name, s in manager._req_state.items() if s.pending_cascade_keys}
    rig.run_until(lambda: not rig.scheduler.has_requests(), max_steps=100)
    assert parked and not manager._req_state

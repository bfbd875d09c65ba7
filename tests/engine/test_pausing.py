"""Running requests lend their memory to urgent ones, on the real scheduler."""

import random
from dataclasses import replace

import pytest
from vllm.v1.core.sched.interface import PauseState
from vllm.v1.request import RequestStatus

from coda.costs.curve import Curve
from coda.costs.state import PrefillCosts
from coda.policy import pausing, slo_first
from coda.policy.admission import FRONTIER
from tests.engine.layouts import MODELS, ModelRig
from tests.engine.rig import BLOCK, Rig, context
from tests.engine.test_slo_first import FAST, either_scheduler

ALLOWED_MS = 1000 + 62.5 * (40 * BLOCK + 1) / 1000
"""To the first token, for a context of 40 blocks. A step takes 10 ms of the SLO's 100."""


def add(rig, name, num_blocks=40, **more):
    """Returns the request's arrival, followed by the time of each token."""
    rig.add(name, context(name, num_blocks), **more)
    times_ms = [rig.clock.now_ms]
    rig.jobs[name].on_token = lambda count: times_ms.extend([rig.clock.now_ms] * count)
    return times_ms


def meets_slo(times_ms):
    arrived, first, *later = times_ms
    return first - arrived <= ALLOWED_MS and times_ms[-1] - first <= 100 * len(later)


def num_pauses(rig):
    return rig.coda.counters["pauses"]


def crowded(rig, head_start=60):
    """A long response fills the memory, and then a short request arrives."""
    long = add(rig, "long", output=400)
    rig.run_until(lambda: len(long) > head_start)
    return long, add(rig, "short", output=20)


@either_scheduler
def test_a_request_ahead_of_its_pace_makes_room_and_both_meet_the_slo(is_async):
    rig = Rig("coda", dram=200, costs=FAST, is_async=is_async)
    long, short = crowded(rig)
    rig.drain()
    assert (rig.ended, num_pauses(rig)) == (["short", "long"], 1)
    assert (len(long), len(short)) == (401, 21)
    assert meets_slo(long) and meets_slo(short)
    assert short[1] - short[0] > ALLOWED_MS / 2  # Room might have come without a pause.
    assert rig.coda.counters["scheduled_tokens"] < 2 * 40 * BLOCK + 420 + 2 * BLOCK
    assert rig.pool.get_num_free_blocks() == 64 and not rig.coda.gate.paces._paces


@either_scheduler
@pytest.mark.parametrize(("max_debt_ms", "pauses"), [(1e9, [1, 2, 3]), (100, [1, 1, 1])])
def test_a_session_that_has_waited_its_share_is_not_paused_again(is_async, max_debt_ms, pauses):
    rig, seen = Rig("coda", dram=400, costs=FAST, is_async=is_async, max_debt_ms=max_debt_ms), []
    for number in range(3):
        long = add(rig, f"long {number}", output=400, session="writer")
        rig.run_until(lambda long=long: len(long) > 60)
        add(rig, f"short {number}", output=20)
        rig.drain()
        seen.append(num_pauses(rig))
    assert seen == pauses


@pytest.mark.parametrize(
    "changes",
    [
        {"pause": False},
        {"dram": 0},
        {"dram": 10, "costs": replace(FAST, prefill=PrefillCosts(Curve((1,), (0.6,)), 0, 0))},
        {"costs": replace(FAST, restore=Curve((1,), (0.6,)))},
        {"slo_tbt_ms": 15},
    ],
    ids=["switched off", "no tiers", "not in DRAM", "slow restore", "no time to spare"],
)
def test_nobody_is_paused(changes):
    rig = Rig("coda", **{"dram": 200, "costs": FAST} | changes)
    crowded(rig)
    rig.drain()
    assert (rig.ended, num_pauses(rig)) == (["long", "short"], 0)


def test_nobody_is_paused_while_observing():
    rig = Rig("coda", dram=200, costs=FAST)
    rig.coda.set_policy(rig.coda.policy, observe=True)
    crowded(rig)
    rig.drain()
    assert (rig.ended, num_pauses(rig)) == (["long", "short"], 0)


def test_an_engine_that_admits_nobody_lets_its_running_requests_end():
    rig = Rig("coda", dram=200, costs=FAST)
    crowded(rig)
    rig.scheduler.set_pause_state(PauseState.PAUSED_NEW)
    rig.run_until(lambda: rig.ended, max_steps=400)
    assert (rig.ended, num_pauses(rig)) == (["long"], 0)


@pytest.mark.parametrize("priority", [-1, 1])
def test_nobody_is_paused_for_a_request_of_another_priority(priority):
    rig = Rig("coda", dram=200, costs=FAST)
    crowded(rig)
    rig.scheduler.requests["long"].priority = priority
    rig.drain()
    assert (rig.ended, num_pauses(rig)) == (["long", "short"], 0)


def test_several_short_contexts_are_not_paused_for_one_long():
    rig = Rig("coda", gpu=70, dram=200, costs=FAST)
    small = [add(rig, name, 20, output=300) for name in "ab"]
    rig.run_until(lambda: len(small[0]) > 60)
    add(rig, "large", 60)
    rig.drain()
    assert (rig.ended[-1], num_pauses(rig)) == ("large", 0)


@either_scheduler
def test_a_prefix_that_the_urgent_request_shares_is_not_counted_as_freed(is_async):
    rig = Rig("coda", gpu=100, dram=400, costs=FAST, is_async=is_async)
    parent = add(rig, "parent", 40, output=400)
    rig.run_until(lambda: len(parent) > 10)
    add(rig, "other", 35, output=400)
    rig.run_until(lambda: len(parent) > 60)
    rig.add("fork", context("fork", 80, context("parent", 35)), output=5)
    rig.run_until(lambda: rig.ended)
    assert (rig.ended, num_pauses(rig)) == (["fork"], 1)
    assert not rig.scheduler.requests["parent"].num_preemptions


def test_room_is_not_made_again_and_again_for_a_request_that_waits_for_the_disk():
    slow = replace(FAST, load=Curve((1,), (2.0,)), prefill=PrefillCosts(Curve((1,), (3.0,)), 0, 0))
    rig = Rig("coda", dram=100, disk=1000, costs=slow, max_wait_ms=1500)
    rig.play("earlier", context("short", 40))
    rig.wait(20_000)
    rig.play("later", context("later", 1))
    rig.forget(dram=True)
    crowded(rig)
    rig.drain()
    assert len(rig.ended) == 4 and rig.jobs["short"].hit_tokens["disk"]
    assert 1 <= num_pauses(rig) <= 2


def test_one_that_has_missed_the_slo_is_paused_before_one_that_has_not():
    rig = Rig("coda", gpu=115, dram=200, costs=FAST, headroom=0)
    add(rig, "late", output=400)
    rig.wait(5_000)
    on_time = add(rig, "on time", output=400)
    rig.run_until(lambda: len(on_time) > 60)
    add(rig, "short", output=20)
    rig.run_until(lambda: num_pauses(rig))
    assert [request.request_id for request in rig.scheduler.running] == ["on time"]


@either_scheduler
def test_a_paused_request_can_be_cancelled(is_async):
    rig = Rig("coda", dram=200, costs=FAST, is_async=is_async)
    crowded(rig)
    rig.run_until(lambda: num_pauses(rig))
    rig.scheduler.finish_requests("long", RequestStatus.FINISHED_ABORTED)
    rig.drain()
    assert rig.ended == ["short"] and rig.pool.get_num_free_blocks() == 64


def test_a_paused_request_is_seen_in_a_queue_of_any_length():
    rig = Rig("coda", dram=200, costs=FAST)
    for number in range(FRONTIER):
        add(rig, f"earlier {number}", 60)
    rig.wait(2_000)
    long, _ = crowded(rig)
    for number in range(FRONTIER):
        add(rig, f"later {number}", 60)
    rig.run_until(lambda: "long" in rig.ended)
    assert num_pauses(rig) and meets_slo(long)


@either_scheduler
@pytest.mark.parametrize("seed", range(2))
def test_however_often_it_is_paused_a_request_falls_only_so_far_behind(seed, is_async, monkeypatch):
    """Requests that are on time keep coming, and always find the late one in their way."""
    for module in (slo_first, pausing):
        monkeypatch.setattr(module, "MAX_PATIENCE_MS", 10_000)
    rig = Rig("coda", dram=400, costs=FAST, is_async=is_async, max_wait_ms=3_000, slo_tbt_ms=12)
    rng, late = random.Random(seed), add(rig, "late", output=600)
    rig.wait(3_000)
    while "late" not in rig.ended:
        if len(late) > 1 and len(rig.jobs) - len(rig.ended) < 3:
            add(rig, str(len(rig.jobs)), rng.randrange(28, 40), output=rng.randrange(5, 60))
        rig.step()
    behind_ms = [at - late[0] - ALLOWED_MS - 12 * n for n, at in enumerate(late[1:])]
    assert num_pauses(rig) > 1
    assert 5_000 < max(behind_ms) < 10_000 + 1_000


@pytest.mark.parametrize("num_others", [40, 100])
def test_a_pause_does_not_send_a_request_to_the_back_of_the_overdue(num_others, monkeypatch):
    for module in (slo_first, pausing):
        monkeypatch.setattr(module, "MAX_PATIENCE_MS", 10_000)
    rig = Rig("coda", dram=400, costs=FAST, max_wait_ms=1_500, patience=0, slo_tbt_ms=12)
    late = add(rig, "late", output=300)
    rig.wait(6_000)
    rig.run_until(lambda: len(late) > 2)
    for number in range(num_others):
        add(rig, str(number), output=20)
    rig.run_until(lambda: "late" in rig.ended)
    assert num_pauses(rig)
    assert max(at - late[0] - ALLOWED_MS - 12 * n for n, at in enumerate(late[1:])) < 11_000


def test_a_call_without_a_session_does_not_make_the_only_user_heavy():
    rig = Rig("coda", dram=400, costs=FAST, slo_tbt_ms=15)
    crowd = [add(rig, f"agent {n}", session=f"ann-{n}", output=200) for n in range(5)]
    rig.run_until(lambda: len(crowd[0]) > 20)
    add(rig, "title", output=20)
    assert not rig.coda.gate.heavy_users(list(rig.scheduler.waiting))


@pytest.mark.parametrize("session_id", ["ann-{}", "\nann"], ids=["sessions", "side calls"])
@pytest.mark.parametrize("fair_users", [True, False])
def test_one_users_crowd_yields_to_another_user(fair_users, session_id):
    rig = Rig("coda", dram=400, costs=FAST, slo_tbt_ms=15, fair_users=fair_users)
    crowd = [add(rig, f"agent {n}", session=session_id.format(n), output=200) for n in range(5)]
    rig.run_until(lambda: len(crowd[0]) > 20)
    alone = add(rig, "alone", session="bob-0", output=20)
    rig.drain()
    assert meets_slo(alone) == fair_users
    assert len(rig.ended) == 6


@either_scheduler
@pytest.mark.parametrize("model", MODELS)
def test_in_every_layout_a_pause_makes_the_room_and_costs_what_was_expected(model, is_async):
    rig = ModelRig(model, gpu=1.05, dram=4, costs=FAST, is_async=is_async)
    scheduler, found = rig.scheduler, []
    long = add(rig, "long", 30, output=400)
    rig.run_until(lambda: len(long) > 200)
    request = scheduler.requests["long"]
    expected = sum(scheduler.coda.frontier.kept_prefix(request))
    add(rig, "other", 42, output=2)
    rig.coda.gate.paces.of(scheduler.requests["other"]).start_ms = rig.clock.now_ms + 300
    needs_room = (
        scheduler.coda.frontier.num_blocks_needed(scheduler.requests["other"])
        > scheduler.view.usable_blocks()
    )
    allocate = scheduler.kv_cache_manager.allocate_slots

    def watched(request, num_new_tokens, **named):
        if request.num_preemptions and "num_new_computed_tokens" in named:
            found.append(named["num_new_computed_tokens"] + named["num_external_computed_tokens"])
        return allocate(request, num_new_tokens, **named)

    scheduler.kv_cache_manager.allocate_slots = watched
    rig.drain()
    assert rig.ended == ["other", "long"] and len(long) == 401
    assert num_pauses(rig) == needs_room
    assert not needs_room or found[0] >= expected >= 28 * BLOCK

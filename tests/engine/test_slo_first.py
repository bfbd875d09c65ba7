"""The `coda` preset's admission on the real scheduler: who goes first, and that all get served."""

import random
from dataclasses import replace
from itertools import count

import pytest

from coda.costs.curve import Curve
from coda.costs.decode import DecodeCosts
from coda.costs.state import PrefillCosts
from coda.policy.slo_first import MAX_PATIENCE_MS
from tests.engine.rig import BLOCK, COSTS, Rig, context

FAST = replace(
    COSTS, prefill=PrefillCosts(Curve((1,), (0.1,)), 0, 0), restore=Curve((1,), (0.002,))
)
either_scheduler = pytest.mark.parametrize("is_async", [False, True], ids=["sync", "async"])


def test_a_request_that_can_be_on_time_passes_one_that_is_late():
    rig = Rig("coda", slots=1, costs=FAST)
    rig.add("late and cheap", context("late", 1))
    rig.wait(5_000)
    rig.add("on time", context("on time", 30))
    rig.drain()
    assert rig.admitted == ["on time", "late and cheap"]


@pytest.mark.parametrize(
    ("switches", "tools", "is_held"),
    [({}, ["Bash"], True), ({}, None, True), ({}, [], False), ({"hold_ms": 0}, ["Bash"], False)],
)
def test_a_late_request_leaves_the_room_of_a_session_in_a_tool_call(switches, tools, is_held):
    rig = Rig("coda", costs=FAST, **switches)
    rig.add("round", context("session", 40), session="session", output=200)
    rig.step()
    rig.add("late", context("late", 40))
    rig.run_until(lambda: rig.ended)
    if tools is not None:
        rig.coda.sessions.end_round("session", tools)
    paused_ms = rig.clock.now_ms
    rig.run_until(lambda: "late" in rig.admitted)
    assert (rig.clock.now_ms - paused_ms >= rig.coda.policy.slo_first.hold_ms > 0) == is_held
    assert rig.clock.now_ms - paused_ms < rig.coda.policy.slo_first.hold_ms + 500


@pytest.mark.parametrize("headroom", [0, 1])
def test_a_late_request_leaves_headroom_until_it_is_overdue(headroom):
    rig = Rig("coda", gpu=200, costs=FAST, headroom=headroom)
    for name in "abc":
        rig.add(name, context(name, 40), output=180)
    rig.run_until(lambda: len(rig.admitted) == 3)
    rig.add("late", context("late", 55))
    rig.wait(5_000)
    for _ in range(5):
        rig.step()
    assert ("late" in rig.admitted) == (not headroom)
    rig.wait(20_000)
    rig.step()
    assert "late" in rig.admitted
    assert "a" not in rig.ended


@pytest.mark.parametrize(
    ("switches", "most_at_once"),
    [({}, 2), ({"bound_step": False}, 4), ({"slo_tbt_ms": 200}, 4), ({"slo_tbt_ms": 15}, 4)],
    ids=["bound", "off", "loose", "out of reach"],
)
def test_no_more_context_is_admitted_than_decodes_within_the_slo(switches, most_at_once):
    decode = DecodeCosts(Curve((1, 64), (10, 20)), 0.03, 0)
    rig, most = Rig("coda", gpu=200, costs=FAST, decode=decode, **switches), 0
    for name in "abcd":
        rig.add(name, context(name, 32), output=20)  # 31 ms of each step.
    while len(rig.ended) < 4:
        rig.step()
        most = max(most, len(rig.scheduler.running))
    assert most == most_at_once


@either_scheduler
@pytest.mark.parametrize("preset", ["coda", "paper"])
def test_a_cold_long_prompt_amid_endless_warm_rounds(preset, is_async):
    """Warm rounds pass it at first. Only `coda` saves memory up for it."""
    rig = Rig(preset, gpu=4000, dram=4000, costs=FAST, is_async=is_async)
    latest, arrived_ms = {}, None
    for step in count():
        # Three sessions take turns to return, so that two of them always run.
        session = str(step // 10 % 3)
        if step % 10 == 0 and (session not in latest or latest[session] in rig.ended):
            latest[session] = f"warm {step}"
            rig.add(latest[session], context(session, 300), session=session, output=26)
        if step == 200:
            rig.add("cold", context("cold", 120_000 // BLOCK))
            arrived_ms, num_before = rig.clock.now_ms, len(rig.admitted)
        rig.step()
        if arrived_ms and ("cold" in rig.admitted or rig.clock.now_ms - arrived_ms > 60_000):
            break
    num_passed = len(rig.admitted) - num_before
    assert num_passed > 20
    assert ("cold" in rig.admitted) == (preset == "coda")
    if preset == "coda":
        assert rig.clock.now_ms - arrived_ms < 30_000


@either_scheduler
def test_holds_and_loads_yield_to_a_large_request(is_async):
    slow_restore = replace(FAST, restore=Curve((1,), (0.5,)))
    rig = Rig("coda", gpu=100, dram=400, costs=slow_restore, is_async=is_async, hold_ms=1e9)
    for session in "abcd":
        rig.play(session, context(session, 24), ["Bash"])
    rig.forget()
    for session in "ab":
        rig.play(session, context(session, 24), ["Bash"])  # Held, for as good as ever.
    for session in "cd":
        rig.add(session, context(session, 24), session=session, output=50)
    rig.step()
    assert rig.coda.tiers.queued_restore_bytes == 48 * BLOCK
    rig.add("large", context("large", 98))
    rig.wait(2_000)
    rig.drain()
    assert rig.ended[-3:] == ["c", "d", "large"]


@either_scheduler
@pytest.mark.parametrize("seed", range(3))
def test_every_request_starts_within_the_bound_in_any_order_of_arrival(seed, is_async):
    """A flood of small requests that are on time, with large ones among them."""
    rng, arrived_ms = random.Random(seed), {}
    rig = Rig("coda", gpu=64, dram=128, disk=256, costs=FAST, is_async=is_async, max_wait_ms=2_000)
    rig.coda.gate.policy.mean_wait_ms = rng.choice([0, 1e9])
    for step in range(1500):
        rig.wait(rng.choice([0, 0, 0, 0, 2_000]))
        while len(rig.jobs) - len(rig.ended) < rng.choice([4, 12, 80 * (step % 500 == 0)]):
            name, session = str(len(rig.jobs)), rng.randrange(30)
            size = rng.randrange(40, 63) if rng.random() < 0.1 else rng.randrange(1, 9)
            rig.add(name, context(session, size), session=str(session), output=rng.randrange(1, 6))
            arrived_ms[name] = rig.clock.now_ms
        num_admitted, now_ms = len(rig.admitted), rig.clock.now_ms
        waiting = [arrived_ms[request.request_id] for request in rig.scheduler.waiting]
        rig.step()
        # Past the bound, nothing overtakes but requests that are overdue themselves.
        if waiting and now_ms - min(waiting) >= MAX_PATIENCE_MS:
            assert all(now_ms - arrived_ms[name] >= 2_000 for name in rig.admitted[num_admitted:])
        assert now_ms - min(waiting, default=now_ms) < MAX_PATIENCE_MS + 90_000
    rig.drain()
    assert len(rig.ended) == len(rig.jobs) > 300

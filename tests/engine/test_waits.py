"""The causes that the real scheduler's waits are charged to."""

import random

import pytest
from vllm.v1.core.sched.interface import PauseState
from vllm.v1.request import RequestStatus

from coda.engine.admission.waits import MAX_REPORTED, REPEAT_MS
from tests.engine.rig import BLOCK, Rig, context
from tests.engine.test_slo_first import FAST


def watched(*args, **kwargs):
    return Rig(*args, without=(), **kwargs)


def report(rig):
    return {wait.request: wait for wait in rig.coda.waits.report()}


def main_cause(wait):
    queued = {cause: ms for cause, ms in wait.spent_ms.items() if cause != "prefill"}
    return max(queued, key=queued.get)


@pytest.mark.parametrize(("preset", "is_async"), [("vllm", False), ("paper", True)])
@pytest.mark.parametrize(("limits", "cause"), [({"gpu": 64}, "memory"), ({"slots": 1}, "busy")])
def test_request_behind_a_running_one(limits, cause, preset, is_async):
    rig = watched(preset, is_async=is_async, costs=FAST, **{"gpu": 200, **limits})
    rig.add("running", context("a", 40), output=100)
    rig.step()
    rig.add("waiting", context("b", 40), session="s")
    for _ in range(10):
        rig.step()
    assert report(rig)["waiting"].cause == cause
    rig.drain()
    wait = report(rig)["waiting"]
    assert (wait.cause, wait.session, wait.prompt_tokens) == ("", "s", 40 * BLOCK + 1)
    assert wait.spent_ms.keys() == {cause, "prefill"} and wait.spent_ms[cause] > 900


def test_long_prefill_that_takes_the_token_budget_keeps_the_worker_busy():
    rig = watched("vllm", gpu=400, batch_tokens=256)
    rig.add("long", context("a", 100))
    rig.add("short", context("b", 1))
    rig.drain()
    assert report(rig)["long"].spent_ms.keys() == {"prefill"}
    assert main_cause(report(rig)["short"]) == "busy"


@pytest.mark.parametrize(("preset", "cause"), [("paper", "order"), ("vllm", None)])
def test_request_that_a_later_one_passes(preset, cause):
    rig = watched(preset, slots=1, costs=FAST)
    rig.add("dear", context("a", 40))
    rig.wait(5)
    rig.add("cheap", context("b", 1), output=50)
    rig.drain()
    spent_ms = report(rig)["dear"].spent_ms
    assert spent_ms.keys() - {"intake", "prefill"} == {cause} - {None}


def test_request_that_would_not_have_fitted_was_not_passed():
    rig = watched("paper", costs=FAST)
    rig.add("running", context("a", 40), output=100)
    rig.step()
    rig.add("large", context("b", 40))
    rig.step()
    rig.add("small", context("c", 2))
    rig.drain()
    assert rig.admitted == ["running", "small", "large"]
    assert report(rig)["large"].spent_ms.keys() == {"memory", "prefill"}


def test_room_kept_for_a_session_in_a_tool_call_counts_as_order():
    rig = watched("coda", costs=FAST)
    rig.add("round", context("session", 40), session="session", output=200)
    rig.step()
    rig.add("late", context("late", 40))
    rig.drain()
    spent_ms = report(rig)["late"].spent_ms
    assert spent_ms["order"] == pytest.approx(rig.coda.policy.slo_first.hold_ms, rel=0.05)
    assert spent_ms["memory"] > 1900


@pytest.mark.parametrize(("preset", "is_async"), [("vllm", False), ("coda", True)])
@pytest.mark.parametrize(("tier", "ms_per_token"), [("gpu", 0), ("dram", 0.05), ("disk", 0.25)])
def test_prefix_is_traced_to_its_tier_and_so_is_the_time_to_load_it(
    tier, ms_per_token, preset, is_async
):
    rig, hashes = watched(preset, dram=128, disk=256, is_async=is_async), context("a", 40)
    rig.play("s", hashes)
    rig.wait(5_000)
    rig.drain()
    if tier != "gpu":
        rig.forget(dram=tier == "disk")
    rig.add("again", hashes, session="s")
    rig.drain()
    wait = report(rig)["again"]
    assert wait.reused_tokens == {tier: 40 * BLOCK}
    assert wait.spent_ms.keys() <= {"loading", "prefill"}
    assert wait.spent_ms.get("loading", 0) == pytest.approx(40 * BLOCK * ms_per_token, abs=8)


def test_preempted_prefill_waits_again():
    rig = watched("vllm", batch_tokens=256, costs=FAST)
    rig.add("long", context("a", 40))
    rig.step()
    rig.scheduler.reset_prefix_cache(True)  # It preempts all that runs.
    rig.scheduler.set_pause_state(PauseState.PAUSED_NEW)
    rig.step()
    rig.wait(500)
    rig.scheduler.set_pause_state(PauseState.UNPAUSED)
    rig.drain()
    spent_ms = report(rig)["long"].spent_ms
    assert spent_ms["memory"] == pytest.approx(500, abs=5) and spent_ms["prefill"] < 300


def test_reports_are_bounded_and_forget_what_has_ended():
    rig = watched("vllm", slots=1, costs=FAST)
    for i in range(3 * MAX_REPORTED):
        rig.add(str(i), context(i, 1))
    assert list(report(rig)) == [str(i) for i in range(MAX_REPORTED)]
    rig.drain()
    rig.wait(10 * REPEAT_MS)
    assert len(report(rig)) == MAX_REPORTED  # However late the first report comes.
    assert report(rig) == {}


@pytest.mark.parametrize(("preset", "is_async"), [("vllm", False), ("coda", True)])
def test_causes_add_up_to_the_wait_and_no_decision_changes(preset, is_async):
    """With aborts, and loads from both lower tiers."""

    def run(make):
        rig = make(preset, gpu=48, dram=48, disk=400, slots=4, batch_tokens=256, is_async=is_async)
        rng, waited_ms, waits, steps = random.Random(0), {}, {}, []

        def arrive(name):
            hashes = context(rng.randrange(8), rng.randint(2, 20))
            rig.add(name, hashes, output=rng.randint(1, 80), session=name)
            arrived_ms = rig.clock.now_ms
            rig.jobs[name].on_token = lambda _: waited_ms.setdefault(
                name, rig.clock.now_ms - arrived_ms
            )

        while len(rig.jobs) < 40 or rig.scheduler.has_requests():
            if len(rig.jobs) < 40 and rng.random() < 0.1:
                arrive(str(len(rig.jobs)))
            if rig.scheduler.waiting and rng.random() < 0.01:
                aborted = rig.scheduler.waiting.peek_request().request_id
                rig.scheduler.finish_requests(aborted, RequestStatus.FINISHED_ABORTED)
            steps.append(rig.step().num_scheduled_tokens)
            if make is watched:
                waits |= report(rig)
        return steps, waited_ms, waits

    steps, waited_ms, waits = run(watched)
    assert steps == run(Rig)[0]
    assert len(waits) == 40 > len(waited_ms) and not any(w.cause for w in waits.values())
    assert {"busy", "memory", "loading"} <= {c for wait in waits.values() for c in wait.spent_ms}
    for name, ms in waited_ms.items():
        assert sum(waits[name].spent_ms.values()) == pytest.approx(ms, abs=3)


@pytest.mark.parametrize("preset", ["vllm", "coda"])
def test_a_wait_tells_tokens_that_differ_from_tokens_that_were_evicted(preset):
    rig, first = watched(preset), context("a", 20)
    for name, hashes, evicts, shared, reused in (
        ("first", first, False, None, 0),
        ("evicted", context("b", 24, first), True, 20 * BLOCK, 0),
        ("changed", context("c", 30, first[:5]), False, 5 * BLOCK, 5 * BLOCK),
    ):
        if evicts:
            rig.forget()
        rig.add(name, hashes, session="s")
        rig.drain()
        wait = report(rig)[name]
        assert (wait.shared_tokens, sum(wait.reused_tokens.values())) == (shared, reused)
        assert wait.block_size == BLOCK

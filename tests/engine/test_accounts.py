"""The final accounts of the real scheduler's requests."""

import random

import pytest
from vllm.v1.request import RequestStatus

from coda import wire
from coda.engine.admission.accounts import MAX_KEPT
from tests.engine.rig import BLOCK, Rig, context
from tests.engine.test_slo_first import FAST


def add(rig, name, num_blocks, output=1):
    session = wire.session_id("", "user", wire.INTERACTIVE, name)
    rig.add(name, context(name, num_blocks), output=output, session=session)


def accounts(rig, seen=0):
    return {a.wait.tag: a for a in rig.worker.telemetry.full_snapshot(seen=seen).accounts}


@pytest.mark.parametrize(("preset", "is_async"), [("vllm", False), ("coda", True)])
def test_tokens_are_exact_and_times_add_up_through_preemptions_and_aborts(preset, is_async):
    rig = Rig(preset, gpu=24, dram=96, batch_tokens=256, is_async=is_async, without=(), costs=FAST)
    rng, arrived_ms, token_times, aborted_ms = random.Random(0), {}, {}, {}
    while len(rig.jobs) < 30 or rig.scheduler.has_requests():
        if len(rig.jobs) < 30 and rng.random() < 0.1:
            add(rig, name := str(len(rig.jobs)), rng.randint(2, 6), rng.randint(1, 300))
            arrived_ms[name], times = rig.clock.now_ms, token_times.setdefault(name, [])
            rig.jobs[name].on_token = lambda _, times=times: times.append(rig.clock.now_ms)
        live = [name for name, r in rig.scheduler.requests.items() if not r.is_finished()]
        if live and rng.random() < 0.005:
            aborted_ms[name := rng.choice(live)] = rig.clock.now_ms
            rig.scheduler.finish_requests(name, RequestStatus.FINISHED_ABORTED)
        rig.step()
    found = accounts(rig)
    assert len(found) == 30 and aborted_ms and any(a.num_pauses for a in found.values())
    for name, account in found.items():
        times = token_times[name]
        assert account.output_tokens == len(times)
        total_ms = sum(account.wait.spent_ms.values()) + account.decode_ms + account.paused_ms
        ended_ms = aborted_ms.get(name) or times[-1]
        assert total_ms == pytest.approx(ended_ms - arrived_ms[name], abs=4)
        assert account.decode_ms < 100 * (len(times) + 1)  # So no pause is counted as decoding.


@pytest.mark.parametrize("is_async", [False, True])
def test_step_time_is_shared_by_work_and_idle_time_is_charged_to_nobody(is_async):
    rig = Rig("vllm", gpu=400, is_async=is_async, without=())
    rig.wait(60_000)
    add(rig, "long prompt", 200, output=20)
    add(rig, "short prompt", 1, output=20)
    rig.drain()
    busy_ms, found = rig.clock.now_ms - 60_000, accounts(rig)
    assert found["long prompt"].wait.prompt_tokens == 200 * BLOCK + 1
    assert sum(account.gpu_ms for account in found.values()) == pytest.approx(busy_ms, rel=0.01)
    assert found["long prompt"].gpu_ms > 10 * found["short prompt"].gpu_ms > 0


def test_each_gateway_gets_each_account_once_however_late_it_asks():
    rig = Rig("vllm", without=(), costs=FAST)
    snapshot = rig.worker.telemetry.full_snapshot
    add(rig, "first", 1)
    rig.add("not from a gateway", context("x", 1))
    rig.drain()
    seen = snapshot(seen=0)
    assert [account.wait.tag for account in seen.accounts] == ["first"]
    for i in range(200):
        add(rig, str(i), 1)
        rig.drain()
        assert snapshot().accounts == []  # As a gateway of an earlier release asks.
    assert list(accounts(rig, seen.sequence)) == [str(i) for i in range(200)]
    assert len(accounts(rig, seen=10**9)) == 201 < MAX_KEPT

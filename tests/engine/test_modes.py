"""Observing, switching and stepping aside, on the real scheduler beside vLLM's own."""

import random
from itertools import count
from types import SimpleNamespace

import numpy as np
import pytest
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.structured_output import StructuredOutputManager

from coda import wire
from coda.engine.admission.admitter import Observer
from coda.engine.admission.frontier import Frontier
from coda.engine.admission.pauser import Pauser
from coda.engine.admission.prefetch import Prefetch
from coda.engine.admission.residency import Residency
from coda.engine.admission.slo_gate import SloGate
from coda.engine.admission.waits import Waits
from coda.engine.control import switching
from coda.engine.controller import RowOrder
from coda.engine.kv.reclaim import BlockReclaim
from coda.engine.kv.sessions import Sessions
from coda.engine.scheduler import CodaScheduler
from coda.engine.tiers.secondary import DiskTier
from coda.engine.tiers.stack import Tiers
from coda.policy.idle import IdlePredictor
from coda.policy.reclaim import Ownership
from coda.policy.slo_first import SloFirst
from coda.policy.steps import TokensPerStep
from coda.settings import PRESETS, Attention
from tests.engine.rig import Rig, context

TIERS = {"dram": 96, "disk": 200}
FAILED = "A policy failed; serving on with vLLM's own order."


def stock_rig(is_async=False):
    """vLLM's own scheduler class, with no connector."""
    rig = Rig("vllm", is_async=is_async)
    config = rig.scheduler.vllm_config
    rig.scheduler = rig.worker.scheduler = (AsyncScheduler if is_async else Scheduler)(
        vllm_config=config,
        kv_cache_config=rig.scheduler.kv_cache_config,
        structured_output_manager=StructuredOutputManager(config),
        block_size=rig.scheduler.block_size,
    )
    return rig


def play(rig, num_steps, between=lambda step: None, until=lambda: False):
    """Twelve growing sessions that overfill the GPU. Returns every decision of every step."""
    rng, system, decisions = random.Random(1), context("system", 3), []
    contexts, busy = dict.fromkeys(range(12), system), {}
    telemetry = rig.worker.telemetry if isinstance(rig.scheduler, CodaScheduler) else None
    for step in range(num_steps):
        if until():
            break
        between(step)
        session, tools = rng.randrange(12), rng.choice([["Bash"], ["Read"], []])
        if rng.random() < 0.3 and (session not in busy or busy[session] in rig.ended):
            hashes = system if len(contexts[session]) > 24 else contexts[session]
            name = busy[session] = f"{session}.{step}"
            contexts[session] = context(name, len(hashes) + rng.randrange(1, 9), hashes)
            rig.add(name, contexts[session], output=rng.randrange(1, 45), session=str(session))
        if telemetry and step % 3 == 0:
            telemetry.end_rounds([wire.RoundEnd(str(session), tools)])
            telemetry.full_snapshot()
        made = rig.step()
        decisions.append(
            (
                list(made.num_scheduled_tokens.items()),
                [(new.req_id, new.block_ids) for new in made.scheduled_new_reqs],
                made.scheduled_cached_reqs.new_block_ids,
                made.preempted_req_ids,
            )
        )
    return decisions


def finish(rig):
    rig.run_until(lambda: len(rig.ended) == len(rig.jobs))


@pytest.mark.parametrize(
    ("preset", "tiers", "is_async"),
    [
        ("coda", {}, False),
        ("coda", {}, True),
        ("coda", TIERS, False),
        ("coda", TIERS, True),
        ("paper", {}, True),
    ],
)
def test_an_observing_worker_decides_exactly_as_stock_vllm(preset, tiers, is_async):
    stock, observing = stock_rig(is_async), Rig(preset, is_async=is_async, **tiers)
    # With any KV connector, vLLM frees a block only once the steps in flight have ended.
    stock.scheduler.defer_block_free = bool(tiers) and is_async
    observing.scheduler.coda.set_policy(PRESETS[preset], observe=True)
    expected = play(stock, 450)
    assert play(observing, 450) == expected

    counts = switching.status(observing.coda).observed
    assert counts["admissions"] == sum(len(new) for _, new, *_ in expected)
    assert 0 < counts["admissions_changed"] < counts["admissions"]
    assert 0 < counts["evictions_changed"] < counts["evictions"]
    assert (0 < counts["prefill_tokens_restorable"] < counts["prefill_tokens"]) == bool(tiers)
    snapshot = observing.worker.telemetry.full_snapshot()
    assert (snapshot.mode, snapshot.host) == (wire.OBSERVING, "")


def test_an_active_worker_decides_otherwise_and_counts_nothing():
    active = Rig("coda")
    assert play(active, 300) != play(stock_rig(), 300)
    assert switching.status(active.coda).observed == {}


@pytest.mark.parametrize("name", ["vllm", "vllm-cache-aware", "paper"])
def test_after_a_switch_the_worker_decides_as_if_it_had_started_so(name):
    switched = Rig("coda", attention=PRESETS[name].attention, **TIERS)
    assert switching.switch(switched.coda, name, False)
    assert play(switched, 250) == play(Rig(name, **TIERS), 250)


@pytest.mark.parametrize("is_async", [False, True])
def test_switching_under_load_loses_no_request_and_no_block(is_async):
    rig, rng = Rig("vllm", is_async=is_async, **TIERS), random.Random(0)

    def switch(step):
        if step % 11 == 0:
            assert switching.switch(rig.coda, rng.choice(list(PRESETS)), rng.random() < 0.3)

    play(rig, 500, switch)
    rig.drain()
    assert sorted(rig.ended) == sorted(rig.jobs)
    assert rig.pool.get_num_free_blocks() == 64
    assert len(rig.coda.sessions._ownerships) <= 2


def test_a_switch_keeps_the_workers_numbers_and_says_what_needs_a_restart():
    coda = Rig("coda", slo_ttft_ms=7, prefetch=False, **TIERS).coda
    started = coda.policy
    switching.switch(coda, "vllm", None)
    status = switching.status(coda)
    assert (status.mechanisms["admission"], coda.policy.slo.ttft_ms(0)) == ("fifo", 7)
    assert status.notes == ["Attention stays auto until the worker restarts."]
    switching.switch(coda, "coda", None)
    assert (coda.policy, switching.status(coda).notes) == (started, [])


OPTIONAL = "admission", "pauses", "prefetch", "reclaim", "waits"


@pytest.mark.parametrize("name", OPTIONAL)
def test_each_mechanism_can_be_left_out_alone_even_across_a_switch(name):
    rig = Rig("coda", without=[name], **TIERS)
    for preset in ("paper", "coda"):
        assert switching.switch(rig.coda, preset, None)
    play(rig, 100)
    rig.drain()
    shown = switching.status(rig.coda).mechanisms
    is_on = {
        "admission": shown["admission"] == "slo-first",
        "pauses": shown["pause"] == "on",
        "prefetch": shown["prefetch"] == "on",
        "reclaim": shown["reclaim"] != "lru",
        "waits": bool(rig.worker.telemetry.full_snapshot().waits),
    }
    off = {name, "pauses"} if name == "admission" else {name}
    assert {each for each in OPTIONAL if not is_on[each]} == off


def test_without_any_mechanism_every_decision_is_stocks():
    rig = Rig("coda", without=OPTIONAL, attention=Attention.WHOLE)
    assert play(rig, 200) == play(stock_rig(), 200)


def fail_from(monkeypatch, owner, method, call):
    original, calls = getattr(owner, method), count(1)

    def failing(*args, **kwargs):
        if next(calls) >= call:
            raise RuntimeError("A made-up fault.")
        return original(*args, **kwargs)

    monkeypatch.setattr(owner, method, failing)


POLICIES = [
    (SloFirst, "choose"),
    (SloGate, "before_step"),
    (SloGate, "after_step"),
    (SloGate, "on_finish"),
    (SloGate, "on_queued"),
    (SloGate, "on_dequeued"),
    (Pauser, "choose"),
    (Frontier, "on_arrival"),
    (Frontier, "on_finish"),
    (Residency, "locate"),
    (Prefetch, "before_step"),
    (BlockReclaim, "claim"),
    (BlockReclaim, "_reorder"),
    (Ownership, "choose"),
    (Ownership, "claim"),
    (Ownership, "forget"),
    (DiskTier, "evict_first"),
    (DiskTier, "evict_last"),
    (IdlePredictor, "remaining_ms"),
    (IdlePredictor, "observe"),
    (Sessions, "arrive"),
    (Sessions, "of"),
    (Sessions, "start"),
    (Sessions, "finish"),
    (Sessions, "end_round"),
    (Sessions, "named"),
    (Tiers, "usage"),
    (RowOrder, "after_step"),
    (TokensPerStep, "observe"),
    (Observer, "choose"),
]


@pytest.mark.parametrize(("owner", "method"), POLICIES)
def test_an_exception_in_any_policy_is_logged_once_and_stock_vllm_serves_on(
    owner, method, monkeypatch, coda_log, caplog
):
    fail_from(monkeypatch, owner, method, call=3)
    rig = Rig("coda", gpu=48, dram=40, disk=200, without=(), drafts=owner is TokensPerStep)
    rig.coda.set_policy(PRESETS["coda"], observe=owner is Observer)
    play(rig, 400, until=lambda: not rig.coda.guard.is_sound)
    finish(rig)
    assert coda_log() == [FAILED] and "A made-up fault." in caplog.text

    rig.admitted.clear()
    for name, size in (("long", 30), ("longer", 40), ("short", 1)):
        rig.add(name, context(name, size), output=3)
    finish(rig)
    assert rig.admitted == ["long", "longer", "short"]
    snapshot = rig.worker.telemetry.full_snapshot()
    assert (snapshot.mode, snapshot.knows_sessions) == (wire.STEPPED_ASIDE, False)
    assert not switching.switch(rig.coda, "paper", False)
    waits_call_it_too = (owner, method) == (Sessions, "of")
    assert coda_log() == [
        FAILED,
        *["Explaining waits failed; serving on without."] * waits_call_it_too,
    ]


def test_an_exception_in_the_dram_tiers_own_choice_leaves_it_to_lru(monkeypatch, coda_log):
    rig = Rig("coda", gpu=64, dram=8)
    rig.play("old", context("old", 8))
    monkeypatch.setattr(Ownership, "choose", lambda *_, **__: 1 / 0)
    rig.add("new", context("new", 8))
    rig.run_until(lambda: not rig.scheduler.has_requests())
    assert (rig.in_dram(context("new", 8)), coda_log()) == (8, [FAILED])


def test_an_exception_at_a_preemption_does_not_stop_the_engine(monkeypatch, coda_log):
    monkeypatch.setattr(Sessions, "preempt", lambda *_: 1 / 0)
    rig = Rig("paper", gpu=8)
    for name in "ab":
        rig.add(name, context(name, 3), output=70)
    finish(rig)
    assert coda_log() == [FAILED]


@pytest.mark.parametrize(("owner", "method"), [(SloGate, "__init__"), (BlockReclaim, "__init__")])
def test_after_an_exception_at_start_up_every_decision_is_stocks(
    owner, method, monkeypatch, coda_log
):
    fail_from(monkeypatch, owner, method, call=1)
    assert play(Rig("coda"), 200) == play(stock_rig(), 200)
    assert coda_log() == [FAILED]


@pytest.mark.parametrize(
    "method", ["on_arrival", "before_step", "after_step", "on_finish", "report"]
)
def test_a_failure_to_explain_waits_leaves_the_policies_on(method, monkeypatch, coda_log):
    rig = Rig("coda", without=())
    fail_from(monkeypatch, Waits, method, call=2)
    play(rig, 100)
    rig.drain()
    assert coda_log() == ["Explaining waits failed; serving on without."]


def test_an_exception_in_attention_planning_leaves_each_step_whole(monkeypatch, coda_log):
    from coda.engine.attention import planner

    class Failing:
        def choose(self, lengths):
            raise RuntimeError("A made-up fault.")

    monkeypatch.setattr(planner.guard, "is_sound", True)
    cohorts = planner.Planner(PRESETS["paper"].attention, Failing(), counts=False)
    for _ in range(2):
        assert cohorts.divide(np.arange(3), np.array([5, 900]), any_order=True) == planner.WHOLE
    assert coda_log() == ["Planning attention failed; each step runs as one batch from now on."]


@pytest.mark.parametrize("is_async", [False, True])
def test_under_priority_scheduling_coda_orders_within_the_top_priority(is_async):
    rig = Rig("paper", slots=1, is_async=is_async, by_priority=True)
    priorities, make_request = {}, rig.worker.request

    def request(job):
        made = make_request(job)
        made.priority = priorities[job.request_id]
        return made

    rig.worker.request = request
    for name, size, priority in (("tiny", 1, 1), ("dear", 30, 0), ("cheap", 4, 0), ("mid", 9, 0)):
        priorities[name] = priority
        rig.add(name, context(name, size))
        rig.wait(1)
    rig.drain()
    assert rig.admitted == ["cheap", "mid", "dear", "tiny"]


def test_an_exception_in_building_a_divided_step_leaves_it_whole(monkeypatch, coda_log):
    from coda.engine.attention import cpu, planner

    def build_divided(step, division):
        assert division == planner.WHOLE, "A made-up fault."
        return "whole"

    monkeypatch.setattr(planner.guard, "is_sound", True)
    monkeypatch.setattr(cpu, "_rows", lambda step: (np.arange(3), np.array([5, 900])))
    balanced = planner.Planner(Attention.BALANCED, counts=False)
    builder = SimpleNamespace(planner=balanced, build_divided=build_divided)
    for _ in range(2):
        assert cpu.CpuMetadataBuilder.build(builder, 0, SimpleNamespace(causal=True)) == "whole"
    assert len(coda_log()) == 1

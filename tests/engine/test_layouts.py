"""Admission, reclaim, prefetch and snapshots for every KV layout, on the real scheduler."""

import random
from collections import Counter
from dataclasses import replace
from itertools import count

import pytest

from coda.costs.curve import Curve
from coda.engine.admission.hybrid import RECHECKS
from coda.policy.admission import Prefix
from tests.engine.layouts import MODELS, ModelRig
from tests.engine.rig import BLOCK, context
from tests.engine.test_admission import cache_state, random_rounds
from tests.engine.test_reclaim import PERSON, QUICK_TOOL, watch_reclaim
from tests.engine.test_slo_first import FAST as FAST_PREFILL
from tests.engine.test_slo_first import either_scheduler

every_model = pytest.mark.parametrize("model", MODELS)
TIERS = {"dram": 3, "disk": 8}
FAST = replace(FAST_PREFILL, load=Curve((1,), (0.004,)))
HYBRIDS = ["window and full", "five windows and full", "mamba and full", "gated delta"]


def watch_admissions(rig):
    """Compares what Coda expects of each request with what vLLM then finds and takes."""
    scheduler, manager, tally = rig.scheduler, rig.scheduler.kv_cache_manager, Counter()
    allocate, frontier = manager.allocate_slots, scheduler.coda.frontier

    def checked(request, num_new_tokens, **named):
        if request.num_computed_tokens:
            return allocate(request, num_new_tokens, **named)
        prefix, free = frontier.usable_prefix(request), rig.pool.get_num_free_blocks()
        needed, usable = frontier.num_blocks_needed(request), scheduler.view.usable_blocks()
        blocks = allocate(request, num_new_tokens, **named)
        if blocks is None:
            groups = manager.coordinator.single_type_managers
            is_fresh = any(getattr(group, "cached_blocks_this_step", ()) for group in groups)
            tally["refused although it fits"] += needed <= usable and not is_fresh  # Mamba's rule.
            return None
        taken = free - rig.pool.get_num_free_blocks()
        assert taken <= needed + scheduler._spec_decode_step_blocks
        assert needed <= rig.one_request + len(manager.kv_cache_config.kv_cache_groups)
        restored = named["num_external_computed_tokens"]
        tally["admitted"] += 1
        tally["restored"] += restored > 0
        tally["mispriced"] += sum(prefix) != named["num_new_computed_tokens"] + restored
        return blocks

    manager.allocate_slots = checked
    return tally


@every_model
@either_scheduler
@pytest.mark.parametrize(
    ("preset", "tiers"), [("paper", {}), ("coda", TIERS)], ids=["gpu", "tiers"]
)
def test_probes_agree_with_vllm_and_reclaim_only_reorders(model, preset, tiers, is_async):
    rig = ModelRig(model, preset, is_async=is_async, costs=FAST, hold_ms=50, **tiers)
    scheduler, manager = rig.scheduler, rig.scheduler.kv_cache_manager
    moved, tally = watch_reclaim(rig), watch_admissions(rig)
    for step, _ in enumerate(random_rounds(rig, 1, 150, 0.5, max_output=8)):
        if step % 5:
            continue
        before = cache_state(rig)
        scheduler.coda.frontier.candidates(scheduler.waiting, rig.clock.now_ms)
        rig.worker.telemetry.snapshot()
        for request in scheduler.waiting:
            scheduler.coda.frontier.num_blocks_needed(request)
            on_gpu = rig.locate(request.block_hashes).gpu
            tally["probes"] += 1
            tally["wrong probes"] += on_gpu != manager.get_num_cached_tokens(request)
        assert cache_state(rig) == before
        assert len(scheduler.coda.eviction.gpu.ownership) <= 2 * len(rig.pool.blocks)
    rig.drain()
    assert len(rig.ended) == len(rig.jobs) > 30
    assert tally["probes"] > 10 and not tally["wrong probes"]
    assert not tally["refused although it fits"]
    assert tally["mispriced"] <= tally["admitted"] / 10, tally
    assert moved and (tally["restored"] > 3 or not tiers)


@every_model
@either_scheduler
@pytest.mark.parametrize("tiers", [{}, TIERS], ids=["gpu", "tiers"])
def test_a_long_request_gets_in_amid_a_flood_of_short_ones(model, tiers, is_async):
    rig = ModelRig(
        model, gpu=1.05, is_async=is_async, costs=FAST, max_wait_ms=300, patience=2, **tiers
    )
    rng, names = random.Random(0), count()
    for step in range(600):
        while len(rig.jobs) - len(rig.ended) < 8:
            session = str(rng.randrange(12))
            hashes = context(session, rng.randrange(1, 5))
            rig.add(str(next(names)), hashes, session=session, output=rng.randrange(8, 30))
        if step == 10:
            rig.add("long", context("long", 42))
            num_before = len(rig.admitted)
        rig.step()
        if "long" in rig.admitted:
            break
    assert "long" in rig.admitted[num_before:]
    rig.drain()
    assert len(rig.ended) == len(rig.jobs)


@every_model
def test_a_session_is_found_in_each_tier_and_read_up_while_it_waits(model):
    rig, hashes = ModelRig(model, gpu=1.05, dram=4, disk=6, costs=FAST), context("session", 20)

    def published():
        resident = rig.worker.telemetry.snapshot().sessions["session"]
        return resident.gpu_tokens, resident.dram_tokens, resident.disk_tokens

    rig.play("session", hashes)
    assert published() == (640, 0, 0)
    rig.forget()
    assert published() == (0, 640, 0)
    rig.forget(dram=True)
    assert published() == (0, 0, 640)

    gate, rig.coda.gate.choose = rig.coda.gate.choose, lambda *_: None
    rig.coda.gate.before_step = lambda: setattr(rig.coda.gate, "wake_at_ms", 0)
    rig.add("next", context("session", 22), session="session")
    rig.run_until(lambda: published() == (0, 640, 0), max_steps=200)
    assert not rig.admitted
    rig.coda.gate.choose = gate
    rig.drain()
    assert rig.jobs["next"].hit_tokens["restored"] == 640


@pytest.mark.parametrize("model", HYBRIDS)
@pytest.mark.parametrize(("preset", "kept"), [("vllm", "asking"), ("paper", "reading")])
def test_a_quick_tool_keeps_the_checkpoint_that_it_decoded_past(model, preset, kept):
    rig, held = ModelRig(model, preset, gpu=2), {}
    for name, tools in (("reading", QUICK_TOOL), ("asking", PERSON)):
        held[name] = context(name, 20)
        rig.add(name, held[name], session=name, output=6 * BLOCK)
        rig.drain()
        rig.coda.sessions.end_round(name, tools)
    assert [rig.locate(hashes).gpu for hashes in held.values()] == [640, 640]
    for number in range(100):
        rig.add(f"new {number}", context(number, 2), session=str(number))
        rig.drain()
        if len(left := [name for name in held if rig.locate(held[name]).gpu]) < 2:
            break
    assert left == [kept]


@pytest.mark.parametrize("model", HYBRIDS)
def test_a_long_session_owns_only_its_latest_checkpoints(model):
    rig = ModelRig(model, gpu=8, dram=8)
    for size in range(4, 41, 4):
        rig.play("session", context("session", size), QUICK_TOOL)
    checkpoint = sum(rig.coda.layout.windows.values())
    assert len(rig.coda.tiers.dram.chunks) == 40 + 10 * checkpoint
    for ownership in rig.coda.sessions._ownerships:
        assert len(ownership._owner) == 40 + 2 * checkpoint


def test_dense_blocks_past_the_last_checkpoint_are_no_prefix_and_are_not_searched_again():
    rig = ModelRig("window and full", gpu=3, max_blocks=1000)
    rig.play("a", context("a", 100))
    rig.play("a", context("a", 900))
    hashes, residency = context("fork", 900, context("a", 800)), rig.coda.residency
    find, lookups, prefix = residency._find, [], Prefix()
    residency._find = lambda key: lookups.append(key) or find(key)
    for _ in range(200):
        prefix = residency.locate(hashes, 900 * BLOCK, prefix)
        assert prefix == (100 * BLOCK, 0, 0, 0)
    assert len(lookups) < 200 * (2 * RECHECKS + 8)

    rig.play("sibling", context("sibling", 810, context("a", 800)))  # vLLM pins the fork.
    rig.play("another", context("another", 500, context("a", 400)))
    for _ in range(800 // RECHECKS):
        prefix = residency.locate(hashes, 900 * BLOCK, prefix)
    assert prefix.gpu == 800 * BLOCK


def test_a_restore_is_priced_by_the_dense_groups_and_one_checkpoint():
    tiers = ModelRig("five windows and full", dram=2).scheduler.coda.tiers
    assert tiers.num_bytes(40 * BLOCK) == (40 + 5 * 3) * tiers.chunk_bytes
    assert tiers.num_bytes(tiers.dram_tokens) == tiers.dram_bytes


@either_scheduler
def test_an_adapter_without_a_slot_is_not_starved_by_those_that_have_one(is_async):
    rig = ModelRig("lora", is_async=is_async, costs=FAST, max_wait_ms=300, patience=2)
    rig.worker.adapter_of = lambda job: int(job.session)
    for step in range(600):
        if step % 5 == 0:  # Adapters 1 and 2 always have a request running.
            rig.add(str(step), context(step, 1), session=str(1 + step % 2), output=25)
        if step == 20:
            rig.add("third", context("third", 1), session="3")
        rig.step()
    assert "third" in rig.ended

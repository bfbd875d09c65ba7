"""Admission on vLLM's real scheduler, synchronous and asynchronous."""

import random
from dataclasses import replace

import pytest
from vllm.v1.core.sched.async_scheduler import AsyncScheduler

from coda.costs.curve import Curve
from coda.policy.admission import FRONTIER, Prefix, TieredAging
from coda.settings import PrefillCost
from tests.engine.rig import BLOCK, COSTS, Rig, context


@pytest.fixture(params=[False, True], ids=["sync", "async"])
def rig(request):
    def build(*args, **kwargs):
        built = Rig(*args, is_async=request.param, **kwargs)
        assert isinstance(built.scheduler, AsyncScheduler) == request.param
        return built

    return build


def cold_then_warm(rig, head_start_ms, cold_blocks=10):
    """One slot. The warm request has 65 tokens to compute; the cold one, 321 by default."""
    warm = context("warm", 20)
    rig.play("warm", warm)
    rig.add("cold", context("cold", cold_blocks))
    rig.wait(head_start_ms)
    rig.add("warm", context("warm", 22))
    rig.drain()
    return rig.admitted


def test_a_warm_request_passes_a_cold_one(rig):
    assert cold_then_warm(rig(slots=1), 1_000) == ["warm", "cold"]


def test_aging_lets_the_cold_request_go_first(rig):
    # 321 / (1 + w / 5000) falls below 65 at w = 19,693: before the guard's 20,000.
    assert cold_then_warm(rig(slots=1), 19_600) == ["warm", "cold"]
    assert cold_then_warm(rig(slots=1), 19_800) == ["cold", "warm"]


def test_the_guard_admits_the_oldest_whatever_it_costs(rig):
    assert cold_then_warm(rig(slots=1), 19_990, cold_blocks=40) == ["warm", "cold"]
    assert cold_then_warm(rig(slots=1), 20_000, cold_blocks=40) == ["cold", "warm"]


@pytest.mark.parametrize(
    ("preset", "first"),
    [("vllm", "cold"), ("smetric", "cold"), ("vllm-cache-aware", "warm"), ("cachewise", "warm")],
)
def test_baselines_keep_their_order_however_long_the_wait(rig, preset, first):
    assert cold_then_warm(rig(preset, slots=1), 60_000)[0] == first


def test_figure_7_admits_gpu_then_dram_then_disk_then_recompute(rig):
    rig = rig(gpu=64, dram=256, disk=256)
    held = {tier: context(tier, 40) for tier in ("disk", "dram", "gpu")}
    rig.play("disk", held["disk"])
    rig.forget(dram=True)
    rig.play("dram", held["dram"])
    rig.forget()
    rig.play("gpu", held["gpu"])
    rig.add("none", context("none", 40))
    for tier, hashes in held.items():
        rig.add(tier, hashes, output=4)
    rig.run_until(lambda: "dram" in rig.admitted)
    assert rig.admitted == ["gpu", "dram"]
    waiting = [rig.scheduler.requests[name] for name in ("disk", "none")]
    costs = rig.coda.frontier.candidates(waiting, rig.clock.now_ms)
    assert costs["disk"].cost_ms < costs["none"].cost_ms
    rig.drain()
    for tier in held:
        assert rig.jobs[tier].hit_tokens[tier] == 40 * BLOCK


def test_an_infeasible_request_is_passed_over_even_past_the_guard(rig):
    rig = rig(gpu=64)
    rig.add("running", context("running", 30), output=20)
    rig.step()
    rig.add("large", context("large", 40))
    rig.wait(60_000)
    rig.add("small", context("small", 10))
    rig.drain()
    assert rig.admitted == ["running", "small", "large"]


def test_blocks_that_a_running_request_holds_need_no_room(rig):
    rig = rig(gpu=64)
    shared = context("system", 40)
    rig.add("running", context("a", 45, shared), output=20)
    rig.step()
    rig.add("same prefix", context("b", 50, shared))
    rig.step()
    assert rig.admitted == ["running", "same prefix"]


def test_only_the_oldest_64_are_inspected(rig):
    rig = rig(gpu=512, slots=1)
    for i in range(FRONTIER):
        rig.add(f"dear {i}", context(i, 4))
    rig.add("cheap", context("cheap", 1))
    rig.drain()
    assert rig.admitted[:2] == ["dear 0", "cheap"]


@pytest.mark.parametrize(
    ("cost", "first"), [(PrefillCost.TOKENS, "long"), (PrefillCost.CONTEXT, "short")]
)
def test_context_makes_the_same_new_tokens_dearer(rig, cost, first):
    rig = rig(slots=1, prefill_cost=cost)
    rig.play("long", context("long", 50))
    rig.add("long", context("long", 53))
    rig.add("short", context("short", 4))
    rig.drain()
    assert rig.admitted[0] == first


def test_restores_already_queued_add_to_the_cost(rig):
    rig = rig(gpu=128, dram=256)
    for name in "ab":
        rig.play(name, context(name, 40))
    rig.forget()
    rig.add("a", context("a", 40))
    idle_ms = rig.coda.frontier.cost()(40 * BLOCK + 1, Prefix(dram=40 * BLOCK))
    rig.step()
    busy_ms = rig.coda.frontier.cost()(40 * BLOCK + 1, Prefix(dram=40 * BLOCK))
    assert (idle_ms, busy_ms) == pytest.approx((65, 65 + 64))


def on_disk_behind_a_full_gpu(rig):
    rig.play("returning", context("returning", 40))
    rig.forget(dram=True)
    rig.add("running", context("running", 50), output=200)
    rig.step()
    rig.add("returning", context("returning", 40), session="returning")
    for _ in range(100):
        rig.step()
    assert rig.admitted == ["running"]
    return rig.in_dram(context("returning", 40))


@pytest.mark.parametrize(("prefetch", "num_blocks"), [(True, 40), (False, 0)])
def test_prefetch_reads_from_disk_during_the_wait(rig, prefetch, num_blocks):
    rig = rig(dram=256, disk=256, prefetch=prefetch)
    assert on_disk_behind_a_full_gpu(rig) == num_blocks
    rig.drain()
    assert rig.jobs["returning"].hit_tokens["disk"] == 40 * BLOCK


def test_a_disk_slower_than_prefill_is_not_read(rig):
    slow = replace(COSTS, load=Curve((1,), (5.0,)))
    rig = rig(dram=256, disk=256, prefetch=True, costs=slow)
    assert on_disk_behind_a_full_gpu(rig) == 0
    assert rig.on_disk(context("returning", 40)) == 40
    rig.drain()
    assert rig.jobs["returning"].hit_tokens == {"gpu": 0}


def test_a_hit_on_disk_waits_while_transfers_pin_all_of_dram(rig):
    rig = rig("vllm", gpu=128, dram=40, disk=256)
    for name in "ab":
        for _ in range(2):  # One round writes at most half of DRAM.
            rig.play(name, context(name, 40))
    rig.forget(dram=True)
    for name in "ab":
        rig.add(name, context(name, 40))
    rig.drain()
    assert [rig.jobs[name].hit_tokens.get("disk") for name in "ab"] == [40 * BLOCK] * 2


def test_decode_rows_come_in_order_of_length(rig):
    rig = rig("paper", admission="fifo")
    for name, size in (("c", 9), ("a", 2), ("b", 5)):
        rig.add(name, context(name, size), output=8)
    rig.step()
    assert list(rig.step().num_scheduled_tokens) == ["a", "b", "c"]


def test_a_failing_policy_is_logged_once_and_serving_goes_on(rig, monkeypatch, coda_log):
    monkeypatch.setattr(TieredAging, "choose", lambda *_: 1 / 0)
    rig = rig(slots=1)
    for name, size in (("a", 9), ("b", 2), ("c", 5)):
        rig.add(name, context(name, size))
    rig.run_until(lambda: len(rig.ended) == 3)
    assert rig.admitted == ["a", "b", "c"]
    assert [line for line in coda_log() if "policy failed" in line] == [
        "A policy failed; serving on with vLLM's own order."
    ]


def cache_state(rig):
    scheduler = rig.scheduler
    state = [
        [(block.block_hash, block.ref_cnt) for block in rig.pool.blocks],
        [block.block_id for block in rig.pool.free_block_queue.get_all_free_blocks()],
        [(r.request_id, r.status, r.num_computed_tokens) for r in scheduler.waiting],
        [
            [value.copy() for value in vars(group).values() if isinstance(value, dict | set | list)]
            for group in scheduler.kv_cache_manager.coordinator.single_type_managers
        ],
    ]
    if scheduler.coda.tiers:
        dram, manager = scheduler.coda.tiers.dram, scheduler.connector.scheduler.manager
        state += (
            [(key, chunk.ref_cnt) for key, chunk in dram.chunks.items()],
            list(dram._iter_evictable()),
            dict(rig.host.disk._stamps),
            (len(manager._jobs), len(manager._pending_load_submissions)),
        )
    return state


def random_rounds(rig, seed, num_steps, arrivals=0.4, num_sessions=12, max_output=40):
    """Sessions that grow, shrink and share a prefix. Yields before each step."""
    rng, system = random.Random(seed), context("system", 3)
    contexts, busy = dict.fromkeys(range(num_sessions), system), {}
    for step in range(num_steps):
        session = rng.randrange(num_sessions)
        if rng.random() < arrivals and (session not in busy or busy[session] in rig.ended):
            hashes = contexts[session]
            if len(hashes) > 30 or rng.random() < 0.05:
                hashes = system
            name = busy[session] = f"{session}.{step}"
            contexts[session] = context(name, len(hashes) + rng.randrange(1, 9), hashes)
            output = rng.randrange(1, max_output)
            rig.add(name, contexts[session], output=output, session=str(session))
        if rng.random() < 0.3:
            rig.coda.sessions.end_round(str(session), rng.choice([["Bash"], ["Read"], []]))
        yield
        rig.step()


@pytest.mark.parametrize("preset", ["paper", "cachewise", "coda"])
def test_probing_changes_nothing_and_agrees_with_vllm(rig, preset):
    rig, tiers_seen = rig(preset, gpu=64, dram=96, disk=200), set()
    manager, frontier = rig.scheduler.kv_cache_manager, rig.coda.frontier
    for _ in random_rounds(rig, seed=1, num_steps=800):
        before, waiting = cache_state(rig), list(rig.scheduler.waiting)
        frontier.candidates(waiting, rig.clock.now_ms)
        rig.worker.telemetry.snapshot()
        for request in waiting:
            prefix = frontier.prefix(request)
            tiers_seen.update(tier for tier, size in prefix._asdict().items() if size)
            assert prefix.gpu == manager.get_num_cached_tokens(request)
            hits, *_ = manager.get_computed_blocks(request)
            in_use = sum(block.ref_cnt > 0 for block in hits.blocks[0])
            assert frontier.num_blocks_needed(request) == -(-request.num_tokens // BLOCK) - in_use
        assert cache_state(rig) == before
    assert tiers_seen == {"gpu", "dram", "disk"}
    rig.drain()
    assert len(rig.ended) == len(rig.jobs)

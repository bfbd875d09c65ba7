"""Reclaim against the real block pool and the real DRAM manager."""

import random

import pytest
from vllm.v1.core.block_pool import BlockPool

from coda.engine.guard import Guard
from coda.engine.kv import sessions as sessions_module
from coda.engine.kv.reclaim import BlockReclaim
from coda.engine.kv.sessions import MAX_SESSIONS, Sessions
from coda.settings import Reclaim
from tests.engine.rig import Rig, context
from tests.engine.test_admission import random_rounds

QUICK_TOOL, PERSON = ["Read"], []


@pytest.mark.parametrize(("preset", "loser"), [("vllm", "reading"), ("paper", "asking")])
def test_the_session_that_waits_for_a_person_loses_its_tail_first(preset, loser):
    rig = Rig(preset, gpu=64)
    held = {name: context(name, 25) for name in ("reading", "asking")}
    rig.play("reading", held["reading"], QUICK_TOOL)
    rig.play("asking", held["asking"], PERSON)
    rig.play("new", context("new", 23))
    assert {name: rig.on_gpu(hashes) for name, hashes in held.items()} == {
        "reading": 25,
        "asking": 25,
        loser: 15,
    }
    assert rig.on_gpu(held[loser][:15]) == 15


def test_time_spent_in_a_tool_counts():
    rig = Rig("paper", gpu=64)
    rig.play("asking", context("asking", 1), PERSON)
    rig.play("early", context("early", 25), QUICK_TOOL)
    rig.wait(600_000)
    rig.play("late", context("late", 25), ["Bash"])
    rig.play("new", context("new", 22))
    assert (rig.on_gpu(context("early", 25)) < 25, rig.on_gpu(context("late", 25))) == (True, 25)


def test_unverified_and_shared_blocks_keep_their_lru_turn():
    rig = Rig("paper", gpu=64)
    shared = context("shared", 10)
    rig.play("unreported", context("unreported", 10))
    rig.play("a", shared, QUICK_TOOL)
    rig.play("b", shared, QUICK_TOOL)
    rig.play("asking", context("asking", 30), PERSON)
    rig.play("new", context("new", 28))
    assert rig.on_gpu(context("unreported", 10)) == 0
    assert (rig.on_gpu(shared), rig.on_gpu(context("asking", 30))) == (5, 30)


TIERS = {
    "on_gpu": {"gpu": 100},
    "in_dram": {"gpu": 200, "dram": 100},
    "on_disk": {"gpu": 200, "dram": 200, "disk": 100},
}


@pytest.mark.parametrize("tier", TIERS)
def test_the_context_that_a_compaction_replaced_goes_first(tier):
    rig = Rig("paper", reclaim=Reclaim.SESSION_AWARE, **TIERS[tier])
    count = getattr(rig, tier)
    rig.play("asking", context("asking", 40), PERSON)
    rig.play("compacting", context("before", 40), QUICK_TOOL)
    rig.play("compacting", context("after", 10), QUICK_TOOL)
    rig.play("new", context("new", 40))
    assert (count(context("asking", 40)), count(context("after", 10))) == (40, 10)
    assert count(context("before", 40)) <= 10


@pytest.mark.parametrize("tier", TIERS)
@pytest.mark.parametrize(("reclaim", "kept"), [(Reclaim.SESSION_AWARE, True), (Reclaim.LRU, False)])
def test_a_waiting_session_goes_last(tier, reclaim, kept):
    rig = Rig("paper", slots=1, reclaim=reclaim, **TIERS[tier])
    rig.play("waiting", context("waiting", 40), PERSON)
    rig.play("idle", context("idle", 40), QUICK_TOOL)
    rig.add("running", context("running", 1), output=40 * 32)
    rig.step()
    rig.add("waiting", context("waiting", 41), session="waiting")
    rig.run_until(lambda: "running" in rig.ended)
    assert (getattr(rig, tier)(context("waiting", 40)) == 40) == kept


@pytest.mark.parametrize(("reclaim", "hits"), [(Reclaim.LRU, 0), (Reclaim.SESSION_AWARE, 1)])
def test_sessions_that_take_turns_keep_part_of_dram_where_lru_keeps_none(reclaim, hits):
    rig = Rig("vllm", gpu=21, dram=80, reclaim=reclaim)
    for session in range(6):
        rig.add(f"{session}.0", context(session, 20), session=str(session))
    for turn in range(6, 60):
        rig.run_until(lambda turn=turn: len(rig.ended) > turn - 6)
        rig.add(f"{turn % 6}.{turn // 6}", context(turn % 6, 20), session=str(turn % 6))
    rig.drain()
    reused = sum(job.hit_tokens.get("dram", 0) for job in rig.jobs.values()) / (54 * 20 * 32)
    assert reused > 0.4 if hits else reused == 0


def watch_reclaim(rig):
    """Checks that reclaim only reorders free blocks. Collects the keys that it moves forward."""
    reclaim, pool, moved = rig.coda.eviction.gpu, rig.pool, []
    reorder = reclaim._reorder

    def checked(num_blocks):
        blocks = [(block.block_hash, block.ref_cnt) for block in pool.blocks]
        before = pool.free_block_queue.get_all_free_blocks()
        reorder(num_blocks)
        after = pool.free_block_queue.get_all_free_blocks()
        assert [(block.block_hash, block.ref_cnt) for block in pool.blocks] == blocks
        assert sorted(b.block_id for b in after) == sorted(b.block_id for b in before)
        assert len(after) == pool.get_num_free_blocks()
        due = {b.block_id for b in before[:num_blocks]}
        moved.extend(block.block_hash for block in after[:num_blocks] if block.block_id not in due)

    reclaim._reorder = checked
    return moved


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize(("preset", "arrivals"), [("paper", 0.08), ("coda", 0.08), ("coda", 0.4)])
def test_reclaim_only_reorders_free_blocks(preset, arrivals, is_async):
    rig = Rig(preset, gpu=64, dram=96, is_async=is_async)
    moved = watch_reclaim(rig)
    rig.play("a", context("system", 3))
    rig.play("b", context("system", 3))
    for _ in random_rounds(rig, seed=2, num_steps=2000, arrivals=arrivals):
        assert len(rig.coda.eviction.gpu.ownership) <= 2 * 64
    rig.drain()
    assert len(moved) > 100
    assert not any(key.startswith(b"system") for key in moved)  # Shared by all.


def test_bookkeeping_stays_bounded_over_100_000_sessions():
    rng, now_ms, guard = random.Random(0), 0, Guard()
    pool = BlockPool(33, enable_caching=True, hash_block_size=32)
    sessions = Sessions(Reclaim.SESSION_AWARE, lambda: now_ms, guard)
    reclaim, running = BlockReclaim(pool, sessions), []
    for number in range(100_000):
        now_ms += 10
        name, hashes = str(number), context(number, rng.randint(1, 4))
        sessions.arrive(name, name if number % 5 else None, hashes)
        sessions.start(name)
        blocks = pool.get_new_blocks(len(hashes))
        for block, block_hash in zip(blocks, hashes, strict=True):
            pool._insert_block_hash(block_hash + bytes(4), block, 32)
        running.append((name, hashes, blocks))
        if len(running) > 3:
            name, hashes, blocks = running.pop(rng.randrange(4))
            assert [(b.block_hash[:-4], b.ref_cnt) for b in blocks] == [(h, 1) for h in hashes]
            reclaim.claim(sessions.of(name), [blocks])
            sessions.finish(name)
            pool.free_blocks(reversed(blocks))
            sessions.end_round(name, [f"tool {rng.randrange(10**6)}"])
    assert guard.is_sound
    assert (len(sessions), len(sessions._sizes)) == (MAX_SESSIONS, MAX_SESSIONS)
    assert len(sessions._by_request) == 3
    assert 0 < len(reclaim.ownership) <= 2 * 32


def test_long_contexts_are_forgotten_before_their_hashes_fill_memory(monkeypatch):
    monkeypatch.setattr(sessions_module, "MAX_BLOCK_HASHES", 100)
    sessions = Sessions(Reclaim.LRU, lambda: 0, Guard())
    sessions.arrive("request", "still waiting", context("w", 30))
    for name in "abcd":
        sessions.arrive(name, name, context(name, 30))
        sessions.finish(name)
    assert [key for key, _ in sessions.named()] == ["d", "c", "still waiting"]


def test_a_round_end_that_the_next_request_overtook_is_dropped():
    sessions = Sessions(Reclaim.TOOL_AWARE, lambda: 0, Guard())
    sessions.arrive("request", "session", [])
    sessions.end_round("session", PERSON)
    assert sessions.of("request").tools is None

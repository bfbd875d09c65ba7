"""Interactive and background requests on the real scheduler."""

import random
from collections import Counter
from dataclasses import replace

import pytest
from vllm.v1.request import RequestStatus

from coda import wire
from coda.costs.curve import Curve
from coda.costs.decode import DecodeCosts
from coda.policy.reclaim import AWAY_MS
from coda.settings import PRESETS
from tests.engine.rig import BLOCK, DECODE, Rig, context
from tests.engine.test_long_queues import num_lines_run
from tests.engine.test_pausing import add
from tests.engine.test_slo_first import FAST, either_scheduler

BY_CONTEXT = replace(DECODE, ms_per_context_token=0.02)
"""A context of 10 blocks adds 6.4 ms to a step of 10 ms."""


def background(rig, name, num_blocks=40, **more):
    return add(rig, name, num_blocks, session=wire.session_id(name, "", wire.BACKGROUND), **more)


def num_pauses(rig):
    return rig.coda.counters["background_pauses"]


@pytest.mark.parametrize("admission", ["slo-first", "tiered-aging", "fifo"])
def test_interactive_request_passes_a_queue_of_background_ones(admission):
    rig = Rig("coda", costs=FAST, admission=admission, hold_ms=0)
    for number in range(100):
        background(rig, str(number))
    add(rig, "person")
    rig.drain()
    assert rig.admitted[0] == "person" and len(rig.ended) == 101


@either_scheduler
@pytest.mark.parametrize("limit", [{"dram": 200}, {"dram": 0}, {"gpu": 200, "slots": 4}], ids=str)
def test_background_requests_are_paused_at_once_and_finish_later(is_async, limit):
    rig = Rig("coda", costs=FAST, is_async=is_async, **limit)
    jobs = [background(rig, str(number), 12, output=100) for number in range(4)]
    rig.run_until(lambda: all(len(times) > 5 for times in jobs))
    person = add(rig, "person", output=10)
    rig.drain()
    assert rig.ended[0] == "person" and person[1] - person[0] < 200  # Its prefill takes 128 ms.
    assert num_pauses(rig) == (1 if "slots" in limit else 3)
    assert [len(times) for times in jobs] == [101] * 4


def test_background_request_is_paused_before_an_interactive_one_that_has_time_to_spare():
    rig = Rig("coda", dram=200, costs=FAST)
    first = add(rig, "first", 20, output=400)
    background(rig, "job", 20, output=400)
    rig.run_until(lambda: len(first) > 100)
    add(rig, "second", 20, output=10)
    rig.run_until(lambda: rig.ended)
    assert (rig.coda.counters["pauses"], num_pauses(rig)) == (0, 1)


def test_vllm_preempts_a_background_request_when_an_answer_outgrows_the_memory():
    rig = Rig("coda", dram=200, costs=FAST)
    background(rig, "job", 30, output=500)
    rig.step()
    add(rig, "person", 30, output=200)
    requests = dict(rig.scheduler.requests)
    rig.drain()
    assert requests["job"].num_preemptions and not requests["person"].num_preemptions


@either_scheduler
@pytest.mark.parametrize("share", [0.1, 0.3, 0.5])
def test_background_work_takes_its_share_of_the_time_and_no_more(is_async, share):
    def answer_ms(num_jobs):
        options = {"decode": BY_CONTEXT, "is_async": is_async, "background_share": share}
        rig = Rig("coda", gpu=200, costs=FAST, **options)
        for number in range(num_jobs):
            background(rig, str(number), 10, output=900)
        rig.step()
        person = add(rig, "person", 10, output=200)
        rig.run_until(lambda: rig.ended)
        return person[-1] - person[1]

    assert 1 - answer_ms(0) / answer_ms(6) == pytest.approx(share, abs=0.02)


def test_drafts_are_sized_for_the_requests_that_are_in_the_step():
    def usual_drafts(num_jobs):
        """A row's cost grows with its tokens up to 24, as where each token wakes more experts."""
        decode = DecodeCosts(Curve((1, 24, 512), (5, 40, 45)), 0.002, 0)
        rig, counts = Rig("coda", gpu=600, costs=FAST, decode=decode, drafts=True), Counter()
        for number in range(num_jobs):
            background(rig, str(number), 20, output=2000)
        rig.run_until(lambda: not rig.scheduler.waiting)
        add(rig, "person", 2, output=900)
        while "person" not in rig.ended:
            for name, num_tokens in rig.step().num_scheduled_tokens.items():
                counts[name, num_tokens - 1] += 1
        return {name: num_drafts for (name, num_drafts), _ in counts.most_common()[::-1]}

    alone, mixed = usual_drafts(0), usual_drafts(8)
    assert alone["person"] == mixed["person"] < mixed["0"] == 7


def test_background_requests_alone_never_sit_out_a_step():
    rig = Rig("coda", costs=FAST, decode=BY_CONTEXT)
    background(rig, "job", 30, output=100)
    add(rig, "person", 10, output=2)
    rig.run_until(lambda: rig.ended)
    assert all(rig.step().num_scheduled_tokens for _ in range(50))


@either_scheduler
def test_long_background_prefill_leaves_tokens_to_a_new_request(is_async):
    rig = Rig("coda", gpu=400, costs=FAST, batch_tokens=2 * BLOCK, is_async=is_async)
    background(rig, "job", 300)
    rig.step()
    add(rig, "person", 1)
    assert "person" in rig.step().num_scheduled_tokens
    rig.drain()


def test_room_of_a_persons_agent_is_kept_through_a_short_tool_call():
    rig = Rig("coda", costs=FAST)
    add(rig, "other", 1, output=900)
    rig.add("round", context("agent", 30), session="agent")
    rig.run_until(lambda: rig.ended)
    rig.coda.sessions.end_round("agent", ["bash"])
    job = background(rig, "job")
    rig.run_until(lambda: len(job) > 1)
    assert job[1] - job[0] == pytest.approx(PRESETS["coda"].slo_first.hold_ms, rel=0.1)


@pytest.mark.parametrize("idle_ms", [0, AWAY_MS + 1], ids=["present", "away"])
def test_background_kv_is_evicted_first_unless_the_person_is_away(idle_ms):
    rig = Rig("coda", dram=64, costs=FAST)
    person, job = context("person", 25), context("job", 25)
    rig.play("person", person, tools=[])
    rig.wait(idle_ms)
    rig.play(wire.session_id("job", "", wire.BACKGROUND), job)
    rig.coda.sessions.end_round("job", ["Read"])
    rig.play("new", context("new", 30))
    kept, evicted = (job, person) if idle_ms else (person, job)
    assert rig.on_gpu(kept) == rig.in_dram(kept) == 25
    assert rig.on_gpu(evicted) < 25 > rig.in_dram(evicted)


def keep_full(rig, until_ms):
    """Interactive requests that each take most of the memory, with one always waiting."""
    answers = []
    while rig.clock.now_ms < until_ms:
        if sum(len(times) == 1 for times in answers[-3:]) < 2:
            answers.append(add(rig, f"person {len(answers)}", output=20))
        rig.step()
    return answers


@either_scheduler
def test_oldest_background_request_gets_a_turn_after_the_longest_wait(is_async):
    rig = Rig("coda", dram=200, costs=FAST, is_async=is_async, background_max_wait_ms=3_000)
    job = background(rig, "job", output=50)
    keep_full(rig, 5_000)
    assert 3_000 < job[1] < 3_400 and len(job) == 51 and not num_pauses(rig)


def test_overdue_background_requests_take_only_their_share_from_waiting_people():
    rig = Rig("coda", costs=FAST, background_max_wait_ms=2_000, background_share=0.25)
    jobs = [background(rig, str(number), output=20) for number in range(100)]
    answers = keep_full(rig, 14_000)
    done = [name for name in rig.ended if name.isdigit()]
    assert done == [str(number) for number in range(len(done))] and len(jobs[5]) == 21
    assert len(done) < sum(times[0] > 2_000 for times in answers) / 2.5


def churn(rig, seed, background_share):
    """Random arrivals and aborts. Returns what each step ran."""
    rng, steps = random.Random(seed), []
    for number in range(500):
        if rng.random() < 0.15:
            is_background = rng.random() < background_share
            session, service_class = str(rng.randrange(12)), wire.CLASSES[is_background]
            hashes = context(number, rng.randrange(9, 30), context(session, 8))
            session_id = wire.session_id(session, "", service_class)
            rig.add(str(number), hashes, output=rng.randrange(1, 150), session=session_id)
        if rng.random() < 0.02 and (names := sorted(rig.scheduler.requests)):
            rig.scheduler.finish_requests(rng.choice(names), RequestStatus.FINISHED_ABORTED)
        steps.append(rig.step().num_scheduled_tokens)
    return steps


@either_scheduler
@pytest.mark.parametrize("by_priority", [False, True], ids=["fcfs", "priority"])
def test_without_background_requests_every_decision_is_as_without_classes(is_async, by_priority):
    options = {"dram": 100, "costs": FAST, "is_async": is_async, "by_priority": by_priority}
    on, off = (Rig("coda", classes=classes, **options) for classes in (True, False))
    assert churn(on, 0, 0) == churn(off, 0, 0)
    assert on.coda.counters["pauses"] and on.coda.classes and not off.coda.classes


@either_scheduler
def test_mixed_load_with_aborts_and_switches_ends_and_leaves_nothing_behind(is_async):
    rig = Rig("coda", dram=100, disk=200, costs=FAST, is_async=is_async, background_max_wait_ms=3e3)
    churn(rig, 1, 0.7)
    assert num_pauses(rig)
    for name in ("vllm", "coda"):
        rig.coda.set_policy(PRESETS[name], observe=False)
        rig.step()
    assert rig.coda.classes.num_background
    rig.drain()
    assert rig.pool.get_num_free_blocks() == 64 and not rig.coda.classes.num_background


def test_failure_among_classes_leaves_the_requests_to_vllm(monkeypatch):
    rig = Rig("coda", costs=FAST, decode=BY_CONTEXT)
    job = background(rig, "job", 20, output=50)
    add(rig, "person", 10, output=50)
    rig.run_until(lambda: rig.coda.classes.left_out)
    monkeypatch.setattr(type(rig.coda.classes), "_divide_step", lambda _: 1 / 0)
    rig.run_until(lambda: len(rig.ended) == 2)
    assert len(job) == 51 and rig.worker.telemetry.snapshot().num_background is None


def test_snapshot_tells_the_room_that_an_interactive_request_would_find():
    rig = Rig("coda", costs=FAST)
    assert rig.worker.telemetry.snapshot().num_background == 0
    for number in range(3):
        background(rig, str(number), output=9)
    rig.step()
    snapshot = rig.worker.telemetry.snapshot()
    assert (snapshot.num_background, snapshot.interactive_room_tokens) == (3, 64 * BLOCK)
    assert snapshot.room_tokens < 0


def test_a_step_does_no_more_work_with_more_background_requests_waiting():
    def work(num_waiting):
        rig, lines = Rig("coda", dram=64, costs=FAST, background_max_wait_ms=50), 0
        for number in range(num_waiting):
            background(rig, str(number), 14, output=3)
        for number in range(24):
            if number % 6 == 0:
                lines += num_lines_run(lambda n=number: add(rig, f"person {n}", 20, output=2))
            lines += num_lines_run(rig.step) + num_lines_run(rig.worker.telemetry.snapshot)
        assert "person 12" in rig.ended and rig.coda.guard.is_sound
        return lines

    assert work(2000) < 1.25 * work(300)

"""Floods, overflow to another model, and background work before workers that have no classes."""

import asyncio
import contextlib
from collections import Counter

import pytest

from coda import wire
from coda.errors import UserError
from coda.gateway.config import Limits
from coda.gateway.limits import holding
from coda.gateway.limits.models import parse_model_limits, parse_overflows
from coda.settings import Slo
from tests.gateway.answers import APIS, CHAT, RESPONSES
from tests.gateway.mocks import (
    MockWorker,
    conversation,
    hang,
    hang_mid_stream,
    rig_of,
    stay_queued,
    until,
)
from tests.gateway.test_keys import sending
from tests.gateway.test_users import user, users_file

KEYS = ["ci", "ann", "bob"]
BACKGROUND = {wire.CLASS_HEADER: wire.BACKGROUND}


async def hang_unless_quick(seen):
    if b"quick" in seen.body:
        return await seen.answer()
    return await (hang_mid_stream if seen.json.get("stream") else hang)(seen)


def two_models(**more):
    return [MockWorker(models=[name], script=hang_unless_quick, **more) for name in ("a", "b")]


def long(rig, model, key, text="long", headers=None, **more):
    body = conversation(CHAT, text, model=model, **{"stream": True} | more)
    return rig.post(CHAT, body, headers=sending(key) | (headers or {}))


async def quick(rig, model, key, text="quick", **more):
    return (await long(rig, model, key, text, stream=False, **more)).status


@contextlib.asynccontextmanager
async def pending(requests):
    tasks = [asyncio.create_task(request) for request in requests]
    try:
        yield tasks
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


async def test_flood_of_one_model_locks_out_no_other_model_class_or_light_user():
    async with rig_of(two_models(), api_keys=KEYS, limits=Limits(max_requests=16)) as rig:
        flood = await asyncio.gather(*(long(rig, "a", "ci") for _ in range(40)))
        assert Counter(answer.status for answer in flood) == {200: 16, 429: 24}
        refusal = await (await long(rig, "a", "ci")).text()
        assert "limit of 16 open interactive requests (--max-requests)" in refusal

        async with pending(long(rig, "a", "ci") for _ in range(200)):
            others = [long(rig, "b", key) for key in KEYS * 5]
            others += [long(rig, "a", key) for key in ("ann", "bob") * 3]
            others.append(long(rig, "a", "ci", headers=BACKGROUND))
            answers = await asyncio.gather(*others)
        assert [answer.status for answer in answers] == [200] * 22
        for answer in (*flood, *answers):
            answer.close()
        await until(lambda: rig.gateway.metrics.num_open == 0)
        assert await quick(rig, "a", "ci") == 200


async def test_past_the_limit_each_user_gets_an_equal_share_and_twice_the_limit_is_the_end():
    keys = [str(number) for number in range(9)]
    async with rig_of(two_models(), api_keys=keys, limits=Limits(max_requests=12)) as rig:
        streams = [[await long(rig, "a", key) for _ in range(13)] for key in keys[:5]]
        assert [sum(s.status == 200 for s in own) for own in streams] == [12, 6, 4, 2, 0]


async def test_flood_of_large_bodies_leaves_memory_for_others():
    limits = Limits(max_body_bytes=20_000, max_buffered_bytes=200_000)
    async with rig_of(two_models(), api_keys=KEYS, limits=limits) as rig:
        text, worker = "x" * 10_000, rig.workers[0]
        async with pending(long(rig, "a", "ci", text, stream=False) for _ in range(40)) as flood:
            await until(lambda: worker.num_open + sum(task.done() for task in flood) == 40)
            assert 5 < worker.num_open < 20
            assert await quick(rig, "a", "ann", "quick" + text) == 200
            assert await quick(rig, "b", "bob", "quick" + text) == 200


async def test_full_model_overflows_for_heavy_users_that_may_use_the_other(tmp_path):
    text = user("ci") + user("ann") + user("bob", 'models = ["a"]')
    config = {"users_file": users_file(tmp_path, text), "overflows": {"a": "b"}}
    limits = Limits(max_requests_by_model={"a": 4, "b": 1})
    workers = first, second = two_models()
    second.window = 1000
    async with rig_of(workers, limits=limits, aliases=["best=a"], **config) as rig:
        streams = [await long(rig, "a", key) for key in ("sk-ci", "sk-bob") * 2]
        assert await quick(rig, "a", "sk-ann") == 200 and not second.seen
        assert await quick(rig, "a", "sk-bob") == 429
        assert await quick(rig, "a", "sk-ci", "quick" * 1000) == 429
        streams.append(await long(rig, "best", "sk-ci", service_tier="auto"))
        assert (len(first.seen), [seen.json["model"] for seen in second.seen]) == (5, ["b"])
        assert "--model-max-requests" in await (await long(rig, "a", "sk-ci")).text()
        assert await rig.metric("overflows_total", "sk-ann") == 1


async def test_model_without_workers_overflows_and_a_stored_response_stays_where_it_went():
    workers = first, second = two_models()
    async with rig_of(workers, overflows={"gone": "a", "a": "b"}) as rig:
        assert (await rig.round(CHAT, conversation(CHAT, "quick", model="gone"))).worker is first
        rig.gateway.pool.drain(first.url)
        body = conversation(RESPONSES, "quick", model="a")
        stored = await (await rig.post(RESPONSES, body)).json()
        rig.gateway.pool.undrain(first.url)
        seen = await rig.round(RESPONSES, body | {"previous_response_id": stored["id"]})
        assert (seen.worker, seen.json["model"]) == (second, "b")


@pytest.mark.parametrize(
    ("parse", "texts", "cause"),
    [
        (parse_overflows, ["a=a"], "circle, from 'a' to 'a'"),
        (parse_overflows, ["c=a", "a=b", "b=a"], "circle, from 'a' to 'b' to 'a'"),
        (parse_overflows, ["a=b", "a=c"], "twice"),
        (parse_overflows, ["a"], "MODEL=OTHER"),
        (parse_model_limits, ["a=0"], "above 0"),
        (parse_model_limits, ["a=²"], "above 0"),
    ],
)
def test_bad_flag_about_models_is_refused(parse, texts, cause):
    with pytest.raises(UserError, match=cause):
        parse(texts)


def job(rig, key="ci", text="long", **more):
    return long(rig, "mock", key, text, BACKGROUND, **more)


@contextlib.asynccontextmanager
async def holding_rig(workers, per_worker=2, **config):
    """Each worker has just served a person."""
    limits = Limits(background_per_worker=per_worker)
    async with rig_of(workers, api_keys=KEYS, limits=limits, **config) as rig:
        rig.script(hang_unless_quick)
        for number, worker in enumerate(rig.workers):
            await quick(rig, "mock", "ann", f"quick {number}")
            assert worker.seen.pop()
        yield rig


async def test_stock_vllm_gets_a_few_background_requests_and_users_take_turns(monkeypatch):
    async with holding_rig(1) as rig, pending(job(rig) for _ in range(20)) as jobs:
        (worker,) = rig.workers
        await until(lambda: rig.gateway.metrics.num_open == 20 and worker.num_open == 2)
        async with pending([job(rig, "bob", "bob's")]):
            assert await quick(rig, "mock", "ann") == 200
            assert await rig.metric("held_requests", "ann") == 19
            await until(lambda: sum(task.done() for task in jobs) == 2)
            for task in [task for task in jobs if task.done()]:
                task.result().close()
            await until(lambda: len(worker.seen) == 5)
            assert worker.num_open == 2 and any(b"bob's" in s.body for s in worker.seen[3:])
            monkeypatch.setattr(holding, "QUIET_S", 0)
            await until(lambda: worker.num_open == 2 * holding.QUIET_FACTOR)


@pytest.mark.parametrize(
    ("snapshot", "per_worker", "num_sent"),
    [({"num_background": 0}, 2, 9), ({}, 2, 2), (None, 0, 9)],
)
async def test_only_a_worker_without_classes_is_spared(snapshot, per_worker, num_sent):
    async with (
        holding_rig([MockWorker(snapshot)], per_worker) as rig,
        pending(job(rig) for _ in range(9)),
    ):
        await until(lambda: rig.gateway.metrics.num_open == 9)
        assert await rig.metric("held_requests", "ann") == 9 - num_sent == 9 - rig.loads[0]


@pytest.mark.parametrize("path", APIS)
async def test_held_stream_gets_heartbeats_and_then_its_answer(path):
    async with holding_rig(1, 1, timing={"heartbeat_s": 0.01, "header_wait_s": 0.02}) as rig:
        first, body = await job(rig), conversation(path, "quick", stream=True)
        held = await rig.post(path, body, headers=sending("ci") | BACKGROUND)
        assert b"ping" in await held.content.readline() and len(rig.workers[0].seen) == 1
        first.close()
        assert b"Done." in await held.read()


async def test_background_requests_do_not_count_against_the_slo():
    async with rig_of([MockWorker(script=stay_queued)], slo=Slo(0, 0)) as rig:
        stream = await job(rig)
        assert (
            await rig.metric("slo_requests_total") == await rig.metric("longest_wait_seconds") == 0
        )
        person = await long(rig, "mock", "ann")
        assert await rig.metric("slo_requests_total", outcome="missed") == 1
        assert stream.status == person.status == 200


async def test_held_request_waits_a_while_for_the_worker_with_its_context(monkeypatch):
    async with holding_rig(2, 1) as rig:
        body, headers = conversation(CHAT, "quick"), sending("ci") | BACKGROUND
        home = (await rig.round(CHAT, body, "s", headers)).worker
        streams = [await job(rig, text=text) for text in ("one", "two")]
        other = next(worker for worker in rig.workers if worker is not home)
        async with pending([rig.round(CHAT, body, "s", headers)]) as (round_,):
            streams[b"two" in other.seen[-1].body].close()
            await until(lambda: not other.num_open)
            await asyncio.sleep(0.1)
            assert not round_.done()
            monkeypatch.setattr(holding, "HOME_WAIT_S", 0)
            assert (await round_).worker is other


async def test_held_requests_end_when_their_clients_leave_or_the_workers_do():
    async with holding_rig(1, 1) as rig:
        stream = await job(rig)
        async with pending(job(rig) for _ in range(10)):
            await until(lambda: rig.gateway.metrics.num_open == 11)
        await until(lambda: rig.gateway.metrics.num_open == 1)
        async with pending([job(rig)]) as (held,):
            await until(lambda: rig.gateway.metrics.num_open == 2)
            rig.gateway.pool.drain(rig.workers[0].url)
            assert (await held).status == 503
        assert await rig.metric("held_requests", "ann") == 0 and len(rig.workers[0].seen) == 1
        stream.close()

"""Workers that are added, drained and removed while the gateway serves."""

import asyncio
import random

import pytest

from coda.policy.routing import Router
from tests.gateway.answers import CHAT, DONE
from tests.gateway.mocks import (
    MockWorker,
    conversation,
    finishing_on,
    gateway_before,
    hang,
    hang_mid_stream,
    rig_of,
    running,
    until,
)

STREAM = conversation(CHAT, stream=True)


async def test_gateway_without_workers_lives_and_serves_once_one_is_added():
    async with running(1) as (worker,), gateway_before([worker], workers=[]) as rig:
        assert (await rig.post()).status == 503
        assert (await rig.client.get(rig.url + "/health")).status == 503
        assert (await rig.client.get(rig.url + "/health/live")).status == 200
        added = rig.gateway.pool.add(worker.url)
        assert rig.gateway.pool.add(worker.url + "/v1/") is added
        await rig.gateway.wait_ready()
        assert (await rig.round()).worker is worker


async def test_drained_worker_gets_nothing_new_and_is_still_watched():
    async with rig_of([MockWorker({}), MockWorker({})]) as rig:
        home = (await rig.round(session="s")).worker
        rig.gateway.pool.drain(home.url)
        await home.published()
        for session in ("s", "t", "u"):
            assert (await rig.round(session=session)).worker is not home
        rig.gateway.pool.undrain(home.url)
        assert (await rig.round(session="v")).worker is home
        assert await rig.metric("worker_ejections_total") == 0
        with pytest.raises(KeyError):
            rig.gateway.pool.drain("no URL")


async def test_removal_waits_for_open_streams_and_then_leaves_the_worker_alone():
    may_finish = asyncio.Event()
    async with rig_of([MockWorker(script=finishing_on(may_finish)), MockWorker()]) as rig:
        leaving, staying = rig.workers
        response = await rig.post(CHAT, STREAM, "s")
        removal = asyncio.create_task(rig.gateway.pool.remove(leaving.url, timeout_s=60))
        await until(lambda: rig.available == [False, True])
        assert (await rig.round(session="s")).worker is staying
        assert not removal.done()
        may_finish.set()
        assert b"Done." in await response.read()
        await removal
        assert [worker.link.url for worker in rig.gateway.workers] == [staying.url]
        await until(lambda: not leaving._server.connections)


@pytest.mark.parametrize(("script", "ending"), [(hang, b"Done."), (hang_mid_stream, b"removed")])
async def test_requests_that_outlast_a_removal_move_or_fail(script, ending):
    async with rig_of([MockWorker(script=script), MockWorker()]) as rig:
        lost, pool = rig.workers[0], rig.gateway.pool
        request = asyncio.create_task(rig.post(CHAT, STREAM))
        await until(lambda: lost.seen and (script is hang or request.done()))
        patient = asyncio.create_task(pool.remove(lost.url, timeout_s=600))
        await asyncio.sleep(0)
        await pool.remove(lost.url, timeout_s=0)
        await patient
        answer = await (await request).read()
        assert ending in answer and answer.endswith(DONE)


async def test_adding_calls_off_a_removal_but_not_an_operators_drain():
    async with rig_of(timing={"drain_timeout_s": 0}) as rig:
        pool, before = rig.gateway.pool, list(rig.gateway.workers)
        pool.drain(rig.workers[0].url)
        pool.set([])
        pool.set(worker.url for worker in rig.workers)
        await asyncio.sleep(0.05)
        assert rig.gateway.workers == before
        assert rig.available == [False, True]


async def test_no_request_fails_while_the_set_keeps_changing():
    async def slowly(seen):
        await asyncio.sleep(0.01)
        return await seen.answer()

    async def agent(name):
        for _ in range(15):
            response = await rig.post(CHAT, STREAM, name)
            assert b"Done." in await response.read()

    rng = random.Random(0)
    async with rig_of(5, timing={"drain_timeout_s": 30}) as rig:
        rig.script(slowly)
        anchor, *others = (worker.url for worker in rig.workers)
        agents = asyncio.gather(*(agent(f"s{number}") for number in range(10)))
        while not agents.done():
            rig.gateway.pool.set([anchor, *rng.sample(others, 2)])
            await asyncio.sleep(0.03)
        await agents
        await until(lambda: rig.loads == [0, 0, 0])
    assert sum(len(worker.seen) for worker in rig.workers) == 150


async def test_failing_policy_is_logged_once_and_routing_goes_by_least_load(monkeypatch, caplog):
    async with rig_of([MockWorker({"num_running": 5}), MockWorker({})]) as rig:
        monkeypatch.setattr(Router, "choose", lambda *_: 1 / 0)
        for session in "abc":
            assert (await rig.round(session=session)).worker is rig.workers[1]
    assert sum("ZeroDivisionError" in message for message in caplog.messages) == 1

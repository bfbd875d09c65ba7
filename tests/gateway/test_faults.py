"""Workers that die, hang, stall or refuse, and a gateway that shuts down."""

import asyncio
import itertools
import json
import re
import time

import aiohttp
import anthropic
import openai
import pytest
from aiohttp import web

from coda.gateway.workers import monitor
from tests.gateway.answers import APIS, CHAT, MESSAGES, RESPONSES, Turn
from tests.gateway.mocks import (
    TRIAL_PROMPT,
    MockWorker,
    Seen,
    conversation,
    drop_connection,
    finishing_on,
    hang,
    hang_mid_stream,
    rig_of,
    stay_queued,
    until,
)

NO_MORE_PROBES = {"probe_interval_s": 60}


def failing(status):
    async def script(seen):
        return web.Response(status=status, text="<html>No</html>")

    return script


async def die_after_headers(seen):
    await seen.stream()
    await asyncio.sleep(0.1)
    await drop_connection(seen)


async def not_http(seen):
    seen.request.transport.write(b"SSH-2.0\r\n\r\n")
    await hang(seen)


@pytest.mark.parametrize(
    "script", [drop_connection, die_after_headers, not_http, failing(500), failing(503)]
)
async def test_request_moves_on_until_its_first_event(script):
    turn = Turn()
    workers = [MockWorker(script=script), MockWorker(script=lambda seen: seen.answer(turn))]
    async with rig_of(workers, timing={"heartbeat_s": 0.02}) as rig:
        answer = await (await rig.post(CHAT, conversation(CHAT, stream=True), "s")).read()
        assert answer.replace(b": ping\n\n", b"") == b"".join(turn.events(CHAT))
        assert [len(worker.seen) for worker in workers] == [1, 1]
        assert (await rig.round(session="s")).worker is workers[1]


async def test_workers_that_refuse_connections_are_passed_over_before_any_probe():
    async with rig_of(4, timing=NO_MORE_PROBES) as rig:
        for worker in rig.workers[:3]:
            await worker.kill()
        await asyncio.sleep(0.05)
        assert (await rig.round()).worker is rig.workers[3]
        assert rig.available == [False, False, False, True]


async def test_request_that_kills_workers_reaches_only_two():
    async with rig_of(4) as rig:
        rig.script(drop_connection)
        response = await rig.post(MESSAGES)
        assert (response.status, (await response.json())["type"]) == (502, "error")
        assert sum(len(worker.seen) for worker in rig.workers) == 2


async def test_break_in_mid_stream_is_an_error_that_each_sdk_understands():
    async def die_inside_an_event(seen):
        await seen.stream(*Turn().through_first_token(seen.request.path), b'data: {"id":')
        await asyncio.sleep(0.05)
        await drop_connection(seen)

    request = {"model": "mock", "messages": [{"role": "user", "content": "Hi"}], "stream": True}
    async with rig_of() as rig:
        rig.script(die_inside_an_event)
        async with openai.AsyncOpenAI(base_url=rig.url + "/v1", api_key="none") as client:
            with pytest.raises(openai.APIError, match="worker closed the connection"):
                [chunk async for chunk in await client.chat.completions.create(**request)]
            stream = await client.responses.create(model="mock", input="Hi", stream=True)
            created, *_, failed = [event async for event in stream]
            assert (failed.type, failed.response.id) == ("response.failed", created.response.id)
        async with anthropic.AsyncAnthropic(base_url=rig.url, api_key="none") as client:
            with pytest.raises(anthropic.APIStatusError, match="worker closed the connection"):
                [event async for event in await client.messages.create(**request, max_tokens=9)]
        assert sum(len(worker.seen) for worker in rig.workers) == 3


@pytest.mark.parametrize("status", [400, 404, 429, 500])
async def test_requests_that_fail_everywhere_count_against_no_worker(status):
    async with rig_of() as rig:
        rig.script(failing(status))
        for _ in range(20):
            response = await rig.post()
            assert response.status == status
            assert (await response.json())["error"]["message"]
        assert await rig.metric("worker_ejections_total") == 0


async def test_worker_that_alone_fails_is_out_until_it_generates_again():
    async with rig_of([MockWorker(script=failing(500)), MockWorker()]) as rig:
        for number in range(8):
            assert (await rig.post(session=f"s{number}")).status == 200
        probes = rig.workers[0].num_probes
        await until(lambda: rig.workers[0].num_probes > probes + 3)
        assert rig.available == [False, True]
        rig.script(Seen.answer)
        await until(lambda: all(rig.available))


async def test_no_worker_means_503_until_one_returns():
    async with rig_of(1) as rig:
        await rig.workers[0].kill()
        await until(lambda: rig.available == [False])
        response = await rig.post(MESSAGES)
        assert (response.status, response.headers["Retry-After"]) == (503, "5")
        assert (await response.json())["error"]["type"] == "overloaded_error"
        assert (await rig.client.get(rig.url + "/health")).status == 503
        await rig.workers[0].start()
        await rig.gateway.wait_ready()
        assert (await rig.client.get(rig.url + "/health")).status == 200
        assert (await rig.post()).status == 200


async def test_worker_that_never_answers_loses_its_requests_and_delays_no_other():
    async with rig_of(timing={"health_timeout_s": 1.5}) as rig:
        frozen, well = rig.workers
        await frozen.suffer("front end frozen")
        stuck = asyncio.create_task(rig.post(session="stuck"))
        await until(lambda: frozen.seen)
        assert (await rig.round(session="other")).worker is well
        assert not stuck.done()
        assert (await stuck).status == 200
        assert (len(well.seen), rig.available) == (2, [False, True])
        frozen.fault = None
        await until(lambda: all(rig.available))


async def test_unhealthy_worker_may_finish_the_streams_that_still_flow():
    async def keep_writing(seen):
        seen.worker.health = 503
        response = await seen.stream()
        for event in 30 * Turn().through_first_token(CHAT) + Turn().events(CHAT):
            await asyncio.sleep(0.015)
            await response.write(event)
        return response

    async with rig_of([MockWorker(script=keep_writing)], timing={"health_timeout_s": 0.5}) as rig:
        answer = await (await rig.post(CHAT, conversation(CHAT, stream=True))).read()
        assert b"Done." in answer
        assert rig.available == [False]


def _counting_metrics(step):
    counter = itertools.count(step=step)
    return lambda: f'vllm:kv_cache_usage_perc{{engine="0"}} {next(counter)}\n'


@pytest.mark.parametrize(
    "evidence", [{"snapshot": {"progress": 7}}, {"metrics": _counting_metrics(0)}, {}]
)
async def test_healthy_worker_without_progress_is_taken_out_until_it_generates(evidence):
    stalled = MockWorker(script=stay_queued, **evidence)
    timing = {"stall_timeout_s": 0.2, "health_timeout_s": 1}
    async with rig_of([stalled, MockWorker()], timing=timing) as rig:
        assert b"Done." in await (await rig.post(CHAT, conversation(CHAT, stream=True))).read()
        await until(lambda: stalled.seen[-1].json.get("prompt") == TRIAL_PROMPT)
        assert rig.available == [False, True]
        stalled.script = Seen.answer
        await until(lambda: all(rig.available))


@pytest.mark.parametrize("is_coda", [True, False])
async def test_worker_in_a_long_prefill_stays_in(is_coda):
    async def long_prefill(seen):
        for step in range(150):
            await asyncio.sleep(0.02)
            if is_coda:
                seen.worker.snapshot["progress"] = step
        return await seen.answer()

    worker = MockWorker({}) if is_coda else MockWorker(metrics=_counting_metrics(1))
    worker.script = long_prefill
    async with rig_of([worker], timing={"stall_timeout_s": 0.5}) as rig:
        assert (await rig.round()).worker is worker
        assert await rig.metric("worker_ejections_total") == 0


async def test_snapshot_that_cannot_be_read_leaves_routing_to_the_gateways_records():
    async with rig_of([MockWorker({"num_running": 9}), MockWorker({})]) as rig:
        assert rig.loads == [9, 0]
        rig.workers[0].snapshot["decode_lengths"] = "broken"
        await until(lambda: rig.loads == [0, 0])
        assert all(rig.available)


async def test_worker_that_refuses_our_key_is_not_the_clients_401():
    async with rig_of([MockWorker(script=failing(401))]) as rig:
        response = await rig.post()
        assert response.status == 502
        assert "--worker-key" in await response.text()


@pytest.mark.parametrize("path", APIS)
async def test_drain_ends_an_overdue_stream_with_an_error_event(path):
    worker = MockWorker(script=hang_mid_stream)
    async with aiohttp.ClientSession() as client:
        async with rig_of([worker], timing={"drain_timeout_s": 0.2}) as rig:
            response = await client.post(rig.url + path, json=conversation(path, stream=True))
            await response.content.readuntil(b"\n\n")
            rest, started = asyncio.create_task(response.content.read()), time.monotonic()
        assert time.monotonic() - started >= 0.2
        data = json.loads(re.findall(rb"data: (\{.*)", await rest)[-1])
    assert "shutdown" in (data["response"] if path == RESPONSES else data)["error"]["message"]


@pytest.mark.parametrize("drops_a_probe", [False, True])
async def test_pause_of_the_whole_host_costs_a_healthy_worker_no_request(drops_a_probe):
    """The mocks share the gateway's event loop, so `time.sleep` suspends them all together."""

    class Resuming(MockWorker):
        is_dropping = False

        async def _handle(self, request):
            if request.path == "/health" and self.is_dropping:
                self.is_dropping = False
                request.transport.abort()  # As uvicorn does when its keep-alive time has run out.
            return await super()._handle(request)

    finish = asyncio.Event()
    worker = Resuming({"progress": 7}, finishing_on(finish))
    stall_timeout_s = 60 if drops_a_probe else 1
    async with rig_of(
        [worker], timing={"health_timeout_s": 1, "stall_timeout_s": stall_timeout_s}
    ) as rig:
        response = await rig.post(CHAT, conversation(CHAT, stream=True))
        await asyncio.sleep(0.2)
        worker.is_dropping = drops_a_probe
        time.sleep(1.1)
        await asyncio.sleep(0.2)
        finish.set()
        assert b"error" not in await response.read()


async def test_restarted_worker_is_not_blamed_for_the_requests_that_its_crash_moved():
    finish = asyncio.Event()
    crashing, well = MockWorker(script=stay_queued), MockWorker(script=finishing_on(finish))
    async with rig_of([crashing, well]) as rig:
        rig.gateway.pool.drain(well.url)
        moved = [await rig.post(CHAT, conversation(CHAT, stream=True)) for _ in range(6)]
        rig.gateway.pool.undrain(well.url)
        await crashing.kill()
        await until(lambda: well.num_open == 6 and rig.available == [False, True])
        await crashing.start()
        await until(lambda: all(rig.available))
        finish.set()
        assert all([b"Done." in await response.read() for response in moved])
        assert all(rig.available)


async def test_probe_after_a_pause_avoids_the_connection_that_the_worker_is_about_to_close(
    monkeypatch,
):
    class Expiring(MockWorker):
        expired = ()

        async def _handle(self, request):
            if request.path == "/health" and request.protocol in self.expired:
                request.transport.abort()
            return await super()._handle(request)

    monkeypatch.setattr(monitor, "MAX_IDLE_S", 0.5)
    async with rig_of([worker := Expiring()], timing={"probe_interval_s": 0.2}) as rig:
        worker.expired, num_probes = worker._server.connections, worker.num_probes
        time.sleep(0.6)
        await until(lambda: worker.num_probes > num_probes + 1)
        assert await rig.metric("worker_ejections_total") == 0

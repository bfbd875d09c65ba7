import asyncio
from dataclasses import replace

import pytest

from coda import wire
from coda.gateway.config import Limits
from coda.gateway.reporting.scores import meets_slo
from coda.gateway.workers.events import CLIENT_LEFT, Round
from coda.settings import Routing, Slo
from tests.gateway.answers import APIS, CHAT, DONE, RESPONSES, chat_chunk
from tests.gateway.mocks import (
    MockWorker,
    conversation,
    drop_connection,
    hang,
    rig_of,
    stay_queued,
    until,
)

SLO = Slo(ttft_s=1, ttft_ms_per_1k=62.5, tbt_ms=100)
LENIENT = {"slo": Slo(ttft_s=60, tbt_ms=60_000)}
STRICT = {"slo": Slo(ttft_s=0, ttft_ms_per_1k=0)}
ROUND = Round(
    request_id="r",
    user="u",
    user_id="u",
    session=None,
    model="",
    endpoint="chat",
    is_stream=True,
    is_side_call=False,
    prompt_tokens=16_000,  # So its first token is due at 102.
    started_at=100.0,
    output_tokens=11,
)


def stream(path=CHAT):
    return conversation(path, stream=True)


@pytest.mark.parametrize(
    ("facts", "now", "verdict"),
    [
        ({"first_token_at": 102, "ended_at": 103, "status": 200}, 999, True),
        ({"first_token_at": 102.01, "ended_at": 102.5, "status": 200}, 999, False),
        ({"first_token_at": 101, "ended_at": 102.01, "status": 200}, 999, False),
        ({"first_token_at": 101, "ended_at": 101.01, "status": 200, "output_tokens": 1}, 999, True),
        ({}, 101.9, None),
        ({}, 102.1, False),
        ({"first_token_at": 101}, 101.5, None),
        ({"ended_at": 101, "status": CLIENT_LEFT}, 999, None),
        ({"ended_at": 103, "status": CLIENT_LEFT}, 999, False),
        ({"first_token_at": 101, "ended_at": 130, "status": CLIENT_LEFT}, 999, False),
        ({"ended_at": 100.1, "status": 502}, 999, False),
        ({"ended_at": 100.1, "status": 429}, 999, False),
        ({"ended_at": 100.1, "status": 400}, 999, None),
        ({"is_stream": False}, 999, None),
        ({"is_stream": False, "ended_at": 103, "status": 200}, 999, True),
        ({"is_stream": False, "ended_at": 103.1, "status": 200}, 999, False),
    ],
)
def test_verdict(facts, now, verdict):
    assert meets_slo(replace(ROUND, **facts), SLO, now) is verdict


@pytest.mark.parametrize("path", APIS)
async def test_round_counts_for_the_fleet_and_for_its_worker(path):
    async with rig_of(2, **LENIENT) as rig:
        url = (await rig.round(path, stream(path))).worker.url
        for name, labels in (("", {}), ("worker_", {"worker": url})):
            assert await rig.metric(f"{name}slo_requests_total", outcome="met", **labels) == 1
            assert await rig.metric(f"{name}ttft_seconds_bucket", le="250.0", **labels) == 1
            assert await rig.metric(f"{name}output_tokens_total", **labels) >= 1
        assert await rig.metric("worker_slo_requests_total") == 1


async def test_starving_request_misses_while_it_waits_and_only_once():
    async with rig_of([MockWorker(script=stay_queued)], **STRICT) as rig:
        response = await rig.post(CHAT, stream())
        assert await rig.metric("slo_requests_total", outcome="missed") == 1
        assert await rig.metric("longest_wait_seconds") > 0
        response.close()
        await until(lambda: rig.loads == [0])
        assert await rig.metric("slo_requests_total") == 1
        assert await rig.metric("longest_wait_seconds") == 0


async def test_opening_of_a_response_is_not_its_first_token():
    async with rig_of([MockWorker(script=stay_queued)], timing={"heartbeat_s": 0.05}) as rig:
        response = await rig.post(RESPONSES, stream(RESPONSES))
        assert b"ping" in await response.content.readline()
        assert await rig.metric("ttft_seconds_count") == 0


async def test_tokens_count_while_they_stream():
    async def script(seen):
        await seen.stream(*[chat_chunk({"content": "a"})] * 7)
        await hang(seen)

    async with rig_of([MockWorker(script=script)]) as rig:
        response = await rig.post(CHAT, stream())
        for _ in range(7):
            await response.content.readuntil(b"\n\n")
        assert await rig.metric("output_tokens_total") == 7


async def test_stream_of_drafts_without_usage_is_judged_by_its_workers_count():
    async def script(seen):
        await seen.stream(chat_chunk({"content": "many tokens at once"}))
        await asyncio.sleep(0.05)
        account = wire.Account(wire.Wait(tag=seen.request.headers[wire.TAG_HEADER]), 60_000)
        await seen.stream(chat_chunk({"content": "and more"}), DONE)
        await asyncio.sleep(0.05)
        seen.worker.snapshot["accounts"] = [account]
        return seen.response

    worker = MockWorker({"accounts": []}, script)
    async with rig_of([worker], slo=Slo(ttft_s=60, tbt_ms=1)) as rig:
        await rig.round(CHAT, stream())
        await worker.published()
        assert await rig.metric("output_tokens_total") == 60_000
        assert await rig.metric("slo_requests_total", outcome="met") == 1


async def test_refused_request_misses():
    worker = MockWorker(script=stay_queued)
    async with rig_of([worker], limits=Limits(max_requests=1), **LENIENT) as rig:
        held = await rig.post(CHAT, stream())
        assert (held.status, (await rig.post()).status) == (200, 429)
        assert await rig.metric("slo_requests_total", outcome="missed") == 1


async def test_miss_after_a_retry_is_charged_to_the_worker_that_failed():
    failing, serving = MockWorker(script=drop_connection), MockWorker()
    async with rig_of([failing, serving], routing=Routing.ROUND_ROBIN, **STRICT) as rig:
        await (await rig.post(CHAT, stream())).read()
        assert failing.seen and serving.seen
        missed = "worker_slo_requests_total"
        assert await rig.metric(missed, worker=failing.url, outcome="missed") == 1
        assert await rig.metric(missed, worker=serving.url) == 0
        assert await rig.metric("worker_output_tokens_total", worker=failing.url) == 0


async def test_wait_that_snapshots_repeat_counts_once_it_has_ended():
    waits = [
        wire.Wait("a", spent_ms={"memory": 1500, "of a later version": 1}),
        wire.Wait("b", spent_ms={"memory": 9000}, cause="memory"),
    ]
    async with rig_of([MockWorker(snapshot={"waits": waits})]) as rig:
        assert await rig.metric("worker_wait_seconds_total") == 1.5


async def test_worker_that_has_left_leaves_no_series_and_the_fleet_keeps_its_counts():
    def passed_on():
        return "coda_worker_admissions_reordered_total 1.0\n"

    leaving = MockWorker(snapshot={}, metrics=passed_on, script=hang)
    async with rig_of([leaving], **LENIENT) as rig:
        assert await rig.metric("coda_worker_admissions_reordered_total") == 1
        posting = asyncio.create_task(rig.post())
        await until(lambda: leaving.num_open)
        await rig.gateway.pool.remove(leaving.url, timeout_s=0)
        assert (await posting).status == 502
        assert leaving.url not in await (await rig.client.get(rig.url + "/metrics")).text()
        assert await rig.metric("slo_requests_total", outcome="missed") == 1
        assert not rig.gateway.scores._workers

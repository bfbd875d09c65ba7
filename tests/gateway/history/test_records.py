"""What the history says of each kind of request, through a real gateway."""

import asyncio
import json
import time

import pytest

from coda import wire
from coda.gateway.config import Limits
from coda.gateway.history import entry, explain, ledger, record
from coda.gateway.history.questions import REQUESTS_PATH, USAGE_PATH
from coda.gateway.workers import events
from coda.settings import Routing
from tests.gateway.answers import APIS, CHAT, DONE, MESSAGES, RESPONSES, Turn, chat_chunk
from tests.gateway.history.rig import (
    ADMIN,
    ALL_DAYS,
    ANN,
    MALLORY,
    MARKUP,
    bearer,
    coda_worker,
    in_file,
    keyed,
    play,
    records,
    report,
    usage_by_user,
)
from tests.gateway.mocks import (
    MockWorker,
    Seen,
    conversation,
    drop_connection,
    hang,
    hang_mid_stream,
    rig_of,
    stay_queued,
    until,
)

STREAM = conversation(CHAT, stream=True)
TOKEN = chat_chunk({"content": "a"})


@pytest.mark.parametrize("path", APIS)
async def test_request_is_found_by_each_id_that_its_client_gets(path):
    async with rig_of([coda_worker(), MockWorker()], routing=Routing.ROUND_ROBIN) as rig:
        for _ in rig.workers:
            response = await rig.post(path, headers={"anthropic-version": "2023-06-01"})
            request_id = response.headers["X-Request-Id"]
            ids = (await response.json())["id"], response.headers["request-id"], request_id
            for id_ in (*ids, f"chatcmpl-{request_id}"):
                assert [r.request_id for r in await records(rig, id=id_)] == [request_id]
            assert await records(rig, id=request_id[:-1]) == []
        coda, stock = await records(rig)
    assert (coda.preset, coda.gpu_ms, coda.cached_tokens) == ("coda", 250, 45_000)
    assert (stock.preset, stock.gpu_ms, stock.cached_tokens) == ("stock vLLM", None, None)


async def test_parts_cover_the_time_from_the_upload_through_a_retry_a_pause_and_a_stall(
    monkeypatch,
):
    for module in (events, entry, record):
        monkeypatch.setattr(module, "STALL_S", 0.1)

    async def slow(seen):
        await asyncio.sleep(0.05)
        for gap_s in (0.15, 0.3, 0):
            await seen.stream(TOKEN)
            await asyncio.sleep(gap_s)
        report(seen, {"memory": 50}, decode_ms=300, paused_ms=150, num_pauses=1, output_tokens=3)
        return await seen.stream(DONE)

    async def failing(seen):
        await asyncio.sleep(0.05)
        await drop_connection(seen)

    async def upload():
        body = json.dumps(STREAM).encode()
        yield body[:10]
        await asyncio.sleep(0.1)
        yield body[10:]

    workers = [MockWorker(script=failing), coda_worker()]
    workers[1].script = slow
    async with rig_of(workers, routing=Routing.ROUND_ROBIN) as rig:
        began = time.monotonic()
        await (await rig.client.post(rig.url + CHAT, data=upload())).read()
        measured_ms = (time.monotonic() - began) * 1000
        (found,) = await records(rig)
    parts = found.parts_ms
    assert 640 <= sum(parts.values()) == found.duration_ms <= measured_ms + 3
    assert parts["upload"] >= 50 and parts["retry"] >= 45 and parts["stalled"] >= 280
    assert (parts["memory"], parts["paused"]) == (50, 150) and found.longest_gap_ms >= 200
    assert "paused once, for 150 ms" in explain.verdict(found) and explain.tone(found) != "good"


@pytest.mark.parametrize(
    ("path", "stream", "script"),
    [(CHAT, True, hang_mid_stream), (MESSAGES, True, hang_mid_stream), (RESPONSES, False, hang)],
)
async def test_cancelled_request_gets_the_workers_counts_even_if_they_come_late(
    path, stream, script
):
    worker = coda_worker()
    worker.script = script
    async with rig_of([worker]) as rig:
        posting = asyncio.create_task(rig.post(path, conversation(path, stream=stream)))
        await until(lambda: worker.seen)
        (await posting).close() if stream else posting.cancel()
        await until(lambda: not worker.num_open)
        assert (await usage_by_user(rig))["anyone"].estimated == 1
        report(worker.seen[0], prompt_tokens=5091, output_tokens=17)
        await worker.published()
        usage = (await usage_by_user(rig))["anyone"]
        (found,) = await records(rig)
    assert (usage.requests, usage.estimated, usage.gpu_ms) == (1, 0, 250)
    assert (usage.prompt_tokens, usage.output_tokens) == (5091, 17)
    assert (found.status, found.output_tokens, found.is_output_estimated) == (499, 17, False)


async def test_choices_add_up_and_a_prompt_that_was_never_computed_costs_nothing():
    async def two_choices(seen):
        report(seen, prompt_tokens=100, output_tokens=5)
        report(seen, prompt_tokens=100, output_tokens=7)
        return await seen.stream(TOKEN, DONE)

    async with rig_of([worker := coda_worker()]) as rig:
        worker.script = two_choices
        await play(rig)
        worker.script = stay_queued
        (await rig.post(CHAT, STREAM)).close()
        await until(lambda: not worker.num_open)
        report(worker.seen[-1], output_tokens=0, gpu_ms=0)
        await worker.published()
        usage = (await usage_by_user(rig))["anyone"]
    assert (usage.requests, usage.prompt_tokens, usage.output_tokens) == (2, 200, 12)


async def test_open_request_says_what_it_waits_for():
    async with rig_of([worker := coda_worker()]) as rig:
        worker.script = stay_queued
        response = await rig.post(CHAT, STREAM)
        tag = worker.seen[0].request.headers[wire.TAG_HEADER]
        worker.snapshot["waits"] = [wire.Wait(spent_ms={"intake": 1}, cause="memory", tag=tag)]
        await worker.published()
        (found,) = await records(rig)
        assert await usage_by_user(rig) == {}
        response.close()
    assert found.status == record.OPEN and max(found.parts_ms, key=found.parts_ms.get) == "memory"
    assert "it was waiting for room in KV memory." in next(explain.circumstances(found))


async def test_task_runs_to_the_first_round_without_a_tool_call():
    async with rig_of([worker := MockWorker()]) as rig:
        for session, tools in (("a", 1), ("b", 0), ("a", 1), ("a", 0), ("a", 0), ("b", 1)):
            turn = Turn(tools=[("bash", {})] * tools)
            worker.script = lambda seen, turn=turn: seen.answer(turn)
            await play(rig, session=session)
        await rig.round(CHAT, conversation(CHAT, tools=[]), "b")  # A call for a title.
        found, usage = await records(rig), (await usage_by_user(rig))["anyone"]
    assert [r.task_rounds for r in found] == [None, 1, None, 3, 1, None, None]
    assert found[3].task_ms == pytest.approx(sum(found[i].duration_ms for i in (0, 2, 3)), abs=5)
    assert (usage.requests, usage.tasks) == (7, 3)


async def test_refusals_are_kept_and_no_text_is(tmp_path):
    async def quoting(seen):
        return await seen.stream(b'data: {"error": {"message": "SECRET", "code": 500}}\n\n')

    config = {"limits": Limits(max_requests=1), **in_file(path := tmp_path / "history")}
    async with keyed([worker := MockWorker()], tmp_path, **config) as rig:
        worker.script = lambda seen: seen.answer(Turn("SECRET", [("bash", {"a": "SECRET"})]))
        secret = conversation(CHAT, "SECRET", stream=True, model="SECRET")
        await rig.round(CHAT, secret, "SECRET", bearer(ANN))
        await rig.post(CHAT, b'{"messages": "SECRET"}', headers=bearer(ANN))
        worker.script = quoting
        await (await rig.post(CHAT, secret, headers=bearer(ANN))).read()
        worker.script = stay_queued
        held = await rig.post(CHAT, secret, headers=bearer(ANN))
        refusal = await rig.post(headers=bearer(ANN))
        assert [r.status for r in await records(rig, ANN)] == [200, 400, 500, record.OPEN, 429]
        (refused,) = await records(rig, ANN, id=refusal.headers["X-Request-Id"])
        assert (await usage_by_user(rig, ANN))["Ann"].refused == 1
        held.close()
    assert "refused with HTTP 429" in explain.verdict(refused) and "open" in refused.failure
    stored = path.read_bytes()
    assert b"bash" in stored and b"SECRET" not in stored and ANN.encode() not in stored
    assert path.stat().st_mode & 0o777 == 0o600


async def test_user_sees_only_their_own_even_under_anothers_request_id(tmp_path):
    async with keyed([worker := coda_worker()], tmp_path) as rig:
        await play(rig, ANN, request_id="1")
        worker.script = Seen.answer
        await play(rig, MALLORY, request_id="1")
        assert [(r.user, r.gpu_ms) for r in await records(rig, ADMIN, id="1")] == [
            ("Ann", 250),
            (MARKUP, None),
        ]
        for query in ({}, {"id": "1"}):
            assert [r.user for r in await records(rig, MALLORY, **query)] == [MARKUP]
        assert list(await usage_by_user(rig, MALLORY)) == [MARKUP]
        times = {"since": 0, "until": 2**32, "user": "Ann"}
        assert [r.user for r in await records(rig, ADMIN, **times)] == ["Ann"]
        for path, query in ((REQUESTS_PATH, times), (USAGE_PATH, {**ALL_DAYS, "user": "Ann"})):
            for key, status in ((ANN, 200), (MALLORY, 403), (None, 401)):
                response = await rig.client.get(rig.url + path, params=query, headers=bearer(key))
                assert response.status == status


@pytest.mark.parametrize(
    ("target", "complaint"),
    [
        (REQUESTS_PATH, "since must be"),
        (f"{REQUESTS_PATH}?since=0&until={'9' * 5000}", "until must be"),
        (f"{REQUESTS_PATH}?id={'x' * 300}", "at most 256"),
        (f"{USAGE_PATH}?since=2026-02-30&until=2026-03-01", "must be dates"),
        (f"{USAGE_PATH}?by=user;DROP TABLE days", "by must list"),
    ],
)
async def test_bad_question_is_refused_by_name(target, complaint):
    async with rig_of(0) as rig:
        response = await rig.client.get(rig.url + target)
        assert response.status == 400 and complaint in await response.text()


async def test_absurd_account_spoils_nothing():
    async def script(seen):
        spent = {"x" * 9999 + str(i): 10**18 for i in range(100)} | {"memory": -5}
        report(seen, spent, prompt_tokens=-3, output_tokens=2**63 - 1, gpu_ms=1e300, paused_ms=-1)
        return await seen.stream(TOKEN, DONE)

    async with rig_of([worker := coda_worker()]) as rig:
        worker.script = script
        for _ in range(2):
            await play(rig)
        found = await records(rig)
        assert (await usage_by_user(rig))["anyone"].requests == len(found) == 2
    assert all(0 < ms < 60_000 and len(name) <= 64 for name, ms in found[0].parts_ms.items())


async def test_ended_requests_are_not_held_in_memory_for_long(monkeypatch):
    monkeypatch.setattr(ledger, "MAX_AMENDABLE", 3)
    async with rig_of([coda_worker(), MockWorker()], routing=Routing.ROUND_ROBIN) as rig:
        for i in range(12):
            await rig.round(session=str(i))
        assert len(await records(rig)) == 12
        assert len(rig.gateway.history.ledger._by_tag) == 3

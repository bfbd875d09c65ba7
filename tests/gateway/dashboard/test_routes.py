import asyncio
import gc
import json
import logging

import pytest
from prometheus_client.parser import text_string_to_metric_families

from coda import wire
from coda.gateway.dashboard import journal, routes, views
from coda.gateway.reporting.logs import JsonFormatter
from coda.gateway.workers.events import Round
from coda.settings import Routing
from tests.gateway.answers import APIS, CHAT, RESPONSES
from tests.gateway.dashboard.fleet import (
    ADMIN,
    ANN,
    HOSTILE,
    MALLORY,
    MARKUP,
    SPENT_MS,
    bearer,
    coda_worker,
    get,
    keyed,
    play,
    requests,
)
from tests.gateway.mocks import MockWorker, Seen, conversation, rig_of, stay_queued, until


async def drain(rig, worker, key=ADMIN, method="POST"):
    url = rig.url + "/admin/drain"
    return await rig.client.request(method, url, params={"worker": worker}, headers=bearer(key))


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("path", APIS)
async def test_request_is_matched_with_its_workers_account(path, stream):
    async with rig_of([coda_worker()]) as rig:
        await play(rig, path=path, stream=stream)
        (request,) = await requests(rig)
    assert request["wait"]["spent_s"] == {cause: ms / 1000 for cause, ms in SPENT_MS.items()}
    assert 0 < request["ttft_s"] <= request["duration_s"]


async def test_request_that_still_waits_shows_for_what():
    async def script(seen):
        name = f"cmpl-{seen.request.headers['X-Request-Id']}-0-0123abcd"
        wait = wire.Wait(name, seen.session or "", {"memory": 5}, cause="memory")
        seen.worker.snapshot["waits"] = [wait]
        await stay_queued(seen)

    async with rig_of([worker := MockWorker(snapshot={}, script=script)]) as rig:
        response = await rig.post("/v1/completions", {"prompt": "a", "stream": True})
        await worker.published()
        (request,) = await requests(rig)
        (row,) = (await get(rig, "state"))["sessions"]["shown"]
        response.close()
    assert (request["status"], request["wait"]["cause"]) == (None, "memory")
    assert [phase for phase, _ in row["rounds"][0]["phases"]] == ["waiting"]


async def test_timeline_breaks_down_only_what_a_worker_accounts_for():
    async with rig_of([coda_worker(["bash"]), MockWorker()], routing=Routing.ROUND_ROBIN) as rig:
        for _ in range(2):
            await play(rig)
        (row,) = (await get(rig, "state"))["sessions"]["shown"]
    first, second = row["rounds"]
    assert [phase for phase, _ in first["phases"]] == ["waiting", "prefill", "decode"]
    assert [phase for phase, _ in second["phases"]] == ["unknown", "decode"]
    assert (first["tools"], first["next_at"]) == (["bash"], second["started_at"])
    times = [first["started_at"], *(at for _, at in first["phases"]), second["started_at"]]
    assert times == sorted(times)


async def test_user_sees_only_their_own_requests(tmp_path):
    async with keyed([coda_worker()], tmp_path) as rig:
        await play(rig, ANN, request_id="anns")
        await play(rig, MALLORY)
        assert [r["user"] for r in await requests(rig, ADMIN)] == ["Ann", MARKUP]
        assert [r["user"] for r in await requests(rig, MALLORY)] == [MARKUP]
        serial = (await get(rig, "state", ANN, find="anns"))["found"]
        found = await get(rig, "state", MALLORY, find="anns")
        assert (found["found"], found["sessions"]["total"]) == (None, 0)
        url = f"{rig.url}/dashboard/request?serial={serial}"
        for key, status in ((ANN, 200), (MALLORY, 404), (None, 401), ("wrong", 401)):
            assert (await rig.client.get(url, headers=bearer(key))).status == status
        assert (await rig.client.get(rig.url + "/dashboard/state")).status == 401


async def test_user_who_copies_a_request_id_does_not_get_its_wait(tmp_path):
    async with keyed([worker := coda_worker()], tmp_path) as rig:
        await play(rig, ANN, request_id="1")
        worker.script = Seen.answer
        await play(rig, MALLORY, request_id="1")
        assert [bool(r["wait"]) for r in await requests(rig, ADMIN)] == [True, False]


async def test_canary_stands_beside_stock_workers_and_starts_afresh_when_switched():
    canary = coda_worker(mode=wire.OBSERVING)
    async with rig_of([canary, MockWorker(), MockWorker()], routing=Routing.ROUND_ROBIN) as rig:

        async def compare():
            groups = (await get(rig, "state"))["policies"]
            return [(g["preset"], g["mode"], g["num_workers"], g["num_judged"]) for g in groups]

        for session in "abcdef":
            await play(rig, session=session)
        assert await compare() == [("coda", "observing", 1, 2), ("stock vLLM", "", 2, 4)]
        canary.snapshot["mode"] = wire.ACTIVE
        await canary.published()
        assert await compare() == [("coda", "active", 1, 0), ("stock vLLM", "", 2, 4)]


async def test_drained_worker_finishes_what_it_has_and_gets_nothing_new(tmp_path):
    release = asyncio.Event()

    async def slow(seen):
        await release.wait()
        return await seen.answer()

    first, second = MockWorker(script=slow), MockWorker()
    async with keyed([first, second], tmp_path, routing=Routing.ROUND_ROBIN) as rig:
        held = asyncio.create_task(rig.post(headers=bearer(ANN)))
        await until(lambda: first.num_open)
        for key, status in ((None, 401), (ANN, 403)):
            assert (await drain(rig, first.url, key)).status == status
        assert (await drain(rig, first.url, method="GET")).status == 405
        assert (await drain(rig, "nonsense")).status == 404
        assert rig.available == [True, True]
        answer = await (await drain(rig, first.url)).json()
        assert answer == {"worker": first.url, "draining": True, "open_requests": 1}
        assert [(await play(rig, ANN)).worker for _ in range(2)] == [second, second]
        release.set()
        assert (await held).status == 200
        await drain(rig, first.url, method="DELETE")
        assert rig.available == [True, True]


async def test_nobody_can_drain_where_no_administrators_key_is_set():
    async with rig_of(1) as rig:
        assert (await drain(rig, rig.workers[0].url, None)).status == 403


@pytest.mark.parametrize("value", ["-1", "x", "nan", "1e3", "3601", "9" * 5000, ""])
async def test_bad_span_is_refused_by_name(value):
    async with rig_of(0) as rig:
        response = await rig.client.get(rig.url + "/dashboard/state", params={"trend_s": value})
        assert response.status == 400
        assert "trend_s must be" in await response.text()


async def test_history_grows_by_itself(monkeypatch):
    monkeypatch.setattr(routes, "SAMPLE_S", 0.01)
    async with rig_of(1) as rig:
        await play(rig)
        await asyncio.sleep(0.05)
        *earlier, _ = (await get(rig, "state"))["history"]
    assert earlier[-1]["num_judged"] == 1 and earlier[-1]["output_tps"] > 0


async def test_only_the_latest_requests_are_kept(monkeypatch):
    def num_rounds():
        gc.collect()
        return sum(type(thing) is Round for thing in gc.get_objects())

    monkeypatch.setattr(journal, "MAX_ENDED", 5)
    monkeypatch.setattr(views, "MAX_SESSIONS", 3)
    async with rig_of(1) as rig:
        before = num_rounds()
        for i in range(20):
            await play(rig, session=str(i), path=RESPONSES if i % 2 else CHAT)
        sessions = (await get(rig, "state"))["sessions"]
        assert (sessions["total"], len(sessions["shown"])) == (5, 3)
        assert num_rounds() - before <= 5


async def test_hostile_names_stay_text_in_logs_and_metrics(tmp_path, caplog):
    caplog.set_level(logging.INFO)
    worker = coda_worker([HOSTILE], preset=HOSTILE, mode=HOSTILE)
    async with keyed([worker], tmp_path, logs_rounds=True) as rig:
        body = conversation(CHAT, "SECRET", session_id=HOSTILE, stream=True)
        await rig.round(CHAT, body, headers=bearer(MALLORY) | {"X-Request-Id": MARKUP})
        metrics = await (await rig.client.get(rig.url + "/metrics", headers=bearer(ANN))).text()
        state = [await get(rig, "state", ADMIN), await requests(rig, ADMIN)]
    assert "SECRET" not in json.dumps(state)

    samples = [s for family in text_string_to_metric_families(metrics) for s in family.samples]
    assert "coda_gateway_forged" not in {sample.name for sample in samples}
    (info,) = [sample for sample in samples if "onerror" in str(sample.labels)]
    assert info.name == "coda_gateway_worker_info" and info.labels["preset"] == HOSTILE[:64]

    assert not any("onerror" in record.getMessage() for record in caplog.records)
    lines = [JsonFormatter().format(record) for record in caplog.records]
    assert all(line.isprintable() for line in lines)
    (logged,) = [line for line in map(json.loads, lines) if line["message"] == "round"]
    assert (logged["user"], logged["tools"]) == (MARKUP, [HOSTILE])

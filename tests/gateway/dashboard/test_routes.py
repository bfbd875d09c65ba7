import asyncio
import json
import logging
import random
import time

import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families

from coda import wire
from coda.gateway.config import MIB, Limits
from coda.gateway.history import figures
from coda.gateway.history.ledger import Changes
from coda.gateway.history.record import ID_TIME_SHIFT, Record
from coda.gateway.history.store import Batch, Store
from coda.gateway.reporting.logs import JsonFormatter
from coda.settings import Routing, Slo
from tests.gateway.answers import CHAT, chat_chunk
from tests.gateway.history.rig import (
    ADMIN,
    ANN,
    HOSTILE,
    MALLORY,
    MARKUP,
    bearer,
    coda_worker,
    drain,
    in_file,
    keyed,
    play,
)
from tests.gateway.mocks import MockWorker, conversation, hang, rig_of, stay_queued, until
from tests.gateway.test_users import user, users_file

LENIENT = Slo(ttft_s=60, tbt_ms=60_000)
STREAM = conversation(CHAT, stream=True)


async def get(rig, path="state", key=None, **query):
    await rig.gateway.history.wait_for_accounts()
    url = f"{rig.url}/dashboard/{path}"
    response = await rig.client.get(url, params=query, headers=bearer(key))
    assert response.status == 200, await response.text()
    return await response.json()


async def details(rig, key=None, **query):
    """Of every request on the timeline."""
    sessions = (await get(rig, "state", key, **query))["sessions"]["shown"]
    rows = sorted(round_["row"] for session in sessions for round_ in session["rounds"])
    return [await get(rig, "request", key, row=row) for row in rows]


async def test_timeline_breaks_down_only_what_a_worker_accounts_for():
    workers = [coda_worker(["bash"]), MockWorker()]
    for worker, script in [(worker, worker.script) for worker in workers]:

        async def slow(seen, script=script):
            await asyncio.sleep(0.02)
            return await script(seen)

        worker.script = slow
    async with rig_of(workers, routing=Routing.ROUND_ROBIN) as rig:
        for _ in range(2):
            await play(rig)
        (row,) = (await get(rig))["sessions"]["shown"]
    first, second = row["rounds"]
    assert [phase for phase, _ in first["phases"]] == ["waiting", "prefill", "decode"]
    assert dict(second["phases"]).keys() - {"waiting", "decode"} == {"unknown"}
    assert (first["tools"], first["next_at"]) == (["bash"], second["started_at"])


async def test_user_sees_only_their_own_requests(tmp_path):
    async with keyed([coda_worker()], tmp_path, slo=Slo(ttft_s=0, ttft_ms_per_1k=0)) as rig:
        await play(rig, ANN, request_id="anns")
        await play(rig, MALLORY)
        for key, users in ((ADMIN, ["Ann", MARKUP]), (MALLORY, [MARKUP])):
            assert [dict(r["facts"])["User"] for r in await details(rig, key)] == users
            for find in ("", "127.0.0.1", "200"):
                listed = (await get(rig, "state", key, find=find))["listed"]
                assert [request["user"] for request in reversed(listed)] == users
        for find in ("anns", "Ann", "' OR 1=1 --", "%"):
            found = await get(rig, "state", MALLORY, find=find)
            assert (found["exact"], found["listed"], found["sessions"]["total"]) == (None, [], 0)
        row = (await get(rig, "state", ANN, find="anns"))["exact"]
        url = f"{rig.url}/dashboard/request?row={row}"
        for key, status in ((ANN, 200), (MALLORY, 404), (None, 401), ("wrong", 401)):
            assert (await rig.client.get(url, headers=bearer(key))).status == status
        assert (await rig.client.get(rig.url + "/dashboard/state")).status == 401


async def test_canarys_figures_are_its_own_across_restarts_switches_and_its_death():
    canary, coda = MockWorker(), coda_worker(mode=wire.OBSERVING)
    stock_script = canary.script
    async with rig_of([canary, MockWorker()], routing=Routing.ROUND_ROBIN, slo=LENIENT) as rig:

        async def serve_and_compare(num_each):
            for _ in range(2 * num_each):
                await rig.round()
            state = await get(rig)
            (own,) = [row for row in state["workers"] if row["url"] == canary.url]
            fields = "preset", "mode", "num_workers", "num_down", "num_judged"
            return own["num_judged"], [tuple(g[f] for f in fields) for g in state["policies"]]

        async def restart(snapshot, script):
            await canary.kill()
            await until(lambda: not rig.available[0])
            canary.snapshot, canary.script = snapshot, script
            await canary.start()
            await until(lambda: rig.available[0])  # Its first snapshot may be still to come.

        stock = "stock vLLM", ""
        assert await serve_and_compare(1) == (1, [(*stock, 2, 0, 2)])
        await restart(coda.snapshot, coda.script)
        observing = "coda", "observing"
        assert await serve_and_compare(2) == (2, [(*observing, 1, 0, 2), (*stock, 1, 0, 4)])
        canary.snapshot["mode"] = wire.ACTIVE
        await canary.published()
        own, groups = await serve_and_compare(3)
        assert (own, groups[:2]) == (3, [("coda", "active", 1, 0, 3), (*observing, 0, 0, 2)])
        await canary.kill()
        await until(lambda: not rig.available[0])
        own, groups = await serve_and_compare(0)
        assert (own, groups[0]) == (3, ("coda", "active", 1, 1, 3))
        await restart(None, stock_script)
        own, groups = await serve_and_compare(4)
        assert (own, groups[0], groups[2]) == (5, ("coda", "active", 0, 0, 3), (*stock, 2, 0, 15))


async def test_health_line_names_what_is_wrong_and_ignores_background_work():
    async def health():
        verdict = (await get(rig))["health"]
        return verdict["tone"], " ".join([verdict["headline"], *verdict["details"]])

    async with rig_of(2, slo=LENIENT, limits=Limits(max_requests=1)) as rig:
        await play(rig)
        rig.script(stay_queued)
        background = {wire.CLASS_HEADER: wire.BACKGROUND}
        held = [await rig.post(CHAT, STREAM, headers=headers) for headers in ({}, background)]
        assert (await rig.post(headers=background)).status == 429
        tone, text = await health()
        assert tone == "good" and "100% of 1 interactive request met the SLO (target 90%)" in text
        assert [group["num_failing"] for group in (await get(rig))["classes"]] == [0, 1]
        await rig.post()
        tone, text = await health()
        assert tone == "bad" and "1 of 2 requests failed or were refused" in text
        for response in held:
            response.close()
        await rig.workers[0].kill()
        await until(lambda: not rig.available[0])
        assert f"degraded. {rig.workers[0].url[7:]} is down: it " in (await health())[1]
        await rig.workers[1].kill()
        await until(lambda: not any(rig.available))
        assert "The service is down." in (await health())[1]


@pytest.mark.parametrize("limit", ["daily-tokens = 0", "max-open-requests = 0"])
async def test_user_at_their_own_limit_is_no_fault_of_the_service(limit, tmp_path):
    file = users_file(tmp_path, user("ann", limit) + user("bob"))
    async with rig_of(1, slo=LENIENT, users_file=file) as rig:
        await play(rig, "sk-bob")
        assert (await rig.post(headers=bearer("sk-ann"))).status == 429
        state = await get(rig, key="sk-ann")
        assert (state["health"]["tone"], state["total"]["attainment"]) == ("good", 1)
        assert [request["outcome"] for request in state["listed"]] == ["Refused (429)"]
        assert await rig.metric("slo_requests_total", "sk-bob", outcome="missed") == 0


async def test_paused_background_requests_do_not_crowd_people_out_of_the_page(tmp_path):
    path, began_ms, changes = tmp_path / "history", int(time.time() * 1000) - 30_000, Changes()
    for number in range(61):
        paused_ms = 20_000 if number else 3_000
        record = Record(
            id=began_ms + number << ID_TIME_SHIFT,
            arrived_ms=began_ms + number,
            user="ci" if number else "ann",
            service_class=wire.CLASSES[number > 0],
            status=200,
            duration_ms=paused_ms,
            parts_ms={"paused": paused_ms},
        )
        changes.records[record.id] = record
    store = Store(path, 86400, MIB)
    store.write([Batch.of(changes)])
    store.close(is_sound=True)
    async with rig_of(1, **in_file(path)) as rig:
        people, jobs = [await get(rig, **{"class": name}) for name in wire.CLASSES]
    assert [request["user"] for request in people["listed"]] == ["ann"]
    assert {session["user"] for session in people["sessions"]["shown"]} == {"ann", "ci"}
    assert {session["user"] for session in jobs["sessions"]["shown"]} == {"ci"}


async def test_open_requests_count_at_once_and_only_once():
    async def script(seen):
        await seen.stream(*[chat_chunk({"content": "a"})] * 7)
        await hang(seen)

    async with rig_of([MockWorker(script=script)], slo=Slo(ttft_s=0, ttft_ms_per_1k=0)) as rig:
        response = await rig.post(CHAT, STREAM)
        await response.content.readuntil(b"\n\n")
        rig.gateway.history.ledger.advance()
        for _ in range(2):
            total = (await get(rig))["total"]
            assert (total["num_judged"], total["attainment"]) == (1, 0) and total["output_tps"] > 0
            response.close()
            await until(lambda: rig.loads == [0])


async def test_figures_cover_the_chosen_span_and_its_quantiles_are_close(tmp_path):
    rng, changes, now = random.Random(0), Changes(), int(time.time())
    source = figures.Source("http://gone", "coda", "active", "mock", wire.INTERACTIVE)
    times_ms = [int(rng.lognormvariate(7, 1.5)) for _ in range(2000)]
    for age_s, met_slo, some in ((3 * 86400, False, times_ms), (1800, True, [5] * 10)):
        for ms in some:
            record = Record(id=0, met_slo=met_slo, first_token_ms=ms, task_ms=10 * ms)
            changes.count(now - age_s, source, figures.outcome_of(record) | figures.work_of(record))
    store = Store(path := tmp_path / "history", 10**7, MIB)
    store.write([Batch.of(changes)])
    store.close(is_sound=True)
    async with rig_of(0, **in_file(path, days=7)) as rig:
        spans = [await get(rig, span_s=span_s) for span_s in (900, 3600, 86400, 10**9)]
        past = (await get(rig, span_s=3600, until=now - 3 * 86400 + 60))["total"]
    assert [state["total"]["num_judged"] for state in spans] == [0, 10, 10, 2010]
    assert round(spans[-1]["until"] - spans[-1]["since"]) == 7 * 86400
    assert sum(point["num_judged"] for point in spans[-1]["points"]) == 2010
    assert (past["attainment"], past["task_mean_s"]) == (0, pytest.approx(np.mean(times_ms) / 100))
    for name, quantile in (("ttft_p50_s", 0.5), ("ttft_p95_s", 0.95)):
        assert past[name] == pytest.approx(np.quantile(times_ms, quantile) / 1000, rel=0.05)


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
        assert (await drain(rig, first.url, method="PUT")).status == 405
        assert (await drain(rig, "nonsense")).status == 404
        assert rig.available == [True, True]
        answer = await (await drain(rig, first.url)).json()
        expected = {"worker": first.url, "draining": True, "open_requests": 1, "done": False}
        assert answer.items() >= expected.items()
        assert [(await play(rig, ANN)).worker for _ in range(2)] == [second, second]
        release.set()
        assert (await held).status == 200
        await drain(rig, first.url, method="DELETE")
        assert rig.available == [True, True]


async def test_nobody_can_drain_where_no_administrators_key_is_set():
    async with rig_of(1) as rig:
        assert (await drain(rig, rig.workers[0].url, None)).status == 403


@pytest.mark.parametrize("value", ["-1", "x", "nan", "1e3", "9" * 5000, ""])
async def test_bad_span_is_refused_by_name(value):
    async with rig_of(0) as rig:
        response = await rig.client.get(rig.url + "/dashboard/state", params={"span_s": value})
        assert response.status == 400
        assert "span_s must be" in await response.text()


async def test_hostile_names_stay_text_in_logs_and_metrics(tmp_path, caplog):
    caplog.set_level(logging.INFO)
    worker = coda_worker([HOSTILE], preset=HOSTILE, mode=HOSTILE)
    async with keyed([worker], tmp_path, logs_rounds=True) as rig:
        body = conversation(CHAT, "SECRET", session_id=HOSTILE, stream=True)
        await rig.round(CHAT, body, headers=bearer(MALLORY) | {"X-Request-Id": MARKUP})
        metrics = await (await rig.client.get(rig.url + "/metrics", headers=bearer(ANN))).text()
        state = [await get(rig, "state", ADMIN), await details(rig, ADMIN)]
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

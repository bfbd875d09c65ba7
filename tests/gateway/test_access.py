"""Keys, users, and what a client cannot reach or set."""

import asyncio
import logging
import socket

import pytest
from yarl import URL

from coda import wire
from coda.errors import UserError
from coda.gateway.config import GatewayConfig
from coda.gateway.port import bind
from tests.gateway.answers import APIS, CHAT, MESSAGES, RESPONSES, Turn
from tests.gateway.mocks import MockWorker, conversation, rig_of

ANN, BOB = {"Authorization": "Bearer key-of-ann"}, {"x-api-key": "key-of-bob"}
KEYS = {"api_keys": ["key-of-ann", "key-of-bob"], "worker_key": "key-of-workers"}


async def test_every_route_but_health_needs_a_key():
    async with rig_of(1, **KEYS) as rig:
        for headers in ({}, {"x-api-key": "é"}, {"Authorization": "Bearer key-of-workers"}):
            for path in (*APIS, "/v1/models", "/metrics", "/nowhere"):
                response = await rig.post(path, headers=headers)
                assert response.status == 401
                assert (await response.json())["error"]["type"] == "authentication_error"
        assert (await rig.client.get(rig.url + "/health")).status == 200
        assert (await rig.client.get(rig.url + "/metrics", headers=BOB)).status == 200
        assert not rig.workers[0].seen


@pytest.mark.parametrize("key", [ANN, BOB])
async def test_worker_gets_its_own_key_and_never_the_clients(key):
    async with rig_of(1, **KEYS) as rig:
        headers = (await rig.round(headers=key)).request.headers
    assert headers["Authorization"] == "Bearer key-of-workers"
    assert not any("key-of-ann" in value or "key-of-bob" in value for value in headers.values())


async def test_users_cannot_share_a_session_or_a_stored_response():
    async with rig_of(**KEYS) as rig:
        rig.script(lambda seen: seen.answer(Turn(id=str(len(seen.body)))))
        for name in ("same", None):
            anns, bobs = [await rig.round(CHAT, session=name, headers=key) for key in (ANN, BOB)]
            forged = await rig.round(CHAT, session=anns.session, headers=BOB)
            assert len({anns.session, bobs.session, forged.session}) == 3
        id = (await (await rig.post(RESPONSES, headers=ANN)).json())["id"]
        chained = {"input": "More", "previous_response_id": id}
        assert (await rig.post(RESPONSES, chained, headers=BOB)).status == 404
        assert (await rig.client.get(f"{rig.url}{RESPONSES}/{id}", headers=BOB)).status == 404
        assert (await rig.post(RESPONSES, chained, headers=ANN)).status == 200


@pytest.mark.parametrize("path", APIS)
async def test_fields_and_headers_that_steer_the_engine_do_not_pass(path):
    honest = conversation(path, "Half \ud83d and whole 🙂", cache_salt="mine", novel=1.5)
    steering = {
        "session_id": "theirs",
        "request_id": "resp_theirs",
        "priority": -9,
        "kv_hints": {},
        "kv_transfer_params": {"max_load_tokens": 0},
        "ec_transfer_params": {},
        "vllm_xargs": {"session_id": "theirs", "coda_x": 1, "kv_transfer_params": 1, "mine": 2},
    }
    headers = {"X-Vllm-Priority": "-9", "X-data-parallel-rank": "1", wire.TOOLS_HEADER: "[]"}
    async with rig_of(1) as rig:
        seen = await rig.round(path, honest | steering, headers=headers)
        escaped = await rig.round(path, b'{"session\\u005fid": "a", "session_id": "b", "n": 1}')
    mended = conversation(path, "Half \ufffd and whole 🙂", cache_salt="mine", novel=1.5)
    assert seen.json == mended | {"vllm_xargs": {"mine": 2}}
    assert not any(name in seen.request.headers for name in headers)
    assert "theirs" not in seen.session
    assert escaped.json == {"n": 1}


async def test_only_the_apis_routes_are_relayed():
    async with rig_of([MockWorker({})]) as rig:
        for path in (
            wire.SNAPSHOT_PATH,
            wire.ROUND_ENDS_PATH,
            "/invocations",
            "/tokenize",
            "/v1/load_lora_adapter",
            "/v1/chat/completions/render",
            "/v1/responses/../../sleep",
            "/v1/responses/%2e%2e%2f%2e%2e%2fsleep",
        ):
            for method in ("GET", "POST"):
                response = await rig.client.request(method, URL(rig.url + path, encoded=True))
                assert response.status == 404, path
        assert (await rig.client.get(rig.url + MESSAGES)).status == 405
        assert not rig.workers[0].seen


async def test_no_prompt_reaches_the_log_or_the_metrics(caplog):
    caplog.set_level(logging.DEBUG)
    async with rig_of(1) as rig:
        await rig.round(CHAT, conversation(CHAT, "SECRET"), "SECRET")
        await rig.post(CHAT, b'{"SECRET": SECRET')
        await rig.post("/SECRET")
        reader, writer = await asyncio.open_connection("127.0.0.1", URL(rig.url).port)
        writer.write(b"POST /v1/messages HTTP/1.1\r\nHost: x\r\nSECRET SECRET\r\n\r\n")
        assert b" 400 " in await reader.readline()
        writer.close()
        metrics = await (await rig.client.get(rig.url + "/metrics")).text()
    assert "SECRET" not in caplog.text + metrics


async def test_metrics_carry_the_workers_reuse_and_nothing_else_of_theirs():
    text = (
        "# TYPE vllm:prefix_cache_queries_total counter\n"
        'vllm:prefix_cache_queries_total{engine="0"} 5.0\n'
        'vllm:prompt_tokens_cached_by_source_total{source="host"} 3.0\n'
        "coda_worker_admissions_reordered_total 1.0\n"
        "vllm:other 1.0\n"
    )
    async with rig_of([MockWorker(metrics=lambda: text) for _ in range(2)]) as rig:
        assert await rig.metric("vllm:prompt_tokens_cached_by_source_total", source="host") == 6
        assert await rig.metric("coda_worker_admissions_reordered_total") == 2
        assert await rig.metric("vllm:other") == 0
        await rig.workers[0].kill()
        assert await rig.metric("vllm:prefix_cache_queries_total") == 10


def test_public_address_without_a_key_is_refused_before_binding():
    with pytest.raises(UserError, match="--allow-public-without-key"):
        bind(GatewayConfig(host="0.0.0.0", port=0))


def test_port_is_drained_by_operator_from_binding_on():
    with bind(GatewayConfig(port=0)) as held:
        assert held.family == socket.AF_INET
        with pytest.raises(UserError, match="is in use"):
            bind(GatewayConfig(port=held.getsockname()[1]))

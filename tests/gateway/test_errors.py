"""Errors in the form in which each agent acts on them."""

import asyncio

import pytest
from aiohttp import web

from tests.gateway.answers import APIS, MESSAGES, RESPONSES, documents
from tests.gateway.mocks import conversation, rig_of

EARLY_HEARTBEAT = {"heartbeat_s": 0.01, "header_wait_s": 0.01}


def refusing(status, code=None, delay_s=0, **headers):
    async def script(seen):
        await asyncio.sleep(delay_s)
        error = {"message": "The queue is full", "code": code or status}
        return web.json_response({"error": error}, status=status, headers=headers)

    return script


@pytest.mark.parametrize("path", APIS)
@pytest.mark.parametrize("code", [429, "insufficient_quota"])
async def test_429_after_heartbeats_is_a_rate_limit_with_the_time_to_wait(path, code):
    async with rig_of(1, timing=EARLY_HEARTBEAT) as rig:
        rig.script(refusing(429, code, delay_s=0.15, **{"Retry-After": "7"}))
        response = await rig.post(path, conversation(path, stream=True))
        last = documents(await response.read())[-1]
    error = last.get("response", last)["error"]
    assert (response.status, error["message"]) == (200, "The queue is full. Try again in 7s.")
    if path == RESPONSES:
        assert error["code"] == "rate_limit_exceeded"
    else:
        assert error["type"] == "rate_limit_error"


async def test_retry_after_is_the_workers_within_what_clients_accept():
    async with rig_of(1) as rig:
        for given, told in (("7", "7"), ("0", "1"), ("9" * 400, "60"), ("soon", "5")):
            rig.script(refusing(429, **{"Retry-After": given}))
            response = await rig.post(MESSAGES)
            assert (response.status, response.headers["Retry-After"]) == (429, told)


async def test_route_that_is_not_served_says_so():
    async with rig_of(1) as rig:
        for method, path, said in (
            ("POST", "/v1/responses/compact", "Compaction on the server is not supported"),
            ("GET", "/v1/responses/compact", "Compaction on the server is not supported"),
            ("POST", "/v1/responses/input_tokens", "input tokens is not supported"),
            ("POST", "/v1/responses/novel", "No such route"),
            ("GET", "/v1/responses/resp_1/input_items", "No such route"),
            ("POST", "/v1/messages/batches", "No such route"),
            ("POST", "/v1/v1/messages", "base URL to call /v1/messages"),
            ("POST", "/responses", "base URL to call /v1/responses"),
        ):
            response = await rig.client.request(method, rig.url + path)
            assert response.status == 404
            assert said in (await response.json())["error"]["message"]
        assert (await rig.client.delete(rig.url + "/v1/responses/resp_1")).status == 405
        assert not rig.workers[0].seen

"""Settings that an agent chose for its maker's model, and that the worker's model refuses."""

import json

import pytest
from aiohttp import web

from coda.gateway.config import Adaptation
from tests.gateway.adapt.dialects import Dialect, accepted
from tests.gateway.answers import CHAT, MESSAGES, RESPONSES, documents, event
from tests.gateway.mocks import MockWorker, rig_of

THINKING = {"type": "enabled", "budget_tokens": 2048}


async def test_cap_on_the_output_is_lowered_to_the_window(api, strict):
    cap = "max_output_tokens" if api.path == RESPONSES else "max_tokens"
    body = api.request(api.say("user", "Fix it."), **{cap: 128_000})
    async with rig_of([strict]) as rig:
        assert (await accepted(rig, api.path, body)).json == body | {cap: strict.window}
        assert await rig.metric("adaptations_total", adaptation="settings") == 1
    async with rig_of([strict], adaptations_off=[Adaptation.SETTINGS]) as rig:
        assert (await rig.post(api.path, body)).status == 400


async def test_thinking_budget_goes_only_if_it_is_over_the_lowered_cap(strict):
    api = Dialect(MESSAGES)
    async with rig_of([strict]) as rig:
        for budget in (2048, 31_999):
            thinking = THINKING | {"budget_tokens": budget}
            body = api.request(api.say("user", "Fix it."), max_tokens=32_000, thinking=thinking)
            assert ("thinking" in (await accepted(rig, MESSAGES, body)).json) == (budget == 2048)


async def test_refusal_that_opens_a_stream_is_answered_unseen_by_the_client():
    """The engine checks a thinking budget, and so vLLM has already sent its HTTP status."""

    async def script(seen):
        if "thinking" not in seen.json:
            return await seen.answer()
        message = "thinking_token_budget is set but reasoning_config is not configured."
        error = {"type": "invalid_request_error", "message": message}
        return await seen.stream(event({"type": "error", "error": error}))

    api = Dialect(MESSAGES)
    body = api.request(api.say("user", "Fix it."), thinking=THINKING, stream=True)
    async with rig_of([MockWorker(script=script)]) as rig:
        kinds = [d["type"] for d in documents(await (await rig.post(MESSAGES, body)).read())]
    assert (kinds[0], kinds[-1]) == ("message_start", "message_stop") and "error" not in kinds


@pytest.mark.parametrize(
    ("message", "status"),
    [
        ("reasoning_effort='max' is not supported by Harmony.", 200),
        ("Invalid reasoning effort: max, expected one of low, high", 200),
        ("1 validation error: {'loc': 'body.reasoning_effort'}", 400),
        ("temperature must be non-negative", 400),
    ],
)
async def test_effort_goes_only_if_the_model_refuses_it(api, message, status):
    async def script(seen):
        if b'"max"' not in seen.body:
            return await seen.answer()
        return web.json_response({"error": {"message": message}}, status=400)

    setting = {
        CHAT: {"reasoning_effort": "max"},
        MESSAGES: {"output_config": {"effort": "max"}},
        RESPONSES: {"reasoning": {"effort": "max", "summary": "auto"}},
    }[api.path]
    body = api.request(api.say("user", "Fix it."), **setting)
    async with rig_of([MockWorker(script=script)]) as rig:
        assert (await rig.post(api.path, body)).status == status
        first, *again = rig.workers[0].seen
    assert first.body == json.dumps(body).encode() and len(again) == (status == 200)

"""A prompt that is too long, in the form on which each agent compacts its conversation."""

import asyncio
import json

import openai
import pytest
from aiohttp import web

from coda.gateway.config import Adaptation, Limits
from tests.gateway.adapt.dialects import Dialect
from tests.gateway.answers import CHAT, MESSAGES, RESPONSES, documents
from tests.gateway.mocks import MockWorker, conversation, rig_of

CODE = "context_length_exceeded"
LONG = "x" * 9000
# From each other place where vLLM checks a prompt's length.
WORDINGS = [
    "The engine prompt length 8192 exceeds the max_model_len 8192. Please reduce prompt.",
    "The decoder prompt (length 9000) is longer than the maximum model length of 8192.",
    "Input length (9000) exceeds model's maximum context length (8192).",
]


def refusing(message):
    async def script(seen):
        return web.json_response({"error": {"message": message, "code": 400}}, status=400)

    return script


async def test_overflow_reaches_each_client_in_the_form_that_it_acts_on(api, strict):
    async with rig_of([strict]) as rig:
        for stream in (False, True):
            question = api.say("user", [api.text(LONG), api.part("image")])
            response = await rig.post(api.path, api.request(question, stream=stream))
            if stream and api.path == RESPONSES:
                created, failed = documents(await response.read())
                assert (created["type"], failed["type"]) == ("response.created", "response.failed")
                error = failed["response"]["error"]
            else:
                assert response.status == 400
                error = (await response.json())["error"]
            assert error["message"].startswith("This model's maximum context length is 8192")
            assert error.get("code") == (None if api.path == MESSAGES else CODE)
        assert await rig.metric("adaptations_total", adaptation="overflow") == 2


async def test_each_of_vllms_wordings_is_recognised_and_nothing_else():
    quoting = "1 validation error: input 'the maximum context length'"
    async with rig_of(1) as rig:
        for message in (*WORDINGS, quoting, "max_tokens must be positive"):
            rig.script(refusing(message))
            chat, messages = [(await (await rig.post(p)).json())["error"] for p in (CHAT, MESSAGES)]
            if message in WORDINGS:
                assert chat["code"] == CODE
                assert messages["message"] == f"The prompt is too long. {message}"
            else:
                assert (chat["code"], messages["message"]) == (400, message)


@pytest.mark.parametrize("timing", [{}, {"heartbeat_s": 0.01, "header_wait_s": 0}])
async def test_openais_sdk_reads_the_failed_stream_also_after_heartbeats(timing):
    async def script(seen):
        await asyncio.sleep(0.1)
        return await refusing(WORDINGS[0])(seen)

    async with (
        rig_of([MockWorker(script=script)], timing=timing) as rig,
        openai.AsyncOpenAI(base_url=f"{rig.url}/v1", api_key="none") as client,
        client.responses.stream(model="mock", input=LONG) as stream,
    ):
        events = [event async for event in stream]
    assert events[-1].response.error.code == CODE


async def test_codex_is_led_to_compact_within_its_turn_but_never_in_a_loop(strict):
    api = Dialect(RESPONSES)
    question = api.say("user", LONG)

    async def ending(kind, window_id, *turns):
        headers = {
            "thread-id": "t",
            "x-codex-window-id": window_id,
            "x-codex-turn-metadata": json.dumps({"request_kind": kind}),
        }
        response = await rig.post(RESPONSES, api.request(*turns, stream=True), headers=headers)
        return documents(await response.read())[-1]["response"]

    async with rig_of([strict]) as rig:
        full = await ending("turn", "t:0", question, api.tool_round("a"))
        assert (full["output"], full["end_turn"]) == ([], False)
        assert full["usage"]["total_tokens"] == strict.window
        for failed in (
            await ending("turn", "t:0", question, api.tool_round("a")),  # It did not compact.
            await ending("compaction", "t:1", question, api.tool_round("a")),
            await ending("turn", "t:1", question),  # There is nothing left to compact.
        ):
            assert failed["error"]["code"] == CODE
        assert (await ending("turn", "t:1", question, api.tool_round("b")))["end_turn"] is False


async def test_codex_is_led_to_compact_a_body_that_is_over_the_limit():
    async def post(kind):
        headers = {"x-codex-turn-metadata": json.dumps({"request_kind": kind})} if kind else {}
        return await rig.post(RESPONSES, conversation(RESPONSES, LONG, stream=True), None, headers)

    async with rig_of(1, limits=Limits(max_body_bytes=len(LONG))) as rig:
        full, *failed = [
            documents(await (await post(kind)).read())[-1]["response"]
            for kind in ("turn", "turn", "compaction")
        ]
        assert full["end_turn"] is False and full["usage"]["total_tokens"] > 1_000_000
        assert [response["error"]["code"] for response in failed] == [CODE, CODE]
        assert (await post(None)).status == 413


@pytest.mark.parametrize("stream", [False, True])
async def test_with_the_adaptation_off_the_workers_error_passes(stream):
    async with rig_of(1, adaptations_off=[Adaptation.OVERFLOW]) as rig:
        rig.script(refusing(WORDINGS[0]))
        response = await rig.post(RESPONSES, conversation(RESPONSES, stream=stream))
        assert response.status == 400
        assert await response.json() == {"error": {"message": WORDINGS[0], "code": 400}}

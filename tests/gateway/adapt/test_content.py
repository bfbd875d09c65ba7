"""Media, items and tools that the model cannot take, as real vLLM refuses or drops them."""

import base64
import json

import pytest
from aiohttp import web

from coda.gateway.adapt.conversation import MAX_OBJECTS
from coda.gateway.config import Adaptation
from tests.gateway.adapt.dialects import DATA, Dialect, accepted, extends
from tests.gateway.answers import CHAT, MESSAGES, RESPONSES
from tests.gateway.mocks import MockWorker, rig_of, until

LEFT_OUT = "was left out here, because this model cannot take it"
GRAMMAR = {"syntax": "lark", "definition": 'start: "BEGIN" /.+/'}


def seeing(limit):
    """A model that takes images, with vLLM's errors for too many and for a broken one."""

    async def script(seen):
        if seen.body.count(b"image/png") > limit:
            message = f"At most {limit} image(s) may be provided in one prompt."
        elif b"broken" in seen.body:
            message = "Failed to load image: cannot identify image file"
        else:
            return await seen.answer()
        return web.json_response({"error": {"message": message}}, status=400)

    return MockWorker(script=script)


async def test_media_never_ends_a_session_and_the_model_is_told(api, strict):
    async with rig_of([strict]) as rig:
        for kind in ("image", "audio", "pdf"):
            turns = [api.say("user", [api.text("Look."), api.part(kind)])]
            last = await accepted(rig, api.path, api.request(*turns))
            for id_ in "ab":
                turns.append(api.tool_round(id_, [api.text("Read."), api.part(kind)]))
                seen = await accepted(rig, api.path, api.request(*turns, stream=id_ == "a"))
                assert extends(seen, last)
                last = seen
            assert (await strict.prompt_of(last)).count(LEFT_OUT) == 3
        assert await rig.metric("adaptations_total", adaptation="media") == 9
        assert await rig.metric("retries_total") == 0
    assert not strict.refusals  # The gateway had asked whether the model takes images.


async def test_file_of_text_is_shown_as_text(api, strict):
    file = api.part("text file", base64.b64encode("\ufeffcafé".encode()).decode())
    async with rig_of([strict]) as rig:
        seen = await accepted(rig, api.path, api.request(api.say("user", [file])))
    assert "text/plain) follows.]\ncafé" in await strict.prompt_of(seen)


async def test_file_beside_a_tools_result_does_not_make_the_template_drop_reasoning(strict):
    api = Dialect(MESSAGES)
    start, more = api.say("user", "Fix it.") + api.tool_round("a"), api.tool_round("b")
    more[-1]["content"].append(api.part("pdf"))
    async with rig_of([strict]) as rig:
        first = await accepted(rig, MESSAGES, api.request(start))
        second = await accepted(rig, MESSAGES, api.request(start, more))
        counted = await rig.post(f"{MESSAGES}/count_tokens", api.request(start, more))
        assert await counted.json() == {"input_tokens": len(second.tokens)}
    assert extends(second, first) and LEFT_OUT in await strict.prompt_of(second)


async def test_model_that_takes_images_gets_the_first_ones_up_to_its_limit(api):
    turns = [api.say("user", "Fix it.")]
    async with rig_of([seeing(limit=2)]) as rig:
        for number in range(4):
            turns.append(api.tool_round(str(number), [api.part("image", f"picture{number}")]))
            seen = await accepted(rig, api.path, api.request(*turns))
            assert (seen.body == json.dumps(api.request(*turns)).encode()) == (number < 2)
        assert len(rig.workers[0].seen) == 5  # It was refused once.
    assert [b"picture%d" % n in seen.body for n in range(4)] == [True, True, False, False]


async def test_broken_image_costs_only_its_own_conversation_the_images(api):
    async with rig_of([seeing(limit=9)]) as rig:
        for data in ("broken", DATA):
            body = api.request(api.say("user", [api.part("image", data)]))
            seen = await accepted(rig, api.path, body)
            assert (LEFT_OUT.encode() in seen.body) == (data == "broken")


@pytest.mark.parametrize("status", [422, 500])
async def test_link_that_cannot_be_fetched_costs_no_inline_image(api, status):
    async def script(seen):
        if url.encode() + b'"' not in seen.body:
            return await seen.answer()
        return web.json_response({"error": {"message": "Cannot connect to host"}}, status=status)

    url = "https://images.invalid/a.png"
    link = {
        CHAT: {"type": "image_url", "image_url": {"url": url}},
        MESSAGES: {"type": "image", "source": {"type": "url", "url": url}},
        RESPONSES: {"type": "input_image", "image_url": url},
    }[api.path]
    body = api.request(api.say("user", [api.part("image")]), api.tool_round("a", [link]))
    async with rig_of([MockWorker(script=script)]) as rig:
        seen = await accepted(rig, api.path, body)
    assert DATA.encode() in seen.body and f"could not be fetched: {url}]".encode() in seen.body


async def test_workers_own_failure_costs_no_image():
    async def script(seen):
        return web.json_response({"error": {"message": "The engine is dead."}}, status=500)

    api = Dialect(CHAT)
    async with rig_of([MockWorker(script=script)]) as rig:
        response = await rig.post(CHAT, api.request(api.say("user", [api.part("image")])))
        assert (response.status, len(rig.workers[0].seen)) == (500, 1)


async def test_worker_that_restarts_with_another_model_gets_images_again():
    api, worker = Dialect(CHAT), seeing(limit=0)
    body = api.request(api.say("user", [api.part("image")]))
    async with rig_of([worker]) as rig:
        assert DATA.encode() not in (await accepted(rig, CHAT, body)).body
        await worker.kill()
        await until(lambda: rig.available == [False])
        worker.script = seeing(limit=1).script
        await worker.start()
        await until(lambda: rig.available == [True])
        assert DATA.encode() in (await accepted(rig, CHAT, body)).body


async def test_error_that_quotes_a_users_text_teaches_the_gateway_nothing():
    async def script(seen):
        if b"multimodal" not in seen.body:
            return await seen.answer()
        message = f"Unsupported role: {seen.json['messages'][1]['role']!r}"
        return web.json_response({"error": {"message": message}}, status=400)

    api = Dialect(CHAT)
    async with rig_of([MockWorker(script=script)]) as rig:
        response = await rig.post(CHAT, api.request(api.say("x is not a multimodal model", "Hi")))
        assert (response.status, len(rig.workers[0].seen)) == (400, 1)
        seen = await accepted(rig, CHAT, api.request(api.say("user", [api.part("image")])))
    assert DATA.encode() in seen.body


async def test_items_of_unknown_types_are_shown_as_text(strict):
    search = {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {"q": "moss"}}
    cases = {
        CHAT: [{"role": "user", "content": [{"type": "novel", "about": "moss", "data": DATA}]}],
        MESSAGES: [{"role": "assistant", "content": [search]}],
        RESPONSES: [
            {"type": "reasoning", "summary": [], "encrypted_content": "abc"},
            {"type": "web_search_call", "id": "s", "action": {"type": "search", "query": "moss"}},
        ],
    }
    async with rig_of([strict]) as rig:
        for path, items in cases.items():
            api = Dialect(path)
            body = api.request(api.say("user", "Fix it."), items, api.say("user", "Go on."))
            prompt = await strict.prompt_of(await accepted(rig, path, body))
            assert prompt.index("Fix it.") < prompt.index("moss") < prompt.index("Go on.")
            assert DATA not in prompt
        api = Dialect(MESSAGES)
        for part in (
            {"type": "novel", "about": "moss"},
            {"type": "tool_reference", "name": "moss"},
        ):
            body = api.request(api.say("user", "Fix it."), api.tool_round("a", [part]))
            assert "moss" in await strict.prompt_of(await accepted(rig, MESSAGES, body))
        assert await rig.metric("adaptations_total", adaptation="items") == 5


async def test_odd_result_of_a_tool_never_ends_a_session(api, strict):
    start = api.say("user", "Fix it.") + api.tool_round("a")
    async with rig_of([strict]) as rig:
        first = await accepted(rig, api.path, api.request(start))
        for result, shown in (
            ("Cut inside \ud83d", "Cut inside \ufffd"),
            ({"lines": 3}, '{"lines":3}'),
            (["one", "two"], '["one","two"]'),
            (None, ""),
        ):
            seen = await accepted(rig, api.path, api.request(start, api.tool_round("b", result)))
            assert extends(seen, first)
            assert f"<tool_response>\n{shown}\n</tool_response>" in await strict.prompt_of(seen)


async def test_another_providers_refusal_and_reasoning_are_shown_as_text(strict):
    api = Dialect(RESPONSES)
    refusal = {"role": "assistant", "content": [{"type": "refusal", "refusal": "Not the moss."}]}
    thought = {"type": "reasoning", "summary": [], "content": [{"type": "text", "text": "moss"}]}
    async with rig_of([strict]) as rig:
        for item in (refusal | {"type": "message", "id": "m", "status": "completed"}, thought):
            body = api.request(api.say("user", "Fix it."), [item], api.tool_round("a"))
            assert "moss" in await strict.prompt_of(await accepted(rig, RESPONSES, body))


async def test_tool_with_a_grammar_is_served_as_a_free_form_one(strict):
    responses, chat = Dialect(RESPONSES), Dialect(CHAT)
    question = chat.say("user", "Fix it.")
    flat = {"type": "custom", "name": "patch", "format": {"type": "grammar", **GRAMMAR}}
    nested = {"name": "patch", "format": {"type": "grammar", "grammar": GRAMMAR}}
    call = {"id": "a", "type": "custom", "custom": {"name": "patch", "input": "BEGIN x"}}
    history = [{"role": "assistant", "tool_calls": [call]}, *chat.result("a", "Patched.")]
    namespace = {"type": "namespace", "name": "functions", "description": "", "tools": [flat]}
    added = [{"type": "additional_tools", "role": "developer", "tools": [namespace]}]
    async with rig_of([strict]) as rig:
        for path, body in (
            (RESPONSES, responses.request(question, more_tools=[flat])),
            (RESPONSES, responses.request(added, question)),
            (
                CHAT,
                chat.request(question, history, more_tools=[{"type": "custom", "custom": nested}]),
            ),
        ):
            prompt = await strict.prompt_of(await accepted(rig, path, body))
            assert '"name": "patch"' in prompt and "must match this lark grammar" in prompt
    assert "<parameter=input>\nBEGIN x" in prompt


async def test_tool_that_nothing_here_runs_is_withheld_unless_it_is_the_only_one(api, strict):
    search = {"type": "web_search_20250305", "name": "web_search"}
    body = api.request(api.say("user", "Fix it."), more_tools=[search])
    async with rig_of([strict]) as rig:
        prompt = await strict.prompt_of(await accepted(rig, api.path, body))
        assert '"read"' in prompt and "web_search" not in prompt
        assert (await rig.post(api.path, body | {"tools": [search]})).status == 400


async def test_tool_without_a_schema_gets_one(strict):
    api, bash = Dialect(MESSAGES), {"type": "bash_20250124", "name": "bash"}
    async with rig_of([strict]) as rig:
        seen = await accepted(rig, MESSAGES, api.request(api.say("user", "Hi"), tools=[bash]))
        assert '"command": {"type": "string"}' in await strict.prompt_of(seen)
        body = api.request(api.say("user", "Hi"), tools=[{"name": "ping"}])
        assert '"name": "ping"' in await strict.prompt_of(await accepted(rig, MESSAGES, body))


@pytest.mark.parametrize("off", [Adaptation.MEDIA, Adaptation.TOOLS, Adaptation.ITEMS])
async def test_each_adaptation_can_be_turned_off(off, strict):
    api = Dialect(RESPONSES)
    question = api.say("user", [api.part("image")])
    tool = {"type": "custom", "name": "patch", "format": {"type": "grammar", **GRAMMAR}}
    body = api.request(question, [{"type": "novel"}], more_tools=[tool])
    async with rig_of([strict], adaptations_off=[off]) as rig:
        assert (await rig.post(RESPONSES, body)).status == 400
        assert await rig.metric("adaptations_total", adaptation=off) == 0
        assert await rig.metric("adaptations_total") == 2
        assert await rig.metric("buffered_bytes") == 0


async def test_adapted_request_keeps_all_its_other_values():
    api = Dialect(CHAT)
    body = json.dumps(api.request(api.say("user", [api.text("é \ud83d"), api.part("pdf")])))
    extra = b'"novel":[1.00,1e400,123456789012345678901234567890]}'
    async with rig_of(1) as rig:
        seen = await rig.round(CHAT, body[:-1].encode() + b"," + extra)
    assert seen.body.endswith(extra) and LEFT_OUT.encode() in seen.body
    assert seen.json["messages"][1]["content"][0]["text"] == "é \ufffd"


async def test_request_too_intricate_to_adapt_is_sent_unchanged(caplog):
    api = Dialect(CHAT)
    body = api.request(api.say("user", [api.part("pdf")] + [{}] * MAX_OBJECTS))
    async with rig_of(1) as rig:
        for _ in range(2):
            assert (await rig.round(CHAT, body)).body == json.dumps(body).encode()
        assert await rig.metric("adaptation_failures_total") == 2
    assert caplog.text.count("TooManyValuesError:") == 1


async def test_malformed_request_gets_the_workers_own_error(api, strict):
    odd = [None, 7, {"type": []}, {"type": "document", "source": 7}, {"type": "tool_result"}]
    async with rig_of([strict]) as rig:
        for turns in ([{"role": [], "content": odd}, {"role": "system", "content": 7}], odd):
            response = await rig.post(api.path, api.request(turns, more_tools=odd, max_tokens=[]))
            assert response.status == 400
        assert await rig.metric("adaptation_failures_total") == 0

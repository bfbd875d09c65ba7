"""Instructions that arrive later in a conversation, as real vLLM renders them."""

import json
import random

from coda.gateway.config import Adaptation
from tests.gateway.adapt.dialects import Dialect, accepted, extends
from tests.gateway.answers import CHAT, MESSAGES, RESPONSES
from tests.gateway.mocks import gateway_before, rig_of, until

PLAN = "Plan mode is on."


def roles_of(api):
    return ["system"] if api.path == MESSAGES else ["system", "developer"]


async def test_later_instruction_stays_in_place_and_keeps_the_earlier_reasoning(api, strict):
    start = api.say("user", "Fix it.") + api.tool_round("a")
    async with rig_of([strict]) as rig:
        first = await accepted(rig, api.path, api.request(start))
        for role in roles_of(api):
            turns = start, api.tool_round("b"), api.say(role, [api.text(PLAN)])
            second = await accepted(rig, api.path, api.request(*turns, stream=True))
            third = await accepted(rig, api.path, api.request(*turns, api.tool_round("c")))
            assert extends(second, first) and extends(third, second)
            reminder = f"Some lines.\n\n\n<system-reminder>\n{PLAN}\n</system-reminder>"
            assert reminder in await strict.prompt_of(third)
        assert await rig.metric("adaptations_total", adaptation="instructions") == 2 * len(
            roles_of(api)
        )
    assert not strict.refusals


async def test_every_round_of_a_random_session_extends_the_last(api, strict):
    rng, turns, last = random.Random(0), [api.say("user", "Fix it.")], None
    keep_reasoning = {"chat_template_kwargs": {"preserve_thinking": True}}
    async with rig_of([strict]) as rig:
        for n in range(14):
            is_tool_round = rng.random() < 0.5
            turns.append(api.call(f"c{n}") if is_tool_round else api.say("assistant", "Done."))
            given = [api.say(rng.choice(roles_of(api)), f"Rule {n}.{i}!") for i in range(n % 3)]
            reply = api.result(f"c{n}", "Lines.") if is_tool_round else api.say("user", "Go on.")
            turns += rng.sample([reply, *given], 1 + len(given))
            seen = await accepted(rig, api.path, api.request(*turns, **keep_reasoning))
            if last:  # The prompt's last token opens reasoning that a plain answer does not have.
                assert seen.tokens[: len(last.tokens) - 1] == last.tokens[:-1]
            new_text = (await strict.prompt_of(seen)).split("assistant\n")[-2]
            assert all(f"Rule {n}.{i}!" in new_text for i in range(n % 3))
            last = seen


async def test_only_what_the_template_would_move_is_adapted(api, lenient):
    start = api.say("user", "Fix it.") + api.tool_round("a")
    async with rig_of([lenient]) as rig:
        first = await accepted(rig, api.path, api.request(start))
        assert lenient.num_questions == 0
        for role in roles_of(api):
            body = api.request(start, api.tool_round("b"), api.say(role, PLAN))
            seen = await accepted(rig, api.path, body)
            assert extends(seen, first)
            assert (seen.body == json.dumps(body).encode()) == (role == "system")
        num_questions = lenient.num_questions
        await accepted(rig, api.path, body)
        assert lenient.num_questions == num_questions


async def test_opening_developer_message_passes_but_makes_vllm_move_a_later_system_one(lenient):
    api = Dialect(RESPONSES)
    start = api.say("developer", "Use the sandbox.") + api.say("user", "Fix it.")
    async with rig_of([lenient]) as rig:
        first = await accepted(rig, RESPONSES, api.request(start))
        assert first.body == json.dumps(api.request(start)).encode()
        later = api.request(start, api.tool_round("a"), api.say("system", PLAN))
        assert extends(await accepted(rig, RESPONSES, later), first)


async def test_several_opening_system_messages_become_one(strict):
    async with rig_of([strict]) as rig:
        for api in map(Dialect, (CHAT, RESPONSES)):
            body = api.request(api.say("system", PLAN), api.say("user", "Fix it."))
            prompt = await strict.prompt_of(await accepted(rig, api.path, body))
            assert f"Be brief.\n\n{PLAN}<|im_end|>" in prompt


async def test_instruction_that_adds_a_tool_still_adds_it(strict):
    api = Dialect(MESSAGES)
    definition = {"name": "deploy", "input_schema": {"type": "object"}}
    addition = {
        "type": "tool_addition",
        "tool": {"type": "tool_definition", "definition": definition},
    }
    body = api.request(api.say("user", "Fix it."), api.say("system", [addition, api.text(PLAN)]))
    async with rig_of([strict]) as rig:
        prompt = await strict.prompt_of(await accepted(rig, MESSAGES, body))
    assert prompt.index("deploy") < prompt.index("Fix it.") < prompt.index(PLAN)


async def test_instruction_after_a_stored_response_is_a_later_one():
    api = Dialect(RESPONSES)
    async with rig_of(1) as rig:
        first = await (await rig.post(RESPONSES, {"input": "Fix it."})).json()
        more = api.say("developer", PLAN) + api.say("user", "Go on.")
        seen = await rig.round(RESPONSES, {"input": more, "previous_response_id": first["id"]})
    (message,) = seen.json["input"]
    assert message["role"] == "user" and PLAN in message["content"][0]["text"]


async def test_conversation_whose_start_was_cut_off_gets_a_user_if_it_needs_one(
    api, strict, lenient
):
    async with rig_of([strict]) as rig:
        first = await accepted(rig, api.path, api.request(api.tool_round("a")))
        turns = api.tool_round("a"), api.tool_round("b")
        assert extends(await accepted(rig, api.path, api.request(*turns)), first)
        prompt = await strict.prompt_of(first)
        assert prompt.index("Be brief.") < prompt.index("no message from") < prompt.index("read a.")
    async with rig_of([lenient]) as rig:
        body = api.request(api.tool_round("a"))
        assert (await accepted(rig, api.path, body)).body == json.dumps(body).encode()


async def test_all_gateways_send_the_same_bytes_whatever_they_have_learnt(api, strict):
    image = api.tool_round("a", [api.part("image"), api.part("pdf")])
    body = api.request(api.say("user", "Fix it."), image, api.say("system", PLAN))
    async with rig_of([strict]) as rig, gateway_before([strict]) as other:
        await until(lambda: all(other.available))
        bodies = {(await accepted(r, api.path, body)).body for r in (rig, rig, other)}
    assert len(bodies) == 1


async def test_without_the_adaptation_vllm_refuses_or_moves_the_instruction(api, strict):
    body = api.request(api.say("user", "Fix it."), api.tool_round("a"), api.say("system", PLAN))
    async with rig_of([strict], adaptations_off=[Adaptation.INSTRUCTIONS]) as rig:
        response = await rig.post(api.path, body)
        (seen,) = strict.seen
    assert seen.body == json.dumps(body).encode()
    if api.path == MESSAGES:
        prompt = await strict.prompt_of(seen)
        assert prompt.index(PLAN) < prompt.index("Fix it.")
    else:
        assert response.status == 400

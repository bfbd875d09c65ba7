"""Each agent's real requests, cut to a small model's window, against real vLLM."""

import re

import aiohttp
import pytest

from coda.engine.start.models import CPU_DEFAULT
from testkit.servers import CODA, running
from tests.clients.agents import AGENTS, KEY, next_turn, run_agent
from tests.gateway.adapt.dialects import Dialect
from tests.gateway.answers import APIS, CHAT, MESSAGES, RESPONSES
from tests.gateway.mocks import MockWorker, rig_of

pytestmark = [pytest.mark.clients, pytest.mark.live]

MAX_STRING_CHARS = 120
OUTPUT_CAPS = {CHAT: "max_tokens", MESSAGES: "max_tokens", RESPONSES: "max_output_tokens"}
ENDINGS = {
    CHAT: ('"finish_reason":"length"', '"finish_reason":"stop"'),
    MESSAGES: ("event: message_stop",),
    RESPONSES: ("event: response.completed", "event: response.incomplete"),
}


@pytest.fixture(scope="module")
def server_url():
    flags = f"--api-key={KEY}", "--served-model-name=mock"
    with running(*CODA, "serve", CPU_DEFAULT, *flags) as server:
        yield server.url


def cut(value):
    """Every field and element stays. Only long texts get shorter."""
    if isinstance(value, dict):
        return {k: v if k == "arguments" else cut(v) for k, v in value.items()}
    if isinstance(value, list):
        return [cut(element) for element in value]
    return value[:MAX_STRING_CHARS] if isinstance(value, str) else value


@pytest.mark.parametrize("agent", AGENTS)
async def test_real_worker_accepts_the_agents_requests(agent, programs, server_url, tmp_path):
    recorder = MockWorker(script=lambda seen: seen.answer(next_turn(agent, seen)))
    async with rig_of([recorder], api_keys=[KEY]) as rig:
        await run_agent(agent, programs, rig.url, tmp_path)
    assert len(recorder.seen) >= 4
    async with aiohttp.ClientSession(server_url, headers={"x-api-key": KEY}) as client:
        for seen in recorder.seen:
            path = seen.request.path
            body = cut(seen.json) | {OUTPUT_CAPS[path]: 4}
            response = await client.post(seen.request.path_qs, json=body)
            text = await response.text()
            assert response.status == 200, text
            assert any(ending in text for ending in ENDINGS[path]), text
        if path == MESSAGES:
            response = await client.post(f"{MESSAGES}/count_tokens", json=body)
            assert (await response.json())["input_tokens"] > 0


@pytest.mark.parametrize("stream", [False, True])
async def test_what_the_real_engine_and_tokenizer_refuse_is_adapted(server_url, stream):
    """This model has no reasoning parser, without which the engine refuses a thinking budget."""
    api, thinking = Dialect(MESSAGES), {"type": "enabled", "budget_tokens": 1024}
    body = api.request(api.say("user", "Say yes \ud83d"), thinking=thinking, stream=stream)
    body |= {"max_tokens": 32_000, "stop_sequences": [" ", "e", "."]}
    async with aiohttp.ClientSession(server_url, headers={"x-api-key": KEY}) as client:
        text = await (await client.post(MESSAGES, json=body)).text()
    assert re.search('"stop_reason":"(stop_sequence|end_turn)"', text), text


async def test_gateway_finds_out_what_the_real_worker_takes(server_url):
    """This model's template keeps a later system message in place, and has no developer role."""

    async def num_adapted(path, turn):
        api = Dialect(path)
        turns = api.say("user", "Hi"), api.say("assistant", "Hello"), turn(api)
        response = await client.post(path, json=api.request(*turns, **{OUTPUT_CAPS[path]: 2}))
        assert response.status == 200, await response.text()
        metrics = await (await client.get("/metrics")).text()
        return sum(map(float, re.findall(r"coda_gateway_adaptations_total\S+ (.*)", metrics)))

    async with aiohttp.ClientSession(server_url, headers={"x-api-key": KEY}) as client:
        for path in APIS:
            start = await num_adapted(path, lambda api: api.say("user", "Go on."))
            assert await num_adapted(path, lambda api: api.say("system", "Plan.")) == start
            assert (
                await num_adapted(path, lambda api: api.say("user", [api.part("image")]))
                == start + 1
            )
        assert await num_adapted(RESPONSES, lambda api: api.say("developer", "Plan.")) == start + 2

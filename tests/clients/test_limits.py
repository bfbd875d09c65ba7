"""What the real agents do at a user's limits and the gateway's."""

import asyncio

import pytest

from coda.gateway.config import Limits
from tests.clients.agents import KEY, LAST_WORDS, START, next_turn, run_agent, shell_call
from tests.clients.long_session import FILLER, SUMMARY
from tests.gateway.answers import CHAT, Turn
from tests.gateway.mocks import MockWorker, conversation, hang_mid_stream, rig_of, until
from tests.gateway.test_users import users_file

pytestmark = pytest.mark.clients


def limited(folder, setting):
    return users_file(folder, f'[users.ann]\nkeys = ["{KEY}"]\n{setting}')


@pytest.mark.parametrize(("agent", "max_requests"), [("claude", 2), ("codex", 2), ("opencode", 12)])
async def test_agent_stops_at_a_spent_budget_and_says_why(agent, max_requests, programs, tmp_path):
    async with rig_of(1, users_file=limited(tmp_path, "daily-tokens = 0")) as rig:
        output = await run_agent(agent, programs, rig.url, tmp_path, f"{START[agent]} || true")
        num_refused = await rig.metric("limited_requests_total", KEY)
    assert 0 < num_refused <= max_requests
    assert ("Quota exceeded" if agent == "codex" else "daily budget") in output


@pytest.mark.parametrize("agent", ["claude", "codex", "opencode"])
async def test_agent_waits_out_a_limit_on_open_requests(agent, programs, tmp_path):
    worker = MockWorker(script=hang_mid_stream)
    async with rig_of([worker], users_file=limited(tmp_path, "max-open-requests = 1")) as rig:
        other = await rig.post(CHAT, conversation(CHAT, stream=True), None, {"x-api-key": KEY})
        rig.script(lambda seen: seen.answer(next_turn(agent, seen)))
        running = asyncio.create_task(run_agent(agent, programs, rig.url, tmp_path))
        await until(lambda: any(rig.gateway.seats._refusals.values()) or running.done(), 120)
        await asyncio.sleep(1)
        other.close()
        assert LAST_WORDS in await running


async def test_codex_compacts_a_conversation_that_outgrows_the_largest_body(programs, tmp_path):
    def script(seen):
        if not seen.json.get("tools"):
            return seen.answer(Turn(SUMMARY))
        if SUMMARY.encode() in seen.body:
            return seen.answer(Turn(LAST_WORDS))
        return seen.answer(Turn("Running.", [shell_call("codex", FILLER)]))

    limits = Limits(max_body_bytes=80_000)
    async with rig_of([MockWorker(script=script)], api_keys=[KEY], limits=limits) as rig:
        assert LAST_WORDS in await run_agent("codex", programs, rig.url, tmp_path)
        assert await rig.metric("adaptations_total", KEY, adaptation="overflow") >= 1

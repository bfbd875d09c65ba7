"""The real coding agents, through the gateway, against scripted workers."""

import asyncio

import pytest

from coda.traces.read import read_trace
from coda.wire import Residency
from tests.clients.agents import AGENTS, COMMANDS, KEY, LAST_WORDS, next_turn, run_agent, shell_call
from tests.gateway.answers import Turn
from tests.gateway.mocks import MockWorker, rig_of, until

pytestmark = pytest.mark.clients


@pytest.mark.parametrize("agent", AGENTS)
async def test_agent_finishes_a_task_on_one_worker(agent, programs, tmp_path):
    async def play_the_model(seen):
        if seen.session:
            # Busier than the others, so that only the session's identity brings it back.
            seen.worker.snapshot.update(sessions={seen.session: Residency(9000)}, num_waiting=2)
        await asyncio.sleep(0.5)  # Heartbeats come first.
        return await seen.answer(next_turn(agent, seen))

    workers = [MockWorker({}, play_the_model) for _ in range(3)]
    timing = {"heartbeat_s": 0.1, "header_wait_s": 0.1}
    async with rig_of(workers, api_keys=[KEY], timing=timing) as rig:
        output = await run_agent(agent, programs, rig.url, tmp_path)
        rounds = [seen for worker in workers for seen in worker.seen if seen.json.get("tools")]
        (home,), (session,) = {seen.worker for seen in rounds}, {seen.session for seen in rounds}
        await until(lambda: len(home.round_ends) >= len(rounds))

    assert (tmp_path / "notes.txt").read_text() == "line-0\nline-1\nline-2\n"
    assert LAST_WORDS in output
    assert len(rounds) == len(COMMANDS) + 1
    tools = [shell_call(agent, "")[0]]
    assert [(end.session, end.tools) for end in home.round_ends] == [
        *[(session, tools)] * len(COMMANDS),
        (session, tools if agent == "mini" else []),
    ]


@pytest.mark.parametrize("agent", ["claude", "codex", "opencode"])
async def test_an_agents_own_log_reads_as_the_requests_that_it_sent(agent, programs, tmp_path):
    sent = []

    async def play_the_model(seen):
        turn = next_turn(agent, seen)
        turn.prompt_tokens = 1000 + 100 * len(sent)
        if seen.json.get("tools"):
            sent.append((turn.prompt_tokens, tuple(name for name, _ in turn.tools)))
        return await seen.answer(turn)

    async with rig_of([MockWorker({}, play_the_model)], api_keys=[KEY]) as rig:
        await run_agent(agent, programs, rig.url, tmp_path)
    logs = {
        "claude": ".claude/projects",
        "codex": ".codex/sessions",
        "opencode": ".local/share/opencode",
    }
    [session] = read_trace([tmp_path / "home" / logs[agent]]).sessions
    assert [(round_.input_tokens, round_.tool_names) for round_ in session] == sent
    assert [r.trigger for r in session] == ["user_message", *["tool_result"] * len(COMMANDS)]


async def test_aider_edits_a_file(programs, tmp_path):
    edit = Turn("notes.txt\n```\nline-0\n```\n")
    async with rig_of([MockWorker(script=lambda seen: seen.answer(edit))], api_keys=[KEY]) as rig:
        await run_agent("aider", programs, rig.url, tmp_path)
    assert (tmp_path / "notes.txt").read_text() == "line-0\n"

"""The real agents through a long session, with real vLLM refusing and rendering each request."""

import asyncio
import operator
from itertools import takewhile

import pytest
from PIL import Image

from coda.engine.start.models import CPU_DEFAULT
from testkit import renderer, strict_chat
from tests.clients.agents import COMMANDS, KEY, LAST_WORDS, START, run_agent, shell_call
from tests.clients.long_session import HEADER_WAIT_S, SUB_RESULT, SUMMARY, Model
from tests.gateway.answers import Turn
from tests.gateway.mocks import rig_of
from tests.gateway.rendering import RenderingWorker

pytestmark = pytest.mark.clients

# The workers list a longer window than this, so that no agent compacts before it overflows.
REAL_WINDOW = 32_768
TIMING = {"heartbeat_s": 0.2, "header_wait_s": HEADER_WAIT_S}
_CLAUDE = "claude --print --continue"
_CODEX = "codex exec resume --last --skip-git-repo-check -c sandbox_mode="
# The user's second message enters plan mode or narrows the sandbox, and the third undoes that.
FOLLOW_UPS = {
    "claude": (
        f"{_CLAUDE} 'Plan the rest.' --permission-mode plan",
        f"{_CLAUDE} 'Finish.' --permission-mode default --allowedTools Bash",
    ),
    "codex": (f"{_CODEX}read-only 'Plan the rest.'", f"{_CODEX}danger-full-access Finish."),
    "opencode": (
        "opencode run --continue --agent plan 'Plan the rest.'",
        # It reports an overflow by its exit status, even after it has recovered.
        "opencode run --continue --agent build Finish. || [ $? = 1 ]",
    ),
}
NEW_MODE = {"claude": "Plan mode is active", "codex": "read-only", "opencode": "from plan to build"}
# What the model is told of the image and the PDF. OpenCode leaves them out by itself.
NOTES = {
    "claude": ("An image was left out", "(application/pdf) was left out"),
    "codex": ("An image was left out",),
    "opencode": ("not support image", "not support pdf"),
}
# Codex offers other kinds of tools to a model that it knows.
CALLS = {
    ("claude", "fable"): shell_call("claude", COMMANDS[0]),
    ("codex", "gpt-5.5"): (
        "apply_patch",
        "*** Begin Patch\n*** Add File: notes.txt\n+line-0\n*** End Patch",
    ),
    ("codex", "gpt-6.3-astra"): ("exec", f"await tools.exec_command({{cmd: '{COMMANDS[0]}'}})"),
}


@pytest.fixture(scope="module")
def vllm(tmp_path_factory):
    model = strict_chat.write(tmp_path_factory.mktemp("strict"), max_tokens=REAL_WINDOW)
    starting = renderer.start(
        model,
        "--served-model-name=mock",
        f"--tokenizer={CPU_DEFAULT}",  # With a token for each byte, no first request would fit.
        f"--chat-template={strict_chat.TEMPLATE}",
        "--enable-auto-tool-choice",
        "--tool-call-parser=hermes",
        '--default-chat-template-kwargs={"preserve_thinking": true}',
    )
    return asyncio.run(starting)


async def least_reuse(vllm, *stretches, keeps_reasoning):
    """The smallest share of a round's prompt with which its session's next prompt begins."""
    switch = {"chat_template_kwargs": {"preserve_thinking": keeps_reasoning}}
    shares = []
    for rounds in stretches:
        last = {}
        for seen in rounds:
            answer = await vllm.post(f"{seen.request.path}/render", json=seen.json | switch)
            prompt = answer.json()["token_ids"]
            if earlier := last.get(seen.session):
                is_same = map(operator.eq, earlier, prompt)
                shares.append(sum(takewhile(bool, is_same)) / len(earlier))
            last[seen.session] = prompt
    return min(shares)


@pytest.mark.parametrize("agent", FOLLOW_UPS)
async def test_agent_finishes_a_long_session_and_keeps_its_prefix(agent, programs, vllm, tmp_path):
    for name in ("screen.png", "report.pdf"):
        Image.new("RGB", (64, 64), "teal").save(tmp_path / name)
    workers = [RenderingWorker(vllm=vllm) for _ in range(2)]
    model = Model(agent, tmp_path, workers)
    async with rig_of(workers, api_keys=[KEY], timing=TIMING) as rig:
        rig.script(model)
        for command in (START[agent], *FOLLOW_UPS[agent]):
            output = await run_agent(agent, programs, rig.url, tmp_path, command)
        rig.client.headers["x-api-key"] = KEY
        assert await rig.metric("adaptation_failures_total") == 0
        assert await rig.metric("worker_ejections_total") == 1
        assert await rig.metric("requests_total", status="429") >= 1

    assert LAST_WORDS in output
    assert (tmp_path / "notes.txt").read_text() == "line-0\nline-1\nline-2\n"
    (compaction,) = model.compactions
    before = [seen for seen in model.rounds[: model.rounds.index(compaction)] if seen.session]
    prompt = await workers[0].prompt_of(before[-1])
    assert SUB_RESULT in prompt
    assert all(note in prompt for note in NOTES[agent])
    assert prompt.index("Two lines so far.") < prompt.rindex(NEW_MODE[agent])
    after = model.rounds[model.rounds.index(compaction) + 1 :]
    assert SUMMARY in await workers[0].prompt_of(after[0])
    assert len({seen.session for seen in before}) == 2
    # Codex's request for a summary is too long as well, until it has trimmed it.
    assert agent != "codex" or sum(len(worker.refusals) for worker in workers) > 1
    kept, dropped = [
        await least_reuse(vllm, before, after, keeps_reasoning=k) for k in (True, False)
    ]
    print(f"{agent} reused at least {kept:.1%}, and {dropped:.1%} without preserve_thinking.")
    assert kept >= 0.95


@pytest.mark.parametrize(("agent", "name"), CALLS)
async def test_agent_works_under_a_name_of_its_makers(agent, name, programs, vllm, tmp_path):
    tool, _ = call = CALLS[agent, name]

    async def script(seen):
        is_offered = f'"name": "{tool}"' in await worker.prompt_of(seen)
        is_done = (tmp_path / "notes.txt").exists()
        return await seen.answer(Turn(LAST_WORDS, [call] if is_offered and not is_done else []))

    worker = RenderingWorker(vllm=vllm, script=script)
    async with rig_of([worker], api_keys=[KEY], aliases=["gpt-*"]) as rig:
        await run_agent(agent, programs, rig.url, tmp_path, f"{START[agent]} --model {name}")
    assert (tmp_path / "notes.txt").read_text() == "line-0\n"
    assert not worker.refusals

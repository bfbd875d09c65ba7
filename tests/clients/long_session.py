"""The model's part in a long session, in which everything goes wrong once."""

import asyncio
import re

from aiohttp import web

from tests.clients.agents import COMMANDS, LAST_WORDS, shell_call
from tests.gateway.answers import Turn
from tests.gateway.mocks import hang

SUB_TASK, SUB_RESULT = "Write helper.txt.", "The helper is done."
SUMMARY = "Two lines are written, and one is left."
HEADER_WAIT_S = 3
"""How long the gateway is to wait for a worker's status, which is ample for rendering."""
FILLER = "seq 10000 11400"


def _read(agent, path):
    if agent == "codex":  # It has no tool for a PDF, and so tries the one for images.
        return "view_image", {"path": str(path)}
    return (
        ("Read", {"file_path": str(path)})
        if agent == "claude"
        else ("read", {"filePath": str(path)})
    )


class Model:
    """The script of all workers. It plays one step for each round that vLLM has accepted."""

    def __init__(self, agent, folder, workers):
        self.agent, self.folder, self.workers = agent, folder, workers
        self.rounds = []
        """All requests of the agent and its sub-agent, but for side calls."""
        self.compactions = []
        self._steps = self._session()
        next(self._steps)

    @property
    def has_overflowed(self):
        return any("maximum context" in text for w in self.workers for text in w.refusals)

    async def __call__(self, seen):
        if not seen.session and not self.has_overflowed:
            return await seen.answer(Turn("A title"))
        self.rounds.append(seen)
        if not seen.json.get("tools") or (self.has_overflowed and not self.compactions):
            self.compactions.append(seen)
            return await self._say(seen, f"<summary>{SUMMARY}</summary>")
        if seen.session != self.rounds[0].session:
            if (self.folder / "helper.txt").exists():
                return await self._say(seen, SUB_RESULT)
            return await self._run(seen, "echo helped > helper.txt")
        return await self._steps.send(seen)

    def _session(self):
        """Is sent each request, and yields the coroutine that answers it."""
        agent = self.agent
        seen = yield
        seen = yield self._run(seen, COMMANDS[0])
        seen = yield self._say(seen, "Looking.", _read(agent, self.folder / "screen.png"))
        seen = yield self._say(seen, "Reading.", _read(agent, self.folder / "report.pdf"))
        if agent == "codex":
            seen = yield self._say(
                seen, "Asking.", ("multi_agent_v1.spawn_agent", {"message": SUB_TASK})
            )
            helper = re.search(r'"agent_id":\s*"([\w-]+)', seen.json["input"][-1]["output"])[1]
            call = "multi_agent_v1.wait_agent", {"targets": [helper]}
        else:
            task = {"description": "Help", "prompt": SUB_TASK}
            call = {
                "claude": ("Agent", task | {"run_in_background": False}),
                "opencode": ("task", task | {"subagent_type": "general"}),
            }[agent]
        seen = yield self._say(seen, "Waiting.", call)
        for delay_s in (0, HEADER_WAIT_S):  # The second time, heartbeats have begun.
            for _ in self.workers:
                seen = yield self._refuse(delay_s)
        seen = yield self._run(seen, "true")
        seen = yield self._die(seen)
        seen = yield self._run(seen, COMMANDS[1])
        seen = yield self._say(seen, "Two lines so far.")
        seen = yield self._say(seen, "The plan is to write one more.")
        while not self.compactions:
            seen = yield self._run(seen, f"{FILLER}; echo {len(self.rounds)}")
        seen = yield self._run(seen, COMMANDS[2])
        yield self._say(seen, LAST_WORDS)

    def _say(self, seen, text, *calls):
        reasoning = f"This is round {len(self.rounds)}, so I must think about what comes next."
        return seen.answer(Turn(text, list(calls), len(seen.tokens), reasoning=reasoning))

    def _run(self, seen, command):
        return self._say(seen, "Running.", shell_call(self.agent, command))

    async def _refuse(self, delay_s):
        await asyncio.sleep(delay_s)
        error = {"message": "The queue is full.", "type": "Too Many Requests", "code": 429}
        return web.json_response({"error": error}, status=429, headers={"Retry-After": "1"})

    async def _die(self, seen):
        await seen.stream(*Turn("Half an ans").through_first_token(seen.request.path))
        await asyncio.sleep(0.1)
        await seen.worker.kill()
        await hang(seen)

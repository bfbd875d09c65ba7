"""Breaks a session's prefix in each known way. Real vLLM renders every request."""

import asyncio
import gc
import json
import logging
import random
from copy import deepcopy
from types import FunctionType, ModuleType

import pytest

from coda.gateway.config import Adaptation
from coda.gateway.prefixes import tracker
from coda.gateway.prefixes.causes import Cause
from coda.gateway.request.fields import read_fields
from coda.gateway.workers.events import Observer
from testkit import renderer, strict_chat
from tests.gateway.adapt.dialects import Dialect
from tests.gateway.answers import APIS, CHAT, MESSAGES, RESPONSES
from tests.gateway.mocks import rig_of, until
from tests.gateway.prefixes.caching import BLOCK, PREFILL_MS_PER_TOKEN, CachingWorker

SECRET = "xyzzy"
TIMING = {"snapshot_interval_s": 0.004}


@pytest.fixture(scope="module")
def vllm(tmp_path_factory):
    model = strict_chat.write(tmp_path_factory.mktemp("strict"), max_tokens=16384)
    return asyncio.run(renderer.start(model, "--served-model-name=mock", *strict_chat.PARSER_FLAGS))


def worker(vllm, kind, host="a", **fields):
    snapshot = {"accounts": [], "host": host, "knows_sessions": False} if kind == "coda" else None
    return CachingWorker(vllm=vllm, snapshot=snapshot, **fields)


class Agent(Observer):
    """A seeded session of tool rounds. Every text in it holds `SECRET`."""

    def __init__(self, rig, path, seed, is_named=True):
        self.rig, self.api, self.rng = rig, Dialect(path), random.Random(seed)
        self.name = f"session-{seed}" if is_named else None
        self.system, self.messages = self.text(), self.api.say("user", self.text())
        self.fields, self.rounds = {}, []
        rig.gateway.observers.append(self)

    def text(self):
        words = self.rng.choices(["a", "if", "(x)", '"q"', "\\", "\n", SECRET], k=90)
        return f"{self.rng.random()} {SECRET} {' '.join(words)}."

    def round_ended(self, round_):
        self.rounds.append(round_)

    def body(self):
        body = deepcopy(self.api.request(self.messages, **self.fields))
        if self.api.path == CHAT:
            body["messages"][0]["content"] = self.system
        else:
            body["system" if self.api.path == MESSAGES else "instructions"] = self.system
        return body

    def call_tool(self):
        self.messages += self.api.tool_round(f"call{len(self.messages)}", self.text())

    async def send(self, body=None, **headers):
        """Returns the round's record, once its verdict is final."""
        self.seen = await self.rig.round(self.api.path, body or self.body(), self.name, headers)
        tag = self.seen.request.headers["X-Coda-Tag"]
        await until(lambda: self.rounds and self.rounds[-1].tag == tag)
        await until(lambda: not self.rig.gateway.prefixes._ended)
        return self.rounds[-1]

    async def work(self, num_rounds):
        for _ in range(num_rounds):
            assert (await self.send()).loss_cause == ""
            self.call_tool()

    def number_of(self, index):
        """As counted in the request, where the Chat API's system prompt is a message too."""
        return index + 1 + (self.api.path == CHAT)


def change_system(agent):
    agent.system = f"It is {agent.rng.random()} o'clock. {agent.system}"
    return Cause.SYSTEM


def add_tool(agent):
    tool = json.loads(json.dumps(agent.body()["tools"][0]).replace('"read"', '"write"'))
    agent.fields["more_tools"] = [tool]
    return Cause.TOOLS


def trim_a_result(agent):
    size = len(agent.api.tool_round("c"))
    index = size * agent.rng.randint(1, len(agent.messages) // size - 2)
    agent.messages[index : index + 1] = agent.api.result(f"call{index - size + 1}", "[Trimmed.]")
    return Cause.MESSAGE, agent.number_of(index)


def edit_the_question(agent):
    agent.messages[0] = agent.api.say("user", agent.text())[0]
    return Cause.MESSAGE, agent.number_of(0)


def summarize(agent):
    agent.messages = agent.api.say("user", agent.text())
    return Cause.COMPACTION


def cut_the_middle(agent):
    size = len(agent.api.tool_round("c"))
    agent.messages = agent.messages[: 1 + size] + agent.messages[-size:]
    return Cause.COMPACTION


def ask_again(agent):
    """The template drops the reasoning from the turns before a user's message."""
    agent.messages += agent.api.say("assistant", "Done.") + agent.api.say("user", agent.text())
    return Cause.TEMPLATE


def salt(agent):
    agent.fields["cache_salt"] = f"{SECRET}{agent.rng.random()}"
    return Cause.OPTIONS


def evict_all(agent):
    agent.seen.worker.cache.clear()
    return Cause.EVICTED


def evict_the_end(agent):
    cache = agent.seen.worker.cache
    cache[:] = [cache[-1][: agent.rng.randrange(100, 600)]]
    return Cause.EVICTED


BREAKS = [
    *(change_system, add_tool, trim_a_result, edit_the_question, summarize, cut_the_middle),
    *(ask_again, salt, evict_all, evict_the_end),
]


def reachable_text(root):
    """Every string and byte buffer that can be reached from `root`, without leaving by code."""
    found, seen, queue = [], set(), [root]
    while queue:
        value = queue.pop()
        if id(value) in seen or isinstance(value, type | ModuleType | FunctionType):
            continue
        seen.add(id(value))
        if isinstance(value, str | bytes | bytearray | memoryview):
            found.append(value if isinstance(value, str) else repr(bytes(value)))
        queue += gc.get_referents(value)
    return "".join(found)


@pytest.mark.parametrize(
    ("path", "kind"),
    [
        *((CHAT, "coda"), (MESSAGES, "stock"), (RESPONSES, "stock")),
        pytest.param(CHAT, "stock", marks=pytest.mark.slow),
        pytest.param(MESSAGES, "coda", marks=pytest.mark.slow),
        pytest.param(RESPONSES, "coda", marks=pytest.mark.slow),
    ],
)
async def test_each_break_is_named_and_no_text_is_kept(vllm, path, kind, caplog):
    caplog.set_level(logging.INFO, "coda")
    async with rig_of([worker(vllm, kind)], timing=TIMING, logs_rounds=True) as rig:
        for seed, break_prefix in enumerate(BREAKS):
            agent = Agent(rig, path, f"{path}{kind}{seed}")
            await agent.work(agent.rng.randint(4, 5))
            last_tokens, expected = len(agent.seen.tokens), break_prefix(agent)
            cause, message = expected if isinstance(expected, tuple) else (expected, None)
            round_ = await agent.send()
            assert round_.loss_cause == cause, break_prefix.__name__
            assert message in (None, round_.loss_message)
            lost = min(last_tokens, len(agent.seen.tokens)) - agent.seen.cached
            assert round_.lost_tokens == lost > BLOCK
            if kind == "coda":
                assert round_.lost_ms == pytest.approx(lost * PREFILL_MS_PER_TOKEN)
            agent.call_tool()
            await agent.work(1)
        assert await rig.metric("lost_prefixes_total") == len(BREAKS)
        assert await rig.metric("user_lost_prefixes_total", cause="evicted", user="anyone") == 2
        seen = rig.workers[0].seen
        assert await rig.metric("prompt_tokens_total") == sum(len(s.tokens) for s in seen)
        assert await rig.metric("cached_tokens_total") == sum(s.cached for s in seen)

        prefixes = rig.gateway.prefixes
        kept = [prefixes._sessions, prefixes._by_tail, prefixes.metrics._totals]
        assert len(prefixes._sessions) == len(BREAKS) and not prefixes._open
        metrics = await (await rig.client.get(f"{rig.url}/metrics")).text()
        logged = "".join(f"{r.getMessage()}{getattr(r, 'fields', '')}" for r in caplog.records)
        assert "'loss_cause': <Cause.SYSTEM" in logged
        assert SECRET not in reachable_text(kept) + metrics + logged
        assert SECRET in reachable_text([agent.messages])


@pytest.mark.parametrize("path", APIS)
async def test_what_does_not_reach_the_prompt_is_not_blamed_for_an_eviction(vllm, path):
    async with rig_of([worker(vllm, "stock")]) as rig:
        agent = Agent(rig, path, 0)
        for number in range(5):
            body = agent.body()
            messages = body["input" if path == RESPONSES else "messages"]
            question = next(message for message in messages if message.get("role") == "user")
            if number % 2:
                question["content"] = [agent.api.text(question["content"])]
            if path == MESSAGES:
                mark = {"cache_control": {"type": "ephemeral"}}
                attribution = {"type": "text", "text": f"x-anthropic-billing-header: {number}"}
                body["system"] = [attribution, {"type": "text", "text": agent.system, **mark}]
                body["tools"][0] |= mark if number % 2 else {}
                if number:
                    messages[-1]["content"][0] |= mark
            elif path == RESPONSES:
                for item in messages:
                    item |= {"id": f"i{number}"} if item.get("type") == "function_call" else {}
            body["temperature"] = number / 10
            if number > 2:
                evict_all(agent)
            data = json.dumps(body, indent=number or None, ensure_ascii=number % 2 == 0).encode()
            assert (await agent.send(data)).loss_cause == ("evicted" if number > 2 else "")
            agent.call_tool()


@pytest.mark.parametrize("place", ["system", "question"])
@pytest.mark.parametrize("path", APIS)
async def test_a_client_without_an_id_whose_opening_tells_the_time(vllm, path, place):
    async with rig_of([worker(vllm, "coda")], timing=TIMING) as rig:
        steady, agent = Agent(rig, path, 1, is_named=False), Agent(rig, path, 2, is_named=False)
        causes = []
        for _ in range(5):
            (change_system if place == "system" else edit_the_question)(agent)
            causes.append((await agent.send(**{"User-Agent": "litellm/1.9"})).loss_cause)
            agent.call_tool()
            await steady.work(1)
        # With a changed question, the first two rounds have nothing in common.
        assert causes == ["", "opening" if place == "system" else "", *["opening"] * 3]
        assert await rig.metric("lost_tokens_total", client="litellm", cause="opening") > 2000
        assert len(rig.gateway.prefixes._sessions) <= 3


@pytest.mark.parametrize("kind", ["coda", "stock"])
async def test_an_instruction_is_judged_as_the_worker_got_it(vllm, kind):
    for off, cause in (((), ""), ((Adaptation.INSTRUCTIONS,), "template")):
        async with rig_of([worker(vllm, kind)], timing=TIMING, adaptations_off=off) as rig:
            agent = Agent(rig, MESSAGES, 0)
            await agent.work(3)
            agent.messages += agent.api.say("system", "Plan first.")
            assert (await agent.send()).loss_cause == cause


@pytest.mark.parametrize(
    ("kind", "other_host", "cause"),
    [("coda", "b", "moved"), ("coda", "a", "evicted"), ("stock", "", "moved")],
)
async def test_a_session_that_changes_workers(vllm, kind, other_host, cause):
    async with rig_of([worker(vllm, kind), worker(vllm, kind, other_host)], timing=TIMING) as rig:
        agent = Agent(rig, CHAT, 0)
        await agent.work(5)
        first = agent.seen.worker
        await first.kill()
        await until(lambda: not all(rig.available))
        agent.messages[-3] = agent.api.result("call7", agent.text())[0]  # It explains little.
        round_ = await agent.send()
        assert agent.seen.worker is not first
        assert round_.loss_cause == ("message" if cause == "evicted" else cause)
        assert round_.lost_tokens == len(first.seen[-1].tokens)


async def test_a_long_request_is_parsed_only_once_unless_it_is_changed(monkeypatch):
    parsed = []
    monkeypatch.setattr(tracker, "read_fields", lambda b: parsed.append(b) or read_fields(b))
    async with rig_of(1, aliases=["other"]) as rig:
        agent = Agent(rig, CHAT, 0)
        agent.system *= 200
        await agent.work(2)
        assert not parsed
        agent.fields["model"] = "other"
        await agent.work(1)
        assert parsed == [agent.seen.body]
        del agent.fields["model"]
        assert change_system(agent) == (await agent.send()).loss_cause and len(parsed) == 1


async def test_a_worker_that_restarted(vllm):
    async with rig_of([worker(vllm, "coda")], timing=TIMING) as rig:
        agent, [mock] = Agent(rig, RESPONSES, 0), rig.workers
        await agent.work(2)
        await mock.kill()
        mock.cache.clear()
        mock.contexts.clear()
        await mock.start()
        await mock.published()
        await until(lambda: all(rig.available))
        assert (await agent.send()).loss_cause == "restarted"


@pytest.mark.parametrize("kind", ["coda", "stock"])
async def test_an_answer_without_a_count_of_cached_tokens(vllm, kind):
    """Coda's worker reports the hit anyway. For stock vLLM, a change's cost is estimated."""
    async with rig_of([worker(vllm, kind, reports_usage=False)], timing=TIMING) as rig:
        agent = Agent(rig, CHAT, 0)
        await agent.work(5)
        last_tokens = len(agent.seen.tokens)
        edit_the_question(agent)
        round_ = await agent.send()
        assert round_.loss_cause == "message"
        assert round_.lost_tokens == pytest.approx(last_tokens - agent.seen.cached, rel=0.15)


async def test_side_calls_refusals_and_retries_lose_nothing(vllm):
    async with rig_of([worker(vllm, "coda")], timing=TIMING) as rig:
        agent = Agent(rig, CHAT, 0)
        await agent.work(2)
        title = {"model": "mock", "messages": agent.api.say("user", agent.text())}
        assert (await agent.send(title)).is_side_call
        too_long = agent.body() | {"messages": agent.api.say("user", "x" * 20_000)}
        assert (await rig.post(CHAT, too_long, agent.name)).status == 400
        await agent.work(1)
        del agent.messages[-4:]  # The user has gone back.
        await agent.work(2)
        assert await rig.metric("lost_prefixes_total") == 0


async def test_a_request_for_a_summary_is_a_compaction_whatever_it_changes(vllm):
    async with rig_of([worker(vllm, "stock")]) as rig:
        agent = Agent(rig, MESSAGES, 0)
        await agent.work(2)
        change_system(agent)
        round_ = await agent.send(**{"x-claude-code-request-class": "compaction"})
        assert round_.loss_cause == "compaction"


async def test_its_memory_is_bounded_and_its_failure_harms_no_request(vllm, monkeypatch, caplog):
    monkeypatch.setattr(tracker, "MAX_BYTES", 5000)
    async with rig_of([worker(vllm, "stock")]) as rig:
        prefixes = rig.gateway.prefixes
        for seed in range(8):
            await Agent(rig, CHAT, seed, is_named=False).work(1)
        assert len(prefixes._sessions) == len(prefixes._by_tail) == 3
        monkeypatch.setattr(tracker, "outline_of", None)
        await Agent(rig, CHAT, 9).work(2)
        assert await rig.metric("explains_prefixes") == 0 and not prefixes._open
        assert caplog.text.count("switched off") == 1

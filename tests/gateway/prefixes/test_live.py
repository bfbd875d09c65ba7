"""Lost prefixes and the fast front end on the real engine, started from `coda flags`."""

import json
import os

import pytest

from coda import wire
from coda.engine.start.launch import STOCK
from testkit import strict_chat
from testkit.command import coda
from testkit.servers import running
from tests.cli.test_serve import call
from tests.gateway.answers import APIS
from tests.gateway.mocks import gateway_before, until
from tests.gateway.prefixes.test_causes import Agent, ask_again, change_system

pytestmark = [pytest.mark.live, pytest.mark.slow, pytest.mark.needs("prompts")]

TIMING = {"probe_interval_s": 1, "snapshot_interval_s": 0.1}
"""Quicker polls would take a large share of the worker's time."""


class LiveAgent(Agent):
    def text(self):
        return super().text()[:80]  # Each byte is a token, and prefill is most of a round's time.

    async def send(self):
        limit = "max_output_tokens" if self.api.path.endswith("responses") else "max_tokens"
        body, num_rounds = self.body() | {"stream": True, limit: 2}, len(self.rounds)
        response = await self.rig.post(self.api.path, body, self.name)
        assert response.status == 200, await response.text()
        await response.read()
        await until(lambda: len(self.rounds) > num_rounds and not self.rig.gateway.prefixes._ended)
        return self.rounds[-1]


async def test_a_real_worker_tells_a_change_from_its_template_and_from_an_eviction(tmp_path):
    flags = [*strict_chat.PARSER_FLAGS, "--served-model-name=mock", "--block-size=32"]
    flags += [
        "--kv-cache-memory-bytes=16M",
        "--host=127.0.0.1",
        *json.loads(coda("flags", "--json")),
    ]
    env = os.environ | {wire.ADMIN_KEY_VARIABLE: "admin", "VLLM_SERVER_DEV_MODE": "1"}
    with running(*STOCK, strict_chat.write(tmp_path), *flags, env=env) as worker:
        status = json.loads(call(worker.url + wire.POLICY_PATH, Authorization="Bearer admin")[1])
        assert status["mechanisms"]["tokenizer"] == "fastokens"
        assert "preserve_thinking" in status["chat_template"]["detail"]
        assert worker.output().count(wire.TEMPLATE_LOG_PREFIX) == 1

        def evict(_):
            assert json.loads(call(f"{worker.url}/reset_prefix_cache", {})[1])["success"]
            return "evicted"

        async with gateway_before([], workers=[worker.url], timing=TIMING) as rig:
            await until(lambda: all(rig.available) and rig.gateway.workers[0].snapshot)
            for path in APIS:
                agent = LiveAgent(rig, path, path)
                await agent.work(3)
                for break_prefix in (ask_again, change_system, evict):
                    cause, round_ = break_prefix(agent), await agent.send()
                    assert round_.loss_cause == cause
                    assert round_.lost_tokens > 300 and round_.lost_ms > 0
                    agent.call_tool()
                await agent.work(1)
            assert await rig.metric("coda_worker_tokenized_prompts_total", tokenizer="fast") == 21
            assert await rig.metric("coda_worker_tokenizer_cache_bytes_total", result="hit") > 0

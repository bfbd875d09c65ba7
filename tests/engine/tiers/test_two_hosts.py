"""Two real workers that share only a network link, and the gateway before them."""

import asyncio
import sys
from types import SimpleNamespace

import pytest

from testkit import namespaces, tiny_architectures
from tests.engine.live import tokens
from tests.gateway.mocks import gateway_before, until

pytest.importorskip("nixl")
pytestmark = [pytest.mark.live, pytest.mark.slow, pytest.mark.needs("remote", "hybrid")]
FLAGS = "--block-size=32", "--max-model-len=1024", f"--kv-cache-memory-bytes={32 << 20}"
# A tiny model computes faster than any link could be cut. These workers believe otherwise.
WORKER = """
from coda.engine.admission import state_costs
state_costs.CPU_FLOPS_PER_CORE = 1e6
from coda.cli.main import main
main()
"""
PROMPT_TOKENS, SLOW_MBIT = 900, 2


class Fleet:
    def __init__(self, rig, reference):
        self.rig, self._reference = rig, reference
        self.pool, (self.old, self.new) = rig.gateway.pool, rig.gateway.workers

    async def round(self, session, prompt, **more):
        """The next round's prompt, and the tokens that this one reused. Its output is checked."""
        body = {"prompt": prompt, "max_tokens": 8, "temperature": 0, "ignore_eos": True, **more}
        response = await self.rig.post(
            "/v1/completions", body | {"return_token_ids": True}, session
        )
        assert response.status == 200, await response.text()
        answer = await response.json()
        output = answer["choices"][0]["token_ids"]
        assert tiny_architectures.is_greedy(self._reference, prompt, output)
        reused = answer["usage"]["prompt_tokens_details"]["cached_tokens"]
        return prompt + output + tokens(20, "result"), reused

    async def leave_behind(self, session):
        """Begin a session on the old worker, and drain that. Returns the session's next prompt."""
        self.pool.undrain(self.old.link.url)
        self.pool.drain(self.new.link.url)
        prompt, _ = await self.round(session, tokens(PROMPT_TOKENS, session))
        await until(lambda: self.old.snapshot_tick > self.old.changed_tick)
        self.pool.undrain(self.new.link.url)
        self.pool.drain(self.old.link.url)
        return prompt

    async def count(self, name, **labels):
        return await self.rig.metric(name, worker=self.new.link.url, **labels)

    async def fetches(self, outcome):
        return await self.count("coda_worker_remote_fetches_total", outcome=outcome)


async def interrupted(fleet, session, host, interrupt):
    """A round whose KV is under way to `host` when `interrupt` is called."""
    prompt, before = await fleet.leave_behind(session), host.received_bytes()
    round_ = asyncio.create_task(fleet.round(session, prompt))
    while host.received_bytes() < before + 100_000:
        assert not round_.done()
        await asyncio.sleep(0.02)
    interrupt()
    async with asyncio.timeout(20):
        return await round_


@pytest.mark.parametrize("architecture", ["full", "gated delta"])
async def test_a_session_moves_with_its_kv_and_a_broken_move_is_a_miss(architecture, tmp_path):
    if reason := namespaces.obstacle():
        pytest.skip(reason)
    reference = tiny_architectures.write(architecture, tmp_path)
    command = sys.executable, "-c", WORKER, "worker", tmp_path, *FLAGS, "--dram=64MiB"
    with (
        namespaces.two_hosts() as (there, here),
        namespaces.workers_on([there, here], *command, "--remote-kv=198.19.0.0/24") as servers,
    ):
        assert [a for a in here.listening() if a.startswith(here.ip)] == [f"{here.ip}:8000"]
        urls = [SimpleNamespace(url=server.url) for server in servers]

        async with gateway_before(urls, worker_key=namespaces.KEY) as rig:
            fleet = Fleet(rig, reference)
            await until(lambda: fleet.old.remote and fleet.new.remote and all(rig.available))
            assert fleet.old.host != fleet.new.host
            prompt = await fleet.leave_behind("handed over")
            await until(lambda: fleet.pool.drain_status(fleet.old).done)
            assert fleet.old.num_handed_over == 1
            there.set_link(False)
            assert (await fleet.round("handed over", prompt))[1] >= 0.9 * PROMPT_TOKENS
            there.set_link(True)

        no_hand_over = {"hand_over_timeout_s": 0}
        async with gateway_before(urls, worker_key=namespaces.KEY, timing=no_hand_over) as rig:
            fleet = Fleet(rig, reference)
            await until(lambda: fleet.old.remote and fleet.new.remote and all(rig.available))
            _, reused = await fleet.round("fetched", await fleet.leave_behind("fetched"))
            hits = await fleet.count("vllm:prompt_tokens_cached_by_source_total", source="p2p")
            assert hits == reused >= 0.9 * PROMPT_TOKENS and await fleet.fetches("fetched") == 2

            prompt = await fleet.leave_behind("salted")
            assert (await fleet.round("salted", prompt, cache_salt="another"))[1] == 0
            assert await fleet.fetches("absent") == 1

            there.limit(SLOW_MBIT)
            prompt, reused = await interrupted(fleet, "cut", here, lambda: there.set_link(False))
            assert reused == 0 and await fleet.fetches("abandoned") == 1
            # The rest of that transfer now lands, late, while other KV is fetched and used.
            there.limit(None)
            there.set_link(True)
            async with asyncio.timeout(120):
                while await fleet.fetches("fetched") == 2:
                    session = f"mended {len(rig.gateway.placement.sessions)}"
                    await fleet.round(session, await fleet.leave_behind(session))
                    await asyncio.sleep(1)
            assert (await fleet.round("cut", prompt))[1] >= 0.9 * PROMPT_TOKENS

            there.limit(SLOW_MBIT)
            abandoned = await fleet.fetches("abandoned")
            _, reused = await interrupted(
                fleet, "killed", here, lambda: namespaces.kill(servers[0])
            )
            assert reused == 0 and await fleet.fetches("abandoned") == abandoned + 1
            assert fleet.new.snapshot.mode == "active" and fleet.new.remote

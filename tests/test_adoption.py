"""The path of docs/adopting.md, on real engines, while agents keep working."""

import asyncio
import json
import os
import signal
import socket
from collections import Counter
from contextlib import AsyncExitStack, suppress
from itertools import count

import aiohttp
import pytest
from prometheus_client.parser import text_string_to_metric_families

from coda.engine.start.launch import STOCK
from testkit.servers import CODA, START_TIMEOUT_S
from testkit.tiny_model import kv_bytes_per_token

pytestmark = [pytest.mark.live, pytest.mark.slow]

ADMIN_KEY, NUM_AGENTS = "the-administrators-key", 10
ENVIRONMENT = {"CODA_ADMIN_KEY": ADMIN_KEY, "OMP_NUM_THREADS": "1"}


class Service:
    """A process whose address outlives it."""

    def __init__(self, log):
        self._log, self._process = log, None
        self._reservation = socket.socket()
        self._reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self._reservation.bind(("127.0.0.1", 0))
        self._port = self._reservation.getsockname()[1]
        self.url = f"http://127.0.0.1:{self._port}"

    async def __aenter__(self):
        return self

    async def __aexit__(self, *_):
        await self.stop()
        self._reservation.close()

    async def start(self, http, *command):
        with self._log.open("ab") as log:
            self._process = await asyncio.create_subprocess_exec(
                *(*command, "--host=127.0.0.1", f"--port={self._port}"),
                stdout=log,
                stderr=log,
                env=os.environ | ENVIRONMENT,
                start_new_session=True,
            )
        async with asyncio.timeout(START_TIMEOUT_S):
            while self._process.returncode is None:
                with suppress(aiohttp.ClientError):
                    async with http.get(f"{self.url}/health") as response:
                        if response.ok:
                            return
                await asyncio.sleep(0.3)
        raise AssertionError(self._log.read_text()[-4000:])

    async def stop(self):
        process, self._process = self._process, None
        if process:
            with suppress(ProcessLookupError, TimeoutError):
                process.terminate()
                await asyncio.wait_for(process.wait(), 60)
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


class Agents:
    """Each streams rounds of a growing session, and never retries."""

    def __init__(self, http, url, model):
        self._http, self._url, self._model = http, f"{url}/v1/chat/completions", model
        self.num_answers, self.failures, self.pause_s, self.is_done = 0, [], 0.0, False

    async def work(self, agent):
        for session in count():
            messages = []
            for round_ in range(6):
                if self.is_done:
                    return
                words = (f"w{2 + (agent * 997 + session * 31 + i) % 4000}" for i in range(90))
                messages.append({"role": "user", "content": f"w{round_ + 2} {' '.join(words)}"})
                try:
                    text = await self._round(f"{agent}.{session}", messages)
                    messages.append({"role": "assistant", "content": text})
                    self.num_answers += 1
                except Exception as failure:
                    self.failures.append(repr(failure))
                await asyncio.sleep(self.pause_s + 0.02)

    async def _round(self, session, messages):
        body = {"model": self._model, "messages": messages, "max_tokens": 6, "ignore_eos": True}
        body |= {"stream": True, "temperature": 0}
        async with self._http.post(self._url, json=body, headers={"x-session-id": session}) as r:
            text = await r.text()
        assert r.status == 200 and text.endswith("data: [DONE]\n\n"), text
        events = [json.loads(line[6:]) for line in text.splitlines() if line.startswith("data: {")]
        choices = [choice for event in events for choice in event["choices"]]
        assert choices[-1]["finish_reason"] == "length", text
        return "".join(choice["delta"].get("content") or "" for choice in choices)


async def coda(*words):
    process = await asyncio.create_subprocess_exec(
        *CODA, *words, "--json", stdout=asyncio.subprocess.PIPE, env=os.environ | ENVIRONMENT
    )
    return json.loads((await process.communicate())[0])


async def test_a_fleet_adopts_coda_and_goes_back_without_a_failed_request(tiny_model, tmp_path):
    kv_bytes = 1100 * kv_bytes_per_token()
    stock = *STOCK, tiny_model, "--block-size=32", "--max-model-len=1024"
    stock += (f"--kv-cache-memory-bytes={kv_bytes}",)

    async def metrics(name, label):
        async with http.get(f"{gateway.url}/metrics") as response:
            families = text_string_to_metric_families(await response.text())
        found = Counter()
        for sample in (s for family in families for s in family.samples if s.name == name):
            if sample.labels.get("worker") == canary.url:
                found[sample.labels[label]] += sample.value
        return found

    async def shows_mode(mode):
        async with asyncio.timeout(240):
            while list(await metrics("coda_gateway_worker_info", "mode")) != [mode]:
                await asyncio.sleep(0.2)

    async def serves_as(mode, condition=None):
        """Until the gateway shows the canary in that mode, and it has answered 30 more requests."""
        await shows_mode(mode)
        async with asyncio.timeout(240):
            judged = "coda_gateway_worker_slo_requests_total", "outcome"
            goal = (await metrics(*judged)).total() + 30
            while (await metrics(*judged)).total() < goal or not (
                condition is None or await condition()
            ):
                assert agents.failures == []
                await asyncio.sleep(0.3)

    async def drain(method):
        query, key = {"worker": canary.url}, {"Authorization": f"Bearer {ADMIN_KEY}"}
        async with http.request(
            method, f"{gateway.url}/admin/drain", params=query, headers=key
        ) as r:
            return (await r.json())["open_requests"]

    async def restart_canary(*flags):
        while await drain("POST"):
            await asyncio.sleep(0.1)
        agents.pause_s = 2  # Leaves the cores to the start.
        await canary.stop()
        await canary.start(http, *stock, *flags)
        await shows_mode("observing" if flags else "")
        before_any_request = await judged_on_dashboard()
        await drain("DELETE")
        agents.pause_s = 0
        return before_any_request

    async def judged_on_dashboard():
        """The canary's own count, and that of each policy but stock vLLM."""
        async with http.get(f"{gateway.url}/dashboard/state?span_s=3600") as response:
            state = await response.json()
        (own,) = [worker for worker in state["workers"] if worker["url"] == canary.url]
        groups = [group for group in state["policies"] if group["mode"]]
        return own["num_judged"], {group["mode"]: group["num_judged"] for group in groups}

    async def restored_tokens():
        async with http.get(f"{canary.url}/metrics") as response:
            families = text_string_to_metric_families(await response.text())
        name = "vllm:prompt_tokens_cached_by_source_total"
        samples = (s for family in families for s in family.samples if s.name == name)
        return sum(sample.value for sample in samples if sample.labels["source"] == "host")

    async def could_have_restored():
        counts = await metrics("coda_worker_observed_total", "kind")
        return counts["prefill_tokens_restorable"] > 0

    async with AsyncExitStack() as stack:
        http = aiohttp.ClientSession(connector=aiohttp.TCPConnector(force_close=True))
        await stack.enter_async_context(http)
        other, canary, gateway = [
            await stack.enter_async_context(Service(tmp_path / f"{name}.log"))
            for name in ("other", "canary", "gateway")
        ]
        await asyncio.gather(other.start(http, *stock), canary.start(http, *stock))
        workers = f"--worker={other.url}", f"--worker={canary.url}"
        await gateway.start(http, *CODA, "gateway", *workers)
        agents = Agents(http, gateway.url, tiny_model)
        load = asyncio.gather(*map(agents.work, range(NUM_AGENTS)))
        stack.callback(load.cancel)
        await serves_as("")

        flags = await coda("flags", "--observe", "--dram=16MiB")
        assert await restart_canary(*flags) == (0, {"observing": 0})
        await serves_as("observing", could_have_restored)
        assert await restored_tokens() == 0

        status = await coda("switch", canary.url, "coda")
        assert status["mechanisms"]["admission"] == "slo-first"
        assert status["observed"]["admissions"] >= 30
        await serves_as("active", restored_tokens)

        await coda("switch", canary.url, "observe")
        await serves_as("observing")
        _, under_coda = await restart_canary()
        await serves_as("")

        agents.is_done = True
        await load
        await coda("usage", f"--url={gateway.url}")  # The history has then caught up.
        as_stock, still_under_coda = await judged_on_dashboard()
        assert still_under_coda == under_coda and min(under_coda.values()) > 10
        judged = await metrics("coda_gateway_worker_slo_requests_total", "outcome")
        assert as_stock + sum(under_coda.values()) == judged.total()
    assert agents.failures == [] and agents.num_answers > 150
    assert "policy failed" not in (tmp_path / "canary.log").read_text()

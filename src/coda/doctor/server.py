"""A real server on loopback, stock or with Coda, and the questions that the doctor asks it."""

import asyncio
import secrets
from collections import Counter
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from math import nan
from pathlib import Path

import aiohttp
import msgspec
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

from coda import wire
from coda.doctor.outputs import OUTPUT_TOKENS, TOP_TOKENS, Answer, Step
from coda.engine.start import own_flags
from coda.errors import UserError
from coda.fleet.devices import Share
from coda.fleet.local import LocalWorker

REQUEST_TIMEOUT_S = 1800
RESET_TIMEOUT_S = 120


class Server:
    def __init__(self, http: aiohttp.ClientSession, key: str) -> None:
        self._http, self._key = http, key

    async def call(self, path: str, body: object = None, **headers: str) -> bytes:
        headers["Authorization"] = f"Bearer {self._key}"
        method = "GET" if body is None else "POST"
        async with self._http.request(method, path, json=body, headers=headers) as response:
            text = await response.read()
        if not response.ok:
            raise UserError(
                f"{path}: HTTP {response.status}, {text[:300].decode(errors='replace')}"
            )
        return text

    async def status_without_key(self, path: str) -> int:
        async with self._http.get(path) as response:
            return response.status

    async def generate(
        self, prompts: Sequence[list[int]], num_tokens: int = OUTPUT_TOKENS
    ) -> list[Answer]:
        """All at once. Each is the session named by its place."""
        asked = (self._generate(prompt, str(i), num_tokens) for i, prompt in enumerate(prompts))
        return await asyncio.gather(*asked)

    async def samples(self, name: str) -> list[Sample]:
        families = text_string_to_metric_families((await self.call("/metrics")).decode())
        return [sample for family in families for sample in family.samples if sample.name == name]

    async def counts(self, name: str, label: str) -> Counter[str]:
        return Counter({s.labels[label]: int(s.value) for s in await self.samples(name)})

    async def max_tokens(self) -> int:
        return int(msgspec.json.decode(await self.call("/v1/models"))["data"][0]["max_model_len"])

    async def snapshot(self) -> wire.Snapshot:
        return msgspec.json.decode(await self.call(wire.SNAPSHOT_PATH), type=wire.Snapshot)

    async def status(self) -> wire.Status:
        return msgspec.json.decode(await self.call(wire.POLICY_PATH), type=wire.Status)

    async def switch(self, preset: str) -> None:
        await self.call(wire.POLICY_PATH, {"preset": preset})

    async def forget(self, *, dram: bool = False) -> None:
        """Empty the GPU's cache, and DRAM too if asked. vLLM declines while KV is being copied."""
        path = f"/reset_prefix_cache?reset_external={str(dram).lower()}"
        async with asyncio.timeout(RESET_TIMEOUT_S):
            while not msgspec.json.decode(await self.call(path, {}))["success"]:
                await asyncio.sleep(0.1)

    async def _generate(self, prompt: list[int], session: str, num_tokens: int) -> Answer:
        body = {
            "prompt": prompt,
            "max_tokens": num_tokens,
            "temperature": 0,
            "ignore_eos": True,
            "logprobs": TOP_TOKENS,
            "return_tokens_as_token_ids": True,
        }
        text = await self.call("/v1/completions", body, **{wire.SESSION_HEADER: session})
        steps = msgspec.json.decode(text)["choices"][0]["logprobs"]
        return [
            Step(token, {name: nan if value is None else value for name, value in top.items()})
            for token, top in zip(steps["tokens"], steps["top_logprobs"], strict=True)
        ]


@asynccontextmanager
async def serving(
    command: Sequence[str], environment: dict[str, str], log: Path, say: Callable[[str], None]
) -> AsyncIterator[Server]:
    """`say` is given Coda's lines of the log. A key made here stands in for the user's."""
    key = secrets.token_hex(32)
    environment = {
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_SERVER_DEV_MODE": "1",  # For /reset_prefix_cache.
        **environment,
        "VLLM_API_KEY": key,
        wire.ADMIN_KEY_VARIABLE: key,
    }
    flags = (f"--api-key={key}",) if "api_key" in own_flags.read(command) else ()
    worker = LocalWorker("", command, Share(flags, environment), key, log, say)
    try:
        await worker.start()
        timeout = aiohttp.ClientTimeout(total=REQUEST_TIMEOUT_S)
        connector = aiohttp.TCPConnector(force_close=True, limit=0)
        async with aiohttp.ClientSession(worker.url, timeout=timeout, connector=connector) as http:
            yield Server(http, key)
    finally:
        await worker.stop()
        worker.close()

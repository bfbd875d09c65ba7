"""Makes docs/dashboard.png, in about two minutes.

The gateway and the page are real. The workers are the simulator's, played in real time: the real
scheduler, with the step times estimated for an A100. The agents are generated.
"""

import argparse
import asyncio
import random
import shutil
import tempfile
import time
from pathlib import Path

import aiohttp
import msgspec
import uvloop
from aiohttp import web
from playwright.async_api import async_playwright

from coda import wire
from coda.bench.workload import Load, Workload
from coda.engine.virtual.clock import Clock
from coda.engine.virtual.drafter import Drafter
from coda.engine.virtual.tiers import Host, VirtualDisk
from coda.engine.virtual.worker import Job, VirtualWorker
from coda.gateway.config import GatewayConfig
from coda.gateway.net.files import TextFile
from coda.gateway.server import serve
from coda.settings import PRESETS
from coda.sim import setups
from coda.sim.conversation import Conversation
from coda.traces.generate import generate

SETUP = setups.named("a100-qwen3-30b")
WORKERS = ("coda", "coda", "vllm")
USERS = {"ci": wire.BACKGROUND, **dict.fromkeys(("ann", "ben", "mei", "omar"), wire.INTERACTIVE)}
LOAD = setups.fitted(Load(agents=22, scale=0.6, output_scale=0.4, max_gap_s=10), SETUP)
RAMP_S = 30
ADMIN_KEY = "admin"
TOKEN = b'data: {"choices": [{"text": "a"}]}\n\n'


class Worker:
    def __init__(self, preset: str, host: Host, jobs: dict[str, Job]) -> None:
        drafter = Drafter.of(SETUP, PRESETS[preset], None)
        self.engine = VirtualWorker(SETUP, PRESETS[preset], host, drafter=drafter, without=())
        self.host, self.jobs = host, jobs
        self.engine.scheduler.coda.preset_name = preset

    def snapshot(self, seen: int) -> wire.Snapshot:
        """The simulator's GPU blocks and disk have no real bytes to report."""
        snapshot, disk = self.engine.telemetry.full_snapshot(seen=seen), self.host.disk
        size, share = SETUP.capacity.gpu_bytes, self.engine.scheduler.get_kv_cache_usage()
        snapshot.tiers["gpu"] = wire.TierUsage(int(share * size), size)
        snapshot.tiers["disk"] = wire.TierUsage(
            len(disk._stamps) * disk.chunk_bytes, disk.max_bytes
        )
        return snapshot

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        body = await request.content.read()
        if request.path == wire.SNAPSHOT_PATH:
            return web.Response(body=msgspec.json.encode(self.snapshot(int(request.query["seen"]))))
        if request.path == wire.ROUND_ENDS_PATH:
            for end in msgspec.json.decode(body, type=list[wire.RoundEnd]):
                self.engine.end_round(end.session, end.tools)
        if request.path != "/v1/completions":
            return web.json_response({"data": [{"id": "qwen3-coder"}]})
        job, tokens = self.jobs.pop(request.headers["X-Request-Id"]), asyncio.Queue()
        names = wire.SESSION_HEADER, wire.USER_HEADER, wire.CLASS_HEADER, wire.TAG_HEADER
        job.session = wire.session_id(*(request.headers[name] for name in names))
        job.on_token = lambda count: tokens.put_nowait([TOKEN] * count)
        self.engine.submit(job)
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        num_left = job.output_tokens
        while num_left:
            events = await tokens.get()
            num_left -= len(events)
            await response.write(b"".join(events))
        await response.write(b"data: [DONE]\n\n")
        return response


async def follow_real_time(clock: Clock) -> None:
    started_at = time.monotonic()
    while True:
        clock.run_until((time.monotonic() - started_at) * 1000)
        await asyncio.sleep(0.02)


async def play(number, agent, system_tokens, client, jobs) -> None:
    rng = random.Random(number)
    await asyncio.sleep(rng.uniform(0, RAMP_S))
    for replay in agent.replays:
        conversation = Conversation(system_tokens, SETUP.capacity.block_size, replay.number)
        for step in replay.steps:
            conversation.advance(step)
            name = rng.randbytes(16).hex()
            job = jobs[name] = Job(
                request_id=f"cmpl-{name}-0-00000000",
                session=None,
                prompt_tokens=step.prompt_tokens,
                output_tokens=step.output_tokens,
                block_hashes=conversation.block_hashes,
                new_hash=conversation.new_hash,
            )
            headers = {
                "x-api-key": list(USERS)[number % len(USERS)],
                "X-Request-Id": name,
                wire.SESSION_HEADER: str(replay.number),
                wire.TOOLS_HEADER: msgspec.json.encode(step.tools or []).decode(),
            }
            body = {"prompt": "word" * step.prompt_tokens, "stream": True}
            async with client.post("/v1/completions", json=body, headers=headers) as response:
                response.raise_for_status()
                await response.read()
            conversation.block_hashes = job.block_hashes
            await asyncio.sleep(step.gap_s)


async def photograph(url: str, path: Path, span_s: int) -> None:
    async with async_playwright() as playwright:
        offline = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        program = shutil.which("chromium")
        browser = await playwright.chromium.launch(executable_path=program, args=[offline])
        page = await browser.new_page(viewport={"width": 1280, "height": 800})
        await page.goto(f"{url}/dashboard#span_s={span_s}")
        await page.get_by_role("textbox", name="Key").fill(ADMIN_KEY)
        await page.keyboard.press("Enter")
        await page.locator(".round").first.wait_for()
        await page.screenshot(path=path, full_page=True)
        await browser.close()


async def main(options, folder: Path) -> None:
    host, jobs, urls = Host(Clock(), VirtualDisk(SETUP.capacity.disk_bytes * len(WORKERS))), {}, []
    for preset in WORKERS:
        server = web.Server(Worker(preset, host, jobs).handle)
        listener = await asyncio.get_running_loop().create_server(server, "127.0.0.1", 0)
        urls.append(f"http://127.0.0.1:{listener.sockets[0].getsockname()[1]}")
    tables = (f'[users.{u}]\nkeys = ["{u}"]\nclass = "{name}"\n' for u, name in USERS.items())
    (folder / "users").write_text("version = 1\n" + "".join(tables))
    users, workload = TextFile(folder / "users", "users"), Workload(generate(), LOAD)
    config = GatewayConfig(
        workers=urls,
        port=0,
        routing=PRESETS["coda"].routing,
        users_file=users,
        admin_key=ADMIN_KEY,
    )
    async with (
        serve(config) as gateway,
        aiohttp.ClientSession(gateway.url) as client,
        asyncio.TaskGroup() as group,
    ):
        print(f"{gateway.url}/dashboard, with the key {ADMIN_KEY}", flush=True)
        tasks = [group.create_task(follow_real_time(host.clock))]
        for number, agent in enumerate(workload.agents()):
            tasks.append(
                group.create_task(play(number, agent, workload.system_tokens, client, jobs))
            )
        await asyncio.sleep(options.seconds)
        await photograph(gateway.url, options.output, options.seconds)
        for task in tasks:
            task.cancel()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("docs/dashboard.png"))
    parser.add_argument("--seconds", type=int, default=120)
    with tempfile.TemporaryDirectory() as folder:
        uvloop.run(main(parser.parse_args(), Path(folder)))

import asyncio
import json
import re
import signal
import socket
import ssl
import sys

import aiohttp
import pytest
from typer.testing import CliRunner

from coda.cli.gateway import GatewayFlags
from coda.cli.main import app
from coda.errors import UserError
from coda.gateway.config import GatewayConfig
from coda.settings import Routing
from tests.gateway.answers import CHAT, DONE
from tests.gateway.certificates import certify
from tests.gateway.mocks import MockWorker, conversation, finishing_on, running


@pytest.mark.parametrize("num_signals", [1, 2])
async def test_sigterm_drains_and_a_second_one_cuts_that_short(num_signals, tmp_path):
    may_finish = asyncio.Event()
    worker = MockWorker(script=finishing_on(may_finish))
    await worker.start()
    (tmp_path / "keys").write_text("# Ann\nkey-of-ann\n\n")
    flags = [f"--worker={worker.url}/v1/", "--port=0", f"--api-key-file={tmp_path}/keys"]
    process = await asyncio.create_subprocess_exec(
        sys.executable, "-m", "coda.cli", "gateway", *flags, stderr=asyncio.subprocess.PIPE, env={}
    )
    try:
        async with asyncio.timeout(60), aiohttp.ClientSession() as client:
            url = re.search(rb"Listening on (\S+)", await process.stderr.readuntil(b"routing."))[1]
            url, key = url.decode() + CHAT, {"x-api-key": "key-of-ann"}
            response = await client.post(url, json=conversation(CHAT, stream=True), headers=key)
            assert (await client.post(url, json={})).status == 401
            process.send_signal(signal.SIGTERM)
            await process.stderr.readuntil(b"Waiting up to")
            assert (await client.post(url, json={}, headers=key)).status == 503
            may_finish.set() if num_signals == 1 else process.send_signal(signal.SIGTERM)
            answer = await response.read()
            assert answer.endswith(DONE)
            assert (b"Done." if num_signals == 1 else b"shutdown") in answer
            assert await process.wait() == 0
            assert b"Traceback" not in await process.stderr.read()
    finally:
        if process.returncode is None:
            process.kill()
        await worker.kill()


async def test_gateway_set_up_by_a_file_serves_https_and_logs_only_json(tmp_path):
    cert, _ = certify(tmp_path)
    (tmp_path / "keys").write_text("key-of-ann user=Ann\n")
    (tmp_path / "coda.toml").write_text(
        'worker-file = "workers"\napi-key-file = "keys"\nalias = ["claude-*"]\n'
        'tls-cert = "cert"\ntls-key = "key"\nlog-format = "json"\n'
    )
    async with running(1) as (worker,), asyncio.timeout(60), aiohttp.ClientSession() as client:
        (tmp_path / "workers").write_text(worker.url)
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-m", "coda.cli", "gateway", "--settings=coda.toml"),
            stderr=asyncio.subprocess.PIPE,
            env={"CODA_PORT": "0"},
            cwd=tmp_path,
        )
        try:
            log = await process.stderr.readuntil(b"routing.")
            port = int(re.search(rb"Listening on https://127.0.0.1:(\d+)", log)[1])
            with pytest.raises(aiohttp.ClientError):
                await client.get(f"http://127.0.0.1:{port}/health")
            response = await client.post(
                f"https://localhost:{port}{CHAT}",
                json=conversation(CHAT, model="claude-opus"),
                headers={"x-api-key": "key-of-ann"},
                ssl=ssl.create_default_context(cafile=cert),
            )
            assert b"Done." in await response.read()
        finally:
            process.terminate()
        log += await process.stderr.read()
        assert await process.wait() == 0
    lines = [json.loads(line) for line in log.splitlines()]
    assert {line["level"] for line in lines} == {"info"}
    assert [(line["user"], line["model"]) for line in lines if "user" in line] == [("Ann", "mock")]
    assert worker.seen[0].json["model"] == "mock"


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--worker=localhost:1"], "not a worker's URL"),
        (["--worker=http://127.0.0.1:port"], "not a worker's URL"),
        (["--worker={url}/"], "listed twice"),
        (["--worker-dns=workers:8000"], "not a worker's URL"),
        (["--worker-file=missing"], "Cannot read"),
        (["--worker-ca=/dev/null"], "Check --worker-ca"),
        (["--tls-key=key"], "Pass --tls-cert"),
        (["--tls-cert=/dev/null"], "not a certificate"),
        (["--settings=missing"], "Check --settings"),
        (["--policy=best"], "Unknown policy"),
        (["--host=0.0.0.0"], "no API key is set"),
        (["--api-key="], "An API key is empty"),
        (["--worker-key=a\nb"], "The worker key"),
        (["--api-key-file=/dev/null"], "holds no key"),
        (["--api-key-file=missing"], "Cannot read"),
        (["--max-body-size=big"], "not a size"),
        (["--record=missing/trace"], "Cannot write"),
        (["--port={port}"], "is in use"),
    ],
)
def test_mistakes_are_named(flags, cause, monkeypatch):
    monkeypatch.setattr("coda.gateway.process.tune_process", lambda: None)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        url = f"http://127.0.0.1:{port}"
        flags = [f"--worker={url}", "--port=0", *(f.format(url=url, port=port) for f in flags)]
        error = CliRunner().invoke(app, ["gateway", *flags]).exception
    assert isinstance(error, UserError)
    assert cause in str(error)


def test_defaults_are_the_gateways_and_the_switch_overrides_the_preset():
    config = GatewayFlags(routing=Routing.SESSION).config(Routing.ROUND_ROBIN)
    assert config == GatewayConfig(routing=Routing.SESSION)

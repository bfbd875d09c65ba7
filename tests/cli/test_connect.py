import asyncio
import json
import subprocess
import tomllib

import pytest
from typer.testing import CliRunner

from coda.cli.main import app
from coda.errors import UserError
from coda.gateway.connect.settings import GUIDES, Client, Server
from tests.gateway.mocks import MockWorker, rig_of, until

KEY = "key-of-ann"


async def connect(*arguments, key=KEY):
    invoke = CliRunner(env={"CODA_API_KEY": key}).invoke
    return await asyncio.to_thread(invoke, app, ["connect", *arguments], catch_exceptions=False)


def exported(script):
    command = ["sh", "-c", f"{script}\nenv -0"]
    text = subprocess.check_output(command, env={"CODA_API_KEY": KEY}, text=True)
    return dict(entry.split("=", 1) for entry in text.split("\0") if entry)


async def test_settings_hold_the_real_window_and_an_output_cap_that_fits():
    async with rig_of([MockWorker(window=65_536)], api_keys=[KEY]) as rig:
        texts = [
            (await connect(client, f"--url={rig.url}/v1/")).stdout
            for client in ("claude", "codex", "opencode")
        ]
    assert KEY not in "".join(texts)
    claude, codex, opencode = exported(texts[0]), tomllib.loads(texts[1]), json.loads(texts[2])
    assert (claude["ANTHROPIC_BASE_URL"], claude["ANTHROPIC_AUTH_TOKEN"]) == (rig.url, KEY)
    assert claude["CLAUDE_CODE_MAX_CONTEXT_TOKENS"] == "65536"
    assert claude["CLAUDE_CODE_MAX_OUTPUT_TOKENS"] == "16384"
    assert codex["model_context_window"] == 65_536
    assert codex["model_providers"]["coda"]["base_url"] == f"{rig.url}/v1"
    assert codex["model_providers"]["coda"]["env_key"] == "CODA_API_KEY"
    limit = opencode["provider"]["coda"]["models"]["mock"]["limit"]
    assert limit == {"context": 65_536, "output": 16_384}


async def test_open_server_needs_no_key_and_a_small_window_is_pointed_out():
    async with rig_of([MockWorker(window=8192)]) as rig:
        result = await connect("codex", f"--url={rig.url}")
    assert "CODA_API_KEY" not in result.output
    assert "too small for an agent" in result.stderr


async def test_claude_code_gets_every_family_no_tool_search_and_its_real_minimum():
    for window, is_enough in ((32_768, False), (40_960, True)):
        async with rig_of([MockWorker(window=window)]) as rig:
            result = await connect("claude", f"--url={rig.url}")
        assert ("needs at least 40,960" in result.stderr) != is_enough
    variables = exported(result.stdout)
    for family in ("FABLE", "OPUS", "SONNET", "HAIKU"):
        assert variables[f"ANTHROPIC_DEFAULT_{family}_MODEL"] == "mock"
    assert variables["ENABLE_TOOL_SEARCH"] == "false"
    assert "auto mode" in result.stderr
    assert not [name for name in variables if "AUTO_MODE" in name]


async def test_gateway_serves_the_same_settings_as_text():
    async with rig_of([MockWorker(models=["mock", "other"])], api_keys=[KEY]) as rig:
        for client in Client:
            printed = await connect(client, f"--url={rig.url}", "--model=other")
            url = f"{rig.url}/connect/{client}?model=other"
            served = await rig.client.get(url, headers={"x-api-key": KEY})
            assert (served.content_type, await served.text()) == ("text/plain", printed.stdout)
            assert "other" in printed.stdout and KEY not in printed.stdout
            assert (await rig.client.get(url)).status == 401


def test_models_name_stays_text():
    server = Server("http://127.0.0.1:8000", "a'b\"$(echo c)\n🙂", 8192, needs_key=False)
    assert exported(GUIDES["claude"].write(server))["ANTHROPIC_MODEL"] == server.model
    assert exported(GUIDES["aider"].write(server))["AIDER_MODEL"].endswith(server.model)
    assert tomllib.loads(GUIDES["codex"].write(server))["model"] == server.model


async def test_each_reason_for_failing_is_named():
    async with rig_of(1, api_keys=[KEY]) as rig:
        url = f"--url={rig.url}"
        for arguments, key, cause in (
            ([url], None, "wants a valid key"),
            ([url], "wrong", "wants a valid key"),
            ([url, "--model=other"], KEY, "does not serve 'other'"),
            ([f"{url}/elsewhere"], KEY, "lists no models"),
            (["--url=127.0.0.1"], KEY, "not a server's URL"),
        ):
            with pytest.raises(UserError, match=cause):
                await connect("claude", *arguments, key=key)
        await rig.workers[0].kill()
        await until(lambda: rig.available == [False])
        with pytest.raises(UserError, match="no worker ready"):
            await connect("claude", url)
    with pytest.raises(UserError, match="Cannot reach"):
        await connect("claude", url)

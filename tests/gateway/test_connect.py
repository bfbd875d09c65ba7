"""`/connect`. tests/cli/test_connect.py checks the settings themselves."""

import asyncio

import pytest

from coda.errors import UserError
from coda.gateway.connect.settings import check_public_url
from tests.gateway.mocks import MockWorker, rig_of

KEY = "key-of-ann"
HTML = {"Accept": "text/html"}


async def text_of(rig, path, **headers):
    return await (await rig.client.get(rig.url + path, headers=headers)).text()


async def test_command_from_the_overview_sets_up_a_shell_and_shows_the_warning():
    async with rig_of([MockWorker(window=32_768)], api_keys=[KEY]) as rig:
        overview = await text_of(rig, "/connect")
        command = next(line for line in overview.splitlines() if line.startswith("eval"))
        shell = await asyncio.create_subprocess_shell(
            f"{command}; echo $ANTHROPIC_BASE_URL $ANTHROPIC_MODEL $ANTHROPIC_AUTH_TOKEN",
            env={"CODA_API_KEY": KEY, "PATH": "/usr/bin:/bin"},
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.PIPE,
        )
        printed, warned = await shell.communicate()
    assert printed.decode().split() == [rig.url, "mock", KEY]
    assert b"needs at least 40,960" in warned


async def test_models_name_needs_a_key_and_stays_text():
    name = "<img src=x>{0}"
    async with rig_of([MockWorker(models=[name, f"{name}2"])], api_keys=[KEY]) as rig:
        for accept in ({}, HTML):
            assert "img" not in await text_of(rig, "/connect", **accept)
        page = await text_of(rig, "/connect", **HTML, **{"x-api-key": KEY})
    assert "&lt;img src=x&gt;{0}" in page
    assert "<img" not in page and KEY not in page


async def test_only_a_plain_host_is_taken_from_the_request():
    async with rig_of(1) as rig:
        for host in ("coda.example.com", "[::1]:8000"):
            text = await text_of(rig, "/connect/codex", Host=host, **{"X-Forwarded-Proto": "https"})
            assert f'"https://{host}/v1"' in text
        for host in ("a$(id)", "a;id", "a b", "a'", "a/b", "user@a", "-a", "a:b", "é"):
            for path in ("/connect", "/connect/claude"):
                response = await rig.client.get(rig.url + path, headers={"Host": host})
                assert response.status == 400 and "export" not in await response.text()
        assert (await rig.client.get(f"{rig.url}/connect/claude?model=other")).status == 404


async def test_public_url_is_used_whatever_the_host():
    url = check_public_url("https://example.com/coda/v1/")
    async with rig_of(1, public_url=url) as rig:
        text = await text_of(rig, "/connect/claude", Host="a;id")
    assert "ANTHROPIC_BASE_URL=https://example.com/coda\n" in text
    for wrong in ("example.com", "https://a/$(id)", "https://user:secret@a"):
        with pytest.raises(UserError, match="not a plain URL"):
            check_public_url(wrong)

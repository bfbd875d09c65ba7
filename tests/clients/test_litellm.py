"""The gateway behind the real LiteLLM proxy, with the configuration that the docs give."""

import json
import re
import subprocess
import time
import urllib.request
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml

from coda import wire
from coda.gateway.workers.events import Observer
from testkit.servers import free_port
from tests.clients.agents import COMMANDS, KEY, LAST_WORDS, next_turn, run_agent
from tests.gateway.answers import APIS, CHAT, MESSAGES, RESPONSES
from tests.gateway.mocks import MockWorker, conversation, rig_of, until
from tests.gateway.test_users import user, users_file

pytestmark = pytest.mark.clients

CONFIG = Path(__file__).parents[2] / "deploy/litellm.yaml"
USER_HEADER = "x-litellm-user_api_key_user_id"
USERS = (
    user("litellm", f'user-header = "{USER_HEADER}"')
    + 'team-header = "x-litellm-user_api_key_team_alias"\n'
    + user("ci", 'class = "background"')
    + user("spent", "daily-tokens = 0")
    + f'[users.direct]\nkeys = ["{KEY}"]'
)
# LiteLLM keeps its keys in Postgres. Its hook for other stores gives them the same fields.
KEYS_MODULE = f"""
from litellm.proxy._types import UserAPIKeyAuth

async def check(request, api_key):
    name = {{"{KEY}": "ann", "nobody": None}}.get(api_key, api_key)
    return UserAPIKeyAuth(api_key=api_key, user_id=name, team_alias="search")
"""


@pytest.fixture(scope="module")
def proxy(litellm, tmp_path_factory):
    folder, port, gateway_port = tmp_path_factory.mktemp("litellm"), free_port(), free_port()
    config = yaml.safe_load(re.sub(r"Qwen/\S+", "mock", CONFIG.read_text()))
    config["general_settings"]["custom_auth"] = "keys.check"
    (folder / "config.yaml").write_text(yaml.safe_dump(config))
    (folder / "keys.py").write_text(KEYS_MODULE)
    gateway_url, url = f"http://127.0.0.1:{gateway_port}", f"http://127.0.0.1:{port}"
    offline = ("MODEL_COST_MAP", "ANTHROPIC_BETA_HEADERS", "BLOG_POSTS", "POLICY_TEMPLATES")
    offline += ("AUTOROUTER_PRESETS",)
    environment = {f"LITELLM_LOCAL_{name}": "True" for name in offline} | {
        "HOME": str(folder),
        "PATH": f"{litellm.parent}:/usr/bin:/bin",
        "HTTPS_PROXY": gateway_url,  # Whatever the offline switches miss is refused there.
        "NO_PROXY": "127.0.0.1",
        "LITELLM_MASTER_KEY": "sk-made-up-master-key-of-this-test",
        "CODA_URL": f"{gateway_url}/v1",
        "CODA_PROXY_KEY": "sk-litellm",
    }
    command = [litellm, "--config", folder / "config.yaml", "--host=127.0.0.1", f"--port={port}"]
    with (
        (folder / "log").open("w") as log,
        subprocess.Popen(command, cwd=folder, env=environment, stdout=log, stderr=log) as process,
    ):
        try:
            deadline = time.monotonic() + 180
            while not is_up(url):
                is_starting = process.poll() is None and time.monotonic() < deadline
                assert is_starting, (folder / "log").read_text()
                time.sleep(0.5)
            yield SimpleNamespace(url=url, gateway_port=gateway_port)
        finally:
            process.kill()


def is_up(url):
    try:
        return urllib.request.urlopen(f"{url}/health/liveliness", timeout=5).status == 200
    except OSError:
        return False


class Rounds(Observer, list):
    def round_ended(self, round_):
        self.append(round_)

    request_refused = round_ended


@pytest.fixture
async def rig(proxy, tmp_path):
    """Its `post` and `round` go through the proxy."""
    config = {"users_file": users_file(tmp_path, USERS), "public_url": proxy.url}
    async with rig_of([MockWorker({}), MockWorker({})], port=proxy.gateway_port, **config) as rig:
        rig.url, rig.rounds = proxy.url, Rounds()
        rig.gateway.observers.append(rig.rounds)
        yield rig


def bearing(key, **headers):
    return {"Authorization": f"Bearer {key}", **headers}


def request(path, *turns, **more):
    tool = {"name": "bash", "parameters": {"type": "object"}}
    tools = {
        CHAT: {"type": "function", "function": tool},
        RESPONSES: {"type": "function", **tool},
        MESSAGES: {"name": "bash", "input_schema": {"type": "object"}},
    }
    return conversation(path, *turns, tools=[tools[path]], **more)


@pytest.mark.parametrize("path", APIS)
@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
async def test_users_teams_classes_and_sessions_are_recognised(rig, path, stream):
    async def send(key, session, *turns, **headers):
        body = request(path, *turns, stream=stream)
        seen = await rig.round(path, body, session, bearing(key, **headers))
        assert (seen.request.path, bool(seen.json.get("stream"))) == (path, stream)
        return seen

    first = await send("ann", "one", "Hello")
    assert (await send("ann", "one", "A summary")).session == first.session
    assert (await send("ann", "two", "Hello")).session != first.session
    assert (await send("bob", "one", "Hello", **{USER_HEADER: "ann"})).session != first.session
    unnamed = await send("ann", None, "Hello")
    assert (await send("ann", None, "Hello", "Done.", "More")).session == unnamed.session
    await send("ci", None)
    await send("ann", None, **{wire.CLASS_HEADER: wire.BACKGROUND})
    await until(lambda: len(rig.rounds) == 8)
    assert [r.user for r in rig.rounds] == ["ann"] * 3 + ["bob", "ann", "ann", "ci", "ann"]
    assert [r.service_class == wire.BACKGROUND for r in rig.rounds] == [False] * 6 + [True] * 2
    assert {r.team for r in rig.rounds} == {"search"}


@pytest.mark.parametrize("path", APIS)
async def test_one_users_spent_budget_reaches_that_user_and_stops_nobody_else(rig, path):
    for _ in range(5):
        refusal = await rig.post(path, request(path), headers=bearing("spent"))
        assert refusal.status == 429 and "daily budget" in json.dumps(await refusal.json())
    assert await rig.round(path, request(path), headers=bearing("ann"))
    assert sum(r.status == 429 for r in rig.rounds) == 5


async def test_litellm_passes_on_the_user_that_a_key_without_one_claims(rig):
    """The docs warn of this."""
    for claim in ({}, {USER_HEADER: "ann"}):
        await rig.round(CHAT, request(CHAT), headers=bearing("nobody", **claim))
    await until(lambda: len(rig.rounds) == 2)
    assert [r.user for r in rig.rounds] == ["litellm", "ann"]


@pytest.mark.parametrize("agent", ["claude", "codex", "opencode"])
async def test_agent_is_one_users_session_under_the_name_that_it_gives(
    agent, rig, programs, tmp_path
):
    rig.script(lambda seen: seen.answer(next_turn(agent, seen)))
    first, second = tmp_path / "first", tmp_path / "second"
    for folder in (first, second):  # The same task in the same folder has the same fingerprint.
        (tmp_path / "work").mkdir()
        assert LAST_WORDS in await run_agent(agent, programs, rig.gateway.url, tmp_path / "work")
        (tmp_path / "work").rename(folder)
    rounds = [r for r in rig.rounds if not r.is_side_call]
    assert len(rounds) == 2 * (len(COMMANDS) + 1) and {r.user for r in rig.rounds} == {"ann"}
    assert [len({r.session for r in part}) for part in (rounds[:4], rounds[4:], rounds)] == [
        1,
        1,
        2,
    ]

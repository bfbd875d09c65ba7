"""The users file, users' own limits, and users behind a proxy."""

import json
import re
import time

import pytest

from coda import wire
from coda.errors import UserError
from coda.gateway.config import GatewayConfig, HistoryConfig
from coda.gateway.limits import budgets
from coda.gateway.net.files import TextFile
from coda.gateway.request.access import Users
from coda.gateway.request.protocols import ApiError
from tests.gateway.answers import APIS, CHAT, MESSAGES
from tests.gateway.mocks import MockWorker, conversation, hang, hang_mid_stream, rig_of, until
from tests.gateway.test_keys import key_file, let_in, sending

STREAM = conversation(CHAT, stream=True)


def users_file(folder, text):
    (folder / "users.toml").write_text(f"version = 1\n{text}\n")
    return TextFile(folder / "users.toml", "--users")


def user(name, *settings):
    return "\n".join((f"[users.{name}]", f'keys = ["sk-{name}"]', *settings, ""))


async def error_of(response):
    return response.status, (await response.json())["error"]


async def test_no_request_raises_the_class_of_its_key(tmp_path):
    file = users_file(tmp_path, user("ci", 'class = "background"'))
    async with rig_of(1, users_file=file) as rig:
        for path in APIS:
            body = conversation(path, priority=-9, service_tier="priority")
            headers = sending("sk-ci") | {wire.CLASS_HEADER: wire.INTERACTIVE}
            seen = await rig.round(path, body, headers=headers)
            assert seen.request.headers.getall(wire.CLASS_HEADER) == [wire.BACKGROUND]
            assert "priority" not in seen.json


async def test_codex_keeps_its_session_behind_a_proxy_that_passes_only_x_headers():
    async with rig_of(1) as rig:
        direct = await rig.round(headers={"thread-id": "t"})
        proxied = await rig.round(headers={"x-codex-turn-metadata": '{"thread_id": "t"}'})
        assert direct.session == proxied.session != (await rig.round()).session


async def test_file_changes_without_a_restart_and_a_bad_one_changes_nothing(tmp_path, caplog):
    caplog.set_level("INFO")
    async with rig_of(1, users_file=users_file(tmp_path, user("ann"))) as rig:
        (tmp_path / "users.toml").write_text("version = 1\n" + user("bob") + "daily-tokens = 5")
        await until(lambda: "half written" in caplog.text)
        users_file(tmp_path, user("bob", "daily-tokens = -1"))
        await until(lambda: "daily-tokens of the user 'bob'" in caplog.text)
        assert await let_in(rig, "sk-ann", "sk-bob", None) == ["sk-ann"]
        users_file(tmp_path, user("bob"))
        await until(lambda: "now holds 1 users" in caplog.text)
        assert await let_in(rig, "sk-ann", "sk-bob", None) == ["sk-bob"]


def test_key_files_user_stays_the_same_user_and_gets_the_settings_of_that_name(tmp_path):
    keys = key_file(tmp_path / "keys", b"old user=ann\nother user=bob\n")
    before = Users(GatewayConfig(api_key_file=keys))
    file = users_file(tmp_path, user("ann", 'team = "search"', "max_open_requests = 3"))
    after = Users(GatewayConfig(api_key_file=keys, users_file=file))
    ann = before.identify(sending("old"))._replace(team="search", max_open_requests=3)
    assert after.identify(sending("old")) == after.identify(sending("sk-ann")) == ann
    assert after.identify(sending("other")) == before.identify(sending("other"))


def test_file_as_windows_saves_it_reads_like_a_clean_one(tmp_path):
    text = '\ufeffversion = 1\n# café\n[users."José N."]\nkeys = ["a"]\nclass = "background"'
    (tmp_path / "users").write_bytes(text.replace("\n", "\r\n").encode())
    config = GatewayConfig(users_file=TextFile(tmp_path / "users", "--users"))
    caller = Users(config).identify(sending("a"))
    assert (caller.name, caller.service_class) == ("José N.", wire.BACKGROUND)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "must begin with the line version = 1"),
        ("sk-secret user=ann", "not valid TOML (at line 1"),
        ("version = 2", "upgrade Coda"),
        ("version = 1", "[users.NAME]"),
        ("version = 1\nsk-secret = 'ann'\n[users.a]", "and nothing else"),
        ("version = 1\n[users]\nsk-secret = 'ann'", "must be a table"),
        ("version = 1\n[[users]]\nname = 'ann'", "[users.NAME]"),
        ("version = 1\n[users.'']", "1 to 128 characters"),
        ("version = 1\n[users.ann.lee]", "in quotes"),
        ("version = 1\n[users.a]\nkey = 'sk-secret'", "Did you mean keys?"),
        ("version = 1\n[users.a]\nsk-secret = true", "The settings are keys,"),
        ("version = 1\n[users.a]\nkeys = 'sk-secret'", "must be a list"),
        ("version = 1\n[users.a]\nkeys = ['sk-secret 2']", "has a space"),
        ("version = 1\n[users.a]\nclass = 'low'", '"interactive" or "background"'),
        ("version = 1\n[users.a]\ndaily-tokens = 1e6", "whole number"),
        ("version = 1\n[users.a]\nmax-open-requests = true", "whole number"),
        ("version = 1\n[users.a]\ndaily-tokens = 1\ndaily_tokens = 2", "twice"),
        ("version = 1\n[users.a]\nuser-header = 'Authorization'", "holds no key"),
        ("version = 1\n[users.a]\nteam-header = 'x-team'", "needs user-header"),
        ("version = 1\n[users]\na.keys = ['sk-secret']\nb.keys = ['sk-secret']", "another user's"),
        ("version = 1\n[users.a]\nkeys = " + "[" * 5000, "not valid TOML"),
    ],
    ids=lambda value: value[-30:],
)
def test_bad_file_is_refused_with_its_cause_and_without_its_keys(text, cause, tmp_path):
    (tmp_path / "users").write_text(text)
    with pytest.raises(UserError, match=re.escape(cause)) as refusal:
        Users(GatewayConfig(users_file=TextFile(tmp_path / "users", "--users")))
    assert "sk-secret" not in str(refusal.value).replace(str(tmp_path), "")


async def test_user_at_their_limit_of_open_requests_is_told_so_until_one_ends(tmp_path):
    file = users_file(tmp_path, user("ann", "max-open-requests = 2") + user("bob"))
    async with rig_of([MockWorker(script=hang_mid_stream)], users_file=file) as rig:
        ann = sending("sk-ann")
        streams = [await rig.post(CHAT, STREAM, headers=ann) for _ in range(2)]
        refusal = await rig.post(CHAT, STREAM, headers=ann)
        status, error = await error_of(refusal)
        assert (status, refusal.headers["Retry-After"]) == (429, "5")
        assert "limit of 2 open requests" in error["message"]
        assert (await rig.post(f"{MESSAGES}/count_tokens", STREAM, headers=ann)).status == 200
        assert (await rig.post(CHAT, STREAM, headers=sending("sk-bob"))).status == 200
        streams[0].close()
        await until(lambda: not rig.workers[0].seen[0].is_open)
        assert (await rig.post(CHAT, STREAM, headers=ann)).status == 200
        assert await rig.metric("limited_requests_total", "sk-bob", limit="user_requests") == 1


async def test_spent_budget_is_final_outlasts_a_restart_and_ends_at_midnight(tmp_path, monkeypatch):
    config = {
        "users_file": users_file(tmp_path, user("ann", "daily-tokens = 1") + user("bob")),
        "history": HistoryConfig(path=tmp_path / "history.db"),
    }
    async with rig_of(1, **config) as rig:
        assert await let_in(rig, "sk-ann", "sk-ann", "sk-bob") == ["sk-ann", "sk-bob"]
    async with rig_of(1, **config) as rig:
        for path in APIS:
            refusal = await rig.post(path, conversation(path), headers=sending("sk-ann"))
            status, error = await error_of(refusal)
            assert (status, error["type"]) == (429, "insufficient_quota")
            assert "daily budget of 1 tokens" in error["message"]
            assert refusal.headers["x-should-retry"] == "false"
            assert "Retry-After" not in refusal.headers
        tomorrow = time.time() + budgets.DAY_S
        monkeypatch.setattr(budgets, "time", type("Clock", (), {"time": lambda: tomorrow}))
        assert await let_in(rig, "sk-ann") == ["sk-ann"]


@pytest.mark.parametrize("script", [hang, hang_mid_stream])
async def test_cancelled_request_counts_against_the_budget(script, tmp_path):
    file = users_file(tmp_path, user("ann", "daily-tokens = 1000"))
    timing = {"heartbeat_s": 0.01, "header_wait_s": 0}
    async with rig_of([MockWorker(script=script)], users_file=file, timing=timing) as rig:
        body = conversation(CHAT, "word " * 1000, stream=True)
        stream = await rig.post(CHAT, body, headers=sending("sk-ann"))
        await stream.content.readline()
        stream.close()
        await until(lambda: rig.loads == [0])
        assert (await rig.post(headers=sending("sk-ann"))).status == 429


async def test_user_reaches_only_their_models_by_any_name(tmp_path):
    workers = [MockWorker(models=["small", "tiny"]), MockWorker(models=["large"])]
    file = users_file(tmp_path, user("ann", 'models = ["small"]'))
    async with rig_of(workers, users_file=file, aliases=["mini=small", "best=large"]) as rig:
        names, ann = ("small", "tiny", "mini", "large", "best"), sending("sk-ann")
        for path in (CHAT, f"{MESSAGES}/count_tokens"):
            answers = [await rig.post(path, conversation(CHAT, model=n), None, ann) for n in names]
            assert [answer.status for answer in answers] == [200, 200, 200, 403, 403]
        listing = json.loads(
            await (await rig.client.get(rig.url + "/v1/models", headers=ann)).text()
        )
        assert [card["id"] for card in listing["data"]] == ["small", "tiny", "mini"]
        page = await rig.client.get(rig.url + "/connect", headers=ann | {"Accept": "text/html"})
        assert "tiny" in await page.text() and "large" not in await page.text()


def test_forwarded_user_is_believed_only_from_a_proxy_and_gains_nothing_beyond_its_key(tmp_path):
    proxy = 'user-header = "x-user"', 'team-header = "x-team"', "daily-tokens = 9"
    text = user("proxy", *proxy) + user("ann", 'team = "search"', 'models = ["a", "b"]')
    text += user("batch", *proxy, 'class = "background"', 'models = ["b"]') + user("bob")
    users = Users(GatewayConfig(users_file=users_file(tmp_path, text), admin_key="root"))

    def through(key, name, team="ops"):
        return users.identify(sending(key) | {"x-user": name, "x-team": team})

    ann = users.identify(sending("sk-ann"))
    assert through("sk-proxy", "ann") == ann
    assert through("sk-bob", "ann") == users.identify(sending("sk-bob"))
    assert through("sk-proxy", "").name == "proxy"
    new = through("sk-proxy", "Zoë")
    assert (new.name, new.team, new.daily_tokens) == ("Zoë", "ops", 9)
    assert new.id != through("sk-proxy", "Zoe").id
    assert through("sk-batch", "ann") == ann._replace(service_class=wire.BACKGROUND, models={"b"})
    assert not through("sk-proxy", "admin").is_admin
    for bad in ("x" * 129, "\udcff"):
        with pytest.raises(ApiError, match="x-user must be UTF-8"):
            through("sk-proxy", bad)

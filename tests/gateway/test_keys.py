"""The key file, users' names and the administrator's key."""

import pytest
from aiohttp import web

from coda.errors import UserError
from coda.gateway.config import GatewayConfig
from coda.gateway.net.files import MAX_FILE_BYTES, ListFile
from coda.gateway.request.access import Access, Users
from tests.gateway.mocks import rig_of, until


def key_file(path, data):
    path.write_bytes(data)
    return ListFile(path, "--api-key-file")


def sending(key):
    return {"x-api-key": key} if key else {}


async def let_in(rig, *keys):
    return [key for key in keys if (await rig.post(headers=sending(key))).status == 200]


async def test_keys_change_without_a_restart_and_a_user_keeps_their_sessions(tmp_path, caplog):
    caplog.set_level("INFO")
    (tmp_path / "keys").symlink_to("first")
    file = key_file(tmp_path / "keys", b"ann-1 user=Ann\nbob-1\n")
    async with rig_of(1, api_key_file=file, api_keys=["fixed"]) as rig:
        before = await rig.round(session="s", headers=sending("ann-1"))
        # As Kubernetes updates a mounted secret.
        (tmp_path / "second").write_text("ann-2 user=Ann\ncat-1\n")
        (tmp_path / "link").symlink_to("second")
        (tmp_path / "link").replace(tmp_path / "keys")
        await until(lambda: "now holds 2 keys" in caplog.text)
        keys = ("ann-1", "bob-1", "ann-2", "cat-1", "fixed", None)
        assert await let_in(rig, *keys) == ["ann-2", "cat-1", "fixed"]
        assert (await rig.round(session="s", headers=sending("ann-2"))).session == before.session


async def test_bad_file_keeps_the_old_keys_and_opens_nothing(tmp_path, caplog):
    path = tmp_path / "keys"
    async with rig_of(1, api_key_file=key_file(path, b"old-key\n")) as rig:
        for data, cause in {
            b"": "holds no key",
            b"new-key\nold": "half written",
            b"new-key\nold key\n": "line 2 of",
            b"new-key user=Ann\nnew-key user=Bob\n": "another user's too",
            b"new-key user=Jos\xe9\n": "Line 1 of",
            "new-key\n".encode("utf-16"): "keys is not UTF-8",
            b"\n" * (MAX_FILE_BYTES + 1): "larger than 4 MiB",
            None: "Cannot read",
        }.items():
            caplog.clear()
            path.unlink() if data is None else path.write_bytes(data)
            await until(lambda cause=cause: cause in caplog.text)
            assert await let_in(rig, "old-key", "new-key", "old", None) == ["old-key"]
            assert "-key" not in caplog.text.replace("--api-key-file", "")


async def test_file_that_never_ended_its_line_can_still_revoke(tmp_path, caplog):
    caplog.set_level("INFO")
    async with rig_of(1, api_key_file=key_file(tmp_path / "keys", b"old")) as rig:
        (tmp_path / "keys").write_text("new")
        await until(lambda: "has changed" in caplog.text)
        assert await let_in(rig, "old", "new") == ["new"]


def test_file_as_windows_saves_it_gives_the_same_names(tmp_path):
    text = "\ufeff# Keys\r\n\r\n a\tuser=José Núñez \r\nb user=x\u2028y\r\n"
    users = Users(GatewayConfig(api_key_file=key_file(tmp_path / "keys", text.encode())))
    assert [users.identify(sending(key)).name for key in "ab"] == ["José Núñez", "x\u2028y"]


@pytest.mark.parametrize(
    ("line", "key", "name", "num_warnings"),
    [
        ("sk-x user=ci priority=low", "sk-x", "ci priority=low", 1),
        ("sk-x user=ci,team=a", "sk-x", "ci,team=a", 1),
        ("sk-x user=ci # the build farm", "sk-x", "ci # the build farm", 1),
        ("sk-x user=ci\tlow", "sk-x", "ci\tlow", 1),
        ("sk-x,user=ci", "sk-x,user=ci", None, 1),
        ("sk-x== user=Ann Lee", "sk-x==", "Ann Lee", 0),
    ],
)
def test_doubtful_line_loads_as_before_with_one_warning(
    line, key, name, num_warnings, tmp_path, caplog
):
    config = GatewayConfig(api_key_file=key_file(tmp_path / "keys", f"a\n{line}\n".encode()))
    for _ in range(2):  # The file is checked before the workers start, and loaded again to serve.
        caller = Users(config).identify(sending(key))
    assert caller.name == (name or caller.id)
    assert caplog.text.count("line 2 of") == num_warnings
    assert "sk-x" not in caplog.text


def test_name_before_the_key_is_refused(tmp_path):
    with pytest.raises(UserError, match="KEY user=NAME"):
        Users(GatewayConfig(api_key_file=key_file(tmp_path / "keys", b"ann her-key\n")))


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({}, [[200, 200, 200], [200, 200, 200], [403, 403, 403]]),
        ({"admin_key": "admin"}, [[200, 200, 200], [200, 200, 200], [401, 401, 200]]),
        ({"api_keys": ["user"]}, [[200, 200, 200], [401, 200, 401], [403, 403, 403]]),
        (
            {"api_keys": ["user"], "admin_key": "admin"},
            [[200] * 3, [401, 200, 200], [401, 403, 200]],
        ),
    ],
)
async def test_mounted_route_admits_whom_its_access_says(config, expected):
    async def handler(request, caller):
        return web.Response()

    async with rig_of(1, **config) as rig:
        for access, statuses in zip(Access, expected, strict=True):
            rig.gateway.mount("POST", "/extra", handler, access)
            keys = (None, "user", "admin")
            assert [(await rig.post("/extra", headers=sending(k))).status for k in keys] == statuses
        assert (await rig.client.get(rig.url + "/extra", headers=sending("user"))).status == 405

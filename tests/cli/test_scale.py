"""`coda scale` against a server that cannot do it. tests/fleet has the one that can."""

import asyncio
import socket

import pytest

from coda.cli.scale import scale
from coda.errors import UserError
from coda.fleet import scaling
from tests.gateway.mocks import rig_of


@pytest.mark.parametrize(
    ("server_key", "own_key", "is_on_ray", "message"),
    [
        ("k", "", True, "Set CODA_ADMIN_KEY"),
        ("k", "line\nbreak", True, "CODA_ADMIN_KEY is empty, or has a space"),
        ("k", "wrong", True, "HTTP 401"),
        (None, "k", True, "must be started with CODA_ADMIN_KEY"),
        ("k", "k", False, "Only `coda serve --ray`"),
    ],
)
async def test_a_refusal_names_its_cause(monkeypatch, server_key, own_key, is_on_ray, message):
    monkeypatch.setenv("CODA_ADMIN_KEY", own_key)
    asked = []
    async with rig_of(1, admin_key=server_key) as rig:
        if is_on_ray:
            scaling.mount(rig.gateway, lambda: scaling.FleetStatus(1, []), asked.append)
        with pytest.raises(UserError, match=message):
            await asyncio.to_thread(scale, 2, rig.url)
    assert asked == []


def test_a_server_that_is_not_there(monkeypatch):
    monkeypatch.setenv("CODA_ADMIN_KEY", "k")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        with pytest.raises(UserError, match="Cannot reach"):
            scale(None, f"http://127.0.0.1:{closed.getsockname()[1]}")

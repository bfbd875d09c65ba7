"""HTTPS before the gateway and behind it."""

import asyncio
import ssl

import aiohttp
import pytest

from coda.errors import UserError
from coda.gateway.config import GatewayConfig
from coda.gateway.port import bind
from tests.gateway.answers import CHAT, Turn
from tests.gateway.certificates import certify
from tests.gateway.mocks import MockWorker, conversation, gateway_before, rig_of, running, until


def secure_worker(cert, key, **fields):
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.load_cert_chain(cert, key)
    return MockWorker(tls=context, **fields)


async def post(rig, trust, body=None):
    options = {"ssl": trust, "server_hostname": "localhost", "json": body or conversation(CHAT)}
    async with aiohttp.ClientSession() as client, client.post(rig.url + CHAT, **options) as answer:
        return await answer.read()


async def test_stream_passes_whole_over_tls_on_both_sides(tmp_path):
    events = 2000 * Turn().events(CHAT)[:1] + Turn().events(CHAT)

    async def in_pieces(seen):
        response = await seen.stream()
        for start in range(0, len(events), 100):
            await response.write(b"".join(events[start : start + 100]))
            await asyncio.sleep(0.002)
        return response

    cert, key = certify(tmp_path)
    body = conversation(CHAT, "long " * 400_000, stream=True)
    async with running([secure_worker(cert, key, script=in_pieces)]) as (worker,):
        behind = {"workers": [], "worker_dns": [f"https://localhost:{worker.port}"]}
        config = {"tls_cert": cert, "tls_key": key, "worker_ca": cert, **behind}
        async with gateway_before([worker], **config) as rig:
            await rig.gateway.wait_ready()
            assert rig.url.startswith("https://")
            for _ in range(2):
                trust = ssl.create_default_context(cafile=cert)
                assert await post(rig, trust, body) == b"".join(events)
    assert worker.seen[0].json == body


@pytest.mark.parametrize("fault", ["another authority", "another name"])
async def test_worker_whose_certificate_does_not_hold_gets_nothing(fault, tmp_path):
    cert, key = certify(tmp_path)
    async with running([secure_worker(cert, key)]) as (worker,):
        config = {"worker_ca": cert}
        if fault == "another authority":
            url = f"https://localhost:{worker.port}"
            config = {"workers": [url], "worker_ca": certify(tmp_path / "other")[0]}
        async with gateway_before([worker], **config) as rig:
            await until(lambda: rig.gateway.workers[0].fault)
            assert "CERTIFICATE_VERIFY_FAILED" in rig.gateway.workers[0].fault
            assert (await rig.post()).status == 503
    assert not worker.num_probes


async def test_renewed_certificate_is_taken_once_its_key_is_there(tmp_path, caplog):
    caplog.set_level("INFO")
    (cert, key), (new_cert, new_key) = certify(tmp_path), certify(tmp_path / "new")
    old, new = (ssl.create_default_context(cafile=path) for path in (cert, new_cert))
    async with rig_of(1, tls_cert=cert, tls_key=key) as rig:
        new_cert.replace(cert)
        await until(lambda: "not a certificate and its key" in caplog.text)
        assert b"Done." in await post(rig, old)
        new_key.replace(key)
        await until(lambda: "certificate has changed" in caplog.text)
        assert b"Done." in await post(rig, new)


def test_key_with_a_password_is_refused_before_any_worker_starts(tmp_path):
    cert, key = certify(tmp_path, password=b"secret")
    with pytest.raises(UserError, match="with no password"):
        bind(GatewayConfig(port=0, tls_cert=cert, tls_key=key))

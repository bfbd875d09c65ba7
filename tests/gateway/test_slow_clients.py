"""A request counts until its last byte has left, however its client reads."""

import asyncio
import json
import socket
import ssl

import aiohttp
import psutil
import pytest
from aiohttp import web
from yarl import URL

from coda.gateway.config import MIB, Limits
from tests.gateway.answers import CHAT, DONE, RESPONSES, Turn
from tests.gateway.certificates import certify
from tests.gateway.mocks import MockWorker, conversation, hang, rig_of, until

LARGE = Turn("x" * 4 * MIB)


def large_worker():
    return MockWorker(script=lambda seen: seen.answer(LARGE))


async def send(rig, stream=False, version="1.1", **connect):
    body = json.dumps(conversation(CHAT, stream=stream))
    sock = socket.socket()
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 65536)  # Or it may grow to take it all.
    sock.connect(("127.0.0.1", URL(rig.url).port))
    reader, writer = await asyncio.open_connection(sock=sock, **connect)
    head = f"POST {CHAT} HTTP/{version}\r\nHost: x\r\nConnection: keep-alive\r\n"
    writer.write(f"{head}Content-Length: {len(body)}\r\n\r\n{body}".encode())
    assert b" 200 " in await reader.readuntil(b"\r\n\r\n")
    return reader, writer


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("leaving", ["times out", "resets", "closes its half"])
async def test_unread_answer_counts_until_its_client_has_gone(stream, leaving):
    timing = {"client_timeout_s": 60 if leaving == "resets" else 1}
    async with rig_of([large_worker()], limits=Limits(max_requests=1), timing=timing) as rig:
        _, writer = await send(rig, stream)
        await asyncio.sleep(0.1)
        assert (await rig.post()).status == 429
        if leaving == "resets":
            writer.transport.abort()
        elif leaving == "closes its half":
            writer.write_eof()
        await until(lambda: rig.gateway.metrics.num_open == 0)
        assert await rig.metric("requests_total", status="499") == 1
        assert await rig.metric("buffered_answer_bytes") == 0
        assert await (await rig.post()).json() == LARGE.whole(CHAT)
        writer.transport.abort()


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("is_secure", [False, True])
async def test_drain_waits_for_a_client_that_reads_slowly(stream, is_secure, tmp_path):
    async def read_slowly(reader):
        received = bytearray()
        while piece := await reader.read(65536):
            received += piece
            await asyncio.sleep(0.01)
        return received

    config, connect = {}, {}
    if is_secure:
        config["tls_cert"], config["tls_key"] = cert, _ = certify(tmp_path)
        connect = {"ssl": ssl.create_default_context(cafile=cert), "server_hostname": "localhost"}
    timing = {"drain_timeout_s": 30, "client_timeout_s": 5}
    async with rig_of([large_worker()], timing=timing, **config) as rig:
        reader, writer = await send(rig, stream, **connect)
        draining = asyncio.create_task(rig.gateway.drain())
        await asyncio.sleep(0.3)
        assert not draining.done()
        reading = asyncio.create_task(read_slowly(reader))
        await draining
    assert (await reading).endswith(b"0\r\n\r\n" if stream else b"}}")
    assert len(await reading) > len(LARGE.text)
    writer.close()


async def test_stream_over_http_1_0_ends_by_closing_although_keep_alive_was_asked_for():
    async with rig_of(1) as rig, asyncio.timeout(10):
        reader, writer = await send(rig, stream=True, version="1.0")
        assert (await reader.read()).endswith(DONE)
        writer.close()


async def test_answers_past_the_memory_budget_pass_at_the_speed_of_their_clients():
    async with rig_of([large_worker()], limits=Limits(max_answer_memory_bytes=18 * MIB)) as rig:
        stalled = [await send(rig) for _ in range(5)]
        assert 8 * MIB < await rig.metric("buffered_answer_bytes") <= 9 * MIB
        assert await rig.metric("open_requests") == 5
        answer = await (await rig.post(RESPONSES)).json()
        assert answer == LARGE.whole(RESPONSES)
        follow_up = {"input": "More", "previous_response_id": answer["id"]}
        await rig.round(RESPONSES, follow_up)
        for _, writer in stalled:
            writer.transport.abort()


async def test_worker_that_dies_inside_an_answer_that_was_not_held_breaks_the_connection():
    async def script(seen):
        response = web.StreamResponse(headers={"Content-Length": str(4 * MIB)})
        await response.prepare(seen.request)
        await response.write(b" " * MIB)
        await hang(seen)

    async with rig_of([MockWorker(script=script)], limits=Limits(max_answer_memory_bytes=0)) as rig:
        response = await rig.post()
        await rig.workers[0].kill()
        with pytest.raises(aiohttp.ClientPayloadError):
            await response.read()


async def test_large_event_past_the_memory_budget_is_a_retryable_error_and_small_ones_pass():
    async with rig_of([large_worker()], limits=Limits(max_answer_memory_bytes=MIB)) as rig:
        body = conversation(CHAT, stream=True)
        assert b"overloaded_error" in await (await rig.post(CHAT, body)).read()
        rig.script(lambda seen: seen.answer())
        assert b"Done." in await (await rig.post(CHAT, body)).read()
        assert await rig.metric("buffered_answer_bytes") == 0


async def test_client_without_a_key_that_reads_no_refusal_takes_nobodys_place():
    async with rig_of(1, limits=Limits(max_requests=1), api_keys=["ann"]) as rig:
        sock = socket.socket()
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1)
        sock.connect(("127.0.0.1", URL(rig.url).port))
        with sock:
            sock.sendall(b"GET /v1/models HTTP/1.1\r\nHost: x\r\n\r\n" * 100)
            await asyncio.sleep(0.2)
            assert (await rig.post(headers={"x-api-key": "ann"})).status == 200


@pytest.mark.parametrize("stream", [False, True])
async def test_client_that_closes_its_half_and_reads_nothing_leaves_no_connection(stream):
    """Some of these answers fill the kernel's buffers, yet are too short to make a write wait."""
    sizes = iter(range(128 * 1024, 1024 * 1024, 32 * 1024))

    async def script(seen):
        turn = Turn("x" * next(sizes))
        if not stream:
            return await seen.answer(turn)
        await seen.stream(*turn.through_first_token(CHAT))
        await hang(seen)

    def half_closed():
        connections = psutil.Process().net_connections()
        return [c for c in connections if c.laddr.port == port and c.status == "CLOSE_WAIT"]

    timing = {"client_timeout_s": 1, "heartbeat_s": 0.1}
    async with rig_of([MockWorker(script=script)], timing=timing) as rig:
        port = URL(rig.url).port
        writers = [
            writer for _, writer in await asyncio.gather(*(send(rig, stream) for _ in range(28)))
        ]
        await asyncio.sleep(0.2)
        for writer in writers:
            writer.write_eof()
        await until(lambda: rig.gateway.metrics.num_open == 0)
        await asyncio.sleep(0.1)
        left = half_closed()
        for writer in writers:
            writer.transport.abort()
        assert not left

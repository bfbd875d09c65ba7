"""Bodies that are compressed, large or broken, and too many at once."""

import asyncio
import gzip
import json
import tracemalloc

import pytest
import zstandard
from hypothesis import given, settings
from hypothesis import strategies as st
from yarl import URL

from coda.gateway.config import MIB, Limits
from coda.gateway.request.fields import inspect
from coda.gateway.request.identity import identify
from coda.gateway.request.protocols import ApiError
from tests.gateway.answers import APIS, CHAT, MESSAGES
from tests.gateway.mocks import (
    conversation,
    hang,
    hang_mid_stream,
    rig_of,
    stay_queued,
    until,
)

ENCODINGS = {"gzip": gzip.compress, "zstd": zstandard.compress}


async def status_of_raw(rig, request):
    reader, writer = await asyncio.open_connection("127.0.0.1", URL(rig.url).port)
    writer.write(b"POST /v1/messages HTTP/1.1\r\nHost: x\r\n" + request)
    status = int((await reader.readline()).split()[1])
    writer.transport.abort()
    return status


@pytest.mark.parametrize("encoding", ENCODINGS)
async def test_compressed_body_is_inflated_for_the_worker(encoding):
    body = json.dumps(conversation(CHAT, "word " * 500_000)).encode()
    frames = b"".join(map(ENCODINGS[encoding], (body[:99], body[99:])))
    headers = {"Content-Encoding": encoding}
    async with rig_of(1) as rig:
        seen = await rig.round(CHAT, frames, headers=headers)
        assert seen.body == body
        assert "Content-Encoding" not in seen.request.headers
        for broken in (frames[:-9], body[:99]):
            assert (await rig.post(CHAT, broken, headers=headers)).status == 400
        assert (await rig.post(CHAT, frames, headers={"Content-Encoding": "lz4"})).status == 415


async def test_30_mb_body_passes():
    body = json.dumps(conversation(CHAT, "x" * 30_000_000)).encode()
    async with rig_of(1) as rig:
        assert (await rig.round(CHAT, body)).body == body


async def test_body_past_the_limit_gets_413_before_it_has_all_arrived():
    async with rig_of(1, limits=Limits(max_body_bytes=1000)) as rig:
        for rest in (
            b"Content-Length: 1001\r\n\r\n",
            b"Content-Length: 1001\r\nExpect: 100-continue\r\n\r\n",
            b"Transfer-Encoding: chunked\r\n\r\n3e9\r\n" + b" " * 1001 + b"\r\n",
        ):
            assert await status_of_raw(rig, rest) == 413
        assert await status_of_raw(rig, b"Content-Length: 9\r\nExpect: 100-continue\r\n\r\n") == 100
        assert (await rig.post(MESSAGES, b"{}".ljust(1000))).status == 200


@pytest.mark.parametrize("encoding", ENCODINGS)
async def test_bomb_gets_413_without_being_inflated(encoding):
    bomb = ENCODINGS[encoding](b" " * (16 * MIB)) * 64
    async with rig_of(1, limits=Limits(max_body_bytes=2 * MIB)) as rig:
        tracemalloc.start()
        response = await rig.post(MESSAGES, bomb, headers={"Content-Encoding": encoding})
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert (response.status, (await response.json())["type"]) == (413, "error")
        assert peak < 16 * MIB


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b"", "not valid JSON"),
        (b'{"messages": [{"role": "user",}]}', "not valid JSON"),
        (b"{} {}", "not valid JSON"),
        (b"[]", "Expected `object`"),
        (b'{"messages": 3}', "$.messages"),
        (b'{"input": "\xff"}', "not valid JSON"),
        (b'{"x":' + b"[" * 200_000 + b"]" * 200_000 + b"}", "nested too deeply"),
        (json.dumps({"priority": 1} | dict.fromkeys(range(2000))).encode(), "1024 fields"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_broken_json_gets_400_with_its_cause(body, cause):
    async with rig_of(1) as rig:
        for path in APIS:
            response = await rig.post(path, body)
            assert response.status == 400
            assert cause in (await response.json())["error"]["message"]
        assert not rig.workers[0].seen


@pytest.mark.parametrize("shape", [b'{"messages":[%b{}]}', b'{"messages":[{"content":[%b{}]}]}'])
def test_body_of_countless_small_values_builds_no_objects_for_them(shape):
    body = shape % (b"{}," * 1_000_000)
    tracemalloc.start()
    identify("user", "model", {}, inspect(body, str)[0], bool)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < MIB


NAMES = st.sampled_from(
    [
        *("messages", "input", "system", "tools", "prompt", "stream", "session_id"),
        "vllm_xargs",
        "role",
        "type",
        "content",
        "text",
        "output",
    ]
)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text('a\\u"é🙂\ud83d\ude00', max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(NAMES, inner, max_size=3),
    max_leaves=8,
)


@settings(derandomize=True, max_examples=300, deadline=None, database=None)
@given(st.dictionaries(NAMES, VALUES, max_size=4))
def test_any_json_is_forwarded_or_refused_as_the_wrong_shape(document):
    try:
        fields, _, forwarded = inspect(json.dumps(document).encode(), str)
    except ApiError as error:
        assert "Expected" in error.message
        return
    identify("user", "model", {}, fields, bool)
    assert json.loads(forwarded).keys() | {"vllm_xargs"} == {*document, "vllm_xargs"} - {
        "session_id"
    }


async def test_body_that_never_arrives_gets_408():
    async with rig_of(1, timing={"client_timeout_s": 0.1}) as rig:
        assert await status_of_raw(rig, b"Content-Length: 9\r\n\r\n{") == 408


async def test_requests_past_the_bound_get_429_until_one_ends():
    async with rig_of(1, limits=Limits(max_requests=3)) as rig:
        rig.script(hang_mid_stream)
        body = conversation(CHAT, stream=True)
        streams = [await rig.post(CHAT, body) for _ in range(3)]
        refusal = await rig.post(CHAT, body)
        assert (refusal.status, refusal.headers["Retry-After"]) == (429, "5")
        assert (await rig.client.get(rig.url + "/health")).status == 200
        streams[0].close()
        await until(lambda: rig.loads == [2])
        assert (await rig.post(CHAT, body)).status == 200


async def test_bodies_are_kept_for_a_retry_only_while_there_is_room():
    limits = Limits(max_body_bytes=100_000, max_buffered_bytes=250_000)
    body = conversation(CHAT, "x" * 90_000, stream=True)
    async with rig_of(1, limits=limits) as rig:
        rig.script(hang_mid_stream)
        answering = await rig.post(CHAT, body)
        await answering.content.readline()
        assert await rig.metric("buffered_bytes") == 0
        rig.script(stay_queued)
        queued = [await rig.post(CHAT, body) for _ in range(5)]
        assert {response.status for response in queued} == {200}
        assert await rig.metric("buffered_bytes") == len(json.dumps(body))
        rig.script(hang)
        unaccepted = asyncio.create_task(rig.post(CHAT, body))
        await until(lambda: rig.loads == [7])
        assert (await rig.post(CHAT, body)).status == 429
        unaccepted.cancel()

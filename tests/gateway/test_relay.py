"""What passes through, and how."""

import asyncio
import json
import random

import anthropic
import openai
import pytest
from aiohttp import web

from tests.gateway.answers import (
    APIS,
    CHAT,
    COMPLETIONS,
    DONE,
    MESSAGES,
    RESPONSES,
    Turn,
    chat_chunk,
)
from tests.gateway.mocks import (
    conversation,
    hang,
    hang_mid_stream,
    rig_of,
    stay_queued,
    until,
)

FAST_HEARTBEAT = {"heartbeat_s": 0.02, "header_wait_s": 0.1}


@pytest.mark.parametrize("path", [*APIS, COMPLETIONS])
@pytest.mark.parametrize("stream", [True, False])
async def test_request_and_answer_pass_byte_for_byte(path, stream):
    tools = [{"type": "function", "function": {"name": "no_parameters"}}, {"type": "novel_2031"}]
    fields = conversation(path, "é \ud83d", stream=stream, tools=tools, novel={"x": [1e400 > 0]})
    body = json.dumps(fields, indent=3).replace("true\n", "1.00\n", 1).encode()
    turn = Turn(tools=[("bash", {"command": "ls"})])
    async with rig_of(1) as rig:
        rig.script(lambda seen: seen.answer(turn))
        answer = await (await rig.post(path + "?beta=true", body)).read()
        (seen,) = rig.workers[0].seen
    assert (seen.body, seen.request.path_qs) == (body, path + "?beta=true")
    assert answer == (
        b"".join(turn.events(path)) if stream else json.dumps(turn.whole(path)).encode()
    )


async def test_models_and_token_counts_are_relayed_without_making_a_session():
    async with rig_of() as rig:
        models = await (await rig.client.get(rig.url + "/v1/models")).json()
        counted = await rig.post(MESSAGES + "/count_tokens", b'{"messages":[{}]}', session="s")
        assert models["data"][0]["max_model_len"] == 131_072
        assert await counted.json() == {"input_tokens": 4}
        assert await rig.metric("sessions") == 0


async def test_websocket_is_sent_back_to_http():
    async with rig_of(1) as rig:
        headers = {"Connection": "Upgrade", "Upgrade": "websocket"}
        assert (await rig.client.get(rig.url + RESPONSES, headers=headers)).status == 426


@pytest.mark.parametrize("newline", [b"\n", b"\r\n"])
async def test_each_event_is_relayed_whole_and_before_the_next_is_written(newline):
    events = [chat_chunk({"content": text}).replace(b"\n", newline) for text in ("é", "語", "🙂")]
    received = asyncio.Queue()

    async def split_inside_characters(seen):
        response = await seen.stream()
        for event in events:
            cut = event.index(b'"},"logprobs') - 1
            for piece in (event[:cut], event[cut:-1], event[-1:]):
                await asyncio.sleep(0.07)
                await response.write(piece)
            await received.get()
        await response.write(DONE)
        return response

    async with rig_of(1, timing=FAST_HEARTBEAT) as rig:
        rig.script(split_inside_characters)
        response = await rig.post(CHAT, conversation(CHAT, stream=True))
        chunks, chunk = [], b""
        async for data, is_end in response.content.iter_chunks():
            chunk += data
            if is_end:
                if chunk and not chunk.startswith(b":"):
                    chunks.append(chunk)
                    received.put_nowait(None)
                chunk = b""
    assert chunks == [*events, DONE]


@pytest.mark.parametrize(
    ("script", "stream"),
    [(hang, True), (stay_queued, True), (hang_mid_stream, True), (hang, False)],
)
async def test_worker_connection_closes_when_the_client_leaves(script, stream):
    async def call():
        await (await rig.post(CHAT, conversation(CHAT, stream=stream))).read()

    async with rig_of(1) as rig:
        (worker,) = rig.workers
        worker.script = script
        client = asyncio.create_task(call())
        await until(lambda: worker.num_open == 1)
        await asyncio.sleep(0.05)
        client.cancel()
        await until(lambda: worker.num_open == 0, timeout_s=1)
        assert rig.loads == [0]
        assert rig.available == [True]


async def test_counters_return_to_zero_after_a_thousand_aborts():
    rng = random.Random(0)

    async def slowly(seen):
        await asyncio.sleep(rng.random() * 0.01)
        if not seen.json["stream"]:
            return await seen.answer()
        response = await seen.stream()
        for event in Turn().events(seen.request.path):
            await asyncio.sleep(rng.random() * 0.005)
            await response.write(event)
        return response

    async def abort_some(port):
        for _ in range(50):
            path = rng.choice(APIS)
            fields = conversation(path, str(rng.randrange(30)), stream=rng.random() < 0.7)
            body = json.dumps(fields).encode()
            head = f"POST {path} HTTP/1.1\r\nHost: x\r\nContent-Length: {len(body)}\r\n\r\n"
            request = head.encode() + body
            _, writer = await asyncio.open_connection("127.0.0.1", port)
            writer.write(request if rng.random() < 0.8 else request[: rng.randrange(len(request))])
            await asyncio.sleep(rng.choice([0, rng.random() * 0.04]))
            writer.transport.abort()

    async with rig_of(3) as rig:
        rig.script(slowly)
        await asyncio.gather(*(abort_some(int(rig.url.rsplit(":")[-1])) for _ in range(20)))
        await rig.metric("open_requests")  # By its answer, all earlier connections were accepted.
        await until(lambda: not any(rig.loads) and not any(w.num_open for w in rig.workers))
        assert await rig.metric("requests_total", status="499") > 100
        assert await rig.metric("open_requests") == await rig.metric("buffered_bytes") == 0
        assert await rig.metric("worker_ejections_total") == await rig.metric("retries_total") == 0
        assert not any(worker.connections for worker in rig.gateway.workers)


@pytest.mark.parametrize("headers_first", [True, False])
@pytest.mark.parametrize(
    ("path", "heartbeat"),
    [
        (CHAT, b": ping\n\n"),
        (MESSAGES, b'event: ping\ndata: {"type": "ping"}\n\n'),
        (RESPONSES, b'event: ping\ndata: {"type": "ping"}\n\n'),
    ],
)
async def test_heartbeats_fill_a_long_wait(path, heartbeat, headers_first):
    turn, may_answer = Turn(), asyncio.Event()

    async def queued(seen):
        response = await seen.stream() if headers_first else None
        await may_answer.wait()
        if response is None:
            return await seen.answer(turn)
        await response.write(b"".join(turn.events(path)))
        return response

    async with rig_of(timing=FAST_HEARTBEAT) as rig:
        rig.script(queued)
        response = await rig.post(path, conversation(path, stream=True))
        assert await response.content.readexactly(3 * len(heartbeat)) == 3 * heartbeat
        may_answer.set()
        rest = await response.content.read()
        assert rest.replace(heartbeat, b"") == b"".join(turn.events(path))
        assert sum(len(worker.seen) for worker in rig.workers) == 1


async def test_official_sdks_read_streams_with_heartbeats():
    async def slowly(seen):
        response = await seen.stream()
        for event in Turn("Hi").events(seen.request.path):
            await asyncio.sleep(0.06)
            await response.write(event)
        return response

    messages = [{"role": "user", "content": "Hello"}]
    async with rig_of(1, timing=FAST_HEARTBEAT) as rig:
        rig.script(slowly)
        async with openai.AsyncOpenAI(base_url=rig.url + "/v1", api_key="none") as client:
            async with client.chat.completions.stream(model="mock", messages=messages) as stream:
                assert (await stream.get_final_completion()).choices[0].message.content == "Hi"
            async with client.responses.stream(model="mock", input="Hello") as stream:
                assert (await stream.get_final_response()).output_text == "Hi"
        async with (
            anthropic.AsyncAnthropic(base_url=rig.url, api_key="none") as client,
            client.messages.stream(model="mock", messages=messages, max_tokens=9) as stream,
        ):
            assert await stream.get_final_text() == "Hi"


@pytest.mark.parametrize("path", [CHAT, MESSAGES])
async def test_overlong_prompt_gets_http_400_in_the_protocols_shape(path):
    message = "This model's maximum context length is 8192 tokens."

    async def refuse_late(seen):
        await asyncio.sleep(0.2)
        return web.json_response({"error": {"message": message, "code": 400}}, status=400)

    async with rig_of(timing={"heartbeat_s": 0.02}) as rig:
        rig.script(refuse_late)
        response = await rig.post(path, conversation(path, stream=True))
        body = await response.json()
        assert (response.status, body["error"]["message"]) == (400, message)
        assert body.get("type") == ("error" if path == MESSAGES else None)
        assert sum(len(worker.seen) for worker in rig.workers) == 1
        assert await rig.metric("sessions") == 0


async def test_slow_reader_holds_up_only_its_own_stream_and_is_dropped_in_the_end():
    event = chat_chunk({"content": "x" * 60_000})
    num_bytes = 0

    async def flood(seen):
        nonlocal num_bytes
        response = await seen.stream()
        while True:
            await response.write(event)
            num_bytes += len(event)

    timing = {"heartbeat_s": 0.1, "client_timeout_s": 2, "stall_timeout_s": 0.2}
    async with rig_of(1, timing=timing) as rig:
        (worker,) = rig.workers
        worker.script = flood
        unread = await rig.post(CHAT, conversation(CHAT, stream=True))
        worker.script = lambda seen: seen.answer()
        assert (await rig.round(CHAT, conversation(CHAT, stream=True))).worker is worker
        await until(lambda: worker.num_open == 0)
        assert num_bytes < 100e6  # What the kernel's buffers hold, and no more.
        assert await rig.metric("worker_ejections_total") == 0
        unread.close()


async def test_answer_that_ends_with_its_connection_is_complete():
    async def unframed(seen):
        seen.request.transport.write(b'HTTP/1.0 200 OK\r\n\r\n{"id": "1"}')
        seen.request.transport.close()
        await hang(seen)

    async with rig_of(1) as rig:
        rig.script(unframed)
        assert await (await rig.post()).json() == {"id": "1"}

"""The mock workers against the real engine's recorded faults, and the gateway against the mocks."""

import asyncio
import contextlib
import itertools
import json

import pytest
from aiohttp import web

from benchmarks.gateway import soak
from testkit import faults
from testkit.record_faults import observe
from tests.gateway.answers import (
    CHAT,
    COMPLETIONS,
    DONE,
    MESSAGES,
    RESPONSES,
    Turn,
    documents,
    event,
)
from tests.gateway.mocks import (
    MockWorker,
    conversation,
    hang_mid_stream,
    rig_of,
    running,
    stay_queued,
    until,
)

PATHS = (CHAT, COMPLETIONS, MESSAGES, RESPONSES)
FAULTS = list(faults.recording())
BREAKING_FAULTS = [fault for fault in FAULTS if fault != "overloaded"]
IMPATIENT = {"health_timeout_s": 1, "stall_timeout_s": 0.5}
SETTLE_S = 0.4


def assert_ends_in_one_retryable_error(path, stream):
    *earlier, last = documents(stream)
    assert not any(d.get("error") or d.get("type") == "response.failed" for d in earlier)
    if path == RESPONSES:
        assert last["type"] == "response.failed"
        assert last["response"]["error"]["code"] == "server_error"
    else:
        assert last["error"]["type"] == "api_error"
    assert stream.count(DONE) == (path in (CHAT, COMPLETIONS))
    assert stream.endswith(DONE if path in (CHAT, COMPLETIONS) else b"}\n\n")
    assert b'"abort"' not in stream and b"message_stop" not in stream


class Working(MockWorker):
    """Each of its snapshots shows progress."""

    async def _handle(self, request):
        self.snapshot["progress"] = self.num_snapshots
        return await super()._handle(request)


async def test_mock_worker_fails_as_the_real_engine_was_recorded_to():
    async def script(seen):
        is_running = seen.request.headers.get("X-Phase") == "running"
        await (hang_mid_stream if is_running else stay_queued)(seen)

    async def observed(fault):
        async with running([MockWorker({}, script)]) as (worker,):
            headers = {"running": {"X-Phase": "running"}}
            return await observe(worker.url, fault, worker.suffer, SETTLE_S, headers=headers)

    seen = await asyncio.gather(*map(observed, FAULTS))
    assert dict(zip(FAULTS, seen, strict=True)) == faults.recording()


async def test_soak_worker_fails_as_the_real_engine_was_recorded_to():
    slow, waiting = "0:999:0:50", "0:1:99999:0"
    scripts = {"running": slow, "queued": waiting, "new": waiting}
    headers = {phase: {"X-Request-Id": s, "X-Session-ID": "s"} for phase, s in scripts.items()}

    async def observed(fault):
        async def cause(fault):
            worker.begin(fault)

        with contextlib.closing(soak.MockWorker()) as worker:
            while True:
                with contextlib.suppress(OSError):
                    (await asyncio.open_connection("127.0.0.1", worker.port))[1].close()
                    break
                await asyncio.sleep(0.05)
            url = f"http://127.0.0.1:{worker.port}"
            return await observe(url, fault, cause, SETTLE_S, [CHAT], headers)

    async with asyncio.timeout(60):
        all_seen = await asyncio.gather(*map(observed, FAULTS))
    for fault, seen in zip(FAULTS, all_seen, strict=True):
        recorded = faults.recording()[fault]
        assert seen == {n: recorded[n] for n in recorded if n.endswith(CHAT) or " " not in n}


@pytest.mark.parametrize("fault", BREAKING_FAULTS)
async def test_request_without_output_moves_and_one_with_output_gets_a_retryable_error(fault):
    turn = Turn()
    sick, well = Working({}), MockWorker(script=lambda seen: seen.answer(turn))

    async def ask(path, stream):
        return await (await rig.post(path, conversation(path, stream=stream))).read()

    async with rig_of([sick, well], timing=IMPATIENT) as rig:
        rig.gateway.pool.drain(well.url)
        sick.script = hang_mid_stream
        begun = [await rig.post(path, conversation(path, stream=True)) for path in PATHS]
        await until(lambda: sum(seen.phase == "running" for seen in sick.seen) == len(PATHS))
        sick.script, kinds = stay_queued, list(itertools.product(PATHS, (True, False)))
        queued = asyncio.gather(*(ask(*kind) for kind in kinds))
        await until(lambda: sum(bool(seen.response) for seen in sick.seen) == 2 * len(PATHS))
        await until(lambda: sick.num_open == 3 * len(PATHS))
        rig.gateway.pool.undrain(well.url)
        await sick.published()
        await sick.suffer(fault)
        for (path, stream), answer in zip(kinds, await queued, strict=True):
            whole = json.dumps(turn.whole(path)).encode()
            assert answer == (b"".join(turn.events(path)) if stream else whole)
        for path, response in zip(PATHS, begun, strict=True):
            # vLLM calls a response that it aborts in mid-answer "completed", so nobody can tell.
            if b"response.completed" not in faults.reaction(fault, "running", True, path).data:
                assert_ends_in_one_retryable_error(path, await response.read())
        assert len(well.seen) == len(kinds)


async def test_request_moves_off_a_terminated_worker_that_closed_its_port_and_fell_silent():
    sick = MockWorker({}, stay_queued)
    async with rig_of([sick, MockWorker()], timing={"health_timeout_s": 1}) as rig:
        response = await rig.post(CHAT, conversation(CHAT, stream=True))
        sick.fault = "terminated"  # Unlike `suffer`, this leaves open requests as they are.
        assert b"Done." in await response.read()


@pytest.mark.parametrize("path", PATHS)
async def test_request_passes_any_number_of_overloaded_workers(path):
    async with rig_of(4) as rig:
        for worker in rig.workers[:3]:
            await worker.suffer("overloaded")
        assert b"Done." in await (await rig.post(path, conversation(path, stream=True))).read()
        await rig.workers[3].suffer("overloaded")
        refusal = await rig.post(path, conversation(path, stream=True))
        assert (refusal.status, refusal.headers["Retry-After"]) == (503, "5")


def ending_after(pieces):
    return lambda seen: seen.stream(*pieces)


@pytest.mark.parametrize("path", PATHS)
async def test_stream_that_ends_early_moves_or_ends_in_an_error_wherever_it_ends(path):
    turn = Turn()
    events, num_through_token = turn.events(path), len(turn.through_first_token(path))
    workers = [MockWorker(), MockWorker(script=lambda seen: seen.answer(turn))]
    async with rig_of(workers) as rig:
        for number, next_event in enumerate(events):
            for fragment in (b"", b": keep-alive\n\n", next_event[:10], next_event[:-1]):
                workers[0].script = ending_after([*events[:number], fragment])
                rig.gateway.workers[0].turn = rig.gateway.workers[0].num_failures = 0
                body = conversation(path, f"{number} {fragment}", stream=True)
                answer = await (await rig.post(path, body)).read()
                assert workers[0].seen[-1].json == body
                if number < num_through_token:
                    assert answer == b"".join(events)
                else:
                    assert answer.startswith(b"".join(events[:number]))
                    assert_ends_in_one_retryable_error(path, answer)


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("pieces", [[], [DONE], [b"data: {"]])
async def test_stream_that_is_empty_on_every_worker_ends_in_an_error(path, pieces):
    async with rig_of(2) as rig:
        rig.script(ending_after(pieces))
        answer = await (await rig.post(path, conversation(path, stream=True))).read()
        assert_ends_in_one_retryable_error(path, answer)


@pytest.mark.parametrize("body", [b"", b'{"choices": [{"message": {"content": "a', b"<html>"])
async def test_unstreamed_answer_that_is_cut_short_moves(body):
    async def script(seen):
        return web.Response(body=body, content_type="application/json")

    async with rig_of([MockWorker(script=script), MockWorker()]) as rig:
        assert (await (await rig.post()).json())["choices"][0]["message"]["content"] == "Done."


@pytest.mark.parametrize(
    ("path", "error"),
    [
        (CHAT, {"error": {"message": "Too long.", "code": 400}}),
        (
            MESSAGES,
            {"type": "error", "error": {"type": "invalid_request_error", "message": "Too long."}},
        ),
        (RESPONSES, {"type": "error", "code": "context_length_exceeded", "message": "Too long."}),
    ],
)
async def test_error_event_that_blames_the_request_reaches_the_client_and_no_other_worker(
    path, error
):
    async with rig_of(2) as rig:
        rig.script(ending_after([event(error, named=path != CHAT)]))
        (last,) = documents(await (await rig.post(path, conversation(path, stream=True))).read())
        detail = last.get("response", last)["error"]
        assert detail["message"] == "Too long."
        assert detail.get("type", detail.get("code")) in (
            "invalid_request_error",
            error.get("code"),
        )
        assert sum(len(worker.seen) for worker in rig.workers) == 1


async def test_keep_alive_comments_of_a_frozen_engine_are_no_progress():
    async def script(seen):
        await seen.stream(*Turn().through_first_token(CHAT))
        while True:
            await asyncio.sleep(0.02)
            await seen.stream(b": keep-alive\n\n")

    async with rig_of([MockWorker({}, script)], timing={"stall_timeout_s": 0.3}) as rig:
        answer = await (await rig.post(CHAT, conversation(CHAT, stream=True))).read()
        assert_ends_in_one_retryable_error(CHAT, answer)


async def test_response_that_moved_is_continued_on_the_worker_that_answered():
    async with rig_of([MockWorker(script=stay_queued), MockWorker()]) as rig:
        response = await rig.post(RESPONSES, conversation(RESPONSES, stream=True))
        await rig.workers[0].suffer("core killed")
        created, *_ = documents(await response.read())
        body = {"input": "More", "previous_response_id": created["response"]["id"]}
        assert (await rig.round(RESPONSES, body)).worker is rig.workers[1]

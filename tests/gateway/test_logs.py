"""Request ids, what observers are told, and the log as JSON."""

import asyncio
import json
import re

import pytest

from coda.gateway.config import Limits
from coda.gateway.net.files import ListFile
from coda.gateway.reporting.logs import JsonFormatter
from coda.gateway.workers.events import Observer
from tests.gateway.answers import APIS, CHAT, DONE, MESSAGES, RESPONSES, Turn
from tests.gateway.mocks import (
    MockWorker,
    conversation,
    drop_connection,
    hang,
    hang_mid_stream,
    rig_of,
    stay_queued,
    until,
)

COUNTED = Turn(prompt_tokens=5091)
TRACE_ID = "4bf92f3577b34da6a3ce929d0e0e4736"
TRACE = {"traceparent": f"00-{TRACE_ID}-00f067aa0ba902b7-01", "tracestate": "a=b"}


class Diary(Observer):
    def __init__(self, rig):
        self.events, self.rounds = [], []
        rig.gateway.observers.append(self)

    def round_started(self, round_):
        self.events.append("started")
        self.rounds.append(round_)

    def round_placed(self, round_):
        self.events.append(round_.decision.worker.link.url)

    def round_first_token(self, round_):
        self.events.append("first token")

    def round_ended(self, round_):
        self.events.append(round_.status)

    def request_refused(self, round_):
        self.events.append(f"refused {round_.status}")


@pytest.mark.parametrize("stream", [True, False])
async def test_request_id_reaches_the_worker_and_comes_back(stream):
    async with rig_of(1) as rig:
        ids = []
        for given in ("mine-1", None, None, 'a "b" <c>', "x" * 129):
            headers = TRACE | ({"X-Request-Id": given} if given else {})
            response = await rig.post(CHAT, conversation(CHAT, stream=stream), headers=headers)
            received = rig.workers[0].seen[-1].request.headers
            assert received.getall("X-Request-Id") == response.headers.getall("X-Request-Id")
            assert {name: received[name] for name in TRACE} == TRACE
            ids.append(received["X-Request-Id"])
        assert ids[0] == "mine-1" and len(set(ids)) == 5
        assert all(re.fullmatch("[0-9a-f]{32}", generated) for generated in ids[1:])
        refusal = await rig.post(CHAT, b"{", headers={"X-Request-Id": "mine-2"})
        assert (refusal.status, refusal.headers["X-Request-Id"]) == (400, "mine-2")


@pytest.mark.parametrize("path", APIS)
async def test_observer_follows_a_round_through_a_retry(path):
    async with rig_of([MockWorker(script=drop_connection), MockWorker()]) as rig:
        diary = Diary(rig)
        await (await rig.post(path, conversation(path, stream=True))).read()
    assert diary.events == ["started", *(w.url for w in rig.workers), "first token", 200]


async def test_opening_of_a_response_is_no_token_and_a_broken_stream_is_no_success():
    async with rig_of([MockWorker(script=stay_queued)]) as rig:
        diary, worker = Diary(rig), rig.workers[0]
        response = await rig.post(RESPONSES, conversation(RESPONSES, stream=True))
        await until(lambda: diary.rounds and diary.rounds[0].response_id)
        await worker.kill()
        await response.read()
    assert diary.events == ["started", worker.url, 502]


async def test_observer_hears_of_a_refusal_and_of_a_client_that_leaves():
    async with rig_of([MockWorker(script=hang)], limits=Limits(max_requests=1)) as rig:
        diary, request = Diary(rig), asyncio.create_task(rig.post())
        await until(lambda: rig.workers[0].seen)
        await rig.post()
        request.cancel()
        await until(lambda: len(diary.events) == 4)
    assert diary.events[2:] == ["refused 429", 499]


async def test_failing_observer_costs_no_request(caplog):
    async with rig_of(1) as rig:
        Diary(rig).round_placed = lambda _: 1 / 0
        await rig.round()
        await rig.round()
    assert sum("Diary" in message for message in caplog.messages) == 1


async def test_each_round_is_one_plain_line_without_the_prompt(tmp_path, caplog):
    caplog.set_level("INFO")
    user, odd = '<b>"Ann"\x1b[2J\u2028\\', '</script>"\r\n{"level": "error"}\x85\x7f'
    (tmp_path / "keys").write_text(f"SECRET-key user={user}\n", encoding="utf-8")
    turn = Turn(tools=[(odd, {"command": "SECRET"})], prompt_tokens=77)
    worker = MockWorker(script=lambda seen: seen.answer(turn), models=[odd])
    file = ListFile(tmp_path / "keys", "--api-key-file")
    async with rig_of([worker], api_key_file=file, logs_rounds=True) as rig:
        body = conversation(CHAT, "SECRET", session_id=odd + "SECRET", model="SECRET", stream=True)
        seen = await rig.round(CHAT, body, headers=TRACE | {"x-api-key": "SECRET-key"})
    lines = [JsonFormatter().format(record) for record in caplog.records]
    assert all(re.fullmatch("[ -~]+", line) and "SECRET" not in line for line in lines)
    assert all(message.isprintable() for message in caplog.messages)
    (line,) = [line for line in map(json.loads, lines) if line["message"] == "round"]
    assert 0 <= line.pop("first_token_ms") <= line.pop("duration_ms")
    assert line.pop("output_tokens") > 0 and line.pop("time").endswith("+00:00")
    assert line == {
        "level": "info",
        "message": "round",
        "request_id": seen.request.headers["X-Request-Id"],
        "trace_id": TRACE_ID,
        "user": user,
        "session": seen.session,
        "side_call": False,
        "model": odd,
        "endpoint": "chat",
        "status": 200,
        "worker": worker.url,
        "reason": "load",
        "attempts": 1,
        "prompt_tokens": 77,
        "prompt_tokens_estimated": False,
        "output_tokens_estimated": False,
        "cached_tokens": None,
        "client": "other",
        "loss_cause": None,
        "lost_tokens": 0,
        "tools": [odd],
    }


async def without_usage(seen):
    return await seen.stream(*Turn().through_first_token(CHAT), DONE)


@pytest.mark.parametrize(
    ("path", "script", "estimated"),
    [
        (CHAT, without_usage, [True, True]),
        (CHAT, hang_mid_stream, [True, True]),
        (RESPONSES, hang_mid_stream, [True, True]),
        (MESSAGES, lambda seen: seen.stream(*COUNTED.events(MESSAGES)[:4]), [False, True]),
        *((path, lambda seen: seen.answer(COUNTED), [False, False]) for path in APIS),
    ],
)
async def test_log_marks_the_counts_that_the_worker_did_not_report(path, script, estimated, caplog):
    caplog.set_level("INFO")
    async with rig_of([MockWorker(script=script)], logs_rounds=True) as rig:
        response = await rig.post(path, conversation(path, stream=True))
        await response.content.readuntil(b"Done.")
        response.close() if script is hang_mid_stream else await response.read()
        await until(lambda: "round" in caplog.messages)
    (fields,) = [record.fields for record in caplog.records if record.message == "round"]
    assert [fields[f"{kind}_tokens_estimated"] for kind in ("prompt", "output")] == estimated
    assert (fields["prompt_tokens"] == 5091) != estimated[0]

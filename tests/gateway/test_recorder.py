import asyncio
import time
from pathlib import Path

import pytest

from coda.errors import UserError
from coda.gateway.reporting.recorder import Recorder, open_trace
from coda.traces.read import read_trace
from tests.gateway.answers import APIS, CHAT, DONE, Turn
from tests.gateway.mocks import conversation, rig_of

FULL = Path("/dev/full")


@pytest.mark.parametrize("path", APIS)
@pytest.mark.parametrize("stream", [True, False])
async def test_recorded_traffic_reads_back_as_a_trace_without_text(path, stream, tmp_path):
    file = tmp_path / "trace.jsonl"
    turns = [
        Turn("SECRET", [("Bash", {"command": "SECRET"}), ("mcp__SECRET", {})], prompt_tokens=900),
        Turn("SECRET", prompt_tokens=1000),
        Turn("SECRET", prompt_tokens=200),
    ]
    for _ in range(2):  # A restart appends.
        async with rig_of(1, record=file) as rig:
            await rig.round(CHAT, conversation(CHAT, "A title", tools=[]), "SECRET")
            for turn in turns:
                rig.script(lambda seen, turn=turn: seen.answer(turn))
                await rig.round(path, conversation(path, "SECRET", stream=stream), "SECRET")
                await asyncio.sleep(0.03)
    assert "SECRET" not in file.read_text()
    first, second = read_trace([file]).sessions
    for session in (first, second):
        assert [(r.input_tokens, r.output_tokens, r.tool_names) for r in session] == [
            (900, 1, ("Bash", "mcp")),
            (1000, 1, ()),
            (200, 1, ()),
        ]
        assert [r.after_compaction for r in session] == [False, False, True]
        assert session[0].gap_ms >= 25
        assert session[-1].gap_ms is None


def test_a_user_is_one_developer_across_restarts(tmp_path):
    lines = []
    for users in (["a1", "b2"], ["b2", None]):
        recorder, now_s = Recorder(max_sessions=0), time.monotonic()
        for user in users:
            recorder.add("s", 10, 1, [], now_s - 60, now_s, user=user)
        lines += recorder.lines
    (tmp_path / "trace").write_bytes(b"".join(lines))
    rounds = [session[0] for session in read_trace([tmp_path / "trace"]).sessions]
    assert [round_.developer for round_ in rounds] == [0, 1, 1, None]
    assert rounds[0].sent_at_ms / 1e3 == pytest.approx(time.time() - 60, abs=30)


def test_sessions_past_the_bound_are_written_out():
    recorder = Recorder(max_sessions=2)
    for number in range(5):
        recorder.add(str(number), 10, 1, [], 0, 1)
    assert len(recorder.lines) == 1 + 3


def test_other_file_is_never_appended_to(tmp_path):
    (notes := tmp_path / "notes").write_text("Mine")
    with pytest.raises(UserError, match="not a recorded trace"):
        open_trace(notes)
    assert notes.read_text() == "Mine"


async def test_full_disk_stops_the_recording_and_nothing_else(monkeypatch, caplog, tmp_path):
    monkeypatch.setattr("coda.gateway.reporting.recorder.open_trace", lambda _: FULL.open("wb", 0))
    monkeypatch.setattr("coda.gateway.reporting.recorder._FLUSH_INTERVAL_S", 0.001)
    async with rig_of(1, record=tmp_path / "trace") as rig:
        for _ in range(5):
            await rig.round()
    assert caplog.text.count("Recording has stopped") == 1


async def test_round_without_usage_is_recorded_as_an_estimate(tmp_path):
    async with rig_of(1, record=tmp_path / "trace") as rig:
        rig.script(lambda seen: seen.answer(Turn(prompt_tokens=9)))
        await rig.round()
        rig.script(lambda seen: seen.stream(*Turn().through_first_token(CHAT), DONE))
        await rig.round(CHAT, conversation(CHAT, stream=True))
    _, *rows = (tmp_path / "trace").read_text().splitlines()
    assert ['"tokens_estimated":true' in row for row in rows] == [False, True]
    assert len(read_trace([tmp_path / "trace"]).sessions[0]) == 2

import gzip
import json

import pytest

from coda.errors import UserError
from coda.traces import source
from coda.traces.model import Round, ToolCall
from coda.traces.read import read_trace
from coda.traces.stats import describe
from tests.traces.samples import CLAUDE_LOG, SHARED, at, jsonl, needs_shared, read

HEADER = "session_id,round_idx,input_len,output_len,prefix_len,tool_wait_after_ms\n"
TABLE = HEADER + "0,0,14438,157,0,2672.5\n0,1,1724,91,14435,50\n"
TABLE_ROUNDS = [[Round(14438, 157, gap_ms=2672.5), Round(16159, 91)]]


@needs_shared
@pytest.mark.parametrize(
    ("name", "totals"),
    [
        ("agent-rounds.jsonl.gz", (417, 30_112, 3_773_150_386, 13_956_762, 33_383)),
        ("samples/claude-log.jsonl", (1, 10, 418_193, 9_423, 9)),
        ("samples/codex-log.jsonl", (1, 9, 95_819, 1_912, 10)),
        ("samples/tracelab-rounds.jsonl", (2, 19, 514_012, 11_335, 19)),
        ("samples/tracelab-replay.csv", (3, 211, 24_011_076, 133_410, 0)),
        ("samples/weka-session.json", (1, 3, 52_760, 5_294, 0)),
        ("samples/mooncake.jsonl", (193, 200, 2_782_179, 71_379, 0)),
    ],
)
def test_real_files_give_their_published_totals(name, totals):
    s = describe(read_trace([SHARED / name]).sessions)
    assert (s.sessions, s.rounds, s.input_tokens, s.output_tokens, s.tool_calls) == totals


@needs_shared
def test_gaps_and_tool_times_from_logs_agree_with_tracelabs_reading_of_them():
    def times_ms(*names):
        sessions = read_trace([SHARED / "samples" / name for name in names]).sessions
        return [ms for s in sessions for r in s for ms in (r.gap_ms, *(c.ms for c in r.tools))]

    expected = pytest.approx(times_ms("tracelab-rounds.jsonl"), abs=1)
    assert times_ms("claude-log.jsonl", "codex-log.jsonl") == expected


@pytest.mark.parametrize("text", [TABLE, jsonl(CLAUDE_LOG)], ids=["table", "log"])
@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: gzip.compress(text.encode("utf-8-sig")),
        lambda text: text.replace("\n", "\r\n"),
        lambda text: text.replace("\n", "\r"),
        lambda text: "\n" + text.replace("\n", "\n \n").rstrip(),
    ],
)
def test_encoding_and_line_ends_change_nothing(tmp_path, text, save):
    assert read(tmp_path, save(text)) == read(tmp_path, text)


@pytest.mark.parametrize(
    "text",
    [
        TABLE.replace(",", ";").replace(".", ","),
        TABLE.replace(",", "\t"),
        TABLE.upper().replace("_", " "),
        TABLE.replace("session_id", "id"),
        "Replay, March\n,,,\n" + TABLE + "Total,,16162,248,14435,2722.5\n",
        HEADER + '0,1,"1,724",91,"14,435",50\n0,0,"14,438",157.0,0,"2,672.5"\n',
        HEADER.replace(",", ";") + "0;0;14.438;157;0;2.672,5\n0;1;1 724;91;14.435;50\n",
        TABLE + "0,2,53",
    ],
)
def test_table_as_spreadsheets_save_it_reads_the_same(tmp_path, text):
    assert read(tmp_path, text).sessions == TABLE_ROUNDS


def test_stray_and_cut_off_lines_are_skipped_with_a_count(tmp_path):
    text = jsonl(CLAUDE_LOG)
    trace = read(tmp_path, f"npm warning\n[1]\n{text}{text.splitlines()[-1][:90]}")
    assert trace.sessions == read(tmp_path, text).sessions
    assert trace.notes == [f"Stray or cut-off lines skipped: 3 (first: {tmp_path}/file0, line 1)"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (HEADER.replace(",", ";") + "0;0;1;1;0;2.672\n", "line 2: .* may mean 2.672 or 2672"),
        (HEADER + "0,0,1,1,0,2,5\n", "line 2: the row has more cells"),
        (HEADER + "0,0,1\n0,1,1,1,0,2\n", "line 2: the row has fewer cells"),
        (TABLE + "0,2,1.5,1,0,2\n", "line 4: `input_len` is not a whole number"),
        (TABLE + "0,2,-1,1,0,2\n", "line 4: `input_len` must be from 0"),
        (TABLE.replace("prefix_len", "prefix"), "line 1: the header has no `prefix_len`"),
        ('{"format": "coda-trace", "version": 3}', "line 1: trace version 3 needs a newer"),
        ('{"input_length": -1, "output_length": 1}', "line 1: .*input_length"),
        ('{\n"requests": [\n{"in": 1,', "line 3: the JSON is damaged"),
        ('{"requests": [{"in": 1, "out": 1},]}', "line 1: the JSON is damaged"),
        pytest.param("[" * 100_000, "the JSON is damaged", id="deep"),
        (jsonl([CLAUDE_LOG[2] | {"timestamp": "1/2/26"}]), "line 1: the timestamp is not ISO"),
        pytest.param(gzip.compress(TABLE.encode())[:-9], "gzip data is damaged", id="gzip"),
        (b"\x89PNG\x00\xff", "file0: not a trace"),
        ("", "file0: the file is empty"),
        (HEADER, "Found no rounds"),
    ],
)
def test_bad_file_names_the_place_and_the_cause(tmp_path, content, message):
    with pytest.raises(UserError, match=message):
        read(tmp_path, content)


def test_endless_line_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(source, "MAX_RECORD_CHARS", 1000)
    with pytest.raises(UserError, match="line 1: the line is over"):
        read(tmp_path, "x" * 5000)


ROWS = [json.dumps({"session": "s", "input_tokens": 9 + i, "output_tokens": 1}) for i in range(70)]
ARRAYS = {
    "brackets beside the rows": "[" + ",\n".join(ROWS) + "]\n",
    "brackets on their own lines": "[\n" + ",\n".join(ROWS) + "\n]\n",
    "commas first": "\n[ " + "\n, ".join(ROWS) + "\n]",
    "Windows": "\ufeff[" + ",\r\n".join(ROWS) + "]\r\n",
    "indented": json.dumps(list(map(json.loads, ROWS)), indent=1),
}


@pytest.mark.parametrize("layout", ARRAYS)
def test_an_array_is_read_whole_or_refused_with_the_limit(layout, tmp_path, monkeypatch):
    assert len(read(tmp_path, ARRAYS[layout]).sessions[0]) == 70
    for limit in (1000, len(ARRAYS[layout]) - 100):
        monkeypatch.setattr(source, "MAX_RECORD_CHARS", limit)
        with pytest.raises(UserError, match="JSON document is over the limit of"):
            read(tmp_path, ARRAYS[layout])


@pytest.mark.parametrize("layout", ARRAYS)
def test_an_array_that_is_cut_off_never_passes_for_its_last_row(layout, tmp_path):
    with pytest.raises(UserError, match="damaged or cut off"):
        read(tmp_path, ARRAYS[layout].rstrip().removesuffix("]"))


@pytest.mark.parametrize("layout", [name for name in ARRAYS if name != "indented"])
def test_an_array_after_a_stray_line_is_read_whole(layout, tmp_path):
    assert len(read(tmp_path, "Exported today\n" + ARRAYS[layout]).sessions[0]) == 70


def test_an_array_that_has_lost_its_start_yields_all_that_is_left(tmp_path):
    assert len(read(tmp_path, ",\n".join(ROWS[10:]) + "\n]\n").sessions[0]) == 60


def test_an_array_inside_an_object_is_refused_with_the_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(source, "MAX_RECORD_CHARS", 1000)
    with pytest.raises(UserError, match="JSON document is over the limit of"):
        read(tmp_path, '{"id": "a", "requests": [\n' + ",\n".join(ROWS) + "\n]}")


@pytest.mark.parametrize("stray", ["[my export]\n", '{"session": "cut",\n\n', "[2026-01-01] go\n"])
def test_rows_after_a_stray_first_line_have_no_limit(stray, tmp_path, monkeypatch):
    monkeypatch.setattr(source, "MAX_RECORD_CHARS", 1000)
    assert len(read(tmp_path, stray + "\n".join(ROWS)).sessions[0]) == 70


def test_folder_is_searched_and_other_files_are_counted(tmp_path):
    (tmp_path / "deep").mkdir()
    (tmp_path / "deep" / "log.txt").write_text(jsonl(CLAUDE_LOG))
    (tmp_path / "table").write_text(TABLE)
    (tmp_path / "notes.md").write_text("# Notes")
    trace = read_trace([tmp_path, tmp_path / "table"])
    [logged], [tabled] = (read_trace([tmp_path / n]).sessions for n in ("deep/log.txt", "table"))
    assert trace.sessions == [logged, tabled]
    assert trace.notes == [f"Files of no known format skipped: 1 (first: {tmp_path}/notes.md)"]


def test_tracelab_keeps_rows_whose_keys_repeat_and_latencies_that_are_null(tmp_path):
    def row(index, tokens, latency_ms=float("nan")):
        tool = {"tool_name": "Bash", "tool_wall_latency_ms": latency_ms}
        keys = {"session_id": "s", "round_index": index, "tools": [tool]}
        return keys | {"input_tokens_total": tokens, "output_tokens": 1}

    timed = row(0, 5) | {"timing_events": [{"event_type": "text", "timestamp": at(1)}]}
    rows = [row(0, 100, 30), row(1, 110), row(1, 40), timed]
    untimed = (ToolCall("Bash"),)
    expected = [
        [
            Round(100, 1, (ToolCall("Bash", 30),), gap_ms=30),
            Round(110, 1, untimed),
            Round(40, 1, untimed, after_compaction=True),
        ],
        [Round(5, 1, untimed)],
    ]
    assert read(tmp_path, jsonl(rows)).sessions == expected
    assert read(tmp_path, json.dumps(rows, indent=1)).sessions == expected


def test_kv_cache_tester_think_time_is_the_gap_before_and_sub_agents_stand_alone(tmp_path):
    requests = [
        {"t": 0, "in": 10, "out": 1, "think_time": 0},
        {"type": "subagent", "requests": [{"t": 0, "in": 5, "out": 1}]},
        {"t": 9, "in": 20, "out": 1, "think_time": 4, "api_time": 2},
        {"t": 14, "in": 30, "out": 1},
    ]
    assert read(tmp_path, json.dumps({"requests": requests}, indent=2)).sessions == [
        [Round(10, 1, gap_ms=4000), Round(20, 1, gap_ms=3000), Round(30, 1)],
        [Round(5, 1)],
    ]


def test_mooncake_sessions_are_rebuilt_from_shared_blocks(tmp_path):
    rows = [
        {"timestamp": ms, "input_length": 500 * len(ids), "output_length": 1, "hash_ids": ids}
        for ms, ids in [(0, [0, 1, 2]), (5, [0, 3, 4]), (70, [0, 1, 5, 6])]
    ]
    assert read(tmp_path, jsonl(rows)).sessions == [
        [Round(1500, 1, gap_ms=70), Round(2000, 1)],
        [Round(1500, 1)],
    ]

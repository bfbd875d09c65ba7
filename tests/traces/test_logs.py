import pytest

from coda.traces.model import Round, ToolCall
from tests.traces.samples import CLAUDE_LOG, at, claude_reply, claude_user, jsonl, read

CLAUDE_ROUNDS = [
    Round(100, 7, (ToolCall("Bash", 7000), ToolCall("mcp", 1000)), gap_ms=6000),
    Round(200, 7, ()),
]


def inputs(trace):
    return [[round_.input_tokens for round_ in session] for session in trace.sessions]


def test_claude_response_over_several_lines_is_one_round(tmp_path):
    assert read(tmp_path, jsonl(CLAUDE_LOG)).sessions == [CLAUDE_ROUNDS]


def test_claude_synthetic_rows_and_half_surrogates_change_nothing(tmp_path):
    synthetic = claude_reply(12, "s", 50, message={"model": "<synthetic>"})
    rows = [*CLAUDE_LOG[:-1], claude_reply(11, "b", 200, text="cut \ud83d"), synthetic]
    trace = read(tmp_path, jsonl(rows))
    assert (trace.sessions, trace.notes) == ([CLAUDE_ROUNDS], [])


def test_claude_placeholder_output_is_estimated_and_said_to_be(tmp_path):
    row = claude_reply(1, "a", 100, text="x" * 400, message={"stop_reason": None})
    trace = read(tmp_path, jsonl([row]))
    assert trace.sessions[0][0].output_tokens == 100
    assert "estimated" in trace.notes[0]


def test_claude_compaction_marks_the_next_round(tmp_path):
    boundary = claude_user(12) | {"type": "system", "subtype": "compact_boundary"}
    trace = read(tmp_path, jsonl([*CLAUDE_LOG, boundary, claude_reply(13, "c", 150)]))
    assert [round_.after_compaction for round_ in trace.sessions[0]] == [False, False, True]


def test_claude_sub_agents_are_sessions_of_their_own(tmp_path):
    side = [
        claude_reply(20, "x1", 10, isSidechain=True),
        claude_reply(21, "y1", 20, isSidechain=True),
        claude_reply(22, "x2", 11, isSidechain=True, parentUuid="x1@20"),
        claude_reply(23, "z1", 30, isSidechain=True, agentId="z"),
        claude_reply(24, "z2", 31, isSidechain=True, agentId="z"),
    ]
    trace = read(tmp_path, jsonl([*CLAUDE_LOG, *side]))
    assert inputs(trace) == [[100, 200], [10, 11], [20], [30, 31]]


@pytest.mark.parametrize("order", [1, -1])
def test_claude_resumed_session_counts_each_round_once(tmp_path, order):
    resumed = [*CLAUDE_LOG, claude_user(71), claude_reply(72, "c", 300)]
    trace = read(tmp_path, *[jsonl(CLAUDE_LOG), jsonl(resumed)][::order])
    assert trace.sessions == [[CLAUDE_ROUNDS[0], Round(200, 7, (), 60_000), Round(300, 7, ())]]


def codex(seconds, kind, **payload):
    return {"timestamp": at(seconds), "type": kind, "payload": payload}


def codex_usage(seconds, tokens, total):
    last = {"input_tokens": tokens, "cached_input_tokens": 50, "output_tokens": 5}
    info = {"total_token_usage": {"input_tokens": total}, "last_token_usage": last}
    return codex(seconds, "event_msg", type="token_count", info=info)


CODEX_LOG = [
    codex(0, "session_meta", id="s"),
    codex(0, "event_msg", type="token_count", info=None),
    codex(1, "response_item", type="function_call", name="shell", call_id="1"),
    codex_usage(1, 100, 100),
    codex(4, "response_item", type="function_call_output", call_id="1"),
    codex_usage(4, 100, 100),
    codex(5, "response_item", type="reasoning"),
    codex(6, "event_msg", type="turn_aborted"),
    codex(7, "compacted"),
    codex(9, "response_item", type="message", role="user"),
    codex(10, "response_item", type="message", role="assistant"),
    codex_usage(10, 60, 160),
]


def test_codex_repeats_and_aborted_turns_are_no_rounds(tmp_path):
    trace = read(tmp_path, jsonl(CODEX_LOG))
    assert trace.sessions == [
        [Round(100, 5, (ToolCall("shell", 3000),), 4000), Round(60, 5, (), after_compaction=True)]
    ]
    assert "Interrupted responses" in trace.notes[0]


def test_codex_fork_adds_only_its_own_rounds(tmp_path):
    fork = [*CODEX_LOG, codex_usage(20, 70, 230)]
    assert inputs(read(tmp_path, jsonl(CODEX_LOG), jsonl(fork))) == [[100, 60], [70]]

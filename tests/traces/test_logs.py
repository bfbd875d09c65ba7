import pytest
import zstandard

from coda.errors import UserError
from coda.traces.model import Round, ToolCall, task_numbers
from coda.traces.read import read_trace
from tests.traces.samples import (
    CLAUDE_LOG,
    at,
    bare,
    claude_reply,
    claude_user,
    inputs,
    jsonl,
    read,
)

CLAUDE_ROUNDS = [
    Round(100, 7, (ToolCall("Bash", 7000), ToolCall("mcp", 1000)), gap_ms=6000),
    Round(200, 7, ()),
]


def test_claude_response_over_several_lines_is_one_round(tmp_path):
    assert bare(read(tmp_path, jsonl(CLAUDE_LOG)).sessions) == [CLAUDE_ROUNDS]


def test_claude_synthetic_rows_and_half_surrogates_change_nothing(tmp_path):
    synthetic = claude_reply(12, "s", 50, message={"model": "<synthetic>"})
    rows = [*CLAUDE_LOG[:-1], claude_reply(11, "b", 200, text="cut \ud83d"), synthetic]
    trace = read(tmp_path, jsonl(rows))
    assert (bare(trace.sessions), trace.notes) == ([CLAUDE_ROUNDS], [])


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
    assert bare(trace.sessions) == [
        [CLAUDE_ROUNDS[0], Round(200, 7, (), 60_000), Round(300, 7, ())]
    ]


def test_claude_usage_that_sums_its_iterations_gives_one_prompt_of_its_own_size(tmp_path):
    def usage(tokens, output=10, **more):
        return {
            "input_tokens": 1,
            "cache_read_input_tokens": tokens - 1,
            "output_tokens": output,
            **more,
        }

    own, advisor = {"type": "message"}, {"type": "advisor_message"}
    advised = [usage(50_000, **own), usage(70_000, **advisor), usage(51_000, **own)]
    compacted = [usage(52_000, type="compaction"), usage(9_000, **own)]
    usages = (
        usage(49_000, iterations=[]),
        usage(101_000, 20, iterations=advised),
        usage(9_000, iterations=compacted),
        usage(9_500, iterations=[usage(9_500), usage(30_000, **advisor)]),
    )
    rows = [claude_reply(i, str(i), 0, message={"usage": u}) for i, u in enumerate(usages)]
    [session] = read(tmp_path, jsonl(rows)).sessions
    assert [(r.input_tokens, r.output_tokens, r.after_compaction) for r in session] == [
        (49_000, 10, False),
        (51_000, 20, False),
        (9_000, 10, True),
        (9_500, 10, False),
    ]


def test_claude_copies_under_new_line_ids_or_in_a_sub_agent_add_nothing(tmp_path):
    log = CLAUDE_LOG[:-1]
    fork = [row | {"uuid": f"new{i}", "sessionId": "fork"} for i, row in enumerate(log)]
    side = {"isSidechain": True, "agentId": "aside"}
    aside = [*(row | side for row in log), claude_reply(30, "q", 130, **side)]
    trace = read(tmp_path, jsonl(log), jsonl(fork), jsonl(aside))
    assert inputs(trace) == [[100], [130]]
    assert trace.sessions[0][0].tools == CLAUDE_ROUNDS[0].tools


def test_claude_task_starts_with_a_persons_message_and_not_with_the_agents_own(tmp_path):
    rows = [
        *CLAUDE_LOG[:-1],
        claude_user(10, isMeta=True),
        claude_reply(11, "b", 200, tool="Bash"),
        claude_user(12, "call11"),
        claude_user(13),  # The person interrupts.
        claude_reply(14, "c", 300),
        claude_user(15, isMeta=True),
        claude_reply(16, "d", 400),
    ]
    [session] = read(tmp_path, jsonl(rows)).sessions
    assert [r.trigger for r in session] == ["user_message", "tool_result", "user_message", None]
    assert task_numbers(session) == [0, 0, 1, 2]
    assert [r.sent_at_ms - session[0].sent_at_ms for r in session] == [0, 10_000, 13_000, 15_000]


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
    assert bare(trace.sessions) == [
        [Round(100, 5, (ToolCall("shell", 3000),), 4000), Round(60, 5, (), after_compaction=True)]
    ]
    assert "Interrupted responses" in trace.notes[0]


def test_codex_fork_adds_only_its_own_rounds(tmp_path):
    fork = [*CODEX_LOG, codex_usage(20, 70, 230)]
    assert inputs(read(tmp_path, jsonl(CODEX_LOG), jsonl(fork))) == [[100, 60], [70]]


SPAWNED = {"source": {"subagent": {"thread_spawn": {"parent_thread_id": "s"}}}}
OWN_ROUND = codex_usage(20, 70, 230)


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(
    "opening",
    [
        [codex(15, "session_meta", id="child", forked_from_id="s")],
        [codex(15, "session_meta", id="child", parent_thread_id="s")],
        [codex(15, "session_meta", id="child", **SPAWNED)],
        [codex(15, "session_meta", id="child"), CODEX_LOG[0]],
    ],
)
def test_codex_child_adds_only_its_own_rounds_whichever_file_comes_first(tmp_path, opening, order):
    copy = [row | {"timestamp": at(15)} for row in CODEX_LOG[1:]]
    trace = read(tmp_path, *[jsonl(CODEX_LOG), jsonl([*opening, *copy, OWN_ROUND])][::order])
    assert inputs(trace) == [[100, 60], [70]][::order]


def test_codex_siblings_share_an_absent_parents_rounds_and_keep_equal_ones_of_their_own(tmp_path):
    def child(name, *own):
        return jsonl([codex(15, "session_meta", id=name, **SPAWNED), *CODEX_LOG[1:], *own])

    orphans = read(tmp_path, child("a", OWN_ROUND), child("b", codex_usage(20, 80, 240)))
    assert inputs(orphans) == [[100, 60, 70], [80]]
    twins = read(tmp_path, child("a", OWN_ROUND), child("b", OWN_ROUND), jsonl(CODEX_LOG))
    assert inputs(twins) == [[70], [70], [100, 60]]


def test_codex_usage_that_is_logged_twice_or_only_as_totals_counts_once(tmp_path):
    def record(tokens):
        usage = {"input_tokens": tokens, "output_tokens": 5}
        return codex(1, "token_usage_record", response_id=f"r{tokens}", usage=usage)

    def total(tokens):
        info = {"total_token_usage": {"input_tokens": tokens, "output_tokens": tokens // 10}}
        return codex(1, "event_msg", type="token_count", info=info)

    first, second = codex_usage(1, 100, 100), codex_usage(2, 120, 220)
    twice = [CODEX_LOG[0], record(100), first, record(120), first, second, second, record(130)]
    assert inputs(read(tmp_path, jsonl(twice))) == [[100, 120, 130]]
    assert inputs(read(tmp_path, jsonl([total(100), total(100), total(220)]))) == [[100, 120]]


def test_codex_packed_log_is_read_whole_and_once_or_refused(tmp_path):
    plain = jsonl(CODEX_LOG).encode()
    packed = zstandard.compress(plain[:300]) + zstandard.compress(plain[300:])
    assert read(tmp_path, packed).sessions == read(tmp_path, plain).sessions
    (tmp_path / "rollout.jsonl.zst").write_bytes(packed)
    assert inputs(read_trace([tmp_path])) == [[100, 60]]
    with pytest.raises(UserError, match="damaged or cut off"):
        read(tmp_path, packed[:-9])

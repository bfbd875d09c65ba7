import json
import random

import pytest

from coda.errors import UserError
from coda.sim import recorded_drafts
from coda.traces.text import read_spans
from testkit.command import coda
from tests.traces.samples import at, claude_reply, claude_user, jsonl


def words(seed):
    """Words of the tiny model's vocabulary. No two seeds have one in common."""
    return " ".join(
        f"w{n}" for n in random.Random(seed).sample(range(400 * seed, 400 * seed + 400), 400)
    )


def claude_log(shown, written):
    result = {"type": "tool_result", "tool_use_id": "x", "content": [{"text": shown}]}
    user = claude_user(0) | {"message": {"role": "user", "content": [result]}}
    return [
        user,
        claude_reply(1, "a", 100, tool="Edit", text=written, message={"role": "assistant"}),
    ]


def codex_log(shown, written):
    items = [
        {"type": "function_call_output", "call_id": "x", "output": shown},
        {"type": "function_call", "name": "shell", "arguments": json.dumps({"x": written})},
    ]
    return [{"type": "response_item", "timestamp": at(1), "payload": item} for item in items]


def measure(tmp_path, *logs):
    for number, log in enumerate(logs):
        (tmp_path / f"{number}.jsonl").write_text(jsonl(log))
    return recorded_drafts.measure(
        read_spans([tmp_path]), lambda text: [hash(word) % 10**9 for word in text.split()]
    )


@pytest.mark.parametrize("log", [claude_log, codex_log])
def test_copied_text_is_drafted_and_new_text_is_not(tmp_path, log):
    assert measure(tmp_path, log(words(0), words(0))).tokens_per_step > 6.5
    assert measure(tmp_path, log(words(0), words(1))).tokens_per_step == 1


def test_a_resumed_sessions_copy_is_not_taken_for_a_repetition(tmp_path):
    log = claude_log(words(0), words(1))
    assert measure(tmp_path, log, log) == measure(tmp_path, log, [{"type": "x", "sessionId": "y"}])


def test_a_compaction_takes_the_text_away(tmp_path):
    shown, written = claude_log(words(0), words(0))
    boundary = {"type": "system", "subtype": "compact_boundary"}
    assert measure(tmp_path, [shown, boundary, written]).tokens_per_step == 1


def test_the_command_prints_figures_and_no_text(tmp_path, tiny_model):
    (tmp_path / "log.jsonl").write_text(jsonl(claude_log(words(0), words(0) + "\ud83d")))
    printed = coda("trace", "stats", str(tmp_path), "--drafts", tiny_model, "--json")
    assert json.loads(printed)["drafts"]["tokens_per_step"] > 6
    assert words(0)[:13] not in printed


def test_a_trace_without_text_and_a_broken_tokenizer_are_named(tmp_path):
    with pytest.raises(UserError, match="a trace holds no text"):
        measure(tmp_path, [{"type": "x", "sessionId": "y"}])
    with pytest.raises(UserError, match="Cannot load a tokenizer from"):
        recorded_drafts.load_tokenizer(str(tmp_path / "0.jsonl"))

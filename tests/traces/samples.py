"""Small logs and traces, written the way their programs write them."""

import json
from pathlib import Path

import pytest
from msgspec.structs import replace

from coda.traces.read import read_trace

SHARED = Path(__file__).parents[3] / "shared" / "traces"
needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="../shared/traces is absent")

SECRET = "private words"


def at(seconds):
    return f"2026-01-01T00:{seconds // 60:02}:{seconds % 60:02}.000Z"


def jsonl(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def read(tmp_path, *contents):
    for number, content in enumerate(contents):
        data = content if isinstance(content, bytes) else content.encode()
        (tmp_path / f"file{number}").write_bytes(data)
    return read_trace([tmp_path / f"file{number}" for number in range(len(contents))])


def bare(sessions):
    """Without what only a log knows: the triggers, and who worked when."""
    unknown = dict.fromkeys(("trigger", "sent_at_ms", "developer"))
    return [[replace(round_, **unknown) for round_ in session] for session in sessions]


def inputs(trace):
    return [[round_.input_tokens for round_ in session] for session in trace.sessions]


def claude_user(seconds, result_of=None, **fields):
    result = [{"type": "tool_result", "tool_use_id": result_of, "content": SECRET}]
    message = {"role": "user", "content": result if result_of else SECRET}
    row = {"type": "user", "sessionId": SECRET, "timestamp": at(seconds), "message": message}
    return row | fields


def claude_reply(seconds, message_id, tokens, *, tool=None, text=SECRET, message=(), **fields):
    block = {"type": "text", "text": text}
    if tool:
        block = {"type": "tool_use", "id": f"call{seconds}", "name": tool, "input": {"x": text}}
    usage = {
        "input_tokens": 1,
        "cache_creation_input_tokens": 2,
        "cache_read_input_tokens": tokens - 3,
        "output_tokens": 7,
    }
    body = {"id": message_id, "stop_reason": "end_turn", "usage": usage, "content": [block]}
    row = {"type": "assistant", "sessionId": SECRET, "uuid": f"{message_id}@{seconds}"}
    return row | {"timestamp": at(seconds), "message": body | dict(message)} | fields


CLAUDE_LOG = [
    {"type": "summary", "summary": SECRET},
    claude_user(0),
    claude_reply(1, "a", 100),
    claude_reply(2, "a", 100, tool="Bash"),
    claude_reply(3, "a", 100, tool=f"mcp__{SECRET}__x"),
    claude_user(4, "call3"),
    claude_user(9, "call2"),
    claude_reply(11, "b", 200),
]

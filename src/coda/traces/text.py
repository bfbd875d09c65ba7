"""The text of Claude Code's and Codex's logs, for measuring drafts. It is never stored or shown."""

import json
from collections.abc import Hashable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from coda.traces.formats.claude import ClaudeReader
from coda.traces.formats.codex import CodexReader
from coda.traces.read import sources
from coda.traces.source import Notes, Source, parse_object

_TEXT_FIELDS = ("text", "thinking", "content", "summary", "output")
_MAX_DEPTH = 8


class Span(NamedTuple):
    context: Hashable
    """Equal for the spans of one conversation, up to its next compaction."""
    is_output: bool
    text: str


def read_spans(paths: Sequence[Path]) -> Iterator[Span]:
    """In the order of each log. What a resumed session copies from an earlier one is input."""
    seen: set[Hashable] = set()
    for source, kind in sources(paths, Notes()):
        if kind in (ClaudeReader, CodexReader):
            yield from _spans(source, seen)


def _spans(source: Source, seen: set[Hashable]) -> Iterator[Span]:
    num_compactions = 0
    for row in filter(None, map(parse_object, source.records())):
        item = row.get("payload" if row.get("type") == "response_item" else "message")
        if row.get("subtype") == "compact_boundary" or row.get("type") == "compacted":
            num_compactions += 1
        elif isinstance(item, dict) and (text := _text(item)):
            kind = str(item.get("type"))
            is_output = item.get("role") == "assistant" or kind.endswith(("_call", "reasoning"))
            identity = str(row.get("uuid") or row.get("timestamp")), hash(text)
            agent = str(row.get("agentId")) if row.get("isSidechain") else None
            context = source.path, agent, num_compactions
            yield Span(context, is_output and identity not in seen, text)
            if is_output:
                seen.add(identity)


def _text(value: Any, depth: int = 0) -> str:
    if isinstance(value, str) or depth > _MAX_DEPTH:
        return value if isinstance(value, str) else ""
    if isinstance(value, list):
        return "\n".join(filter(None, (_text(each, depth + 1) for each in value)))
    if not isinstance(value, dict):
        return ""
    if "name" in value and (arguments := value.get("input", value.get("arguments"))) is not None:
        return _tool_call(str(value["name"]), arguments)
    return _text([value.get(name) for name in _TEXT_FIELDS], depth + 1)


def _tool_call(name: str, arguments: object) -> str:
    """As Qwen3-Coder writes one: each argument's text as it is, with no JSON escapes."""
    named: Mapping[str, object] | None = arguments if isinstance(arguments, dict) else None
    if isinstance(arguments, str):
        named = parse_object(arguments)
    parameters = "".join(
        f"<parameter={key}>\n{each if isinstance(each, str) else json.dumps(each)}\n</parameter>\n"
        for key, each in (named or {"input": arguments}).items()
    )
    return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"

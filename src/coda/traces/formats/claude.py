"""Claude Code's own logs, as found under ~/.claude/projects."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import msgspec

from coda.traces.formats.base import Reader, timestamp_ms
from coda.traces.formats.timeline import Timeline
from coda.traces.model import Round
from coda.traces.source import Count, Source

BYTES_PER_TOKEN = 4

_SIDE_ITERATIONS = ("advisor_message", "compaction")


class _Block(msgspec.Struct):
    type: str = ""
    id: str = ""
    name: str = ""
    tool_use_id: str = ""
    # Only their lengths are used, so they stay undecoded.
    text: msgspec.Raw = msgspec.field(default_factory=msgspec.Raw)
    thinking: msgspec.Raw = msgspec.field(default_factory=msgspec.Raw)
    input: msgspec.Raw = msgspec.field(default_factory=msgspec.Raw)


class _Usage(msgspec.Struct):
    type: str | None = None
    """Of an iteration."""
    input_tokens: Count | None = None
    cache_creation_input_tokens: Count | None = None
    cache_read_input_tokens: Count | None = None
    output_tokens: Count | None = None
    iterations: "list[_Usage] | None" = None
    """Each time that a model read the prompt for this request, as around a server's own tool."""

    @property
    def prompt_tokens(self) -> int:
        """The counts above add up all iterations. The last of the model's own has the context."""
        for iteration in reversed(self.iterations or ()):
            if iteration.type not in _SIDE_ITERATIONS and iteration.prompt_tokens:
                return iteration.prompt_tokens
        parts = (self.input_tokens, self.cache_creation_input_tokens, self.cache_read_input_tokens)
        return sum(part or 0 for part in parts)


class _Message(msgspec.Struct):
    id: str | None = None
    model: str | None = None
    stop_reason: str | None = None
    usage: _Usage | None = None
    content: list[_Block | str] | str | None = None

    @property
    def blocks(self) -> list[_Block]:
        content = self.content if isinstance(self.content, list) else []
        return [block for block in content if isinstance(block, _Block)]


class _Row(msgspec.Struct, rename="camel"):
    type: str | None = None
    subtype: str | None = None
    session_id: str | None = None
    agent_id: str | None = None
    is_sidechain: bool | None = None
    is_meta: bool | None = None
    is_compact_summary: bool | None = None
    request_id: str | None = None
    uuid: str | None = None
    parent_uuid: str | None = None
    timestamp: str | None = None
    message: _Message | str | None = None


@dataclass(slots=True)
class _Thread:
    """The main conversation or a sub-agent's, and the response that it logged last."""

    timeline: Timeline
    is_sidechain: bool
    message_id: str | None = None
    line_ids: set[str | None] = field(default_factory=set)
    output_bytes: int = 0
    is_exact: bool = True


class ClaudeReader(Reader):
    def __init__(self) -> None:
        super().__init__()
        self._responses: dict[str, tuple[_Thread, Round]] = {}

    @staticmethod
    def recognises(record: Mapping[str, object]) -> bool:
        is_turn = record.get("type") in ("user", "assistant") and "message" in record
        return is_turn or record.keys() >= {"type", "sessionId"}

    def read(self, source: Source) -> None:
        threads: dict[tuple[str | None, str | None], _Thread] = {}
        roots: dict[str | None, str | None] = {}
        for row in source.rows(_Row):
            agent = None
            if row.is_sidechain:
                # Older logs do not name sub-agents, so each is known by its chain of parents.
                agent = row.agent_id or roots.setdefault(
                    row.uuid, roots.get(row.parent_uuid) or row.uuid
                )
            key = (row.session_id, agent)
            thread = threads.get(key) or threads.setdefault(
                key, _Thread(Timeline(source), bool(row.is_sidechain))
            )
            if row.subtype == "compact_boundary":
                thread.timeline.compact()
            elif row.type == "user" and isinstance(row.message, _Message):
                _add_input(source, thread.timeline, row, row.message)
            elif row.type == "assistant" and isinstance(row.message, _Message):
                threads[key] = self._add_response(source, thread, row, row.message)
        for thread in threads.values():
            _close_response(source, thread)

    def _add_response(
        self, source: Source, thread: _Thread, row: _Row, message: _Message
    ) -> _Thread:
        """Adds one of a response's lines. Returns the thread that the next lines belong to."""
        if message.model == "<synthetic>":
            return thread
        if message.usage is None or not message.usage.prompt_tokens:
            source.note("Response lines without token counts skipped")
            return thread
        message_id = message.id or row.request_id or row.uuid or source.where
        if message_id not in self._responses:
            _close_response(source, thread)
            if not thread.timeline.rounds:
                self.sessions.append(thread.timeline.rounds)
            self._responses[message_id] = thread, thread.timeline.begin_round()
            thread.message_id, thread.line_ids = message_id, set()
            thread.output_bytes, thread.is_exact = 0, False
        owner, round_ = self._responses[message_id]
        round_.output_tokens = max(round_.output_tokens, message.usage.output_tokens or 0)
        if owner.message_id != message_id or owner.is_sidechain != thread.is_sidechain:
            return thread  # A copy of an earlier round, in a resumed session or a sub-agent's.
        if row.uuid is not None and row.uuid in owner.line_ids:
            return owner  # The copy has reached the original's end, and carries on from there.
        thread = owner
        thread.line_ids.add(row.uuid)
        at_ms = timestamp_ms(source, row.timestamp)
        thread.timeline.last_output_ms = at_ms
        for block in message.blocks:
            thread.output_bytes += len(block.text) + len(block.thinking) + len(block.input)
            if block.type == "tool_use":
                thread.timeline.add_call(block.id, block.name, at_ms)
        round_.input_tokens = message.usage.prompt_tokens
        round_.after_compaction |= any(
            i.type == "compaction" for i in message.usage.iterations or ()
        )
        thread.is_exact |= message.stop_reason is not None
        return thread


def _add_input(source: Source, timeline: Timeline, row: _Row, message: _Message) -> None:
    at_ms = timestamp_ms(source, row.timestamp)
    results = [block for block in message.blocks if block.type == "tool_result"]
    for result in results:
        timeline.add_result(result.tool_use_id, at_ms)
    if not results:
        timeline.add_message(at_ms, is_persons=not (row.is_meta or row.is_compact_summary))


def _close_response(source: Source, thread: _Thread) -> None:
    """A response with no stop reason was logged with a placeholder for its output count."""
    if not thread.is_exact:
        round_ = thread.timeline.rounds[-1]
        round_.output_tokens = max(round_.output_tokens, thread.output_bytes // BYTES_PER_TOKEN)
        thread.is_exact = True
        source.note("Output counts estimated from the text's length")

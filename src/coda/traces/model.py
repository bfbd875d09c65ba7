"""A session is one conversation, as a list of rounds. They hold numbers and tool names, no text."""

import re
import sys
from enum import StrEnum
from itertools import accumulate, pairwise

import msgspec

from coda.wire import MAX_TOOL_NAME_CHARS

SYSTEM_PREFIX_TOKENS = 15_000
"""The prefix that all sessions share: about the size of Claude Code's system prompt and tools."""

_TOOL_NAME = re.compile(rf"[\w.:/-]{{1,{MAX_TOOL_NAME_CHARS}}}", re.ASCII)


class Trigger(StrEnum):
    """What made the agent send a round."""

    USER_MESSAGE = "user_message"
    TOOL_RESULT = "tool_result"


class ToolCall(msgspec.Struct, gc=False):
    name: str
    ms: float | None = None
    """The time until the tool's result, or None if none came."""


class Round(msgspec.Struct, gc=False):
    """One request and its response."""

    input_tokens: int
    """The whole prompt."""
    output_tokens: int
    tools: tuple[ToolCall, ...] | None = None
    """Empty when the session next waits for a person; None when the trace does not say."""
    gap_ms: float | None = None
    """From this response's end to the next request."""
    after_compaction: bool = False
    """The agent has just replaced its history with a summary."""
    trigger: Trigger | None = None
    sent_at_ms: float | None = None
    """When the request was sent, in milliseconds since 1970."""
    developer: int | None = None
    """Who sent it, as a number that means nothing outside the trace."""

    @property
    def tool_names(self) -> tuple[str, ...] | None:
        return None if self.tools is None else tuple(call.name for call in self.tools)


Session = list[Round]


def tool_name(name: str) -> str:
    """A name that is safe to print and to share. An MCP tool's would reveal a private server's."""
    if name.startswith("mcp__"):
        return "mcp"
    return sys.intern(name) if _TOOL_NAME.fullmatch(name) else "other"


def task_numbers(session: Session) -> list[int]:
    """For each round, which of the session's tasks it belongs to, from 0.

    A task is what an agent does between two messages of a person. It ends with a round that calls
    no tool, or when the person interrupts. Where a trace names neither tools nor triggers, each
    round is a task.
    """

    def starts_task(previous: Round, current: Round) -> bool:
        if previous.tools is None:
            return current.trigger is not Trigger.TOOL_RESULT
        return not previous.tools or current.trigger is Trigger.USER_MESSAGE

    starts = (starts_task(*pair) for pair in pairwise(session))
    return list(accumulate(starts, initial=0))[: len(session)]


def reusable_tokens(previous: Round, current: Round) -> int:
    """How much of a prompt the session's last round left in a perfect cache."""
    if current.after_compaction:
        return min(SYSTEM_PREFIX_TOKENS, previous.input_tokens, current.input_tokens)
    return min(previous.input_tokens + previous.output_tokens, current.input_tokens)

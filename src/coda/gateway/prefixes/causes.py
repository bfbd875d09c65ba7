"""The causes of a lost prefix, and what to do about each."""

from enum import StrEnum
from typing import NamedTuple


class Cause(StrEnum):
    SYSTEM = "system"
    TOOLS = "tools"
    MESSAGE = "message"
    OPTIONS = "options"
    OPENING = "opening"
    COMPACTION = "compaction"
    TEMPLATE = "template"
    EVICTED = "evicted"
    MOVED = "moved"
    RESTARTED = "restarted"


class Advice(NamedTuple):
    title: str
    remedy: str


_ADVICE = {
    Cause.SYSTEM: Advice(
        "The system prompt changed",
        "Keep the time, counters and other changing text out of the system prompt, or send them "
        "in the newest message. More memory does not help.",
    ),
    Cause.TOOLS: Advice(
        "The tools changed",
        "Offer the same tools in the same order on every round. Start MCP servers before the "
        "session, and use the settings from /connect.",
    ),
    Cause.MESSAGE: Advice(
        "An earlier message changed",
        "Have the client only append to its history. If it must trim old tool results, it should "
        "trim many at once, and seldom. A user who rewinds a session also causes this.",
    ),
    Cause.OPTIONS: Advice(
        "An option that shapes the prompt changed",
        "Keep cache_salt, the reasoning effort and chat_template_kwargs the same within a session.",
    ),
    Cause.OPENING: Advice(
        "The client sends no session id, and its opening changed",
        "Keep the time and other changing text out of the system prompt and the first message. "
        "Send X-Session-ID too, or each round is routed as a new session. More memory does not "
        "help.",
    ),
    Cause.COMPACTION: Advice(
        "The client compacted its history",
        "This is expected now and then. If it is frequent, tell the client the model's whole "
        "context window, as the settings from /connect do.",
    ),
    Cause.TEMPLATE: Advice(
        "The chat template rendered earlier turns differently",
        "The worker's log at start-up, and `coda doctor`, name the setting that keeps them, such "
        "as preserve_thinking. More memory does not help.",
    ),
    Cause.EVICTED: Advice(
        "Nothing changed, but the KV had been evicted",
        "Enlarge --dram or --disk-size, or add workers.",
    ),
    Cause.MOVED: Advice(
        "The session moved to a worker that cannot reach its KV",
        "Sessions move when their worker is overloaded, drained or down. Add workers, give each "
        "host a DRAM tier, and turn on --remote-kv. If it is on, the link was too slow to pay, or "
        "the old worker was down.",
    ),
    Cause.RESTARTED: Advice(
        "The worker had restarted or left service",
        "Find out why from its log. With --disk, KV outlasts a restart.",
    ),
}


def advice(cause: str, message: int | None = None) -> Advice:
    """A history that a later release wrote may hold a cause that this one does not know."""
    if cause not in _ADVICE:
        return Advice(cause, "")
    found = _ADVICE[Cause(cause)]
    if cause == Cause.MESSAGE and message:
        return found._replace(title=f"Message {message} changed")
    return found

"""Keeps an instruction that arrives later in a conversation at the place where it was given.

Many chat templates allow one system message, in first place. vLLM then either refuses a later one
or moves it to the top, which changes the start of the prompt and so loses all cached KV.
"""

import re
from collections.abc import Collection

from coda.gateway.adapt.conversation import (
    TOOL_OUTPUTS,
    Conversation,
    Json,
    has_tool_results,
    kind_of,
    objects_in,
    text_of,
)
from coda.gateway.request.identity import CLAUDE_ATTRIBUTION
from coda.gateway.request.protocols import Protocol

_ROLES = ("system", "developer")
_TOOL_CHANGES = ("tool_addition", "tool_removal")
_WANTS_USER = re.compile(r"(?!\d+ validation error).{0,100}\buser\b", re.IGNORECASE)
_NO_QUESTION = "[There is no message from the user here. Go on as instructed.]"


def roles_at_risk(conversation: Conversation) -> set[str]:
    """The roles that the template must keep in place for the request to need no change."""
    opening, rest = _split(conversation)
    later = {message["role"] for message in rest if _is_instruction(message)}
    if any(message["role"] == "developer" for message in opening):
        # Without that role in the template, vLLM merges all instructions into the first.
        return later and later | {"developer"}
    if conversation.protocol is not Protocol.MESSAGES:
        num_first = len(opening) + bool(conversation.request.get("instructions"))
        later |= {"system"} if num_first > 1 else set()
    return later


def keep_in_place(conversation: Conversation, kept_roles: Collection[str]) -> bool:
    """Turn each later instruction that the template would not keep into a marked piece of text."""
    opening, rest = _split(conversation)
    has_changed = False
    if any(message["role"] == "developer" for message in opening):
        kept_roles = kept_roles if "developer" in kept_roles else ()
    elif "system" not in kept_roles and conversation.protocol is not Protocol.MESSAGES:
        has_changed = _merge(conversation, opening)
    kept: list[Json] = []
    tool_changes: list[Json] = []
    waiting: list[str] = []  # Instructions that followed the model's turn.
    for message in rest:
        if _is_instruction(message) and message["role"] not in kept_roles:
            has_changed = True
            content = message.get("content")
            if changes := [part for part in objects_in(content) if kind_of(part) in _TOOL_CHANGES]:
                tool_changes.append({"role": "system", "content": changes})
            if text := _text_of(content):
                waiting.append(f"<system-reminder>\n{text}\n</system-reminder>")
                if kept and (_is_tool_result(kept[-1]) or kept[-1].get("role") == "user"):
                    conversation.append_text(kept[-1], waiting.pop())
            continue
        if waiting:
            text = "\n\n".join(waiting)
            if _is_tool_result(message):  # Nothing may come between a call and its result.
                conversation.append_text(message, text)
            elif message.get("role") == "user":
                conversation.prepend_text(message, text)
            else:
                kept.append({"role": "user", "content": text})
            waiting.clear()
        kept.append(message)
    if waiting:
        kept.append({"role": "user", "content": "\n\n".join(waiting)})
    # vLLM applies changes of tools wherever they stand, and renders nothing in their place.
    conversation.messages[:] = [*opening, *kept, *tool_changes]
    return has_changed


def add_user(conversation: Conversation, refusals: list[str]) -> bool:
    """Some templates refuse a conversation without a user, as after a client has cut its start."""
    opening, rest = _split(conversation)
    has_user = any(m.get("role") == "user" and not _is_tool_result(m) for m in rest)
    if has_user or not (opening or rest) or not any(map(_WANTS_USER.match, refusals)):
        return False
    conversation.messages[:] = [*opening, {"role": "user", "content": _NO_QUESTION}, *rest]
    return True


def _is_instruction(message: Json) -> bool:
    return message.get("role") in _ROLES and kind_of(message) in ("", "message")


def _is_tool_result(message: Json) -> bool:
    is_output = message.get("role") == "tool" or kind_of(message) in TOOL_OUTPUTS
    return is_output or has_tool_results(message)


def _split(conversation: Conversation) -> tuple[list[Json], list[Json]]:
    """The instructions that open the conversation, and all other messages."""
    messages = conversation.messages
    if conversation.request.get("previous_response_id"):
        return [], messages[:]
    opening: list[Json] = []
    rest: list[Json] = []
    for index, message in enumerate(messages):
        if _is_instruction(message):
            opening.append(message)
        elif kind_of(message) == "additional_tools":  # vLLM takes these out of the conversation.
            rest.append(message)
        else:
            return opening, rest + messages[index:]
    return opening, rest


def _merge(conversation: Conversation, opening: list[Json]) -> bool:
    """Make one of several opening instructions, as vLLM does if one of them is a developer's."""
    request = conversation.request
    first = request.get("instructions") if conversation.protocol is Protocol.RESPONSES else None
    texts = ([text_of(first)] if first else []) + [_text_of(m.get("content")) for m in opening]
    if len(texts) < 2:
        return False
    merged = "\n\n".join(filter(None, texts))
    if first:
        request["instructions"], opening[:] = merged, []
    else:
        opening[:] = [opening[0] | {"content": merged}]
    return True


def _text_of(content: object) -> str:
    texts = [content] if isinstance(content, str) else [text_of([p]) for p in objects_in(content)]
    return "\n".join(text for text in texts if text and not text.startswith(CLAUDE_ATTRIBUTION))

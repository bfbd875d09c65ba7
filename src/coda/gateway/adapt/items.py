"""Shows the model as text those items of a conversation whose type or shape vLLM does not know.

They come from a session that began with another provider, from a client that is newer than vLLM,
or from a tool whose output the client passes on unchecked.
"""

from coda.gateway.adapt.conversation import (
    TOOL_OUTPUTS,
    Conversation,
    Json,
    as_json,
    content_field,
    describe,
    kind_of,
    objects_in,
)
from coda.gateway.adapt.media import FILES, MODALITY_OF
from coda.gateway.request.protocols import Protocol

_KNOWN_ITEMS = {
    *TOOL_OUTPUTS,
    *("", "message", "reasoning", "additional_tools", "function_call", "custom_tool_call"),
    *("tool_search_call", "tool_search_output"),
}
_KNOWN_PARTS = {
    *MODALITY_OF,
    *FILES,
    *("", "text", "input_text", "output_text", "refusal", "reasoning_text", "thinking"),
    *("redacted_thinking", "tool_use", "tool_addition", "tool_removal"),
    # Whoever sends these knows that the server is vLLM, and needs its error.
    *("image_embeds", "audio_embeds", "video_embeds", "prompt_embeds"),
}
# Files are left to `media.py`, so that turning that adaptation off lets them pass.
_KEPT_IN_RESULTS = {"text", "image", "tool_reference", *FILES}


def show_dropped(conversation: Conversation) -> bool:
    """What vLLM does not refuse properly.

    In a tool's result in the Messages API, it drops unknown parts without an error. In the
    Responses API, it fails with HTTP 500 on a model's refusal.
    """
    has_changed = False
    for holder, part in conversation.unusual_parts:
        if kind_of(holder) == "tool_result" and kind_of(part) not in _KEPT_IN_RESULTS:
            conversation.substitute(holder, part, describe(part))
            has_changed = True
        elif conversation.protocol is Protocol.RESPONSES and kind_of(part) == "refusal":
            part.update(type="output_text", text=part.pop("refusal", ""), annotations=[])
            has_changed = True
    return has_changed


def show_refused(conversation: Conversation) -> bool:
    has_changed = conversation.had_lone_surrogates
    for index, item in enumerate(conversation.messages):
        kind = kind_of(item)
        if kind == "reasoning":
            has_changed |= _mend_reasoning(item)
        elif kind in TOOL_OUTPUTS or item.get("role") == "tool":
            has_changed |= _mend_result(item)
        elif conversation.protocol is Protocol.RESPONSES and kind not in _KNOWN_ITEMS:
            role = "assistant" if kind.endswith("_call") else "user"
            conversation.messages[index] = {"role": role, "content": describe(item)}
            has_changed = True
        for part in objects_in(item.get("content")):
            if kind_of(part) == "tool_result" and part.get("content") is not None:
                has_changed |= _mend_result(part)
    for holder, part in conversation.unusual_parts:
        if kind_of(part) == "tool_reference":  # Few templates can show one.
            text = f"[The tool {part.get('tool_name') or part.get('name')} can now be called.]"
        elif kind_of(part) not in _KNOWN_PARTS:
            text = describe(part)
        else:
            continue
        conversation.substitute(holder, part, text)
        has_changed = True
    return has_changed


def _mend_reasoning(item: Json) -> bool:
    has_changed = bool(item.pop("encrypted_content", None))  # Only its writer can read it.
    for part in objects_in(item.get("content")):
        if kind_of(part) == "text":
            part["type"], has_changed = "reasoning_text", True
    return has_changed


def _mend_result(result: Json) -> bool:
    """A tool's result that is neither text nor a list of parts is shown as JSON."""
    content = result.get(field := content_field(result))
    is_parts = isinstance(content, list) and all(isinstance(part, dict) for part in content)
    if is_parts or isinstance(content, str):
        return False
    result[field] = "" if content is None else as_json(content)
    return True

"""Shows the model as text those items of a conversation whose type vLLM does not know.

They come from a session that began with another provider, or from a client that is newer than vLLM.
"""

from coda.gateway.adapt.conversation import TOOL_OUTPUTS, Conversation, describe, kind_of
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
    """In a tool's result in the Messages API, vLLM drops unknown parts without an error."""
    has_changed = False
    for holder, part in list(conversation.parts()):
        if kind_of(holder) == "tool_result" and kind_of(part) not in _KEPT_IN_RESULTS:
            conversation.substitute(holder, part, describe(part))
            has_changed = True
    return has_changed


def show_refused(conversation: Conversation) -> bool:
    has_changed = False
    for index, item in enumerate(conversation.messages):
        kind = kind_of(item)
        if kind == "reasoning" and item.get("encrypted_content"):
            del item["encrypted_content"]  # Only the provider that wrote it can read it.
            has_changed = True
        elif conversation.protocol is Protocol.RESPONSES and kind not in _KNOWN_ITEMS:
            role = "assistant" if kind.endswith("_call") else "user"
            conversation.messages[index] = {"role": role, "content": describe(item)}
            has_changed = True
    for holder, part in list(conversation.parts()):
        if kind_of(part) == "tool_reference":  # Few templates can show one.
            text = f"[The tool {part.get('tool_name') or part.get('name')} can now be called.]"
        elif kind_of(part) not in _KNOWN_PARTS:
            text = describe(part)
        else:
            continue
        conversation.substitute(holder, part, text)
        has_changed = True
    return has_changed

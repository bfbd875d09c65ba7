"""Offers tools to the model in the forms that vLLM takes."""

from coda.gateway.adapt.conversation import Conversation, Json, as_json, kind_of, objects_in
from coda.gateway.request.protocols import Protocol

_DEFAULT_NAMESPACE = "functions"
"""A call that names no namespace means this one, so its tools can be taken out of it."""
# vLLM accepts these types. Of those that a server would run, it shows the model none.
_ACCEPTED = {
    Protocol.COMPLETIONS: ("", "function"),
    Protocol.MESSAGES: ("", "custom"),
    Protocol.RESPONSES: (
        *("function", "custom", "namespace", "tool_search", "mcp", "code_interpreter"),
        *("web_search", "web_search_preview", "file_search", "image_generation"),
        *("local_shell", "shell", "apply_patch", "computer", "computer_use_preview"),
    ),
}


def _schema(required: list[str], **properties: Json) -> Json:
    return {"type": "object", "properties": properties, "required": required}


_TEXT = {"type": "string"}
# The client runs these tools of Anthropic's, and sends no schema because Claude knows them.
_SCHEMALESS = {
    "bash_": {
        "description": "Runs a command in a bash shell that lasts between calls.",
        "input_schema": _schema([], command=_TEXT, restart={"type": "boolean"}),
    },
    "text_editor_": {
        "description": "Views, creates and edits text files.",
        "input_schema": _schema(
            ["command", "path"],
            command={"type": "string", "enum": ["view", "create", "str_replace", "insert"]},
            path=_TEXT,
            view_range={"type": "array", "items": {"type": "integer"}},
            file_text=_TEXT,
            old_str=_TEXT,
            new_str=_TEXT,
            insert_line={"type": "integer"},
            insert_text=_TEXT,
        ),
    },
}


def show_custom(conversation: Conversation) -> bool:
    """vLLM refuses a custom tool that has a grammar, and hides one that is in a namespace."""
    has_changed = False
    for holder in (conversation.request, *(m for m in conversation.messages if "tools" in m)):
        for namespace in list(objects_in(holder.get("tools"))):
            if kind_of(namespace) == "namespace" and namespace.get("name") == _DEFAULT_NAMESPACE:
                members = list(objects_in(namespace.get("tools")))
                if custom := [tool for tool in members if kind_of(tool) == "custom"]:
                    namespace["tools"] = [tool for tool in members if kind_of(tool) != "custom"]
                    holder["tools"] += custom
                    has_changed = True
        for tool in objects_in(holder.get("tools")):
            if kind_of(tool) == "custom" and kind_of(tool.get("format")) == "grammar":
                tool["description"] = _description(tool)
                del tool["format"]
                has_changed = True
    return has_changed


def replace_refused(conversation: Conversation) -> bool:
    """Make a function of each tool that the client runs, and withhold those that nothing runs."""
    request, protocol = conversation.request, conversation.protocol
    tools, has_changed = list(objects_in(request.get("tools"))), False
    for tool in tools:
        if protocol is Protocol.MESSAGES:
            for prefix, definition in _SCHEMALESS.items():
                if kind_of(tool).startswith(prefix):
                    tool.update(definition, type="custom")
                    has_changed = True
            if kind_of(tool) in _ACCEPTED[protocol] and tool.get("input_schema") is None:
                tool["input_schema"], has_changed = _schema([]), True
        elif protocol is Protocol.COMPLETIONS and (custom := _take_custom(tool)):
            about = {
                "description": _description(custom),
                "parameters": _schema(["input"], input=_TEXT),
            }
            tool["function"] |= about
            has_changed = True
    if protocol is Protocol.COMPLETIONS:
        has_changed |= bool(_take_custom(request.get("tool_choice")))
        for message in conversation.messages:
            for call in objects_in(message.get("tool_calls")):
                if custom := _take_custom(call):
                    call["function"]["arguments"] = as_json({"input": custom.get("input")})
                    has_changed = True
    usable = [tool for tool in tools if kind_of(tool) in _ACCEPTED[protocol]]
    # A request for nothing but a web search must fail, or the model would make the results up.
    if 0 < len(usable) < len(tools):
        request["tools"], has_changed = usable, True
    return has_changed


def _description(tool: Json) -> str:
    description, form = str(tool.get("description") or ""), tool.get("format")
    if not isinstance(form, dict) or kind_of(form) != "grammar":
        return description
    grammar = inner if isinstance(inner := form.get("grammar"), dict) else form
    rule = (
        f"The input must match this {grammar.get('syntax')} grammar:\n{grammar.get('definition')}"
    )
    return f"{description}\n\n{rule}".lstrip()


def _take_custom(value: object) -> Json | None:
    """Make Chat Completions' custom tool, choice or call a function. Returns its former fields."""
    if not isinstance(value, dict) or not isinstance(custom := value.get("custom"), dict):
        return None
    del value["custom"]
    value.update(type="function", function={"name": custom.get("name")})
    return custom

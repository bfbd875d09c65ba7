"""The same conversation in each of the three APIs."""

import base64
import json

from tests.gateway.answers import CHAT, MESSAGES, RESPONSES

DATA = base64.b64encode(bytes(range(256)) * 4).decode()
SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}}}


class Dialect:
    """Each method but `request` and `text` returns a list of messages."""

    def __init__(self, path):
        self.path = path

    def request(self, *turns, **extra):
        messages = [message for turn in turns for message in turn]
        read = {"name": "read", "description": "Reads a file."}
        if self.path == MESSAGES:
            tools = [read | {"input_schema": SCHEMA}]
            body = {"system": "Be brief.", "messages": messages, "max_tokens": 16}
        elif self.path == RESPONSES:
            tools = [{"type": "function", "parameters": SCHEMA, **read}]
            body = {"instructions": "Be brief.", "input": messages}
        else:
            tools = [{"type": "function", "function": read | {"parameters": SCHEMA}}]
            body = {"messages": [*self.say("system", "Be brief."), *messages]}
        return {"model": "mock", **body, "tools": tools + extra.pop("more_tools", []), **extra}

    def text(self, text):
        return {"type": "input_text" if self.path == RESPONSES else "text", "text": text}

    def say(self, role, content):
        return [{"role": role, "content": content}]

    def call(self, id_):
        """The model reasons, and calls the tool."""
        thought, arguments = f"I will read {id_}.", {"path": id_}
        if self.path == MESSAGES:
            use = {"type": "tool_use", "id": id_, "name": "read", "input": arguments}
            return self.say("assistant", [{"type": "thinking", "thinking": thought}, use])
        function = {"name": "read", "arguments": json.dumps(arguments)}
        if self.path == RESPONSES:
            reasoning = {
                "type": "reasoning",
                "content": [{"type": "reasoning_text", "text": thought}],
            }
            return [reasoning, {"type": "function_call", "call_id": id_, **function}]
        calls = [{"id": id_, "type": "function", "function": function}]
        return [{"role": "assistant", "reasoning": thought, "tool_calls": calls}]

    def result(self, id_, content):
        if self.path == MESSAGES:
            return self.say(
                "user", [{"type": "tool_result", "tool_use_id": id_, "content": content}]
            )
        if self.path == RESPONSES:
            return [{"type": "function_call_output", "call_id": id_, "output": content}]
        return [{"role": "tool", "tool_call_id": id_, "content": content}]

    def tool_round(self, id_, content="Some lines."):
        return self.call(id_) + self.result(id_, content)

    def part(self, kind, data=DATA):
        """An `image`, `audio`, `pdf` or `text file`."""
        media_type = {"image": "image/png", "audio": "audio/wav", "pdf": "application/pdf"}.get(
            kind, "text/plain"
        )
        url = f"data:{media_type};base64,{data}"
        if self.path == MESSAGES:
            source = {"type": "base64", "media_type": media_type, "data": data}
            return {"type": kind if kind in ("image", "audio") else "document", "source": source}
        if kind == "audio":
            return {"type": "input_audio", "input_audio": {"data": data, "format": "wav"}}
        if kind == "image" and self.path == CHAT:
            return {"type": "image_url", "image_url": {"url": url}}
        if kind == "image":
            return {"type": "input_image", "image_url": url, "detail": "auto"}
        file = {"filename": "report", "file_data": url}
        return (
            {"type": "file", "file": file} if self.path == CHAT else {"type": "input_file", **file}
        )


def extends(later, earlier):
    return later.tokens[: len(earlier.tokens)] == earlier.tokens


async def accepted(rig, path, body, **options):
    """The request as the worker took it in the end."""
    response = await rig.post(path, body, **options)
    text = await response.text()
    assert response.status == 200 and "response.failed" not in text, text
    return rig.workers[0].seen[-1]

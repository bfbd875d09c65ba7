"""A model's turn, written the way vLLM writes it in each protocol."""

import json
import uuid
from dataclasses import dataclass, field

CHAT, MESSAGES, RESPONSES = "/v1/chat/completions", "/v1/messages", "/v1/responses"
COMPLETIONS = "/v1/completions"
APIS = (CHAT, MESSAGES, RESPONSES)
DONE = b"data: [DONE]\n\n"


def event(data, named=True):
    name = f"event: {data['type']}\n" if named else ""
    return f"{name}data: {json.dumps(data, ensure_ascii=False, separators=(',', ':'))}\n\n".encode()


def documents(stream):
    lines = [line[6:] for line in stream.splitlines() if line.startswith(b"data: {")]
    return [json.loads(line) for line in lines]


def chat_chunk(delta, finish_reason=None, **extra):
    choice = {"index": 0, "delta": delta, "logprobs": None, "finish_reason": finish_reason}
    head = {"id": "chatcmpl-1", "object": "chat.completion.chunk", "created": 1, "model": "mock"}
    return event({**head, "choices": [choice], **extra}, named=False)


@dataclass
class Turn:
    text: str = "Done."
    tools: list[tuple[str, dict]] = field(default_factory=list)
    """On the Responses API, a name may be NAMESPACE.NAME, and a custom tool's input a string."""
    prompt_tokens: int = 0
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    reasoning: str = ""

    def whole(self, path):
        return {MESSAGES: self._message, RESPONSES: self._response}.get(path, self._chat)()

    def events(self, path):
        writers = {
            CHAT: self._chat_events,
            COMPLETIONS: self._completion_events,
            MESSAGES: self._message_events,
        }
        return list(writers.get(path, self._response_events)())

    def while_queued(self, path):
        """The events that vLLM's front end sends before the engine has begun on a request."""
        return self.events(path)[: 2 if path == RESPONSES else 0]

    def through_first_token(self, path):
        return self.events(path)[: {COMPLETIONS: 1, CHAT: 2, MESSAGES: 3, RESPONSES: 5}[path]]

    def _calls(self):
        return [(f"call_{self.id}_{i}", name, args) for i, (name, args) in enumerate(self.tools)]

    def _chat(self):
        calls = [
            {"id": id, "type": "function", "function": {"name": name, "arguments": json.dumps(a)}}
            for id, name, a in self._calls()
        ]
        message = {"role": "assistant", "content": self.text, "tool_calls": calls}
        message |= {"reasoning": self.reasoning} if self.reasoning else {}
        reason = "tool_calls" if calls else "stop"
        num_tokens = self.prompt_tokens
        return {
            "id": f"chatcmpl-{self.id}",
            "object": "chat.completion",
            "created": 1,
            "model": "mock",
            "choices": [{"index": 0, "message": message, "finish_reason": reason}],
            "usage": {
                "prompt_tokens": num_tokens,
                "completion_tokens": 1,
                "total_tokens": num_tokens + 1,
            },
        }

    def _chat_events(self):
        whole = self._chat()
        choice = whole["choices"][0]
        yield chat_chunk({"role": "assistant", "content": ""})
        if self.reasoning:
            yield chat_chunk({"reasoning": self.reasoning})
        yield chat_chunk({"content": self.text, "tool_calls": []})
        for index, call in enumerate(choice["message"]["tool_calls"]):
            name, arguments = call["function"].values()
            opening = {**call, "index": index, "function": {"name": name, "arguments": ""}}
            yield chat_chunk({"tool_calls": [opening]})
            yield chat_chunk(
                {"tool_calls": [{"index": index, "function": {"arguments": arguments}}]}
            )
        yield chat_chunk({}, choice["finish_reason"], usage=whole["usage"])
        yield DONE

    def _completion_events(self):
        head = {"id": "cmpl-1", "object": "text_completion", "created": 1, "model": "mock"}
        yield event({**head, "choices": [{"index": 0, "text": self.text}]}, named=False)
        last = {"choices": [{"index": 0, "text": "", "finish_reason": "stop"}]}
        yield event({**head, **last, "usage": self._chat()["usage"]}, named=False)
        yield DONE

    def _message(self):
        uses = [{"type": "tool_use", "id": i, "name": n, "input": a} for i, n, a in self._calls()]
        thought = {"type": "thinking", "thinking": self.reasoning, "signature": self.id}
        return {
            "id": f"msg_{self.id}",
            "type": "message",
            "role": "assistant",
            "model": "mock",
            "content": [thought] * bool(self.reasoning)
            + [{"type": "text", "text": self.text}, *uses],
            "stop_reason": "tool_use" if uses else "end_turn",
            "usage": {"input_tokens": self.prompt_tokens, "output_tokens": 1},
        }

    def _message_events(self):
        whole = self._message()
        opening = {**whole, "content": [], "stop_reason": None}
        opening["usage"] = whole["usage"] | {"output_tokens": 0}
        yield event({"type": "message_start", "message": opening})
        for index, block in enumerate(whole["content"]):
            if block["type"] == "text":
                empty, delta = {**block, "text": ""}, {"type": "text_delta", "text": block["text"]}
            elif block["type"] == "thinking":
                empty = {**block, "thinking": ""}
                delta = {"type": "thinking_delta", "thinking": block["thinking"]}
            else:
                empty = {**block, "input": {}}
                delta = {"type": "input_json_delta", "partial_json": json.dumps(block["input"])}
            yield event({"type": "content_block_start", "index": index, "content_block": empty})
            yield event({"type": "content_block_delta", "index": index, "delta": delta})
            yield event({"type": "content_block_stop", "index": index})
        delta = {"stop_reason": whole["stop_reason"]}
        yield event({"type": "message_delta", "delta": delta, "usage": whole["usage"]})
        yield event({"type": "message_stop"})

    def _response(self):
        text = {"type": "output_text", "text": self.text, "annotations": []}
        output = [
            {"type": "message", "id": f"msg_{self.id}", "role": "assistant", "content": [text]}
        ]
        if self.reasoning:
            thought = [{"type": "reasoning_text", "text": self.reasoning}]
            item = {"type": "reasoning", "id": f"rs_{self.id}", "summary": [], "content": thought}
            output.insert(0, item)
        for id, path, arguments in self._calls():
            namespace, _, name = path.rpartition(".")
            call = {"type": "function_call", "id": f"fc_{id}", "call_id": id, "name": name}
            call |= {"namespace": namespace} if namespace else {}
            if isinstance(arguments, str):
                output.append({**call, "type": "custom_tool_call", "input": arguments})
            else:
                output.append({**call, "arguments": json.dumps(arguments)})
        num_tokens = self.prompt_tokens
        return {
            "id": f"resp_{self.id}",
            "object": "response",
            "created_at": 1,
            "model": "mock",
            "status": "completed",
            "output": output,
            "usage": {
                "input_tokens": num_tokens,
                "output_tokens": 1,
                "total_tokens": num_tokens + 1,
            },
        }

    def _response_events(self):
        whole = self._response()
        opening = {**whole, "status": "in_progress", "output": [], "usage": None}
        yield event({"type": "response.created", "response": opening})
        yield event({"type": "response.in_progress", "response": opening})
        for index, item in enumerate(whole["output"]):
            place = {"output_index": index, "item_id": item["id"], "content_index": 0}
            empty = item | {"content": []} if "content" in item else item
            yield event(
                {"type": "response.output_item.added", "output_index": index, "item": empty}
            )
            for part in item["content"] if item["type"] == "message" else ():
                blank, text = part | {"text": ""}, {"delta": part["text"], "logprobs": []}
                yield event({"type": "response.content_part.added", **place, "part": blank})
                yield event({"type": "response.output_text.delta", **place, **text})
            yield event({"type": "response.output_item.done", "output_index": index, "item": item})
        yield event({"type": "response.completed", "response": whole})

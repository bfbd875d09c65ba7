"""Checks whether a chat template lets each round reuse the KV of the round before it.

A made-up session is rendered round by round, as a client's requests would be. No model runs, so
its output is taken to be what the template writes for that turn while the turn is the last one.
"""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import product, takewhile
from typing import Any, NamedTuple, Protocol

from coda.wire import TemplateVerdict

KNOWN_SWITCHES = ("preserve_thinking", "clear_thinking", "drop_thinking")
"""Tried before the template's own, because some models are rendered by code with no template."""
MAX_SWITCHES = 24
_CLOSING_TOKENS = 4
"""A conversation's last turn may be closed otherwise than an earlier one. No KV depends on it."""
_TIME_OF_DAY = re.compile(r"strftime_now\([^)]*%[HIMSXTRcrsf]")

_INSTRUCTIONS, _QUESTION, _REASONING = "You fix programs", "Why does it fail", "I should look"
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "read_file",
            "description": "Reads a file.",
            "parameters": {
                "type": "object",
                "properties": {"path": {"type": "string", "description": "Its path."}},
                "required": ["path"],
            },
        },
    }
]
Message = dict[str, Any]


class Template(Protocol):
    source: str
    """Empty for a model that is rendered by code."""
    switches: Sequence[str]
    """The variables that the template reads and that a request can set."""
    defaults: Mapping[str, Any]
    """From `--default-chat-template-kwargs`."""
    parses_reasoning: bool

    async def render(
        self, messages: list[Message], switches: Mapping[str, bool], *, is_prompt: bool
    ) -> list[int]:
        """A prompt ends by opening the model's turn. Raises `ValueError` for a refusal."""

    def decode(self, ids: Sequence[int]) -> str: ...


class _Losses(NamedTuple):
    """What is computed again after a tool's result, and after the user's next message."""

    after_tool: str
    after_user: str


async def check(template: Template) -> TemplateVerdict:
    try:
        if _QUESTION not in template.decode(await template.render(_opening(), {}, is_prompt=True)):
            return TemplateVerdict(detail="The tokenizer cannot write the check's English text.")
        losses = await _replay(template, {})
    except ValueError as refusal:
        return TemplateVerdict(detail=f"It cannot render a tool round: {str(refusal)[:200]}")
    if _TIME_OF_DAY.search(template.source):
        return TemplateVerdict(
            False,
            "It writes the time of day into the prompt, so all that follows is computed again "
            "whenever that changes. Give --chat-template a copy without strftime_now.",
        )
    if not any(losses):
        return TemplateVerdict(True, "Each round extends the last prompt and its output.")
    sentences = [
        f"After each tool call, {losses.after_tool} is computed again."
        if losses.after_tool
        else "A tool round extends the last prompt and its output."
    ]
    if losses.after_user:
        sentences.append(f"When the user writes again, {losses.after_user} is computed again.")
    return TemplateVerdict(False, " ".join([*sentences, await _remedy(template, losses)]))


async def _remedy(template: Template, losses: _Losses) -> str:
    """A switch counts only if it leaves the first prompt alone: turning reasoning off does not."""
    first_prompt = await template.render(_opening(), {}, is_prompt=True)
    names = list(dict.fromkeys((*KNOWN_SWITCHES, *template.switches)))[:MAX_SWITCHES]
    remedy = "No switch of the template prevents it; only another --chat-template can."
    for name, value in product(names, (True, False)):
        switches = {name: value}
        with suppress(ValueError):
            if await template.render(_opening(), switches, is_prompt=True) != first_prompt:
                continue
            left = await _replay(template, switches)
            flag = (
                f"--default-chat-template-kwargs '{json.dumps({**template.defaults, **switches})}'"
            )
            if not any(left):
                return f"{flag} keeps it."
            if losses.after_tool and not left.after_tool:
                remedy = f"{flag} keeps it after tool calls."
    return remedy


async def _replay(template: Template, switches: Mapping[str, bool]) -> _Losses:
    """Two tool calls, an answer, and a second question."""
    messages, latest_input, losses = _opening(), _QUESTION, []
    prompt = await template.render(messages, switches, is_prompt=True)
    reasons = await _reasons(template, switches, prompt)
    for number in (1, 2, 3):
        turn, reply, said = _exchange(number, reasons)
        ended = await _ended(template, [*messages, turn], switches)
        messages = [*messages, turn, reply]
        following = await template.render(messages, switches, is_prompt=True)
        pairs = zip(prompt, following, strict=False)
        kept = [token for token, _ in takewhile(lambda pair: pair[0] == pair[1], pairs)]
        if len(kept) < len(prompt):
            losses.append(_extent(template.decode(kept), latest_input))
        elif following[: len(ended)] != ended or not all(
            words in template.decode(following[len(prompt) :]) for words in said
        ):
            losses.append("the model's last output")
        else:
            losses.append("")
        prompt, latest_input = following, reply["content"]
    return _Losses(losses[1] or losses[0], losses[2])


def _extent(kept: str, latest_input: str) -> str:
    if latest_input in kept:
        return "the model's last output"
    if _INSTRUCTIONS in kept:
        return "everything since the user's previous message"
    return "the whole context"


async def _reasons(template: Template, switches: Mapping[str, bool], prompt: list[int]) -> bool:
    """Whether the model's output would begin with reasoning."""
    turn = _exchange(1, reasons=True)[0]
    text = template.decode(await _ended(template, [*_opening(), turn], switches))
    if _REASONING in text:
        return text.startswith(template.decode(prompt))
    given = {**template.defaults, **switches}
    is_off = False in (given.get("enable_thinking"), given.get("thinking"))
    return template.parses_reasoning and not is_off


async def _ended(
    template: Template, messages: list[Message], switches: Mapping[str, bool]
) -> list[int]:
    """The prompt and the output. Empty if a conversation may not end with the model's turn."""
    with suppress(ValueError):
        return (await template.render(messages, switches, is_prompt=False))[:-_CLOSING_TOKENS]
    return []


def _opening() -> list[Message]:
    return [{"role": "system", "content": _INSTRUCTIONS}, {"role": "user", "content": _QUESTION}]


def _exchange(number: int, reasons: bool) -> tuple[Message, Message, list[str]]:
    """The model's turn, the reply to it, and the turn's words that a later prompt must hold."""
    turn: Message = {"role": "assistant", "content": ""}
    said = [f"{_REASONING} at part {number}"] if reasons else []
    turn |= {"reasoning": said[0]} if reasons else {}
    if number == 3:
        turn["content"] = "A name is misspelt"
        return turn, {"role": "user", "content": "Then mend it"}, [*said, turn["content"]]
    call_id, path = f"call{number:05}", f"part{number}"  # Mistral wants nine letters or digits.
    function = {"name": "read_file", "arguments": json.dumps({"path": path})}
    turn["tool_calls"] = [{"id": call_id, "type": "function", "function": function}]
    result = {"role": "tool", "tool_call_id": call_id, "content": f"The text of file {number}"}
    return turn, result, [*said, path]

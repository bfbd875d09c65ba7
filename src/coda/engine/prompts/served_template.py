"""The chat template as this server renders it, with its flags, for the check in `template.py`."""

import re
from collections.abc import Mapping, Sequence
from copy import deepcopy
from typing import Any

from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.renderers.hf import HfRenderer, resolve_chat_template, resolve_chat_template_kwargs

from coda.engine.prompts.template import TOOLS, Message

_NO_SWITCH = re.compile(r"messages|raise_exception|strftime_now|\w+_token")


class ServedTemplate:
    def __init__(self, online: Any) -> None:
        """`online` is the API server's `OnlineRenderer`."""
        self._online, self._tokenizer = online, online.renderer.get_tokenizer()
        self.defaults: Mapping[str, Any] = online.default_chat_template_kwargs
        self.parses_reasoning = bool(online.parser and online.parser.reasoning_parser_cls)
        self.source = ""
        self.switches: Sequence[str] = ()
        if isinstance(online.renderer, HfRenderer):
            given, config = online.chat_template, online.model_config
            self.source = resolve_chat_template(self._tokenizer, given, TOOLS, model_config=config)
            self.source = self.source or ""
            variables = self._accepted_by(self.source) - self._accepted_by("")
            self.switches = sorted(name for name in variables if not _NO_SWITCH.fullmatch(name))

    async def render(
        self, messages: list[Message], switches: Mapping[str, bool], *, is_prompt: bool
    ) -> list[int]:
        request = ChatCompletionRequest(
            messages=deepcopy(messages),
            tools=TOOLS,
            tool_choice="auto" if self._online.enable_auto_tools else "none",
            max_completion_tokens=1,
            add_generation_prompt=is_prompt,
            chat_template_kwargs=dict(switches),
        )
        try:
            rendered = await self._online.render_chat(request)
        except Exception as error:  # Each kind of renderer refuses with an error of its own.
            raise ValueError(str(error)) from None
        if not isinstance(rendered, tuple):
            raise ValueError(rendered.error.message)
        return list(rendered[1][0]["prompt_token_ids"])

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._tokenizer.decode(list(ids), skip_special_tokens=False))

    def _accepted_by(self, source: str) -> set[str]:
        words = dict.fromkeys(re.findall(r"\w+", self.source))
        return set(resolve_chat_template_kwargs(self._tokenizer, source, words, False))

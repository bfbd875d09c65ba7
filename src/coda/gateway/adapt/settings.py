"""Gives way on settings that a client chose for its maker's model, and that the worker refused.

Only a setting that the refusal names is touched, because the others may shape the prompt.
"""

import re

from coda.gateway.adapt.conversation import Conversation, kind_of

_OUTPUT_CAPS = ("max_tokens", "max_completion_tokens", "max_output_tokens")
_CAP_OVER_WINDOW = re.compile(r"max_\w+=\d+ cannot be greater than max_model_len=(\d{1,9})")
_THINKING_BUDGET = re.compile(r"thinking_token_budget|thinking\.budget_tokens must be less")
# From a template or a renderer. A value that the API itself lacks stays the client's error.
_EFFORT = re.compile(r"(?!\d+ validation error).{0,100}(reasoning|thinking)[ _]effort", re.I)


def give_way(conversation: Conversation, refusals: list[str]) -> bool:
    request, has_changed = conversation.request, False
    for refusal in refusals:
        if match := _CAP_OVER_WINDOW.match(refusal):
            for name in _OUTPUT_CAPS:
                if isinstance(cap := request.get(name), int) and cap > int(match[1]):
                    request[name], has_changed = int(match[1]), True
        elif _THINKING_BUDGET.search(refusal):
            if kind_of(request.get("thinking")) == "enabled":
                has_changed |= _remove(request, "thinking")
        elif _EFFORT.match(refusal):
            has_changed |= _remove(request, "reasoning_effort")
            has_changed |= _remove(request.get("reasoning"), "effort")
            has_changed |= _remove(request.get("output_config"), "effort")
    return has_changed


def _remove(holder: object, name: str) -> bool:
    return isinstance(holder, dict) and holder.pop(name, None) is not None

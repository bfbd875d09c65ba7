"""Reports a prompt that is too long in the form that makes each agent compact its conversation."""

import re
from collections import OrderedDict
from collections.abc import Mapping

import msgspec

from coda.gateway.request.identity import codex_request_kind, codex_thread
from coda.gateway.request.protocols import CONTEXT_OVERFLOW, ApiError, Protocol

ANY_WINDOW = 10_000_000
"""A number of tokens that fills any model's window."""
_MAX_REMEMBERED = 10_000
# vLLM words it differently at each place that checks a length, and from release to release.
_TOO_LONG = re.compile(
    r"maximum (context|model) length|exceeds the (max_model_len|context window)"
    r"|model's context length|prompt is too long",
    re.IGNORECASE,
)
_UNDERSTOOD = re.compile(r"maximum context length is \d+ tokens|prompt is too long", re.IGNORECASE)
_QUOTES_THE_REQUEST = re.compile(r"\d+ validation error")
_MODELS_TURN = re.compile(rb'"role"\s*:\s*"assistant"|"type"\s*:\s*"\w+_call"')


def is_overflow(error: ApiError) -> bool:
    if error.code == CONTEXT_OVERFLOW:
        return True
    is_refusal = error.status in (400, 413, 422) and not _QUOTES_THE_REQUEST.match(error.message)
    return is_refusal and bool(_TOO_LONG.search(error.message))


def has_history(body: bytes | bytearray) -> bool:
    """Whether the model has spoken, without which a compaction has nothing to shorten."""
    return bool(_MODELS_TURN.search(body))


def restate(error: ApiError) -> ApiError:
    """OpenAI's clients look at the error's code, and Anthropic's at its words."""
    message = error.message
    if not (error.code or _UNDERSTOOD.search(message)):
        message = f"The prompt is too long. {message}"
    return ApiError(400, message, code=CONTEXT_OVERFLOW)


class OverflowStreams:
    """Codex takes an HTTP 400 as final, and notices an overflow only inside a stream."""

    def __init__(self) -> None:
        self._told: OrderedDict[int, None] = OrderedDict()

    def events(
        self,
        error: ApiError,
        request_id: str,
        user_id: str,
        headers: Mapping[str, str],
        window: int,
    ) -> bytes:
        """`window` is the model's, or 0 if it is unknown or a compaction cannot help."""
        response = {"id": f"resp_{request_id}", "object": "response", "output": []}
        created = _event("response.created", response | {"status": "in_progress"})
        if not (window and self._can_compact(user_id, headers)):
            return created + Protocol.RESPONSES.error_event(error, f"resp_{request_id}")
        # On that error Codex would end the user's turn. It compacts within a turn only after an
        # answer that reports a full window and leaves the turn open.
        usage = {"input_tokens": window, "output_tokens": 0, "total_tokens": window}
        ending = {"status": "completed", "end_turn": False, "usage": usage}
        return created + _event("response.completed", response | ending)

    def _can_compact(self, user_id: str, headers: Mapping[str, str]) -> bool:
        """False where Codex would send the same request again, or compact without end."""
        if codex_request_kind(headers) != "turn":
            return False
        # The window's id changes with each compaction.
        key = hash((user_id, codex_thread(headers), headers.get("x-codex-window-id")))
        if key in self._told:
            return False
        self._told[key] = None
        if len(self._told) > _MAX_REMEMBERED:
            self._told.popitem(last=False)
        return True


def _event(name: str, response: Mapping[str, object]) -> bytes:
    data = msgspec.json.encode({"type": name, "response": response})
    return b"event: %b\ndata: %b\n\n" % (name.encode(), data)

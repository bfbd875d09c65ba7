"""The three API families, and how each expects an error and a heartbeat."""

import math
import re
from dataclasses import dataclass
from enum import Enum

import msgspec

SSE_COMMENT = b": ping\n\n"
SSE_PING = b'event: ping\ndata: {"type": "ping"}\n\n'
RETRY_AFTER_S = 5
MAX_RETRY_AFTER_S = 60
"""Claude Code gives up if it is told to wait longer."""
CONTEXT_OVERFLOW = "context_length_exceeded"
BUDGET_SPENT = "insufficient_quota"
"""The code of the one 429 that waiting a moment does not mend."""
OWN_FAILURE = "The gateway failed. See its log."
MAX_ERROR_BYTES = 64 * 1024
"""A worker's error can quote the whole request. A longer one is cut."""

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}
# Inside a stream, errors have one of these types or codes in place of an HTTP status.
_STATUS_OF_NAME = {
    "invalid_request_error": 400,
    "invalid_prompt": 400,
    CONTEXT_OVERFLOW: 400,
    "rate_limit_exceeded": 429,
    "RateLimitError": 429,
    "Too Many Requests": 429,
    "ServiceUnavailableError": 503,
    **{name: status for status, name in _ERROR_TYPES.items()},
}


class ApiError(Exception):
    """An answer of the gateway's own, to be sent in the shape of the protocol that was called."""

    def __init__(
        self,
        status: int,
        message: str,
        *,
        code: str | None = None,
        retry_after_s: float = RETRY_AFTER_S,
    ) -> None:
        super().__init__(message)
        self.status, self.message, self.code = status, message, code
        self.retry_after_s = math.ceil(min(max(retry_after_s, 1), MAX_RETRY_AFTER_S))
        """How long the client should wait, if the status is 429 or 503."""

    @property
    def type(self) -> str:
        if self.code == BUDGET_SPENT:
            return BUDGET_SPENT
        default = "invalid_request_error" if self.status < 500 else "api_error"
        return _ERROR_TYPES.get(self.status, default)

    @property
    def note(self) -> str:
        """The message, if it is safe to keep. One that blames the request might quote it."""
        return self.message if self.status == 429 or self.status >= 500 else ""

    def body_for(self, protocol: "Protocol") -> bytes:
        return protocol.error_body(self)


class UserLimitError(ApiError):
    """A 429 at a limit of the user's own. It says nothing about the state of the service."""

    def __init__(self, message: str, code: str) -> None:
        super().__init__(429, message, code=code)


class _Detail(msgspec.Struct):
    message: str
    type: object = None
    code: object = None


class _ErrorBody(msgspec.Struct):
    type: object = None
    code: object = None
    response: "_ErrorBody | None" = None
    error: _Detail | str | None = None
    message: object = None
    detail: object = None


class Protocol(Enum):
    COMPLETIONS = "completions"
    """Chat completions as well."""
    RESPONSES = "responses"
    MESSAGES = "messages"

    @property
    def heartbeat(self) -> bytes:
        # Claude Code and Codex time out if they get only comments. Clients of the completions APIs
        # would parse any event as a chunk of the answer.
        return SSE_COMMENT if self is Protocol.COMPLETIONS else SSE_PING

    def error_body(self, error: ApiError) -> bytes:
        detail = {"type": error.type, "message": error.message}
        if self is Protocol.MESSAGES:
            return msgspec.json.encode({"type": "error", "error": detail})
        return msgspec.json.encode({"error": {**detail, "param": None, "code": error.code}})

    def error_event(self, error: ApiError, response_id: str | None = None) -> bytes:
        """The final event of a stream that has failed."""
        # An event has no status or headers, so clients read from its words whether to retry.
        # OpenCode looks for these phrases, and Codex takes its delay from the first.
        if error.status in (429, 503):
            error = _with_advice(error, f"Try again in {error.retry_after_s}s.")
        elif error.status >= 500 or error.status == 408:
            error = _with_advice(error, "Retry your request.")
        if self is Protocol.COMPLETIONS:
            return b"data: %b\n\ndata: [DONE]\n\n" % self.error_body(error)
        if self is Protocol.MESSAGES:
            return b"event: error\ndata: %b\n\n" % self.error_body(error)
        # Codex gives up on `invalid_prompt`, and retries the other two.
        if error.status == 429:
            code = "rate_limit_exceeded"
        elif error.status >= 500 or error.status == 408:
            code = "server_error"
        else:
            code = error.code or "invalid_prompt"
        response = {
            "id": response_id or "",
            "object": "response",
            "status": "failed",
            "output": [],
            "error": {"code": code, "message": error.message},
        }
        event = {"type": "response.failed", "response": response}
        return b"event: response.failed\ndata: %b\n\n" % msgspec.json.encode(event)


def _with_advice(error: ApiError, advice: str) -> ApiError:
    message = error.message.removesuffix(" Retry shortly.").rstrip(". ")
    return ApiError(error.status, f"{message}. {advice}", code=error.code)


class WorkerError(ApiError):
    """An error that a worker has sent."""

    def __init__(self, status: int, body: bytes, retry_after: bytes = b"") -> None:
        parsed = _parse_error(body)
        if isinstance(parsed.error, _Detail):
            message = parsed.error.message
        else:
            said = parsed.error or parsed.message or parsed.detail
            message = str(said or f"The worker answered HTTP {status}.")
        wait_s = float(retry_after) if retry_after.isdigit() else RETRY_AFTER_S
        super().__init__(status, message[:MAX_ERROR_BYTES], retry_after_s=wait_s)
        if isinstance(parsed.error, _Detail) and parsed.error.code == CONTEXT_OVERFLOW:
            self.code = CONTEXT_OVERFLOW
        self._body, self._parsed = body, parsed
        if len(body) > MAX_ERROR_BYTES:
            self._body, self._parsed = b"", _ErrorBody()

    @property
    def note(self) -> str:
        return "The worker answered with an error."

    @classmethod
    def within_answer(cls, data: bytes) -> "WorkerError":
        """From an error event. One that does not blame the request is the worker's own failure."""
        parsed = _parse_error(data)
        detail = parsed.error if isinstance(parsed.error, _Detail) else parsed
        code = detail.code
        if isinstance(code, int) and 400 <= code < 600:
            return cls(code, data)
        status = _STATUS_OF_NAME.get(str(code)) or _STATUS_OF_NAME.get(str(detail.type), 500)
        refusal = cls(status, data)
        refusal.code = code if isinstance(code, str) and status < 500 else None
        return refusal

    def body_for(self, protocol: Protocol) -> bytes:
        """The worker's own bytes, where they have the protocol's shape already."""
        has_shape = isinstance(self._parsed.error, _Detail) and (
            protocol is not Protocol.MESSAGES or self._parsed.type == "error"
        )
        return self._body if has_shape else protocol.error_body(self)


def _parse_error(body: bytes) -> _ErrorBody:
    try:
        parsed = msgspec.json.decode(body, type=_ErrorBody)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return _ErrorBody()
    return parsed.response or parsed


@dataclass(frozen=True, slots=True)
class Endpoint:
    name: str
    """The label in metrics."""
    method: str
    protocol: Protocol
    generates: bool = False
    """Whether a request is work for the engine, and so belongs to a session."""


ENDPOINTS = {
    "/v1/chat/completions": Endpoint("chat", "POST", Protocol.COMPLETIONS, generates=True),
    "/v1/completions": Endpoint("completions", "POST", Protocol.COMPLETIONS, generates=True),
    "/v1/responses": Endpoint("responses", "POST", Protocol.RESPONSES, generates=True),
    "/v1/messages": Endpoint("messages", "POST", Protocol.MESSAGES, generates=True),
    "/v1/messages/count_tokens": Endpoint("count_tokens", "POST", Protocol.MESSAGES),
    "/v1/models": Endpoint("models", "GET", Protocol.COMPLETIONS),
}
_RETRIEVE_RESPONSE = Endpoint("stored_response", "GET", Protocol.RESPONSES)
_CANCEL_RESPONSE = Endpoint("stored_response", "POST", Protocol.RESPONSES)
_STORED_RESPONSE_PATH = re.compile(r"/v1/responses/([\w-]+)(/cancel)?", re.ASCII)
# Routes of the makers' APIs that vLLM lacks, and what a client can do instead.
_UNSERVED = {
    "/v1/responses/compact": (
        "Compaction on the server is not supported. Have the client summarise the conversation "
        "through /v1/responses, as Codex does with the settings from /connect."
    ),
    "/v1/responses/input_tokens": (
        "Counting a response's input tokens is not supported. Use /v1/messages/count_tokens, "
        "or the usage in an answer."
    ),
}


def stored_response_endpoint(method: str, path: str) -> Endpoint | None:
    if path in _UNSERVED or not (match := _STORED_RESPONSE_PATH.fullmatch(path)):
        return None
    if match[2]:
        return _CANCEL_RESPONSE
    # What is posted to another name than a response's id is a route that we do not know.
    return _RETRIEVE_RESPONSE if method == "GET" or match[1].startswith("resp_") else None


def no_such_route(path: str) -> ApiError:
    if path in _UNSERVED:
        return ApiError(404, _UNSERVED[path])
    for meant in (path.removeprefix("/v1"), f"/v1{path}"):
        if meant in ENDPOINTS:
            return ApiError(404, f"No such route. Correct the client's base URL to call {meant}.")
    return ApiError(404, f"No such route. The routes are {', '.join(ENDPOINTS)}.")

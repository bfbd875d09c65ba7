"""Talking to an OpenAI-compatible server."""

import asyncio
import io
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass
from typing import Any

import aiohttp
import msgspec
from yarl import URL

from coda import wire
from coda.bench import counters
from coda.bench.metrics import Record
from coda.bench.workload import Step
from coda.errors import UserError

RETRY_PAUSES_S = (0.5, 1.0)
"""As in the official OpenAI and Anthropic clients. `Retry-After` overrides them."""
MAX_RETRY_AFTER_S = 60
RETRIED_STATUSES = frozenset({408, 429, 502, 503, 504, 529})
MAX_EVENT_BYTES = 2**27
"""It is large because vLLM's first event repeats the prompt's token ids."""
LOOKUP_TIMEOUT = aiohttp.ClientTimeout(total=10)

_VLLM_FIELDS = {"ignore_eos": True, "return_token_ids": True}


class Model(msgspec.Struct):
    id: str
    max_model_len: int | None = None


class _Models(msgspec.Struct):
    data: list[Model]


class _Choice(msgspec.Struct, gc=False):
    text: str | None = None
    token_ids: list[int] | None = None
    finish_reason: str | None = None


class _PromptDetails(msgspec.Struct):
    cached_tokens: int | None = None


class _Usage(msgspec.Struct):
    completion_tokens: int | None = None
    prompt_tokens_details: _PromptDetails | None = None


class _Event(msgspec.Struct, gc=False):
    """Decoding skips the fields not named here, the echoed prompt among them."""

    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: Any = None


_decode_event = msgspec.json.Decoder(_Event).decode


@dataclass
class RequestError(Exception):
    cause: str
    status: int | None = None
    retry_after_s: float | None = None
    is_transient: bool = False


def base_url(text: str) -> URL:
    """The server's root, from `host:port`, or from a URL with or without `/v1`."""
    try:
        url = URL(text if "://" in text else f"http://{text}")
        if url.scheme in ("http", "https") and url.host and url.port:
            path = url.path.rstrip("/").removesuffix("/completions").removesuffix("/chat")
            return url.with_path(path.removesuffix("/v1"))
    except ValueError:
        pass
    raise UserError(f"{text!r} is not a server's URL. Write it like http://127.0.0.1:8000.")


class Client:
    """Streams completions from one server. Create and close it inside a running event loop."""

    def __init__(self, url: str, api_key: str | None) -> None:
        self._url = base_url(url)
        self.address = str(self._url.with_user(None))
        if api_key and not (api_key.isascii() and api_key.isprintable()):
            raise UserError("The API key holds a line break or a non-ASCII character. Check it.")
        if api_key and self._url.user:
            raise UserError("Give either --api-key or a user name in the URL, not both.")
        self._http = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            timeout=aiohttp.ClientTimeout(total=None),
            cookie_jar=aiohttp.DummyCookieJar(),
            headers={"Authorization": f"Bearer {api_key}"} if api_key else None,
        )
        self._extras = _VLLM_FIELDS

    async def aclose(self) -> None:
        await self._http.close()

    async def find_model(self, name: str | None) -> Model:
        """The named model, or else the first that the server lists."""
        try:
            async with self._http.get(self._url / "v1/models", timeout=LOOKUP_TIMEOUT) as response:
                status, body = response.status, await response.read()
        except (aiohttp.ClientError, TimeoutError) as error:
            raise UserError(
                f"Cannot reach {self.address}: {_describe(error)}. "
                "Start a server (coda serve), or correct --url."
            ) from None
        if status in (401, 403):
            raise UserError(f"{self.address} answered HTTP {status}. Give its key with --api-key.")
        try:
            models = msgspec.json.decode(body, type=_Models).data
        except (msgspec.DecodeError, UnicodeDecodeError):
            models = []
        if name is not None:
            # Servers also accept names that they do not list; the first request will tell.
            return next((model for model in models if model.id == name), Model(name))
        if not models:
            raise UserError(
                f"{self.address}/v1/models lists no model (HTTP {status}). "
                "Check --url and that the server is ready, or name the model with --model."
            )
        return models[0]

    async def read_counters(self) -> counters.Counters | None:
        """vLLM's counters since its start, or None if they cannot be read."""
        try:
            async with self._http.get(self._url / "metrics", timeout=LOOKUP_TIMEOUT) as response:
                return counters.parse(await response.text()) if response.ok else None
        except (aiohttp.ClientError, TimeoutError, ValueError):
            return None

    async def complete(
        self,
        model: str,
        session: str,
        prompt: Sequence[int],
        step: Step,
        record: Record,
        clock: Callable[[], float],
    ) -> list[int]:
        """Streams one round into `record`. Returns the output's ids, if the server gave them."""
        headers = {"Content-Type": "application/json", wire.SESSION_HEADER: session}
        if step.service_class != wire.INTERACTIVE:
            headers[wire.CLASS_HEADER] = step.service_class
        if step.tools is not None:
            headers[wire.TOOLS_HEADER] = msgspec.json.encode(step.tools[: wire.MAX_TOOLS]).decode()
        request = {
            "model": model,
            "prompt": prompt,
            "max_tokens": step.output_tokens,
            "temperature": 0,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        extras = self._extras
        pauses_s = list(RETRY_PAUSES_S)
        while True:
            try:
                token_ids = await self._attempt(request | extras, headers, record, clock)
            except RequestError as error:
                accepted = {key: value for key, value in extras.items() if key not in error.cause}
                if error.status in (400, 422) and accepted != extras:
                    extras = accepted
                elif error.is_transient and pauses_s and not record.output_tokens:
                    pause_s = pauses_s.pop(0)
                    await asyncio.sleep(error.retry_after_s or pause_s)
                else:
                    raise
            else:
                self._extras = extras
                return token_ids

    async def _attempt(
        self,
        request: dict[str, Any],
        headers: dict[str, str],
        record: Record,
        clock: Callable[[], float],
    ) -> list[int]:
        # As a stream: aiohttp warns about a large body given as bytes.
        body = aiohttp.BytesIOPayload(io.BytesIO(msgspec.json.encode(request)))
        try:
            async with self._http.post(
                self._url / "v1/completions", data=body, headers=headers
            ) as response:
                if response.status != 200:
                    raise await _refusal(response)
                return await _read_stream(response, record, clock)
        except (aiohttp.ClientError, OSError) as error:
            raise RequestError(_describe(error), is_transient=True) from None
        except (msgspec.DecodeError, UnicodeDecodeError):
            raise RequestError("the stream holds an event that is not a completion") from None


async def _read_stream(
    response: aiohttp.ClientResponse, record: Record, clock: Callable[[], float]
) -> list[int]:
    token_ids: list[int] = []
    usage = _Usage()
    is_whole = False
    async for data in _event_data(response.content):
        if data == b"[DONE]":
            is_whole = True
            continue
        event = _decode_event(data)
        if event.error is not None:
            raise RequestError(f"error in the stream: {_message(event.error)}")
        usage = event.usage or usage
        for choice in event.choices or ():
            if choice.token_ids:
                token_ids += choice.token_ids
                record.add_tokens(clock(), len(choice.token_ids))
            elif choice.text and not token_ids:
                record.add_tokens(clock(), 1)
            if choice.finish_reason in ("abort", "error"):
                raise RequestError(f"the server ended the request ({choice.finish_reason})")
            is_whole |= choice.finish_reason is not None
    if not record.output_tokens:
        raise RequestError("the response streamed no token")
    if not is_whole:
        raise RequestError("the stream was cut off")
    if usage.completion_tokens and not token_ids:
        record.correct_count(usage.completion_tokens)
    if usage.prompt_tokens_details:
        record.cached_tokens = usage.prompt_tokens_details.cached_tokens
    return token_ids


async def _event_data(stream: aiohttp.StreamReader) -> AsyncIterator[bytes | bytearray]:
    """Each `data:` line. aiohttp's own line reader costs more, and refuses an echoed prompt."""
    pending = bytearray()
    async for chunk in stream.iter_any():
        pending += chunk
        if b"\n" in chunk:
            *lines, pending = pending.split(b"\n")
            for line in lines:
                if line.startswith(b"data:") and (data := line[5:].strip()):
                    yield data
        elif len(pending) > MAX_EVENT_BYTES:
            raise RequestError(f"an event is longer than {MAX_EVENT_BYTES >> 20} MiB")


async def _refusal(response: aiohttp.ClientResponse) -> RequestError:
    body = await response.content.read(2**16)
    try:
        message = _message(msgspec.json.decode(body))
    except (msgspec.DecodeError, UnicodeDecodeError):
        message = _message(response.reason)
    retry_after = response.headers.get("Retry-After", "")
    return RequestError(
        f"HTTP {response.status}: {message}",
        response.status,
        min(float(retry_after), MAX_RETRY_AFTER_S) if retry_after.isdecimal() else None,
        is_transient=response.status in RETRIED_STATUSES,
    )


def _message(error: object) -> str:
    """A server's error as one short, printable line."""
    while isinstance(error, dict) and (inner := error.get("error") or error.get("message")):
        error = inner
    return "".join(c if c.isprintable() else " " for c in str(error)[:200])


def _describe(error: Exception) -> str:
    if isinstance(error, TimeoutError):
        return "no answer in time"
    if isinstance(error, aiohttp.ClientConnectorError):
        is_refused = isinstance(error.os_error, ConnectionRefusedError)
        return "connection refused" if is_refused else _message(error.os_error.strerror or error)
    if isinstance(error, aiohttp.ClientResponseError):
        return "the answer is not HTTP"
    return "the connection was lost"

"""Agents that call all three APIs, hang up and stall. They retry nothing."""

import asyncio
import json
import random
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

import aiohttp

from coda import wire
from testkit.tiny_model import VOCABULARY

MODEL = "tiny"
CHAT, MESSAGES, RESPONSES = "/v1/chat/completions", "/v1/messages", "/v1/responses"
HANG_S = 180
"""A request that has not ended by then has hung."""
MAX_CONTEXT_TOKENS = 800
NUM_SESSIONS = 32
"""Their KV is more than the GPU cache and DRAM hold, so that sessions come back from disk."""
_RETRYABLE = {"api_error", "overloaded_error", "rate_limit_error"}
_RETRYABLE |= {"server_error", "rate_limit_exceeded", 429, 500, 502, 503, 504, 529}


class Manner(StrEnum):
    PLAIN = "plain"
    HANGS_UP = "hangs up"
    STALLS_SENDING = "stalls while sending"
    STALLS_READING = "stalls while reading"


@dataclass
class Exchange:
    """One request, and what its client received."""

    path: str
    is_streamed: bool
    prompt: list[int]
    max_tokens: int
    manner: Manner = Manner.PLAIN
    delay_s: float = 0
    """How long the client stalls, or stays before it hangs up."""
    text: str = ""
    num_starts: int = 0
    num_ends: int = 0
    errors: list[dict[str, Any]] = field(default_factory=list)
    cut_by: str = ""
    """`client`, `timeout`, or the exception of a lost connection."""

    @property
    def answer(self) -> list[int]:
        return [int(word) for word in self.text.split("w")[1:]]

    @property
    def is_answered(self) -> bool:
        return self.num_ends > 0 and not (self.errors or self.cut_by)

    @property
    def has_retryable_error(self) -> bool:
        kinds = [{error.get("type"), error.get("code")} for error in self.errors]
        return bool(kinds) and all(kind & _RETRYABLE for kind in kinds) and not self.cut_by

    def body(self) -> bytes:
        messages = [{"role": "user", "content": " ".join(f"w{token}" for token in self.prompt)}]
        fields = {"messages": messages, "max_tokens": self.max_tokens}
        if self.path == RESPONSES:
            fields = {"input": messages, "max_output_tokens": self.max_tokens}
        common = {"model": MODEL, "temperature": 0, "stream": self.is_streamed}
        return json.dumps(fields | common).encode()

    def take_event(self, event: dict[str, Any]) -> None:
        kind = event.get("type", "")
        if error := event.get("error") or event.get("response", {}).get("error"):
            self.errors.append(error)
        elif kind in ("error", "response.failed"):
            self.errors.append(event)
        elif kind in ("message_start", "response.created"):
            self.num_starts += 1
        elif kind in ("message_stop", "response.completed", "response.incomplete"):
            self.num_ends += 1
        elif kind == "content_block_delta":
            self.text += event["delta"]["text"]
        elif kind == "response.output_text.delta":
            self.text += event["delta"]
        for choice in event.get("choices", ()):
            self.num_starts += bool(choice["delta"].get("role"))
            self.num_ends += choice.get("finish_reason") in ("length", "stop")
            self.text += choice["delta"].get("content") or ""

    def take_whole(self, body: dict[str, Any]) -> None:
        if self.path == CHAT:
            parts = [{"text": choice["message"]["content"]} for choice in body["choices"]]
        elif self.path == MESSAGES:
            parts = body["content"]
        else:
            parts = [part for item in body["output"] for part in item["content"]]
        self.text = "".join(part["text"] or "" for part in parts)
        self.num_starts = self.num_ends = 1


class Agents:
    def __init__(self, http: aiohttp.ClientSession, seed: int) -> None:
        self.exchanges: list[Exchange] = []
        self._http, self._rng = http, random.Random(f"agents {seed}")
        self._contexts: list[list[int]] = [[] for _ in range(NUM_SESSIONS)]

    async def work_until(self, is_over: asyncio.Event) -> None:
        manners = [Manner.PLAIN] * 12 + [Manner.HANGS_UP, *Manner]
        while not is_over.is_set():
            await self.play_round(self._rng.choice(manners), self._rng.randint(8, 48))
            await asyncio.sleep(self._rng.uniform(0, 3))

    async def play_round(self, manner: Manner, max_tokens: int) -> None:
        """A session's next request. The APIs and streaming take turns, so that each is used."""
        rng, turn = self._rng, len(self.exchanges)
        session = rng.randrange(NUM_SESSIONS)
        context = self._contexts[session]
        if len(context) > MAX_CONTEXT_TOKENS:
            context.clear()
        context += rng.choices(range(2, VOCABULARY), k=rng.randint(20, 60) if context else 300)
        path, is_streamed = (CHAT, MESSAGES, RESPONSES)[turn % 3], turn % 4 > 0
        delay_s = rng.uniform(0, 0.3 if manner is Manner.HANGS_UP else 12)
        exchange = Exchange(path, is_streamed, context.copy(), max_tokens, manner, delay_s)
        self.exchanges.append(exchange)
        try:
            async with asyncio.timeout(delay_s if manner is Manner.HANGS_UP else HANG_S):
                await self._send(exchange, f"chaos-{session}")
        except TimeoutError:
            exchange.cut_by = "client" if manner is Manner.HANGS_UP else "timeout"
        except aiohttp.ClientError as error:
            exchange.cut_by = repr(error)
        if exchange.is_answered and context == exchange.prompt:
            context += exchange.answer

    async def _send(self, exchange: Exchange, session: str) -> None:
        async def body() -> AsyncIterator[bytes]:
            yield (whole := exchange.body())[:100]
            await asyncio.sleep(exchange.delay_s * (exchange.manner is Manner.STALLS_SENDING))
            yield whole[100:]

        headers = {"Content-Type": "application/json", wire.SESSION_HEADER: session}
        async with self._http.post(exchange.path, data=body(), headers=headers) as response:
            await asyncio.sleep(exchange.delay_s * (exchange.manner is Manner.STALLS_READING))
            if response.status != 200:
                exchange.errors.append({"code": response.status, "message": await response.text()})
            elif exchange.is_streamed:
                async for line in response.content:
                    if line.startswith(b"data: {"):
                        exchange.take_event(json.loads(line[6:]))
            else:
                exchange.take_whole(await response.json())

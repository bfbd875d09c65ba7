"""A scripted worker with a prefix cache, which holds the tokens that real vLLM rendered."""

import json
from dataclasses import dataclass, field
from itertools import takewhile

from aiohttp import web

from coda import wire
from tests.gateway.answers import CHAT, MESSAGES, RESPONSES, Turn
from tests.gateway.rendering import RenderingWorker

BLOCK = 16
PREFILL_MS_PER_TOKEN = 2


def shared_tokens(one, other):
    """In whole blocks. The first entry of each is its salt."""
    pairs = takewhile(lambda pair: pair[0] == pair[1], zip(one, other, strict=False))
    return max(sum(1 for _ in pairs) - 1, 0) // BLOCK * BLOCK


@dataclass(eq=False)
class CachingWorker(RenderingWorker):
    """With a `snapshot`, it reports on each request as Coda's workers do, after the answer."""

    cache: list = field(default_factory=list)
    contexts: dict = field(default_factory=dict)
    reports_usage: bool = True

    def __post_init__(self):
        self.script = self._answer

    async def _answer(self, seen):
        tokens, path = [seen.json.get("cache_salt"), *seen.tokens], seen.request.path
        num_tokens = len(seen.tokens)
        seen.cached = cached = max((shared_tokens(tokens, held) for held in self.cache), default=0)
        self.cache.append(tokens)
        if self.snapshot is not None:
            last = self.contexts.get(seen.session)
            wait = wire.Wait(
                tag=seen.request.headers[wire.TAG_HEADER],
                spent_ms={"prefill": (num_tokens - cached) * PREFILL_MS_PER_TOKEN},
                prompt_tokens=num_tokens,
                reused_tokens={"gpu": cached},
                shared_tokens=last and shared_tokens(tokens, last),
                block_size=BLOCK,
            )
            self.snapshot["accounts"] = [*self.snapshot["accounts"][-3:], wire.Account(wait)]
            self.contexts[seen.session] = tokens
        answer = Turn(prompt_tokens=num_tokens).whole(path)
        if self.reports_usage:
            answer["usage"] |= {
                CHAT: {"prompt_tokens_details": {"cached_tokens": cached}},
                RESPONSES: {"input_tokens_details": {"cached_tokens": cached}},
                MESSAGES: {"input_tokens": num_tokens - cached, "cache_read_input_tokens": cached},
            }[path]
        return web.Response(text=json.dumps(answer), content_type="application/json")

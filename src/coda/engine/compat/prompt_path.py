"""The two places where Coda shortens a prompt's way to the scheduler."""

import asyncio
from collections import Counter
from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from typing import Any

from vllm.renderers.hf import BaseHfRenderer
from vllm.v1.core.kv_cache_utils import get_request_block_hasher
from vllm.v1.engine import core

from coda.engine.compat.patches import patch

_is_private = ContextVar("is_private", default=True)
"""Whether the prompt being rendered has a `cache_salt`, or comes by a way that does not say."""


def tokenizes_plainly(renderer: Any) -> bool:
    """Whether a prompt's ids are simply what the renderer's tokenizer returns for its text."""
    return type(renderer)._tokenize_prompt is BaseHfRenderer._tokenize_prompt


def tokenize_with(
    renderer: Any, encode: Callable[..., list[int] | None], num_prompts: Counter[str]
) -> None:
    """Have `encode` try each prompt first, unless the request asks for offsets or truncation.

    Relies on the server tokenizing through `_tokenize_text_prompt_async`, within a call of
    `render_chat_async` or `render_cmpl_async` that has the salt among its `prompt_extras`.
    """
    stock = renderer._tokenize_text_prompt_async

    async def tokenize(prompt: Any, params: Any) -> Any:
        ids = None
        if not params.return_token_offsets and params.truncate_prompt_tokens is None:
            options = {"add_special_tokens": params.add_special_tokens}
            job = partial(encode, prompt["prompt"], is_private=_is_private.get(), **options)
            ids = await asyncio.wrap_future(renderer._executor.submit(job))
        num_prompts["stock" if ids is None else "fast"] += 1
        if ids is None:
            return await stock(prompt, params)
        if params.max_input_tokens is not None:
            del ids[params.max_input_tokens + 1 :]  # vLLM's error then reads as it always does.
        return {**prompt, "prompt_token_ids": ids}, False

    patch(
        renderer,
        _tokenize_text_prompt_async=tokenize,
        render_chat_async=partial(_noting_salt, renderer.render_chat_async),
        render_cmpl_async=partial(_noting_salt, renderer.render_cmpl_async),
    )


async def _noting_salt(render: Any, *args: Any, **kwargs: Any) -> Any:
    before = _is_private.set(bool((kwargs.get("prompt_extras") or {}).get("cache_salt")))
    try:
        return await render(*args, **kwargs)
    finally:
        _is_private.reset(before)


def wrap_block_hasher(wrap: Callable[[Any, int, int], Any] | None) -> None:
    """`wrap` gets vLLM's hasher, the block size and the lookahead. None restores vLLM's own.

    Relies on `EngineCore` building its hasher after its scheduler, and on that hasher going on
    from the last of a request's `block_hashes`.
    """

    def build(block_size: int, hash_function: Any, num_lookahead_tokens: int = 0) -> Any:
        stock = get_request_block_hasher(block_size, hash_function, num_lookahead_tokens)
        return wrap(stock, block_size, num_lookahead_tokens) if wrap else stock

    patch(core, get_request_block_hasher=build)

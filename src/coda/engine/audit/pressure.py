"""A seeded load that makes the engine reuse GPU blocks as soon as they are free."""

import random
import time
from collections import deque
from dataclasses import dataclass, field
from itertools import count
from typing import Any

from vllm import LLMEngine, SamplingParams
from vllm.v1.request import Request

from coda.errors import UserError

VOCABULARY = range(300, 1000)
"""Ordinary tokens in every tokenizer."""
ROUNDS = 2
CONCURRENCY = 4
ABORT_SHARE = 0.2
STALL_S = 240

_request_ids = count()


@dataclass
class Outcome:
    requests: list[Request] = field(default_factory=list)
    """The scheduler's own objects, which know their tokens and block hashes."""
    answers: list[tuple[list[int], list[int]]] = field(default_factory=list)
    """The prompt and greedy output of each request that was not aborted."""
    num_aborted: int = 0


@dataclass
class _Round:
    prompt: list[int]
    number: int = 0
    abort_at_step: int | None = None


def scheduler_of(engine: LLMEngine) -> Any:
    return engine.engine_core.engine_core.scheduler


def submit(engine: LLMEngine, prompt: list[int], num_tokens: int, **fields: Any) -> Request:
    """Outputs name the request by its id up to the first dash, where vLLM adds a random part."""
    params = SamplingParams(temperature=0, max_tokens=num_tokens, ignore_eos=True, detokenize=False)
    engine.add_request(str(next(_request_ids)), {"prompt_token_ids": prompt, **fields}, params)
    return next(reversed(scheduler_of(engine).requests.values()))


def settle(engine: LLMEngine) -> None:
    """Step until every request and every transfer has ended."""
    deadline = time.monotonic() + STALL_S
    while engine.has_unfinished_requests() or scheduler_of(engine).has_requests():
        _check(deadline)
        engine.step()


def run(engine: LLMEngine, max_tokens: int, num_sessions: int, seed: object) -> Outcome:
    """Sessions that share an opening take turns, four at a time, and some rounds are aborted.

    No context passes `max_tokens`. Half of the rounds end just as they fill a chunk, so that their
    blocks are freed while its copy to DRAM is still owed.
    """
    rng, outcome = random.Random(repr(seed)), Outcome()
    chunk_tokens = scheduler_of(engine).coda.tiers.chunk_tokens

    def text(low: float, high: float) -> list[int]:
        return rng.choices(VOCABULARY, k=max(1, int(max_tokens * rng.uniform(low, high))))

    opening = text(0.1, 0.2)
    ready = deque(_Round(opening + text(0.2, 0.5)) for _ in range(num_sessions))
    running: dict[str, _Round] = {}
    deadline = time.monotonic() + STALL_S
    for step in count():
        while ready and len(running) < CONCURRENCY:
            round_ = ready.popleft()
            room = max_tokens - len(round_.prompt)
            num_tokens = rng.randint(1, max(1, min(64, max_tokens // 12, room)))
            # The last token of an answer has no KV.
            padding = -(len(round_.prompt) + num_tokens - 1) % chunk_tokens * rng.randint(0, 1)
            if padding + num_tokens < room:
                round_.prompt = round_.prompt + rng.choices(VOCABULARY, k=padding)
            request = submit(engine, round_.prompt, num_tokens)
            round_.abort_at_step = step + rng.randint(1, 8) if rng.random() < ABORT_SHARE else None
            running[request.request_id.partition("-")[0]] = round_
            outcome.requests.append(request)
        if not running:
            break
        for name in [name for name, round_ in running.items() if round_.abort_at_step == step]:
            engine.abort_request([name])
            ready.append(running.pop(name))  # As a client would, it tries again.
            outcome.num_aborted += 1
        _check(deadline)
        for output in _step(engine, rng):
            deadline = time.monotonic() + STALL_S
            if output.finished and (ended := running.pop(output.request_id, None)):
                answer = list(output.outputs[0].token_ids)
                outcome.answers.append((ended.prompt, answer))
                prompt = ended.prompt + answer + text(0.02, 0.1)
                if ended.number + 1 < ROUNDS and len(prompt) < max_tokens - 1:
                    ready.append(_Round(prompt, ended.number + 1))
    settle(engine)
    return outcome


def _step(engine: LLMEngine, rng: random.Random) -> list[Any]:
    """Mostly, the blocks that a step frees become the next to be evicted. Left to the order of
    eviction, a block is seldom reused while its copy is still owed.
    """
    pool = scheduler_of(engine).kv_cache_manager.block_pool
    before = [(b.block_id, b.block_hash) for b in pool.free_block_queue.get_all_free_blocks()]
    outputs: list[Any] = engine.step()
    if rng.random() < 0.75 and "reclaim" not in scheduler_of(engine).coda.without:
        free, idle = pool.free_block_queue.get_all_free_blocks(), set(before)
        pool.deprioritize_blocks([b for b in free if (b.block_id, b.block_hash) not in idle])
    return outputs


def _check(deadline: float) -> None:
    if time.monotonic() > deadline:
        raise UserError(f"The engine has produced nothing for {STALL_S} s.")

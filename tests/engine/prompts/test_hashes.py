"""Remembered block hashes are vLLM's own, so that stored KV is still found."""

import random

import pytest
from vllm import SamplingParams
from vllm.lora.request import LoRARequest
from vllm.utils.hashing import sha256
from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash
from vllm.v1.request import Request

from coda.engine.guard import Guard
from coda.engine.prompts import hashes
from coda.engine.prompts.hashes import RUN_TOKENS, RememberingHasher

pytestmark = pytest.mark.needs("prompts")


class Hashers:
    def __init__(self, block_size=16, lookahead=0):
        init_none_hash(sha256)
        self.num_hashed = 0
        self.stock = get_request_block_hasher(block_size, sha256, lookahead)
        counting = get_request_block_hasher(block_size, self._count, lookahead)
        self.ours = RememberingHasher(counting, block_size, lookahead)

    def _count(self, block):
        self.num_hashed += 1
        return sha256(block)

    def compare(self, tokens, **fields):
        """Returns how many blocks of the prompt were hashed anew."""
        self.num_hashed = 0
        ours, stock = (
            Request("r", tokens, SamplingParams(), None, block_hasher=hasher, **fields)
            for hasher in (self.ours, self.stock)
        )
        num_hashed = self.num_hashed
        for request in (ours, stock):
            request.append_output_token_ids(list(range(40)))
        assert ours.block_hashes == stock.block_hashes
        return num_hashed


@pytest.mark.parametrize(("block_size", "lookahead"), [(16, 0), (16, 1), (48, 3), (1056, 0)])
def test_prompts_that_grow_branch_and_shrink_get_vllms_hashes(block_size, lookahead, monkeypatch):
    monkeypatch.setattr(hashes, "MAX_TOKENS", 12 * RUN_TOKENS)
    rng, hashers, prompts = random.Random(0), Hashers(block_size, lookahead), [[1]]
    for _ in range(120):
        base = rng.choice(prompts[-4:])
        cut = rng.choice([len(base), len(base), rng.randrange(len(base)), RUN_TOKENS, 480])
        more = rng.choice([1, 2, 16, RUN_TOKENS, 700])
        prompts.append(base[:cut] + rng.choices(range(300, 303), k=more))
        adapter = rng.choice([None, None, None, LoRARequest("a", 1, "/a")])
        hashers.compare(prompts[-1], cache_salt=rng.choice([None, None, "s"]), lora_request=adapter)
    assert hashes.guard.is_sound


def test_a_round_hashes_only_its_new_tokens_and_nothing_of_another_salt():
    hashers, prompt = Hashers(), list(range(8 * RUN_TOKENS))
    assert hashers.compare(prompt, cache_salt="a") == len(prompt) // 16
    assert hashers.compare([*prompt, *range(32)], cache_salt="a") == 2
    assert hashers.compare(prompt, cache_salt="b") == hashers.compare(prompt) == len(prompt) // 16


def test_past_its_size_it_forgets_the_ends_of_the_oldest_prompts(monkeypatch):
    monkeypatch.setattr(hashes, "MAX_TOKENS", 6 * RUN_TOKENS)
    hashers, first = Hashers(), list(range(4 * RUN_TOKENS))
    hashers.compare(first)
    hashers.compare(first[::-1])
    assert hashers.compare(first) == 2 * RUN_TOKENS // 16


def test_after_a_failure_prompts_are_hashed_in_full(monkeypatch, coda_log):
    monkeypatch.setattr(hashes, "guard", Guard("It failed."))
    monkeypatch.setattr(hashes, "MAX_TOKENS", None)
    hashers, prompt = Hashers(), list(range(2 * RUN_TOKENS))
    hashers.compare(prompt)
    assert hashers.compare(prompt) == len(prompt) // 16
    assert coda_log() == ["It failed."]

"""The CPU's drafter verifies a draft only while it pays."""

import random
from types import SimpleNamespace

import numpy as np
import pytest

from coda.engine.cpu.draft_price import FIRST_GUESS, HIGHEST, DraftPrice
from coda.engine.cpu.drafter import Drafter
from coda.engine.drafts.scopes import Tags

CONFIG = SimpleNamespace(
    num_speculative_tokens=7, suffix_decoding_corpus_tokens=0, suffix_decoding_max_cached_requests=0
)


def decode(drafter, prompt, output):
    """Returns the drafts that were verified, and those that were accepted."""
    text, done, verified, accepted = np.int32(prompt + output), len(prompt), 0, 0
    drafter.add_request(0, SimpleNamespace())
    while done < len(text):
        drafts = drafter.propose(0, text[:done])
        pairs = enumerate(zip(drafts, text[done:], strict=False))
        right = next((i for i, (a, b) in pairs if a != b), min(len(drafts), len(text) - done))
        done, verified, accepted = done + right + 1, verified + len(drafts), accepted + right
    return verified, accepted


def test_drafts_stop_while_they_are_wrong_and_return_once_they_are_right():
    rng, drafter = random.Random(0), Drafter(CONFIG, Tags(1, 1000), cuts=True)
    noise = rng.choices(range(100), k=200), rng.choices(range(100), k=1000)
    assert decode(drafter, *noise)[0] < 40
    assert decode(Drafter(CONFIG, Tags(1, 1000), cuts=False), *noise)[0] > 5000
    source = rng.sample(range(1000), 400)
    assert decode(drafter, source, source)[1] > 330


def settled_price(price, step_ms, draft_ms):
    rng = random.Random(0)
    for _ in range(2000):
        rows, drafts, context = rng.randint(3, 5), rng.randint(0, 12), rng.randint(4000, 9000)
        time_ms = (step_ms + rows + context / 4000 + drafts * draft_ms) * rng.uniform(0.95, 1.05)
        time_ms *= 30 if rng.random() < 0.01 else 1  # Something else held the step up.
        sizes = {"num_rows": rows, "context_tokens": context, "num_drafts": drafts}
        price.observe(**sizes, num_gained=rows + drafts // 3, time_s=time_ms / 1e3)
    return price.least_chance


def test_the_price_of_a_draft_follows_its_share_of_the_step():
    price = DraftPrice()
    assert settled_price(price, step_ms=50, draft_ms=0.5) == 0.1
    assert settled_price(price, step_ms=3, draft_ms=1) == pytest.approx(0.4, abs=0.05)
    price = DraftPrice()
    assert settled_price(price, step_ms=0, draft_ms=50) == HIGHEST
    for _ in range(2000):  # With no drafts to measure, it comes down to try again.
        price.observe(num_rows=1, context_tokens=9, num_drafts=0, num_gained=1, time_s=0.1)
    assert price.least_chance == FIRST_GUESS

"""Sampling on the CPU platform, through the live engine and against PyTorch."""

import numpy as np
import pytest
import torch
from scipy.stats import chisquare
from transformers import AutoModelForCausalLM
from vllm import SamplingParams

from coda.engine.plugins import cpu_platform
from tests.engine.live import run, token_ids, tokens

pytestmark = pytest.mark.live
PROMPT = tokens(20, "sampling")


@pytest.fixture(scope="module")
def generate(start_engine, tiny_model):
    with start_engine(tiny_model, "--block-size=32", "--kv-cache-memory-bytes=32000000") as engine:

        def generate(*each, **common):
            params = [SamplingParams(**{"max_tokens": 12, **common, **own}) for own in each or [{}]]
            return run(engine, [PROMPT] * len(params), params)

        yield generate


@pytest.fixture(scope="module")
def logits(tiny_model):
    with torch.no_grad():
        model = AutoModelForCausalLM.from_pretrained(tiny_model)
        return model(torch.tensor([PROMPT])).logits[0].double()


@pytest.mark.parametrize(
    "params", [{"top_k": 5}, {"top_p": 0.6}, {"top_k": 8, "top_p": 0.8}, {"min_p": 0.1}]
)
def test_draws_follow_the_filtered_distribution(generate, logits, params):
    chances, ranked = (logits[-1] / 0.3).softmax(0).sort(descending=True)
    chances = chances[: params.get("top_k")]
    chances = chances[chances >= params.get("min_p", 0) * chances[0]]
    chances /= chances.sum()
    chances = chances[chances.cumsum(0) - chances < params.get("top_p", 1)]
    assert 1 < len(chances) < 40
    seeds = [{"seed": seed} for seed in range(600)]
    drawn = np.ravel(token_ids(generate(*seeds, max_tokens=1, temperature=0.3, **params)))
    counts = [(drawn == token).sum() for token in ranked[: len(chances)].tolist()]
    assert sum(counts) == 600
    assert chisquare(counts, 600 * chances / chances.sum()).pvalue > 1e-3


def test_a_seed_gives_the_same_text_in_any_batch(generate):
    [alone] = token_ids(generate(seed=-5))
    other, beside, unseeded = token_ids(generate({"seed": 6}, {"seed": -5}, {}))
    assert beside == alone
    assert alone not in (other, unseeded)
    assert len(set(alone)) > 8


@pytest.mark.parametrize("penalty", ["frequency_penalty", "presence_penalty", "repetition_penalty"])
def test_penalties_discourage_repeats(generate, penalty):
    few = {"temperature": 0, "allowed_token_ids": list(range(100, 130)), "max_tokens": 24}
    plain, penalised = token_ids(generate({}, {penalty: 2.0}, **few))
    assert set(plain + penalised) <= set(range(100, 130))
    assert len(set(penalised)) > len(set(plain))


def test_stops_end_the_text_but_not_before_min_tokens(generate):
    [greedy] = token_ids(generate(temperature=0))
    by_id, by_text, held_off = generate(
        {"stop_token_ids": [greedy[3]]},
        {"stop": [f"w{greedy[3]}"]},
        {"stop_token_ids": [greedy[3]], "min_tokens": 8},
        temperature=0,
    )
    assert token_ids([by_id, by_text]) == [greedy[:4], greedy[:4]]
    [longer] = token_ids([held_off])
    assert len(longer) >= 8 and longer[:3] == greedy[:3] and greedy[3] not in longer[:8]


def test_logit_bias_steers(generate):
    assert token_ids(generate(temperature=0, logit_bias={77: 100})) == [[77] * 12]


def test_logprobs_equal_transformers(generate, logits):
    [output] = generate(temperature=0, max_tokens=1, prompt_logprobs=0, logprobs=0)
    targets = PROMPT[1:] + token_ids([output])[0]
    found = [*output.prompt_logprobs[1:], *output.outputs[0].logprobs]
    assert [row[token].logprob for row, token in zip(found, targets, strict=True)] == pytest.approx(
        logits.log_softmax(1)[range(len(targets)), targets].tolist(), abs=1e-3
    )


def test_the_plugin_leaves_a_working_platform_alone(monkeypatch):
    from vllm.platforms import builtin_platform_plugins

    assert cpu_platform() == "coda.engine.cpu.platform.CodaCpuPlatform"
    monkeypatch.setitem(
        builtin_platform_plugins, "cuda", lambda: "vllm.platforms.cuda.CudaPlatform"
    )
    assert cpu_platform() is None

"""Run by test_backends.py, in a process of its own: one real engine, under each plan in turn."""

import random
from collections import Counter

import msgspec
import pytest
import torch
from transformers import AutoModelForCausalLM
from vllm import EngineArgs, LLMEngine, SamplingParams

from benchmarks import tiny_model
from coda.costs.attention import AttentionProfile
from coda.engine.attention.planner import steps_by_plan
from coda.engine.attention.profiler import profile_attention
from tests.engine.attention.profiles import always_splitting, configure

NEW_TOKENS = 12
_tokens = random.Random(0).choices(range(2, tiny_model.VOCABULARY), k=4000)
# In no order of length. Two share a prefix, and the longest takes several steps to prefill.
PROMPTS = [_tokens[:700], [7], _tokens[:2100], _tokens[3000:3127], _tokens[2200:2500], [9] * 33]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_model.write(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def engine(model):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "0")
        patch.setenv("VLLM_NO_USAGE_STATS", "1")
        args = EngineArgs(str(model), kv_cache_memory_bytes=32 << 20, max_num_batched_tokens=1024)
        if torch.cuda.is_available():
            pytest.skip("checks the CPU backend")
        yield LLMEngine.from_engine_args(args)


@pytest.fixture(scope="module")
def expected(model):
    reference = AutoModelForCausalLM.from_pretrained(model)
    options = {"do_sample": False, "max_new_tokens": NEW_TOKENS, "eos_token_id": None}
    return [reference.generate(torch.tensor([p]), **options)[0, len(p) :].tolist() for p in PROMPTS]


def restart_attention(worker):
    for groups in worker.model_runner.attn_groups:
        for group in groups:
            group.create_metadata_builders(worker.vllm_config, worker.device)


def generate(engine):
    params = SamplingParams(temperature=0, max_tokens=NEW_TOKENS, ignore_eos=True)
    for index, prompt in enumerate(PROMPTS):
        engine.add_request(str(index), {"prompt_token_ids": prompt}, params)
    done = {}
    while engine.has_unfinished_requests():
        done |= {int(out.request_id): list(out.outputs[0].token_ids) for out in engine.step()}
    return [done[index] for index in range(len(PROMPTS))]


@pytest.mark.parametrize(
    ("plan", "profile", "ran"),
    [
        ("whole", None, {"whole"}),
        ("balanced", None, {"balanced"}),
        ("cohorts", always_splitting(), {"cohorts", "whole"}),
        ("cohorts", None, {"whole"}),
        ("auto", None, {"balanced"}),
        ("auto", always_splitting(cohorts=0.7, balanced=0.9), {"cohorts", "whole"}),
        ("auto", always_splitting(cohorts=1.0, balanced=1.2), {"whole"}),
    ],
)
def test_greedy_output_is_transformers_under_each_plan(
    engine, expected, tmp_path, plan, profile, ran
):
    configure(engine.vllm_config, plan, tmp_path, profile)
    engine.collective_rpc(restart_attention)
    engine.reset_prefix_cache()
    before = Counter(steps_by_plan())
    assert generate(engine) == expected
    assert set(Counter(steps_by_plan()) - before) == ran


def test_profiling_gives_a_storable_profile_and_disturbs_nothing(engine, expected, tmp_path):
    configure(engine.vllm_config, "auto", tmp_path)
    generate(engine)
    before = steps_by_plan()
    (profile,) = engine.collective_rpc(profile_attention, args=(True,))
    assert steps_by_plan() == before
    assert generate(engine) == expected  # from the cached prefixes
    assert set(profile.relative_time) == {"whole", "cohorts", "balanced"}
    assert profile.domain.context_tokens[1] == engine.vllm_config.model_config.max_model_len
    assert msgspec.json.decode(msgspec.json.encode(profile), type=AttentionProfile) == profile

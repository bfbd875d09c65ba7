"""The CPU backend in a real engine, under each plan in turn."""

import json
import shutil
from collections import Counter

import msgspec
import pytest
import torch
from transformers import AutoModelForCausalLM

from coda.costs.attention import AttentionProfile
from coda.engine.attention.planner import steps_by_plan
from coda.engine.attention.profiler import profile_attention
from coda.settings import PRESETS, Speculation
from tests.engine.attention.profiles import always_splitting, configure
from tests.engine.live import forget, run, token_ids, tokens

pytestmark = [
    pytest.mark.live,
    pytest.mark.skipif(torch.cuda.is_available(), reason="vLLM would not choose the CPU"),
]

KV_BYTES = 16 << 20
FLAGS = [f"--kv-cache-memory-bytes={KV_BYTES}", "--max-num-batched-tokens=1024"]
# In no order of length. Two share a prefix, and the longest takes several steps to prefill.
PROMPTS = [tokens(700, 0), [7], tokens(2100, 0), tokens(127, 1), tokens(300, 2), tokens(33, 3)]


def by_transformers(model):
    reference = AutoModelForCausalLM.from_pretrained(model)
    options = {"do_sample": False, "max_new_tokens": 12, "eos_token_id": None}
    return [reference.generate(torch.tensor([p]), **options)[0, len(p) :].tolist() for p in PROMPTS]


def restart_attention(worker):
    for groups in worker.model_runner.attn_groups:
        for group in groups:
            group.create_metadata_builders(worker.vllm_config, worker.device)


def generate(engine, plan, folder, profile=None):
    """The greedy output from an empty cache, and the plans that were counted meanwhile."""
    configure(engine.vllm_config, plan, folder, profile)
    engine.collective_rpc(restart_attention)
    forget(engine)
    before = Counter(steps_by_plan())
    return token_ids(run(engine, PROMPTS)), set(Counter(steps_by_plan()) - before)


class TestFullAttention:
    @pytest.fixture(scope="class")
    @classmethod
    def engine(cls, start_engine, tiny_model):
        # Cohorts, and the profile's comparison of plans, are for steps without drafts.
        policy = PRESETS["coda"].override(speculation=Speculation.OFF)
        with start_engine(tiny_model, *FLAGS, policy=policy) as engine:
            yield engine

    @pytest.fixture(scope="class")
    @classmethod
    def expected(cls, tiny_model):
        return by_transformers(tiny_model)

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
        self, engine, expected, tmp_path, plan, profile, ran
    ):
        assert generate(engine, plan, tmp_path, profile) == (expected, ran)

    def test_profiling_gives_a_storable_profile_and_disturbs_nothing(
        self, engine, expected, tmp_path
    ):
        generate(engine, "auto", tmp_path)
        before = steps_by_plan()
        (profile,) = engine.collective_rpc(profile_attention, args=(True,))
        assert steps_by_plan() == before
        assert token_ids(run(engine, PROMPTS)) == expected  # from the cached prefixes
        assert set(profile.relative_time) == {"whole", "cohorts", "balanced"}
        assert msgspec.json.decode(msgspec.json.encode(profile), type=AttentionProfile) == profile
        cache = engine.vllm_config.cache_config
        held = cache.num_gpu_blocks * cache.block_size
        assert profile.domain.total_tokens[1] > held, "shared blocks are attended more than once"


def test_a_sliding_window_works_or_falls_back(start_engine, tiny_model, tmp_path):
    model = shutil.copytree(tiny_model, tmp_path / "windowed")
    config = json.loads((model / "config.json").read_text())
    config |= {"architectures": ["MistralForCausalLM"], "model_type": "mistral"}
    (model / "config.json").write_text(json.dumps(config | {"sliding_window": 200}))
    expected = by_transformers(model)
    with start_engine(str(model), *FLAGS) as engine:
        assert generate(engine, "balanced", tmp_path) == (expected, {"balanced"})
        assert generate(engine, "cohorts", tmp_path, always_splitting()) == (expected, {"whole"})
        assert engine.collective_rpc(profile_attention, args=(True,)) == [None]

"""Each layout that the CPU can run computes the same across eviction and restore."""

from functools import partial

import pytest
from vllm.lora.request import LoRARequest

from testkit import tiny_architectures
from testkit.tiny_architectures import is_greedy
from tests.engine.live import forget, run, scheduler_of, token_ids, tokens

pytestmark = [pytest.mark.live, pytest.mark.slow]
MIB = 1 << 20
FLAGS = "--block-size=32", "--max-model-len=512", "--max-num-batched-tokens=128", "--max-num-seqs=8"
PROMPT = tokens(261, "prompt")


@pytest.fixture
def serve(start_engine, tmp_path):
    tiers = {"dram": 16 * MIB, "disk": tmp_path / "disk", "disk_bytes": 256 * MIB}
    memory = f"--kv-cache-memory-bytes={16 * MIB}", "--num-gpu-blocks-override=48"
    return partial(start_engine, str(tmp_path / "model"), *FLAGS, *memory, **tiers)


def ask(engine, prompt=PROMPT, **named):
    [output] = run(engine, [prompt], **named)
    return token_ids([output])[0], output.num_cached_tokens


def from_each_tier(engine, **named):
    """The answer, which must be the same when computed and from the GPU, DRAM and the disk."""
    answer, num_cached = ask(engine, **named)
    assert num_cached == 0
    assert ask(engine, **named) == (answer, 256)
    for dram in (False, True):
        forget(engine, dram=dram)
        assert ask(engine, **named) == (answer, 256)
    return answer


@pytest.mark.parametrize("name", ["window and full", "gated delta"])
def test_output_equals_transformers_across_eviction_and_restore(serve, tmp_path, name):
    reference = tiny_architectures.write(name, tmp_path / "model")
    with serve() as engine:
        scheduler = scheduler_of(engine)
        assert scheduler.coda.gate and not scheduler.coda.layout.is_plain
        assert is_greedy(reference, PROMPT, from_each_tier(engine))

        # Six sessions, of which the GPU holds two or three.
        prompts = [tokens(64, "system") + tokens(100 + 21 * i, i) for i in range(6)]
        for round_ in range(2):
            outputs = run(engine, prompts)
            answers = token_ids(outputs)
            assert all(map(partial(is_greedy, reference), prompts, answers))
            reused = sum(output.num_cached_tokens for output in outputs) / sum(map(len, prompts))
            prompts = [p + a + tokens(30, round_) for p, a in zip(prompts, answers, strict=True)]
        assert reused > 0.6
        assert scheduler.coda.guard.is_sound


def test_fp8_kv_is_restored_to_the_same_output_in_a_quarter_of_the_bytes(serve, tmp_path):
    tiny_architectures.write("full", tmp_path / "model")
    with serve("--kv-cache-dtype=fp8") as engine:
        assert (
            scheduler_of(engine).coda.tiers.bytes_per_token == 2 * 2 * 2 * 32
        )  # Layers, K and V, heads.
        answer = from_each_tier(engine)
        assert ask(engine, tokens(128, "another") + PROMPT[128:])[0] != answer


def test_an_adapters_kv_outlives_a_restart_but_not_its_files(serve, tmp_path):
    reference = tiny_architectures.write("full", tmp_path / "model")
    changes = tiny_architectures.write_adapter(reference, tmp_path / "adapter", seed=1)
    adapter = LoRARequest("tuned", 1, str(tmp_path / "adapter"))
    with serve("--enable-lora") as engine:
        plain, tuned = from_each_tier(engine), from_each_tier(engine, adapter=adapter)
    assert is_greedy(reference, PROMPT, plain) and is_greedy(reference, PROMPT, tuned, changes)
    assert plain != tuned

    with serve("--enable-lora") as engine:
        assert [ask(engine), ask(engine, adapter=adapter)] == [(plain, 256), (tuned, 256)]
        changes = tiny_architectures.write_adapter(reference, tmp_path / "adapter", seed=2)
        retrained, num_cached = ask(engine, adapter=LoRARequest("tuned", 2, adapter.lora_path))
    assert num_cached == 0 and is_greedy(reference, PROMPT, retrained, changes)

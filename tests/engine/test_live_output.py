"""A policy or a tier changes when a request runs, never what it computes."""

import shutil
from unittest.mock import patch

import pytest
import torch
from vllm import SamplingParams

from coda.engine.start.models import CPU_DEFAULT
from coda.engine.tiers.disk import FOLDER, HEADER_BYTES
from coda.policy.pausing import Decoder
from coda.settings import PRESETS
from testkit.tiny_model import kv_bytes_per_token
from tests.engine.live import forget, run, scheduler_of, token_ids, tokens

pytestmark = pytest.mark.live
MIB = 1 << 20


def transformers_greedy(model, prompts, num_tokens):
    from transformers import AutoModelForCausalLM

    reference = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    reference.generation_config.eos_token_id = None
    outputs = [
        reference.generate(torch.tensor([prompt]), max_new_tokens=num_tokens, do_sample=False)
        for prompt in prompts
    ]
    return [output[0, -num_tokens:].tolist() for output in outputs]


@pytest.fixture(scope="module")
def real_model():
    from transformers import AutoTokenizer

    story = " ".join(f"Agent {i} ran {i * 7 % 11} tests and read file_{i}.py." for i in range(12))
    texts = [f"{story} The file that agent 3 read is", "def fibonacci(n):", story[:200], story[:90]]
    prompts = AutoTokenizer.from_pretrained(CPU_DEFAULT)(texts)["input_ids"]
    return prompts, transformers_greedy(CPU_DEFAULT, prompts, 12)


@pytest.mark.parametrize("preset", PRESETS)
def test_greedy_output_equals_transformers_also_after_a_restore(start_engine, real_model, preset):
    prompts, expected = real_model
    flags = "--block-size=32", "--max-model-len=512", f"--kv-cache-memory-bytes={64 * MIB}"
    with start_engine(CPU_DEFAULT, *flags, policy=PRESETS[preset], dram=128 * MIB) as engine:
        assert token_ids(run(engine, prompts)) == expected
        forget(engine)
        [restored] = run(engine, prompts[:1])
        assert restored.num_cached_tokens == len(prompts[0]) // 32 * 32 >= 128
        assert token_ids([restored]) == expected[:1]


def tiny_flags(num_tokens):
    kv_bytes = (num_tokens + 32) * kv_bytes_per_token()
    return "--block-size=32", "--max-model-len=1024", f"--kv-cache-memory-bytes={kv_bytes}"


@pytest.mark.needs("disk")
def test_many_sessions_evicted_and_restored_at_once(start_engine, tiny_model, tmp_path):
    params = SamplingParams(temperature=0, max_tokens=40, ignore_eos=True, logprobs=2)

    def until_a_tie(output):
        """Rounding, which depends on the batch, may settle a near tie either way."""
        ranked = [sorted(x.logprob for x in step.values()) for step in output.outputs[0].logprobs]
        end = next((i for i, (second, best) in enumerate(ranked) if best - second < 1e-3), None)
        return token_ids([output])[0][:end]

    prompts, rounds = [tokens(64, "system") + tokens(40 * i + 99, i) for i in range(16)], []
    with start_engine(tiny_model, *tiny_flags(32_000), policy=PRESETS["vllm"]) as engine:
        for round_ in range(3):
            outputs = run(engine, prompts, params)
            rounds.append((prompts, [until_a_tie(output) for output in outputs]))
            answers = token_ids(outputs)
            prompts = [p + a + tokens(9, round_) for p, a in zip(prompts, answers, strict=True)]
    assert sum(len(answer) for _, answers in rounds for answer in answers) > 1600

    tiers = {"dram": 4096 * kv_bytes_per_token(), "disk": tmp_path, "disk_bytes": 64 * MIB}
    with start_engine(tiny_model, *tiny_flags(2048), **tiers) as engine:
        for prompts, expected in rounds:
            outputs = run(engine, prompts, params)
            answers = zip(token_ids(outputs), expected, strict=True)
            assert [answer[: len(known)] for answer, known in answers] == expected
        assert scheduler_of(engine).coda.guard.is_sound
    assert sum(output.num_cached_tokens for output in outputs) > 0.6 * sum(map(len, prompts))


def test_admission_lets_a_warm_request_pass_a_cold_one(start_engine, tiny_model):
    warm, cold = tokens(600, "warm"), tokens(900, "cold")
    with start_engine(tiny_model, *tiny_flags(1024), policy=PRESETS["paper"], dram=16 * MIB) as e:
        [alone] = token_ids(run(e, [warm]))
        forget(e)
        _, restored = run(e, [cold, warm])
        assert scheduler_of(e).coda.counters["admissions_reordered"] == 1
    assert (token_ids([restored]), restored.num_cached_tokens) == ([alone], 576)


def test_a_pause_changes_no_output(start_engine, tiny_model):
    """No two of the prompts fit together. Each is late at once, and soon overdue."""
    impatient = {"slo_ttft_ms": 0, "slo_ttft_ms_per_1k": 0, "max_wait_ms": 30, "patience": 0}
    policy, prompts = PRESETS["coda"].override(**impatient), [tokens(530, n) for n in range(3)]
    sampled = {"temperature": 0.8, "seed": 1, "frequency_penalty": 0.5}
    params = [
        SamplingParams(max_tokens=100, ignore_eos=True, **own)
        for own in ({"temperature": 0}, sampled, {"temperature": 0})
    ]
    with (
        start_engine(tiny_model, *tiny_flags(1024), policy=policy, dram=16 * MIB) as engine,
        patch.object(Decoder, "is_cheap", lambda *_: True),
    ):
        counters = scheduler_of(engine).coda.counters
        alone = [run(engine, [p], own)[0] for p, own in zip(prompts, params, strict=True)]
        forget(engine, dram=True)
        assert not counters["pauses"]
        assert token_ids(run(engine, prompts, params)) == token_ids(alone)
        assert counters["pauses"] >= 3


@pytest.mark.needs("disk")
class TestDiskTier:
    PROMPT = tokens(321, "disk")

    @pytest.fixture(scope="class")
    @classmethod
    def served(cls, start_engine, tiny_model, tmp_path_factory):
        disk = tmp_path_factory.mktemp("disk")
        tiers = {"dram": 4 * MIB, "disk": disk, "disk_bytes": 64 * MIB}
        with start_engine(
            tiny_model, *tiny_flags(2048), policy=PRESETS["paper"], **tiers
        ) as engine:
            yield engine, disk / FOLDER, transformers_greedy(tiny_model, [cls.PROMPT], 12)

    @pytest.fixture
    def stored(self, served):
        """The prompt's ten chunks, on disk alone, head first; and a way to send it again."""
        engine, folder, expected = served
        shutil.rmtree(folder, ignore_errors=True)
        forget(engine, dram=True)
        run(engine, [self.PROMPT])
        forget(engine, dram=True)
        scheduler_of(engine).coda.tiers.disk.store._logged_at.clear()

        def again(**kwargs):
            [output] = run(engine, [self.PROMPT], **kwargs)
            return token_ids([output]) == expected, output.num_cached_tokens

        return sorted(folder.glob("*.kv"), key=lambda path: -path.stat().st_mtime_ns), again

    def test_intact_files_are_a_hit(self, stored):
        files, again = stored
        assert len(files) == 10
        assert again() == (True, 320)

    @pytest.mark.parametrize("damage", ["flip", "truncate", "swap"])
    def test_a_damaged_file_is_a_miss_and_one_log_line(self, stored, damage, coda_log):
        files, again = stored
        data = bytearray(files[4].read_bytes())
        data[HEADER_BYTES + 1003] ^= 0x40
        files[4].write_bytes(
            {"flip": data, "truncate": data[:9000], "swap": files[5].read_bytes()}[damage]
        )
        assert again() == (True, 4 * 32)
        assert coda_log() == [f"Disk tier: {files[4]} is damaged; its tokens are recomputed."]

    def test_without_its_checksum_wrong_kv_would_show(self, stored, monkeypatch):
        """The other tests can fail: this model's output depends on the KV."""
        files, again = stored
        for file in files:
            header = file.read_bytes()[:8].ljust(HEADER_BYTES, b"\0")
            file.write_bytes(header + files[-1].read_bytes()[HEADER_BYTES:])
        monkeypatch.setattr("coda.engine.tiers.disk._checksum", lambda *_: 0)
        assert again() == (False, 320)

    def test_a_removed_folder_is_a_miss_and_one_log_line(self, stored, coda_log):
        files, again = stored
        shutil.rmtree(files[0].parent)
        assert again() == (True, 0)
        assert coda_log() == [f"Disk tier: {files[0].parent} was removed; starting it anew."]
        assert all(file.exists() for file in files)

    def test_different_salts_share_nothing(self, stored):
        _, again = stored
        assert [again(salt=salt) for salt in "aba"] == [(True, 0), (True, 0), (True, 320)]


@pytest.mark.needs("disk")
def test_the_disk_is_reused_only_by_the_same_model_and_layout(start_engine, tmp_path):
    from testkit import tiny_model

    def cached_tokens(*flags):
        tiers = {"dram": 4 * MIB, "disk": tmp_path / "disk", "disk_bytes": 64 * MIB}
        with start_engine(model, *tiny_flags(2048), *flags, policy=PRESETS["vllm"], **tiers) as e:
            return run(e, [tokens(129, "identity")])[0].num_cached_tokens

    model = str(tiny_model.write(tmp_path / "model"))
    assert [cached_tokens(), cached_tokens()] == [0, 128]
    assert [cached_tokens("--dtype=bfloat16"), cached_tokens("--dtype=float16")] == [0, 0]
    assert cached_tokens('--hf-overrides={"rms_norm_eps": 0.1}') == 0
    tiny_model.write(tmp_path / "model", seed=1)
    assert cached_tokens() == 0


def test_chunks_of_several_blocks_are_restored_right(start_engine, tmp_path):
    from testkit import tiny_model

    model = str(tiny_model.write(tmp_path, max_tokens=40_000))
    flags = "--block-size=32", f"--kv-cache-memory-bytes={48 * MIB}", "--max-num-seqs=4"
    prompt = tokens(800, "chunks")
    with start_engine(model, *flags, dram=8 * MIB) as engine:
        assert scheduler_of(engine).coda.tiers.chunk_tokens == 256
        expected = token_ids(run(engine, [prompt]))
        forget(engine)
        run(engine, [prompt[:100]])  # Three blocks on the GPU: the restore starts inside a chunk.
        [restored] = run(engine, [prompt])
    assert (token_ids([restored]), restored.num_cached_tokens) == (expected, 768)

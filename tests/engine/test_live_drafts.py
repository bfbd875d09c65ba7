"""Drafts change how soon an answer comes, never what it says."""

import json
import random
from collections import Counter
from contextlib import contextmanager
from itertools import count
from unittest.mock import patch

import msgspec
import pytest
import torch
from scipy.stats import chisquare
from vllm import SamplingParams
from vllm.lora.request import LoRARequest
from vllm.sampling_params import RequestOutputKind as Output
from vllm.sampling_params import StructuredOutputsParams

from coda import wire
from coda.engine.admission.pauser import Pauser
from coda.engine.audit.__main__ import IMPATIENT, audit
from coda.engine.audit.stored_kv import StoredKv
from coda.engine.compat import batch
from coda.engine.control import switching
from coda.engine.control.telemetry import Telemetry
from coda.engine.cpu.drafter import Drafter
from coda.engine.start.models import CPU_DEFAULT
from coda.policy.classes import TimeShare
from coda.policy.pausing import Decoder
from coda.settings import PRESETS, Speculation
from testkit import tiny_architectures
from tests.engine.live import forget, run, scheduler_of, token_ids, tokens

pytestmark = [pytest.mark.live, pytest.mark.needs("drafts")]
MIB = 1 << 20
FLAGS = "--block-size=32", "--max-model-len=512", f"--kv-cache-memory-bytes={16 * MIB}"
EVERY_DRAFT = PRESETS["coda"].override(speculation=Speculation.SUFFIX, size_drafts=False)
SAMPLED = {"temperature": 0.9, "seed": 3}


def greedy(num_tokens=24, **fields):
    return SamplingParams(**{"temperature": 0, "ignore_eos": True} | fields, max_tokens=num_tokens)


@contextmanager
def counting(engine):
    """Afterwards, the counter holds the drafts that were verified and accepted meanwhile."""
    counters, since = scheduler_of(engine).coda.counters, Counter()
    before = counters.copy()
    yield since
    since.update(counters - before)


@contextmanager
def without_drafts(engine):
    controller = scheduler_of(engine).coda
    switching.switch(controller, "vllm", None)
    with counting(engine) as counts:
        yield
    switching.switch(controller, "coda", None)
    assert not counts["drafts_verified"]


@contextmanager
def guessing(prompts, answers):
    """A drafter that knows the answers and is wrong at random, so that rows end at every depth."""
    rng, texts = random.Random(0), [p + a for p, a in zip(prompts, answers, strict=True)]

    def propose(_, slot, history):
        known = history.tolist()
        text = next((text for text in texts if text[: len(known)] == known), [])
        return [t if rng.random() < 0.8 else t ^ 1 for t in text[len(known) :][: rng.randint(1, 7)]]

    with patch.object(Drafter, "propose", propose):
        yield


class TestRequests:
    @pytest.fixture(scope="class")
    @classmethod
    def engine(cls, start_engine, tiny_model):
        with start_engine(
            tiny_model, *FLAGS, "--enable-trace-replay", policy=EVERY_DRAFT
        ) as engine:
            yield engine

    @pytest.mark.parametrize(
        "fields",
        [
            {"logprobs": 3, "prompt_logprobs": 1},
            SAMPLED | {"min_p": 0.3, "logprobs": 0},
            SAMPLED | {"top_k": 20, "top_p": 0.8, "n": 3, "output_kind": Output.FINAL_ONLY},
            SAMPLED | {"logit_bias": {7: 5.0, 8: 5.0}, "frequency_penalty": 0.4},
            {"allowed_token_ids": [*range(10, 20)], "repetition_penalty": 1.3},
            {"allowed_token_ids": [*range(10, 14)], "bad_words": ["w10 w11", "w12 w12"]},
            {"allowed_token_ids": [5, 6], "stop_token_ids": [5], "min_tokens": 13},
            {"trace_decode_token_ids": [*range(50, 70)], "logprobs": 1},
        ],
        ids=lambda fields: "+".join(fields),
    )
    def test_each_kind_gives_the_same_output(self, engine, fields):
        def answers():
            outputs = run(engine, prompts, [greedy(**fields), greedy()])
            return [choice for output in outputs for choice in output.outputs]

        prompts = [tokens(40, "kinds"), tokens(70, "beside it")]
        with without_drafts(engine):
            plain = answers()
        known = [prompts[0]] * (len(plain) - 1) + prompts[1:]
        with guessing(known, [list(c.token_ids) for c in plain]), counting(engine) as counts:
            drafted = answers()
        assert counts["drafts_verified"] > counts["drafts_accepted"] > 16
        for one, other in zip(plain, drafted, strict=True):
            assert (other.token_ids, other.finish_reason) == (one.token_ids, one.finish_reason)
            assert other.cumulative_logprob == pytest.approx(one.cumulative_logprob, abs=1e-3)
            assert [[*step] for step in other.logprobs or ()] == [[*s] for s in one.logprobs or ()]

    def test_an_answer_ends_at_a_stop_or_a_limit_among_accepted_drafts(self, engine):
        prompt = tokens(40, "stops")
        [[*whole]] = token_ids(run(engine, [prompt], greedy()))
        for end in range(3, 12):  # From now on the drafts come from the earlier answer.
            stop = whole[end - 1]
            kinds = greedy(end), greedy(stop_token_ids=[stop]), greedy(stop=f"w{stop} ")
            limited, by_token, by_text = run(engine, [prompt] * 3, list(kinds))
            assert token_ids([limited, by_token]) == [whole[:end]] * 2
            assert by_text.outputs[0].text.split() == [f"w{token}" for token in whole[: end - 1]]

    def test_an_answer_may_fill_the_window(self, engine):
        prompt = tokens(492, "window")
        with without_drafts(engine):
            plain = token_ids(run(engine, [prompt], greedy(20)))
        with counting(engine) as counts:
            assert token_ids(run(engine, [prompt], greedy(20))) == plain
        assert counts["drafts_accepted"] > 12

    @pytest.mark.parametrize("length", [1, 65])
    def test_a_prompt_with_one_token_left_to_compute(self, engine, length):
        """Beside a decoding request, vLLM pads such a row with drafts of -1."""
        prompt, params = (
            tokens(length, "padded"),
            greedy(prompt_logprobs=0 if length == 1 else None),
        )
        with without_drafts(engine):  # The second is padded too, which must not count as drafts.
            plain = token_ids(run(engine, [prompt], params))
            assert token_ids(run(engine, [prompt], params)) == plain
        engine.add_request("decoding", {"prompt_token_ids": tokens(9, "other")}, greedy())
        engine.step()
        assert token_ids(run(engine, [prompt], params)) == plain

    def test_sampled_output_has_the_models_distribution(self, engine, tiny_model):
        from transformers import AutoModelForCausalLM

        prompt, allowed, num_draws = tokens(20, "distribution"), [11, 12, 13], 900
        texts = torch.cartesian_prod(*[torch.tensor(allowed)] * 3)
        reference = AutoModelForCausalLM.from_pretrained(tiny_model)
        with torch.no_grad():
            logits = reference(torch.cat([torch.tensor([prompt] * 27), texts], 1)).logits
        steps = (logits[:, -4:-1, allowed].double() / 2).softmax(-1)
        expected = steps.gather(2, texts[..., None] - allowed[0]).prod(1).flatten() * num_draws

        each = [
            greedy(3, temperature=2, seed=seed, allowed_token_ids=allowed, detokenize=False)
            for seed in range(num_draws)
        ]
        with counting(engine) as counts:
            seen = Counter(map(tuple, token_ids(run(engine, [prompt] * num_draws, each))))
        assert counts["drafts_verified"] > counts["drafts_accepted"] > num_draws / 10
        assert chisquare([seen[tuple(text)] for text in texts.tolist()], expected).pvalue > 0.01

    def test_no_draft_comes_from_another_salt_or_user(self, engine):
        def accepted(user, salt):
            [(_, session)] = wire.carry_user([(b"x-coda-user", user)])[1:]
            with counting(engine) as counts:
                request = {"prompt_token_ids": tokens(40, "secret")}
                request |= {"cache_salt": salt} if salt else {}
                engine.add_request("scoped", request, greedy(), session_id=session.decode())
                run(engine, [])
            return counts["drafts_accepted"]

        scopes = [(user, salt) for user in (b"ann", b"bob") for salt in (None, "a", "b")]
        assert [accepted(*scope) for scope in scopes] == [0] * 6
        assert min(accepted(*scope) for scope in scopes) > 16

    def test_background_requests_that_sit_out_steps_give_the_same_output(self, engine):
        prompts = [tokens(size, "classes") for size in (30, 200, 90)]
        params = [greedy(120), greedy(40), greedy(40, **SAMPLED)]
        with without_drafts(engine):
            plain = token_ids(run(engine, prompts, params))
        job, rng = wire.session_id("", "", wire.BACKGROUND), random.Random(0)
        with (
            guessing(prompts, plain),
            patch.object(TimeShare, "is_spent", property(lambda _: rng.random() < 0.6)),
            patch.object(batch, "leave_out", wraps=batch.leave_out) as out,
        ):
            assert token_ids(run(engine, prompts, params, sessions=[None, job, job])) == plain
        num_left_out = [len(call.args[1]) for call in out.call_args_list]
        assert num_left_out.count(2) > 5 < num_left_out.count(0)

    def test_the_snapshot_and_the_status_tell_of_drafts(self, engine):
        run(engine, [tokens(40, "twice")], greedy())
        run(engine, [tokens(40, "twice")], greedy())
        controller = scheduler_of(engine).coda
        snapshot = Telemetry(controller).full_snapshot()
        assert snapshot.tokens_per_step > 1
        assert snapshot.drafts.method == "suffix"
        assert snapshot.drafts.verified >= snapshot.drafts.accepted > 16
        assert switching.status(controller).mechanisms["drafts"] == "suffix, up to 7 a step"
        with without_drafts(engine):
            assert switching.status(controller).mechanisms["drafts"] == "off"

    def test_a_failing_drafter_costs_no_request_and_is_reported(self, engine, coda_log):
        core, prompts = engine.engine_core.engine_core, [tokens(40, "failure")]
        plain = token_ids(run(engine, prompts, greedy()))
        [runner] = engine.collective_rpc(lambda worker: worker.model_runner)
        with (
            patch.object(runner._guard, "is_sound", True),  # The next test gets its drafter back.
            patch.object(Drafter, "propose", side_effect=RuntimeError),
        ):
            assert token_ids(run(engine, prompts, greedy())) == plain
            status = msgspec.json.decode(core.coda_status(), type=wire.Status)
            snapshot = msgspec.json.decode(core.coda_snapshot(), type=wire.Snapshot)
        assert status.failed == snapshot.off == ["drafts"]
        assert status.mechanisms["drafts"] == "off"
        assert sum("Drafting failed" in line for line in coda_log()) == 1


def drafted_as_plain(engine, prompts, num_tokens, **named):
    """The answers, which must be the same with drafts as without, and the counts of the former."""
    with without_drafts(engine):
        plain = token_ids(run(engine, prompts, greedy(num_tokens), salt="plain", **named))
    with guessing(prompts, plain), counting(engine) as counts:
        assert token_ids(run(engine, prompts, greedy(num_tokens), **named)) == plain
    assert counts["drafts_verified"] > counts["drafts_accepted"] > num_tokens * len(prompts) / 3
    return plain, counts


def next_rounds(engine, prompts, answers):
    """Each must resume at the last block that its answer filled, among rejected drafts."""
    contexts = [prompt + answer for prompt, answer in zip(prompts, answers, strict=True)]
    prompts = [[*context, 5] for context in contexts]
    outputs = run(engine, prompts, greedy(6))
    assert [o.num_cached_tokens for o in outputs] == [(len(c) - 1) // 32 * 32 for c in contexts]
    return list(zip(prompts, token_ids(outputs), strict=True))


@pytest.mark.slow
@pytest.mark.parametrize("layout", tiny_architectures.ARCHITECTURES)
def test_output_and_stored_kv_are_right_across_pauses_and_restores(start_engine, tmp_path, layout):
    reference = tiny_architectures.write(layout, tmp_path / "model")
    tiers = {"dram": 32 * MIB, "disk": tmp_path / "disk", "disk_bytes": 256 * MIB}
    num_blocks = {"full": 14, "window and full": 28, "gated delta": 48}[layout]
    flags = [*FLAGS, "--max-num-batched-tokens=128", f"--num-gpu-blocks-override={num_blocks}"]
    flags.append("--max-model-len=256")
    if layout != "full":  # By default, vLLM stores a window or a state only where a prompt ends.
        flags.append("--prefix-cache-retention-interval=32")
    policy, real_choice = EVERY_DRAFT.override(**IMPATIENT), Pauser.before_step
    steps = count()

    def choose_now_and_then(pauser):
        """Otherwise a slow machine pauses at every step, and no draft is ever verified."""
        real_choice(pauser)
        if next(steps) % 8:
            pauser.chosen = None

    # No answer fills a block in its last step, when vLLM would no longer store the state there.
    prompts = [tokens(size, size) for size in (70, 98, 131, 164)]
    with (
        start_engine(str(tmp_path / "model"), *flags, policy=policy, **tiers) as engine,
        patch.object(Decoder, "is_cheap", lambda *_: True),
        patch.object(Pauser, "before_step", choose_now_and_then),
    ):
        controller = scheduler_of(engine).coda
        with patch.object(controller, "on_arrival", wraps=controller.on_arrival) as arrivals:
            answers, counts = drafted_as_plain(engine, prompts, 80)
        assert counts["pauses"]

        stored = StoredKv(engine)
        drafted = [call.args[0] for call in arrivals.call_args_list[len(prompts) :]]
        verdict = stored.check(stored.places(drafted))
        assert not (verdict.wrong or verdict.num_unchecked), verdict
        assert min(verdict.checked["dram"], verdict.checked["disk"]) > 20, verdict

        forget(engine)
        from_dram = next_rounds(engine, prompts, answers)
        assert all(tiny_architectures.is_greedy(reference, *round_) for round_ in from_dram)
        forget(engine, dram=True)
        assert next_rounds(engine, prompts, answers) == from_dram
        assert controller.guard.is_sound


@pytest.mark.slow
def test_a_recurrent_state_is_right_where_vllm_keeps_it_by_default(start_engine, tmp_path):
    """The state at an answer's last full block stays on the device. Then the doctor's audit."""
    reference = tiny_architectures.write("gated delta", tmp_path / "model")
    prompts, flags = [tokens(50, 0), tokens(90, 1)], (*FLAGS, "--max-model-len=256")
    policy = EVERY_DRAFT.override(**IMPATIENT)
    with start_engine(str(tmp_path / "model"), *flags, policy=policy, dram=32 * MIB) as engine:
        answers, _ = drafted_as_plain(engine, prompts, 50)
        for round_ in next_rounds(engine, prompts, answers):
            assert tiny_architectures.is_greedy(reference, *round_)
        with patch("coda.engine.audit.__main__.SESSIONS", 5), counting(engine) as counts:
            is_right, detail = audit(engine)
    assert is_right and counts["drafts_verified"], detail


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layout", "flags"),
    [("gated delta", "--no-enable-prefix-caching"), ("full", "--kv-cache-dtype=fp8 --enable-lora")],
)
def test_output_is_the_same_under_other_flags(start_engine, tmp_path, layout, flags):
    reference, adapter = tiny_architectures.write(layout, tmp_path / "model"), None
    if "lora" in flags:
        tiny_architectures.write_adapter(reference, tmp_path / "adapter", seed=1)
        adapter = LoRARequest("tuned", 1, str(tmp_path / "adapter"))
    flags = *FLAGS, "--max-num-seqs=4", *flags.split()
    with start_engine(str(tmp_path / "model"), *flags, policy=EVERY_DRAFT) as engine:
        drafted_as_plain(engine, [tokens(50, 0), tokens(90, 1)], 40, adapter=adapter)


@pytest.mark.slow
def test_a_tool_call_and_structured_output_are_the_same_on_a_real_model(start_engine):
    schema = {
        "type": "object",
        "properties": {"path": {"type": "string", "maxLength": 30}, "line": {"enum": [1, 20]}},
        "required": ["path", "line"],
        "additionalProperties": False,
    }
    call = {"begin": '<tool_call>{"name": "read", "arguments": ', "end": "}</tool_call>"}
    call |= {"type": "tag", "content": {"type": "json_schema", "json_schema": schema}}
    grammars = [
        StructuredOutputsParams(json=schema, disable_any_whitespace=True),
        StructuredOutputsParams(
            structural_tag=json.dumps({"type": "structural_tag", "format": call})
        ),
        None,
    ]
    # The drafts copy the example, whose `line` the grammar forbids.
    example = '<tool_call>{"name": "read", "arguments": {"path": "src/app/main.py", "line": 7}}'
    text = f"{example}</tool_call>\n" * 2
    each = [greedy(48, ignore_eos=False, structured_outputs=grammar) for grammar in grammars]
    flags = "--max-model-len=512", f"--kv-cache-memory-bytes={64 * MIB}"
    with start_engine(CPU_DEFAULT, *flags, policy=EVERY_DRAFT) as engine:
        prompts = [engine.get_tokenizer().encode(text)] * 3
        with counting(engine) as counts:
            drafted = run(engine, prompts, each)
        with without_drafts(engine):
            assert token_ids(run(engine, prompts, each)) == token_ids(drafted)
    assert counts["drafts_verified"] > counts["drafts_accepted"] > 50
    arguments, called, _ = (output.outputs[0].text for output in drafted)
    assert json.loads(arguments)["line"] in (1, 20)
    assert json.loads(called[len(call["begin"]) : -len(call["end"])])["path"] == "src/app/main.py"

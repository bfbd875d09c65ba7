"""Which drafter a worker starts with, and which requests get its drafts."""

import json
import os
from dataclasses import replace
from types import SimpleNamespace

import pytest
from vllm import SamplingParams

from coda.doctor import vouching
from coda.doctor.comparison import DRAFTS
from coda.doctor.report import Findings
from coda.engine.compat import speculation, support
from coda.engine.drafts import eligibility
from coda.engine.drafts.scopes import scope_of
from coda.engine.start import additions, drafters, launch
from coda.errors import UserError
from coda.settings import PRESETS, WorkerSettings
from testkit import tiny_architectures
from testkit.command import coda

OWN = '--speculative-config={"method": "suffix", "num_speculative_tokens": 2}'


@pytest.fixture
def chosen(monkeypatch, tiny_model):
    """The method that Coda adds for a worker on this host, if any."""
    monkeypatch.setattr(os, "environ", os.environ.copy())

    def choose(*flags, model=tiny_model, observe=False, **switches):
        settings = WorkerSettings(PRESETS["coda"].override(**switches), observe=observe)
        args = launch.arguments(model, flags, settings, launch.TierSizes("id", 0))
        own = args.speculative_config
        drafters.add_to(args)
        method = additions.read_settings(args.additional_config["coda"]).drafter
        assert args.speculative_config == own if not method else args.speculative_config["method"]
        return method

    return choose


def test_drafts_are_on_unless_the_user_has_chosen_otherwise(chosen, coda_log):
    assert chosen() == "suffix"
    assert coda_log() == ["Speculation: up to 7 suffix drafts a step."]
    for flags in ([OWN], ["--spec-method=suffix"]):
        assert chosen(*flags) is None
    assert chosen(speculation="off") is chosen(observe=True) is None
    assert len(coda_log()) == 1


@pytest.mark.parametrize(
    ("flags", "why"),
    [
        (["--enable-lora", "--max-num-batched-tokens=256"], 'vLLM says "Consider increasing max'),
        (["--max-num-batched-tokens=4", "--max-num-seqs=2"], "--max-num-batched-tokens leaves no"),
        (["--pipeline-parallel-size=2"], "Coda has not tried it with pipeline"),
    ],
)
def test_auto_does_without_drafts_and_says_why(chosen, coda_log, flags, why):
    assert chosen(*flags) is None
    [line] = coda_log()
    assert line.startswith(f"Speculation is off: {why}")


def test_a_method_that_was_named_must_work(chosen):
    with pytest.raises(UserError, match=r"^--speculation mtp cannot work: [^\n]{10,300}$"):
        chosen(speculation="mtp")


def test_no_drafter_is_added_on_a_vllm_that_was_not_vouched_for(chosen, monkeypatch):
    monkeypatch.setattr(support, "off", lambda: {"drafts": "it lacks a seam"})
    assert chosen() is chosen(speculation="suffix") is None


def test_a_recurrent_model_gets_suffix_drafts_once_the_doctor_has_passed_them(
    chosen, tmp_path, coda_log
):
    def doctor(**results):
        findings = Findings(lambda check: None)
        findings.report.active = {"layout": "2 mamba + full attention", "drafts": "suffix, up to 7"}
        for name, is_ok in results.items():
            findings.add(name, is_ok)
        vouching.vouch_for_drafts(findings, model)
        return chosen(model=model)

    tiny_architectures.write("gated delta", tmp_path)
    model = str(tmp_path)
    assert chosen(model=model) is None
    assert "`coda doctor` has not passed its drafts" in coda_log()[-1]
    assert doctor(key=True) is None
    assert doctor(**{DRAFTS: True}) == "suffix"
    assert doctor(**{DRAFTS: True, "reuse from disk": False}) is None


def checkpoint(folder, weights=(), **config):
    (folder / "config.json").write_text(json.dumps({"num_hidden_layers": 40} | config))
    index = {"weight_map": dict.fromkeys(["model.layers.39.mlp.weight", *weights], "file")}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    return str(folder)


def printed(*words):
    """The drafter among the flags that `coda flags` prints."""
    found = dict(word.partition("=")[::2] for word in json.loads(coda("flags", "--json", *words)))
    drafter = json.loads(found.get("--speculative-config", "null"))
    settings = additions.read_settings(json.loads(found["--additional-config"])["coda"])
    assert settings.drafter == (drafter and drafter["method"])
    return drafter and (drafter["method"], drafter["num_speculative_tokens"])


HYBRID = {"layer_types": ["linear_attention", "full_attention"]}


@pytest.mark.parametrize(
    ("weights", "config", "flags", "expected"),
    [
        ([], {}, [], ("suffix", 7)),
        ([], {"num_nextn_predict_layers": 1}, ["--max-drafts=4"], ("suffix", 4)),
        (["model.layers.40.eh_proj.weight"], {}, [], ("mtp", 3)),
        (["mtp.fc.weight"], HYBRID, ["--max-drafts=2"], ("mtp", 2)),
        (["mtp.fc.weight"], {"num_hidden_layers": 12}, [], ("suffix", 7)),
        (["mtp.fc.weight"], {}, ['--kv-transfer-config={"kv_connector": "X"}'], ("suffix", 7)),
        ([], HYBRID, [], None),
        ([], HYBRID, ["--speculation=suffix"], ("suffix", 7)),
        ([], {}, ["--observe"], None),
        ([], {}, ["-sc", '{"method": "ngram"}'], None),
        ([], {}, ["--speculative-config.method", "ngram"], None),
    ],
)
def test_coda_flags_chooses_by_the_checkpoint(tmp_path, weights, config, flags, expected):
    assert printed(checkpoint(tmp_path, weights, **config), *flags) == expected


def test_coda_flags_without_a_model_adds_only_a_drafter_that_was_named(coda_log):
    assert printed() is drafters.for_other_host(None, {}, WorkerSettings()) is None
    assert "name the model or give --speculation" in coda_log()[-1]
    assert printed("--policy=vllm-tuned", "--speculation=suffix") == ("suffix", 4)


def test_users_share_a_scope_only_if_allowed_and_salts_never():
    def count(is_shared):
        sessions = ("one\nann", "two\nann", "one\nbob")
        return len(
            {scope_of(salt, s, is_shared=is_shared) for s in sessions for salt in (None, "a")}
        )

    assert (count(is_shared=False), count(is_shared=True)) == (4, 2)


def test_on_a_gpu_a_seeded_request_gets_no_drafts(monkeypatch):
    def drafted(settings, **options):
        shared = [-1] * 3
        running = [SimpleNamespace(sampling_params=p, spec_token_ids=shared) for p in kinds]
        eligibility.Eligibility(SimpleNamespace(running=running), settings).withhold(**options)
        return [len(request.spec_token_ids) for request in running]

    monkeypatch.setattr(eligibility, "current_platform", SimpleNamespace(is_cpu=lambda: False))
    fields = {"min_p": 0.1}, {"seed": 1, "temperature": 0}, {"seed": 1}, {"logprob_token_ids": [5]}
    kinds, ours = [SamplingParams(**own) for own in fields], WorkerSettings(drafter="suffix")
    assert drafted(ours, from_all=False) == [3, 3, 0, 0]
    assert drafted(ours, from_all=True) == [0] * 4
    assert drafted(replace(ours, drafter=None), from_all=True) == [3] * 4


def test_a_beam_search_may_still_list_its_tokens():
    from vllm.sampling_params import BeamSearchParams

    speculation.allow_beams_of_listed_tokens()
    config = SimpleNamespace(speculative_config="any", model_config=SimpleNamespace(is_diffusion=0))
    beams, step = BeamSearchParams(2, 4, allowed_token_ids=[5, 6]), SamplingParams()
    beams.configure_logprobs(step, config)
    assert step.logprob_token_ids == [5, 6]

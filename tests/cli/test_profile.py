"""`coda profile`, and what serving does with its result."""

import hashlib
import json
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest

from coda.costs import profile as profiles
from coda.engine.admission.state_costs import state_costs
from coda.engine.start import drafters, launch
from coda.errors import UserError
from coda.settings import WorkerSettings
from testkit.servers import CODA
from testkit.tiny_model import kv_bytes_per_token

pytestmark = pytest.mark.live
FLAGS = ["--block-size=32", "--max-model-len=2048", "--kv-cache-memory-bytes=64000000"]


@pytest.fixture(scope="module")
def measured(tiny_model, tmp_path_factory):
    disk = tmp_path_factory.mktemp("disk")
    tiers = ["--dram=64MiB", f"--disk={disk}", "--disk-size=1GiB"]
    command = [*CODA, "profile", tiny_model, "--quick", *tiers, *FLAGS]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert list(disk.iterdir()) == []
    return done.stdout, Path(done.stdout.split("Stored in ")[1].strip())


def costs_at_start(model, *flags, profile=None):
    from vllm import EngineArgs
    from vllm.usage.usage_lib import UsageContext

    settings = WorkerSettings(profile_path=profile and str(profile))
    args = launch.arguments(model, [*FLAGS, *flags], settings, launch.TierSizes("", 0))
    drafters.add_to(args)
    config = EngineArgs.from_cli_args(args).create_engine_config(UsageContext.OPENAI_API_SERVER)
    return state_costs(config)


def test_it_measures_every_curve(measured):
    printed, path = measured
    for line in (
        "Prefill: ",
        "Restore from DRAM: ",
        "Load from disk: ",
        "held-out shapes",
        "Drafts: ",
    ):
        assert line in printed
    profile = profiles.read(path)
    assert (profile.drafts.method, profile.drafts.num_drafts) == ("suffix", 7)
    assert profile.restore.sizes[-1] % (32 * kv_bytes_per_token()) == 0
    assert profile.capacity.kv_bytes_per_token == kv_bytes_per_token()


def test_serving_finds_it_by_itself(measured, tiny_model, coda_log):
    assert costs_at_start(tiny_model).prefill == profiles.read(measured[1]).prefill
    assert f"Costs come from the profile {measured[1]}." in coda_log()


def test_another_configuration_never_uses_it_silently(measured, tiny_model, coda_log):
    other = "--dtype=bfloat16"
    assert costs_at_start(tiny_model, other).prefill != profiles.read(measured[1]).prefill
    assert "(dtype is torch.bfloat16, not torch.float32): costs are estimated" in coda_log()[-1]
    with pytest.raises(UserError, match=r"another configuration: dtype is torch\.bfloat16"):
        costs_at_start(tiny_model, other, profile=measured[1])


@pytest.mark.parametrize(
    ("flag", "named"),
    [
        ("--enforce-eager", "enforce_eager is True"),
        ("--attention-backend=TRITON_ATTN", "attention_backend is TRITON_ATTN"),
        ('--hf-overrides={"num_hidden_layers": 1}', "hf_overrides is"),
    ],
)
def test_a_flag_that_changes_a_step_needs_its_own_profile(
    measured, tiny_model, coda_log, flag, named
):
    assert costs_at_start(tiny_model, flag).prefill != profiles.read(measured[1]).prefill
    assert named in coda_log()[-1]
    with pytest.raises(UserError, match=named):
        costs_at_start(tiny_model, flag, profile=measured[1])


def test_a_version_1_profile_is_found_for_default_flags_and_may_be_named_for_others(
    measured, tiny_model, tmp_path, monkeypatch, coda_log
):
    old = replace(profiles.read(measured[1]), version=1)
    released = json.loads(Path(__file__).parents[1].joinpath("costs/profile-v1.json").read_text())
    assert list(old.configuration) == list(released["configuration"])
    key = json.dumps(old.configuration, sort_keys=True, separators=(",", ":"))
    digest = hashlib.sha256(key.encode()).hexdigest()[:12]
    path = tmp_path / "profiles" / f"{Path(tiny_model).name}-{digest}.json"
    profiles.write(old, path)
    monkeypatch.setenv("CODA_HOME", str(tmp_path))
    assert costs_at_start(tiny_model).prefill == old.prefill
    assert costs_at_start(tiny_model, "--enforce-eager").prefill != old.prefill
    assert costs_at_start(tiny_model, "--enforce-eager", profile=path).prefill == old.prefill
    assert any("too old to record enforce_eager" in line for line in coda_log())


def test_a_stored_profile_that_is_damaged_stops_the_start(measured, tiny_model):
    whole = measured[1].read_bytes()
    measured[1].write_bytes(whole[:200])
    try:
        with pytest.raises(UserError, match="is damaged"):
            costs_at_start(tiny_model)
    finally:
        measured[1].write_bytes(whole)

"""What runs on which release of vLLM."""

import pytest

from coda.doctor import stored_kv, vouching
from coda.doctor.comparison import DRAFTS
from coda.doctor.report import Findings
from coda.engine.compat import offloading, support, versions
from coda.engine.compat.parts import PARTS
from coda.engine.control import switching
from coda.engine.scheduler import create
from tests.engine.rig import Rig

LIVE_CHECKS = "mixed-length batch", "reuse from DRAM", "reuse from disk", "snapshots", "switch"
ALL_ON = {"admission": "slo-first", "reclaim": "session-aware"}
ALL_ON |= dict.fromkeys(("pause", "classes", "prefetch"), "on")


@pytest.fixture
def install(monkeypatch, tmp_path):
    """`install(version, part=fault)` stands for a release in which those parts lack a seam."""
    monkeypatch.setenv("CODA_HOME", str(tmp_path))

    def install(version, **faults):
        monkeypatch.setattr(versions, "vllm", lambda: version)
        found = {part: [faults[part]] if part in faults else [] for part in PARTS}
        monkeypatch.setattr(support, "_faults", lambda: found)

    return install


def doctor(*failed, layout="full attention", mechanisms=ALL_ON):
    findings = Findings(lambda check: None)
    findings.report.active = {"layout": layout, "attention": "vLLM's own", **mechanisms}
    findings.report.active["tokenizer"] = "fastokens"
    for name in (*LIVE_CHECKS, DRAFTS, stored_kv.NAME):
        findings.add(name, name not in failed)
    vouching.vouch(findings, set(PARTS), has_gpu=True)
    return set(support.off())


@pytest.mark.parametrize("version", ["0.35.0", "0.35.0+cu130", "0.35.2", "0.35.1.post1+cu130"])
def test_every_part_runs_on_the_tested_release_and_its_patch_releases(install, version):
    install(version)
    assert (support.off(), support.refusal()) == ({}, None)


@pytest.mark.parametrize("version", ["0.36.0", "0.350.0", "0.35.1rc1", "0.35.1.dev7+g12ab"])
def test_no_part_runs_on_another_release_until_the_doctor_vouches(install, version):
    install(version)
    assert support.off().keys() == PARTS.keys() and "coda doctor" in support.refusal()
    assert doctor() == {"hybrid", "lora", "remote", "attention"}
    install("0.37.0")
    assert support.off().keys() == PARTS.keys()


@pytest.mark.parametrize(
    ("part", "with_it"),
    [("reclaim", set()), ("admission", {"pauses", "classes"}), ("disk", {"prefetch", "remote"})],
)
def test_a_missing_seam_turns_off_its_part_and_only_those_that_need_it(install, part, with_it):
    install("0.35.1", **{part: "X has no y"})
    assert support.off().keys() == {part, *with_it}
    assert support.off()[part] == "in vLLM 0.35.1, X has no y"


def test_the_doctor_takes_back_what_fails_and_keeps_what_it_did_not_try(install):
    install("0.36.0")
    assert "hybrid" in doctor(layout="sliding window + full attention")
    assert doctor(layout="2 mamba + full attention") == doctor() == {"lora", "remote", "attention"}
    assert doctor("reuse from disk") == {"lora", "remote", "attention", "disk", "prefetch"}
    assert doctor(DRAFTS) == {"lora", "remote", "attention", "drafts"}
    assert {"dram", "hybrid", "pauses"} < doctor(stored_kv.NAME) < PARTS.keys()
    assert doctor("mixed-length batch") == PARTS.keys()


@pytest.mark.parametrize(
    ("preset", "untried"),
    [
        ("vllm", {"admission", "pauses", "classes", "reclaim", "prefetch"}),
        ("vllm-cache-aware", {"admission", "pauses", "classes", "reclaim", "prefetch"}),
        ("paper", {"pauses", "classes", "prefetch"}),
        ("coda", set()),
    ],
)
def test_the_doctor_does_not_vouch_for_what_its_preset_left_off(install, preset, untried):
    status = switching.status(Rig(preset, dram=64, disk=64).coda)
    mechanisms = {name: status.mechanisms[name] for name in ALL_ON}
    install("0.36.0")
    assert doctor(mechanisms=mechanisms) == {"hybrid", "lora", "remote", "attention", *untried}


@pytest.mark.parametrize("text", [b"", b"\xff", b"[1]", b'{"version": 2, "parts": ["scheduler"]}'])
def test_a_voucher_that_cannot_be_read_vouches_for_nothing(install, text):
    install("0.36.0")
    doctor()
    support.voucher_path().write_bytes(text)
    assert support.refusal()


def test_with_dram_off_the_scheduler_does_not_look_into_vllms_own_tier(monkeypatch):
    """Beside a user's own worker class or `--kv-offloading-size`, a connector is still there."""
    like = Rig("coda", dram=64).scheduler
    monkeypatch.setattr(offloading, "dram_policy", lambda manager: manager.renamed_in_this_release)
    scheduler = create(
        like.vllm_config,
        ("dram", "telemetry"),
        kv_cache_config=like.kv_cache_config,
        structured_output_manager=like.structured_output_manager,
        block_size=like.block_size,
    )
    assert scheduler.connector and scheduler.coda.gate and scheduler.coda.tiers is None

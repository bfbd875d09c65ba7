"""Each kind of check can fail."""

import json
import os
import subprocess
from math import inf, nan

import pytest

from coda.doctor import outputs
from coda.doctor.comparison import Comparison
from coda.doctor.outputs import Step, difference
from coda.doctor.report import Findings
from coda.wire import TemplateVerdict
from testkit.servers import CODA

FLIP_WHAT_IS_READ_FROM_DISK = """
import sys

if "multiprocessing" in " ".join(sys.orig_argv) or "worker" in sys.orig_argv:
    from coda.engine.tiers.disk import DiskStore

    read = DiskStore.read

    def read_wrongly(self, key, target):
        was_read = read(self, key, target)
        target[:] = bytes(target[4:]) + bytes(target[:4])
        return was_read

    DiskStore.read = read_wrongly
"""


def answer(*steps):
    return [Step(max(step, key=step.get), step) for step in steps]


def test_a_near_tie_may_go_either_way_but_nothing_else_may():
    expected = [answer({"a": -0.1}, {"b": -1.0, "c": -1.01}, {"d": -0.1})]
    tie = [answer({"a": -0.1}, {"b": -1.01, "c": -1.0}, {"x": -0.1})]
    assert difference(expected, tie) == (pytest.approx(0.01), 1, 3)
    drifted = [answer({"a": -0.6}, {"b": -1.0}, {"d": -0.1})]
    assert difference(expected, drifted) == (0.5, 3, 3)
    for wrong in (answer({"z": -0.1}, {"b": -1}, {"d": 0}), answer({"a": nan}) * 3, []):
        assert difference(expected, [wrong]).distance == inf


@pytest.mark.parametrize("max_tokens", [128, 1024, 262_144])
def test_the_prompts_fit_alone_and_overfill_together(max_tokens):
    lengths = list(map(len, outputs.prompts(max_tokens)))
    assert max(lengths) == lengths[0] <= max_tokens - outputs.OUTPUT_TOKENS
    assert 3 * max(lengths) < sum(lengths) < 60_000 and max(lengths) > 5 * min(lengths)


@pytest.mark.parametrize(("keeps", "result"), [(True, "ok"), (False, "warning"), (None, "skipped")])
def test_the_chat_template_is_reported_and_never_fails_the_run(keeps, result):
    findings = Findings(lambda check: None)
    Comparison(None, findings, is_invariant=False)._judge_template(TemplateVerdict(keeps, "Why."))
    [check] = findings.report.checks
    assert (check.name, check.result, check.detail) == ("chat template", result, "Why.")
    assert findings.report.ok


@pytest.mark.live
@pytest.mark.slow
def test_the_doctor_finds_a_tier_that_returns_wrong_kv_and_nothing_else(tiny_model, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(FLIP_WHAT_IS_READ_FROM_DISK)
    done = subprocess.run(
        [*CODA, "doctor", tiny_model, "--dram=16MiB", "--json"],
        env=os.environ | {"PYTHONPATH": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 1, done.stderr
    report = json.loads(done.stdout)
    results = {check["name"]: check["result"] for check in report["checks"]}
    assert {"reuse from DRAM", "mixed-length batch", "seam: scheduler", "drafts"} < set(results)
    assert "switch" in results
    assert results.pop("chat template") == "skipped"  # The tiny vocabulary has no English.
    assert {name for name in results if results[name] != "ok"} == {"reuse from disk"}, done.stderr
    assert not report["ok"] and report["active"]["tiers"] == "dram, disk"

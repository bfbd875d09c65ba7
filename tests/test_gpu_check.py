"""The GPU check's runner and packer. The stages themselves run in `make gpu-check`."""

import json
import os
import subprocess
import sys
from math import log

import psutil
import pytest

from coda.doctor.outputs import Step
from gpu_check import pack, runner
from gpu_check.__main__ import stages
from gpu_check.report import Report
from gpu_check.stages.equality import step_distance

PASSED, FAILED = ({"name": "it", "result": result} for result in ("ok", "failed"))


@pytest.fixture
def stage(tmp_path):
    def make(name, script="", checks=(PASSED,), limit_s=60, **fields):
        """It stores its checks, then runs the shell script."""
        found = json.dumps({"checks": checks, "stand_ins": [f"a {name}"]})
        path = runner.observations_path(tmp_path, name)
        command = ["sh", "-c", f'cd {tmp_path}; echo "$0" > {path}; {script}', found]
        return runner.Stage(name=name, command=command, limit_s=limit_s, **fields)

    return make


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setattr(runner, "POLL_S", 0.01)

    def run(*stages, **options):
        path, report = tmp_path / "report.json", Report(card=None, versions={}, stand_ins=[])
        runner.run(stages, report, report_path=path, folder=tmp_path, **options)
        return json.loads(path.read_text())

    return run


def results(report):
    return [entry["result"] for entry in report["stages"]]


def test_no_kind_of_failure_stops_the_next_stage_or_passes(stage, run):
    report = run(
        stage("wrong", checks=[PASSED, FAILED]),
        stage("crash", "echo last words; kill -SEGV $$"),
        stage("empty", checks=[{"name": "it", "result": "skipped"}]),
        stage("hang", "sleep 60", limit_s=1),
        stage("card", skip_reason="It needs a card."),
        stage("good", after=["crash"]),
    )
    assert results(report) == ["failed", "failed", "failed", "timed out", "skipped", "ok"]
    assert (report["ok"], report["version"]) == (False, 1)
    assert report["stages"][1]["log_tail"] == "last words\n"
    assert report["stages"][3]["checks"], "what it found before it hung is kept"
    assert "a good" in report["stand_ins"]


def test_the_report_is_current_while_later_stages_run(stage, run, tmp_path):
    assert run(stage("first"), stage("second", "cp report.json seen.json"))["ok"]
    seen = json.loads((tmp_path / "seen.json").read_text())
    assert (results(seen), seen["ok"]) == (["ok", "not run"], False)


def test_a_server_in_its_own_session_ends_with_its_stage(stage, run, tmp_path):
    run(stage("leaky", "setsid sleep 60 & echo $! > pid; sleep 0.5"))
    pid = int((tmp_path / "pid").read_text())
    if psutil.pid_exists(pid) and (server := psutil.Process(pid)).status() != "zombie":
        psutil.wait_procs([server], timeout=2)
        assert not server.is_running() or server.status() == "zombie"


def test_the_budget_cuts_a_stage_short_and_the_rest_do_not_pass(stage, run):
    report = run(stage("long", "sleep 60"), stage("late"), budget_s=0.3)
    assert (results(report), report["ok"]) == (["timed out", "not run"], False)


def test_stages_share_the_machine_unless_one_is_exclusive(stage, run):
    report = run(
        stage("a", "touch a; until [ -e b ]; do sleep 0.02; done; sleep 0.1; touch a-end"),
        stage("needs-a", "[ -e a-end ] && sleep 0.1 && touch needs-a-end", after=["a"]),
        stage("b", "touch b; until [ -e a ]; do sleep 0.02; done"),
        stage("alone", "[ -e needs-a-end ] && sleep 0.1 && [ ! -e last ]", is_exclusive=True),
        stage("last", "touch last"),
        jobs=4,
    )
    assert results(report) == ["ok"] * 5


@pytest.mark.parametrize("has_gpu", [False, True])
def test_each_stage_follows_those_it_needs_and_none_needs_a_card_to_start(tmp_path, has_gpu):
    seen = set()
    for stage in stages(tmp_path, has_gpu=has_gpu):
        assert set(stage.after) <= seen and (has_gpu or not stage.skip_reason)
        seen.add(stage.name)


def test_a_difference_after_a_near_tie_still_shows():
    def answer(*steps):
        return [[Step("a" if a > b else "b", {"a": log(a), "b": log(b)}) for a, b in steps]]

    tie, other_way = (0.40, 0.39), (0.39, 0.40)
    assert step_distance(answer(tie, (0.8, 0.1)), answer(other_way, (0.8, 0.1))) < 0.03
    assert step_distance(answer(tie, (0.8, 0.1)), answer(other_way, (0.2, 0.1))) > 1


def test_dependencies_follow_the_hosts_python_and_stop_at_what_it_has():
    requires = {
        "app": [
            "Web_Server[tls]",
            "torch",
            "tests; extra == 'dev'",
            "new; python_version > '3.11'",
        ],
        "web-server": ["crypto; extra == 'tls'", "old; python_version < '3.12'", "app"],
        "torch": ["cuda"],
    }.get
    assert pack.needed(["app"], "3.12", {"torch"}, requires) == {
        "app",
        "web-server",
        "crypto",
        "new",
    }


@pytest.mark.parametrize(
    ("tags", "runs"),
    [
        (["py2-none-any", "py3-none-any"], True),
        (["cp38-abi3-linux_x86_64"], True),
        (["cp312-cp312-manylinux2014_x86_64"], True),
        (["cp311-cp311-manylinux_2_17_x86_64"], False),
        (["cp313-abi3-manylinux_2_28_x86_64"], False),
    ],
)
def test_only_wheels_for_the_hosts_python_are_copied(tags, runs):
    text = "Wheel-Version: 1.0\n" + "".join(f"Tag: {tag}\n" for tag in tags)
    assert pack.runs_under("3.12", text) == runs


def test_a_pack_runs_from_small_parts_and_names_one_that_is_missing(tmp_path):
    (library := tmp_path / "library").write_text(f"DATA = {os.urandom(20_000)!r}")
    (main := tmp_path / "main").write_text("import sys, lib; print(len(lib.DATA), *sys.argv[1:])")
    (folder := tmp_path / "the pack").mkdir()
    parts = pack.write_parts({"site/lib.py": library}, folder / "libraries.tar.gz", 8192)
    parts += pack.write_parts({"coda/gpu_check.py": main}, folder / "coda.tar.gz")
    pack.finish(folder, parts)
    assert len(parts) > 3 and max(part.stat().st_size for part in parts) == 8192

    def run():
        command, environment = ["bash", folder / "run.sh", "kernel"], {"PYTHON": sys.executable}
        return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)

    assert run().stdout == run().stdout == "20000 kernel\n"
    parts[1].unlink()
    refused = run()
    assert refused.returncode == 2 and parts[1].name in refused.stderr

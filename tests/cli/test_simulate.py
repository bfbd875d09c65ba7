import json

import pytest

from coda.cli.engine_flags import SloFlags, Switches
from coda.cli.simulate import CaseFlags
from coda.engine.compat import versions
from coda.errors import UserError
from coda.sim.estimates import DEPLOYMENTS
from testkit.command import coda
from tests.bench.test_report import read_page
from tests.sim.small import arguments


def simulate(*words):
    return json.loads(coda("simulate", "--json", *words)) | {"wall_s": 0}


@pytest.mark.parametrize("name", DEPLOYMENTS)
def test_each_setup_runs_without_a_trace_and_says_that_it_is_an_estimate(name):
    result = simulate("--setup", name, "--warmup=0", "--duration=20", "--agents=2")
    assert (result["version"], result["simulated"], result["failed"]) == (1, True, 0)
    assert result["output_tps"] > 0
    assert result["model"].startswith(f"{name}, 1 worker")
    assert "estimate" in result["notes"][0]
    assert name in coda("simulate", "--help").replace("-\n", "-").replace(" ", "")


def test_presets_compared_in_one_command_give_what_each_gives_alone(tmp_path):
    flags = arguments(tmp_path)
    results = simulate(*flags, "--policy=coda,vllm", "--policy=paper")["results"]
    assert list(results) == ["coda", "vllm", "paper"]
    assert results["vllm"] | {"wall_s": 0} == simulate(*flags, "--policy=vllm")
    assert results["vllm"]["ttft_s"] != results["paper"]["ttft_s"]


def test_switches_turn_one_preset_into_another(tmp_path):
    flags = [*arguments(tmp_path), "--workers=2", "--agents=16"]
    switches = ["--routing=session", "--admission=fewest-blocks", "--reclaim=tool-aware"]
    assert simulate(*flags, "--policy=vllm", *switches) == simulate(*flags, "--policy=cachewise")


def test_the_policy_aims_at_the_slo_that_it_is_judged_by():
    [case] = CaseFlags().cases(Switches(), SloFlags(slo_ttft=2, slo_tbt_ms=50), agents=1).values()
    assert (case.slo.ttft_s, case.slo.tbt_ms) == (2, 50)
    assert case.policy.slo.ttft_ms(16_000) == 3000


def test_tier_sizes_are_the_hosts(tmp_path):
    flags = [*arguments(tmp_path), "--workers=2", "--agents=16"]
    assert simulate(*flags, "--dram=8MiB", "--disk-size=16MiB") == simulate(*flags)
    apart = simulate(*flags, "--hosts=2", "--dram=4MiB", "--duration=1")
    assert apart["model"].endswith("2 workers on 2 hosts, each with 4 MiB DRAM, 8 MiB disk")
    reuse = simulate(*flags, "--dram=0")["reuse"]
    assert reuse["dram"] == reuse["disk"] == 0


def test_the_table_and_the_report_hold_every_preset(tmp_path):
    report = tmp_path / "report.html"
    printed = coda("simulate", *arguments(tmp_path), "--policy=vllm,coda", "--report", report)
    words, table = printed.split("Simulated for 15 s")
    assert "over the same" in words.splitlines()[0] and "too short to judge" in words
    assert table.splitlines()[1].split()[:2] == ["vllm", "coda"]
    assert read_page(report).cells[:2] == ["vllm", "coda"]


def test_several_seeds_are_compared_together_and_again_from_their_json(tmp_path):
    flags = [*arguments(tmp_path), "--agents=4", "--duration=5", "--seed=1"]
    printed = simulate(*flags, "--policy=vllm,coda", "--seeds=2")
    assert [run["load"]["seed"] for run in printed["runs"]["coda"]] == [1, 2]
    assert printed["results"]["coda"] == printed["runs"]["coda"][0]
    (tmp_path / "runs.json").write_text(json.dumps(printed))
    again = json.loads(coda("compare", tmp_path / "runs.json", "--json"))
    assert again["comparison"] == printed["comparison"] and again["comparison"]["runs"] == 2


def test_a_tier_that_the_profile_did_not_time_is_said_to_be_assumed(tmp_path):
    assert "timed no disk tier: 6.9 GB/s" in coda("simulate", *arguments(tmp_path, load=None))


@pytest.mark.parametrize("command", ["simulate", "plan"])
def test_another_vllm_is_named(command, monkeypatch):
    monkeypatch.setattr(versions, "vllm", lambda: "0.99.0")
    with pytest.raises(UserError, match=r"0\.99\.0 is installed.* needs vllm=="):
        coda(command, "--duration=1")


@pytest.mark.parametrize("command", ["simulate", "plan"])
@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--setup=a100"], "Unknown setup 'a100'. Choose one of a100-qwen3-30b"),
        (["--setup", "x" * 5000], "Unknown setup"),
        (["--setup", __file__], "is damaged"),
        (["--policy=coda,fastest"], "Unknown policy 'fastest'"),
        (["--workers=3", "--hosts=2"], "cannot be divided evenly"),
        (["--dram=lots"], "not a size"),
        (["--dram=1MiB"], "must hold a block of 24 MiB"),
        (["--dram=9000TB"], "At most 96 TiB"),
        (["--dram=0", "--disk-size=1TB"], "loads through DRAM"),
        (["--duration=nan"], "--duration must be above 0"),
        (["--max-context=10"], "No round fits"),
        (["--report", __file__], "exists and is no report"),
        (["--report", f"{__file__}/report.html"], "a folder that exists"),
    ],
)
def test_a_mistake_is_named(command, flags, message):
    with pytest.raises(UserError, match=message):
        coda(command, *flags)

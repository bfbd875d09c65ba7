import json
import shlex

import pytest
import typer

from coda.cli.main import app
from coda.cli.plan import _serve_line
from coda.errors import UserError
from coda.settings import PRESETS, parse_size
from coda.sim import setups
from coda.sim.batch import Case
from testkit.command import coda
from tests.bench.test_report import read_page
from tests.sim.small import arguments, load


def test_capacity_is_the_last_load_at_which_simulate_meets_the_target(tmp_path):
    flags = arguments(tmp_path)
    plan = json.loads(coda("plan", *flags, "--policy=vllm,paper", "--json"))
    agents = plan["agents"]

    def attainment(count):
        words = ("--policy", plan["policy"], "--agents", count, "--json")
        return json.loads(coda("simulate", *flags, *words))["slo_attainment"]

    assert attainment(agents) >= 0.9 > attainment(agents + 1)
    assert agents == max(option["agents"] for option in plan["policies"]) > 1
    upgrades = {option["label"]: option for option in plan["upgrades"]}
    assert list(upgrades) == ["8 MiB DRAM", "16 MiB disk", "2 workers"]
    assert upgrades["2 workers"]["agents"] > agents
    assert plan["tau_policy"] == "paper"
    assert [tau["tau_ms"] for tau in plan["tau_sweep"]] == [500, 2000, 5000, 20_000, 60_000]


def test_an_slo_that_one_agent_misses_gives_no_capacity(tmp_path):
    report = tmp_path / "plan.html"
    printed = coda(
        "plan", *arguments(tmp_path), "--slo-tbt-ms=1", "--slo-ttft=2", "--report", report
    )
    assert printed.startswith("Capacity, simulated: 0 developers, 0 agents")
    assert "Even one agent misses the SLO" in printed
    command = (
        "coda serve 'my model' --policy=coda --slo-ttft=2.0 --slo-ttft-ms-per-1k=62.5 "
        "--slo-tbt-ms=1.0 --dram=4MiB --disk=kv-cache --disk-size=8MiB"
    )
    assert command in printed.splitlines()[:7]
    page = read_page(report)
    assert command in page.text and len(page.plots) == 2 and "Tau" not in printed


def test_a_window_in_which_nothing_ends_is_refused(tmp_path):
    with pytest.raises(UserError, match="Raise --duration"):
        coda("plan", *arguments(tmp_path), "--warmup=0", "--duration=0.001")


def test_coda_serve_understands_the_line():
    case = Case(load(), setups.named("8xa100-qwen3-235b"), PRESETS["paper"], num_workers=2)
    words = shlex.split(_serve_line(case, "paper", ["--tau-ms=500.0"]))
    root = typer.main.get_command(app)
    parent = root.make_context("coda", words[1:])
    given = root.commands[words[1]].make_context("serve", words[2:], parent).params
    assert (given["workers"], given["policy"], given["tau_ms"]) == (2, "paper", 500)
    assert parse_size(given["dram"]) == 2 * case.setup.capacity.dram_bytes
    assert "--tensor-parallel-size=8" in given["arguments"]

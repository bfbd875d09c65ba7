"""The alert rules, the Grafana dashboard and the docs, against the metrics that exist."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.gateway.history.rig import coda_worker, play
from tests.gateway.mocks import rig_of

ROOT = Path(__file__).parents[2]
ALERTS = (ROOT / "deploy/monitoring/alerts.yml").read_text()
PANELS = json.loads((ROOT / "deploy/monitoring/grafana.json").read_text())["panels"]
QUERIES = [target["expr"] for panel in PANELS for target in panel["targets"]]
VLLM_METRICS = (
    'vllm:prompt_tokens_cached_by_source_total{source="host"} 1\n'
    "vllm:prefix_cache_queries_total 1\n"
    "vllm:not_passed_on_total 1\n"
)
needs_promtool = pytest.mark.skipif(not shutil.which("promtool"), reason="needs promtool")


def promtool(*arguments, text=None):
    done = subprocess.run(["promtool", *arguments], input=text, text=True, capture_output=True)
    assert done.returncode == 0, done.stdout + done.stderr


async def scrape(passed_on):
    worker = coda_worker(off=["disk"])
    worker.metrics = lambda: passed_on
    async with rig_of([worker]) as rig:
        await play(rig)
        return await (await rig.client.get(rig.url + "/metrics")).text()


async def test_a_part_that_a_worker_reports_as_off_is_in_the_metrics():
    families = text_string_to_metric_families(await scrape(""))
    [off] = [family for family in families if family.name == "coda_gateway_worker_part_off"]
    assert [(sample.labels["part"], sample.value) for sample in off.samples] == [("disk", 1)]


async def test_every_metric_and_label_that_a_rule_or_a_panel_names_exists():
    families = text_string_to_metric_families(await scrape(VLLM_METRICS))
    labels = {s.name: {"job", *s.labels} for family in families for s in family.samples}
    used = re.findall(r"\b((?:coda_|vllm:)\w+)(?:\{(.*?)\})?", "\n".join([ALERTS, *QUERIES]))
    assert len(used) > len(QUERIES)
    for name, selector in used:
        assert set(re.findall(r"(\w+)=", selector)) <= labels[name], name


async def test_every_metric_is_in_the_manual():
    manual = (ROOT / "docs/operations.md").read_text()
    names = re.findall(r"^# TYPE coda_gateway_(\w+)", await scrape(""), re.MULTILINE)
    assert len(names) > 20
    assert [n for n in names if f"`{n}`" not in manual and not n.endswith("_created")] == []


def test_every_alert_has_its_section_in_the_runbook():
    sections = re.findall(r"^## (\w+)", (ROOT / "docs/runbook.md").read_text(), re.MULTILINE)
    assert re.findall(r"alert: (\w+)", ALERTS) == sections != []


@needs_promtool
async def test_metrics_follow_the_naming_conventions():
    promtool("check", "metrics", text=await scrape(""))


@needs_promtool
def test_each_alert_fires_when_it_should_and_only_then():
    cases = Path(__file__).with_name("alerts.test.yml")
    assert all(name in cases.read_text() for name in re.findall(r"alert: (\w+)", ALERTS))
    promtool("test", "rules", cases)


@needs_promtool
def test_every_panel_has_a_valid_query(tmp_path):
    rules = [
        {"record": f"panel{i}", "expr": query.replace("$__rate_interval", "1m")}
        for i, query in enumerate(QUERIES)
    ]
    (tmp_path / "rules.yml").write_text(json.dumps({"groups": [{"name": "a", "rules": rules}]}))
    promtool("check", "rules", tmp_path / "rules.yml")

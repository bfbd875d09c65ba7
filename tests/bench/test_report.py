import asyncio
import base64
import sys
from dataclasses import replace
from html.parser import HTMLParser
from xml.etree import ElementTree

import pytest

from coda.bench.metrics import CacheCounts
from coda.bench.report import write_report
from coda.bench.report_page import check_destination
from coda.errors import UserError
from tests.bench.mocks import mock_server
from tests.bench.test_metrics import record, result_of


class _Page(HTMLParser):
    def __init__(self):
        super().__init__()
        self.tags, self.cells, self.plots, self.text = [], [], {}, ""

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)
        if tag == "img":
            data = dict(attrs)["src"].removeprefix("data:image/svg+xml;base64,")
            svg = self.plots[dict(attrs)["alt"]] = base64.b64decode(data, validate=True).decode()
            assert ElementTree.fromstring(svg).tag.endswith("svg")

    def handle_data(self, data):
        self.text += data
        if self.tags and self.tags[-1] in ("th", "td") and data.strip():
            self.cells.append(data)


def read_page(path):
    page = _Page()
    page.feed(path.read_text())
    assert not {"script", "link", "a", "iframe"} & set(page.tags)
    return page


def report_of(folder, **results):
    write_report({name: [result] for name, result in results.items()}, folder / "report.html")
    return read_page(folder / "report.html")


def test_the_table_and_the_plots_show_the_results(tmp_path):
    cache = CacheCounts(16_000, {"gpu": 6000, "disk": 2000})
    quick = result_of(record(11, [11.5, 11.55], cached=8000), cache=cache)
    slow = result_of(record(11, [18.3, 18.35], cached=8000), cache=cache)
    page = report_of(tmp_path, quick=quick, slow=slow)
    row = page.cells.index("Longest wait, s")
    assert page.cells[row + 1 : row + 4] == ["0.5", "7.3", "lower"]
    assert "<!-- 7.3 -->" in page.plots["Longest wait for a token, s (lower is better)"]
    sources = page.plots["Where prompt tokens came from, %"]
    assert "<!-- Disk -->" in sources and "<!-- DRAM -->" not in sources
    assert "Simulated" in page.text
    assert page.text.index("quick has the lowest task time") < page.text.index("Task time, mean")
    assert "too short to judge" in page.text and "Useful tokens are" in page.text


def test_a_servers_text_stays_text_even_with_nothing_measured(tmp_path):
    text = '</title><script>alert("$\\x$")</script>'
    page = report_of(tmp_path, only=replace(result_of(), model=text, errors={text: 2}))
    assert page.text.count(text) == 3
    assert page.cells[page.cells.index("First token p95, s") + 1] == "-"


def test_only_a_page_may_be_replaced(tmp_path):
    write_report({"a": [result_of()]}, tmp_path / "earlier")
    check_destination(tmp_path / "earlier")
    (tmp_path / "trace.jsonl").write_text("{}")
    with pytest.raises(UserError, match="is no report"):
        check_destination(tmp_path / "trace.jsonl")
    with pytest.raises(UserError, match="give a file's name"):
        check_destination(tmp_path)


async def test_bench_writes_a_report_that_says_it_was_measured(tmp_path):
    flags = ("--scale=0.002", "--output-scale=0.01", "--max-gap=0", "--duration=1")
    async with mock_server() as mock:
        command = (sys.executable, "-m", "coda.cli", "bench", "--url", mock.url, *flags)
        process = await asyncio.create_subprocess_exec(*command, "--report", tmp_path / "r.html")
        assert await process.wait() == 0
    page = read_page(tmp_path / "r.html")
    assert "Measured for 1 s" in page.text and "Task time, s (lower is better)" in page.plots

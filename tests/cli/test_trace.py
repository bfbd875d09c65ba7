import gzip
import json

import pytest
from typer.testing import CliRunner

from coda.cli.trace import app
from coda.errors import UserError
from coda.traces.generate import generate
from coda.traces.read import read_trace
from tests.traces.samples import CLAUDE_LOG, SECRET, claude_reply, jsonl


def trace(*args):
    result = CliRunner().invoke(app, list(map(str, args)), catch_exceptions=False)
    assert result.exit_code == 0
    return result


@pytest.fixture
def log(tmp_path):
    rows = [*CLAUDE_LOG, claude_reply(20, "c", 200, tool=SECRET)]
    (tmp_path / "log").write_text(jsonl(rows) + SECRET)
    return tmp_path / "log"


def test_stats_gives_totals_growth_and_reuse(log):
    stats = json.loads(trace("stats", log, "--json").stdout)
    totals = ("version", "sessions", "rounds", "input_tokens", "output_tokens", "tool_calls")
    assert [stats[key] for key in totals] == [1, 1, 3, 500, 21, 3]
    assert (stats["reuse"], stats["tool_follow_up_reuse"]) == (307 / 500, 107 / 200)
    assert stats["distributions"]["context_growth"]["max"] == 2
    assert stats["tool_s"]["Bash"]["p50"] == 7


@pytest.mark.parametrize("command", [["stats"], ["stats", "--json"], ["convert"]])
def test_no_text_from_a_log_reaches_the_output(log, command):
    result = trace(*command, log)
    assert "Bash" in result.stdout
    assert "lines skipped: 1" in result.stderr
    assert "private" not in result.output


def test_stats_draws_plots_on_request(log, tmp_path):
    trace("stats", log, "--plot", tmp_path / "plot.svg")
    assert "Context growth" in (tmp_path / "plot.svg").read_text()


def test_converted_trace_is_versioned_and_reads_back_the_same(log, tmp_path):
    output = tmp_path / "out.jsonl.gz"
    trace("convert", log, "-o", output)
    assert gzip.decompress(output.read_bytes()).startswith(b'{"format":"coda-trace","version":2}')
    assert read_trace([output]).sessions == read_trace([log]).sessions


def test_generated_trace_reads_back_the_same(tmp_path):
    trace("generate", tmp_path / "out", "--sessions", 3, "--seed", 5)
    assert read_trace([tmp_path / "out"]).sessions == generate(3, 5)


def test_existing_file_is_replaced_only_with_force(log):
    before = log.read_bytes()
    with pytest.raises(UserError, match="--force"):
        trace("convert", log, "-o", log)
    assert log.read_bytes() == before
    trace("convert", log, "-o", log, "--force")
    assert log.read_bytes().startswith(b'{"format":"coda-trace"')
    assert read_trace([log]).sessions


def test_unwritable_output_names_the_cause(log, tmp_path):
    with pytest.raises(UserError, match="No such file or directory"):
        trace("convert", log, "-o", tmp_path / "missing" / "out")

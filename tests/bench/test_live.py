import asyncio
import json

import pytest

from coda import wire
from coda.bench import client, live
from coda.bench.workload import Load
from coda.errors import UserError
from coda.settings import Slo
from coda.traces.model import Round, ToolCall
from tests.bench.mocks import mock_server

SESSION = [
    Round(20_000, 5, (ToolCall("Bash", 1234.5), ToolCall("Read", 7)), gap_ms=1),
    Round(30_000, 4, (), gap_ms=1),
    Round(18_000, 3, None, after_compaction=True),
]


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(live, "PAUSE_AFTER_FAILURE_S", 0.001)
    monkeypatch.setattr(live, "PROGRESS_INTERVAL_S", 0.005)
    monkeypatch.setattr(client, "RETRY_PAUSES_S", (0.05, 0.05))


async def bench(mock, *, requests=3, session=SESSION, scale=0.01, **options):
    """Runs one agent until `requests` have ended, however slow the machine is."""
    stop = asyncio.Event()

    def on_progress(_, num_completed, num_failed):
        if num_completed + num_failed >= requests:
            stop.set()

    load = Load(agents=1, scale=scale, duration_s=30)
    return await live.run_bench(
        [session], load, Slo(), url=mock.url, on_progress=on_progress, stop=stop, **options
    )


async def test_prompt_holds_the_last_prompt_and_the_servers_real_output():
    async with mock_server() as mock:
        await bench(mock)
    first, second, compacted = mock.seen[:3]
    assert [len(seen.body["prompt"]) for seen in mock.seen[:3]] == [200, 300, 180]
    assert second.body["prompt"][:205] == first.body["prompt"] + first.output
    assert compacted.body["prompt"][:150] == first.body["prompt"][:150]
    assert compacted.body["prompt"][150:] != first.body["prompt"][150:180]
    assert (first.body["max_tokens"], first.body["ignore_eos"]) == (5, True)


async def test_runs_and_replays_share_only_the_system_prefix():
    async with mock_server() as mock, mock_server() as later:
        await bench(mock, requests=4)
        await bench(later)
    openings = [mock.seen[0], mock.seen[3], later.seen[0]]
    assert len({tuple(seen.body["prompt"][:150]) for seen in openings}) == 1
    assert len({tuple(seen.body["prompt"][150:166]) for seen in openings}) == 3
    assert len({seen.headers[wire.SESSION_HEADER] for seen in openings}) == 3
    assert len({seen.headers[wire.SESSION_HEADER] for seen in mock.seen[:3]}) == 1


async def test_background_agents_lower_their_class_and_are_reported_apart():
    load = Load(agents=1, background_agents=2, scale=0.01, duration_s=0.3)
    async with mock_server() as mock:
        result = await live.run_bench([SESSION], load, Slo(), url=mock.url)
    classes = [seen.headers.get(wire.CLASS_HEADER) for seen in mock.seen[:3]]
    assert (classes.count(None), classes.count(wire.BACKGROUND)) == (1, 2)
    agents = {name: {task.agent for task in r.task_log} for name, r in result.classes.items()}
    assert agents == {wire.INTERACTIVE: {0}, wire.BACKGROUND: {1, 2}}


async def test_server_learns_tool_names_but_no_durations():
    async with mock_server() as mock:
        await bench(mock)
    assert json.loads(mock.seen[0].headers[wire.TOOLS_HEADER]) == ["Bash", "Read"]
    assert json.loads(mock.seen[1].headers[wire.TOOLS_HEADER]) == []
    assert wire.TOOLS_HEADER not in mock.seen[2].headers


async def test_reuse_comes_from_usage_and_is_divided_by_the_servers_counters():
    async with mock_server() as mock:
        result = await bench(
            mock, session=[*SESSION[:1], Round(30_000, 4, (), 1e6), SESSION[2]], requests=2
        )
    total = 205 / 500
    assert result.reuse == pytest.approx(
        {"total": total, "gpu": total * 0.75, "dram": total / 4, "disk": 0, "recomputed": 1 - total}
    )
    assert result.output_tps * result.window_s == pytest.approx(9)
    assert result.useful_tps * result.window_s == pytest.approx(200 + 5 + 95 + 4)


async def test_heartbeats_and_empty_chunks_are_not_tokens():
    async with mock_server(first_token_s=0.1) as mock:
        result = await bench(mock, requests=1)
    assert result.ttft_s.p50 >= 0.09


async def test_echoed_prompt_of_a_long_context_is_read():
    async with mock_server() as mock:
        result = await bench(mock, requests=1, session=[Round(300_000, 2)], scale=1)
    assert (result.failed, bool(result.requests)) == (0, True)


@pytest.mark.parametrize("server", [{"gives_token_ids": False}, {"is_strict": True}])
async def test_server_without_vllms_extensions_is_measured_with_a_note(server):
    session = [SESSION[0], Round(30_000, 4, (), 1e6), SESSION[2]]
    async with mock_server(**server) as mock:
        result = await bench(mock, session=session, requests=2)
    assert result.failed == 0
    assert result.output_tps * result.window_s == pytest.approx(9)
    assert mock.seen[1].body["prompt"][:200] == mock.seen[0].body["prompt"]
    assert any("no token ids" in note for note in result.notes)


async def test_ttft_includes_retries():
    async with mock_server(faults=[503, 429]) as mock:
        result = await bench(mock, requests=1)
    assert result.failed == 0
    assert result.ttft_s.max >= 0.09


@pytest.mark.parametrize(
    ("faults", "cause"),
    [
        ([503] * 3, "HTTP 503: no  [31mroom"),
        ([400], "HTTP 400: no  [31mroom"),
        (["cut"], "the stream was cut off"),
        (["error"], "error in the stream: The server had an error while processing your request."),
        (["garbage"], "the stream holds an event that is not a completion"),
    ],
)
async def test_failure_is_counted_with_its_cause_and_the_session_goes_on(faults, cause):
    async with mock_server(faults=list(faults)) as mock:
        result = await bench(mock)
    assert result.errors == {cause: 1}
    assert result.requests >= 2
    assert result.slo_attainment < 1


async def test_run_ends_on_time_when_the_server_hangs_and_shows_the_wait():
    load = Load(agents=1, scale=0.01, duration_s=0.5)
    async with mock_server(faults=["hang"]) as mock:
        result = await live.run_bench([SESSION], load, Slo(0.01, 0), url=mock.url)
    assert (result.requests, result.overdue, result.slo_attainment) == (0, 1, 0)
    assert result.longest_wait_s == pytest.approx(result.window_s, abs=0.3)


async def test_servers_context_limit_leaves_out_longer_rounds():
    async with mock_server(max_model_len=250) as mock:
        result = await bench(mock)
    assert result.rounds_left_out == 1
    assert max(len(seen.body["prompt"]) for seen in mock.seen) == 200


async def test_api_key_is_sent_and_its_lack_is_named():
    async with mock_server(api_key="secret") as mock:
        assert (await bench(mock, api_key="secret")).requests >= 3
        with pytest.raises(UserError, match="--api-key"):
            await bench(mock)


async def test_wrong_model_ends_the_run_at_once():
    async with mock_server() as mock:
        with pytest.raises(UserError, match="model does not exist"):
            await bench(mock, model="other", requests=100)


async def test_server_that_rejects_every_request_ends_the_run():
    async with mock_server(faults=[400] * 100) as mock:
        with pytest.raises(UserError, match="served no request: HTTP 400"):
            await bench(mock, requests=100)


@pytest.mark.parametrize(
    "text", ["h:1", "http://h:1/", "http://h:1/v1", "http://h:1/v1/", "http://h:1/v1/completions"]
)
def test_url_is_taken_as_people_write_it(text):
    assert str(client.base_url(text) / "v1/models") == "http://h:1/v1/models"


@pytest.mark.parametrize("text", ["", "ftp://h", "http://h:port", "http://h:99999", "http://["])
def test_bad_url_is_refused(text):
    with pytest.raises(UserError, match="not a server's URL"):
        client.base_url(text)

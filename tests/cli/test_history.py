"""`coda why` and `coda usage`, against real gateways and their files."""

import asyncio
import contextlib
import csv
import json
import re
from datetime import UTC, datetime

import pytest
from typer.testing import CliRunner

from coda.cli.history.times import parse_moment
from coda.cli.main import app
from coda.errors import UserError
from testkit.command import coda
from testkit.servers import free_port
from tests.gateway.answers import DONE, chat_chunk
from tests.gateway.history.rig import ADMIN, ANN, coda_worker, in_file, play, report, with_keys
from tests.gateway.mocks import gateway_before, rig_of, running

NAMES = {
    "=HYPERLINK(A1)": "'=HYPERLINK(A1)",
    "+1+1": "'+1+1",
    "@SUM(A1)": "'@SUM(A1)",
    "a;-2+3": "a;'-2+3",
    "007": "'007",
    'Zoë, "Z"': 'Zoë, "Z"',
    "a\x1b[2J\u202e": "a\\x1b[2J\\u202e",
}


async def run(*words):
    return await asyncio.to_thread(coda, *words)


async def test_why_explains_a_request_by_its_id_and_a_user_by_the_time(tmp_path):
    async def waits_for_memory(seen):
        await asyncio.sleep(0.4)
        report(seen, {"memory": 350, "prefill": 30})
        return await seen.stream(chat_chunk({"content": "a"}), DONE)

    async with rig_of([worker := coda_worker()], **with_keys(tmp_path)) as rig:
        await play(rig, ANN, request_id="quick")
        worker.script = waits_for_memory
        await play(rig, ANN, request_id="slow")
        # A gateway that is down does not hide what the others know.
        ask = "why", f"--url=http://127.0.0.1:{free_port()}", f"--url={rig.url}/v1/"
        text = " ".join((await run(*ask, "chatcmpl-slow", f"--api-key={ANN}")).split())
        assert "Request slow, from Ann for mock, at " in text
        assert re.search(r"time, 350 ms, or \d+%, was spent waiting for room in KV memory\.", text)
        assert "45,000 were cached (15,000 from the GPU, 30,000 from DRAM)" in text
        ask += (f"--api-key={ADMIN}",)
        text = await run(*ask, "--user=Ann", "--at=1 min ago")
        assert re.search(r"2\srequests\sof\sAnn\stook.*Request slow.*others:.*quick", text, re.S)
        (found,) = json.loads(await run(*ask, "slow", "--json"))["requests"]
        assert found["parts_ms"]["memory"] == 350 and "It took" in found["explanation"]
        for words, complaint in (
            (("--user=Ann", "--at=2020-01-01T10:00Z"), "No request of Ann was open.*begins at"),
            (("slow", "--api-key=mallory-key"), "has the id slow. This key shows only its own"),
            (("slow", "--api-key=wrong"), "None of the histories could be read"),
        ):
            with pytest.raises(UserError, match=complaint):
                await run(*ask, *words)


async def test_usage_adds_up_gateways_counts_a_shared_file_once_and_keeps_names_text(tmp_path):
    keys = {f"key{number}": name for number, name in enumerate(NAMES)}
    paths = [tmp_path / name for name in ("one", "one", "two")]
    async with running([coda_worker()]) as workers, contextlib.AsyncExitStack() as stack:
        rigs = []
        for path in paths:
            gateway = gateway_before(workers, **with_keys(tmp_path, keys), **in_file(path))
            rigs.append(rig := await stack.enter_async_context(gateway))
            await rig.gateway.wait_ready()
            for key in keys:
                await rig.round(headers={"x-api-key": key})
        urls = [f"--url={rig.url}" for rig in rigs]
        await run("usage", *urls, "--api-key=key0")  # Each gateway writes what it holds.
        live = json.loads(await run("usage", *urls, f"--api-key={ADMIN}", "--json"))
        own = json.loads(await run("usage", *urls, "--api-key=key4", "--by=user,day", "--json"))
        with pytest.raises(UserError, match="Cannot reach"):  # A part would pass for the whole.
            await run("usage", urls[0], f"--url=http://127.0.0.1:{free_port()}", "--api-key=key0")
    (row,) = own["rows"]
    assert (row["user"], row["day"]) == ("007", own["until"])
    assert (row["requests"], row["tasks"], row["gpu_s"]) == (3, 3, 0.75)
    assert (row["prompt_tokens"], row["cached_tokens"], row["output_tokens"]) == (
        150_000,
        135_000,
        3,
    )
    assert [row["user"] for row in live["rows"]] == sorted(NAMES)

    files = [f"--file={path}" for path in paths]
    assert json.loads(coda("usage", *files, "--json")) == live
    month = f"--month={datetime.now(UTC):%Y-%m}"
    sheet = list(csv.DictReader(coda("usage", *files, month, "--csv").splitlines()))
    assert {row["user"] for row in sheet} == set(NAMES.values())
    table = coda("usage", *files, "--by=user").split("\n")
    assert all(line.isprintable() for line in table) and table[-2].split()[:2] == ["Total", "21"]
    assert json.loads(coda("usage", *files, "--until=yesterday", "--json"))["rows"] == []
    assert "Request " in coda("why", *files, "--user=007")


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        ("why", "Name a request"),
        ("why id --user=Ann", "Name a request"),
        ("why --at=teatime", "Cannot read the time"),
        ("why --at=2026-01-31", "Cannot read the time"),
        ("why --at=25:00", "Cannot read the time"),
        ("usage --by=colour", "--by takes some of"),
        ("usage --month=2026-13", "a month like"),
        ("usage --since=2026-02-01 --until=2026-01-01", "is after"),
        ("usage --csv --json", "either"),
        (f"usage --file={__file__}", "is not a history"),
        (f"usage --file={__file__}.absent", "No such file"),
        ("gateway --worker=http://127.0.0.1:1 --history-size=5kB", "at least 1MiB"),
    ],
)
def test_mistake_is_named(words, complaint):
    error = CliRunner().invoke(app, words.split()).exception
    assert isinstance(error, UserError) and complaint in str(error)


@pytest.mark.parametrize(
    ("text", "meant"),
    [
        ("9:05", datetime(2026, 3, 1, 9, 5)),
        ("14:30:10", datetime(2026, 2, 28, 14, 30, 10)),
        ("Yesterday 09:05", datetime(2026, 2, 28, 9, 5)),
        ("90 mins ago", datetime(2026, 3, 1, 10, 30)),
        ("2026-01-31 14:30", datetime(2026, 1, 31, 14, 30)),
        ("2026-01-31T14:30+02:00", datetime(2026, 1, 31, 12, 30, tzinfo=UTC)),
    ],
)
def test_moment_is_read_as_people_write_it(text, meant):
    assert parse_moment(text, datetime(2026, 3, 1, 12)) == meant.timestamp()

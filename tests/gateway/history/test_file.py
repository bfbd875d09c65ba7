"""The history's file: restarts, crashes, limits, and files that must be left alone."""

import asyncio
import contextlib
import os
import random
import resource
import signal
import sqlite3
import threading
import time

import aiohttp
import pytest

from coda.gateway.config import MIB
from coda.gateway.history import file, keeper
from coda.gateway.history.figures import Source, outcome_of
from coda.gateway.history.ledger import Changes
from coda.gateway.history.record import CUT_OFF, ID_TIME_SHIFT, Record
from coda.gateway.history.store import Batch, Store
from testkit.servers import CODA
from testkit.servers import running as running_command
from tests.gateway.answers import CHAT
from tests.gateway.history.rig import (
    ADMIN,
    ANN,
    ask,
    coda_worker,
    drain,
    in_file,
    play,
    records,
    sql,
    usage_by_user,
    with_keys,
)
from tests.gateway.mocks import (
    Rig,
    conversation,
    gateway_before,
    rig_of,
    running,
    stay_queued,
    until,
)

DAY_S = 86400


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setattr(keeper, "RETRY_S", 0.02)
    monkeypatch.setattr(file, "LOCK_WAIT_S", 0.02)
    return tmp_path / "a folder?" / "history #1.sqlite"


def fill(store, ages_s):
    changes = Changes()
    for serial, age_s in enumerate(ages_s):
        at_ms, id_ = int((time.time() - age_s) * 1000), random.randbytes(16).hex()
        record = Record(id=at_ms << ID_TIME_SHIFT | serial, arrived_ms=at_ms, request_id=id_)
        changes.records[record.id] = record
        changes.use(record)
        changes.count(at_ms // 1000, Source("w", "", "", "", ""), outcome_of(record))
    store.write([Batch.of(changes)])
    while store.prune():
        pass


def filled(path, num_requests):
    store = Store(path, 30 * DAY_S, 100 * MIB)
    fill(store, range(num_requests))
    store.close(is_sound=True)


async def test_requests_usage_and_drains_survive_a_restart(path, tmp_path):
    config = in_file(path) | with_keys(tmp_path)
    async with running([coda_worker(), coda_worker(), coda_worker()]) as workers:
        async with gateway_before(workers, **config) as rig:
            await rig.gateway.wait_ready(3)
            for worker in workers[:2]:
                await drain(rig, worker.url)
            await drain(rig, workers[1].url, method="DELETE")
            await rig.round(headers={"x-api-key": ANN})  # Its account is still to come.
        async with gateway_before(workers, **config) as rig:
            await rig.gateway.wait_ready(3)
            assert rig.available == [False, True, True]
            (found,) = await records(rig, ANN)
            today = (await rig.gateway.history.usage_today())[found.user_id]
            assert (today.prompt_tokens, today.output_tokens) == (50_000, 1)
            await rig.gateway.pool.remove(workers[0].url)
        async with gateway_before(workers, **config) as rig:
            await until(lambda: all(rig.available))


async def test_drain_follows_a_named_worker_to_its_new_port(path):
    for was_drained in (False, True):
        async with running(1) as (mock,), rig_of(0, admin_key=ADMIN, **in_file(path)) as rig:
            assert rig.gateway.pool.add(mock.url, name="worker 0").is_draining == was_drained
            await drain(rig, mock.url)


async def test_killed_gateway_lacks_only_its_last_two_seconds(path):
    async with running([coda_worker()]) as (worker,), aiohttp.ClientSession() as client:
        command = running_command(*CODA, "gateway", f"--worker={worker.url}", f"--history={path}")
        with contextlib.ExitStack() as stack:
            server = await asyncio.to_thread(stack.enter_context, command)
            rig = Rig(server, [worker], client)
            worker.script, script = stay_queued, worker.script
            held = await rig.post(CHAT, conversation(CHAT, stream=True))
            worker.script = script
            for _ in range(5):
                await rig.round()
            await asyncio.sleep(2)
            server.process.kill()
            held.close()
    async with rig_of(0, **in_file(path)) as rig:
        assert [r.status for r in await records(rig)] == [CUT_OFF, *[200] * 5]
        assert (await usage_by_user(rig))["anyone"].gpu_ms == 5 * 250


async def test_two_gateways_share_one_file(path):
    async with running(1) as workers, contextlib.AsyncExitStack() as stack:
        starts = (stack.enter_async_context(gateway_before(workers, **in_file(path))) for _ in "ab")
        rigs = [await start for start in starts]
        for rig in rigs:
            await rig.gateway.wait_ready()
        await asyncio.gather(*(rig.post() for rig in rigs for _ in range(20)))
        await until(lambda: sql(path, "SELECT sum(requests) FROM days") == [(40,)])
        assert [len(await records(rig)) for rig in rigs] == [40, 40]


def _other_database(path):
    sql(path, "PRAGMA journal_mode = WAL")
    sql(path, "CREATE TABLE requests (a)")


def _newer(path):
    filled(path, 1)
    sql(path, f"PRAGMA user_version = {file.VERSION + 1}")


def _cut_short(path):
    filled(path, 2000)
    os.truncate(path, path.stat().st_size // 2)


def _scribbled(path):
    filled(path, 2000)
    with path.open("r+b") as damaged:
        damaged.seek(path.stat().st_size // 8192 * 4096)
        damaged.write(b"\xff" * 40_000)


@pytest.mark.parametrize(
    ("make", "complaint"),
    [
        (lambda path: path.write_text("My notes.\n"), "not a history"),
        (_other_database, "not a history"),
        (_newer, "format version 2"),
        (_cut_short, "is damaged"),
        (_scribbled, "is damaged"),
    ],
)
async def test_file_that_is_not_ours_or_is_damaged_is_left_alone(make, complaint, path, caplog):
    path.parent.mkdir()
    make(path)
    before = path.read_bytes()
    async with rig_of(1, **in_file(path)) as rig:
        await play(rig)
        answer = await ask(rig, "/history/requests", since=0, until=2**32)
        assert len(answer.requests) == 1 and complaint in answer.problem and not answer.is_in_file
        assert await rig.metric("history_failing") == 1
    assert path.read_bytes() == before
    assert sum(complaint in message for message in caplog.messages) == 1


@pytest.mark.parametrize("make", [os.mkdir, os.mkfifo])
async def test_path_that_is_no_file_costs_no_request(make, tmp_path):
    make(path := tmp_path / "history")
    async with rig_of(1, **in_file(path)) as rig:
        await play(rig)
        assert len(await records(rig)) == 1 and rig.gateway.history.problem


async def test_file_that_is_overwritten_while_serving_is_left_alone(path):
    async with rig_of(1, **in_file(path)) as rig:
        await play(rig)
        await records(rig)
        path.write_bytes(notes := b"My notes.\n" * 1000)
        await play(rig)
        await until(lambda: not rig.gateway.history.is_in_file)
        await play(rig)
    assert path.read_bytes() == notes


async def test_damage_that_only_a_reader_meets_stops_the_writing(path, monkeypatch):
    monkeypatch.setattr(file, "MAX_CHECKED_BYTES", 0)
    _scribbled(path)
    before = path.read_bytes()
    async with rig_of(1, **in_file(path)) as rig:
        query = {"since": 0, "until": 2**32, "user": "nobody"}
        response = await rig.client.get(rig.url + "/history/requests", params=query)
        assert response.status == 503 and "is damaged" in await response.text()
        await until(lambda: not rig.gateway.history.is_in_file)
        await play(rig)
    assert path.read_bytes() == before


@contextlib.contextmanager
def _locked(path):
    with contextlib.closing(sqlite3.connect(path, isolation_level=None)) as db:
        db.execute("BEGIN EXCLUSIVE")
        yield


@contextlib.contextmanager
def _full(path):
    """No file of this process can grow."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


@contextlib.contextmanager
def _hung(path):
    disk, write = threading.Event(), Store.write
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(keeper, "SLOW_S", 0)
        patch.setattr(Store, "write", lambda *arguments: (disk.wait(), write(*arguments)))
        try:
            yield
        finally:
            disk.set()


@pytest.mark.parametrize("trouble", [_locked, _full, _hung])
async def test_requests_go_on_through_trouble_and_are_written_after_it(trouble, path, monkeypatch):
    monkeypatch.setattr(keeper, "TICK_S", 0.02)
    async with rig_of(1, **in_file(path)) as rig:
        history = rig.gateway.history
        with trouble(path):
            await play(rig)
            await until(lambda: history.problem)
            await play(rig)
            await until(lambda: not history.ledger.changes)
            with monkeypatch.context() as patch:
                patch.setattr(keeper, "MAX_BACKLOG_BYTES", 0)
                await play(rig)
                await until(lambda: history.num_dropped)
            assert await rig.metric("history_failing") == 1
        await until(lambda: not history.problem)
        assert (await usage_by_user(rig))["anyone"].requests == len(await records(rig)) == 2
        assert await rig.metric("history_dropped_requests_total") == 1


def test_old_requests_are_dropped_with_their_usage_and_figures(path):
    store = Store(path, 7 * DAY_S, 100 * MIB)
    fill(store, [9 * DAY_S] * 4500 + [6 * DAY_S, 0])
    assert sql(path, "SELECT count(*) FROM requests") == [(2,)]
    assert sql(path, "SELECT sum(requests) FROM days") == [(2,)]
    kept = sql(path, "SELECT step, sum(value) FROM figures GROUP BY step")
    assert kept == [(10, 1), (60, 1), (600, 2), (3600, 2), (21600, 2)]
    store.close(is_sound=True)


def test_file_shrinks_to_its_limit_and_keeps_the_newest_requests_and_all_usage(path):
    filled(path, 12_000)
    assert path.stat().st_size > 1.5 * MIB
    store = Store(path, 30 * DAY_S, MIB)
    fill(store, [0])
    store.close(is_sound=True)
    assert 0.8 * MIB < path.stat().st_size <= MIB
    assert [entry.name for entry in path.parent.iterdir()] == [path.name]
    ((num_kept, span_ms),) = sql(
        path, "SELECT count(*), max(id - (SELECT min(id) FROM requests) >> 20) FROM requests"
    )
    assert 2000 < num_kept < 12_000 and span_ms < (num_kept + 60) * 1000
    assert sql(path, "SELECT sum(requests) FROM days") == [(12_001,)]

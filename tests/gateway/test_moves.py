"""Sessions that leave their host: naming the source, moving a waiting request, handing over."""

import asyncio
import sys
from dataclasses import dataclass, field

import msgspec
import pytest
from aiohttp import web

from coda import wire
from coda.cli.restart import restart
from coda.errors import UserError
from coda.gateway.workers.drain import MAX_IDLE_MS
from coda.gateway.workers.placement import MAX_MOVES, Placement, WorkerState
from coda.policy.routing import Reason, Router
from coda.settings import Routing
from tests.gateway.answers import CHAT, MESSAGES, RESPONSES
from tests.gateway.mocks import (
    MockWorker,
    Seen,
    conversation,
    finishing_on,
    hang,
    rig_of,
    stay_queued,
    until,
)

TOKENS = 100_000
PRICES = {"wait_ms_per_token": 0.02, "prefill_ms_per_token": 0.2}
"""A request lacks room for 2 s where there is none, and takes 20 s to compute."""
FAST, SLOW = 0.005, 1.0
"""Milliseconds to fetch a token."""


def facts(host, fetch=FAST, room=TOKENS, kv_format="f", held=None, **remote):
    remote = {"address": f"10.0.0.{host}:1", "fetch_ms_per_token": fetch, **PRICES, **remote}
    return {
        "host": f"host {host}",
        "kv_format": kv_format,
        "room_tokens": room,
        "remote": wire.Remote(**remote) if fetch else None,
        "sessions": {name: wire.Residency(0, size) for name, size in (held or {}).items()},
    }


def placed(*snapshots, draining=False):
    """Where the session goes, whose KV the first worker holds."""
    books = Placement([WorkerState() for _ in snapshots], Router(Routing.SESSION_MEMORY))
    books.finish(books.place("s", TOKENS, among=books.workers[:1]), prompt_tokens=TOKENS)
    for worker, fields in zip(books.workers, snapshots, strict=True):
        held = {"sessions": {"s": wire.Residency(TOKENS)}} if worker is books.workers[0] else {}
        snapshot = wire.Snapshot(boot_id="a", sequence=1, **fields | held)
        books.end_poll(worker, books.begin_poll(worker), snapshot)
    books.workers[0].available = not draining
    ticket = books.place("s", TOKENS)
    return books.workers.index(ticket.decision.worker), ticket.decision.reason, ticket.source


STAYS, FETCHES = (0, Reason.AFFINITY, ""), (1, Reason.SOONER, "10.0.0.1:1")


@pytest.mark.parametrize(
    ("home", "other", "expected"),
    [
        (facts(1), facts(2), STAYS),
        (facts(1, room=0), facts(2), FETCHES),
        (facts(1, room=TOKENS // 2), facts(2), STAYS),
        (facts(1, room=0), facts(2, SLOW), STAYS),
        (facts(1, room=0), facts(2, fetch_ms=5000), STAYS),
        (facts(1, room=0), facts(2, room=TOKENS - 1), STAYS),
        (facts(1, room=0), facts(2, kv_format="another"), STAYS),
        (facts(1, room=0), facts(2, None), STAYS),
        (facts(1, None, room=0), facts(2), STAYS),
        (facts(1, room=-30 * TOKENS), facts(2, kv_format="another"), (1, Reason.SOONER, "")),
        (facts(1, room=0), facts(1), (1, Reason.MEMORY, "")),
    ],
)
def test_a_session_leaves_its_host_only_for_a_much_sooner_start(home, other, expected):
    assert placed(home, other) == expected


def test_a_draining_worker_is_the_source_and_the_shortest_fetch_wins():
    workers = facts(1), facts(2, room=9 * TOKENS, fetch_ms=5000), facts(3)
    assert placed(*workers, draining=True) == (2, Reason.SOONER, "10.0.0.1:1")


def test_an_address_that_is_none_never_reaches_a_header():
    home = facts(1, address="10.0.0.1:1\r\nX-Coda-User: root")
    assert placed(home, facts(2), draining=True)[2] == ""


@dataclass(eq=False)
class Mover(MockWorker):
    """A worker with a remote tier, which holds every session that it has served or taken over."""

    idle_ms: int = 0
    adopted: list[wire.HandOver] = field(default_factory=list)
    on_hand_over: object = None

    async def _play(self, seen):
        if seen.request.path == wire.CONTEXT_PATH:
            context = wire.Context(seen.json, [b"\xff"], self.idle_ms)
            return web.Response(body=msgspec.json.encode(context))
        if seen.request.path == wire.HAND_OVER_PATH:
            if self.on_hand_over:
                return await self.on_hand_over(seen)
            self.adopted.append(handed := msgspec.json.decode(seen.body, type=wire.HandOver))
            self.snapshot["sessions"][handed.context.session] = wire.Residency(0, TOKENS)
            return web.json_response(TOKENS)
        self.snapshot["sessions"][seen.session] = wire.Residency(TOKENS)
        return await self.script(seen)

    def report_waiting(self, seen, waited_ms):
        waits = {seen.request.headers[wire.TAG_HEADER]: waited_ms}
        self.snapshot["remote"] = msgspec.structs.replace(self.snapshot["remote"], waited_ms=waits)


def fleet(*hosts, **config):
    workers = [Mover(facts(host, room=TOKENS - i)) for i, host in enumerate(hosts or (1, 2))]
    return rig_of(workers, routing=Routing.SESSION_MEMORY, admin_key="k", **config)


async def begin_sessions(rig, *names):
    """On the first worker. Returns their keys."""
    for worker in rig.gateway.workers[1:]:
        worker.available = False
        worker.is_draining = True
    keys = [(await rig.round(session=name)).session for name in names]
    for worker in rig.gateway.workers[1:]:
        worker.set_draining(False)
    await rig.workers[0].published()
    return keys


async def drain(rig, index=0, method="POST"):
    url = f"{rig.url}{wire.DRAIN_PATH}?worker={rig.workers[index].url}"
    return await (await rig.client.request(method, url, headers={"x-api-key": "k"})).json()


def is_done(rig):
    return rig.gateway.pool.drain_status(rig.gateway.workers[0]).done


async def test_only_the_gateway_names_a_source():
    async with fleet(timing={"hand_over_timeout_s": 0}) as rig:
        forged = {wire.SOURCE_HEADER: "10.9.9.9:1", wire.AGE_HEADER: "999999"}
        params = {"remote_kv_source": {"remote_host": "10.9.9.9"}}
        body = conversation(CHAT, kv_transfer_params=params, session_id="s\nu\nt\n10.9.9.9:1\n\n")
        seen = await rig.round(body=body, session="s", headers=forged)
        assert not forged.keys() & seen.request.headers.keys() and b"10.9.9.9" not in seen.body
        await drain(rig)
        seen = await rig.round(session="s", headers=forged)
        assert seen.request.headers.getall(wire.SOURCE_HEADER) == ["10.0.0.1:1"]
        assert wire.SOURCE_HEADER not in (await rig.round(session="s")).request.headers


@pytest.mark.parametrize("path", [CHAT, MESSAGES, RESPONSES])
@pytest.mark.parametrize("is_stream", [True, False])
async def test_a_waiting_request_moves_with_its_kv_and_its_age(path, is_stream):
    async with fleet() as rig:
        old, new = rig.workers
        expected = await (await rig.post(path, conversation(path, stream=is_stream), "a")).read()
        old.script = stay_queued
        body = conversation(path, stream=is_stream)
        asking = asyncio.create_task(rig.post(path, body, "s"))
        await until(lambda: old.num_open)
        old.report_waiting(old.seen[-1], 100)
        await old.published()
        assert not new.seen
        old.report_waiting(old.seen[-1], 5000)
        assert len(await (await asking).read()) == len(expected)
        headers = new.seen[0].request.headers
        assert headers[wire.SOURCE_HEADER] == "10.0.0.1:1" and int(headers[wire.AGE_HEADER]) >= 40
        await until(lambda: not old.num_open and rig.loads == [0, 0])
        assert await rig.metric("routing_decisions_total", reason="moved") == 1
        assert await rig.metric("retries_total") == 0 and all(rig.available)


async def test_a_request_with_output_stays_whatever_a_late_snapshot_says():
    async with fleet() as rig:
        old, new = rig.workers
        old.script = finishing_on(may_end := asyncio.Event())
        response = await rig.post(body=conversation(CHAT, stream=True), session="s")
        await response.content.readany()
        old.report_waiting(old.seen[-1], 5000)
        await old.published()
        may_end.set()
        assert b"[DONE]" in await response.read() and not new.seen


async def test_a_request_is_not_moved_for_ever():
    async def wait(seen):
        seen.worker.report_waiting(seen, 5000)
        await hang(seen)

    async with fleet() as rig:
        rig.script(wait)
        asking = asyncio.create_task(rig.post(session="s"))
        await until(lambda: sum(len(w.seen) for w in rig.workers) > MAX_MOVES)
        await asyncio.gather(*(worker.published() for worker in rig.workers))
        assert sum(len(w.seen) for w in rig.workers) == MAX_MOVES + 1 and sum(rig.loads) == 1
        asking.cancel()


async def test_a_drain_hands_idle_sessions_over_at_once_and_a_busy_one_when_it_ends():
    async with fleet(1, 2, 3) as rig:
        old, *heirs = rig.workers
        *idle, busy = await begin_sessions(rig, "a", "b", "c", "d", "busy")
        old.script = finishing_on(may_end := asyncio.Event())
        response = await rig.post(body=conversation(CHAT, stream=True), session="busy")
        await drain(rig)
        await until(lambda: [len(heir.adopted) for heir in heirs] == [2, 2])
        assert not (await drain(rig))["done"]
        may_end.set()
        await response.read()
        await until(lambda: is_done(rig))
        assert (await drain(rig))["handed_over"] == 5
        assert await rig.metric("worker_sessions_handed_over_total") == 5
        homes = {handed.context.session: heir for heir in heirs for handed in heir.adopted}
        assert homes.keys() == {*idle, busy}
        assert {handed.source for heir in heirs for handed in heir.adopted} == {"10.0.0.1:1"}
        for name in ("a", "b", "c", "d", "busy"):
            seen = await rig.round(session=name)
            assert seen.worker is homes[seen.session]
            assert wire.SOURCE_HEADER not in seen.request.headers


async def test_a_worker_of_the_same_host_is_the_first_heir():
    async with fleet(1, 2, 1) as rig:
        await begin_sessions(rig, "a", "b")
        await drain(rig)
        await until(lambda: is_done(rig))
        assert [handed.source for handed in rig.workers[2].adopted] == ["", ""]


async def test_a_drain_waits_for_a_request_that_still_fetches_from_it():
    async with fleet() as rig:
        old, new = rig.workers
        await begin_sessions(rig, "s")
        old.idle_ms, may_answer = MAX_IDLE_MS + 1, asyncio.Event()

        async def fetch(seen):
            await may_answer.wait()
            return await Seen.answer(seen)

        new.script = fetch
        rig.gateway.workers[0].set_draining(True)
        asking = asyncio.create_task(rig.post(session="s"))
        await until(lambda: new.num_open)
        await drain(rig)
        await old.published()
        assert not is_done(rig)
        may_answer.set()
        await asking
        await until(lambda: is_done(rig))


async def refuse(seen):
    return web.Response(status=500)


async def babble(seen):
    return web.Response(text="[[")


async def hold_only_the_system_prompt(seen):
    return web.json_response(TOKENS // 10)


@pytest.mark.parametrize(
    "fault", [hang, refuse, babble, hold_only_the_system_prompt, "idle for too long"]
)
async def test_a_hand_over_that_fails_ends_in_time_and_leaves_the_session_where_it_was(fault):
    async with fleet(timing={"hand_over_timeout_s": 0.3}) as rig:
        old, new = rig.workers
        [key] = await begin_sessions(rig, "s")
        new.on_hand_over = fault if callable(fault) else None
        old.idle_ms = 0 if callable(fault) else MAX_IDLE_MS + 1
        await drain(rig)
        await until(lambda: is_done(rig) and not rig.gateway.workers[1].num_adopting)
        assert (await drain(rig))["handed_over"] == 0
        assert rig.gateway.placement.sessions[key].worker is rig.gateway.workers[0]


async def test_a_worker_that_leaves_the_list_hands_over_before_it_is_forgotten():
    async with fleet() as rig:
        await begin_sessions(rig, "a", "b", "c")
        rig.gateway.pool.set([rig.workers[1].url])
        await until(lambda: len(rig.gateway.workers) == 1)
        assert len(rig.workers[1].adopted) == 3


TOUCH = f"{sys.executable} -c 'import sys; open(sys.argv[1], \"w\")'"


async def test_restart_takes_each_worker_in_turn_and_leaves_a_drained_one(tmp_path, monkeypatch):
    monkeypatch.setenv(wire.ADMIN_KEY_VARIABLE, "k")
    async with fleet(1, 2, 3) as rig:
        first, second, _ = rig.workers
        await begin_sessions(rig, "s")
        await drain(rig, 2)
        command = f"{TOUCH} {tmp_path}/{{port}}"
        rolling = asyncio.create_task(asyncio.to_thread(restart, rig.url, command, 20))
        for worker, heir, available in [(first, second, [0, 1, 0]), (second, first, [1, 0, 0])]:
            await until((tmp_path / str(worker.port)).exists)
            assert len(heir.adopted) == 1 and rig.available == available
            await worker.kill()
            worker.snapshot["sessions"].clear()
            await worker.start()
        await rolling
        assert rig.available == [True, True, False] and len(list(tmp_path.iterdir())) == 2


@pytest.mark.parametrize(
    ("hosts", "command", "message", "is_left_drained"),
    [
        ((1, 2), None, "did not start its workers", False),
        ((1, 2), "'", "not a command", False),
        ((1,), "true", "only worker in service", False),
        ((1, 2), "false {host}", "`false 127.0.0.1` ended with status 1. It stays drained", True),
        ((1, 2), "no-such-program", "Cannot run no-such-program", True),
        ((1, 2), "true", "has not come back in 0.5 s", True),
    ],
)
async def test_restart_stops_at_the_first_trouble(
    monkeypatch, hosts, command, message, is_left_drained
):
    monkeypatch.setenv(wire.ADMIN_KEY_VARIABLE, "k")
    async with fleet(*hosts) as rig:
        with pytest.raises(UserError, match=message):
            await asyncio.to_thread(restart, rig.url, command, 0.5)
        assert rig.available == [not is_left_drained, True][: len(hosts)]

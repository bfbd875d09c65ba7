"""Gateways and workers of different Coda versions work together."""

import json
from itertools import product

import msgspec
import pytest
from aiohttp import web
from starlette.datastructures import Headers

from coda import wire
from tests.gateway.answers import CHAT, COMPLETIONS
from tests.gateway.mocks import MockWorker, conversation, rig_of, until

FIRST = {
    "version": 1,
    "boot_id": "b",
    "sequence": 1,
    "progress": 5,
    "num_running": 0,
    "num_waiting": 0,
    "decode_lengths": [7],
    "sessions": {"s": [32, 64, 0]},
}
"""All that the first release publishes."""
LATER = FIRST | {
    "sessions": {"s": [32, 64, 0, 128]},
    "mode": "rehearsing",
    "preset": "not-yet-invented",
    "tiers": {"remote": {"used_bytes": 1, "capacity_bytes": 2, "links": 3}},
    "energy_joules": {"gpu": 4},
}


class FirstSnapshot(msgspec.Struct, kw_only=True):
    """As the first release's gateway reads it."""

    version: int = 1
    boot_id: str
    sequence: int
    progress: int = 0
    num_running: int = 0
    num_waiting: int = 0
    decode_lengths: list[int] = []
    sessions: dict[str, tuple[int, int, int]] = {}


def test_the_first_gateway_reads_todays_snapshot():
    today = wire.Snapshot(
        boot_id="b",
        sequence=1,
        progress=5,
        decode_lengths=[7],
        sessions={"s": wire.Residency(32, 64)},
        mode=wire.OBSERVING,
        tiers={"gpu": wire.TierUsage(1, 2)},
    )
    read = msgspec.json.decode(msgspec.json.encode(today), type=FirstSnapshot)
    assert json.loads(msgspec.json.encode(read)) == FIRST


def publishing(fields):
    class Worker(MockWorker):
        async def _handle(self, request):
            if request.path != wire.SNAPSHOT_PATH:
                return await super()._handle(request)
            self.num_snapshots += 1
            return web.json_response(fields | {"sequence": self.num_snapshots})

    return Worker(snapshot={})


async def test_one_gateway_serves_through_earlier_later_and_incompatible_workers():
    workers = [publishing(FIRST), publishing(LATER), publishing(FIRST | {"version": 2})]
    async with rig_of(workers) as rig:
        first, later, incompatible = rig.gateway.workers
        await until(lambda: first.snapshot and later.snapshot and workers[2].num_snapshots)
        assert first.sessions == later.sessions == {"s": wire.Residency(32, 64)}
        assert incompatible.snapshot is None
        served = {(await rig.round(session=f"new {i}")).worker for i in range(6)}
        assert served == set(workers)
        assert await rig.metric("worker_info", mode="rehearsing") == 1


@pytest.mark.parametrize("knows_sessions", [False, True])
async def test_sessions_stay_on_a_worker_that_cannot_list_them(knows_sessions):
    workers = [MockWorker(snapshot={"knows_sessions": knows_sessions}) for _ in range(2)]
    async with rig_of(workers) as rig:
        for _ in range(3):
            seen = await rig.round(session="s")
            await seen.worker.published()
        stays = await rig.metric("routing_decisions_total", reason="affinity")
        assert stays == (0 if knows_sessions else 2)


def as_the_scheduler_sees(seen):
    """The `session_id` that vLLM gives a request once Coda's middleware has passed it on."""
    headers = [(name.lower(), value) for name, value in seen.request.raw_headers]
    return Headers(raw=wire.carry_user(headers)).get(wire.SESSION_HEADER)


async def test_worker_learns_the_user_of_every_call_and_no_client_can_name_another():
    calls = {
        "round": (CHAT, conversation(CHAT), "s"),
        "side call": (CHAT, conversation(CHAT, tools=[]), "s"),
        "no session": (COMPLETIONS, {"prompt": "1"}, None),
        "in the body": (CHAT, conversation(CHAT, session_id="s\nbob"), None),
    }
    users = {}
    async with rig_of(1, api_keys=["ann", "bob"]) as rig:
        for key, (kind, call) in product(("ann", "bob"), calls.items()):
            seen = await rig.round(*call, {"x-api-key": key, wire.USER_HEADER: "bob"})
            session_id = as_the_scheduler_sees(seen)
            assert wire.session_of(session_id) == seen.session
            assert (seen.session is None) == (kind in ("side call", "no session"))
            assert "session_id" not in seen.json
            users.setdefault(wire.user_of(session_id), set()).add(key)
    assert list(users.values()) == [{"ann"}, {"bob"}]
    assert not users.keys() & {"", "bob"}


async def test_worker_learns_the_class_that_a_request_has_lowered_itself_to():
    lowering = [
        ({}, {wire.CLASS_HEADER: "Background"}),
        ({"service_tier": "flex"}, {}),
        ({"priority": 5}, {wire.CLASS_HEADER: "interactive"}),
    ]
    keeping = [({}, {}), ({"service_tier": "priority"}, {}), ({"priority": -5}, {})]
    async with rig_of(1) as rig:
        for case in lowering + keeping:
            seen = await rig.round(CHAT, conversation(CHAT, **case[0]), "s", case[1])
            session_id = as_the_scheduler_sees(seen)
            assert wire.is_background(session_id) == (case in lowering)
            assert wire.session_of(session_id) == seen.session
            assert wire.user_of(session_id) == "anyone"
        assert (await rig.post(headers={wire.CLASS_HEADER: "urgent"})).status == 400


def test_released_gateway_names_the_user_in_the_session_key():
    headers = [(b"x-session-id", b"ann-1f")]
    assert wire.carry_user(headers) == headers
    assert (wire.user_of("ann-1f"), wire.session_of("ann-1f")) == ("ann", "ann-1f")
    assert not wire.is_background("ann-1f")
    assert (wire.user_of(None), wire.session_of("x" * 129)) == ("", None)

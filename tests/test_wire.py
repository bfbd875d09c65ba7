"""Gateways and workers of different Coda versions work together."""

import json

import msgspec
import pytest
from aiohttp import web

from coda import wire
from tests.gateway.mocks import MockWorker, rig_of, until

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

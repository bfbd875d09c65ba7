"""A gateway that restarts or has a twin, and workers of other versions."""

import json

import pytest
from aiohttp import web

from coda import wire
from tests.gateway.answers import APIS, CHAT
from tests.gateway.mocks import MockWorker, conversation, gateway_before, rig_of, running, until

ASIDE = {"mode": wire.STEPPED_ASIDE, "knows_sessions": False}
KEY = {"x-api-key": "key-of-ann"}


async def keep_the_session(seen):
    seen.worker.snapshot["sessions"][seen.session] = wire.Residency(100)
    return await seen.answer()


@pytest.mark.parametrize("is_named", [True, False])
async def test_another_gateway_sends_each_session_to_its_worker_from_its_first_request(is_named):
    async def play(rig, tasks, *later_turns):
        homes = {}
        for task in tasks:
            path = APIS[task % len(APIS)]
            body = conversation(path, f"Task {task}", *later_turns)
            seen = await rig.round(path, body, f"s{task}" if is_named else None, KEY)
            homes[task] = seen.session, seen.worker
        return homes

    workers = [MockWorker({"sessions": {}}, keep_the_session) for _ in range(4)]
    config = {"api_keys": ["key-of-ann"]}
    async with running(workers), gateway_before(workers, **config) as first:
        await first.gateway.wait_ready(4)
        homes = await play(first, range(8))
        assert len({worker for _, worker in homes.values()}) == 4
        async with gateway_before(workers, **config) as second:
            assert await play(second, reversed(range(8)), "Done.", "More") == homes
            later = await play(second, [8, 9])
        await until(lambda: sum(len(w.sessions) for w in first.gateway.workers) == 10)
        assert await play(first, [9, 8], "Done.", "More") == later


class OtherVersion(MockWorker):
    """Publishes `snapshot` as it stands."""

    async def _handle(self, request):
        if request.path == wire.SNAPSHOT_PATH:
            self.num_snapshots += 1
            return web.Response(text=json.dumps(self.snapshot | {"sequence": self.num_snapshots}))
        return await super()._handle(request)


async def test_stock_older_and_newer_workers_all_serve_and_keep_their_sessions():
    async def keep(seen):
        seen.worker.snapshot["sessions"][seen.session] = [100, 0, 0, *seen.worker.more_tiers]
        return await seen.answer()

    older = OtherVersion({"version": 1, "boot_id": "a", "sessions": {}}, keep)
    newer = OtherVersion({"boot_id": "b", "sessions": {}, "mode": "new", "novel": [{}]}, keep)
    older.more_tiers, newer.more_tiers = [], [7]
    unreadable = OtherVersion({"version": 2, "boot_id": "c", "num_running": 99})
    aside = MockWorker(dict(ASIDE))
    workers = [MockWorker(), older, newer, unreadable, aside]
    async with running(workers), gateway_before(workers) as rig:
        await rig.gateway.wait_ready(5)
        homes = {name: (await rig.round(CHAT, session=name)).worker for name in "abcde"}
        assert {*homes.values()} == {*workers}
        for worker in (older, newer, aside):
            await worker.published()
        assert [bool(w.snapshot) for w in rig.gateway.workers] == [False, True, True, False, True]
        assert {name: (await rig.round(CHAT, session=name)).worker for name in "edcba"} == homes
        assert await rig.metric("routing_decisions_total", reason="affinity") == 5


async def test_worker_that_stepped_aside_keeps_its_sessions_beside_a_lighter_one():
    async with rig_of([MockWorker(dict(ASIDE)), MockWorker(dict(ASIDE))]) as rig:
        home = (await rig.round(session="s")).worker
        home.snapshot["num_running"] = 2
        await home.published()
        assert (await rig.round(session="s")).worker is home

"""A gateway with named users, before mock workers that account for their requests' waits."""

import contextlib

from coda import wire
from coda.gateway.net.files import ListFile
from tests.gateway.answers import CHAT, RESPONSES, Turn
from tests.gateway.mocks import MockWorker, conversation, rig_of

MARKUP = "<img src=x onerror=alert(1)>\"'</script>&amp;"
HOSTILE = f'{MARKUP}\r\ncoda_gateway_forged{{a="b"}} 1\n\x1b[2J\u2028\u202e'
ADMIN, ANN, MALLORY = "admin-key", "ann-key", "mallory-key"
SPENT_MS = {"intake": 20, "memory": 4200, "prefill": 310}
GIB = 2**30


def bearer(key):
    return {"Authorization": f"Bearer {key}"} if key else {}


def coda_worker(tools=(), **snapshot):
    async def script(seen):
        turn = Turn(tools=[(name, {}) for name in tools])
        name = seen.request.headers["X-Request-Id"]
        name = f"resp_{turn.id}" if seen.request.path == RESPONSES else f"chatcmpl-{name}"
        seen.worker.snapshot["waits"].append(
            wire.Wait(
                request=f"{name}-0123abcd",
                session=seen.session or "",
                spent_ms=SPENT_MS,
                prompt_tokens=50_000,
                reused_tokens={"gpu": 15_000, "dram": 30_000},
            )
        )
        return await seen.answer(turn)

    tiers = {"gpu": wire.TierUsage(24 * GIB, 32 * GIB), "dram": wire.TierUsage(GIB, 96 * GIB)}
    fields = {"preset": "coda", "tiers": tiers, "num_waiting": 3, "waits": [], **snapshot}
    return MockWorker(snapshot=fields, script=script)


@contextlib.asynccontextmanager
async def keyed(workers, folder, **config):
    keys = folder / "keys"
    keys.write_text(f"{ANN} user=Ann\n{MALLORY} user={MARKUP}\n")
    key_file = ListFile(keys, "--api-key-file")
    async with rig_of(workers, api_key_file=key_file, admin_key=ADMIN, **config) as rig:
        yield rig


async def play(rig, key=None, session="s", path=CHAT, request_id=None, stream=True):
    """One round, whose wait the gateway has heard of."""
    headers = bearer(key) | ({"X-Request-Id": request_id} if request_id else {})
    seen = await rig.round(path, conversation(path, stream=stream), session, headers)
    if seen.worker.snapshot is not None:
        await seen.worker.published()
    return seen


async def get(rig, path, key=None, **query):
    response = await rig.client.get(
        f"{rig.url}/dashboard/{path}", params=query, headers=bearer(key)
    )
    assert response.status == 200, await response.text()
    return await response.json()


async def requests(rig, key=None, **query):
    """The details of every request on the timeline."""
    rows = (await get(rig, "state", key, **query))["sessions"]["shown"]
    serials = sorted(round_["serial"] for row in rows for round_ in row["rounds"])
    return [await get(rig, "request", key, serial=serial) for serial in serials]

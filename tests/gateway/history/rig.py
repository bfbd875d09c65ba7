"""Mock workers that account for their requests, and a gateway with named users and a history."""

import contextlib
import sqlite3

import msgspec

from coda import wire
from coda.gateway.config import HistoryConfig
from coda.gateway.history.questions import REQUESTS_PATH, USAGE_PATH, Answer
from coda.gateway.net.files import ListFile
from tests.gateway.answers import CHAT, Turn
from tests.gateway.mocks import MockWorker, conversation, rig_of

MARKUP = "<img src=x onerror=alert(1)>\"'</script>&amp;"
HOSTILE = f'{MARKUP}\r\ncoda_gateway_forged{{a="b"}} 1\n\x1b[2J\u2028\u202e'
ADMIN, ANN, MALLORY = "admin-key", "ann-key", "mallory-key"
GIB = 2**30
ALL_DAYS = {"since": "2000-01-01", "until": "2100-01-01"}


def bearer(key):
    return {"Authorization": f"Bearer {key}"} if key else {}


def report(seen, spent_ms=None, prompt_tokens=50_000, **fields):
    """Have the worker report that the request has ended, as Coda's does in its next snapshot."""
    tag = seen.request.headers[wire.TAG_HEADER]
    reused = {"gpu": 15_000, "dram": 30_000}
    spent_ms = {"intake": 1, "prefill": 2} if spent_ms is None else spent_ms
    wait = wire.Wait(
        tag, spent_ms=spent_ms, prompt_tokens=prompt_tokens, reused_tokens=reused, tag=tag
    )
    fields = {"output_tokens": 1, "gpu_ms": 250.0, **fields}
    seen.worker.snapshot["waits"].append(wait)
    seen.worker.snapshot["accounts"].append(wire.Account(wait, **fields))


def coda_worker(tools=(), **snapshot):
    async def script(seen):
        report(seen)
        return await seen.answer(Turn(tools=[(name, {}) for name in tools]))

    tiers = {"gpu": wire.TierUsage(24 * GIB, 32 * GIB), "dram": wire.TierUsage(GIB, 96 * GIB)}
    fields = {"preset": "coda", "tiers": tiers, "num_waiting": 3, "waits": [], "accounts": []}
    return MockWorker(snapshot=fields | snapshot, script=script)


def in_file(path, **limits):
    return {"history": HistoryConfig(path=path, **limits)}


def with_keys(folder, names=None):
    keys, names = folder / "keys", names or {ANN: "Ann", MALLORY: MARKUP}
    keys.write_text("".join(f"{key} user={name}\n" for key, name in names.items()))
    return {"api_key_file": ListFile(keys, "--api-key-file"), "admin_key": ADMIN}


def keyed(workers, folder, **config):
    return rig_of(workers, **with_keys(folder), **config)


async def play(rig, key=None, session="s", path=CHAT, request_id=None, stream=True):
    """One round, whose account the gateway has heard of."""
    headers = bearer(key) | ({"X-Request-Id": request_id} if request_id else {})
    seen = await rig.round(path, conversation(path, stream=stream), session, headers)
    if seen.worker.snapshot is not None:
        await seen.worker.published()
    return seen


async def drain(rig, worker, key=ADMIN, method="POST"):
    url = rig.url + "/admin/drain"
    return await rig.client.request(method, url, params={"worker": worker}, headers=bearer(key))


async def ask(rig, path, key=None, **query):
    response = await rig.client.get(rig.url + path, params=query, headers=bearer(key))
    assert response.status == 200, await response.text()
    return msgspec.json.decode(await response.read(), type=Answer)


async def records(rig, key=None, **query):
    """Oldest first. Without a query, all of them."""
    query = query or {"since": 0, "until": 2**32}
    return (await ask(rig, REQUESTS_PATH, key, **query)).requests[::-1]


async def usage_by_user(rig, key=None):
    rows = (await ask(rig, USAGE_PATH, key, by="user", **ALL_DAYS)).usage
    return {user: usage for (user,), usage in rows}


def sql(path, statement):
    with contextlib.closing(sqlite3.connect(path, isolation_level=None)) as db:
        return db.execute(statement).fetchall()

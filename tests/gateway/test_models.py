"""Several models behind one gateway, and aliases."""

import asyncio
import json

import pytest

from coda.errors import UserError
from coda.gateway.workers.catalog import parse_alias
from tests.gateway.answers import APIS, CHAT, MESSAGES
from tests.gateway.mocks import (
    MockWorker,
    conversation,
    drop_connection,
    gateway_before,
    hang,
    rig_of,
    running,
    until,
)

LORA = {"id": "tuned", "parent": "big", "max_model_len": None}


def two_models():
    return [
        MockWorker(models=["big", "large"]),
        MockWorker(models=["big", "large", LORA], window=65_536),
        MockWorker(models=["small"]),
    ]


def asking(model, path=CHAT):
    return conversation(path, model=model)


async def listed(rig):
    cards = (await (await rig.client.get(rig.url + "/v1/models")).json())["data"]
    return {card["id"]: card["max_model_len"] for card in cards}


async def test_requests_go_to_the_workers_that_list_their_model():
    async with rig_of(two_models()) as rig:
        for model, expected in {"big": {0, 1}, "tuned": {1}, "small": {2}}.items():
            seen = [await rig.round(p, asking(model, p), f"{p}{n}") for p in APIS for n in (0, 1)]
            assert {rig.workers.index(s.worker) for s in seen} == expected


async def test_retry_stays_with_the_model():
    async with rig_of(two_models()) as rig:
        rig.workers[2].script = drop_connection
        assert (await rig.post(CHAT, asking("small"))).status == 502
        assert [len(worker.seen) for worker in rig.workers] == [0, 0, 1]


async def test_retry_knows_the_workers_that_came_while_the_request_waited():
    workers = [MockWorker(script=hang), MockWorker(models=["other"]), MockWorker()]
    async with running(workers), gateway_before(workers[:1]) as rig:
        await rig.gateway.wait_ready()
        request = asyncio.create_task(rig.post())
        await until(lambda: workers[0].seen)
        rig.gateway.pool.set(worker.url for worker in workers)
        await rig.gateway.wait_ready(3)
        await workers[0].kill()
        assert (await request).status == 200
    assert [len(worker.seen) for worker in workers] == [1, 0, 1]


async def test_canary_with_a_name_of_its_own_changes_no_session():
    async with running([MockWorker(models=["canary", "mock"])]) as (canary,), rig_of(1) as rig:
        before = await rig.round(session="s")
        rig.gateway.pool.add(canary.url)
        await rig.gateway.wait_ready(2)
        assert (await rig.round(session="s")).session == before.session
        assert (await rig.post(CHAT, asking("canary"))).status == 200
        assert len(canary.seen) == 1


async def test_agent_has_a_session_for_each_model_but_not_for_each_name():
    async with rig_of(two_models()) as rig:
        names = ("big", "small", "large", "tuned")
        big, small, large, tuned = [await rig.round(CHAT, asking(m), "s") for m in names]
    assert (large.session, large.worker) == (big.session, big.worker)
    assert len({big.session, small.session, tuned.session}) == 3


async def test_list_is_merged_and_states_the_shortest_window():
    async with rig_of(two_models(), aliases=["gpt-5=small", "claude-*=big", "o3=gone"]) as rig:
        windows = {"big": 65_536, "large": 65_536, "tuned": None, "small": 131_072}
        assert await listed(rig) == windows | {"gpt-5": 131_072}


@pytest.mark.parametrize("path", [*APIS, MESSAGES + "/count_tokens"])
async def test_unknown_model_gets_a_404_that_lists_the_known_ones(path):
    async with rig_of(two_models()) as rig:
        for model, status in (("bgi", 404), (None, 400), (["big"], 400), ("x" * 2000, 400)):
            response = await rig.post(path, asking(model, path))
            assert response.status == status
        error = (await (await rig.post(path, asking("bgi", path))).json())["error"]
    assert "'bgi' is not served here. Choose one of: big, large, tuned, small." in error["message"]


async def test_model_whose_workers_are_down_is_unavailable_and_not_unknown():
    async with rig_of(two_models()) as rig:
        await rig.workers[2].kill()
        await until(lambda: not rig.available[2])
        assert (await rig.post(CHAT, asking("small"))).status == 503
        await rig.gateway.pool.remove(rig.workers[2].url)
        assert "small" not in await listed(rig)


async def test_lone_model_gets_any_name_unchanged_and_in_the_same_session():
    async with rig_of([MockWorker(), MockWorker(models=None)]) as rig:
        bodies = [json.dumps(asking(m), indent=1).encode() for m in ("mock", "other", None)]
        seen = [await rig.round(CHAT, body, "s") for body in bodies]
        assert [s.body for s in seen] == bodies
        assert len({(s.session, s.worker) for s in seen}) == 1
        assert (await rig.round(session="new")).worker is not seen[0].worker


async def test_worker_that_lists_nothing_gets_nothing_among_several_models():
    async with rig_of([MockWorker(models=None), *two_models()]) as rig:
        for number in range(6):
            await rig.round(CHAT, asking("big"), str(number))
        assert not rig.workers[0].seen


async def test_new_adapter_and_a_restart_with_another_model_are_noticed():
    async with rig_of(two_models()) as rig:
        rig.workers[0].models.append(LORA | {"id": "new"})
        await rig.workers[2].kill()
        rig.workers[2].models = ["tiny"]
        await rig.workers[2].start()
        await until(lambda: {"new", "tiny"} <= {*rig.gateway.models.names} and all(rig.available))
        assert (await rig.round(CHAT, asking("new"))).worker is rig.workers[0]
        assert (await rig.post(CHAT, asking("small"))).status == 404


async def test_alias_changes_the_model_and_nothing_else():
    aliases = ["*haiku*=small", "claude-*=big", "claude-haiku[1m]=large", "small=big"]
    async with rig_of(two_models(), aliases=aliases) as rig:
        for name, model in {
            "claude-opus-5": "big",
            "claude-haiku-5": "small",
            "claude-haiku[1m]": "large",
            "claude-haiku1": "small",
            "small": "small",
        }.items():
            body = conversation(MESSAGES, '"model": "claude-x" 🙂', model=name, novel=[1.5])
            seen = await rig.round(MESSAGES, body | {"priority": -1})
            assert seen.json == body | {"model": model}
            assert model in seen.worker.models
        assert (await rig.post(CHAT, asking("my-claude-opus"))).status == 404


async def test_alias_needs_no_target_before_a_lone_model():
    async with rig_of(1, aliases=["claude-*"]) as rig:
        assert (await rig.round(CHAT, asking("claude-opus-5"))).json["model"] == "mock"


@pytest.mark.parametrize("text", ["", "=big", "claude-*= "])
def test_alias_with_a_part_missing_is_refused(text):
    with pytest.raises(UserError, match="not an alias"):
        parse_alias(text)

"""Who a request is, and where it goes."""

import asyncio
import json
from collections import Counter

import pytest

from coda.gateway.config import Limits
from coda.settings import Routing
from coda.wire import Residency
from tests.gateway.answers import APIS, CHAT, COMPLETIONS, MESSAGES, RESPONSES, Turn
from tests.gateway.mocks import MockWorker, Seen, conversation, hang_mid_stream, rig_of, until

PREAMBLE = "Follow the rules. " * 2800


def prompt_of(num_tokens):
    return {"model": "mock", "prompt": [7] * num_tokens}


@pytest.mark.parametrize(("routing", "chosen"), [(Routing.SESSION, 0), (Routing.SESSION_LENGTH, 1)])
async def test_figure_9_through_the_gateway(routing, chosen):
    workers = [
        MockWorker({"num_running": len(lengths), "decode_lengths": lengths})
        for lengths in ([10_000, 12_000, 8_000], [40_000, 50_000, 45_000, 48_000])
    ]
    async with rig_of(workers, routing=routing) as rig:
        assert (await rig.round(COMPLETIONS, prompt_of(48_000), "new")).worker is workers[chosen]
        assert await rig.metric("routing_decisions_total", reason="length") == chosen
        for choice, distance in (("before", 2.283), ("after", 0.104)):
            total = await rig.metric("routing_distance_total", choice=choice)
            assert total == pytest.approx(distance * chosen, abs=1e-3)


async def test_round_robin_ignores_sessions():
    async with rig_of(3, routing=Routing.ROUND_ROBIN) as rig:
        assert [(await rig.round(session="s")).worker for _ in range(6)] == rig.workers * 2


@pytest.mark.parametrize("snapshot", [None, {}])
async def test_open_streams_keep_their_load_across_health_checks(snapshot):
    async with rig_of([MockWorker(snapshot), MockWorker(snapshot)]) as rig:
        busy, idle = rig.workers
        idle.health, busy.script = 503, hang_mid_stream
        await until(lambda: rig.available == [True, False])
        body = conversation(CHAT, stream=True)
        streams = [await rig.post(CHAT, body, f"open-{i}") for i in range(20)]
        idle.health, goal = 200, busy.num_probes + 10
        await until(lambda: busy.num_probes >= goal and all(rig.available))
        assert rig.loads == [len(streams), 0]
        assert {(await rig.round(session=f"new-{i}")).worker for i in range(10)} == {idle}
        assert (await rig.round(session="open-0")).worker is idle  # Past the overload bound.


async def test_burst_between_two_snapshots_spreads_out():
    workers = [MockWorker({"num_running": 0}, hang_mid_stream) for _ in range(4)]
    async with rig_of(workers) as rig:
        body = conversation(CHAT, stream=True)
        streams = await asyncio.gather(*(rig.post(CHAT, body, f"s{i}") for i in range(40)))
        assert [worker.num_open for worker in workers] == [len(streams) // 4] * 4


@pytest.mark.parametrize("path", APIS)
@pytest.mark.parametrize("concurrency", [1, 6, 200])
async def test_sessions_with_one_preamble_spread_evenly(path, concurrency):
    slots = asyncio.Semaphore(concurrency)

    async def briefly(seen):
        await asyncio.sleep(0.002)
        return await seen.answer()

    async def first_round(number):
        async with slots:
            body = conversation(path, f"Task {number}", system=PREAMBLE)
            assert (await rig.post(path, body)).status == 200

    async with rig_of(4) as rig:
        rig.script(briefly)
        await asyncio.gather(*map(first_round, range(200)))
        assert max(len(worker.seen) for worker in rig.workers) <= 1.25 * 200 / 4


@pytest.mark.parametrize("path", APIS)
@pytest.mark.parametrize("examples", [[], ["An example task", "An example answer"]])
async def test_unnamed_sessions_spread_out_and_each_returns_to_its_worker(path, examples):
    histories = [[*examples, f"Task {number}"] for number in range(9)]
    homes = {}
    async with rig_of(3) as rig:
        for round_number in range(20):
            for number in sorted(range(9), key=lambda n: (n * 4 + round_number) % 9):
                seen = await rig.round(path, conversation(path, *histories[number]))
                home = homes.setdefault(number, (seen.worker, seen.session))
                assert (seen.worker, seen.session) == home
                histories[number] += ["Calling a tool", f"Result {round_number}"]
    assert len({session for _, session in homes.values()}) == 9
    assert list(Counter(worker for worker, _ in homes.values()).values()) == [3, 3, 3]


async def test_fingerprint_ignores_what_claude_code_rewrites():
    def body(stamp, *messages):
        system = [
            {"type": "text", "text": f"x-anthropic-billing-header: cch={stamp}"},
            {"type": "text", "text": "Rules"},
        ]
        return {"system": system, "messages": list(messages)}

    block = {"type": "text", "text": "Task", "cache_control": {"type": "ephemeral"}}
    later = [{"role": "assistant", "content": "Ok"}, {"role": "user", "content": [block]}]
    async with rig_of() as rig:
        first = await rig.round(MESSAGES, body(1, {"role": "user", "content": [block]}))
        second = await rig.round(MESSAGES, body(2, {"role": "user", "content": "Task"}, *later))
        assert first.session == second.session


async def test_fingerprint_ignores_item_ids_and_reads_past_codexs_shared_opening():
    def body(id, task, *later):
        texts = ("The environment", task)
        parts = [[{"type": "input_text", "text": text}] for text in texts]
        return {"input": [*({"id": id, "role": "user", "content": p} for p in parts), *later]}

    call = {"type": "function_call", "call_id": "c", "name": "bash", "arguments": "{}"}
    result = {"type": "function_call_output", "call_id": "c", "output": "ok"}
    async with rig_of() as rig:
        first = await rig.round(RESPONSES, body("a", "Task"))
        other = await rig.round(RESPONSES, body("a", "Another task"))
        second = await rig.round(RESPONSES, body("b", "Task", call, result))
        assert first.session == second.session != other.session


@pytest.mark.parametrize(
    ("parent", "child"),
    [
        ({"X-Claude-Code-Session-Id": "a"}, {"x-claude-code-agent-id": "b"}),
        ({"session-id": "a", "thread-id": "a"}, {"thread-id": "b"}),
        ({"x-session-id": "a"}, {"x-session-id": "b", "x-parent-session-id": "a"}),
    ],
)
async def test_headers_name_the_session_and_set_sub_agents_apart(parent, child):
    async with rig_of() as rig:
        first = await rig.round(headers=parent)
        sub_agent = await rig.round(headers=parent | child)
        compacted = await rig.round(CHAT, conversation(CHAT, "A summary"), headers=parent)
        assert first.session == compacted.session != sub_agent.session
        assert first.worker is compacted.worker is not sub_agent.worker


async def test_title_call_leaves_its_session_as_it_was():
    async with rig_of() as rig:
        main = await rig.round(CHAT, conversation(CHAT, PREAMBLE), "s")
        before = rig.gateway.placement.sessions[main.session]
        title = await rig.round(CHAT, conversation(CHAT, "Name this", tools=[]), "s")
        assert title.session is None
        assert rig.gateway.placement.sessions[main.session] is before


async def test_named_chat_without_tools_returns_to_its_worker():
    async with rig_of([MockWorker({}), MockWorker({})]) as rig:
        first = await rig.round(CHAT, conversation(CHAT, "Hi", tools=None), "s")
        first.worker.snapshot["num_running"] = 2
        await first.worker.published()
        second = await rig.round(CHAT, conversation(CHAT, "Hi", "Hello", "More", tools=None), "s")
        assert second.worker is first.worker
        assert second.session


async def test_session_follows_the_prefix_that_snapshots_report():
    async with rig_of([MockWorker({}), MockWorker({})]) as rig:
        first = await rig.round(COMPLETIONS, prompt_of(1000), "s")
        (other,) = set(rig.workers) - {first.worker}
        first.worker.snapshot["sessions"] = {first.session: Residency(100)}
        other.snapshot.update(sessions={first.session: Residency(0, 900)}, num_running=3)
        await asyncio.gather(first.worker.published(), other.published())
        assert (await rig.round(COMPLETIONS, prompt_of(1100), "s")).worker is other


@pytest.mark.parametrize("is_coda", [False, True])
async def test_restart_between_two_probes_ends_the_credit_for_a_cache(is_coda):
    workers = [MockWorker({} if is_coda else None) for _ in range(2)]
    async with rig_of(workers, timing={"probe_interval_s": 0.3}) as rig:
        first = await rig.round(session="s")
        home, state = first.worker, rig.gateway.workers[workers.index(first.worker)]
        if is_coda:
            home.snapshot["sessions"] = {first.session: Residency(1000)}
        assert (await rig.round(session="s")).worker is home
        probes = home.num_probes
        await until(lambda: home.num_probes > probes)
        await asyncio.sleep(0.02)
        await home.kill()
        home.snapshot = {} if is_coda else None
        await home.start()
        await until(lambda: state.epoch > 0 and home.num_probes > probes + 1)
        assert (await rig.round(session="s")).worker is not home


@pytest.mark.parametrize("stream", [True, False])
async def test_response_chain_reaches_the_worker_that_holds_it(stream):
    async with rig_of(3, routing=Routing.ROUND_ROBIN) as rig:
        rig.script(lambda seen: seen.answer(Turn(id=seen.json["input"])))
        first = await rig.round(RESPONSES, {"input": "0", "stream": stream})
        for number in range(3):
            body = {"input": str(number + 1), "previous_response_id": f"resp_{number}"}
            seen = await rig.round(RESPONSES, body | {"stream": stream})
            assert (seen.worker, seen.session) == (first.worker, first.session)
        rig.script(Seen.answer)
        assert (await rig.client.get(rig.url + RESPONSES + "/resp_2")).status == 200
        assert (await rig.client.post(rig.url + RESPONSES + "/resp_2/cancel")).status == 200
        assert len(first.worker.seen) == 6


async def test_chain_to_an_unknown_or_lost_response_gets_a_clear_404():
    async with rig_of() as rig:
        rig.script(lambda seen: seen.answer(Turn(id="1")))
        await (await rig.round(RESPONSES)).worker.kill()
        await until(lambda: not all(rig.available))
        for id, cause in (("resp_1", "has restarted"), ("resp_2", "No response")):
            response = await rig.post(RESPONSES, {"input": "More", "previous_response_id": id})
            assert response.status == 404
            assert cause in (await response.json())["error"]["message"]


async def test_session_table_is_bounded_and_keys_are_short_whatever_the_name():
    async with rig_of(limits=Limits(max_sessions=5)) as rig:
        for number in range(12):
            body = json.dumps(conversation(CHAT, session_id=f"{number}\r\nX-Evil: é" * 500))
            seen = await rig.round(CHAT, body.encode())
            assert len(seen.session) < 64
            assert "X-Evil" not in seen.request.headers
        assert await rig.metric("sessions") == 5

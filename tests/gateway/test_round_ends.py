"""What a worker is told when a round ends."""

import asyncio
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from coda import wire
from coda.gateway.request.protocols import Protocol
from coda.gateway.request.replies import EventSplitter, Reply
from tests.gateway.answers import (
    APIS,
    CHAT,
    COMPLETIONS,
    DONE,
    MESSAGES,
    RESPONSES,
    Turn,
    chat_chunk,
)
from tests.gateway.mocks import MockWorker, conversation, hang, hang_mid_stream, rig_of, until

DECOY = '"tool_calls":[{"function":{"name":"x"}}] "tool_use"\n\ndata: [DONE]\n\n 語'
PROTOCOLS = {CHAT: Protocol.COMPLETIONS, MESSAGES: Protocol.MESSAGES, RESPONSES: Protocol.RESPONSES}


@pytest.mark.parametrize("path", APIS)
@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("tools", [[], ["Bash", "Read", "Read"]])
async def test_worker_learns_the_tools_that_a_round_called(path, stream, tools):
    """A chat's text chunk carries an empty `tool_calls`, and the text only looks like a call."""
    turn = Turn(DECOY, [(name, {"name": "an argument"}) for name in tools], prompt_tokens=77)
    worker = MockWorker({}, lambda seen: seen.answer(turn))
    async with rig_of([worker]) as rig:
        seen = await rig.round(path, conversation(path, stream=stream))
        await until(lambda: worker.round_ends)
        assert worker.round_ends == [wire.RoundEnd(seen.session, tools)]
        assert rig.gateway.placement.sessions[seen.session].num_tokens == 77


async def test_replaying_client_states_the_tools():
    worker = MockWorker({})
    async with rig_of([worker]) as rig:
        body = {"prompt": [1, 2, 3], "stream": True}
        seen = await rig.round(COMPLETIONS, body, "s", {wire.TOOLS_HEADER: '["Grep"]'})
        await until(lambda: worker.round_ends)
        assert worker.round_ends == [wire.RoundEnd(seen.session, ["Grep"])]
        for wrong in ("Grep", "[1]", json.dumps(["a"] * 33), json.dumps(["a" * 129])):
            response = await rig.post(COMPLETIONS, body, "s", {wire.TOOLS_HEADER: wrong})
            assert response.status == 400


async def test_side_calls_and_broken_rounds_end_no_round():
    worker = MockWorker({})
    streamed = conversation(CHAT, stream=True)
    async with rig_of([worker]) as rig:
        await rig.round(CHAT, conversation(CHAT, "Name this", tools=[]), "title")
        worker.script = lambda seen: seen.stream(b'data: {"error":{"message":"No"}}\n\n', DONE)
        await rig.round(CHAT, streamed, "failed")
        worker.script = hang_mid_stream
        (await rig.post(CHAT, streamed, "left")).close()
        await until(lambda: rig.loads == [0])
        worker.script = lambda seen: seen.answer()
        last = await rig.round(session="last")
        await until(lambda: worker.round_ends)
        assert [end.session for end in worker.round_ends] == [last.session]


async def test_round_ends_although_the_client_hangs_up_on_the_last_event():
    async def linger(seen):
        await seen.stream(*Turn(tools=[("shell", {})]).events(RESPONSES))
        await hang(seen)

    worker = MockWorker({}, linger)
    async with rig_of([worker]) as rig:
        response = await rig.post(RESPONSES, conversation(RESPONSES, stream=True))
        await response.content.readuntil(b"response.completed")
        response.close()
        await until(lambda: worker.round_ends)
        assert worker.round_ends[0].tools == ["shell"]


async def test_plain_vllm_is_told_nothing():
    async with rig_of(1) as rig:
        await rig.round()
        await asyncio.sleep(0.1)
        assert [seen.request.path for seen in rig.workers[0].seen] == [CHAT]


@settings(derandomize=True, max_examples=100, deadline=None, database=None)
@given(st.sampled_from(APIS), st.sampled_from([b"\n", b"\r\n"]), st.sets(st.integers(1, 3000)))
def test_stream_reads_the_same_wherever_it_is_cut(path, newline, cuts):
    stream = b"".join(Turn(DECOY, [("a", {}), ("b", {})]).events(path)).replace(b"\n", newline)
    splitter, reply, relayed = EventSplitter(), Reply(PROTOCOLS[path]), b""
    edges = sorted(cuts)
    for start, end in zip([0, *edges], [*edges, None], strict=True):
        events = splitter.feed(stream[start:end])
        assert not events or events.endswith(2 * newline)
        reply.read_events(events)
        relayed += events
    assert (relayed, reply.tools, reply.has_ended) == (stream, ["a", "b"], True)


def test_names_are_joined_from_pieces_and_bounded():
    reply = Reply(Protocol.COMPLETIONS)
    pieces = [
        (0, "web_"),
        (0, "fetch"),
        (1, "ls"),
        (1, "ls"),
        *((i, "x" * 999) for i in range(2, 99)),
    ]
    for index, name in pieces:
        reply.read_events(
            chat_chunk({"tool_calls": [{"index": index, "function": {"name": name}}]})
        )
    longest = "x" * wire.MAX_TOOL_NAME_CHARS
    assert reply.tools == ["web_fetch", "ls", *[longest] * (wire.MAX_TOOLS - 2)]


async def test_small_call_with_one_tool_that_the_client_does_not_run_is_a_side_call():
    search, own = {"type": "web_search_20250305", "name": "web_search"}, {"name": "Bash"}
    headers = {"X-Claude-Code-Session-Id": "s"}
    async with rig_of(1) as rig:
        for extra, label, is_round in (
            ({"tools": [search]}, "", False),
            ({"tools": [own], "tool_choice": {"type": "tool", "name": "Bash"}}, "", False),
            ({"tools": [own]}, "auxiliary", False),
            ({"tools": [own]}, "main", True),
            ({"tools": [search, own]}, "", True),
        ):
            labelled = headers | {"x-claude-code-request-class": label}
            seen = await rig.round(MESSAGES, conversation(MESSAGES, **extra), headers=labelled)
            assert bool(seen.session) == is_round

"""Outlines of unusual requests, and the bounds on labels."""

import json
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from coda.gateway.prefixes import metrics
from coda.gateway.prefixes.causes import Cause, advice
from coda.gateway.prefixes.outline import FIRST_MESSAGE, outline_of
from coda.gateway.prefixes.verdict import Prompt, judge
from coda.gateway.request.clients import client_of
from coda.gateway.request.fields import MAX_MESSAGES, read_fields
from coda.gateway.request.protocols import Protocol
from coda.gateway.workers.events import Round

NAMES = st.sampled_from(["role", "type", "content", "text", "output", "tool_calls", "id", "x"])
VALUES = st.recursive(
    st.none() | st.floats(allow_nan=False, allow_infinity=False) | st.sampled_from(["", "user"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(NAMES, inner, max_size=3),
    max_leaves=8,
)


def outline(last=None, protocol=Protocol.MESSAGES, continues=False, **body):
    fields, _ = read_fields(json.dumps(body).encode())
    return outline_of(fields, protocol, last, continues=continues)


def prompt(outline, num_tokens, cached, **fields):
    return Prompt(outline, ("w", 0), "", num_tokens, True, cached, **fields)


@given(st.lists(VALUES, max_size=4), VALUES, st.lists(VALUES, max_size=4), VALUES)
def test_any_json_has_an_outline_that_does_not_depend_on_the_last_one(old, tools, new, system):
    last = outline(messages=old, tools=tools)
    now = outline(last, messages=new, system=system)
    assert now == outline(messages=new, system=system)
    assert judge(prompt(last, 1000, 0), prompt(now, 1200, 0)).num_tokens == 1000


@pytest.mark.parametrize(
    "messages", [[0] * 1_000_000, [{"role": "user", "content": [{}] * 700_000}]], ids=["m", "parts"]
)
def test_millions_of_tiny_values_take_little_memory(messages):
    body = json.dumps({"messages": messages}).encode()
    tracemalloc.start()
    found = outline_of(read_fields(body)[0], Protocol.MESSAGES, None)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(found) == FIRST_MESSAGE + min(len(messages), MAX_MESSAGES) and peak < 2 * len(body)


def test_a_changed_image_or_order_of_arguments_counts_and_half_an_emoji_is_read():
    def hashes(part):
        return outline(messages=[{"role": "user", "content": ["\ud83d", part]}]).hashes

    assert hashes({"source": {"data": "A"}}) != hashes({"source": {"data": "B"}})
    assert hashes({"input": {"a": 1, "id": 2}}) != hashes({"input": {"id": 2, "a": 1}})
    assert hashes({"name": "n", "input": {}}) == hashes({"input": {}, "name": "n"})


def test_a_request_that_continues_a_stored_response_extends_it():
    first = outline(protocol=Protocol.RESPONSES, instructions="Be brief.", input="One")
    for instructions, cause in (("Be brief.", Cause.EVICTED), (None, Cause.SYSTEM)):
        second = outline(first, Protocol.RESPONSES, True, instructions=instructions, input="Two")
        assert judge(prompt(first, 1000, 0), prompt(second, 1100, 0)).cause == cause


def test_a_plain_completion_is_judged_by_its_tokens_alone():
    last = prompt(outline(prompt="a"), 1000, 0)
    for num_tokens, shared, cause in (
        (1100, None, Cause.EVICTED),
        (1100, 0, Cause.MESSAGE),
        (500, None, Cause.COMPACTION),
    ):
        now = prompt(outline(prompt="b"), num_tokens, 0, shared_tokens=shared)
        assert judge(last, now).cause == cause


def test_a_hit_that_ends_at_the_last_whole_block_is_no_loss():
    last = prompt(outline(messages=["a"]), 3100, 0)
    assert judge(last, prompt(last.outline, 4000, 2112, block_size=1056)) is None
    assert judge(last, prompt(last.outline, 4000, 2112, block_size=16)).cause == Cause.EVICTED


def test_labels_are_bounded():
    counted = metrics.PrefixMetrics(lambda: None)
    for number in range(3 * metrics.MAX_USERS):
        round_ = Round("", "", f"u{number}", None, "", "chat", False, False, 0, 0)
        round_.client = client_of({"User-Agent": f"agent/{number}"})
        counted.count(round_, 10, 5)
    samples = [sample for family in counted.collect() for sample in family.samples]
    users = {s.labels["user"]: s.value for s in samples if "user_cached" in s.name}
    assert len(users) == metrics.MAX_USERS + 1 and users["other"] == 5 * 2 * metrics.MAX_USERS
    assert {s.labels["client"] for s in samples if "client" in s.labels} == {"other"}


def test_each_cause_has_a_remedy():
    assert all(advice(cause).remedy for cause in Cause)
    assert advice("message", 7).title == "Message 7 changed" and advice("later").title == "later"

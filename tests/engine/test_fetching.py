"""Fetches and hand-overs between real schedulers and tier managers, on a virtual network."""

import pytest

from coda import wire
from coda.policy.fetching import GRACE_MS, RETRY_MS
from tests.engine.layouts import MODELS, ModelRig
from tests.engine.rig import BLOCK, Rig, context

pytestmark = pytest.mark.needs("remote")
FAST, SLOW = 1e-3, 1e-6
"""In Gbit/s. A token's KV is one byte, and it takes 1 ms to compute: 0.01 ms and 11 ms to fetch."""
HASHES = context("a", 40)


def pair(link_gbit=FAST, kind=Rig, *arguments, **options):
    """Two hosts. The first has served one round of the session `s`."""
    options = options or {"dram": 128}
    source = kind(*arguments or ["coda"], link_gbit=link_gbit, **options)
    reader = kind(*arguments or ["coda"], network=source.host.network, **options)
    source.play("s", HASHES, ["Bash"])
    return source, reader


def address(rig):
    return rig.coda.tiers.remote.exchange.address


def send(reader, source, hashes=HASHES, name="moved", age_ms=""):
    where = source if isinstance(source, str) else address(source)
    reader.add(name, hashes, session=wire.session_id("s", "u", "", name, where, age_ms))
    return reader.jobs[name]


def outcomes(rig):
    return dict(+rig.coda.fetcher.outcomes)


def hand_over(source, heir, where):
    results = []
    handed = wire.HandOver(source.worker.telemetry.context("s"), where)
    heir.worker.telemetry.adopt(handed, results.append)
    heir.drain()
    return results


def test_a_moved_session_reuses_what_the_source_holds():
    source, reader = pair()
    job = send(reader, source, context("more", 44, HASHES))
    reader.drain()
    assert job.hit_tokens["remote"] == 40 * BLOCK and outcomes(reader) == {"fetched": 1}
    assert reader.worker.telemetry.snapshot().remote.bytes_per_s < 125_000


def test_only_what_this_host_lacks_is_fetched():
    source, reader = pair()
    reader.play("s", HASHES[:30])
    job = send(reader, source)
    reader.drain()
    assert job.hit_tokens == {"gpu": 30 * BLOCK, "remote": 10 * BLOCK}


def test_it_is_fetched_while_the_request_waits_and_others_decode_meanwhile():
    source, reader = pair(1e-4)
    reader.add("running", context("b", 30), output=300)
    reader.run_until(lambda: reader.admitted)
    send(reader, source)
    while not outcomes(reader):
        assert list(reader.step().num_scheduled_tokens) == ["running"]
    assert reader.in_dram(HASHES) == 40 and reader.admitted == ["running"]


def test_a_slow_link_is_abandoned_then_avoided_and_later_tried_again(monkeypatch):
    monkeypatch.setattr("coda.engine.virtual.network.TURN_BYTES", BLOCK)
    monkeypatch.setattr("coda.engine.tiers.remote.transfers.BATCH_BYTES", BLOCK)
    source, reader = pair(SLOW)
    started_ms = reader.clock.now_ms
    send(reader, source)
    reader.run_until(lambda: reader.admitted)
    assert reader.clock.now_ms - started_ms < 2 * GRACE_MS and outcomes(reader) == {"abandoned": 1}
    for name, pause_ms, expected in [("b", 0, "recomputed"), ("c", RETRY_MS, "abandoned")]:
        reader.drain()
        reader.wait(pause_ms)
        reader.coda.fetcher.outcomes.clear()
        source.play("s", context(name, 40))
        send(reader, source, context(name, 40), name)
        reader.drain()
        assert outcomes(reader) == {expected: 1}


def test_a_source_that_is_gone_is_waited_for_once():
    source, reader = pair()
    source.host.detach(source.coda.tiers)
    for name in "bc":
        send(reader, source, context(name, 40), name)
        reader.drain()
    assert reader.ended == ["b", "c"] and outcomes(reader) == {"unanswered": 1, "recomputed": 1}


def test_another_context_such_as_another_salts_is_absent():
    source, reader = pair()
    job = send(reader, source, context("salted", 40))
    reader.drain()
    assert not any(job.hit_tokens.values()) and outcomes(reader) == {"absent": 1}


@pytest.mark.parametrize("text", ["", "example.com:80", "10.0.0.1", "tcp://10.0.0.1:1"])
def test_a_source_that_is_no_address_is_not_asked(text):
    _, reader = pair()
    send(reader, text)
    assert not reader.coda.tiers.remote.offers


@pytest.mark.parametrize("num_steps", [0, 1, 25, 60])
def test_a_request_that_is_cancelled_at_any_stage_leaves_nothing_pinned(num_steps):
    source, reader = pair(1e-4)
    job = send(reader, source)
    for _ in range(num_steps):
        reader.step()
    reader.worker.abort(job)
    reader.worker._inbox.pop()()
    reader.drain()
    tiers = reader.coda.tiers
    assert not tiers.remote.offers and all(c.ref_cnt == 0 for c in tiers.dram.chunks.values())


def test_a_failed_policy_leaves_no_request_waiting_for_its_offer():
    source, reader = pair()
    send(reader, source)
    with reader.coda.guard:
        raise RuntimeError
    reader.run_until(lambda: reader.ended)


def test_a_moved_request_keeps_its_age():
    reader = Rig("paper", gpu=48, dram=128, link_gbit=FAST)
    reader.add("running", context("b", 40), output=20)
    reader.step()
    reader.add("cheaper", context("c", 30))
    send(reader, "", age_ms="25000")
    reader.drain()
    assert reader.admitted == ["running", "moved", "cheaper"]


def test_a_session_is_handed_over_with_its_tools_and_its_idle_time():
    source, heir = pair()
    source.wait(5000)
    assert hand_over(source, heir, address(source)) == [40 * BLOCK]
    assert heir.worker.telemetry.snapshot().sessions == {"s": wire.Residency(0, 40 * BLOCK, 0)}
    theirs = heir.worker.telemetry.context("s")
    assert theirs.tools == ["Bash"] and theirs.idle_ms >= 5000


def test_a_worker_of_the_same_host_takes_a_session_over_without_a_remote_tier():
    source = Rig("coda", dram=128)
    heir = Rig("coda", dram=128, host=source.host)
    source.play("s", HASHES)
    assert hand_over(source, heir, "") == [40 * BLOCK]
    source.host.detach(source.coda.tiers)
    assert heir.in_dram(HASHES) == 40


def test_a_hand_over_does_not_replace_a_later_round():
    source, heir = pair()
    heir.play("s", later := context("more", 44, HASHES))
    assert hand_over(source, heir, address(source)) == [0]
    assert heir.worker.telemetry.context("s").block_hashes == later


@pytest.mark.parametrize("is_handed_over", [False, True])
@pytest.mark.parametrize("name", [name for name in MODELS if "window" in name or "delta" in name])
def test_any_layout_resumes_on_the_reader_where_it_would_on_the_source(name, is_handed_over):
    source, reader = pair(1e4, ModelRig, name, dram=8)
    source.forget()
    longer = context("more", 43, HASHES)
    if is_handed_over:
        assert hand_over(source, reader, address(source))[0] > 0
    jobs = send(reader, "" if is_handed_over else source, longer), send(source, "", longer)
    for rig in (reader, source):
        rig.drain()
    assert jobs[0].hit_tokens["restored"] == jobs[1].hit_tokens["restored"] > 0

"""Two exchanges in this process, with vLLM's `p2p` tier and NIXL between them, over loopback."""

import os
import random
import socket
import time
from contextlib import ExitStack

import psutil
import pytest

from coda.engine.start import network
from coda.engine.tiers.remote import inbox, transfers
from coda.engine.tiers.remote.staging import Staging
from coda.engine.tiers.remote.transfers import Pull, Question
from coda.errors import UserError
from coda.wire import WORKER_KEY_VARIABLE
from tests.engine.rig import Rig

pytest.importorskip("nixl")
pytestmark = pytest.mark.needs("remote")
SIZE = 4096
CHUNKS = {b"chunk %d" % i: random.Random(i).randbytes(SIZE) for i in range(100)}


class Held(dict):
    def refresh(self):
        pass

    def read(self, key, target):
        if key in self:
            target[:] = self[key]
        return key in self


@pytest.fixture(scope="module")
def spec():
    return Rig(dram=8, link_gbit=1).coda.tiers.remote.spec


@pytest.fixture
def start(spec, monkeypatch):
    from coda.engine.tiers.remote.exchange import P2pExchange

    own = {WORKER_KEY_VARIABLE: "key", "UCX_TLS": "tcp", "UCX_NET_DEVICES": "lo"}
    for name, value in own.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(transfers, "BATCH_BYTES", 3 * SIZE)

    def start(dram=(), disk=(), fingerprint="aa"):
        exchange = P2pExchange("lo", spec, SIZE, fingerprint, Held(dram), Held(disk))
        stack.callback(exchange.close)
        return exchange

    with ExitStack() as stack:
        yield start


def ask(reader, address, keys=tuple(CHUNKS)):
    reader.ask(question := Question(address, keys))
    deadline = time.monotonic() + 30
    while not question.has_ended:
        assert time.monotonic() < deadline
        time.sleep(0.005)
    return question.held


def pull(reader, address):
    """The chunks that arrived."""
    reader.pull(pull := Pull(address, [(key, memoryview(bytearray(SIZE))) for key in CHUNKS]))
    assert pull.ended.wait(30)
    pairs = zip(pull.chunks, pull.results, strict=True)
    return {key: bytes(target) for (key, target), has_arrived in pairs if has_arrived}


def test_chunks_come_from_the_sources_dram_and_disk_and_every_bay_is_used_again(start):
    pairs = list(CHUNKS.items())
    source, reader = start(pairs[:60], pairs[60:]), start()
    assert ask(reader, source.address, [*CHUNKS, b"another"]) == CHUNKS.keys()
    assert [pull(reader, source.address) for _ in range(3)] == [CHUNKS] * 3
    assert ask(source, reader.address) == frozenset()


def test_a_pull_stops_at_a_chunk_that_the_source_has_lost(start):
    source, reader = start({k: v for k, v in CHUNKS.items() if k != b"chunk 10"}), start()
    ask(reader, source.address)
    arrived = pull(reader, source.address)
    assert b"chunk 10" not in arrived and arrived.items() <= CHUNKS.items() and len(arrived) < 50
    assert b"chunk 9" in arrived


def test_chunks_of_another_fingerprint_never_hit(start):
    source, reader = start(CHUNKS, fingerprint="bb"), start()
    assert ask(reader, source.address) == frozenset() and pull(reader, source.address) == {}


@pytest.mark.parametrize("damage", ["a flipped bit", "another chunk's row"])
def test_a_row_that_is_not_the_chunk_is_a_miss(start, monkeypatch, damage):
    fill = Staging.fill

    def fill_badly(staging, row, name, read):
        if not name.endswith(b"chunk 1"):
            return fill(staging, row, name, read)
        if damage == "another chunk's row":
            return fill(staging, row, name + b"0", read)
        fill(staging, row, name, read)
        staging.rows[row, 77] ^= 1
        return True

    monkeypatch.setattr(Staging, "fill", fill_badly)
    source, reader = start(CHUNKS), start()
    ask(reader, source.address)
    assert pull(reader, source.address).keys() == {b"chunk 0", b"chunk 2"}


def test_a_source_that_is_gone_or_silent_is_a_miss(start, monkeypatch):
    source, reader = start(CHUNKS), start()
    assert ask(reader, source.address)
    source.close()
    monkeypatch.setattr(inbox, "ANSWER_TIMEOUT_S", 0.2)
    assert pull(reader, source.address) == {} and not ask(reader, source.address)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        assert ask(reader, f"127.0.0.1:{silent.getsockname()[1]}") is None


def test_after_an_exception_everything_misses_at_once(start, monkeypatch, coda_log):
    source, reader = start(CHUNKS), start()
    assert ask(reader, source.address)
    monkeypatch.setattr(Staging, "empty", lambda *_: 1 / 0)
    assert pull(reader, source.address) == {} and ask(reader, source.address) is None
    assert not reader.address and any("has failed" in line for line in coda_log())


def test_no_thread_spins_while_it_is_idle(start):
    def cpu_s():
        return {t.id: t.user_time + t.system_time for t in psutil.Process().threads()}

    others = cpu_s()
    start()
    before = cpu_s()
    time.sleep(0.5)
    assert sum(s - before.get(i, 0) for i, s in cpu_s().items() if i not in others) < 0.06


def test_it_listens_only_where_it_is_told(start):
    def listening():
        return {c.laddr for c in psutil.Process().net_connections() if c.status == "LISTEN"}

    before = listening()
    del os.environ["UCX_NET_DEVICES"]
    start()
    assert {address.ip for address in listening() - before} == {"127.0.0.1"}


@pytest.mark.parametrize("where", ["lo", "127.0.0.1", "127.0.0.0/8"])
def test_a_place_is_an_interface_an_address_or_a_network(where):
    assert network.find(where) == ("127.0.0.1", ["lo"])


@pytest.mark.parametrize("where", ["0.0.0.0", "", "no-such-card", "::1", "127.0.0.1:5710", "\n"])
def test_any_other_place_is_refused_with_the_hosts_own(where):
    with pytest.raises(UserError, match=r"none of this host's.*lo \(127.0.0.1\)"):
        network.find(where)


def test_a_worker_without_a_key_may_not_share_kv(monkeypatch):
    monkeypatch.delenv(WORKER_KEY_VARIABLE, raising=False)
    with pytest.raises(UserError, match=WORKER_KEY_VARIABLE):
        network.prepare("lo")

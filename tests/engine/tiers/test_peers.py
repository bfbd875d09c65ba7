"""Reading another worker's DRAM while it goes on writing."""

import os
import uuid

import pytest
from vllm.v1.kv_offload.cpu import shared_offload_region
from vllm.v1.kv_offload.cpu.shared_offload_region import SharedOffloadRegion

from coda.engine.tiers import peers as peers_module
from coda.engine.tiers.peers import Peers, SlotTable

ROW, SLOTS = 4096, 10


@pytest.fixture
def owner(tmp_path, monkeypatch):
    """vLLM's own region, in several files, and a way to fill a slot."""
    monkeypatch.setattr(shared_offload_region, "_MIN_SEGMENT_BYTES", ROW)
    monkeypatch.setattr(peers_module, "DISCOVERY_INTERVAL_S", 0)
    path = tmp_path / f"{uuid.uuid4().hex}.mmap"
    region = SharedOffloadRegion("", SLOTS, None, ROW, ROW, num_segments=3, mmap_path=str(path))
    table = SlotTable(path, SLOTS, "model")
    assert len(list(tmp_path.glob("*.mmap.[12]"))) == 2

    def store(slot, key):
        table.withdraw(slot)
        region.base_tensor.view(SLOTS, ROW)[slot] = key[0]
        table.publish(slot, key)

    yield table, store
    region.cleanup()


def reader(tmp_path, fingerprint="model"):
    peers = Peers(tmp_path / "own", fingerprint)
    peers.refresh()
    return peers


def read(peers, key):
    target = bytearray(ROW)
    return bytes(set(target)) if peers.read(key, memoryview(target)) else None


def test_every_slot_of_every_file_is_read_right(owner, tmp_path):
    keys = [bytes([1 + slot]) for slot in range(SLOTS)]
    for slot, key in enumerate(keys):
        owner[1](slot, key)
    peers = reader(tmp_path)
    assert [read(peers, key) for key in keys] == keys
    assert b"z" not in peers
    assert b"\1" not in reader(tmp_path, "another model")


def test_a_slot_rewritten_during_the_copy_is_a_miss(owner, tmp_path, monkeypatch):
    _, store = owner
    store(3, b"a")
    peers, preadv = reader(tmp_path), os.preadv

    def overtaken(*args):
        store(3, b"b")
        count = preadv(*args)
        store(3, b"a")  # The same key again, but not what was read.
        return count

    with monkeypatch.context() as patch:
        patch.setattr(os, "preadv", overtaken)
        assert read(peers, b"a") is None
    peers.refresh()
    assert (read(peers, b"a"), b"b" in peers) == (b"a", False)


def test_a_worker_that_is_gone_is_a_miss(owner, tmp_path):
    owner[1](0, b"a")
    peers = reader(tmp_path)
    for path in tmp_path.iterdir():
        path.unlink()
    assert read(peers, b"a") is None
    peers.refresh()
    assert b"a" not in peers

"""The disk tier's files, under faults and among processes."""

import errno
import mmap
import os
import random
import resource
import shutil
import subprocess
import sys
import threading
import time
from contextlib import nullcontext, suppress
from pathlib import Path

import pytest

from coda.engine.tiers.disk import (
    DAY_S,
    ENTRY_BYTES,
    FOLDER,
    FOLDER_BYTES,
    HEADER_BYTES,
    DiskStore,
    check_writable,
)
from coda.errors import UserError

CHUNK = 64 << 10


def room_for(num_chunks):
    return FOLDER_BYTES + num_chunks * (HEADER_BYTES + CHUNK + ENTRY_BYTES)


def chunk(number):
    buffer = mmap.mmap(-1, CHUNK)
    buffer[:] = random.Random(number).randbytes(CHUNK)
    return memoryview(buffer)


def put(store, number, stamp=None):
    return store.write(b"%d" % number, chunk(number), 1000 + number if stamp is None else stamp)


def hits(store, numbers):
    """Those that can be read. A hit with other bytes fails the test."""
    found, target = [], memoryview(mmap.mmap(-1, CHUNK))
    for number in numbers:
        if store.read(b"%d" % number, target):
            assert target == chunk(number)
            found.append(number)
    return found


def size_of(folder):
    total = 0
    for path in list(folder.iterdir()):
        with suppress(FileNotFoundError):
            total += path.stat().st_size
    return total


def test_the_oldest_stamp_makes_room_and_a_touch_saves(tmp_path):
    store = DiskStore(tmp_path, room_for(4), "model")
    for number in range(5):
        assert put(store, number)
    store.touch([(b"1", 5000)])
    store.evict_first([b"4"])
    assert put(store, 5) and put(store, 6)
    assert hits(store, range(7)) == [1, 3, 5, 6]


def test_another_fingerprint_never_hits_but_shares_the_size(tmp_path):
    ours, theirs = (DiskStore(tmp_path, room_for(4), name) for name in ("model", "other model"))
    for number in range(3):
        put(ours, number)
    assert hits(theirs, range(3)) == []
    for number in range(3, 6):
        put(theirs, number)
    assert (hits(ours, range(6)), hits(theirs, range(6))) == ([2], [3, 4, 5])


def test_a_restart_keeps_the_chunks_and_a_smaller_size_the_newest(tmp_path):
    store = DiskStore(tmp_path, room_for(8), "model")
    for number in range(8):
        put(store, number)
    assert hits(DiskStore(tmp_path, room_for(8), "model"), range(8)) == list(range(8))
    assert hits(DiskStore(tmp_path, room_for(3), "model"), range(8)) == [5, 6, 7]


def test_format_1_stays_as_released(tmp_path):
    store = DiskStore(tmp_path, room_for(1), "fingerprint")
    store.write(b"key", memoryview(mmap.mmap(-1, 4096)), 1)
    [file] = (tmp_path / "coda-kv-v1").glob("*.kv")
    assert file.name == "a9b145c69b231cae1bf1df44c9b4d895aa25a98b0664c1719966b2c7c144ae28.kv"
    assert file.read_bytes() == bytes.fromhex("434f44414b563031b942a127f082a4f2").ljust(8192, b"\0")


def test_only_the_owner_can_read(tmp_path):
    put(DiskStore(tmp_path, room_for(1), "model"), 0)
    assert {oct(path.stat().st_mode)[-3:] for path in tmp_path.rglob("*")} == {"700", "600"}


def test_files_of_others_are_never_deleted(tmp_path):
    store = DiskStore(tmp_path, room_for(1), "model")
    others = [tmp_path / "notes.kv", tmp_path / f"{'a' * 64}.kv", tmp_path / FOLDER / "mine.kv"]
    for path in others:
        path.write_text("mine")
    others.append(tmp_path / FOLDER / f"{'b' * 64}.kv")
    others[-1].symlink_to(others[0])
    for number in range(4):
        put(store, number, stamp=time.time_ns() + 10**12)
    DiskStore(tmp_path, 0, "model")
    assert [path.read_text() for path in others] == ["mine"] * 4


def test_a_failing_write_is_a_miss_and_one_log_line(tmp_path, coda_log):
    store = DiskStore(tmp_path, room_for(9), "model")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (CHUNK // 2, limits[1]))
    try:
        written = [put(store, number) for number in range(3)]
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert written == [False] * 3
    assert coda_log() == [f"Disk tier: cannot write to {tmp_path / FOLDER} (File too large)."]
    assert put(store, 3)
    assert hits(store, range(4)) == [3]


@pytest.fixture(params=[f"size={14 * CHUNK}", "nr_inodes=16"], ids=["bytes", "inodes"])
def small_disk(request, tmp_path):
    """A file system that is full at 13 chunks."""
    mount = ["mount", "-t", "tmpfs", "-o", request.param, "tmpfs", str(tmp_path)]
    if not shutil.which("mount") or subprocess.run(mount, capture_output=True).returncode:
        pytest.skip("mounting a small file system needs root")
    yield tmp_path
    subprocess.run(["umount", str(tmp_path)], check=True)


def fill(disk):
    """As another program would."""
    with suppress(OSError):
        for number in range(1000):
            (disk / f"other-{number}").write_bytes(bytes(4096))


def test_on_a_full_disk_new_contexts_replace_old_ones_whole(small_disk, coda_log):
    store = DiskStore(small_disk, room_for(100), "model")
    assert all(put(store, number) for number in range(40))
    assert hits(store, range(40)) == list(range(27, 40))
    assert store.used_bytes() == room_for(13)
    assert len(coda_log()) == 1 and "No space left on device" in coda_log()[0]


def test_a_full_disk_spends_the_daily_cap_only_on_what_it_stores(small_disk):
    store = capped(small_disk, 30)
    assert [put(store, number) for number in range(31)] == [True] * 30 + [False]


def test_a_worker_starts_on_a_full_disk_and_stores_once_it_is_freed(small_disk):
    fill(small_disk)
    check_writable(small_disk)
    store = capped(small_disk, 2)
    assert not any(put(store, number) for number in range(5))
    for path in small_disk.glob("other-*"):
        path.unlink()
    assert [put(store, number) for number in range(3)] == [True, True, False]
    assert (hits(store, range(5)), store.used_bytes()) == ([0, 1], room_for(2))


def test_failed_writes_evict_nothing_and_leave_the_daily_cap_alone(tmp_path, monkeypatch):
    def fail(*_, **__):
        raise OSError(errno.EIO, "Input/output error")

    store = capped(tmp_path, 2)
    assert put(store, 0)
    for call in ("writev", "truncate", "utime"):
        with monkeypatch.context() as patch:
            patch.setattr(os, call, fail)
            assert not any(put(store, number) for number in range(1, 5))
    assert put(store, 5)
    assert (hits(store, range(6)), store.used_bytes()) == ([0, 5], room_for(2))


def test_a_damaged_count_is_made_again(tmp_path):
    store = DiskStore(tmp_path, room_for(2), "model")
    for number in range(5):
        (tmp_path / FOLDER / "usage").write_bytes(bytes(number * 4))
        put(store, number)
    assert hits(store, range(5)) == [3, 4]


def test_a_folder_that_cannot_be_made_names_the_cause(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(UserError, match=r"Cannot use --disk .*file: Not a directory"):
        DiskStore(tmp_path / "file", room_for(1), "model")


WRITER = """
import itertools, sys, time
from pathlib import Path
from tests.engine.tiers.test_disk import DiskStore, put, room_for
store = DiskStore(Path(sys.argv[1]), room_for(12), "model")
print(flush=True)
for number in itertools.cycle(range(int(sys.argv[2]), 200, 2)):
    put(store, number, time.time_ns())
"""


def test_writers_killed_again_and_again_stay_under_the_size(tmp_path):
    rng, num_hits = random.Random(0), 0
    for _ in range(8):
        writers = [
            subprocess.Popen(
                [sys.executable, "-c", WRITER, tmp_path, str(first)],
                stdout=subprocess.PIPE,
                cwd=Path(__file__).parents[3],
            )
            for first in (0, 1)
        ]
        for writer in writers:
            assert writer.stdout.readline()
        time.sleep(rng.uniform(0.05, 0.2))
        for writer in writers:
            writer.kill()
            writer.communicate()
        assert size_of(tmp_path / FOLDER) <= room_for(12)
        num_hits += len(hits(DiskStore(tmp_path, room_for(12), "model"), range(200)))
    assert num_hits > 8


def test_a_file_that_is_finished_while_another_worker_counts_is_counted(tmp_path, monkeypatch):
    first = DiskStore(tmp_path, room_for(12), "model")
    writer = threading.Thread(target=put, args=(first, 0))
    is_written, is_listed, scandir = threading.Event(), threading.Event(), os.scandir

    def list_and_linger(folder):
        entries = list(scandir(folder))
        is_listed.set()
        writer.join(0.2)
        return nullcontext(entries)

    monkeypatch.setattr(os, "utime", lambda *_, **__: is_written.set() or is_listed.wait(10))
    monkeypatch.setattr(os, "scandir", list_and_linger)
    writer.start()
    assert is_written.wait(10)
    second = DiskStore(tmp_path, room_for(12), "model")
    writer.join()
    assert (hits(second, [0]), second.used_bytes()) == ([0], room_for(1))


def capped(folder, num_chunks, room=100):
    return DiskStore(folder, room_for(room), "model", num_chunks * (HEADER_BYTES + CHUNK))


def test_a_days_writes_are_shared_and_outlive_a_restart(tmp_path):
    first, second = capped(tmp_path, 4), capped(tmp_path, 4)
    assert put(first, 0) and put(second, 1) and put(DiskStore(tmp_path, room_for(9), "model"), 2)
    restarted = capped(tmp_path, 4)
    assert [put(store, 3 + i) for i, store in enumerate([restarted, first, second])] == [1, 0, 0]
    assert put(capped(tmp_path, 5), 6)


def test_at_the_daily_cap_nothing_is_evicted_and_reads_go_on(tmp_path, coda_log):
    store = capped(tmp_path, 3, room=2)
    assert [put(store, number) for number in range(6)] == [True] * 3 + [False] * 3
    assert hits(store, range(6)) == [1, 2]
    assert coda_log() == [
        "Disk tier: --disk-writes-per-day 204 KiB is reached. It is only read until midnight UTC."
    ]


def test_writes_resume_at_midnight_utc(tmp_path, monkeypatch):
    store, results = capped(tmp_path, 1), []
    for number, now_s in enumerate([DAY_S, 2 * DAY_S - 1, 2 * DAY_S, 2 * DAY_S + 1]):
        monkeypatch.setattr(time, "time", lambda now_s=now_s: now_s)
        results.append(put(store, number))
    assert results == [True, False, True, False]


@pytest.mark.parametrize("tail", [b"", b"CODAWD01", b"\xff" * 24, b"CODAWD02" + bytes(40)])
def test_a_ledger_without_a_count_of_writes_starts_one(tmp_path, tail):
    put(DiskStore(tmp_path, room_for(9), "model"), 0)
    ledger = tmp_path / FOLDER / "usage"
    ledger.write_bytes(ledger.read_bytes()[:16] + tail)
    store = capped(tmp_path, 1)
    assert (put(store, 1), put(store, 2), hits(store, range(3))) == (True, False, [0, 1])


def test_usage_counts_every_workers_files_and_survives_a_removed_folder(tmp_path):
    reader, writer = capped(tmp_path, 9), capped(tmp_path, 9)
    assert put(writer, 0) and put(writer, 1)
    assert reader.used_bytes() == room_for(2)
    shutil.rmtree(tmp_path / FOLDER)
    assert reader.used_bytes() == room_for(2)
    assert put(writer, 2)
    assert reader.used_bytes() == room_for(1)

"""The disk tier's files: checksummed, capped in size, and shared by a host's workers.

Format 1: `DIR/coda-kv-v1/NAME.kv` holds one chunk. NAME is the SHA-256 of the engine's KV
fingerprint and the chunk's key. The file is a 4,096-byte header, then the chunk. The header holds
`CODAKV01` and, little-endian, the XXH3-64 of NAME and the chunk. A file's modification time is
its place in the order of eviction.

The folder is the only truth. `usage` counts its bytes so that a write need not list it; it grows
before a file appears and shrinks after one is gone, so a crash can only leave it too high. After
that count it may hold `CODAWD01`, a UTC day since 1970, and the bytes written on that day.
"""

import errno
import fcntl
import hashlib
import mmap
import os
import re
import struct
import tempfile
import time
import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import xxhash

from coda.engine.log import logger
from coda.errors import UserError
from coda.settings import format_size

FOLDER = "coda-kv-v1"
MAGIC = b"CODAKV01"
HEADER_BYTES = 4096
FOLDER_BYTES = 16 << 10
ENTRY_BYTES = 256
"""Charged to each file for its place in the folder."""
LOG_INTERVAL_S = 60
MAX_VICTIMS = 1 << 18
DAY_S = 86_400
WRITE_ATTEMPTS = 3
"""On a full disk. Another worker may take the room that an eviction has just made."""

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT)
_OUR_FILE = re.compile(r"[0-9a-f]{64}\.(kv|[0-9a-f]{32}\.partial)")
_HEADER = struct.Struct("<8sQ")
_USAGE = struct.Struct("<qq")  # The count, and its complement as a check.
_WRITES = struct.Struct("<8sqq")
_WRITES_MAGIC = b"CODAWD01"


class DiskStore:
    """`read`, `in` and `used_bytes` are safe on any thread; the rest belongs to one writing thread.

    No method raises for a fault of the disk. Buffers must be aligned to pages.
    """

    def __init__(
        self, directory: Path, max_bytes: int, fingerprint: str, max_bytes_per_day: int = 0
    ) -> None:
        """With a `max_bytes_per_day` of 0 writes are counted, for other workers, but not capped."""
        self._folder = directory / FOLDER
        self._max_bytes, self._fingerprint = max_bytes, fingerprint.encode()
        self._max_bytes_per_day, self._capped_day = max_bytes_per_day, -1
        self._used_bytes = 0
        self._victims: list[tuple[int, str]] = []  # Stamp and name; the next to go is last.
        self._logged_at: dict[str, float] = {}
        self._direct = os.O_DIRECT  # The page cache would be a second, uncounted DRAM tier.
        try:
            self._create_folder()
            with self._ledger() as ledger:
                self._make_room(ledger, self._scan(), 0)
        except OSError as error:
            _refuse_unless_full(directory, error)

    def __contains__(self, key: bytes) -> bool:
        return os.access(f"{self._folder}/{self._name(key)}.kv", os.F_OK)

    def used_bytes(self) -> int:
        """By all workers. It takes no lock, so that it never waits for a writer."""
        with suppress(OSError, struct.error), (self._folder / "usage").open("rb", 0) as ledger:
            used, check = _USAGE.unpack(ledger.read(_USAGE.size))
            if used == ~check:
                self._used_bytes = used
        return self._used_bytes

    def read(self, key: bytes, target: memoryview) -> bool:
        name = self._name(key)
        path = self._folder / f"{name}.kv"
        header = mmap.mmap(-1, HEADER_BYTES)
        try:
            with self._open(path, os.O_RDONLY) as fd:
                whole = os.readv(fd, [header, target]) == HEADER_BYTES + len(target)
            if whole and _HEADER.unpack_from(header) == (MAGIC, _checksum(name, target)):
                return True
            self._report("damaged", f"{path} is damaged; its tokens are recomputed")
            path.unlink()
        except FileNotFoundError:  # Evicted by another worker.
            pass
        except OSError as error:
            self._report("read", f"cannot read {path} ({error.strerror}); recomputing its tokens")
        return False

    def write(self, key: bytes, source: memoryview, stamp_ns: int) -> bool:
        """On a full disk the oldest chunks make room for this one: a context with a gap is lost."""
        if self._capped_day == _today():
            return False
        for attempt in range(1, WRITE_ATTEMPTS + 1):
            try:
                return self._write(self._name(key), source, stamp_ns)
            except OSError as error:
                self._report("write", f"cannot write to {self._folder} ({error.strerror})")
                may_retry = error.errno in _NO_ROOM and attempt < WRITE_ATTEMPTS
                if not (may_retry and self._evict(HEADER_BYTES + len(source))):
                    break
        return False

    def touch(self, stamps_ns: Iterable[tuple[bytes, int]]) -> None:
        for key, stamp_ns in stamps_ns:
            with suppress(OSError):
                os.utime(self._folder / f"{self._name(key)}.kv", ns=(stamp_ns, stamp_ns))

    def evict_first(self, keys: Sequence[bytes]) -> None:
        """`keys` are in prefix order, and go tail first."""
        self.touch((key, 0) for key in keys)
        if self._victims:  # Otherwise the next scan finds them.
            self._victims += [(0, f"{self._name(key)}.kv") for key in keys]
            del self._victims[:-MAX_VICTIMS]

    def _name(self, key: bytes) -> str:
        return hashlib.sha256(self._fingerprint + key).hexdigest()

    def _write(self, name: str, source: memoryview, stamp_ns: int) -> bool:
        partial = self._folder / f"{name}.{uuid.uuid4().hex}.partial"
        size = HEADER_BYTES + len(source)
        header = mmap.mmap(-1, HEADER_BYTES)
        _HEADER.pack_into(header, 0, MAGIC, _checksum(name, source))
        if not self._reserve(partial, size):
            return False
        try:
            with self._open(partial, os.O_WRONLY) as fd:
                if os.writev(fd, [header, source]) != size:
                    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            os.utime(partial, ns=(stamp_ns, stamp_ns))
            with self._ledger():  # A count that is under way would find it under neither name.
                partial.rename(self._folder / f"{name}.kv")
        except OSError:
            with suppress(OSError):
                self._release(partial, size)
            raise
        return True

    def _reserve(self, partial: Path, size: int) -> bool:
        """Create the file at its full size, so that every worker counts it from now on."""
        if not self._folder.exists():
            self._report("removed", f"{self._folder} was removed; starting it anew")
            self._create_folder()
        with self._ledger() as ledger:
            day = _today()
            written = _written(ledger, day) + size
            if 0 < self._max_bytes_per_day < written:
                self._capped_day = day
                logger.warning(
                    "Disk tier: --disk-writes-per-day %s is reached. It is only read until "
                    "midnight UTC.",
                    format_size(self._max_bytes_per_day),
                )
                return False
            if not self._make_room(ledger, self._used(ledger), size):
                return False
            try:
                partial.touch(mode=0o600, exist_ok=False)
                os.truncate(partial, size)
                _set_written(ledger, day, written)
            except OSError:
                partial.unlink(missing_ok=True)
                _set_used(ledger, self._used(ledger) - size - ENTRY_BYTES)
                raise
        return True

    def _release(self, partial: Path, size: int) -> None:
        """Undo `_reserve`: a write that failed counts towards neither the size nor the day."""
        with self._ledger() as ledger:
            used, day = self._used(ledger), _today()
            with suppress(FileNotFoundError):  # Whoever evicted it has counted that.
                partial.unlink()
                _set_used(ledger, used - size - ENTRY_BYTES)
            _set_written(ledger, day, max(0, _written(ledger, day) - size))

    def _evict(self, num_bytes: int) -> bool:
        """Make room on a disk that has filled before `max_bytes`. False if nothing is left."""
        with suppress(OSError), self._ledger() as ledger:
            if (used := self._used(ledger)) > FOLDER_BYTES:
                self._make_room(ledger, used, 0, used - num_bytes)
                return True
        return False

    def _used(self, ledger: int) -> int:
        used, check = _USAGE.unpack(os.pread(ledger, _USAGE.size, 0).ljust(_USAGE.size, b"\0"))
        return int(used) if used == ~check else self._scan()

    def _make_room(self, ledger: int, used: int, size: int, limit: int | None = None) -> bool:
        """Evict until a file of `size` bytes fits in `limit`, and count it."""
        limit = self._max_bytes if limit is None else limit
        needed = size and size + ENTRY_BYTES
        if size and FOLDER_BYTES + needed > limit:
            self._report("small", "--disk-size holds no chunk of this model's KV")
            return False
        while used + needed > limit:
            if self._victims:
                used -= self._evict_next()
            elif (used := self._scan()) == FOLDER_BYTES:
                break
        _set_used(ledger, used + needed)
        return True

    def _evict_next(self) -> int:
        """Delete the next victim, unless it was used since the scan. Returns the bytes freed."""
        with suppress(FileNotFoundError, IndexError):
            stamp_ns, name = self._victims.pop()
            stat = (self._folder / name).lstat()
            if stat.st_mtime_ns == stamp_ns:
                (self._folder / name).unlink()
                return stat.st_size + ENTRY_BYTES
        return 0

    def _scan(self) -> int:
        """Count the bytes in use, and line up the oldest quarter of the files for eviction."""
        used, files = FOLDER_BYTES, []
        with os.scandir(self._folder) as entries:
            for entry in entries:
                if _OUR_FILE.fullmatch(entry.name) and entry.is_file(follow_symlinks=False):
                    with suppress(FileNotFoundError):
                        stat = entry.stat()
                        used += stat.st_size + ENTRY_BYTES
                        files.append((stat.st_mtime_ns, entry.name))
        self._victims = sorted(files)[: len(files) // 4 + 1][::-1]
        return used

    def _create_folder(self) -> None:
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if self._folder.stat().st_uid != os.getuid():
            raise PermissionError(errno.EPERM, f"{self._folder} belongs to another user")
        self._folder.chmod(0o700)

    @contextmanager
    def _ledger(self) -> Iterator[int]:
        fd = os.open(self._folder / "usage", os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        try:
            fcntl.flock(fd, fcntl.LOCK_EX)
            yield fd
        finally:
            os.close(fd)

    @contextmanager
    def _open(self, path: Path, flags: int) -> Iterator[int]:
        try:
            fd = os.open(path, flags | os.O_NOFOLLOW | self._direct)
        except OSError as error:
            if error.errno != errno.EINVAL:
                raise
            self._direct = 0  # This file system has no direct I/O.
            fd = os.open(path, flags | os.O_NOFOLLOW)
        try:
            yield fd
        finally:
            os.close(fd)

    def _report(self, kind: str, message: str) -> None:
        now = time.monotonic()
        if now - self._logged_at.get(kind, -LOG_INTERVAL_S) >= LOG_INTERVAL_S:
            self._logged_at[kind] = now
            logger.warning("Disk tier: %s.", message)


def check_writable(directory: Path) -> None:
    """Say so now, and not after the weights have been loaded."""
    try:
        directory.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=directory).close()
    except OSError as error:
        _refuse_unless_full(directory, error)


def _refuse_unless_full(directory: Path, error: OSError) -> None:
    """A full disk must not keep a worker from restarting. Its writes report the fault."""
    if error.errno not in _NO_ROOM:
        raise UserError(f"Cannot use --disk {directory}: {error.strerror}.") from None


def _today() -> int:
    return int(time.time() // DAY_S)


def _set_used(ledger: int, num_bytes: int) -> None:
    os.pwrite(ledger, _USAGE.pack(num_bytes, ~num_bytes), 0)


def _set_written(ledger: int, day: int, num_bytes: int) -> None:
    os.pwrite(ledger, _WRITES.pack(_WRITES_MAGIC, day, num_bytes), _USAGE.size)


def _written(ledger: int, day: int) -> int:
    record = os.pread(ledger, _WRITES.size, _USAGE.size).ljust(_WRITES.size, b"\0")
    magic, its_day, num_bytes = _WRITES.unpack(record)
    return max(0, int(num_bytes)) if (magic, its_day) == (_WRITES_MAGIC, day) else 0


def _checksum(name: str, chunk: memoryview) -> int:
    digest = xxhash.xxh3_64(name.encode())
    digest.update(chunk)
    return digest.intdigest()

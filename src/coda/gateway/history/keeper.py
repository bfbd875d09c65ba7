"""The history of a running gateway. No request ever waits for it.

Threads of its own do the reading and the writing. What cannot be written yet waits in a bounded
backlog. Where there is no file, or the file must not be touched, a small history in memory serves.
"""

import asyncio
import contextlib
import logging
import queue
import sqlite3
import threading
import time
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import Future
from datetime import UTC, datetime
from functools import partial
from itertools import islice
from typing import Any, TypeVar

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from coda.gateway.config import MIB, GatewayConfig
from coda.gateway.history import file, usage
from coda.gateway.history.drains import Drains
from coda.gateway.history.ledger import Ledger
from coda.gateway.history.record import Record, mark_cut_off
from coda.gateway.history.search import Search
from coda.gateway.history.store import Batch, Store
from coda.gateway.request.protocols import ApiError
from coda.gateway.workers.events import spawn
from coda.gateway.workers.pool import Pool

logger = logging.getLogger(__name__)

TICK_S = 0.5
RETRY_S = 1.0
SLOW_S = 10.0
MEMORY_BYTES = 16 * MIB
MAX_BACKLOG_BYTES = 32 * MIB
READ_TIMEOUT_S = 8.0
_START_AND_STOP_S = 3.0
_CATCH_UP_S = 0.4
_MAX_READS = 64
_BATCHES_AT_ONCE = 32
_POLL_S = 0.01
T = TypeVar("T")


class _Thread:
    """Unlike an executor's thread, it cannot keep the process alive if a disk hangs."""

    def __init__(self, name: str) -> None:
        self._jobs: queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None]
        self._jobs = queue.SimpleQueue()
        threading.Thread(target=self._run, name=name, daemon=True).start()

    @property
    def num_waiting(self) -> int:
        return self._jobs.qsize()

    def call(self, job: Callable[[], T]) -> "asyncio.Future[T]":
        future: Future[T] = Future()
        self._jobs.put((future, job))
        return asyncio.wrap_future(future)

    def stop(self) -> None:
        self._jobs.put(None)

    def _run(self) -> None:
        for future, job in iter(self._jobs.get, None):
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(job())
                except Exception as error:
                    future.set_exception(error)
            del future, job


class History(Collector):
    def __init__(self, config: GatewayConfig, pool: Pool) -> None:
        self.config = config.history
        self.ledger = Ledger(config.slo, config.limits.max_sessions)
        self.drains = Drains(pool, self._save_drain)
        self.num_dropped = 0
        self._path = self.config.path
        """None once the history is in memory."""
        self._store: Store | None = None
        self._fault = ""
        self._backlog: deque[Batch] = deque()
        self._backlog_bytes = 0
        self._has_work = asyncio.Event()
        self._damage: Exception | None = None
        """Found by a reader, for the writer to act on."""
        self._next_refresh_at = 0.0

    @property
    def is_in_file(self) -> bool:
        return self._path is not None

    @property
    def problem(self) -> str:
        """Why the file is not being written, as a verb phrase. Empty if all is well."""
        is_slow = self._backlog and time.monotonic() - self._backlog[0].made_at > SLOW_S
        return self._fault or ("is slow to write" if is_slow else "")

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        self._writer, self._reader = _Thread("history writer"), _Thread("history reader")
        tasks = [spawn(self._keep_writing()), spawn(self._keep_gathering())]
        try:
            await _wait(
                lambda: bool(self._store or (self._path and self._fault)), _START_AND_STOP_S
            )
            yield
        finally:
            await asyncio.sleep(0)  # For the observers to hear of the last requests' ends.
            self.ledger.settle_held(ended_by=time.monotonic())
            await self._flush(_START_AND_STOP_S)
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
            if self._backlog:
                num_lost = sum(batch.num_requests for batch in self._backlog)
                logger.warning(
                    "The last %d requests could not be written to the history.", num_lost
                )
            if store := self._store:
                await self._close(store, is_sound=not self._fault)
            self._writer.stop()
            self._reader.stop()

    async def wait_for_accounts(self) -> None:
        """Give the workers a moment to report on the requests that have just ended."""
        now = time.monotonic()
        await _wait(lambda: not self.ledger.is_holding(ended_by=now), _CATCH_UP_S)
        self.ledger.settle_held(ended_by=now)

    async def catch_up(self) -> None:
        """Bring what is written up to the present, with the open requests as they stand."""
        ledger, now = self.ledger, time.monotonic()
        if now >= self._next_refresh_at:  # With thousands open, not for every reader.
            entries = list(ledger.open.values())
            self._next_refresh_at = now + len(entries) // 100 * 0.1
            for start in range(0, len(entries), 20):
                ledger.save_open(entries[start : start + 20])
                await asyncio.sleep(0)
        await self._flush(0 if self.problem and self._path else _CATCH_UP_S)

    async def read(self, query: Callable[[sqlite3.Connection], T]) -> T:
        """Raises `ApiError` if the history cannot be read now."""
        store = self._store
        if store is None:
            raise ApiError(503, f"The history {self.problem or 'is still being opened'}.")
        thread = self._reader if store.path else self._writer
        if thread.num_waiting >= _MAX_READS:
            raise ApiError(503, "The history has too many readers. Retry shortly.")
        try:
            async with asyncio.timeout(READ_TIMEOUT_S):
                return await thread.call(lambda: query(store.reader))
        except TimeoutError:
            raise ApiError(503, "The history is slow to read. Retry shortly.") from None
        except sqlite3.Error as error:
            if file.is_damage(error) and store is self._store:
                self._damage = error
                self._has_work.set()
            raise ApiError(503, f"The history {file.describe(error)}.") from None

    async def search(
        self, user_id: str | None, query: Callable[[Search], list[Record]]
    ) -> list[Record]:
        records = await self.read(lambda db: query(Search(db, user_id)))
        mark_cut_off(records, self.ledger.run)
        return records

    async def usage_today(self) -> dict[str, usage.Usage]:
        """What is written for the present UTC day, by the user's id. Empty if it cannot be read."""
        try:
            return await self.read(partial(usage.by_user_id, day=datetime.now(UTC).date()))
        except ApiError:
            return {}

    def collect(self) -> Iterator[Metric]:
        yield GaugeMetricFamily(
            "coda_gateway_history_failing",
            "1 while the history's file is not being written.",
            bool(self.problem),
        )
        yield CounterMetricFamily(
            "coda_gateway_history_dropped_requests",
            "Requests left out of the history, because too many were waiting to be written.",
            self.num_dropped,
        )

    def _save_drain(self, name: str, is_drained: bool) -> None:
        self.ledger.changes.drains[name] = is_drained
        self._gather()

    async def _keep_gathering(self) -> None:
        while True:
            await asyncio.sleep(TICK_S)
            self.ledger.advance()
            self._gather()

    def _gather(self) -> None:
        if not (changes := self.ledger.take()):
            return
        batch = Batch.of(changes)
        if self._backlog_bytes < MAX_BACKLOG_BYTES or batch.has_drains:
            self._backlog.append(batch)
            self._backlog_bytes += batch.size
            self._has_work.set()
        else:
            self.num_dropped += batch.num_requests

    async def _flush(self, timeout_s: float) -> None:
        self._gather()
        now = time.monotonic()
        await _wait(lambda: not self._backlog or self._backlog[0].made_at > now, timeout_s)

    async def _keep_writing(self) -> None:
        while True:
            self._has_work.clear()
            try:
                has_more = await self._write()
            except Exception as error:
                await self._recover_from(error)
                continue
            if self._path and self._fault:
                logger.warning("The history %s is being written again.", self._path)
                self._fault = ""
            if not (has_more or self._backlog):
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(60):
                        await self._has_work.wait()

    async def _write(self) -> bool:
        """Returns whether more is left to prune."""
        if damage := self._damage:
            self._damage = None
            raise damage
        if self._store is None:
            max_bytes = self.config.max_bytes
            max_bytes = max_bytes if self._path else min(max_bytes, MEMORY_BYTES)
            opening = partial(Store, self._path, self.config.days * 86400, max_bytes)
            self._store = await self._writer.call(opening)
            self.drains.restore(self._store.drained)
        if batches := list(islice(self._backlog, _BATCHES_AT_ONCE)):
            await self._writer.call(partial(self._store.write, batches))
            for _ in batches:
                self._backlog_bytes -= self._backlog.popleft().size
        return await self._writer.call(self._store.prune)

    async def _recover_from(self, error: Exception) -> None:
        fault, path = file.describe(error), self._path
        if path is None:
            logger.error("Writing the history in memory failed.", exc_info=error)
            self.num_dropped += sum(batch.num_requests for batch in self._backlog)
            self._backlog.clear()
            self._backlog_bytes = 0
        elif not file.is_temporary(error):
            logger.warning(
                "The history %s %s. It is left as it is, and recent requests are kept in memory "
                "only. Move it away or give --history another file, and restart.",
                path,
                fault,
            )
            store, self._store, self._path, self._fault = self._store, None, None, fault
            if store:
                await self._close(store, is_sound=False)
            return
        elif fault != self._fault:
            logger.warning("The history %s %s. Serving on, and trying again.", path, fault)
            self._fault = fault
        await asyncio.sleep(RETRY_S)

    async def _close(self, store: Store, *, is_sound: bool) -> None:
        with contextlib.suppress(TimeoutError, sqlite3.Error, OSError):
            async with asyncio.timeout(_START_AND_STOP_S):
                if store.path:
                    store.reader.interrupt()
                await self._reader.call(lambda: None)  # No query may be running at the close.
                await self._writer.call(partial(store.close, is_sound=is_sound))


async def _wait(condition: Callable[[], bool], timeout_s: float) -> None:
    deadline = time.monotonic() + timeout_s
    while not condition() and time.monotonic() < deadline:
        await asyncio.sleep(_POLL_S)

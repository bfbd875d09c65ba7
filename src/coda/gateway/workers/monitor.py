"""The gateway's own traffic with a worker: health, models, snapshots, progress and round ends."""

import asyncio
import contextlib
import logging
import re
import time
from typing import Any

import msgspec

from coda import wire
from coda.gateway.config import Timing
from coda.gateway.net.link import MAX_IDLE_S, Connection, LinkError, exchange
from coda.gateway.workers.catalog import Catalog
from coda.gateway.workers.events import Observers
from coda.gateway.workers.placement import Placement
from coda.gateway.workers.worker import Worker

logger = logging.getLogger(__name__)

NO_METRICS_STALL_FACTOR = 5
"""A worker with no snapshots or metrics may be in a long prefill, so it gets this much longer."""
_PROBES_PER_SNAPSHOT_RETRY = 10
_PROBES_PER_LISTING = 10
_ROUND_END_LINGER_S = 0.005
_TRIAL_REQUEST = b'{"prompt": "1", "max_tokens": 1}'
# At least one of these changes in every step of stock vLLM, even during a long prefill.
_PROGRESS_METRICS = re.compile(
    rb"^vllm:(?:generation_tokens_total|prompt_tokens_total|kv_cache_usage_perc)\b.*", re.MULTILINE
)
_decode_snapshot = msgspec.json.Decoder(wire.Snapshot).decode


class _ModelList(msgspec.Struct):
    data: list[dict[str, Any]]


def _parts_off(body: bytes) -> list[str]:
    try:
        return msgspec.json.decode(body, type=wire.NoSnapshot).off
    except (ValueError, msgspec.DecodeError, RecursionError):
        return []


def _has_expired(connection: Connection) -> bool:
    return time.monotonic() - connection.idle_since > MAX_IDLE_S


class Monitor:
    """Watches one worker. Nothing here waits on another worker, and no request waits on this."""

    def __init__(
        self,
        worker: Worker,
        placement: Placement[Worker],
        catalog: Catalog,
        observers: Observers,
        timing: Timing,
    ) -> None:
        self.has_first_snapshot = asyncio.Event()
        """Set once the first snapshot is in, or the worker turns out to have none to give."""
        self._has_probed = asyncio.Event()
        self._catalog, self._observers = catalog, observers
        self._listed_epoch: int | None = None
        self._worker, self._link = worker, worker.link
        self._placement, self._timing = placement, timing
        self._probe_connection: Connection | None = None
        self._drops_idle_connections = False
        self._clock_s = 0.0
        """Time counted in ticks, so that a pause of this host counts against no worker."""
        self._num_probes = 0
        self._progress: object = None
        """The worker's progress counters, from a snapshot or `/metrics`. Only changes matter."""
        self._snapshot_problem: str | None = None

    async def run(self) -> None:
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._keep_time())
                tasks.create_task(self._watch_health())
                tasks.create_task(self._watch_snapshots())
                tasks.create_task(self._watch_progress())
                tasks.create_task(self._send_round_ends())
        finally:
            if self._probe_connection:
                self._probe_connection.abort()

    async def _keep_time(self) -> None:
        while True:
            await asyncio.sleep(self._timing.probe_interval_s)
            self._clock_s += self._timing.probe_interval_s

    async def _watch_health(self) -> None:
        worker = self._worker
        num_outputs, healthy_at = 0, self._clock_s
        while True:
            try:
                await self._probe()
                healthy_at = self._clock_s
                await self._list_models()
                if not worker.needs_trial_request:
                    worker.admit()
            except LinkError as fault:
                worker.eject(str(fault))
                # A worker that is shutting down may still finish the streams that it has.
                if worker.num_outputs != num_outputs:
                    healthy_at = self._clock_s
                elif self._clock_s - healthy_at >= self._timing.health_timeout_s:
                    worker.abort_requests("stopped answering")
            num_outputs = worker.num_outputs
            self._num_probes += 1
            self._has_probed.set()
            self._link.close_idle()
            await asyncio.sleep(self._timing.probe_interval_s)

    async def _probe(self) -> None:
        connection, self._probe_connection = self._probe_connection, None
        if connection and (connection.is_closed or _has_expired(connection)):
            self._note_dropped(connection)
            connection.abort()
            connection = None
        try:
            connection = connection or await self._link.connect()
            status, _ = await exchange(connection, "/health", self._timing.health_timeout_s)
        except LinkError:
            if connection is None or connection.is_closed:
                self._worker.forget_cache()
            raise
        finally:
            if connection and connection.is_reusable:
                connection.idle_since = time.monotonic()
                self._probe_connection = connection
            elif connection:
                connection.abort()
        if status != 200:
            raise LinkError(f"answers /health with HTTP {status}")

    async def _list_models(self) -> None:
        """Read the list after each restart, and every few probes to find new LoRA adapters."""
        worker, epoch = self._worker, self._worker.epoch
        if epoch == self._listed_epoch and self._num_probes % _PROBES_PER_LISTING:
            return
        try:
            status, body = await self._link.fetch("/v1/models", self._timing.health_timeout_s)
            if status >= 500:
                raise LinkError(f"answers /v1/models with HTTP {status}")
        except LinkError:
            if self._listed_epoch is None:
                raise
            return
        try:
            cards = msgspec.json.decode(body, type=_ModelList).data
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            cards = []
        models = {card["id"]: card for card in cards if isinstance(card.get("id"), str)}
        if not models:
            if epoch == self._listed_epoch:
                return
            logger.warning(
                "Worker %s lists no model (HTTP %d). It serves only while all others share one.",
                self._link.url,
                status,
            )
        self._listed_epoch = epoch
        has_changed = list(models) != list(worker.models)
        worker.models = models
        if has_changed:
            self._catalog.refresh()

    def _note_dropped(self, connection: Connection) -> None:
        """Stock vLLM has no boot id, so a closed probe connection is taken to mean a restart.

        The exceptions are a connection that was idle too long, and a server that closes them all.
        """
        was_brief = connection.num_requests == 1
        is_habit = was_brief and self._drops_idle_connections
        self._drops_idle_connections = was_brief
        if self._worker.snapshot is None and not (is_habit or _has_expired(connection)):
            self._worker.forget_cache()

    async def _watch_snapshots(self) -> None:
        worker, timing = self._worker, self._timing
        await self._has_probed.wait()
        while True:
            is_up = worker.is_healthy or worker.needs_trial_request
            offers_none = is_up and not await self._poll_snapshot()
            self.has_first_snapshot.set()
            if offers_none:
                epoch, retry_at = worker.epoch, self._num_probes + _PROBES_PER_SNAPSHOT_RETRY
                while worker.epoch == epoch and self._num_probes < retry_at:
                    await asyncio.sleep(timing.probe_interval_s)
            await asyncio.sleep(timing.snapshot_interval_s)

    async def _poll_snapshot(self) -> bool:
        """Returns False if the worker does not offer snapshots, as stock vLLM does not."""
        worker = self._worker
        poll = self._placement.begin_poll(worker)
        path = f"{wire.SNAPSHOT_PATH}?seen={worker.snapshot.sequence if worker.snapshot else 0}"
        try:
            status, body = await self._link.fetch(path, self._timing.stall_timeout_s)
            if status != 200:
                worker.parts_off = _parts_off(body) if status == 404 else worker.parts_off
                raise ValueError(f"HTTP {status}")
            snapshot = _decode_snapshot(body)
            if snapshot.version != wire.WIRE_VERSION:
                raise ValueError(f"version {snapshot.version}")
        except LinkError:
            return True
        except (ValueError, msgspec.DecodeError, RecursionError) as problem:
            if worker.snapshot:
                worker.forget_cache() if status == 404 else worker.set_snapshot(None)
            if status < 500:
                worker.stock_epoch = worker.epoch
            if str(problem) != self._snapshot_problem:
                self._snapshot_problem = str(problem)
                logger.info(
                    "Worker %s offers no snapshots (%s). Routing on the gateway's own records.",
                    self._link.url,
                    problem,
                )
            return status >= 500
        self._snapshot_problem, worker.parts_off = None, snapshot.off
        self._placement.end_poll(worker, poll, snapshot)
        self._observers.notify("snapshot_taken", worker, snapshot)
        self._placement.move_waiting(worker)
        return True

    async def _watch_progress(self) -> None:
        worker, timing = self._worker, self._timing
        seen: object = None
        since = self._clock_s
        while True:
            await asyncio.sleep(timing.probe_interval_s)
            if worker.needs_trial_request:
                worker.needs_trial_request = not await self._answers_trial_request()
            if worker.snapshot:
                self._progress = worker.snapshot.boot_id, worker.snapshot.progress
            elif self._clock_s - since > timing.stall_timeout_s / 4:
                self._progress = await self._read_metrics()
            # A request that waits for its own client to read says nothing about the worker.
            is_awaited = worker.tickets and any(c.waiter for c in worker.connections)
            evidence = worker.num_outputs, self._progress
            if evidence != seen or not is_awaited:
                seen, since = evidence, self._clock_s
                continue
            limit_s = timing.stall_timeout_s * (1 if self._progress else NO_METRICS_STALL_FACTOR)
            if self._clock_s - since >= limit_s:
                fault = f"made no progress for {limit_s:g} s"
                worker.needs_trial_request = True
                worker.eject(fault)
                worker.abort_requests(fault)

    async def _read_metrics(self) -> list[bytes] | None:
        try:
            _, body = await self._link.fetch("/metrics", self._timing.health_timeout_s)
        except LinkError:
            return None
        return _PROGRESS_METRICS.findall(body) or None

    async def _answers_trial_request(self) -> bool:
        try:
            status, _ = await self._link.fetch(
                "/v1/completions", self._timing.health_timeout_s, _TRIAL_REQUEST
            )
        except LinkError:
            return False
        # A 4xx passes too, or a server that rejects this request could never return to service.
        return status < 500

    async def _send_round_ends(self) -> None:
        worker = self._worker
        while True:
            await worker.has_round_ends.wait()
            await asyncio.sleep(_ROUND_END_LINGER_S)
            worker.has_round_ends.clear()
            batch = list(worker.round_ends.values())
            worker.round_ends.clear()
            if batch:
                # They are hints: without one, the worker reclaims that session in LRU order.
                with contextlib.suppress(LinkError):
                    await self._link.fetch(
                        wire.ROUND_ENDS_PATH,
                        self._timing.stall_timeout_s,
                        msgspec.json.encode(batch),
                    )

"""Holds background requests back from workers that cannot put interactive ones first.

Unmodified vLLM serves its queue in order, and pauses nothing. So it gets only a few background
requests at a time, and the rest wait here, where the users take turns.
"""

import asyncio
import contextlib
import time
from collections import Counter, OrderedDict
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice

from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from coda.gateway.config import GatewayConfig
from coda.gateway.workers.worker import Worker

QUIET_S = 300.0
QUIET_FACTOR = 4
"""A worker that has had no interactive request for `QUIET_S` gets this many times as much."""
HOME_WAIT_S = 30.0
"""How long a request waits for the worker that has its session's KV, before it takes any."""
_MAX_INSPECTED, _MAX_INSPECTED_PER_USER = 64, 8


@dataclass(slots=True, eq=False)
class Held:
    model: str
    user: str
    workers: Callable[[], Sequence[Worker]]
    """Those that may serve it. They can change while it waits."""
    home: Worker | None
    since: float = field(default_factory=time.monotonic)
    turn: "asyncio.Future[list[Worker]]" = field(default_factory=asyncio.Future)


class Holding(Collector):
    def __init__(self, config: GatewayConfig) -> None:
        self._limit, self._timing = config.limits.background_per_worker, config.timing
        # By model, and then by user, with the user whose turn is next in front.
        self._queues: dict[str, OrderedDict[str, dict[Held, None]]] = {}
        self._promised: Counter[Worker] = Counter()  # To requests that have not woken yet.
        self._num_held = 0

    async def wait(self, held: Held, heartbeat: Callable[[], Awaitable[None]]) -> list[Worker]:
        """The workers among which to place the request at once. Empty if none is in service."""
        if held.model not in self._queues and (workers := self._with_room(held)) is not None:
            return workers
        with self._queued(held):
            self._release(held.model)
            while not held.turn.done():
                await asyncio.wait([held.turn], timeout=self._timing.heartbeat_s)
                if not held.turn.done():
                    await heartbeat()
        if (workers := held.turn.result()) and not workers[0].available:  # It has just left.
            return await self.wait(replace(held, turn=asyncio.Future()), heartbeat)
        return workers

    def release(self) -> None:
        """Call this when a request has left a worker."""
        for model in list(self._queues):
            self._release(model)

    async def watch(self) -> None:
        """Workers come and go, and time passes, with no request ending."""
        while True:
            await asyncio.sleep(self._timing.snapshot_interval_s)
            self.release()

    def collect(self) -> Iterator[Metric]:
        about = "Background requests that wait in the gateway."
        yield GaugeMetricFamily("coda_gateway_held_requests", about, self._num_held)

    @contextlib.contextmanager
    def _queued(self, held: Held) -> Iterator[None]:
        self._queues.setdefault(held.model, OrderedDict()).setdefault(held.user, {})[held] = None
        self._num_held += 1
        try:
            yield
        finally:
            self._num_held -= 1
            if held.turn.done():
                self._promised -= Counter(held.turn.result())
            else:
                self._remove(held)

    def _remove(self, held: Held) -> None:
        users = self._queues[held.model]
        del users[held.user][held]
        if not users[held.user]:
            del users[held.user]
        if not users:
            del self._queues[held.model]

    def _release(self, model: str) -> None:
        while found := self._next(model):
            held, workers = found
            self._queues[model].move_to_end(held.user)
            self._remove(held)
            chosen = sorted(workers, key=lambda w: w.load + self._promised[w])[:1]
            self._promised.update(chosen)
            held.turn.set_result(chosen)

    def _next(self, model: str) -> tuple[Held, list[Worker]] | None:
        """A request that waits for its own worker does not keep others from the rest."""
        users = self._queues[model].values() if model in self._queues else ()
        in_turn = (held for queue in users for held in islice(queue, _MAX_INSPECTED_PER_USER))
        for held in islice(in_turn, _MAX_INSPECTED):
            if (workers := self._with_room(held)) is not None:
                return held, workers
        return None

    def _with_room(self, held: Held) -> list[Worker] | None:
        """None if the request must wait."""
        workers, now = [w for w in held.workers() if w.available], time.monotonic()
        roomy = [worker for worker in workers if self._has_room(worker, now)]
        if held.home in workers:
            if held.home in roomy:
                return roomy if held.model not in self._queues else [held.home]
            if now < held.since + HOME_WAIT_S:
                return None
        return roomy if roomy or not workers else None

    def _has_room(self, worker: Worker, now: float) -> bool:
        if worker.has_classes or not self._limit:
            return True
        is_quiet = not worker.num_interactive and now > worker.interactive_at + QUIET_S
        limit = self._limit * (QUIET_FACTOR if is_quiet else 1)
        return worker.num_background + self._promised[worker] < limit

"""The set of workers, which can change while the gateway serves."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Coroutine, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from coda import wire
from coda.errors import UserError
from coda.gateway.config import GatewayConfig
from coda.gateway.net.link import Link, parse_address
from coda.gateway.workers.catalog import Catalog
from coda.gateway.workers.events import Observers, log_failure, spawn
from coda.gateway.workers.hand_over import hand_over
from coda.gateway.workers.monitor import Monitor
from coda.gateway.workers.placement import Placement
from coda.gateway.workers.stored import StoredResponses
from coda.gateway.workers.worker import Worker
from coda.policy.routing import Arrival, Decision, Reason, Router, W

logger = logging.getLogger(__name__)

_POLL_S = 0.02


@dataclass(frozen=True)
class _GuardedRouter(Router):
    """A request on which the policy fails goes to the least-loaded worker."""

    failures: set[type] = field(default_factory=set)

    def choose(self, workers: Sequence[W], arrival: Arrival[W]) -> Decision[W]:
        try:
            return super().choose(workers, arrival)
        except Exception as error:
            if type(error) not in self.failures:
                self.failures.add(type(error))
                log_failure("The routing policy, for which least load now stands in,", error)
            return Decision(min(workers, key=lambda w: (w.load, w.turn)), Reason.LOAD)


@dataclass(slots=True)
class _Member:
    worker: Worker
    monitor: Monitor
    monitoring: asyncio.Task[None]
    leaving: asyncio.Task[None] | None = None
    leaves_at: float = 0.0
    """When its open requests are out of time."""
    hands_over_until: float = 0.0
    handing_over: asyncio.Task[None] | None = None
    """Set while it is draining."""
    is_drained_by_operator: bool = False
    """An operator's drain stays in force if a removal is cancelled."""


class Pool:
    """Call it only on the gateway's event loop. A worker is named by any spelling of its URL."""

    def __init__(self, config: GatewayConfig, observers: Observers) -> None:
        self.workers: list[Worker] = []
        router = _GuardedRouter(config.routing)
        self.placement = Placement(self.workers, router, config.limits.max_sessions)
        self.models = Catalog(self.workers, config.aliases)
        self.responses = StoredResponses(config.limits.max_sessions)
        self._config, self._observers = config, observers
        self._members: dict[str, _Member] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    def find(self, url: str) -> Worker | None:
        try:
            return self._member(url).worker
        except KeyError:
            return None

    def knows_session(self, session: str) -> bool:
        """The workers' snapshots also tell of sessions that began at another gateway."""
        return session in self.placement.sessions or any(
            session in worker.sessions for worker in self.workers
        )

    def add(self, url: str, server_name: str | None = None, name: str | None = None) -> Worker:
        """Add a worker, which serves once a probe passes. This cancels a removal in progress.

        `server_name` is the name in its certificate, where the URL holds only its address.
        `name` is for a worker whose URL changes from one run to the next.
        """
        if member := self._members.get(parse_address(url).url):
            if member.leaving:
                member.leaving.cancel()
                member.leaving = None
                self._set_draining(member, member.is_drained_by_operator)
            return member.worker
        config, timing = self._config, self._config.timing
        link = Link(url, config.worker_key, timing.health_timeout_s, config.worker_ca, server_name)
        worker = Worker(link, name)
        monitor = Monitor(worker, self.placement, self.models, self._observers, timing)
        self._members[link.url] = _Member(worker, monitor, self._spawn(monitor.run()))
        self.workers.append(worker)
        self.models.refresh()
        self._observers.notify("worker_added", worker)
        return worker

    def is_leaving(self, worker: Worker) -> bool:
        return self._members[worker.link.url].leaving is not None

    async def remove(self, url: str, timeout_s: float | None = None) -> None:
        """Drain it, then forget it. What is still open after the timeout moves or fails.

        A timeout that is given bounds the hand-over of its sessions too.
        """
        if member := self._members.get(parse_address(url).url):
            await asyncio.wait([self._begin_removal(member, timeout_s)])

    def set(self, urls: Iterable[str], server_names: Mapping[str, str] | None = None) -> None:
        """Add these, and begin to remove all others."""
        wanted = {self.add(url, (server_names or {}).get(url)) for url in urls}
        for member in self._members.values():
            if member.worker not in wanted:
                self._begin_removal(member, None)

    def drain(self, url: str) -> None:
        """Send it nothing new. Its open requests go on, and its sessions are handed over."""
        member = self._member(url)
        member.is_drained_by_operator = True
        self._set_draining(member, True)

    def undrain(self, url: str) -> None:
        member = self._member(url)
        member.is_drained_by_operator = False
        self._set_draining(member, member.leaving is not None)

    def drain_status(self, worker: Worker) -> wire.DrainStatus:
        handing_over = self._members[worker.link.url].handing_over
        others = [other for other in self.workers if other.available and other is not worker]
        is_replaced = others and all(any(m in o.models for o in others) for m in worker.models)
        return wire.DrainStatus(
            worker=worker.link.url,
            draining=worker.is_draining,
            open_requests=len(worker.tickets),
            done=handing_over is not None and handing_over.done() and not worker.tickets,
            handed_over=worker.num_handed_over,
            healthy=worker.is_healthy,
            epoch=worker.epoch,
            is_last=worker.available and not is_replaced,
        )

    async def settle(self, timeout_s: float) -> None:
        """Wait for each worker's first probe and snapshot, which tell where sessions are."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                for member in list(self._members.values()):
                    await member.monitor.has_first_snapshot.wait()

    async def close(self) -> None:
        """Take every worker out, and so end with an error whatever is still open."""
        for task in self._tasks:
            task.cancel()
        for worker in self.workers:
            worker.close("was cut off by the gateway's shutdown")
        if self._tasks:
            await asyncio.wait(self._tasks)

    def _member(self, url: str) -> _Member:
        try:
            return self._members[parse_address(url).url]
        except UserError:
            raise KeyError(url) from None

    def _spawn(self, work: Coroutine[None, None, None]) -> asyncio.Task[None]:
        task = spawn(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    def _set_draining(self, member: _Member, is_draining: bool) -> None:
        member.worker.set_draining(is_draining)
        if is_draining and member.handing_over is None:
            timeout_s = self._config.timing.hand_over_timeout_s
            member.handing_over = self._spawn(hand_over(self.placement, member.worker, timeout_s))
        elif member.handing_over and not is_draining:
            member.handing_over.cancel()
            member.handing_over = None

    def _begin_removal(self, member: _Member, timeout_s: float | None) -> asyncio.Task[None]:
        timing = self._config.timing
        deadline = time.monotonic() + (timing.drain_timeout_s if timeout_s is None else timeout_s)
        last_deadline = deadline + (timing.hand_over_timeout_s if timeout_s is None else 0)
        if member.leaving:
            deadline = min(deadline, member.leaves_at)
            last_deadline = min(last_deadline, member.hands_over_until)
        member.leaves_at, member.hands_over_until = deadline, last_deadline
        self._set_draining(member, True)
        member.leaving = member.leaving or self._spawn(self._leave(member))
        return member.leaving

    async def _leave(self, member: _Member) -> None:
        worker = member.worker
        while (worker.tickets or worker.connections) and time.monotonic() < member.leaves_at:
            await asyncio.sleep(_POLL_S)
        handing_over = member.handing_over
        assert handing_over is not None
        if worker.kv_format:
            worker.abort_requests("was removed")  # Those that move on may still fetch from it.
            while not handing_over.done() and time.monotonic() < member.hands_over_until:
                await asyncio.sleep(_POLL_S)
        handing_over.cancel()
        del self._members[worker.link.url]
        self.workers.remove(worker)
        member.monitoring.cancel()
        worker.close("was removed")
        self.models.refresh()
        await asyncio.wait([member.monitoring])  # Observers must get no snapshot after this.
        self._observers.notify("worker_removed", worker)
        logger.info("Worker %s has been removed.", worker.link.url)

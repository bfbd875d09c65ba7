"""A worker as the gateway holds it: the link, the open requests, and whether it is in service."""

import asyncio
import logging
import math
from typing import Any

from coda import wire
from coda.gateway.net.link import Connection, Link
from coda.gateway.workers.placement import WorkerState

logger = logging.getLogger(__name__)

_MAX_FAILURES = 3


class Worker(WorkerState):
    def __init__(self, link: Link, name: str | None = None) -> None:
        super().__init__()
        self.name = name or link.url
        """The same after a restart of the gateway, even where the worker then gets a new port."""
        self.available = False
        """Healthy, and not draining."""
        self.is_healthy = self.is_draining = False
        self.fault: str | None = None
        """Why the worker is unhealthy, as a verb phrase such as "cannot be reached"."""
        self.link = link
        self.models: dict[str, dict[str, Any]] = {}
        """The entries of its `/v1/models`, by name."""
        self.connections: set[Connection] = set()
        """The connections that carry clients' requests at present."""
        self.num_outputs = 0
        """Grows with every piece of a generated answer."""
        self.num_ejections = 0
        self.parts_off: list[str] = []
        """The parts of Coda that it last reported as off."""
        self.stock_epoch: int | None = None
        """The epoch in which it last turned out to offer no snapshots, as stock vLLM does not."""
        self.needs_trial_request = False
        """It failed while `/health` passed, so it must generate a token to return to service."""
        self.round_ends: dict[str, wire.RoundEnd] = {}
        self.has_round_ends = asyncio.Event()
        self.num_failures = 0
        self.interactive_at = -math.inf
        """When an interactive request last left it, by the monotonic clock."""

    def admit(self) -> None:
        if not self.is_healthy:
            logger.info("Worker %s is ready.", self.link.url)
        self.is_healthy, self.available, self.fault = True, not self.is_draining, None

    def eject(self, fault: str) -> None:
        """Send it nothing new. Its open requests go on."""
        if self.is_healthy:
            self.num_ejections += 1
            logger.warning("Worker %s is out of service: it %s.", self.link.url, fault)
        elif self.fault is None:
            logger.info("Waiting for worker %s: it %s.", self.link.url, fault)
        self.is_healthy, self.available, self.fault = False, False, fault

    def set_draining(self, is_draining: bool) -> None:
        if is_draining != self.is_draining:
            logger.info("Worker %s is %sdraining.", self.link.url, "no longer " * (not is_draining))
        self.is_draining, self.available = is_draining, self.is_healthy and not is_draining

    def close(self, reason: str) -> None:
        self.is_healthy, self.available, self.fault = False, False, reason
        self.forget_cache()
        self.abort_requests(reason)
        self.link.close()

    def abort_requests(self, reason: str) -> None:
        for connection in self.connections:
            connection.abort(reason)

    def count_failure(self) -> None:
        """Count a request that failed here and succeeded elsewhere, and so was not itself bad."""
        self.num_failures += 1
        if self.num_failures >= _MAX_FAILURES:
            self.num_failures, self.needs_trial_request = 0, True
            self.eject("keeps failing requests that other workers serve")

    def note_round_end(self, session: str, tools: list[str]) -> None:
        if self.snapshot is None:
            return
        self.round_ends[session] = wire.RoundEnd(session, tools)
        if len(self.round_ends) > wire.MAX_ROUND_ENDS:
            del self.round_ends[next(iter(self.round_ends))]
        self.has_round_ends.set()

"""A worker as the gateway holds it: the link, the open requests, and whether it is in service."""

import asyncio
import logging

from coda import wire
from coda.gateway.link import Connection, Link
from coda.gateway.placement import WorkerState

logger = logging.getLogger(__name__)

_MAX_STRIKES = 3


class Worker(WorkerState):
    def __init__(self, link: Link) -> None:
        super().__init__()
        self.available = False
        self.link = link
        self.connections: set[Connection] = set()
        """Those that carry clients' requests."""
        self.num_heard = 0
        """Grows with every piece of a generated answer."""
        self.num_ejections = 0
        self.must_prove_itself = False
        """Its `/health` has misled us: only a generated token brings it back."""
        self.round_ends: dict[str, wire.RoundEnd] = {}
        self.has_round_ends = asyncio.Event()
        self.num_strikes = 0
        self._fault: str | None = None

    def admit(self) -> None:
        if not self.available:
            logger.info("Worker %s is ready.", self.link.url)
        self.available, self._fault = True, None

    def eject(self, fault: str) -> None:
        """Send it nothing new. Its open requests go on."""
        if self.available:
            self.num_ejections += 1
            logger.warning("Worker %s is out of service: it %s.", self.link.url, fault)
        elif self._fault is None:
            logger.info("Waiting for worker %s: it %s.", self.link.url, fault)
        self.available, self._fault = False, fault

    def abort_requests(self, reason: str) -> None:
        for connection in self.connections:
            connection.abort(reason)

    def strike(self) -> None:
        """It failed a request that another worker then served, so the client was not at fault."""
        self.num_strikes += 1
        if self.num_strikes >= _MAX_STRIKES:
            self.num_strikes, self.must_prove_itself = 0, True
            self.eject("keeps failing requests that other workers serve")

    def note_round_end(self, session: str, tools: list[str]) -> None:
        if self.snapshot is None:
            return
        self.round_ends[session] = wire.RoundEnd(session, tools)
        if len(self.round_ends) > wire.MAX_ROUND_ENDS:
            del self.round_ends[next(iter(self.round_ends))]
        self.has_round_ends.set()

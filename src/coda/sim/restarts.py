"""`coda restart` on a simulated fleet: each worker in turn is drained, stopped and started anew."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

from coda import wire
from coda.gateway.config import Timing
from coda.gateway.workers.drain import MAX_IDLE_MS, Drain, Transfer
from coda.sim.run import Simulation, Worker

POLL_MS = 100


@dataclass(slots=True)
class RollingRestart:
    """It goes round `workers` for as long as the run lasts."""

    simulation: Simulation
    workers: Sequence[Worker]
    boot_s: float
    """From a worker's stop until it serves again."""
    drains_s: list[float] = field(default_factory=list)
    """How long each drain has taken."""
    displaced: dict[str, float] = field(default_factory=dict)
    """The sessions that last ran on a worker when its drain began, and when that was."""

    def begin(self, at_s: float) -> None:
        self.simulation.clock.at(at_s * 1e3, self._drain_next)

    def _drain_next(self) -> None:
        placement, now_ms = self.simulation.placement, self.simulation.clock.now_ms
        worker = self.workers[len(self.drains_s) % len(self.workers)]
        worker.available = False
        own = (session for session, last in placement.sessions.items() if last.worker is worker)
        self.displaced |= dict.fromkeys(own, now_ms / 1e3)
        self._advance(worker, Drain(placement, worker), now_ms, now_ms)

    def _advance(
        self, worker: Worker, drain: Drain[Worker], began_ms: float, busy_ms: float
    ) -> None:
        """`busy_ms` is when the worker last had a request."""
        clock = self.simulation.clock
        while transfer := drain.begin():
            self._copy(worker, drain, transfer)
        busy_ms = clock.now_ms if worker.tickets else busy_ms
        if not drain.is_done and clock.now_ms - busy_ms < Timing().hand_over_timeout_s * 1e3:
            return clock.after(POLL_MS, partial(self._advance, worker, drain, began_ms, busy_ms))
        self.drains_s.append((clock.now_ms - began_ms) / 1e3)
        self.simulation.stop(worker)
        clock.after(self.boot_s * 1e3, partial(self.simulation.start, worker))
        clock.after(self.boot_s * 1e3, self._drain_next)

    def _copy(self, worker: Worker, drain: Drain[Worker], transfer: Transfer[Worker]) -> None:
        context = worker.engine.telemetry.context(transfer.session)
        if context is None or context.idle_ms > MAX_IDLE_MS:
            return drain.end(transfer, 0)
        handed = wire.HandOver(context, transfer.source, transfer.prompt_tokens)
        transfer.heir.engine.adopt(handed, partial(drain.end, transfer))

"""The workers that an operator has drained. They stay drained when the gateway restarts."""

import logging
from collections.abc import Callable, Collection

from coda.gateway.workers.events import Observer
from coda.gateway.workers.pool import Pool
from coda.gateway.workers.worker import Worker

logger = logging.getLogger(__name__)


class Drains(Observer):
    def __init__(self, pool: Pool, save: Callable[[str, bool], None]) -> None:
        self._pool, self._save = pool, save
        self._is_drained: dict[str, bool] = {}
        """By the worker's name."""

    def restore(self, names: Collection[str]) -> None:
        """What the operator has done since the start stands, if the history is slow to open."""
        new = {name for name in names if name not in self._is_drained}
        self._is_drained |= dict.fromkeys(new, True)
        for worker in self._pool.workers:
            if worker.name in new:
                self.worker_added(worker)

    def set(self, worker: Worker, is_drained: bool) -> None:
        (self._pool.drain if is_drained else self._pool.undrain)(worker.link.url)
        self._is_drained[worker.name] = is_drained
        self._save(worker.name, is_drained)

    def worker_added(self, worker: Worker) -> None:
        if self._is_drained.get(worker.name):
            self._pool.drain(worker.link.url)
            logger.warning(
                "Worker %s was drained before the restart, and stays so until it is put back.",
                worker.link.url,
            )

    def worker_removed(self, worker: Worker) -> None:
        """Its address may go to another worker."""
        if self._is_drained.pop(worker.name, False):
            self._save(worker.name, False)

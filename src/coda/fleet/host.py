"""The whole service of `coda serve`: a fleet of workers, and the gateway in front of them."""

import asyncio
import signal
import socket
from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager, suppress
from dataclasses import dataclass
from typing import Protocol

import uvloop

from coda.fleet import restarting
from coda.fleet.local import LocalWorker, running
from coda.gateway.config import GatewayConfig
from coda.gateway.process import tune_process
from coda.gateway.server import Gateway, serve


class Fleet(Protocol):
    def running(self) -> AbstractAsyncContextManager[None]:
        """Runs the workers. It is entered before the gateway starts, and stops them all on exit."""

    async def join(self, gateway: Gateway) -> None:
        """Gives the gateway its workers, and returns when the service can be announced."""


@dataclass(frozen=True, slots=True)
class LocalFleet:
    workers: Sequence[LocalWorker]

    def running(self) -> AbstractAsyncContextManager[None]:
        return running(self.workers)

    async def join(self, gateway: Gateway) -> None:
        for worker in self.workers:
            gateway.pool.add(worker.url, name=worker.name)
        restarting.mount(gateway, self._restart)
        await gateway.wait_ready(len(self.workers))

    def _restart(self, url: str) -> bool:
        if worker := next((worker for worker in self.workers if worker.url == url), None):
            worker.restart()
        return worker is not None


def run(
    fleet: Fleet,
    config: GatewayConfig,
    listener: socket.socket,
    on_ready: Callable[[Gateway], None],
) -> None:
    """Serve until a signal, then drain and stop the workers. A second one cuts the drain short."""

    async def main() -> None:
        task, is_stopping = asyncio.current_task(), False

        def on_signal() -> None:
            if task and not is_stopping:
                task.cancel()

        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            asyncio.get_running_loop().add_signal_handler(number, on_signal)
        async with fleet.running():
            try:
                async with serve(config, listener) as gateway:
                    await fleet.join(gateway)
                    on_ready(gateway)
                    await asyncio.Event().wait()
            finally:
                is_stopping = True

    tune_process()
    with suppress(asyncio.CancelledError):
        uvloop.run(main())

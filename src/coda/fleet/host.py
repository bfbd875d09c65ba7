"""One host's whole service: local workers, and the gateway before them."""

import asyncio
import signal
import socket
from collections.abc import Callable, Sequence
from contextlib import suppress

import aiohttp
import uvloop

from coda.fleet.local import LocalWorker, running
from coda.gateway.config import GatewayConfig
from coda.gateway.process import tune_process
from coda.gateway.server import serve


def run(
    workers: Sequence[LocalWorker],
    config: GatewayConfig,
    listener: socket.socket,
    on_ready: Callable[[str, str], None],
) -> None:
    """Serve until a signal, then drain and stop the workers. A second signal cuts the drain short.

    `on_ready` gets the gateway's URL and the name that the model is served under.
    """

    async def main() -> None:
        task, is_stopping = asyncio.current_task(), False

        def on_signal() -> None:
            if task and not is_stopping:
                task.cancel()

        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            asyncio.get_running_loop().add_signal_handler(number, on_signal)
        async with running(workers):
            try:
                model = await _served_model(config)
                async with serve(config, listener) as gateway:
                    await gateway.wait_ready(len(workers))
                    on_ready(gateway.url, model)
                    await asyncio.Event().wait()
            finally:
                is_stopping = True

    tune_process()
    with suppress(asyncio.CancelledError):
        uvloop.run(main())


async def _served_model(config: GatewayConfig) -> str:
    headers = {"Authorization": f"Bearer {config.worker_key}"}
    async with (
        aiohttp.ClientSession(headers=headers) as http,
        http.get(f"{config.workers[0]}/v1/models") as response,
    ):
        return str((await response.json())["data"][0]["id"])

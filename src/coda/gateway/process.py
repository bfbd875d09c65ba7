"""A process whose only job is the gateway."""

import asyncio
import contextlib
import ctypes
import gc
import logging
import signal

import uvloop

from coda.gateway.config import MIB, GatewayConfig
from coda.gateway.server import serve

logger = logging.getLogger(__name__)

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def tune_process() -> None:
    """Call this once everything is imported, in a process that will relay requests."""
    # A full collection over the imported modules would stop every stream for tens of ms.
    gc.collect()
    gc.freeze()
    # By default glibc returns each freed body to the kernel, and the next one faults every page
    # back in: 250 faults for a request of 400 KB.
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, 4 * MIB)
        mallopt(_M_TRIM_THRESHOLD, 32 * MIB)


def run(config: GatewayConfig) -> None:
    """Serve until SIGINT or SIGTERM, then drain. A second signal cuts the drain short."""
    tune_process()
    with contextlib.suppress(asyncio.CancelledError):
        uvloop.run(_serve_until_signal(config))


async def _serve_until_signal(config: GatewayConfig) -> None:
    stop, task = asyncio.Event(), asyncio.current_task()

    def on_signal() -> None:
        if stop.is_set() and task:
            task.cancel()
        stop.set()

    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, on_signal)
    async with serve(config) as gateway:
        logger.info("Listening on %s with %s routing.", gateway.url, config.routing)
        await stop.wait()

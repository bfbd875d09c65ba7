"""Accepts connections in batches.

uvloop accepts one for each turn of the loop, so while turns are long, new clients starve.
"""

import asyncio
import contextlib
import socket
import ssl
from collections.abc import Callable, Iterator

_BATCH = 256
_SHORTAGE_PAUSE_S = 0.1


@contextlib.contextmanager
def accepting(
    listener: socket.socket, protocol: Callable[[], asyncio.Protocol], tls: ssl.SSLContext | None
) -> Iterator[None]:
    """Accept connections until the block exits, and then close the port."""
    loop, adopting = asyncio.get_running_loop(), set[asyncio.Task[None]]()

    async def adopt(sock: socket.socket) -> None:
        with contextlib.suppress(OSError):  # A failed TLS handshake is not worth logging.
            await loop.connect_accepted_socket(protocol, sock, ssl=tls)

    def watch() -> None:
        if listener.fileno() >= 0:
            loop.add_reader(listener, accept)

    def accept() -> None:
        for _ in range(_BATCH):
            try:
                sock, _ = listener.accept()
            except (BlockingIOError, ConnectionAbortedError):
                return
            except OSError:  # Out of file descriptors. Pause, or the loop would spin.
                loop.remove_reader(listener)
                loop.call_later(_SHORTAGE_PAUSE_S, watch)
                return
            task = loop.create_task(adopt(sock))
            adopting.add(task)
            task.add_done_callback(adopting.discard)

    listener.setblocking(False)
    watch()
    try:
        yield
    finally:
        loop.remove_reader(listener)
        listener.close()

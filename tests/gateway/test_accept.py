import asyncio
import contextlib
import socket

from coda.gateway.net.accept import accepting


async def test_a_burst_of_connections_is_accepted_in_a_few_turns_of_the_loop():
    transports = []

    class Noted(asyncio.Protocol):
        def connection_made(self, transport):
            transports.append(transport)

    listener = socket.create_server(("127.0.0.1", 0), backlog=128)
    with accepting(listener, Noted, None), contextlib.ExitStack() as clients:
        for _ in range(100):
            clients.enter_context(socket.create_connection(listener.getsockname()))
        for _ in range(20):
            await asyncio.sleep(0)
        assert len(transports) == 100
    for transport in transports:
        transport.close()

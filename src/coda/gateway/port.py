"""Taking the gateway's port. This is done early, so that mistakes show before workers start."""

import errno
import ipaddress
import socket

from coda.errors import UserError
from coda.gateway.config import GatewayConfig
from coda.gateway.net.tls import Certificate
from coda.gateway.reporting.recorder import open_trace
from coda.gateway.request.access import Users

_MAX_UNSENT_BYTES = 128 * 1024


def bind(config: GatewayConfig) -> socket.socket:
    """Take the port, and check the trace file, the keys and the certificate.

    Connections are refused until the gateway serves the socket.
    """
    if config.record:
        open_trace(config.record).close()
    Users(config)
    if config.tls_cert:
        Certificate(config.tls_cert, config.tls_key)
    place = f"{config.host}:{config.port}"
    try:
        family, kind, _, _, address = socket.getaddrinfo(
            config.host or None, config.port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE
        )[0]
    except (OSError, UnicodeError) as error:
        raise UserError(f"Cannot listen on {place}: {error}. Check --host.") from None
    is_public = not ipaddress.ip_address(address[0]).is_loopback
    if is_public and not config.has_keys and not config.allow_public_without_key:
        raise UserError(
            f"Other machines can reach {place}, and no API key is set. "
            "Pass --api-key, --api-key-file or --users, or else --allow-public-without-key."
        )
    sock = socket.socket(family, kind)
    try:
        try:
            sock.bind(address)
        except OSError:
            # SO_REUSEADDR ignores an earlier gateway's closed connections. It is the second choice
            # because it also lets another server bind the port until this one listens.
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            sock.bind(address)
    except OSError as error:
        sock.close()
        if error.errno == errno.EADDRINUSE:
            raise UserError(f"{place} is in use. Stop what uses it, or pass --port.") from None
        raise UserError(
            f"Cannot listen on {place}: {error.strerror}. Check --host and --port."
        ) from None
    return sock


def listen(sock: socket.socket, backlog: int) -> None:
    # Connections inherit this, so that the next gateway can take the port at once.
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    # Without this, the kernel would hold megabytes for each client that stops reading.
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, _MAX_UNSENT_BYTES)
    try:
        sock.listen(backlog)
    except OSError:
        raise UserError("Another server has taken the port. Stop it, or pass --port.") from None

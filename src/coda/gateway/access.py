"""Who may call: API keys, and the address that the gateway listens on."""

import errno
import hashlib
import ipaddress
import re
import socket
from collections.abc import Mapping, Sequence

from coda.errors import UserError
from coda.gateway.config import GatewayConfig
from coda.gateway.protocols import ApiError
from coda.gateway.recorder import open_trace

_KEY = re.compile(r"[!-~]+")


def check_key(key: str, what: str) -> None:
    if not _KEY.fullmatch(key):
        raise UserError(f"{what} is empty, or has a space or a character outside ASCII. Mend it.")


def _digest(key: str) -> bytes:
    return hashlib.blake2s(key.encode(errors="surrogateescape")).digest()


class Users:
    """Keys are looked up by digest, so the time taken says nothing about a key."""

    def __init__(self, api_keys: Sequence[str]) -> None:
        self._names = {digest: digest[:8].hex() for digest in map(_digest, api_keys)}

    def identify(self, headers: Mapping[str, str]) -> str:
        """The caller's name, which is stable across restarts and does not give the key away."""
        if not self._names:
            return "anyone"
        scheme, _, token = headers.get("Authorization", "").partition(" ")
        if scheme.lower() == "bearer" and (name := self._names.get(_digest(token.strip()))):
            return name
        if name := self._names.get(_digest(headers.get("x-api-key", ""))):
            return name
        raise ApiError(
            401,
            "The API key is missing or wrong. Send it as a Bearer token or in x-api-key.",
            code="invalid_api_key",
        )


def bind(config: GatewayConfig) -> socket.socket:
    """Take the port, and find the mistakes that need no worker to show.

    Connections are refused until the gateway serves the socket.
    """
    if config.record:
        open_trace(config.record).close()
    for key in config.api_keys:
        check_key(key, "An API key")
    place = f"{config.host}:{config.port}"
    try:
        family, kind, _, _, address = socket.getaddrinfo(
            config.host or None, config.port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE
        )[0]
    except (OSError, UnicodeError) as error:
        raise UserError(f"Cannot listen on {place}: {error}. Check --host.") from None
    is_public = not ipaddress.ip_address(address[0]).is_loopback
    if is_public and not config.api_keys and not config.allow_public_without_key:
        raise UserError(
            f"Other machines can reach {place}, and no API key is set. "
            "Pass --api-key or --api-key-file, or else --allow-public-without-key."
        )
    sock = socket.socket(family, kind)
    try:
        try:
            sock.bind(address)
        except OSError:
            # Reuse passes over a predecessor's closed connections. It comes second because it
            # also lets another server bind the port for as long as this one is not listening.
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


def listen(sock: socket.socket) -> None:
    # Connections inherit this, so that a successor can take the port at once.
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        sock.listen()
    except OSError:
        raise UserError("Another server has taken the port. Stop it, or pass --port.") from None

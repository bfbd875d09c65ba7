"""TLS: the gateway's certificate, and the authorities that it trusts for workers' certificates."""

import functools
import logging
import ssl
from pathlib import Path

from coda.errors import UserError
from coda.gateway.net import files

logger = logging.getLogger(__name__)


class Certificate:
    """A renewed certificate serves new connections. Open ones are left alone."""

    def __init__(self, chain: Path, key: Path | None) -> None:
        self._chain, self._key = chain, key or chain
        self._contents = (
            files.read_bytes(chain, "--tls-cert"),
            files.read_bytes(self._key, "--tls-key"),
        )
        self.context = self._current = self._load()
        # OpenSSL calls this in every handshake, whether or not the client names a server.
        self.context.sni_callback = lambda peer, *_: setattr(peer, "context", self._current)

    async def watch(self, interval_s: float) -> None:
        def reload(chain: bytes, key: bytes) -> None:
            if (chain, key) != self._contents:
                self._current, self._contents = self._load(), (chain, key)
                logger.info("The TLS certificate has changed.")

        await files.watch([self._chain, self._key], "--tls-cert", reload, interval_s)

    def _load(self) -> ssl.SSLContext:
        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        try:
            # Given no password, OpenSSL would ask for one at the terminal.
            context.load_cert_chain(self._chain, self._key, password="")
        except OSError:
            raise UserError(
                f"{self._chain} and {self._key} are not a certificate and its key. "
                "Give --tls-cert and --tls-key in PEM, with no password."
            ) from None
        return context


@functools.cache
def trusting(authorities: Path | None) -> ssl.SSLContext:
    """The context for connections to workers. It is cached because it is slow to load."""
    try:
        return ssl.create_default_context(cafile=authorities)
    except OSError:
        raise UserError(
            f"Cannot read a PEM certificate from {authorities}. Check --worker-ca."
        ) from None

"""Joins a Ray cluster, or starts an embedded one that uses no network beyond this machine.

Ray reads its settings as it is imported, so this module imports it last, inside its functions.
"""

import ipaddress
import logging
import os
import secrets
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from urllib.parse import urlsplit

from coda.errors import UserError

EMBEDDED = "local"
OBJECT_STORE_BYTES = 80 << 20
"""About Ray's minimum. Coda stores nothing there, and the DRAM tier needs the shared memory."""
_CONNECT_TIMEOUT_S = 5

# Without this, Ray turns 127.0.0.1 into the address of the route to a public DNS server, and
# listens on every interface. Despite its name, the switch also works on Linux.
_LOOPBACK = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
_PRIVATE = {
    **_LOOPBACK,
    "RAY_USAGE_STATS_ENABLED": "0",
    "TPU_VISIBLE_CHIPS": "",  # Ray asks Google's metadata server about each TPU that it sees.
    "RAY_enable_metrics_collection": "0",
    "RAY_AUTH_MODE": "token",  # Otherwise any user of this machine could run code as we do.
    "RAY_enable_worker_prestart": "0",  # It would keep an idle process for each core.
    "RAY_prestart_worker_first_driver": "0",
}


def keep_private() -> None:
    """Call before Ray is imported. Nodes that this process then starts stay on loopback."""
    os.environ.update(_PRIVATE)
    os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))
    from ray._private import node, ray_constants

    # Ray's API server probes the clouds' metadata addresses even with the dashboard and usage
    # statistics off, and no setting stops it. Nothing that Coda uses needs that server.
    if ray_constants.ENABLE_RAY_CLUSTER or not hasattr(node.Node, "start_api_server"):
        raise UserError("This Ray cannot be kept to one machine. Use `ray start`, and --ray auto.")
    node.Node.start_api_server = lambda self, **_: setattr(self, "_webui_url", None)


@contextmanager
def connected(address: str) -> Iterator[None]:
    """Ray ends our actors, and an embedded cluster, on exit and also if we are killed."""
    if find_spec("ray") is None:
        raise UserError("--ray needs Ray. In Coda's folder, run: pip install '.[vllm,ray]'")
    os.environ.setdefault("RAY_ENABLE_UV_RUN_RUNTIME_ENV", "0")  # It uploads the working folder.
    options = {}
    if address == EMBEDDED:
        os.environ.update(RAY_worker_niceness="0")
        keep_private()
        options = {"object_store_memory": OBJECT_STORE_BYTES, "include_dashboard": False}
    elif address != "auto":
        _reach(*_host_and_port(address))
    import ray

    try:
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False, **options)
    except Exception as error:  # Ray raises every kind, the bare `Exception` included.
        advice = "" if address == EMBEDDED else " Run this on one of its nodes, with the same Ray."
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        raise UserError(f"Cannot use the Ray cluster {address!r}: {cause}.{advice}") from None
    try:
        yield
    finally:
        ray.shutdown()


def _host_and_port(address: str) -> tuple[str, int]:
    with suppress(ValueError):
        parts = urlsplit(f"//{address}")
        if parts.netloc == address and "@" not in address and parts.hostname and parts.port:
            return parts.hostname, parts.port
    raise UserError(
        f"--ray takes the head node's HOST:PORT, `auto` or `{EMBEDDED}`, not {address!r}."
    )


def _reach(host: str, port: int) -> None:
    """Fail at once if nothing listens there. Ray itself would keep trying for minutes."""
    try:
        with socket.create_connection((host, port), _CONNECT_TIMEOUT_S) as probe:
            if ipaddress.ip_address(probe.getpeername()[0]).is_loopback:
                os.environ.update(_LOOPBACK)
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", None) or error
        raise UserError(
            f"No Ray cluster answers at {host}:{port} ({cause}). "
            "Start one with `ray start --head`, or use --ray local."
        ) from None

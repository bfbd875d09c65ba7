"""Where the remote tier listens, and what it needs before it may. Imports no vLLM."""

import os
import socket
from importlib.util import find_spec
from ipaddress import IPv4Address, IPv4Network
from pathlib import Path
from typing import NamedTuple

import psutil

from coda.errors import UserError
from coda.wire import WORKER_KEY_VARIABLE


class Place(NamedTuple):
    ip: str
    devices: list[str]
    """As UCX names them: the address's interface, and the RDMA ports of the same card."""


def prepare(where: str) -> Place:
    """`where` is an interface, an IPv4 address, or a network such as 10.0.0.0/8."""
    if not find_spec("nixl"):
        raise UserError("--remote-kv needs NIXL. Install Coda with its extra: '.[vllm,remote]'.")
    if not os.environ.get(WORKER_KEY_VARIABLE):
        raise UserError(
            f"--remote-kv needs {WORKER_KEY_VARIABLE}. Without a key, any client could tell the "
            "worker which host to fetch KV from."
        )
    return find(where)


def find(where: str) -> Place:
    own = [
        (interface, address.address)
        for interface, addresses in psutil.net_if_addrs().items()
        for address in addresses
        if address.family == socket.AF_INET
    ]
    try:
        network = IPv4Network(where, strict=False)
        found = [(name, ip) for name, ip in own if IPv4Address(ip) in network]
    except ValueError:
        found = [(name, ip) for name, ip in own if name == where]
    if not found or len({name for name, _ in found}) > 1:
        listed = ", ".join(f"{name} ({ip})" for name, ip in found or own)
        raise UserError(
            f"--remote-kv {where[:100]!r} matches {'several' if found else 'none'} of this host's "
            f"IPv4 interfaces: {listed}. Name one, its address, or a network that holds only it."
        )
    interface, ip = found[0]
    ports = Path("/sys/class/net", interface, "device/infiniband").glob("*/ports/*")
    return Place(ip, [interface, *(f"{port.parents[1].name}:{port.name}" for port in ports)])

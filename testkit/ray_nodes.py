"""A Ray cluster of several nodes on this machine's loopback, for tests and benchmarks.

Each node is a process that runs this module, so that it can be killed as a host would be.
"""

import ipaddress
import os
import secrets
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

from coda.fleet import ray_start


class Cluster:
    def __init__(self, stack: ExitStack) -> None:
        # Short, as the path of a Unix socket in it must be.
        folder = tempfile.TemporaryDirectory(prefix="ray", dir="/tmp", ignore_cleanup_errors=True)
        self.environment = {
            "RAY_TMPDIR": stack.enter_context(folder),
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(16),
        }
        """What a program needs to join."""
        self.address = ""
        self.nodes: list[psutil.Process] = []
        self._stack = stack

    def add_node(self, cpus: int = 1, gpus: int = 0) -> psutil.Process:
        """The first is the head. Ray takes the numbers on trust."""
        process = subprocess.Popen(
            [sys.executable, "-m", __name__, self.address, str(cpus), str(gpus)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | self.environment,
            cwd=Path(__file__).parents[1],
            text=True,
        )
        self._stack.enter_context(process)
        self.nodes.append(node := psutil.Process(process.pid))
        self._stack.callback(kill, node)
        assert process.stdout is not None
        self.address = process.stdout.readline().strip()
        if not self.address:
            raise RuntimeError("A Ray node did not start.")
        return node


@contextmanager
def cluster() -> Iterator[Cluster]:
    with ExitStack() as stack:
        yield Cluster(stack)


def family(process: psutil.Process) -> list[psutil.Process]:
    try:
        return [process, *process.children(recursive=True)]
    except psutil.NoSuchProcess:
        return []


def alive(processes: Iterable[psutil.Process]) -> list[psutil.Process]:
    found = []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                found.append(process)
    return found


def kill(node: psutil.Process) -> None:
    """All that runs on it, at one moment, with no chance to say goodbye."""
    processes = family(node)
    for act in (psutil.Process.suspend, psutil.Process.kill):
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                act(process)
    while alive(processes):
        time.sleep(0.05)


def beyond_loopback(*roots: psutil.Process) -> list[str]:
    """The sockets of these processes and their descendants that another machine could reach."""
    found = []
    for process in (member for root in roots for member in family(root)):
        with suppress(psutil.NoSuchProcess):
            for socket in process.net_connections():
                ends = (ipaddress.ip_address(end.ip) for end in (socket.laddr, socket.raddr) if end)
                if not all((getattr(ip, "ipv4_mapped", None) or ip).is_loopback for ip in ends):
                    found.append(f"{process.name()}: {socket.laddr} {socket.raddr}")
    return found


def _run_node(address: str, cpus: str, gpus: str) -> None:
    """Prints the cluster's address, and runs until standard input closes."""
    ray_start.keep_private()
    from ray._private.node import Node
    from ray._private.parameter import RayParams

    parameters = RayParams(
        gcs_address=address or None,
        num_cpus=int(cpus),
        num_gpus=int(gpus),
        object_store_memory=ray_start.OBJECT_STORE_BYTES,
        node_manager_port=0,
        no_monitor=True,
        include_log_monitor=False,
    )
    print(Node(parameters, head=not address).gcs_address, flush=True)
    sys.stdin.read()


if __name__ == "__main__":
    _run_node(*sys.argv[1:])

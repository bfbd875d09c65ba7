"""Two hosts on one machine: network namespaces that share no memory, joined by a link for KV.

Each also has a link of its own to this namespace, for the gateway. It takes root and iproute2.
"""

import os
import signal
import subprocess
import tempfile
import time
import urllib.request
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from testkit.servers import START_TIMEOUT_S, Server

KV_INTERFACE = "kv0"
KEY = "a-key-of-the-workers"
_OWN_MEMORY = 'mount -t tmpfs -o size=8g tmpfs /dev/shm && exec "$@"'


def _run(command: str) -> str:
    return subprocess.run(command.split(), check=True, capture_output=True, text=True).stdout


def obstacle() -> str | None:
    """Why no namespace can be made here, if so."""
    name = f"coda-probe-{os.getpid()}"
    try:
        _run(f"ip netns add {name}")
        try:
            _run(f"ip -n {name} link add near type veth peer name far")
            _run(f"tc -n {name} qdisc add dev near root tbf rate 1mbit burst 10kb latency 1s")
            _run(f"ip netns exec {name} unshare --ipc mount -t tmpfs tmpfs /dev/shm")
        finally:
            _run(f"ip netns delete {name}")
    except (OSError, subprocess.CalledProcessError) as error:
        return f"no network namespace can be made: {getattr(error, 'stderr', None) or error}"
    return None


@dataclass(frozen=True)
class Host:
    name: str
    ip: str
    """As the gateway reaches it."""
    kv_ip: str

    def command(self, *words: object) -> list[str]:
        """Runs `words` on this host, with a /dev/shm of their own."""
        isolated = ["unshare", "--ipc", "sh", "-c", _OWN_MEMORY, "sh"]
        return ["ip", "netns", "exec", self.name, *isolated, *map(str, words)]

    def limit(self, mbit_per_s: float | None) -> None:
        """What it sends on the link for KV. None lifts the limit."""
        queue = "pfifo limit 10000"
        if mbit_per_s:
            burst = max(10_000, int(mbit_per_s * 500))  # 4 ms of bytes.
            queue = f"tbf rate {mbit_per_s}mbit burst {burst} latency 200ms"
        _run(f"tc -n {self.name} qdisc replace dev {KV_INTERFACE} root {queue}")

    def set_link(self, is_up: bool) -> None:
        _run(f"ip -n {self.name} link set {KV_INTERFACE} {'up' if is_up else 'down'}")

    def received_bytes(self) -> int:
        counter = f"/sys/class/net/{KV_INTERFACE}/statistics/rx_bytes"
        return int(_run(f"ip netns exec {self.name} cat {counter}"))

    def listening(self) -> list[str]:
        """The address of each TCP socket that listens there."""
        lines = _run(f"ip netns exec {self.name} ss -Hltn").splitlines()
        return [line.split()[3] for line in lines]


@contextmanager
def two_hosts() -> Iterator[tuple[Host, Host]]:
    """Their addresses are in 198.18.0.0/15, which is set aside for tests of networks."""
    pid, hosts = os.getpid(), []
    with ExitStack() as stack:
        for i in range(2):
            name, near, net = f"coda-{pid}-{i}", f"coda{pid}-{i}", f"198.18.{pid % 256}"
            hosts.append(Host(name, f"{net}.{4 * i + 2}", f"198.19.0.{i + 1}"))
            _run(f"ip netns add {name}")
            stack.callback(_run, f"ip netns delete {name}")
            _run(f"ip link add {near} type veth peer name eth0 netns {name}")
            stack.callback(_run, f"ip link delete {near}")
            _run(f"ip address add {net}.{4 * i + 1}/30 dev {near}")
            _run(f"ip link set {near} up")
            _run(f"ip -n {name} address add {hosts[i].ip}/30 dev eth0")
        first, second = hosts
        peer = f"peer name {KV_INTERFACE} netns {second.name}"
        _run(f"ip -n {first.name} link add {KV_INTERFACE} type veth {peer}")
        for host in hosts:
            _run(f"ip -n {host.name} address add {host.kv_ip}/24 dev {KV_INTERFACE}")
            for interface in ("lo", "eth0", KV_INTERFACE):
                _run(f"ip -n {host.name} link set {interface} up")
        yield first, second


@contextmanager
def workers_on(hosts: Sequence[Host], *command: object) -> Iterator[list[Server]]:
    """`command` is `coda worker` and its flags. Each worker computes on one thread."""
    servers = []
    with ExitStack() as stack:
        for host in hosts:
            home = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            own = {"CODA_WORKER_KEY": KEY, "UCX_TLS": "tcp", "OMP_NUM_THREADS": "1"}
            process = subprocess.Popen(
                host.command(*command, f"--host={host.ip}", "--port=8000"),
                stdout=stack.enter_context((home / "log").open("wb")),
                stderr=subprocess.STDOUT,
                env={**os.environ, **own, "VLLM_HOST_IP": "127.0.0.1"},
                start_new_session=True,
            )
            servers.append(Server(process, f"http://{host.ip}:8000", home / "log"))
            stack.callback(kill, servers[-1])
        for server in servers:
            _wait_until_healthy(server)
        yield servers


def kill(server: Server) -> None:
    with suppress(ProcessLookupError):
        os.killpg(server.process.pid, signal.SIGKILL)
    server.process.wait()


def _wait_until_healthy(server: Server) -> None:
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    deadline = time.monotonic() + START_TIMEOUT_S
    while server.process.poll() is None and time.monotonic() < deadline:
        with suppress(OSError), direct.open(f"{server.url}/health", timeout=5):
            return
        time.sleep(0.2)
    raise RuntimeError(f"{server.url} did not start:\n{server.output()[-4000:]}")

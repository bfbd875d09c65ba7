"""`coda serve --ray` on real Ray nodes, with a light stand-in for vLLM."""

import asyncio
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from contextlib import contextmanager
from pathlib import Path

import aiohttp
import psutil
import pytest

from benchmarks.live.ray_faults import ANSWERED, RETRYABLE, ask
from coda.fleet import FLEET_PATH
from testkit import ray_nodes
from testkit.servers import CODA, running

pytestmark = pytest.mark.slow
STAND_IN = [sys.executable, str(Path(__file__).with_name("stand_in.py"))]
ADMIN_KEY = "the-administrators-key"
ENVIRONMENT = {"CODA_ADMIN_KEY": ADMIN_KEY, "OMP_NUM_THREADS": "1", "HF_TOKEN": "the-hubs-token"}
MIB = 1 << 20


def eventually(condition, timeout_s=120):
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.1)
    return value


def call(url, body=None, key=ADMIN_KEY):
    headers = {"Authorization": f"Bearer {key}"}
    request = urllib.request.Request(url, body, headers, method="PUT" if body else "GET")
    try:
        with urllib.request.urlopen(request, timeout=60) as response:
            return json.load(response)
    except urllib.error.HTTPError as error:
        return error.code


def workers(server):
    return call(server.url + FLEET_PATH)["workers"]


def reaches(server, *states):
    eventually(lambda: sorted(worker["state"] for worker in workers(server)) == sorted(states))


def resize(server, number):
    call(server.url + FLEET_PATH, json.dumps({"num_workers": number}).encode())


def abouts(server):
    return [call(f"{worker['url']}/about") for worker in workers(server) if worker["url"]]


def processes(server):
    return [p for about in abouts(server) for p in ray_nodes.family(psutil.Process(about["pid"]))]


def coda_scale(server, *words):
    command = [*CODA, "scale", *words, f"--url={server.url}"]
    return subprocess.check_output(command, env=os.environ | ENVIRONMENT, text=True)


async def stream_through(server, disturb):
    """How streams end that are open on every worker during `disturb`, by the worker's process."""
    async with aiohttp.ClientSession() as http:
        with tempfile.NamedTemporaryFile() as hold:
            body = {"prompt": hold.name, "max_tokens": 2}
            streams = [asyncio.create_task(ask(http, server.url, body, f"s{i}")) for i in range(8)]
            await asyncio.to_thread(eventually, lambda: num_open(server) == 8)
            await asyncio.to_thread(disturb)
        return {(int(c[0]["text"]), outcome) for outcome, c in await asyncio.gather(*streams)}


def num_open(server):
    return sum(about["num_open"] for about in abouts(server))


@contextmanager
def serving(model, address, environment, *flags):
    command = [*STAND_IN, "serve", model, f"--ray={address}", "--drain-timeout=300", *flags]
    with running(*command, env=os.environ | ENVIRONMENT | environment) as server:
        yield server


@pytest.fixture(scope="module")
def cluster():
    with ray_nodes.cluster() as cluster:
        cluster.add_node(cpus=1)
        cluster.add_node(cpus=1)
        yield cluster


class TestTwoNodes:
    """Each test leaves two workers serving, but for the last."""

    @pytest.fixture(scope="class")
    @classmethod
    def server(cls, cluster, tiny_model):
        flags = ["--workers=2", "--dram=64MiB", "--disk=kv", "--disk-size=1GiB", "--remote-kv=lo"]
        with serving(tiny_model, cluster.address, cluster.environment, *flags) as server:
            reaches(server, "serving", "serving")
            yield server

    def test_workers_on_one_host_divide_its_dram_and_share_its_disk(self, server):
        for about in abouts(server):
            assert {f"--dram={32 * MIB}", "--disk=kv", "--disk-size=1GiB"} < set(about["flags"])
            assert "--remote-kv=lo" in about["flags"]
        assert coda_scale(server).count("32 MiB of DRAM") == 2

    def test_restart_replaces_each_process_at_its_address(self, server):
        urls, pids = [w["url"] for w in workers(server)], {a["pid"] for a in abouts(server)}
        command = [*CODA, "restart", f"--url={server.url}"]
        subprocess.run(command, env=os.environ | ENVIRONMENT, check=True, timeout=120)
        assert [(w["url"], w["state"]) for w in workers(server)] == [(u, "serving") for u in urls]
        assert not pids & {about["pid"] for about in abouts(server)}

    def test_workers_have_a_normal_cpu_priority_or_the_log_says_how_to_give_them_one(self, server):
        is_normal = all(process.nice() <= 0 for process in processes(server))
        assert is_normal != ("RAY_worker_niceness=0" in server.output())

    def test_nothing_listens_or_connects_beyond_loopback(self, server, cluster):
        assert ray_nodes.beyond_loopback(psutil.Process(server.process.pid), *cluster.nodes) == []

    def test_keys_reach_the_workers_and_no_command_line_or_log(self, server, cluster):
        names = ("CODA_WORKER_KEY", "CODA_ADMIN_KEY", "HF_TOKEN")
        keys = {about["env"][name] for about in abouts(server) for name in names}
        assert len(keys) == 3 and ADMIN_KEY in keys
        logs = Path(cluster.environment["RAY_TMPDIR"]).rglob("logs/*.*")
        texts = [server.output(), *(log.read_text(errors="replace") for log in logs)]
        texts += [" ".join(p.cmdline()) for node in cluster.nodes for p in ray_nodes.family(node)]
        assert not any(key in text for key in keys for text in texts)

    @pytest.mark.parametrize(
        ("body", "key", "status"),
        [
            (b'{"num_workers": 1}', "wrong", 401),
            (b'{"num_workers": 0}', ADMIN_KEY, 400),
            (b'{"num_workers": 257}', ADMIN_KEY, 400),
            (b'{"num_workers": true}', ADMIN_KEY, 400),
            (b'{"workers": 1}', ADMIN_KEY, 400),
            (b'{"\xff": 1}', ADMIN_KEY, 400),
            (b"[" * 2000, ADMIN_KEY, 413),
        ],
    )
    def test_a_bad_change_is_refused(self, server, body, key, status):
        assert call(server.url + FLEET_PATH, body, key) == status
        assert call(server.url + FLEET_PATH)["num_workers"] == 2

    def test_a_worker_without_room_waits_and_is_the_first_to_go(self, server):
        before = workers(server)
        assert "worker 2   waiting" in coda_scale(server, "3")
        resize(server, 2)
        eventually(lambda: workers(server) == before)

    async def test_a_removed_worker_finishes_its_streams_first(self, server):
        stays, goes = (about["pid"] for about in abouts(server))
        its_processes = ray_nodes.family(psutil.Process(goes))

        def remove():
            resize(server, 1)
            time.sleep(1)
            reaches(server, "serving", "draining")

        assert await stream_through(server, remove) == {(stays, ANSWERED), (goes, ANSWERED)}
        reaches(server, "serving")
        eventually(lambda: not ray_nodes.alive(its_processes))
        resize(server, 2)
        reaches(server, "serving", "serving")

    def test_a_worker_that_exits_is_restarted_at_its_address(self, server):
        before, times_back = workers(server), server.output().count("worker 0 is back")
        os.kill(abouts(server)[0]["pid"], signal.SIGKILL)
        eventually(lambda: server.output().count("worker 0 is back") > times_back)
        eventually(lambda: workers(server) == before)

    def test_a_worker_that_freezes_is_replaced_at_its_address(self, server):
        before, frozen = workers(server), psutil.Process(abouts(server)[1]["pid"])
        its_processes = ray_nodes.family(frozen)
        times_back = server.output().count("worker 1 is back")
        frozen.suspend()
        eventually(lambda: server.output().count("worker 1 is back") > times_back)
        eventually(lambda: workers(server) == before and not ray_nodes.alive(its_processes))

    def test_a_worker_ends_with_its_actor_and_is_replaced(self, server):
        worker = psutil.Process(abouts(server)[0]["pid"])
        its_processes = ray_nodes.family(worker)
        worker.parent().kill()
        eventually(lambda: not ray_nodes.alive(its_processes))
        eventually(lambda: "was lost" in server.output())
        reaches(server, "serving", "serving")

    async def test_a_lost_nodes_worker_comes_back_when_a_node_does(self, server, cluster):
        node, pids = cluster.nodes[1], {about["pid"] for about in abouts(server)}
        (lost,) = pids & {process.pid for process in ray_nodes.family(node)}
        (kept,) = pids - {lost}
        ends = await stream_through(server, lambda: ray_nodes.kill(node))
        assert ends == {(kept, ANSWERED), (lost, RETRYABLE)}
        reaches(server, "serving", "waiting")
        assert await stream_through(server, lambda: None) == {(kept, ANSWERED)}

        cluster.add_node()
        reaches(server, "serving", "serving")
        assert sum(worker["dram_bytes"] for worker in workers(server)) <= 64 * MIB
        ends = await stream_through(server, lambda: None)
        assert ends == {(about["pid"], ANSWERED) for about in abouts(server)}

    def test_killing_the_server_ends_its_workers_and_their_engines(self, server):
        remaining = processes(server)
        assert sum(process.name() == "sleep" for process in remaining) == 2
        server.process.kill()
        eventually(lambda: not ray_nodes.alive(remaining))


def test_a_first_worker_that_cannot_start_ends_the_command(cluster, tiny_model):
    command = [*STAND_IN, "serve", tiny_model, f"--ray={cluster.address}", "--port=0"]
    done = subprocess.run(
        [*command, "--refuse=No such flag."],
        env=os.environ | ENVIRONMENT | cluster.environment,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 1 and "Traceback" not in done.stderr
    assert f"coda: worker 0 on {os.uname().nodename}: No such flag.\nLog: " in done.stderr


def test_each_worker_gets_gpus_of_its_own(cluster, tiny_model):
    """Ray is told of GPUs that are not there."""
    flags = ["--workers=3", "-tp", "2", "--dram=64MiB"]
    cluster.add_node(cpus=0, gpus=5)
    with serving(tiny_model, cluster.address, cluster.environment, *flags) as server:
        reaches(server, "serving", "serving", "waiting")
        eventually(lambda: "waits for a Ray node with 2 GPUs free" in server.output())
        gpus = [about["env"]["CUDA_VISIBLE_DEVICES"].split(",") for about in abouts(server)]
        assert [len(each) for each in gpus] == [2, 2] and len({*gpus[0], *gpus[1]}) == 4
        assert sum(worker["dram_bytes"] or 0 for worker in workers(server)) == 64 * MIB


def test_the_embedded_cluster_stays_on_loopback_and_ends_with_ctrl_c(tiny_model):
    with (
        tempfile.TemporaryDirectory(dir="/tmp") as folder,
        serving(tiny_model, "local", {"RAY_TMPDIR": folder}, "--dram=0") as server,
    ):
        root = psutil.Process(server.process.pid)
        everything = ray_nodes.family(root)
        assert ray_nodes.beyond_loopback(root) == []
        commands = " ".join(word for process in everything for word in process.cmdline())
        assert "gcs_server" in commands
        assert "dashboard.py" not in commands  # The one that looks for a cloud's metadata.
        server.process.send_signal(signal.SIGINT)
        assert server.process.wait(120) == 0
        assert "Traceback" not in server.output()
        eventually(lambda: not ray_nodes.alive(everything))

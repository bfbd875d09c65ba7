"""The manifests and the Dockerfile agree with the commands that they run. No cluster is used."""

import re
from pathlib import Path
from urllib.parse import urlsplit

import pytest
import typer
import yaml

from coda.cli.main import app
from coda.engine.compat import versions
from coda.engine.start import launch
from coda.settings import parse_size
from coda.wire import ADMIN_KEY_VARIABLE, WORKER_KEY_VARIABLE
from tests.gateway.mocks import rig_of

ROOT = Path(__file__).parents[2]
FOLDER = ROOT / "deploy/kubernetes"
OBJECTS = {
    (item["kind"], item["metadata"]["name"]): item
    for name in yaml.safe_load((FOLDER / "kustomization.yaml").read_text())["resources"]
    for item in yaml.safe_load_all((FOLDER / name).read_text())
}
DNS_LAG_S = 35
"""CoreDNS keeps an answer for 30 s, and the gateway asks every 5 s."""


class Pod:
    def __init__(self, name):
        template = OBJECTS["Deployment", name]["spec"]["template"]
        self.labels, self.spec = template["metadata"]["labels"], template["spec"]
        [self.container] = self.spec["containers"]
        self.pause_s = int(self.container["lifecycle"]["preStop"]["exec"]["command"][1])
        self.port = self.container["ports"][0]["containerPort"]
        name, *words = self.container["args"]
        root = typer.main.get_command(app)
        context = root.commands[name].make_context(name, words, root.context_class(root))
        self.flags = context.params


@pytest.fixture(scope="module")
def gateway():
    return Pod("coda-gateway")


@pytest.fixture(scope="module")
def worker():
    return Pod("coda-worker")


def test_vllm_takes_the_workers_other_flags(worker):
    model, *flags = worker.flags["arguments"]
    args = launch._parse(model, flags, model)
    assert (args.host, args.port) == ("0.0.0.0", worker.port)
    assert (
        str(args.tensor_parallel_size) == worker.container["resources"]["limits"]["nvidia.com/gpu"]
    )


def test_the_gateway_finds_the_workers_through_their_headless_service(gateway, worker):
    [url] = map(urlsplit, gateway.flags["worker_dns"])
    service = OBJECTS["Service", url.hostname]["spec"]
    assert (service["clusterIP"], service["selector"]) == ("None", worker.labels)
    assert url.port == worker.port


def test_clients_reach_the_gateway_and_need_a_key_from_the_secret(gateway):
    service = OBJECTS["Service", "coda"]["spec"]
    assert service["selector"] == gateway.labels
    assert gateway.flags["port"] == gateway.port == service["ports"][0]["port"]
    [mount, _], [volume, _] = gateway.container["volumeMounts"], gateway.spec["volumes"]
    path = Path(mount["mountPath"], volume["secret"]["items"][0]["path"])
    assert Path(gateway.flags["api_key_file"]) == path


def test_the_history_is_on_a_claim_that_has_room_for_it(gateway):
    [_, mount], [_, volume] = gateway.container["volumeMounts"], gateway.spec["volumes"]
    assert Path(gateway.flags["history"]).parent == Path(mount["mountPath"])
    claim = OBJECTS["PersistentVolumeClaim", volume["persistentVolumeClaim"]["claimName"]]["spec"]
    room = parse_size(claim["resources"]["requests"]["storage"])
    assert mount["name"] == volume["name"] and parse_size(gateway.flags["history_size"]) < room


def test_both_sides_take_the_same_keys_from_the_secret(gateway, worker):
    for name in (WORKER_KEY_VARIABLE, ADMIN_KEY_VARIABLE):
        ours, theirs = (
            [v for v in p.container["env"] if v["name"] == name] for p in (gateway, worker)
        )
        assert ours == theirs and "secretKeyRef" in ours[0]["valueFrom"]


def test_the_dram_tier_fits_the_shared_memory_and_that_the_pod(worker):
    [shm] = (volume["emptyDir"] for volume in worker.spec["volumes"] if volume["name"] == "shm")
    memory = worker.container["resources"]["limits"]["memory"]
    assert parse_size(worker.flags["dram"]) < parse_size(shm["sizeLimit"]) < parse_size(memory)


def test_no_pod_is_ended_before_its_requests_have_had_their_time(gateway, worker):
    drain_s = gateway.flags["drain_timeout"]
    assert gateway.pause_s + drain_s < gateway.spec["terminationGracePeriodSeconds"]
    needed_s = DNS_LAG_S + drain_s + gateway.flags["hand_over_timeout"]
    assert needed_s < worker.pause_s < worker.spec["terminationGracePeriodSeconds"]


def test_a_rollout_takes_one_worker_at_a_time_and_only_workers_reach_its_kv(worker):
    rollout = OBJECTS["Deployment", "coda-worker"]["spec"]["strategy"]["rollingUpdate"]
    assert rollout["maxUnavailable"] == 1 and worker.flags["remote_kv"]
    policy, workers = (
        OBJECTS["NetworkPolicy", "coda-worker"]["spec"],
        {"matchLabels": worker.labels},
    )
    assert policy["podSelector"] == workers
    assert policy["ingress"] == [
        {"ports": [{"port": worker.port}]},
        {"from": [{"podSelector": workers}]},
    ]


def test_a_worker_that_hangs_is_restarted_without_waiting_for_a_drain(worker):
    probe = worker.container["livenessProbe"]
    assert probe["httpGet"]["path"] == "/health"
    assert probe["periodSeconds"] * probe["failureThreshold"] <= 60
    assert probe["terminationGracePeriodSeconds"] < 10 < worker.pause_s


async def test_the_gateways_probes_pass_with_no_key_and_no_worker(gateway):
    async with rig_of(0, api_keys=["key"]) as rig:
        for probe in ("readinessProbe", "livenessProbe"):
            response = await rig.client.get(rig.url + gateway.container[probe]["httpGet"]["path"])
            assert response.status == 200


def test_the_image_has_the_tested_vllm_and_copies_only_what_docker_is_given():
    dockerfile = (ROOT / "Dockerfile").read_text()
    assert f"FROM vllm/vllm-openai:v{versions.TESTED_VLLM} AS worker" in dockerfile
    copied = {
        name for line in re.findall(r"^COPY (.+) \S+$", dockerfile, re.M) for name in line.split()
    }
    given = set(re.findall(r"^!(.+)", (ROOT / ".dockerignore").read_text(), re.M))
    assert copied and copied <= given
    assert all((ROOT / name).exists() for name in given)

"""A worker and a gateway that are started from a release's stored files, and their surface."""

import json
import os
import re
import shlex
import shutil
import sys
import time
import urllib.error
import urllib.request
from contextlib import contextmanager
from dataclasses import dataclass
from unittest import mock

from prometheus_client.parser import text_string_to_metric_families

from testkit import tiny_model
from testkit.command import coda
from testkit.servers import CODA, Server, running
from tests.released.surface import json_keys

# In this form, the disk tier knows a model by its name and commit, wherever its files are.
MODEL = f"hub/models--coda--tiny/snapshots/{'0' * 40}"
VLLM_FLAGS = ("--block-size=32", "--max-model-len=2048", "--kv-cache-memory-bytes=8000000")
USER_KEY, ADMIN_KEY, WORKER_KEY = "key-of-ann", "key-of-the-admin", "key-of-the-worker"
STORED_PROMPT = list(range(100, 140))
"""Its first 32 tokens are the chunk in the stored disk tier."""


@dataclass
class Service:
    gateway: Server
    worker: Server


def call(server, method, path, body=None, key=USER_KEY):
    """The status, the headers and the body."""
    data = None if body is None else json.dumps(body).encode()
    headers = {"Content-Type": "application/json", "Authorization": f"Bearer {key}"}
    request = urllib.request.Request(server.url + path, data, headers, method=method)
    try:
        with urllib.request.urlopen(request, timeout=120) as response:
            return response.status, response.headers, response.read().decode()
    except urllib.error.HTTPError as error:
        return error.code, error.headers, error.read().decode()


@contextmanager
def serving(stored, scratch):
    """Runs `vllm serve` with the stored flags, and `coda gateway` with the stored settings."""
    shutil.copytree(stored, scratch, dirs_exist_ok=True)
    tiny_model.write(scratch / MODEL, layers=1)
    keys = {"CODA_WORKER_KEY": WORKER_KEY, "CODA_ADMIN_KEY": ADMIN_KEY}
    vllm = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", MODEL, *VLLM_FLAGS]
    vllm += ["--host=127.0.0.1", "--served-model-name=tiny"]
    vllm += shlex.split((scratch / "flags.txt").read_text())
    with running(*vllm, env=os.environ | keys, cwd=scratch) as worker:
        listed = scratch / "workers.txt"
        listed.write_text(listed.read_text().replace("http://127.0.0.1:8001", worker.url))
        with running(*CODA, "gateway", "--settings=settings.toml", cwd=scratch) as gateway:
            yield Service(gateway, worker)


def complete_stored_prompt(service):
    """The greedy text, and the number of prompt tokens that came from a cache."""
    body = {"model": "claude-x", "prompt": STORED_PROMPT, "temperature": 0, "max_tokens": 8}
    status, _, text = call(service.gateway, "POST", "/v1/completions", body)
    assert status == 200, text
    answer = json.loads(text)
    return answer["choices"][0]["text"], answer["usage"]["prompt_tokens_details"]["cached_tokens"]


def bench(service):
    small = "--agents=1", "--scale=0.002", "--output-scale=0.01", "--max-gap=0", "--duration=2"
    words = "bench", f"--url={service.gateway.url}", f"--api-key={USER_KEY}", *small, "--json"
    return json.loads(coda(*words))


def names(service):
    found = {*_gateway_routes(service), *_worker_routes(service.worker)}
    found.update(json_keys(bench(service), "bench"))
    with mock.patch.dict(os.environ, CODA_ADMIN_KEY=ADMIN_KEY):
        for preset in ("vllm", "paper", "cachewise", "smetric", "observe", "coda"):
            status = json.loads(coda("switch", service.worker.url, preset, "--json"))
            found.update((f"choice coda switch {preset}", *json_keys(status, "switch")))
    found.update(_metrics("worker", call(service.worker, "GET", "/metrics", key=WORKER_KEY)[2]))
    deadline = time.monotonic() + 30  # Some of the gateway's metrics come from the next snapshot.
    while True:
        text = call(service.gateway, "GET", "/metrics")[2]
        if "worker_wait_seconds_total{" in text or time.monotonic() > deadline:
            break
        time.sleep(0.2)
    found.update(_metrics("gateway", text))
    for line in service.gateway.output().splitlines():
        found.update(json_keys(json.loads(line), "log"))
    return found


def _gateway_routes(service):
    messages = [{"role": "user", "content": "w5 w6"}]
    chat = {"model": "tiny", "messages": messages, "max_tokens": 2, "stream": True}
    drain = f"/admin/drain?worker={service.worker.url}"
    for method, path, body in (
        ("GET", "/health", None),
        ("GET", "/health/live", None),
        ("GET", "/metrics", None),
        ("GET", "/dashboard", None),
        ("GET", "/v1/models", None),
        ("POST", "/v1/completions", {"model": "tiny", "prompt": "w5", "max_tokens": 2}),
        ("POST", "/v1/chat/completions", chat),
        ("POST", "/v1/messages", chat),
        ("POST", "/v1/messages/count_tokens", {"model": "tiny", "messages": messages}),
        ("POST", "/v1/responses", {"model": "tiny", "input": messages, "max_output_tokens": 2}),
        ("GET", "/v1/responses/resp_1", None),
        ("POST", "/v1/responses/resp_1/cancel", {}),
        ("POST", drain, None),
        ("DELETE", drain, None),
    ):
        status, headers, text = call(service.gateway, method, path, body, ADMIN_KEY)
        # There is no stored response, but only a route that exists can say so.
        if status == 200 or ("resp_1" in path and "No such route" not in text):
            yield f"route gateway {method} {path.partition('?')[0]}"
        yield from (f"header gateway {h.lower()}" for h in headers if re.match("(?i)x-(req|co)", h))
        if path == drain:
            yield from json_keys(json.loads(text), "/admin/drain")


def _worker_routes(worker):
    for method, path, body, key in (
        ("GET", "/health", None, "none"),
        ("GET", "/coda/snapshot", None, WORKER_KEY),
        ("POST", "/coda/round-ends", [{"session": "s", "tools": ["Bash"]}], WORKER_KEY),
        ("GET", "/coda/policy", None, ADMIN_KEY),
        ("POST", "/coda/policy", {"preset": "coda", "observe": False}, ADMIN_KEY),
    ):
        status, _, text = call(worker, method, path, body, key)
        if status < 300:
            yield f"route worker {method} {path}"
            yield from json_keys(json.loads(text or "null"), path)


def _metrics(server, text):
    for family in text_string_to_metric_families(text):
        if server == "gateway" or family.name.startswith("coda"):
            yield f"metric {server} {family.name} {family.type}"
            labels = {label for sample in family.samples for label in sample.labels}
            yield from (f"label {server} {family.name} {label}" for label in labels)

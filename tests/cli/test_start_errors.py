"""A user's mistake ends in a short message that names the cause."""

import http.server
import os
import re
import socket
import subprocess
import sys
import threading

import pytest

from coda.fleet.local import failure_cause
from testkit.servers import CODA


def refusal(*words, command=CODA, **environment):
    done = subprocess.run(
        [*command, *map(str, words)], capture_output=True, text=True, env=os.environ | environment
    )
    assert done.returncode == 1, done.stderr
    assert "Traceback" not in done.stderr
    message = done.stderr[done.stderr.rindex("coda: ") :]
    assert len(message.splitlines()) <= 2
    return message


def test_a_model_that_the_hub_does_not_have():
    class NoSuchRepository(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(404)
            self.send_header("X-Error-Code", "RepoNotFound")
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), NoSuchRepository) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        address = f"http://127.0.0.1:{hub.server_port}"
        message = refusal("serve", "org/tpyo", "--port=0", HF_ENDPOINT=address, HF_HUB_OFFLINE="0")
        hub.shutdown()
    assert "There is no model 'org/tpyo'" in message


def test_a_port_in_use(tiny_model):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert re.search(f"{port}.* in use", refusal("serve", tiny_model, "--port", port))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["/no/such/folder"], "There is no model folder '/no/such/folder'"),
        (["--dram=900TiB"], "Too little memory: --dram is 900 TiB"),
        (["--disk=kv"], "--disk and --disk-size go together"),
        (["--disk=kv", "--disk-size=1G", "--dram=0"], "loads through DRAM"),
        (["--disk=/dev/null/kv", "--disk-size=1G"], "Cannot use --disk /dev/null/kv"),
        (["/", "--ssl-certfile=a.pem"], "--ssl-certfile would hide the workers"),
        (["--policy=fast"], "Unknown policy 'fast'"),
        (["--tau-ms=0"], "--tau-ms must be a number above 0"),
    ],
)
def test_flags_that_cannot_work(flags, message):
    assert message in refusal("serve", *flags, "--port=0")


@pytest.mark.parametrize("command", ["serve", "worker", "profile"])
def test_a_missing_vllm_extra(command):
    without_vllm = """
import importlib.metadata as metadata
def version(name): raise metadata.PackageNotFoundError(name)
metadata.version = version
from coda.cli.main import main
main()
"""
    message = refusal(command, "--port=0", command=[sys.executable, "-c", without_vllm])
    assert "needs vLLM" in message and ".[vllm]" in message


def test_a_damaged_profile(tiny_model, tmp_path):
    (tmp_path / "p.json").write_text('{"format": "coda-pro')
    message = refusal("serve", tiny_model, "--port=0", "--profile", tmp_path / "p.json")
    assert "p.json is damaged" in message


@pytest.mark.live
def test_too_little_memory_for_the_kv_cache(tiny_model):
    message = refusal("serve", tiny_model, "--port=0", "--kv-cache-memory-bytes=1000000")
    assert re.search("vLLM could not start: .*KV cache.*max_model_len", message)


def test_a_worker_killed_without_a_word_is_taken_to_lack_memory():
    assert "lack of memory" in failure_cause(["INFO loading weights"], -9)
    assert failure_cause([], 3) == "The worker exited with status 3 while starting."

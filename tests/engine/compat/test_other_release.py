"""On a second real release of vLLM, from a worker that is stock to one that the doctor vouched for.

`make test-other-vllm` installs that release, and runs this with the live tests of each part.
"""

import json
import os
import subprocess
import time
import urllib.request

import pytest

from coda.engine.compat import support, versions
from testkit.servers import CODA, running

pytestmark = [
    pytest.mark.live,
    pytest.mark.skipif(not versions.mismatch(), reason="needs make test-other-vllm"),
]


def parts_off_by_the_metric(worker):
    with running(*CODA, "gateway", f"--worker={worker.url}") as gateway:
        for _ in range(100):
            lines = urllib.request.urlopen(f"{gateway.url}/metrics").read().decode().splitlines()
            if found := [line for line in lines if line.startswith("coda_gateway_worker_part_off")]:
                return {line.split('part="')[1].partition('"')[0] for line in found}
            time.sleep(0.1)
    return set()


def test_the_doctor_turns_on_what_passed_and_start_up_lists_the_rest(tiny_model, monkeypatch):
    monkeypatch.delenv(support.TRIAL_VARIABLE, raising=False)
    worker = *CODA, "worker", tiny_model, "--dram=16MiB", "--max-model-len=512"
    with running(*worker) as stock:
        assert "has not vouched: serving as stock vLLM" in stock.output()
        assert "scheduler" in parts_off_by_the_metric(stock)

    doctor = [*CODA, "doctor", tiny_model, "--dram=16MiB", "--json"]
    done = subprocess.run(doctor, capture_output=True, text=True, env=os.environ)
    assert done.returncode == 0, done.stderr
    vouched = json.loads(done.stdout)["vouched"]
    assert {"admission", "dram", "pauses", "telemetry"} <= set(vouched)

    off = support.off().keys()
    with running(*worker) as coda:
        assert off and off == parts_off_by_the_metric(coda) and off.isdisjoint(vouched)
        assert all(f"Part `{part}` is off" in coda.output() for part in off)

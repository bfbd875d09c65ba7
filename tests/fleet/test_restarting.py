"""`coda restart` on the workers of `coda serve`, with a light stand-in for vLLM."""

import json
import os
import sys
import threading
import urllib.request
from pathlib import Path

import pytest

from coda.cli.restart import restart
from coda.wire import ADMIN_KEY_VARIABLE
from testkit.servers import running

STAND_IN = [sys.executable, str(Path(__file__).with_name("stand_in.py"))]


def answering_process(url):
    body = json.dumps({"prompt": "/no-such-file", "stream": True}).encode()
    with urllib.request.urlopen(f"{url}/v1/completions", body, timeout=30) as response:
        events = response.read().split(b"\n\n")
    assert b"data: [DONE]" in events
    return json.loads(events[0].removeprefix(b"data: "))["choices"][0]["text"]


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="two workers need two cores")
def test_every_worker_is_replaced_and_no_request_fails(tiny_model, monkeypatch):
    monkeypatch.setenv(ADMIN_KEY_VARIABLE, "key")
    with running(*STAND_IN, "serve", tiny_model, "--workers=2", "--dram=0") as server:
        before = set()
        while len(before) < 2:
            before.add(answering_process(server.url))
        (rolling := threading.Thread(target=restart, args=[server.url])).start()
        while rolling.is_alive():
            answering_process(server.url)
        after = {answering_process(server.url) for _ in range(4)}
        assert len(after) == 2 and not before & after
        assert server.output().count("was told to stop") == 2

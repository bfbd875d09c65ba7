"""`coda serve` as a user runs it: real workers, the official clients, real signals."""

import json
import re
import signal
import subprocess
import time
import urllib.error
import urllib.request
from collections import Counter
from pathlib import Path

import anthropic
import numpy as np
import openai
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from coda.engine.start.models import CPU_DEFAULT
from coda.fleet.devices import gpus
from coda.settings import home
from coda.wire import WORKER_KEY_VARIABLE
from testkit.command import coda
from testkit.servers import CODA, running
from testkit.tiny_model import kv_bytes_per_token
from tests.engine.live import tokens

pytestmark = pytest.mark.live
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


def call(url, body=None, **headers):
    data = None if body is None else json.dumps(body).encode()
    request = urllib.request.Request(url, data, {"Content-Type": "application/json", **headers})
    try:
        with urllib.request.urlopen(request, timeout=120) as response:
            return response.status, response.read().decode()
    except urllib.error.HTTPError as error:
        return error.code, error.read().decode()


def eventually(condition, timeout_s=60):
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.1)
    return value


def accounted(server, id_):
    """What `coda why` says of a request, once its worker has reported on it."""

    def find():
        [found] = json.loads(coda("why", id_, f"--url={server.url}", "--json"))["requests"]
        return found["gpu_ms"] is not None and found

    return eventually(find)


class Worker:
    """Reached around the gateway, as only its owner can."""

    def __init__(self, process):
        self.process = process
        self.url = f"http://127.0.0.1:{process.cmdline()[-1]}"
        key = Path(f"/proc/{process.pid}/environ").read_bytes().decode()
        self._key = re.search(f"{WORKER_KEY_VARIABLE}=([^\0]+)", key)[1]

    def call(self, path, body=None, **headers):
        return call(self.url + path, body, Authorization=f"Bearer {self._key}", **headers)

    def hits(self):
        families = text_string_to_metric_families(self.call("/metrics")[1])
        name = "vllm:prompt_tokens_cached_by_source_total"
        samples = (s for family in families for s in family.samples if s.name == name)
        return Counter({sample.labels["source"]: sample.value for sample in samples})

    def generate(self, prompt, session):
        """The greedy output, and the tokens served by each tier."""
        body = {"prompt": prompt, "temperature": 0, "max_tokens": 12, "ignore_eos": True}
        before = self.hits()
        status, text = self.call("/v1/completions", body, **{"X-Session-ID": session})
        assert status == 200, text
        return json.loads(text)["choices"][0]["text"], dict(self.hits() - before)

    def residency(self, session):
        return json.loads(self.call("/coda/snapshot")[1])["sessions"].get(session)


def workers_of(server):
    return [Worker(child) for child in psutil.Process(server.process.pid).children()]


def leftovers(server):
    """Returns a function that lists what remains of the server's processes and shared memory."""
    processes = psutil.Process(server.process.pid).children(recursive=True)
    opened = (file.path for process in processes for file in process.open_files())
    locks = {Path(path) for path in opened if re.search(r"^/dev/shm/.*\.lock$", path)}
    assert locks and all(len(list(lock.parent.glob(f"{lock.stem}*"))) >= 3 for lock in locks)
    return lambda: [
        *(p for p in processes if p.is_running() and p.status() != psutil.STATUS_ZOMBIE),
        *(path for lock in locks for path in lock.parent.glob(f"{lock.stem}*")),
    ]


@pytest.mark.skipif(bool(gpus()), reason="with a GPU the default model is a large one")
class TestDefaultServer:
    @pytest.fixture(scope="class")
    @classmethod
    def server(cls):
        with running(*CODA, "serve") as server:
            yield server

    def test_it_says_what_it_serves_and_prints_a_request_that_works(self, server):
        eventually(lambda: "coda connect" in server.output())
        assert re.search(f"{CPU_DEFAULT}.*too small to drive an agent", server.output())
        assert "costs are estimated from the model's shape" in server.output()
        curl = re.search(r"curl .*\n.*", server.output())[0]
        answer = json.loads(subprocess.run(curl, shell=True, capture_output=True).stdout)
        assert answer["choices"][0]["message"]["content"]

    def test_a_request_is_found_by_its_clients_id_and_its_parts_add_up_in_each_api(self, server):
        gpt = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none")
        claude = anthropic.Anthropic(base_url=server.url, api_key="none")
        chat = {"model": CPU_DEFAULT, "messages": QUESTION, "max_tokens": 3}
        response = {"model": CPU_DEFAULT, "input": QUESTION, "max_output_tokens": 3}
        for api, request, id_in in (
            (gpt.chat.completions, chat, lambda chunk: chunk.id),
            (gpt.responses, response, lambda event: event.response.id),
            (claude.messages, chat, lambda event: event.message.id),
        ):
            whole = api.create(**request)
            began = time.monotonic()
            first, *_ = api.create(stream=True, **request)
            measured_ms = (time.monotonic() - began) * 1000
            for id_ in (whole.id, whole._request_id, id_in(first)):
                found = accounted(server, id_)
                assert {"prefill", "decode"} <= found["parts_ms"].keys() and found["gpu_ms"] > 0
            parts = found["parts_ms"]
            # The client's own work and the transit are small beside the engine's steps.
            assert 0.7 * measured_ms < sum(parts.values()) - parts.get("transit", 0)
            assert sum(parts.values()) < measured_ms + 5

    def test_usage_equals_the_workers_counts_even_of_a_cancelled_stream(self, server):
        def counts():
            total = json.loads(coda("usage", f"--url={server.url}", "--json"))["total"]
            metrics = worker.call("/metrics")[1]
            names = "prompt_tokens", "generation_tokens"
            own = (float(re.search(rf"^vllm:{n}_total\S* (\S+)", metrics, re.M)[1]) for n in names)
            return np.array([total["prompt_tokens"], total["output_tokens"], *own])

        [worker] = workers_of(server)
        before = counts()
        client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none")
        request = {"model": CPU_DEFAULT, "prompt": "A", "extra_body": {"ignore_eos": True}}
        first, *_ = client.completions.create(stream=True, max_tokens=5, **request)
        assert accounted(server, first.id)["output_tokens"] == 5
        with client.completions.create(stream=True, max_tokens=500, **request) as stream:
            chunk = next(iter(stream))
        assert accounted(server, chunk.id)["status"] == 499
        prompt, output, own_prompt, own_output = counts() - before
        # vLLM's metric leaves out a step that ends while the abort is on its way to the engine.
        assert prompt == own_prompt > 0 and 5 < own_output <= output <= own_output + 10
        assert list((home() / "history").glob("*.sqlite"))

    def test_the_openai_client_gets_the_same_text_streamed_or_not(self, server):
        client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none")
        common = {"model": CPU_DEFAULT, "temperature": 0}

        chat = {"messages": QUESTION, "max_tokens": 10, **common}
        text = client.chat.completions.create(**chat).choices[0].message.content
        chunks = client.chat.completions.create(stream=True, **chat)
        assert "".join(c.choices[0].delta.content or "" for c in chunks if c.choices) == text
        assert "Paris" in text

        response = {"input": QUESTION, "max_output_tokens": 10, **common}
        assert client.responses.create(**response).output_text == text
        events = client.responses.create(stream=True, **response)
        assert "".join(e.delta for e in events if e.type == "response.output_text.delta") == text

        completion = {"prompt": "one, two, three,", "max_tokens": 4, **common}
        text = client.completions.create(**completion).choices[0].text
        chunks = client.completions.create(stream=True, **completion)
        assert "".join(c.choices[0].text for c in chunks if c.choices) == text
        assert "four" in text

    def test_the_anthropic_client_gets_the_same_text_streamed_or_not(self, server):
        client = anthropic.Anthropic(base_url=server.url, api_key="none")
        request = {"model": CPU_DEFAULT, "messages": QUESTION}
        assert client.messages.count_tokens(**request).input_tokens > 10
        request |= {"max_tokens": 10, "extra_body": {"temperature": 0}}
        text = client.messages.create(**request).content[0].text
        with client.messages.stream(**request) as stream:
            assert stream.get_final_text() == text
        assert "Paris" in text

    def test_no_route_of_a_worker_but_health_answers_without_its_key(self, server):
        [worker] = workers_of(server)
        paths = json.loads(worker.call("/openapi.json")[1])["paths"]
        assert {"/invocations", "/tokenize", "/metrics"} < set(paths)
        for path in {*paths, "/coda/snapshot", "/coda/round-ends", "/docs"} - {"/health"}:
            for body in (None, {}):
                assert call(worker.url + path, body, Authorization="Bearer wrong")[0] == 401
        assert call(f"{worker.url}/health")[0] == 200

    def test_the_worker_takes_round_ends_and_counts_its_decisions(self, server):
        [worker] = workers_of(server)
        assert worker.call("/coda/round-ends", [{"session": "s", "tools": ["Bash"]}])[0] == 204
        assert worker.call("/coda/round-ends", [{"tools": 5}])[0] == 400
        assert worker.call("/coda/round-ends", [{"session": "s"}] * 2000)[0] == 400
        worker.generate([5, 6, 7], "s")
        steps = r'coda_worker_attention_steps_total\{plan="balanced"\} [1-9]'
        assert eventually(lambda: re.search(steps, worker.call("/metrics")[1]))

    def test_ctrl_c_leaves_no_process_and_no_shared_memory(self, server):
        remains = leftovers(server)
        server.process.send_signal(signal.SIGINT)
        assert server.process.wait(60) == 0
        assert remains() == []
        assert "Traceback" not in server.output()


@pytest.mark.slow
def test_a_session_survives_eviction_a_move_and_restarts(tiny_model, tmp_path):
    size, prompt = kv_bytes_per_token(), tokens(513, "traveller")
    command = [
        *(*CODA, "serve", tiny_model, "--policy=paper", "--block-size=32", "--max-model-len=1000"),
        *(f"--kv-cache-memory-bytes={1056 * size}", f"--disk={tmp_path}", "--disk-size=64MiB"),
    ]
    with running(*command, "--workers=2", f"--dram={2 * 2048 * size}") as server:
        first, second = workers_of(server)
        text, hits = first.generate(prompt, "s")
        assert hits == {}
        assert first.generate(prompt, "s") == (text, {"device": 512})

        def crowd_out(worker, num_requests, seed):
            for i in range(num_requests):
                worker.generate(tokens(987, f"{seed} {i}"), f"{seed} {i}")
                worker.generate(tokens(33, f"{seed} {i} more"), f"{seed} {i} more")

        crowd_out(first, 1, "a")
        assert first.residency("s") == [0, 512, 0]
        assert first.generate(prompt, "s") == (text, {"host": 512})
        crowd_out(first, 4, "b")
        assert first.residency("s") == [0, 0, 512]
        assert first.generate(prompt, "s") == (text, {"disk": 512})
        assert second.generate(prompt, "s") == (text, {"host": 512})

        remains = leftovers(server)
        second.process.kill()
        eventually(lambda: "is back" in server.output(), timeout_s=400)
        assert call(f"{second.url}/health")[0] == 200
        assert call(f"{server.url}/v1/completions", {"prompt": "w5", "max_tokens": 1})[0] == 200
    assert remains() == []

    with running(*command, f"--dram={2048 * size}") as server:
        assert workers_of(server)[0].generate(prompt, "s") == (text, {"disk": 512})
        remains = leftovers(server)
        server.process.kill()  # Its worker notices, and cleans up.
        eventually(lambda: not remains())

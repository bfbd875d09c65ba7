"""The CPU platform beside transformers, and its start: `python -m benchmarks.live.cpu_engine`.

Decode is timed through `coda serve`, gateway and streaming included, in turns with `generate` on
the same model and dtype, after a prompt of 2,000 tokens. Run it twice: a first start compiles.
"""

import json
import time
import urllib.request
from statistics import median

import torch
from transformers import AutoModelForCausalLM

from benchmarks.simulated.simulations import table
from coda.engine.start.models import CPU_DEFAULT
from testkit.servers import CODA, running

PROMPT, NEW_TOKENS, TURNS = list(range(1000, 3000)), 64, 3


def rate(times):
    return (len(times) - 1) / (times[-1] - times[0])


def through_coda(url):
    body = {"prompt": PROMPT, "max_tokens": NEW_TOKENS, "temperature": 0, "ignore_eos": True}
    data = json.dumps({**body, "stream": True, "return_token_ids": True}).encode()
    request = urllib.request.Request(f"{url}/v1/completions", data)
    request.add_header("Content-Type", "application/json")
    with urllib.request.urlopen(request) as response:
        events = (json.loads(line[6:]) for line in response if line.startswith(b"data: {"))
        choices = (choice for event in events for choice in event["choices"])
        return rate([time.perf_counter() for choice in choices for _ in choice["token_ids"]])


def through_transformers(model):
    class Stopwatch(list):
        def put(self, tokens):
            self.append(time.perf_counter())

        def end(self):
            del self[0]  # The prompt.

    times = Stopwatch()
    lengths = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
    model.generate(torch.tensor([PROMPT]), do_sample=False, streamer=times, **lengths)
    return rate(times)


if __name__ == "__main__":
    reference = AutoModelForCausalLM.from_pretrained(CPU_DEFAULT, dtype=torch.float32)
    with running(*CODA, "serve", CPU_DEFAULT) as server:
        turns = [(through_coda(server.url), through_transformers(reference)) for _ in range(TURNS)]
    ours, theirs = map(median, zip(*turns, strict=True))
    header = ["Coda, tokens/s", "transformers, tokens/s", "Ratio", "Start, s"]
    table(header, [[ours, theirs, ours / theirs, server.start_s]])

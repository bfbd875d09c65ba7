"""From socket to scheduler: `python -m benchmarks.live.front_end`.

Times a 400 KB agent's round on real servers, from the client's first byte until the scheduler is
handed the request, which is then dropped. The model is tiny, and the tokenizer is SmolLM2's.
It fails if any server's token ids or block hashes differ from stock vLLM's.
"""

import argparse
import hashlib
import http.client
import json
import multiprocessing
import os
import random
import signal
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from huggingface_hub import hf_hub_download

from coda import wire
from testkit import strict_chat, tokenizer_kinds
from testkit.servers import free_port

ROUND_BYTES, NUM_TOOLS, NUM_CALLS, BURST = 400_000, 20, 90, 25
FLAGS = [
    "--max-model-len=196608",
    "--block-size=32",
    "--load-format=dummy",
    "--served-model-name=m",
    f"--kv-cache-memory-bytes={256 << 20}",
]
SERVERS = ("stock", "vllm-tuned", "coda")
ROUTES = {"chat": "chat/completions", "messages": "messages", "responses": "responses"}
SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}}}


def write_model(folder, splitting):
    strict_chat.write(folder, max_tokens=196_608)
    source = hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", "tokenizer.json")
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(source)
    tags = ("think", "tool_call", "tool_response")
    tokenizer.add_tokens([f"<{end}{tag}>" for tag in tags for end in ("", "/")])
    if splitting == "qwen":
        tokenizer_kinds.split_like(tokenizer, "qwen")
    tokenizer.save(str(folder / "tokenizer.json"))
    config = json.loads((folder / "config.json").read_text())
    config["vocab_size"] = tokenizer.get_vocab_size()
    (folder / "config.json").write_text(json.dumps(config))


def session(api, seed, num_rounds):
    """Each round's body. The tools' results are pieces of Python's own library."""
    files = sorted(Path(os.__file__).parent.glob("*.py"))
    random.Random(seed).shuffle(files)
    code = "".join(file.read_text() for file in files[:60])
    size = (ROUND_BYTES - 70_000) // NUM_CALLS
    pieces = (code[at : at + size] for at in range(0, len(code), size))
    system = "".join(next(pieces) for _ in range(3))
    tools = [{"name": f"t{i}", "description": next(pieces)[:1000]} for i in range(NUM_TOOLS)]
    turns = [{"role": "user", "content": "Find the fault."}]
    for number in range(NUM_CALLS + num_rounds):
        turns += _exchange(api, f"call_{number}", {"path": f"{number}.py"}, next(pieces))
        if number >= NUM_CALLS:
            yield {"model": "m", "stream": True, **_body(api, system, tools, turns)}


def _exchange(api, name, arguments, result):
    if api == "messages":
        use = {"type": "tool_use", "id": name, "name": "t0", "input": arguments}
        answer = {"type": "tool_result", "tool_use_id": name, "content": result}
        return [{"role": "assistant", "content": [use]}, {"role": "user", "content": [answer]}]
    function = {"name": "t0", "arguments": json.dumps(arguments)}
    if api == "responses":
        answer = {"type": "function_call_output", "call_id": name, "output": result}
        return [{"type": "function_call", "call_id": name, **function}, answer]
    calls = [{"id": name, "type": "function", "function": function}]
    answer = {"role": "tool", "tool_call_id": name, "content": result}
    return [{"role": "assistant", "tool_calls": calls}, answer]


def _body(api, system, tools, turns):
    if api == "messages":
        tools = [{**tool, "input_schema": SCHEMA} for tool in tools]
        return {"system": system, "tools": tools, "messages": [*turns], "max_tokens": 1}
    tools = [{**tool, "parameters": SCHEMA} for tool in tools]
    if api == "responses":
        tools = [{"type": "function", **tool} for tool in tools]
        return {"instructions": system, "tools": tools, "input": [*turns]}
    tools = [{"type": "function", "function": tool} for tool in tools]
    return {"tools": tools, "messages": [{"role": "system", "content": system}, *turns]}


def serve(name, words, arrivals, log):
    """In a process of its own. The engine core is forked from it, and so inherits the patch."""
    with Path(log).open("a") as output:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(output.fileno(), stream.fileno())
    from vllm.entrypoints.cli.main import main as vllm
    from vllm.v1.core.sched.scheduler import Scheduler

    from coda.cli.main import main as coda

    def add_request(scheduler, request):
        now, digest = time.monotonic(), hashlib.sha256(request.prompt_token_ids)
        digest.update(b"".join(request.block_hashes))
        request.abort_immediately = True
        add(scheduler, request)
        arrivals.send((now, request.num_prompt_tokens, digest.hexdigest()))

    add, Scheduler.add_request = Scheduler.add_request, add_request
    own = ["serve", "--host=127.0.0.1"] if name == "stock" else ["worker", f"--policy={name}"]
    sys.argv = [
        "",
        own[0],
        *words,
        *own[1:],
        *(["--dram=0", "--speculation=off"] if name != "stock" else []),
    ]
    (vllm if name == "stock" else coda)()


@contextmanager
def server(name, model):
    """Yields the port, the pipe on which arrivals come, and the process. It is still starting."""
    port, context = free_port(), multiprocessing.get_context("spawn")
    arrivals, sender = context.Pipe(duplex=False)
    words = [str(model), f"--port={port}", *FLAGS, *strict_chat.PARSER_FLAGS]
    with tempfile.NamedTemporaryFile() as log:
        process = context.Process(target=serve, args=(name, words, sender, log.name))
        process.start()
        try:
            yield port, arrivals, process
        except Exception:
            print(Path(log.name).read_text()[-3000:], file=sys.stderr)
            raise
        finally:
            with suppress(ProcessLookupError):
                os.kill(process.pid, signal.SIGINT)
            process.join(30)


def _is_ready(port):
    """Coda answers this route once its tokenizer is in place. Stock vLLM answers 404."""
    with suppress(OSError):
        _send(port, wire.POLICY_PATH, None).getresponse().read()
        return True
    return False


def _send(port, path, data):
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=15)
    headers = {"Content-Type": "application/json", "Authorization": "Bearer admin"}
    connection.request("POST" if data else "GET", path, data, headers)
    return connection


def time_round(port, arrivals, api, body):
    data, started = json.dumps(body).encode(), time.monotonic()
    connection = _send(port, f"/v1/{ROUTES[api]}", data)
    if not arrivals.poll(10):
        raise RuntimeError(f"Nothing reached the scheduler: {connection.getresponse().read1()!r}")
    arrived, *prompt = arrivals.recv()
    connection.close()
    time.sleep(0.05)  # The server cleans up meanwhile.
    return (arrived - started) * 1e3, (len(data), *prompt)


def time_burst(port, _, body):
    """Claude Code counts the parts of its context, all at once."""
    turns, size = body["messages"][1:], 2 * (NUM_CALLS // BURST)
    parts = [[body["messages"][0], *turns[i * size : (i + 1) * size]] for i in range(BURST)]
    asked = [json.dumps({"model": "m", "tools": body["tools"], "messages": part}) for part in parts]

    def count(data):
        return json.load(_send(port, "/v1/messages/count_tokens", data).getresponse())[
            "input_tokens"
        ]

    started = time.monotonic()
    with ThreadPoolExecutor(BURST) as threads:
        counts = list(threads.map(count, asked))
    return (time.monotonic() - started) * 1e3, counts


def measure(servers, num_rounds):
    """Each request goes to every server, in shuffled turns, so that all see the same machine."""
    times, rng = defaultdict(list), random.Random(0)

    def in_turns(column, timed, *args):
        outcomes = []
        for name in rng.sample(SERVERS, len(SERVERS)):
            ms, outcome = timed(*servers[name][:2], *args)
            times[name, column].append(ms)
            outcomes.append(outcome)
        if any(outcome != outcomes[0] for outcome in outcomes):
            sys.exit(f"{column}: the servers' token ids or block hashes differ.")
        return outcomes[0]

    for seed, api in enumerate(ROUTES):
        for number, body in enumerate(session(api, seed, num_rounds)):
            num_bytes, num_tokens, _ = in_turns(api if number else "cold", time_round, api, body)
            if api == "messages" and number % 3 == 1:
                in_turns("count_tokens", time_burst, body)
    print(f"The last round has {num_bytes:,} bytes and {num_tokens:,} tokens. All ids are equal.")
    return {key: statistics.median(samples) for key, samples in times.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--splitting", choices=("qwen", "smollm"), default="qwen")
    parser.add_argument("--rounds", type=int, default=8)
    args = parser.parse_args()
    os.environ.update(
        {wire.ADMIN_KEY_VARIABLE: "admin"},
        VLLM_WORKER_MULTIPROC_METHOD="fork",
        VLLM_NO_USAGE_STATS="1",
        VLLM_HOST_IP="127.0.0.1",
    )
    with ExitStack() as stack:
        model = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        write_model(model, args.splitting)
        servers = {name: stack.enter_context(server(name, model)) for name in SERVERS}
        for name, (port, _, process) in servers.items():
            while not _is_ready(port):
                if not process.is_alive():
                    raise RuntimeError(f"{name} did not start.")
                time.sleep(0.2)
        ms = measure(servers, args.rounds)
    columns = [*ROUTES, "cold", "count_tokens"]
    print(f"{'ms (share of stock)':<20}" + "".join(f"{column:>16}" for column in columns))
    for name in SERVERS:
        cells = (f"{ms[name, c]:.1f} ({ms[name, c] / ms['stock', c]:.2f})" for c in columns)
        print(f"{name:<20}" + "".join(f"{cell:>16}" for cell in cells))


if __name__ == "__main__":
    main()

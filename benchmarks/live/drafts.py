"""What drafts gain on the CPU engine: `python -m benchmarks.live.drafts [EXPERIMENT]...`.

rewrite   the default model rewrites a function, and writes prose with nothing to copy (2 minutes)
load      the live load, with the tiny model saying recorded tokens (2 minutes for each preset)
"""

import argparse
import asyncio
import inspect
import multiprocessing
import os
import sys
import time
import uuid
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import replace

from benchmarks.live import live_load, recorded
from benchmarks.simulated.simulations import TRACE, real_sessions, table
from coda.bench.compare import compare
from coda.engine.start.models import CPU_DEFAULT
from coda.settings import PRESETS, WorkerSettings, format_size

COMPARED = ("vllm", "vllm-tuned", "coda")
REWRITE = (
    f"```python\n{inspect.getsource(format_size)}```\n"
    "Write this function out again, with its name changed to `describe_size`."
)
PROSE = ("Describe an autumn morning by the sea.", "Tell a story about a clockmaker.")
_engine = None


def _start(preset):
    from coda.engine.profiler import in_process_engine
    from coda.engine.start import launch

    global _engine
    flags = "--max-model-len=1024", f"--kv-cache-memory-bytes={128 << 20}"
    settings = WorkerSettings(PRESETS[preset], preset=preset)
    _engine = in_process_engine(
        launch.arguments(CPU_DEFAULT, flags, settings, launch.TierSizes(None, 0))
    )


def _answer(question, opening, **fields):
    """The seconds of the whole request, its steps and its tokens. A new salt gives it no cached
    prefix, and no earlier answer to draft from.
    """
    from vllm import SamplingParams

    tokenizer, messages = _engine.get_tokenizer(), [{"role": "user", "content": question}]
    text = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    prompt = {"prompt_token_ids": tokenizer.encode(text + opening), "cache_salt": uuid.uuid4().hex}
    started, num_steps = time.perf_counter(), 0
    _engine.add_request("0", prompt, SamplingParams(**fields))
    while _engine.has_unfinished_requests():
        outputs, num_steps = _engine.step(), num_steps + 1
    return time.perf_counter() - started, num_steps, outputs[0].outputs[0].token_ids


def rewrite(args):
    """Each preset has an engine in a process of its own, and they take turns."""
    os.environ["VLLM_LOGGING_LEVEL"] = "ERROR"
    import coda.engine.profiler  # noqa: F401 (imported once, before the forks)

    copying = {"temperature": 0, "max_tokens": 200, "stop": "```"}
    # Greedy prose from so small a model runs in circles, which drafts would profit from.
    inventing = {"temperature": 0.8, "max_tokens": 80, "ignore_eos": True}
    tasks = {
        "Rewrite a function": [(REWRITE, "```python\ndef describe_size(", copying)] * 2,
        "Nothing to copy": [(q, "", inventing | {"seed": s}) for s in (0, 1) for q in PROSE],
    }
    with ExitStack() as stack:
        context, rows = multiprocessing.get_context("fork"), []
        engines = {
            preset: stack.enter_context(ProcessPoolExecutor(1, context, _start, (preset,)))
            for preset in args.policy
        }
        for engine in engines.values():  # Warm-up.
            engine.submit(_answer, REWRITE, "```python\n", temperature=0.8, max_tokens=24).result()
        for name, requests in tasks.items():
            turns = [
                [e.submit(_answer, question, opening, **fields).result() for e in engines.values()]
                for question, opening, fields in requests
            ]
            assert all(answer[2] == turn[0][2] for turn in turns for answer in turn)
            num_tokens = sum(len(turn[0][2]) for turn in turns)
            seconds = [sum(answer[0] for answer in each) for each in zip(*turns, strict=True)]
            steps = [sum(answer[1] for answer in each) for each in zip(*turns, strict=True)]
            rows += [
                [name, f"`{preset}`", num_tokens / took, num_tokens / num_steps, seconds[0] / took]
                for preset, took, num_steps in zip(engines, seconds, steps, strict=True)
            ]
    table(["Task", "Preset", "Tokens/s", "Tokens a step", f"Times `{args.policy[0]}`"], rows)


def load(args):
    sessions, runs = real_sessions(TRACE), {}
    wanted = replace(live_load.load(seed=args.seed), duration_s=args.duration)
    for preset in args.policy:
        with live_load.serving(preset, 1, *recorded.ENGINE_FLAGS) as server:
            run = asyncio.run(recorded.run_bench(sessions, wanted, live_load.SLO, url=server.url))
        if run.failed:
            raise SystemExit(f"Requests failed under {preset}: {run.errors}")
        runs[preset] = run
        print(f"{preset}: {run.rounds_per_hour:,.0f} rounds an hour", file=sys.stderr)
    standings = compare({preset: [run] for preset, run in runs.items()}).standings
    figures = {
        "Rounds an hour": lambda p: runs[p].rounds_per_hour,
        f"Times `{args.policy[0]}`": lambda p: (
            runs[p].rounds_per_hour / runs[args.policy[0]].rounds_per_hour
        ),
        "Output tokens/s": lambda p: runs[p].output_tps,
        "Tokens a step": lambda p: runs[p].tokens_per_step,
        "Mean task, s": lambda p: standings[p].task_s.mean,
        "p95 task, s": lambda p: standings[p].task_s.p95,
        "Longest wait, s": lambda p: runs[p].longest_wait_s,
        "Reuse, %": lambda p: 100 * runs[p].reuse["total"],
    }
    rows = [[name, *map(figure, runs)] for name, figure in figures.items()]
    table(["", *(f"`{preset}`" for preset in runs)], rows)


if __name__ == "__main__":
    experiments = {run.__name__: run for run in (rewrite, load)}
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("experiments", nargs="*", default=[*experiments])
    parser.add_argument("--policy", nargs="+", default=COMPARED)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--duration", type=int, default=75)
    arguments = parser.parse_args()
    for experiment in arguments.experiments:
        experiments[experiment](arguments)

"""Driving an engine that runs in this process."""

import os
import random
import time
from contextlib import ExitStack, contextmanager
from itertools import count

import pytest
from vllm import SamplingParams
from vllm.distributed import cleanup_dist_env_and_memory

from coda.engine import profiler
from coda.engine.audit.pressure import scheduler_of
from coda.engine.start import launch
from coda.fleet import shared_memory
from coda.settings import PRESETS, WorkerSettings

_ids = count()


@contextmanager
def engine_in_process(
    model, *flags, policy=PRESETS["coda"], dram=0, disk=None, disk_bytes=0, profile=None
):

    with ExitStack() as stack:
        stack.enter_context(pytest.MonkeyPatch.context()).setattr(os, "environ", os.environ.copy())
        engine_id = stack.enter_context(shared_memory.engine_id())
        sizes = launch.TierSizes(engine_id, dram, disk, disk_bytes)
        args = launch.arguments(model, flags, WorkerSettings(policy, profile), sizes)
        stack.callback(cleanup_dist_env_and_memory)
        engine = profiler.in_process_engine(args)
        stack.callback(engine.engine_core.shutdown)
        yield engine


def tokens(size, seed):
    return random.Random(seed).choices(range(2, 4000), k=size)


def run(engine, prompts, params=None, *, salt=None, adapter=None, sessions=None):
    """All at once. Returns the outputs in order, after every transfer has ended."""
    params = params or SamplingParams(temperature=0, max_tokens=12, ignore_eos=True)
    each = params if isinstance(params, list) else [params] * len(prompts)
    names, outputs = [str(next(_ids)) for _ in prompts], {}
    sessions = sessions or [None] * len(prompts)
    for name, prompt, own, session in zip(names, prompts, each, sessions, strict=True):
        request = {"prompt_token_ids": prompt} | ({"cache_salt": salt} if salt else {})
        engine.add_request(name, request, own, lora_request=adapter, session_id=session)
    deadline = time.monotonic() + 240
    while engine.has_unfinished_requests() or scheduler_of(engine).has_requests():
        assert time.monotonic() < deadline, "the engine hangs"
        outputs.update((output.request_id, output) for output in engine.step() if output.finished)
    return [outputs[name] for name in names]


def token_ids(outputs):
    return [list(output.outputs[0].token_ids) for output in outputs]


def forget(engine, *, dram=False):
    """Empty the GPU's cache, and DRAM too if asked."""
    assert engine.engine_core.reset_prefix_cache(False, dram)

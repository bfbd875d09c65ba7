"""The tiers on the live CPU engine, beside its limits: `python -m benchmarks.live.tiers`.

A restore is timed by `coda profile`'s own method, bookkeeping included, on the default small model.
The limits are the same bytes as one `memcpy`, and as one file read directly by four threads.
"""

import mmap
import os
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

import numpy as np

from benchmarks.simulated.simulations import table
from coda.engine.start import launch
from coda.engine.start.models import CPU_DEFAULT
from coda.fleet import shared_memory
from coda.settings import PRESETS, WorkerSettings

CONTEXT, ROWS, STEPS, TURNS = 4096, 4, 64, 5
READ_BYTES = 8 << 20


def seconds(action):
    times = []
    for _ in range(5):
        started = time.perf_counter()
        action()
        times.append(time.perf_counter() - started)
    return median(times)


def copy_rate(size):
    source, target = np.ones(size, np.uint8), np.ones(size, np.uint8)
    return size / seconds(lambda: np.copyto(target, source))


def read_rate(size, folder):
    buffer = memoryview(mmap.mmap(-1, size))
    with open(folder / "limit", "wb") as file:  # noqa: PTH123
        file.write(np.random.default_rng(0).bytes(size))
        os.fsync(file)
    fd = os.open(folder / "limit", os.O_RDONLY | os.O_DIRECT)

    def read(start):
        os.preadv(fd, [buffer[start : start + READ_BYTES]], start)

    with ThreadPoolExecutor(4) as pool:
        return size / seconds(lambda: list(pool.map(read, range(0, size, READ_BYTES))))


def write_through_cost(profiler, engine):
    """Decode with stores to DRAM and disk, over decode with none, in turns on one engine."""
    from vllm import SamplingParams

    def decode_s(stores):
        extra = None if stores else {"kv_transfer_params": {"max_offload_tokens": 0}}
        params = SamplingParams(temperature=0, max_tokens=STEPS, ignore_eos=True, extra_args=extra)
        for row in range(ROWS):  # Each fills a block of 128 in 64 steps: twice the usual rate.
            prompt = {"prompt_token_ids": profiler._tokens(120 - 8 * row)}
            engine.add_request(f"{time.time_ns()}", prompt, params)
        engine.step()
        started = time.perf_counter()
        profiler._drain()
        return time.perf_counter() - started

    return [decode_s(True) / decode_s(False) for _ in range(TURNS)]


def main(folder, engine_id):
    from coda.engine.profiler import Profiler, in_process_engine

    sizes = launch.TierSizes(engine_id, 1 << 30, folder, 4 << 30)
    flags = [f"--kv-cache-memory-bytes={1 << 29}"]
    settings = WorkerSettings(PRESETS["paper"], use_profile=False)
    engine = in_process_engine(launch.arguments(CPU_DEFAULT, flags, settings, sizes))
    profiler, rows = Profiler(engine, quick=False, report=print), []
    context = profiler._tokens(CONTEXT)
    limits = {"DRAM": copy_rate, "Disk": lambda size: read_rate(size, folder)}
    for name, limit in limits.items():
        curve = profiler._transfer_curve(context, from_disk=name == "Disk")
        size = int(curve.sizes[-1])
        ours, most = size / curve.times_ms[-1] * 1e3, limit(size)
        rows.append([name, size >> 20, ours / 1e9, most / 1e9, f"{ours / most:.0%}"])
    table(["From", "MiB", "Coda, GB/s", "Limit, GB/s", "Share"], rows)
    ratios = write_through_cost(profiler, engine)
    print(
        f"Write-through: decode takes {median(ratios):.3f} times as long "
        f"({min(ratios):.3f} to {max(ratios):.3f})."
    )
    engine.engine_core.shutdown()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, shared_memory.engine_id() as name:
        main(Path(scratch), name)

"""A CPU's ceilings, by loops that do nothing else. torch's `sum` and `mm` can fall well short."""

import functools

import numba
import numpy as np
import torch

from coda.kernels.cpu.native import run_on_threads
from coda.kernels.cpu.simd import FLOAT32, LANES, MAX_ROWS, fetch_add, floats, longs, matmul

CHUNK = 1 << 18  # floats
DEPTH, PRODUCTS, JOBS = 128, 1000, 128


@numba.cfunc("void(int64)", fastmath=True)
def _read(address):
    """Arguments: next job, jobs, data, where to leave the sum, streams (1 or 4)."""
    arguments = longs(address)
    while True:
        job = fetch_add(address)
        if job >= arguments[1]:
            return
        data, total = floats(arguments[2] + 4 * CHUNK * job), np.float32(0)
        if arguments[4] == 1:
            for i in range(CHUNK):
                total += data[i]
        else:
            for i in range(CHUNK // 4):
                total += (
                    data[i] + data[i + CHUNK // 4] + data[i + CHUNK // 2] + data[i + 3 * CHUNK // 4]
                )
        floats(arguments[3])[0] = total


@numba.cfunc("void(int64)")
def _multiply(address):
    """Arguments: next job, jobs, inputs, outputs. All operands stay in the L1 cache."""
    arguments = longs(address)
    while True:
        job = fetch_add(address)
        if job >= arguments[1]:
            return
        a, c = arguments[2], arguments[3] + 4096 * job
        for _ in range(PRODUCTS):
            operands = (c, 4 * LANES, a, 4 * DEPTH, a, 0)
            matmul(FLOAT32, True, (MAX_ROWS, 1, DEPTH), operands, ((a, a, a, a), 0, 0))


def cpu_probes(words):
    inputs, outputs = torch.randn(DEPTH * LANES), torch.zeros(1024 * JOBS)

    def launch(function, jobs, data, streams=0):
        arguments = np.array([0, jobs, data.data_ptr(), outputs.data_ptr(), streams])
        run_on_threads(function, arguments.ctypes.data, torch.get_num_threads())

    chunks = len(words) // CHUNK
    return {
        **{
            f"read {n} streams": (
                functools.partial(launch, _read, chunks, words, n),
                4 * CHUNK * chunks,
            )
            for n in (1, 4)
        },
        "multiply in registers": (
            functools.partial(launch, _multiply, JOBS, inputs),
            2 * MAX_ROWS * LANES * DEPTH * PRODUCTS * JOBS,
        ),
    }

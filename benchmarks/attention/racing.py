"""Checking a launch against float64, and timing launches side by side."""

import time

import numpy as np
import torch

TOLERANCE = {torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 3e-2}


def check(name, launch, batch):
    batch.out.fill_(torch.nan)
    launch()
    expected = batch.expected
    error = ((batch.out.double() - expected).abs().max() / expected.abs().max()).item()
    if not error <= TOLERANCE[batch.out.dtype]:
        raise SystemExit(f"{name} differs from the float64 reference by {error:.2g} of its range.")


def race(launches, device, rounds):
    """Each launch's seconds in each round. They take turns, so that drift falls on all alike."""
    timers = {name: timer(launch, device) for name, launch in launches.items()}
    times = {name: [] for name in timers}
    rng = np.random.default_rng(0)
    for _ in range(rounds):
        for name in rng.permutation(list(timers)):
            times[name].append(timers[name]())
    return {name: np.array(seconds) for name, seconds in times.items()}


def ratio(times, others):
    return float(np.median(times / others))


def duel(launches, first, second, device, rounds):
    """The ratio of two launches' times. Back to back and often, it resolves a percent or two."""
    times = race({name: launches[name] for name in (first, second)}, device, 4 * rounds)
    return ratio(times[first], times[second])


def timer(launch, device):
    """A function that runs `launch` and returns its seconds.

    On a GPU it replays a CUDA graph, so the caller must keep `launch`, which holds the tensors.
    """
    if device.type != "cuda":

        def on_cpu():
            start = time.perf_counter()
            launch()
            return time.perf_counter() - start

        return on_cpu

    launch()
    graph, repeats = torch.cuda.CUDAGraph(), 4
    with torch.cuda.graph(graph):
        for _ in range(repeats):
            launch()
    graph.replay()

    def on_gpu():
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1e3 / repeats

    return on_gpu


def roofline(pool, lengths, query_len, probes, times):
    """In each round: the least time that the machine allows, its bandwidth, and its FLOP/s.

    A shared machine's ceilings move by the second, so each round is held to its own: those of its
    fastest probe of each kind.
    """
    bandwidth, flops = (
        np.max([work / times[name] for name, (_, work) in probes.items() if kind in name], axis=0)
        for kind in ("read", "multiply")
    )
    tokens, geometry = int(lengths.sum()), pool.geometry
    operations = 4 * tokens * query_len * geometry.num_heads * geometry.head_size
    return np.maximum(tokens * pool.token_bytes / bandwidth, operations / flops), bandwidth, flops

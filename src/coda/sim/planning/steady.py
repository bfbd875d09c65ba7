"""Short simulations that begin in the steady state.

Contexts grow for an hour or so, so a run that starts every session afresh must be long, or it
flatters. Here each agent is instead put at a random moment of the trace. Its context is computed
first, one agent after another, and then all of them go on from their moments at once.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import chain

import numpy as np

from coda.bench.metrics import Result, Spread
from coda.bench.workload import MAX_SECONDS, Agent, Step
from coda.sim import batch
from coda.sim.batch import Case
from coda.sim.capacity import interactive
from coda.sim.planning.traffic import Forecast, Traffic
from coda.traces.model import Session

NUM_ROUNDS = 250
"""About this many are measured, unless so many agents work at once that it takes more."""
CHUNKS_PER_CONTEXT = 40
"""The tiers' chunks are made so large that the mean context has about this many."""
_PREFILL_MARGIN = 1.15


def simulate_steady(traffic: Traffic, sessions: Sequence[Session], case: Case) -> Result:
    """As `batch.simulate`, but it chooses the warm-up and the window, and `task_s` covers every
    task of the trace. `traffic` is that of `sessions` under the case's load.
    """
    count = case.load.agents or 1
    forecast = Forecast.of(traffic, case)
    round_s = forecast.mean_round_s(count)
    starts, resume_s = _starts(traffic, case, round_s)
    duration_s = max(NUM_ROUNDS * (round_s + forecast.gap_s) / count, 2 * round_s)
    window = (round(min(s, MAX_SECONDS), 1) for s in (resume_s + 1.25 * round_s, duration_s + 0.1))
    case = replace(case, load=replace(case.load, warmup_s=next(window), duration_s=next(window)))

    simulation = batch.simulation(sessions, _coarsened(traffic, case))
    agents = simulation.workload.agents()
    for i, (start_s, steps) in enumerate(starts):
        first = replace(next(agents[i].replays), steps=steps)
        agents[i] = Agent(start_s, chain([first], agents[i].replays))
    agents[count:] = (replace(background, start_s=resume_s) for background in agents[count:])
    result = interactive(batch.described(simulation.run(case.slo, agents), case))

    seen = [
        (r.step.prompt_tokens, r.record.new_tokens, r.record.output_tokens, end_s - r.record.sent_s)
        for r in simulation.rounds
        if r.agent < count and r.record.in_window and r.record.sent_s >= resume_s
        for end_s in [r.record.ended_s or case.load.end_s]
    ]
    classes = {name: replace(r, task_s=Spread(), task_log=[]) for name, r in result.classes.items()}
    return replace(result, task_s=task_times(traffic, seen), task_log=[], classes=classes)


def _coarsened(traffic: Traffic, case: Case) -> Case:
    """A small DRAM keeps as many chunks as a context. Recurrent models' blocks are large enough."""
    if case.setup.layout and case.setup.layout.is_recurrent:
        return case
    sizes = case.setup.capacity
    blocks = min(traffic.prompt.mean() / sizes.block_size, sizes.dram_bytes / sizes.block_bytes)
    count = max(1, int(blocks / CHUNKS_PER_CONTEXT))
    return replace(case, setup=replace(case.setup, blocks_per_chunk=count))


def _starts(
    traffic: Traffic, case: Case, round_s: float
) -> tuple[list[tuple[float, list[Step]]], float]:
    """When each agent starts and its first session's steps; and when all contexts are ready."""
    count, rng = case.load.agents or 1, np.random.default_rng(case.load.seed)
    service_s = round_s * traffic.output / traffic.output.mean()
    cycle_s = traffic.gap_before_s + service_s
    # Evenly spaced moments along the rounds sorted by context, so that few agents stand for all.
    order = np.argsort(traffic.prompt, kind="stable")
    ends_s = np.cumsum(cycle_s[order])
    moments_s = (np.arange(count) + rng.uniform(0.25, 0.75, count)) / count * ends_s[-1]
    picks = order[np.searchsorted(ends_s, moments_s)]
    # Until the picked round is sent. If that is negative, it is being answered.
    waits_s = traffic.gap_before_s[picks] - rng.random(count) * cycle_s[picks]

    held = np.maximum(1, traffic.prompt - traffic.new)[picks].astype(int)
    prefill = case.setup.state.prefill
    ready_s = np.array([_PREFILL_MARGIN * prefill.with_context(n, 0) / 1e3 for n in held.tolist()])
    # Those that go on soonest are computed last, so that the GPU still holds them.
    turns = np.argsort(-waits_s, kind="stable")
    turn_ends_s = np.cumsum(ready_s[turns]) / case.num_workers
    resume_s = float(turn_ends_s[-1] + ready_s.max())

    starts = []
    for i, end_s in zip(turns.tolist(), turn_ends_s.tolist(), strict=True):
        script, index = traffic.places[picks[i]]
        step, wait_s = script[index], float(waits_s[i])
        if wait_s < 0:
            left = round(step.output_tokens * (1 + wait_s / service_s[picks[i]]))
            step, wait_s = replace(step, output_tokens=max(1, left)), rng.uniform(0, round_s / 4)
        start_s = max(0.0, end_s - float(ready_s[i]) / case.num_workers)
        gap_s = max(0.0, resume_s + wait_s - start_s - float(ready_s[i]))
        context = Step(int(held[i]), 1, False, None, gap_s, task=-1)
        starts.append((start_s, [context, step, *script[index + 1 :]]))
    return starts, resume_s


def task_times(traffic: Traffic, seen: Sequence[tuple[int, int, int, float]]) -> Spread:
    """The times of all the trace's tasks, from some rounds' prompt, new and output tokens and time.

    A slow task outlasts a short run. So a round's time is fitted to its sizes, and added up.
    """
    from scipy.optimize import nnls

    def features(prompt: np.ndarray, new: np.ndarray, output: np.ndarray) -> np.ndarray:
        return np.stack([np.ones(len(prompt)), prompt, new, output, output * prompt], axis=1)

    if not seen:
        return Spread()
    prompt, new, output, times_s = np.array(seen, float).T
    known = features(prompt, new, output)
    scale = np.maximum(known.mean(axis=0), 1e-9)
    weights = nnls(known / scale, times_s)[0] / scale
    weights *= times_s.sum() / max((known @ weights).sum(), 1e-9)  # Every wait stays counted.
    rounds_s = features(traffic.prompt, traffic.new, traffic.output) @ weights
    return Spread.of(np.bincount(traffic.task, rounds_s).tolist())

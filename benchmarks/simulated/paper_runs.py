"""Simulations with the probes that `paper.py` needs. No probe changes a decision but the oracle."""

import math
from collections import defaultdict
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from statistics import fmean
from unittest import mock

import numpy as np

from coda.bench.metrics import Result
from coda.costs.decode import variation
from coda.policy.admission import FewestBlocks, Prefix, StateCost, TieredAging
from coda.policy.routing import Decision, Reason
from coda.sim.front_end import FrontEndCosts

MARK_S = 600


@dataclass
class Decisions:
    result: Result
    routed: list[Decision]
    """In the window, without their workers."""
    num_admissions_changed: int
    """Requests that were chosen while CacheWise would have chosen another."""


def unprobed(sessions, case):
    from coda.sim.run import Simulation

    free = FrontEndCosts(0, 0, 0)  # The steps of the paper's setups were fitted without it.
    return Simulation(
        sessions, case.load, case.setup, case.policy, case.num_workers, front_end=free
    )


def decisions(sessions, case):
    simulation, changed = unprobed(sessions, case), set()

    def compared(policy, feasible, choose=TieredAging.choose):
        choice = choose(policy, feasible)
        is_measured = simulation.clock.now_ms >= case.load.warmup_s * 1e3
        if is_measured and choice != FewestBlocks().choose(feasible):
            changed.add(choice.request_id)
        return choice

    with mock.patch.object(TieredAging, "choose", compared):
        result = simulation.run(case.slo)
    measured = (r for r in simulation.rounds if r.record.sent_s >= case.load.warmup_s)
    return Decisions(result, [replace(r.decision, worker=None) for r in measured], len(changed))


class _Oracle:
    """In the predictor's place. A round's "tool" is the idle time that will really follow it."""

    def remaining_ms(self, tools, elapsed_ms):
        return float(tools[0]) - elapsed_ms


def _foretold(replay):
    gaps_ms = [step.gap_s * 1e3 for step in replay.steps[:-1]] + [math.inf]
    steps = [replace(s, tools=(str(ms),)) for s, ms in zip(replay.steps, gaps_ms, strict=True)]
    return replace(replay, steps=steps)


def with_oracle(sessions, case):
    with mock.patch("coda.engine.kv.sessions.IdlePredictor", _Oracle):
        simulation = unprobed(sessions, case)
    agents = [replace(a, replays=map(_foretold, a.replays)) for a in simulation.workload.agents()]
    simulation.workload.agents = lambda: agents
    return simulation.run(case.slo)


@dataclass
class Character:
    startup_s: dict[str, list[float]]
    """Of each resumed request, by the slowest path that part of its prefix took."""
    turnover: dict[str, list[float]]
    """By tier: the share of its sessions that had left at the next mark."""
    length_ratio: dict[str, float]
    variation: dict[str, float]
    pure_decode_share: float
    median_slowdown: float
    open_share: float
    """Of routing decisions, those that affinity did not settle."""


def character(sessions, case):
    simulation, load, decode = unprobed(sessions, case), case.load, case.setup.decode
    batches, times_ms, marks = [], defaultdict(float), []

    def timed(step_ms, decoding, prefills=(), drafts=()):
        time_ms = step_ms(decoding, prefills, drafts)
        if simulation.clock.now_ms >= load.warmup_s * 1e3:
            times_ms[not prefills] += time_ms
            if len(decoding) > 1 and not prefills:
                slowdown = time_ms / (decode.rows(len(decoding)) + decode.balanced_ms(decoding))
                batches.append((max(decoding) / min(decoding), variation(decoding), slowdown - 1))
        return time_ms

    for timer in (worker.engine.timer for worker in simulation.workers):
        timer.step_ms = partial(timed, timer.step_ms)
    for mark_s in np.arange(load.warmup_s, load.end_s + 1, MARK_S):
        simulation.clock.at(mark_s * 1e3, lambda: marks.append(_residents(simulation)))
    simulation.run(case.slo)

    def quantiles(values):
        return {"p50": np.median(values), "p95": np.quantile(values, 0.95)}

    ratios, variations, slowdowns = np.array(batches).T
    measured = [r for r in simulation.rounds if r.record.sent_s >= load.warmup_s]
    return Character(
        startup_s=_startup_s(measured, case.setup),
        turnover={
            tier: [len(a[tier] - b[tier]) / len(a[tier]) for a, b in pairwise(marks) if a[tier]]
            for tier in ("gpu", "dram", "disk")
        },
        length_ratio=quantiles(ratios) | {"4x": np.mean(ratios >= 4)},
        variation=quantiles(variations),
        pure_decode_share=times_ms[True] / sum(times_ms.values()),
        median_slowdown=np.median(slowdowns),
        open_share=fmean(r.decision.reason is not Reason.AFFINITY for r in measured),
    )


def _residents(simulation):
    """The sessions of which each tier holds the first block that is not the system prompt's."""
    residents = defaultdict(set)
    for scheduler in (worker.engine.scheduler for worker in simulation.workers):
        own = simulation.workload.system_tokens // scheduler.block_size
        cached = scheduler.kv_cache_manager.block_pool.cached_block_hash_to_block
        for name, session in scheduler.coda.sessions.named():
            for key in scheduler.coda.tiers.keys(session.block_hashes[own : own + 1]):
                for tier, holds in (
                    ("gpu", cached.get_one_block(key) is not None),
                    ("dram", key in scheduler.coda.tiers.dram.chunks),
                    ("disk", key in scheduler.coda.tiers.disk.store),
                ):
                    if holds:
                        residents[tier].add(name)
    return residents


def _startup_s(rounds, setup):
    cost = StateCost(setup.state, setup.capacity.kv_bytes_per_token, with_context=True)
    by_path = {path: [] for path in ("gpu", "dram", "disk", "recompute")}
    for round_ in rounds:
        record, prefix = round_.record, Prefix(**round_.hit_tokens)
        reusable = record.prompt_tokens - record.new_tokens
        if reusable and record.first_token_s is not None:
            is_lost = sum(prefix) < reusable - 2 * setup.capacity.block_size
            path = "disk" if prefix.disk else "dram" if prefix.dram else "gpu"
            by_path["recompute" if is_lost else path].append(
                cost(record.prompt_tokens, prefix) / 1e3
            )
    return by_path

"""A workload's rounds as arrays, and a closed-form forecast of a worker under them.

The forecast is never reported. It chooses which simulations to run, and for how long.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from coda.bench.workload import Step, Workload
from coda.engine.virtual.steps import StepTimer
from coda.settings import Speculation
from coda.sim.batch import Case

DRAFTS, TOKENS_PER_STEP = 3, 2.2
"""What speculation is forecast to verify, and to gain, in a request's step."""
SLACK = 0.7
"""Nine requests in ten meet a limit on time while the mean is about this share of it."""
_SAMPLE = 200


class Traffic:
    """Each array has one entry for each round, session after session."""

    def __init__(self, workload: Workload) -> None:
        self.scripts = workload.scripts
        self.places = [(script, i) for script in self.scripts for i in range(len(script))]
        steps = [script[i] for script, i in self.places]
        self.prompt = np.array([step.prompt_tokens for step in steps], float)
        self.output = np.array([step.output_tokens for step in steps], float)
        self.new = np.array([_new_tokens(*place, workload.system_tokens) for place in self.places])
        """The part of each prompt that no earlier round holds."""
        self.gap_before_s = np.array([script[i - 1].gap_s if i else 0 for script, i in self.places])
        self.task = np.cumsum([0, *(step.ends_task for step in steps[:-1])])
        """The number of each round's task, across all sessions."""

    @property
    def num_tasks(self) -> int:
        return int(self.task[-1]) + 1


def _new_tokens(script: Sequence[Step], index: int, system_tokens: int) -> int:
    step, before = script[index], script[index - 1]
    is_fresh = index == 0 or step.after_compaction
    held = system_tokens if is_fresh else before.prompt_tokens + before.output_tokens
    return max(1, step.prompt_tokens - held)


@dataclass(frozen=True, slots=True)
class Forecast:
    """By mean-value analysis. Each array has one entry for each number of requests that decode."""

    agents: np.ndarray
    """On all the case's workers together."""
    round_s: np.ndarray
    token_s: np.ndarray
    gap_s: float
    patience_s: float
    """The mean time to a first token that the SLO allows."""
    context_bytes: float
    """The mean KV of a session."""

    @classmethod
    def of(cls, traffic: Traffic, case: Case) -> "Forecast":
        setup, timer = case.setup, StepTimer(case.setup, case.policy)
        speculates = case.policy.speculation is not Speculation.OFF
        gain = TOKENS_PER_STEP if speculates else 1
        output, gap_s = traffic.output.mean(), float(traffic.gap_before_s.mean())
        context = int(np.average(traffic.prompt, weights=traffic.output))
        every = len(traffic.new) // _SAMPLE + 1
        sample = zip(traffic.new[::every], traffic.prompt[::every], strict=True)
        prefill_s = np.mean([setup.state.prefill.with_context(n, p - n) for n, p in sample]) / 1e3

        token_bytes, request_bytes = float(setup.capacity.kv_bytes_per_token), 0
        if setup.layout:
            token_bytes, request_bytes = setup.layout.token_bytes, setup.layout.request_bytes
        context_bytes = context * token_bytes + request_bytes
        most = min(max(1, setup.capacity.gpu_bytes / context_bytes), setup.capacity.max_num_seqs)
        rows = np.unique(np.geomspace(1, most, 24).astype(int))
        steps_ms = [timer.step_ms([context] * n, (), [DRAFTS] * n * speculates) for n in rows]
        busy_s = prefill_s + output / gain * np.array(steps_ms) / 1e3 / rows  # For each round.
        round_s = rows * busy_s
        return cls(
            agents=case.num_workers * (round_s + gap_s) / busy_s,
            round_s=round_s,
            token_s=round_s / output,
            gap_s=gap_s,
            patience_s=case.slo.ttft_ms(context) / 1e3,
            context_bytes=context_bytes,
        )

    def agents_at(self, tokens_per_s: float, *, may_queue: bool = False) -> float:
        """The most agents at which nine requests in ten get their tokens at this rate."""
        limit_s = SLACK / tokens_per_s
        agents = float(np.interp(limit_s, self.token_s, self.agents, left=1))
        if may_queue and limit_s > self.token_s[-1]:  # Memory is full, and more requests can wait.
            agents *= 1 + (1 - SLACK) * self.patience_s / (self.round_s[-1] + self.gap_s)
        return agents

    def mean_round_s(self, agents: int) -> float:
        if agents <= self.agents[-1]:
            return float(np.interp(agents, self.agents, self.round_s))
        return float(agents / self.agents[-1] * (self.round_s[-1] + self.gap_s) - self.gap_s)

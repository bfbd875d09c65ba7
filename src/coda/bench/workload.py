"""Decides which requests are sent when. The live or simulated driver has the clock and the I/O."""

import hashlib
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from coda.errors import UserError
from coda.traces.model import SYSTEM_PREFIX_TOKENS, Round, Session, task_numbers
from coda.wire import BACKGROUND, INTERACTIVE

MAX_AGENTS = 10_000
MAX_RATE = 10_000
MAX_SCALE = 100
MAX_SECONDS = 7 * 86_400
MAX_CONTEXT_TOKENS = 2**24
MAX_SESSIONS = 200_000
"""How many sessions a run with `--rate` may start."""
_FIRST_BACKGROUND_REPLAY = 2**30


@dataclass(frozen=True, slots=True, kw_only=True)
class Load:
    """How a trace is replayed. Exactly one of `agents` and `rate` is set."""

    agents: int | None = None
    rate: float | None = None
    background_agents: int = 0
    """They come on top of the others, whose sessions they leave as they are."""
    seed: int = 0
    scale: float = 1.0
    output_scale: float = 1.0
    max_gap_s: float | None = None
    max_context: int | None = None
    tokens_per_step: float | None = None
    """How well suffix drafts do on the output, in a simulation. None: as on the recorded agents."""
    warmup_s: float = 0.0
    duration_s: float = 60.0

    def __post_init__(self) -> None:
        if (self.agents is None) == (self.rate is None):
            raise UserError("Give either --agents or --rate, not both.")
        check_range("--agents", self.agents, MAX_AGENTS)
        check_range("--rate", self.rate, MAX_RATE)
        check_range("--background-agents", self.background_agents, MAX_AGENTS, zero=True)
        check_range("--seed", self.seed, math.inf, zero=True)
        check_range("--scale", self.scale, MAX_SCALE)
        check_range("--output-scale", self.output_scale, MAX_SCALE)
        check_range("--max-gap", self.max_gap_s, MAX_SECONDS, zero=True)
        check_range("--max-context", self.max_context, MAX_CONTEXT_TOKENS)
        check_range("--warmup", self.warmup_s, MAX_SECONDS, zero=True)
        check_range("--duration", self.duration_s, MAX_SECONDS)

    @property
    def end_s(self) -> float:
        return self.warmup_s + self.duration_s


def check_range(flag: str, value: float | None, most: float, *, zero: bool = False) -> None:
    if value is None or 0 < value <= most or (zero and value == 0):
        return
    limit = f" and at most {most:,}" if most < math.inf else ""
    raise UserError(f"{flag} must be {'0 or more' if zero else 'above 0'}{limit}, not {value}.")


@dataclass(frozen=True, slots=True)
class Step:
    """One round of a trace, with its lengths scaled and its gap capped as the load says."""

    prompt_tokens: int
    output_tokens: int
    after_compaction: bool
    tools: tuple[str, ...] | None
    gap_s: float
    """The pause after the response."""
    task: int = 0
    """Which of the session's tasks it belongs to."""
    ends_task: bool = True
    service_class: str = INTERACTIVE


@dataclass(frozen=True, slots=True)
class Replay:
    """One pass through a session. Its number, unique in the run, sets its prompts apart."""

    number: int
    steps: Sequence[Step]


@dataclass(frozen=True, slots=True)
class Agent:
    """One simulated user. From `start_s` on it sends each step after the previous step's gap."""

    start_s: float
    replays: Iterator[Replay]


class Workload:
    """A trace under a load. The same seed gives each agent the same sessions on any server."""

    def __init__(self, sessions: Sequence[Session], load: Load) -> None:
        self.load = load
        self.system_tokens = round(SYSTEM_PREFIX_TOKENS * load.scale)
        self.scripts = [steps for session in sessions if (steps := _script(session, load))]
        self.num_rounds = sum(map(len, self.scripts))
        self.num_left_out = sum(map(len, sessions)) - self.num_rounds
        if not self.scripts:
            raise UserError(
                f"No round fits in a context of {load.max_context or MAX_CONTEXT_TOKENS:,} tokens. "
                f"Shrink them with {fitting_flags(sessions, load)}."
            )
        kept_tokens = sum(s.prompt_tokens + s.output_tokens for x in self.scripts for s in x)
        all_tokens = sum(sum(_scaled(r, load)) for session in sessions for r in session)
        self.token_share_left_out = 1 - kept_tokens / all_tokens
        self.knows_tasks = any(r.tools is not None or r.trigger for s in sessions for r in s)
        self._orders: dict[int, np.ndarray] = {}

    @cached_property
    def id(self) -> str:
        """Equal for two workloads that give each interactive agent the same rounds and gaps."""
        load = self.load
        drawn = [
            load.seed % 2**53,
            load.agents or 0,
            load.rate or 0,
            load.end_s if load.rate else 0,
        ]
        digest = hashlib.sha256(np.array(drawn, float).tobytes())
        for steps in self.scripts:
            rows = [(s.prompt_tokens, s.output_tokens, s.gap_s, s.task) for s in steps]
            digest.update(np.array(rows, float).tobytes())
        return digest.hexdigest()[:16]

    def agents(self) -> list[Agent]:
        """The interactive agents in the order in which they start, then the background ones."""
        load = self.load
        people = self._arrivals(load.rate) if load.rate else self._busy(load.agents or 0, 0)
        return people + self._busy(load.background_agents, _FIRST_BACKGROUND_REPLAY)

    def _busy(self, count: int, first_replay: int) -> list[Agent]:
        """Agents that each replay one session after another."""
        numbers = (itertools.count(first_replay + i, count) for i in range(count))
        return [Agent(0.0, map(self._draw, each)) for each in numbers]

    def _draw(self, number: int) -> Replay:
        """Pick from shuffled orders, so that no session repeats before all have been played."""
        cycle, position = divmod(number, len(self.scripts))
        if cycle not in self._orders:
            rng = np.random.default_rng([self.load.seed, 0, cycle])
            self._orders[cycle] = rng.permutation(len(self.scripts))
        steps = self.scripts[self._orders[cycle][position]]
        if number >= _FIRST_BACKGROUND_REPLAY:
            steps = [replace(step, service_class=BACKGROUND) for step in steps]
        return Replay(number, steps)

    def _arrivals(self, rate: float) -> list[Agent]:
        """Poisson arrivals that have been going on since long before the run.

        Sessions last for hours, so a run that began empty would offer far less than `rate`.
        """
        rng = np.random.default_rng([self.load.seed, 1])
        sessions_per_s = rate * len(self.scripts) / self.num_rounds
        idle_s = sum(step.gap_s for steps in self.scripts for step in steps) / len(self.scripts)
        if sessions_per_s * (self.load.end_s + idle_s) > MAX_SESSIONS:
            raise UserError(
                f"This load would start over {MAX_SESSIONS:,} sessions. "
                "Lower --rate, --duration or --max-gap."
            )
        count = rng.poisson(sessions_per_s * self.load.end_s)
        starts = np.sort(rng.uniform(0, self.load.end_s, count)).tolist()
        arrivals = [(start_s, self._draw(i).steps) for i, start_s in enumerate(starts)]
        for steps in self.scripts:
            gap_ends_s = np.cumsum([step.gap_s for step in steps])
            count = rng.poisson(sessions_per_s / len(self.scripts) * gap_ends_s[-1])
            for age_s in rng.uniform(0, gap_ends_s[-1], count):
                last_played = int(np.searchsorted(gap_ends_s, age_s))
                arrivals.append((float(gap_ends_s[last_played] - age_s), steps[last_played + 1 :]))
        arrivals.sort(key=lambda arrival: arrival[0])
        return [
            Agent(start_s, iter([Replay(number, steps)]))
            for number, (start_s, steps) in enumerate(arrivals)
            if start_s < self.load.end_s and steps
        ]


def _script(session: Session, load: Load) -> list[Step]:
    steps: list[Step] = []
    compacted = False
    max_gap_s = math.inf if load.max_gap_s is None else load.max_gap_s
    for round_, task in zip(session, task_numbers(session), strict=True):
        compacted |= round_.after_compaction  # It carries over if this round is left out.
        prompt_tokens, output_tokens = _scaled(round_, load)
        if prompt_tokens + output_tokens > (load.max_context or MAX_CONTEXT_TOKENS):
            continue
        gap_s = 0.0 if round_ is session[-1] else min((round_.gap_ms or 0) / 1000, max_gap_s)
        tools = round_.tool_names
        steps.append(Step(prompt_tokens, output_tokens, compacted, tools, gap_s, task, False))
        compacted = False
    for index in {step.task: index for index, step in enumerate(steps)}.values():
        steps[index] = replace(steps[index], ends_task=True)
    return steps


def _scaled(round_: Round, load: Load) -> tuple[int, int]:
    """The lengths of a round's prompt and output in this load."""
    return (
        max(1, round(round_.input_tokens * load.scale)),
        max(1, round(round_.output_tokens * load.output_scale)),
    )


def fitting_flags(sessions: Sequence[Session], load: Load) -> str:
    """The scales at which about nine rounds in ten fit the load's context."""
    lengths = [r.input_tokens + r.output_tokens for session in sessions for r in session]
    scale = 0.9 * (load.max_context or MAX_CONTEXT_TOKENS) / np.quantile(lengths, 0.9)
    return f"--scale {scale:.2g} --output-scale {min(scale, load.output_scale):.2g}"

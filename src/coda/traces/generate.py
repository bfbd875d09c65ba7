"""A seeded workload with the distributions of real sessions."""

from bisect import bisect
from collections.abc import Iterator
from importlib import resources

import msgspec
import numpy as np

from coda.errors import UserError
from coda.traces.model import Round, Session, ToolCall

DEFAULT_SESSIONS = 400
MAX_SESSIONS = 20_000
SHAPE_FILE = "shape.json"
_TAIL = [1 - 0.7**power for power in range(5, 20)]
LEVELS = (0, 0.002, 0.01, 0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, *_TAIL, 1)
"""Where each distribution's quantiles are taken: densest in the tail, which carries the mean."""
PHASE_STARTS = (4, 16, 64)
"""The rounds at which a new phase begins. A context grows fastest in a session's first phase."""

Quantiles = list[float]


class Action(msgspec.Struct):
    """A kind of response: the tools that it calls, and what follows from them."""

    tools: list[str]
    output_tokens: Quantiles
    gap_ms: Quantiles
    next_counts: list[int]
    """How often each action came next."""


class AgentShape(msgspec.Struct):
    """The sessions of one coding agent with one size of context window."""

    num_sessions: int
    num_rounds: Quantiles
    first_input_tokens: Quantiles
    added_tokens: list[Quantiles]
    """For each phase, the tokens that a prompt adds to the previous prompt and output."""
    context_limits: Quantiles
    """The context length at which a session is compacted."""
    compacted_tokens: Quantiles
    first_counts: list[int]
    actions: list[Action]


class Shape(msgspec.Struct):
    credit: str
    agents: list[AgentShape]


def generate(num_sessions: int = DEFAULT_SESSIONS, seed: int = 0) -> list[Session]:
    if not 0 < num_sessions <= MAX_SESSIONS or seed < 0:
        raise UserError(f"--sessions must be from 1 to {MAX_SESSIONS:,}, and --seed 0 or more.")
    data = resources.files(__package__).joinpath(SHAPE_FILE).read_bytes()
    agents = msgspec.json.decode(data, type=Shape).agents
    rng = np.random.default_rng(seed)
    weights = np.array([agent.num_sessions for agent in agents])
    bounds = np.rint(weights.cumsum() / weights.sum() * num_sessions).astype(int)
    sessions = [
        _session(agent, levels, rng)
        for agent, count in zip(agents, np.diff(bounds, prepend=0), strict=True)
        for levels in _spread_levels(count, rng)
    ]
    return [sessions[index] for index in rng.permutation(num_sessions)]


def _spread_levels(count: int, rng: np.random.Generator) -> Iterator[tuple[float, ...]]:
    """Sample by Latin hypercube, so that every seed gets its share of the rare long sessions."""
    columns = ((rng.permutation(count) + rng.random(count)) / count for _ in range(3))
    return zip(*columns, strict=True)


def _at(quantiles: Quantiles, level: float) -> int:
    """The value at a quantile `level`, interpolated on a log scale to suit long tails."""
    index = bisect(LEVELS, level) - 1
    low, high = quantiles[index : index + 2]
    fraction = (level - LEVELS[index]) / (LEVELS[index + 1] - LEVELS[index])
    return round(low * (high / low) ** fraction if low > 0 else low + (high - low) * fraction)


def _pick(counts: list[int], level: float) -> int:
    left = level * sum(counts)
    return next(index for index, count in enumerate(counts) if (left := left - count) < 0)


def _session(agent: AgentShape, levels: tuple[float, ...], rng: np.random.Generator) -> Session:
    num_rounds, input_tokens, context_limit = map(
        _at, (agent.num_rounds, agent.first_input_tokens, agent.context_limits), levels
    )
    session = []
    counts = agent.first_counts
    is_compacted = False
    for index, (kind, output, gap, growth) in enumerate(rng.random((num_rounds, 4)).tolist()):
        action = agent.actions[_pick(counts, kind)]
        counts = action.next_counts
        output_tokens, gap_ms = _at(action.output_tokens, output), _at(action.gap_ms, gap)
        tools = tuple(ToolCall(name, gap_ms) for name in action.tools)
        session.append(Round(input_tokens, output_tokens, tools, gap_ms, is_compacted))
        added_tokens = _at(agent.added_tokens[bisect(PHASE_STARTS, index)], growth)
        input_tokens = max(input_tokens + output_tokens + added_tokens, input_tokens // 2)
        is_compacted = input_tokens > context_limit
        if is_compacted:
            input_tokens = _at(agent.compacted_tokens, growth)
    session[-1].gap_ms = None
    return session

"""What a trace asks of a server: context growth, tool times and reuse."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from coda.traces.model import Session, reusable_tokens, task_numbers
from coda.traces.team import Team, describe_team

STATS_VERSION = 1
MAX_TOOLS_LISTED = 15


@dataclass(frozen=True, slots=True)
class Distribution:
    count: int
    mean: float | None = None
    p50: float | None = None
    p90: float | None = None
    p95: float | None = None
    p99: float | None = None
    max: float | None = None

    @classmethod
    def of(cls, values: Sequence[float]) -> "Distribution":
        if not values:
            return cls(0)
        quantiles = np.quantile(values, [0.5, 0.9, 0.95, 0.99, 1]).tolist()
        return cls(len(values), float(np.mean(values)), *quantiles)


@dataclass(frozen=True, slots=True, kw_only=True)
class Stats:
    """docs/traces.md defines each key."""

    version: int = STATS_VERSION
    sessions: int
    rounds: int
    tasks: int
    input_tokens: int
    output_tokens: int
    tool_calls: int
    compactions: int
    reuse: float | None
    tool_follow_ups: float | None
    tool_follow_up_reuse: float | None
    team: Team | None
    distributions: dict[str, Distribution]
    tool_s: dict[str, Distribution]


def samples(sessions: Sequence[Session]) -> dict[str, list[float]]:
    """The values behind each distribution."""
    rounds = [round_ for session in sessions for round_ in session]
    return {
        "rounds_per_session": [len(session) for session in sessions],
        "input_tokens": [round_.input_tokens for round_ in rounds],
        "output_tokens": [round_.output_tokens for round_ in rounds],
        "context_growth": [
            max(round_.input_tokens for round_ in session) / session[0].input_tokens
            for session in sessions
            if session[0].input_tokens
        ],
        "gap_s": [round_.gap_ms / 1000 for round_ in rounds if round_.gap_ms is not None],
        "tool_s": [c.ms / 1000 for r in rounds for c in r.tools or () if c.ms is not None],
    }


def describe(sessions: Sequence[Session]) -> Stats:
    rounds = [round_ for session in sessions for round_ in session]
    input_tokens = sum(round_.input_tokens for round_ in rounds)
    seconds_by_tool = defaultdict(list)
    for call in (call for round_ in rounds for call in round_.tools or ()):
        if call.ms is not None:
            seconds_by_tool[call.name].append(call.ms / 1000)
    most_used = sorted(seconds_by_tool, key=lambda name: (-len(seconds_by_tool[name]), name))

    reused = num_follow_ups = follow_up_tokens = follow_up_reused = 0
    for previous, current in (pair for session in sessions for pair in pairwise(session)):
        reused += (tokens := reusable_tokens(previous, current))
        if previous.tools:
            num_follow_ups += 1
            follow_up_tokens += current.input_tokens
            follow_up_reused += tokens
    names_tools = any(round_.tools is not None for round_ in rounds)
    return Stats(
        sessions=len(sessions),
        rounds=len(rounds),
        tasks=sum(len(set(task_numbers(session))) for session in sessions),
        input_tokens=input_tokens,
        output_tokens=sum(round_.output_tokens for round_ in rounds),
        tool_calls=sum(len(round_.tools or ()) for round_ in rounds),
        compactions=sum(round_.after_compaction for round_ in rounds),
        reuse=reused / input_tokens if input_tokens else None,
        tool_follow_ups=num_follow_ups / len(rounds) if names_tools else None,
        tool_follow_up_reuse=follow_up_reused / follow_up_tokens if follow_up_tokens else None,
        team=describe_team(sessions),
        distributions={name: Distribution.of(v) for name, v in samples(sessions).items()},
        tool_s={n: Distribution.of(seconds_by_tool[n]) for n in most_used[:MAX_TOOLS_LISTED]},
    )


LABELS = {
    "rounds_per_session": "Rounds per session",
    "input_tokens": "Input tokens",
    "output_tokens": "Output tokens",
    "context_growth": "Context growth (x)",
    "gap_s": "Gap (s)",
    "tool_s": "Tool time (s)",
}

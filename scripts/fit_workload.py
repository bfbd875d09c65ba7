"""Fits the shape of the generated workload: python scripts/fit_workload.py TRACE"""

import sys
from bisect import bisect
from collections import Counter
from itertools import pairwise
from pathlib import Path

import msgspec
import numpy as np

from coda.traces import generate
from coda.traces.generate import LEVELS, PHASE_STARTS, Action, AgentShape, Shape
from coda.traces.read import read_trace

CREDIT = (
    "Fitted by scripts/fit_workload.py to Claude Code and Codex sessions from the logs that Entire "
    "Inc. publishes with its MIT-licensed repositories entireio/cli, git-sync, entire-graph, "
    "skills and auth-go."
)
MIN_ROUNDS = 20
MIN_COMPACTIONS = 5
SHORT_WINDOW_TOKENS = 200_000
LONG_WINDOW_TOKENS = 1_000_000


def quantiles(values):
    return np.rint(np.quantile(list(values), LEVELS)).astype(int).tolist()


def population(session):
    """Sessions that differ in most ways: Codex, and Claude Code with or without a long window."""
    names = [name for round_ in session for name in round_.tool_names if name != "mcp"]
    if names and names[0].islower():  # Claude Code's tools begin with a capital.
        return "codex"
    is_long = max(round_.input_tokens for round_ in session) > SHORT_WINDOW_TOKENS
    return "claude-long" if is_long else "claude"


def context_limits(sessions):
    """Where sessions compact. If only a few of them do, the window is too long to be reached."""
    points = [a.input_tokens for s in sessions for a, b in pairwise(s) if b.after_compaction]
    return quantiles(points if len(points) >= MIN_COMPACTIONS else [LONG_WINDOW_TOKENS])


def fit_agent(sessions):
    rounds = [round_ for session in sessions for round_ in session]
    uses = Counter(tuple(sorted(round_.tool_names)) for round_ in rounds)
    kinds = sorted(tools for tools, count in uses.items() if count >= MIN_ROUNDS)

    def kind_of(round_):
        """A rare set of calls counts as the common one most like it, or else as none."""
        tools = Counter(round_.tool_names)
        if not tools:
            return kinds.index(())
        shared = [(tools & Counter(kind)).total() - len(kind) / 100 for kind in kinds]
        return int(np.argmax(shared)) if max(shared) > 0 else None

    def counts(indexes):
        return np.bincount(list(indexes), minlength=len(kinds)).tolist()

    # A session's last round has no gap; counting it would add pauses for a person.
    labelled = [[(k, r) for r in s[:-1] if (k := kind_of(r)) is not None] for s in sessions]
    steps = [(a, b) for session in labelled for (a, _), (b, _) in pairwise(session)]
    actions = []
    for index, tools in enumerate(kinds):
        own = [round_ for session in labelled for kind, round_ in session if kind == index]
        actions.append(
            Action(
                list(tools),
                quantiles(round_.output_tokens for round_ in own),
                quantiles(round_.gap_ms for round_ in own),
                counts(b for a, b in steps if a == index),
            )
        )
    added = [[] for _ in range(len(PHASE_STARTS) + 1)]
    for session in sessions:
        for index, (a, b) in enumerate(pairwise(session)):
            if not b.after_compaction:
                growth = b.input_tokens - a.input_tokens - a.output_tokens
                added[bisect(PHASE_STARTS, index)].append(growth)
    return AgentShape(
        num_sessions=len(sessions),
        num_rounds=quantiles(map(len, sessions)),
        first_input_tokens=quantiles(session[0].input_tokens for session in sessions),
        # The extremes are single events; stretched over a quantile's width they would add up.
        added_tokens=[quantiles(np.clip(v, *np.quantile(v, [0.002, 0.9995]))) for v in added],
        context_limits=context_limits(sessions),
        compacted_tokens=quantiles(
            [r.input_tokens for r in rounds if r.after_compaction]
            or [s[0].input_tokens for s in sessions]
        ),
        first_counts=counts(session[0][0] for session in labelled if session),
        actions=actions,
    )


def main():
    sessions = read_trace([Path(path) for path in sys.argv[1:]]).sessions
    names = sorted(set(map(population, sessions)))
    agents = [fit_agent([s for s in sessions if population(s) == name]) for name in names]
    text = msgspec.json.format(msgspec.json.encode(Shape(CREDIT, agents)), indent=0)
    text = text.replace(b'{"tools"', b'\n{"tools"').replace(b'{"num_s', b'\n{"num_s')
    Path(generate.__file__).with_name(generate.SHAPE_FILE).write_bytes(text + b"\n")


if __name__ == "__main__":
    main()

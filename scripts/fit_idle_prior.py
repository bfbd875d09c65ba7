"""Fits the idle-time prior that Coda ships: python scripts/fit_idle_prior.py TRACE"""

import sys
from collections.abc import Sequence
from pathlib import Path

from coda.policy import idle
from coda.policy.idle import NUM_BINS, PERSON, IdlePredictor, bin_of
from coda.traces.read import read_trace

MIN_ROUNDS = 5
HEADER = '''"""Rounds by tool and bin of idle time, written by scripts/fit_idle_prior.py.

Counted in {num_sessions} Claude Code and Codex sessions, from the logs that Entire Inc.
publishes with its MIT-licensed repositories entireio/cli, git-sync, entire-graph, skills
and auth-go.
"""
# ruff: noqa: E501

# fmt: off
PRIOR: dict[str, list[int]] = {{
'''


def count_idle_times(rounds: Sequence[tuple[Sequence[str], float]]) -> dict[str, list[int]]:
    """A prior from rounds of (tools, idle ms). Rounds with one tool tell which is slower."""
    counts: dict[str, list[int]] = {}
    for tools, idle_ms in rounds:
        if len(set(tools)) < 2:
            counts.setdefault(tools[0] if tools else PERSON, [0] * NUM_BINS)[bin_of(idle_ms)] += 1
    predictor = IdlePredictor(counts)
    for tools, idle_ms in rounds:
        if len(set(tools)) >= 2:
            counts.setdefault(predictor.slowest(tools), [0] * NUM_BINS)[bin_of(idle_ms)] += 1
    return counts


def main() -> None:
    sessions = read_trace([Path(path) for path in sys.argv[1:]]).sessions
    counts = count_idle_times(
        [
            (round_.tool_names, round_.gap_ms)
            for session in sessions
            for round_ in session
            if round_.tool_names is not None and round_.gap_ms is not None
        ]
    )
    rows = [
        f'    "{name}": {row},\n' for name, row in sorted(counts.items()) if sum(row) >= MIN_ROUNDS
    ]
    text = HEADER.format(num_sessions=len(sessions)) + "".join(rows) + "}\n"
    Path(idle.__file__).with_name("idle_prior.py").write_text(text)


if __name__ == "__main__":
    main()

import numpy as np
import pytest

from coda.traces.generate import generate
from coda.traces.read import read_trace
from coda.traces.stats import describe
from tests.traces.samples import SHARED, needs_shared


def test_seed_decides_the_workload():
    assert generate(5, seed=1) == generate(5, seed=1) != generate(5, seed=2)
    assert [len(generate(count)) for count in (1, 7)] == [1, 7]


def test_workload_has_both_agents_tools_pauses_for_people_and_compactions():
    rounds = [round_ for session in generate(100) for round_ in session]
    assert {("Bash",), ("exec_command",), ()} <= {round_.tool_names for round_ in rounds}
    assert any(round_.after_compaction for round_ in rounds)


@needs_shared
def test_workload_is_close_to_the_trace_that_it_was_fitted_to():
    def figures(sessions):
        stats = describe(sessions)
        gaps_ms = [min(r.gap_ms or 0, 300_000) for session in sessions for r in session]
        return [
            stats.rounds / stats.sessions,
            stats.distributions["input_tokens"].p50,
            stats.distributions["output_tokens"].mean,
            stats.distributions["context_growth"].p50,
            stats.tool_calls / stats.rounds,
            1 - stats.reuse,
            np.mean(gaps_ms),
        ]

    real = read_trace([SHARED / "agent-rounds.jsonl.gz"]).sessions
    assert figures(generate()) == pytest.approx(figures(real), rel=0.15)

import math
from itertools import islice

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from coda.bench.prompts import Context
from coda.bench.workload import Load, Step, Workload
from coda.errors import UserError
from coda.traces.model import Round

SESSIONS = [[Round(100 + i, 10, gap_ms=30_000) for _ in range(5 + i)] for i in range(30)]


def first_steps(sessions, **load):
    return next(Workload(sessions, Load(agents=1, **load)).agents()[0].replays).steps


def drawn(seed):
    agents = Workload(SESSIONS, Load(agents=3, seed=seed)).agents()
    return [(r.number, len(r.steps)) for agent in agents for r in islice(agent.replays, 10)]


def test_seed_decides_the_sessions_and_none_repeats_before_all_were_played():
    assert drawn(0) == drawn(0) != drawn(1)
    numbers, lengths = zip(*drawn(0), strict=True)
    assert (sorted(numbers), sorted(lengths)) == (list(range(30)), list(range(5, 35)))


def test_tokens_are_scaled_and_gaps_capped():
    session = [Round(1000, 100, gap_ms=9000), Round(2000, 1, gap_ms=500), Round(1, 1, gap_ms=7)]
    steps = first_steps([session], scale=0.1, output_scale=0.2, max_gap_s=2)
    assert [(s.prompt_tokens, s.output_tokens, s.gap_s) for s in steps] == [
        (100, 20, 2),
        (200, 1, 0.5),
        (1, 1, 0),
    ]


def test_compaction_outlives_a_round_that_is_left_out():
    session = [Round(90, 10), Round(95, 10, after_compaction=True), Round(96, 1)]
    assert [s.after_compaction for s in first_steps([session], max_context=100)] == [False, True]
    assert Workload([session], Load(agents=1, max_context=100)).num_left_out == 1


def test_context_too_small_for_any_round_names_a_scale_that_fits():
    with pytest.raises(UserError, match=r"--scale 0\.09 --output-scale 0\.09"):
        first_steps([[Round(900, 100)]], max_context=100)
    assert first_steps([[Round(900, 100)]], max_context=100, scale=0.09, output_scale=0.09)


@pytest.mark.parametrize("duration_s", [20, 2000])
def test_rate_is_offered_from_the_start_and_in_the_long_run(duration_s):
    num_sent = 0
    for agent in Workload(SESSIONS, Load(rate=50, duration_s=duration_s)).agents():
        now_s = agent.start_s
        for step in next(agent.replays).steps:
            num_sent += now_s < duration_s
            now_s += step.gap_s
    assert num_sent / duration_s == pytest.approx(50, rel=0.1)


@pytest.mark.parametrize(
    ("load", "named"),
    [
        ({"agents": 1, "rate": 1}, "either --agents or --rate"),
        ({"agents": 0}, "--agents"),
        ({"rate": math.nan}, "--rate"),
        ({"agents": 1, "scale": math.inf}, "--scale"),
        ({"agents": 1, "warmup_s": -1}, "--warmup"),
        ({"agents": 1, "seed": -1}, "--seed"),
        ({"rate": 10_000, "duration_s": 86_400}, "over 200,000 sessions"),
    ],
)
def test_impossible_load_names_its_flag(load, named):
    with pytest.raises(UserError, match=named):
        Workload(SESSIONS, Load(**load)).agents()


@settings(derandomize=True, deadline=None, max_examples=50)
@given(st.lists(st.tuples(st.integers(1, 80), st.integers(1, 9), st.booleans()), min_size=1))
def test_prompt_is_the_last_context_cut_or_padded(rounds):
    context = Context(20, run_id=1, replay=0)
    other = Context(20, run_id=2, replay=1)
    other.advance(Step(20, 1, False, None, 0))
    kept = system = other.tokens
    for prompt_tokens, output_tokens, after_compaction in rounds:
        kept = system if after_compaction else kept
        context.advance(Step(prompt_tokens, output_tokens, after_compaction, None, 0))
        assert len(context.tokens) == prompt_tokens
        assert context.tokens[: len(kept)] == kept[:prompt_tokens]
        context.append_output([7] * output_tokens)
        kept = context.tokens.copy()
    assert max(kept) < 128

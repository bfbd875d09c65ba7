import math
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from coda.policy.idle import MAX_LEARNED_TOOLS, IdlePredictor
from scripts.fit_idle_prior import count_idle_times

SHIPPED = IdlePredictor()


def test_person_outlasts_a_shell_command_which_outlasts_a_read():
    person, shell, read = (SHIPPED.remaining_ms(t, 0) for t in [(), ("Bash",), ("Read",)])
    assert person > 10 * shell > 100 * read


def test_edit_that_has_not_returned_for_seconds_now_waits_for_approval():
    assert SHIPPED.remaining_ms(("Edit",), 5_000) > 100 * SHIPPED.remaining_ms(("Edit",), 0)


def test_slowest_of_several_tools_decides():
    assert SHIPPED.remaining_ms(("Read", "Task", "Read"), 9) == SHIPPED.remaining_ms(("Task",), 9)


def test_unseen_tool_is_taken_for_an_ordinary_one_and_mcp_tools_for_their_kind():
    unseen = SHIPPED.remaining_ms(("frobnicate",), 0)
    assert SHIPPED.remaining_ms(("Read",), 0) < unseen < SHIPPED.remaining_ms(("Bash",), 0)
    assert SHIPPED.remaining_ms(("mcp__a__b",), 0) == SHIPPED.remaining_ms(("mcp",), 0) > unseen


def test_prediction_is_the_median_of_what_remains():
    predictor = IdlePredictor(count_idle_times([(("t",), ms) for ms in range(0, 16_384, 8)]))
    for elapsed_ms in (0, 1_000, 8_000):
        expected_ms = (16_384 - elapsed_ms) / 2
        assert predictor.remaining_ms(("t",), elapsed_ms) == pytest.approx(expected_ms, rel=0.1)


@pytest.mark.parametrize(("tool", "num_rounds"), [("deploy", 30), ("Read", 6_000)])
def test_observed_rounds_override_the_prior(tool, num_rounds):
    predictor = IdlePredictor()
    for _ in range(num_rounds):
        predictor.observe((tool,), 60_000)
    assert predictor.remaining_ms((tool,), 0) == pytest.approx(60_000, rel=0.3)
    assert IdlePredictor().remaining_ms((tool,), 0) < 1_000


def test_memory_stays_bounded_under_endless_new_names():
    predictor = IdlePredictor()
    tracemalloc.start()
    sizes = []
    for batch in range(3):
        for number in range(MAX_LEARNED_TOOLS):
            predictor.observe((f"tool-{batch}-{number}",), 100)
        sizes.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert sizes[2] < 1.3 * sizes[0]


@settings(derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(["Bash", "Read", "new", ""])), st.floats(-1e3, 1e12))
def test_prediction_is_finite_and_not_negative(tools, elapsed_ms):
    assert 0 <= SHIPPED.remaining_ms(tools, elapsed_ms) < math.inf

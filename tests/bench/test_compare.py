"""Comparisons of made-up servers, whose time for each round is known, in a real closed loop."""

import random
from dataclasses import replace
from pathlib import Path

import msgspec
import pytest

from coda.bench.compare import compare
from coda.bench.metrics import Record, Result, summarize
from coda.bench.workload import Load, Workload
from coda.errors import UserError
from coda.settings import Slo
from coda.traces.generate import generate

SESSIONS = generate(60)
LOAD = Load(agents=12, max_gap_s=60, warmup_s=300, duration_s=1500)
RELEASED = Path(__file__).parents[1] / "released/48bdbd5/result.json"
DROPPED, STARVED = -1, 1e9


def served(seconds, load=LOAD):
    """`seconds(agent, step)` is how long the server takes over a round."""
    workload, records = Workload(SESSIONS, load), []
    for number, agent in enumerate(workload.agents()):
        now_s = agent.start_s
        for replay, step in ((r, step) for r in agent.replays for step in r.steps):
            if now_s >= load.end_s:
                break
            records.append(record := Record.begin(workload, number, replay.number, step, now_s, 0))
            if (taken_s := seconds(number, step)) == DROPPED:
                record.end(now_s, "HTTP 503")
            elif (now_s := now_s + taken_s) <= load.end_s:
                record.add_tokens(now_s, step.output_tokens)
                record.end(now_s)
            now_s += step.gap_s
    return summarize(records, workload, Slo(), end_s=load.end_s, wall_s=0, simulated=True)


def at_rate(tokens_per_s):
    return lambda _, step: step.output_tokens / tokens_per_s


@pytest.mark.parametrize("load", [LOAD, replace(LOAD, agents=None, rate=0.5)], ids=["loop", "rate"])
def test_a_server_twice_as_fast_is_found_so_although_it_reaches_other_tasks(load):
    errors = []
    for seed in range(4):
        slow, fast = (served(at_rate(n), replace(load, seed=seed)) for n in (20, 40))
        found = compare({"slow": slow, "fast": fast}).standings["fast"].against["slow"]
        assert found.task_speed.value == pytest.approx(2, rel=0.05)
        assert found.task_speed.is_clear
        errors.append(abs(slow.task_s.mean / fast.task_s.mean / 2 - 1))
    assert max(errors) > 0.1  # What the runs' own means would have said.


@pytest.mark.parametrize("fate", [STARVED, DROPPED])
@pytest.mark.parametrize("victims", ["long answers", "one agent"])
def test_starving_or_dropping_requests_never_looks_faster(fate, victims):
    def unfair(agent, step):
        is_victim = agent == 0 if victims == "one agent" else step.output_tokens > 1500
        return fate if is_victim else step.output_tokens / 20

    fair, cheat = served(at_rate(20)), served(unfair)
    standings = compare({"fair": fair, "cheat": cheat}).standings
    assert standings["cheat"].against["fair"].task_speed.value < 0.95
    assert standings["cheat"].task_s.max >= 1500
    assert cheat.tasks_unfinished >= 1 and cheat.task_s.max >= 1500
    assert cheat.user_tps <= fair.user_tps


def test_equal_servers_seldom_differ_by_more_than_the_noise():
    rng = random.Random(0)

    def noisy(_, step):
        return step.output_tokens / 20 * rng.lognormvariate(0, 0.5)

    gains = [
        compare({"a": served(noisy), "b": served(noisy)}).standings["a"].against["b"]
        for _ in range(20)
    ]
    assert sum(gain.task_speed.is_clear for gain in gains) <= 3
    assert sum(gain.rounds_per_hour.is_clear for gain in gains) <= 3
    assert all(gain.task_speed.high < 1.5 for gain in gains)


def test_runs_that_disagree_widen_the_interval():
    loads = [replace(LOAD, seed=seed) for seed in range(3)]
    steady = [served(at_rate(20), load) for load in loads]
    erratic = [served(at_rate(n), load) for n, load in zip((40, 40, 19), loads, strict=True)]
    found = compare({"steady": steady, "erratic": erratic})
    speed = found.standings["erratic"].against["steady"].task_speed
    assert found.runs == 3 and speed.value > 1.3 and not speed.is_clear


def test_a_result_compares_alike_after_it_was_stored():
    results = {"slow": served(at_rate(20)), "fast": served(at_rate(30))}
    stored = msgspec.json.decode(msgspec.json.encode(results), type=dict[str, Result])
    assert compare(stored) == compare(results)


def test_a_released_result_is_compared_by_its_rounds_alone():
    old = msgspec.json.decode(RELEASED.read_bytes(), type=Result)
    found = compare({"old": old, "half": replace(old, request_rps=old.request_rps / 2)})
    gain = found.standings["old"].against["half"]
    assert (found.tasks, gain.task_speed, gain.rounds_per_hour.value) == (0, None, 2)
    assert not gain.rounds_per_hour.is_clear


def test_runs_of_different_tasks_are_refused():
    one = served(at_rate(20))
    for change in ({"seed": 1}, {"agents": 11}, {"scale": 0.5}, {"max_context": 100_000}):
        with pytest.raises(UserError, match="a and b did not replay the same tasks"):
            compare({"a": one, "b": served(at_rate(20), replace(LOAD, **change))})
    with pytest.raises(UserError, match="a has 2, b has 1"):
        compare({"a": [one, one], "b": one})
    assert compare({"a": one, "b": served(at_rate(20), replace(LOAD, duration_s=500))}).tasks

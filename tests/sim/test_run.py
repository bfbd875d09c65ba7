import json
import os
import subprocess
import sys
from dataclasses import replace

import pytest
from vllm.config.model import DEFAULT_RENDERER_NUM_WORKERS

from benchmarks.simulated import host_runs, hosts, paper_runs
from coda.bench.compare import compare
from coda.bench.report import comparison
from coda.engine.virtual.steps import StepTimer
from coda.errors import UserError
from coda.policy.routing import Reason
from coda.settings import PRESETS, Attention, Policy, Reclaim, Slo
from coda.sim.batch import Case, run_all, simulate
from coda.sim.front_end import MEASURED, NUM_THREADS, FrontEndCosts
from coda.sim.restarts import RollingRestart
from coda.sim.run import NETWORK_MS, Simulation
from coda.traces.model import Round
from testkit.command import coda
from tests.sim.small import CAPACITY, DECODE, SESSIONS, SETUP, STATE, arguments, load

STOCK_FRONT_MS = MEASURED.python_ms + MEASURED.hashing_ms + MEASURED.tokenizing_ms


def run(preset="coda", num_workers=1, *, given=None, setup=SETUP, skip=True):
    given = given or load(8 * num_workers)
    simulation = Simulation(SESSIONS, given, setup, PRESETS[preset], num_workers, skip=skip)
    return replace(simulation.run(Slo()), wall_s=0), simulation


def history(simulation):
    workers = simulation.workers
    return [(r.record, r.hit_tokens, workers.index(r.decision.worker)) for r in simulation.rounds]


@pytest.mark.parametrize(
    ("preset", "num_workers"), [*((name, 1) for name in PRESETS), ("vllm", 2), ("coda", 2)]
)
def test_skipping_steps_changes_no_result(preset, num_workers):
    (skipped, fast), (stepped, slow) = (run(preset, num_workers, skip=s) for s in (True, False))
    assert skipped == stepped
    assert history(fast) == history(slow)
    assert skipped.queue_length > 1 and skipped.reuse["dram"] > 0 and skipped.reuse["disk"] > 0
    num_steps = [s.workers[0].engine.scheduler.current_step for s in (fast, slow)]
    has_drafts = skipped.tokens_per_step > 1  # They take up a quarter of these small blocks.
    assert num_steps[0] < (1 if has_drafts else 0.95) * num_steps[1]
    assert bool(fast.workers[0].engine.scheduler.coda.counters["pauses"]) == (preset == "coda")


def test_background_agents_leave_the_people_their_sessions_and_most_of_their_speed():
    people, mixed = load(2), replace(load(2), background_agents=8)
    (skipped, fast), (_, slow) = (run(given=mixed, skip=s) for s in (True, False))
    assert history(fast) == history(slow)
    assert skipped.output_tps == pytest.approx(sum(r.output_tps for r in skipped.classes.values()))
    assert skipped.classes["background"].requests > 8
    runs = {"alone": run(given=people)[0], "with": skipped.classes["interactive"]}
    runs["without"] = run("paper", given=mixed)[0].classes["interactive"]
    alone, with_classes, without = (s.task_s.mean for s in compare(runs).standings.values())
    assert alone < with_classes < 1.5 * alone and 2 * alone < without
    labels = [row[0] for row in comparison({"coda": [skipped]})]
    assert "Task time of interactive agents, mean, s" in labels


def test_a_worker_learns_which_tools_its_idle_sessions_called():
    _, simulation = run(given=load(4, duration_s=10))
    idle = list(simulation.workers[0].engine.coda.sessions.idle())
    assert idle and all(session.tools in (("Bash",), ("Read",)) for session in idle)


def test_a_lone_agent_takes_the_times_of_the_setup():
    session = [Round(200, 10, (), 3000), Round(250, 4)]
    given = load(1, scale=1, warmup_s=0, duration_s=5)
    simulation = Simulation([session], given, SETUP, PRESETS["vllm"])
    simulation.run(Slo())
    first, second = (round_.record for round_ in simulation.rounds[:2])

    def ms(start_s, end_s):
        return pytest.approx((end_s - start_s) * 1e3)

    assert NETWORK_MS + 200 * STOCK_FRONT_MS + STATE.prefill.tokens(200) == ms(
        first.sent_s, first.first_token_s
    )
    assert sum(20 + 0.01 * n for n in range(201, 210)) == ms(first.first_token_s, first.ended_s)
    assert ms(first.ended_s, second.sent_s) == 3000
    assert second.cached_tokens == 192
    prefill_ms = STATE.prefill.with_context(58, 192)
    assert NETWORK_MS + 250 * STOCK_FRONT_MS + prefill_ms == ms(second.sent_s, second.first_token_s)


@pytest.mark.parametrize(
    ("preset", "ready_s"),
    [
        ("vllm", [2.3, 2.6, 2.9, 3.2, 4.3]),
        ("vllm-tuned", [0.3, 0.6, 0.9, 1.2, 1.5]),
        ("coda", [0.2, 0.4, 0.6, 0.8, 1.0]),
    ],
)
def test_requests_take_turns_in_the_front_end_and_tokenize_four_at_once(preset, ready_s):
    assert NUM_THREADS == DEFAULT_RENDERER_NUM_WORKERS
    given, costs = load(5, scale=1, duration_s=1), FrontEndCosts(2, 1, 20)
    session = [Round(100, 1, (), 9000), Round(100, 1)]
    simulation = Simulation([session], given, SETUP, PRESETS[preset], front_end=costs)
    simulation.run(Slo())
    waits_s = [round_.record.ttft_s(6) for round_ in simulation.rounds]
    assert waits_s == pytest.approx([at_s + 0.05 for at_s in ready_s], abs=0.05)


def test_a_session_that_moves_finds_its_kv_only_on_the_same_host():
    def second_round(num_hosts):
        session, given = [Round(320, 1, (), 1000), Round(400, 1)], load(1, scale=1, duration_s=1)
        simulation = Simulation([session], given, SETUP, PRESETS["vllm"], 2, num_hosts=num_hosts)
        simulation.run(Slo())
        assert len({worker.host for worker in simulation.workers}) == num_hosts
        return simulation.rounds[1].record

    assert (second_round(1).cached_tokens, second_round(2).cached_tokens) == (320, 0)


def test_a_seed_gives_one_result_in_every_process_and_another_seed_another(tmp_path):
    words = ["simulate", *arguments(tmp_path), "--workers=2", "--agents=16", "--json"]
    hash_seed = "2" if os.environ.get("PYTHONHASHSEED") == "1" else "1"
    other = subprocess.run(
        [sys.executable, "-m", "coda.cli", *words],
        env={**os.environ, "PYTHONHASHSEED": hash_seed, "HF_HUB_OFFLINE": "1"},
        capture_output=True,
        check=True,
    )
    here, there = (json.loads(text) | {"wall_s": 0} for text in (coda(*words), other.stdout))
    assert here == there
    assert json.loads(coda(*words, "--seed=1"))["ttft_s"] != here["ttft_s"]


def test_what_no_tier_holds_is_recomputed():
    bare = replace(SETUP, capacity=replace(CAPACITY, dram_bytes=0, disk_bytes=0))
    without, tiered = run("vllm", setup=bare)[0], run("vllm")[0]
    assert without.reuse["dram"] == without.reuse["disk"] == 0
    assert without.reuse["recomputed"] > 1.5 * tiered.reuse["recomputed"]
    assert without.output_tps < tiered.output_tps


def test_following_sessions_hits_the_gpu_more_than_round_robin():
    affine, blind = (run(name, 2, given=load(5))[0] for name in ("smetric", "vllm"))
    assert affine.reuse["gpu"] > blind.reuse["gpu"] + 0.1


def test_sessions_can_arrive_at_a_rate():
    result = run(given=replace(load(), agents=None, rate=0.5, duration_s=200))[0]
    assert result.request_rps == pytest.approx(0.5, rel=0.4)


def test_cohorts_save_part_of_what_mixed_lengths_cost():
    mixed, equal = [100, 110, 120, 800, 850, 900], [480] * 6
    whole, cohorts, balanced = (
        StepTimer(SETUP, Policy(attention=plan))
        for plan in (Attention.WHOLE, Attention.COHORTS, Attention.BALANCED)
    )
    assert balanced.step_ms(mixed) < cohorts.step_ms(mixed) < whole.step_ms(mixed)
    assert cohorts.step_ms(equal) == pytest.approx(DECODE.rows(6) + 28.8)
    assert cohorts.step_ms(mixed, [(64, 0)]) == whole.step_ms(mixed, [(64, 0)])


def test_parallel_runs_equal_serial_ones_and_keep_their_order():
    cases = [Case(load(agents, duration_s=10), SETUP, PRESETS["coda"]) for agents in (6, 1, 3)]
    together = [replace(result, wall_s=0) for result in run_all(SESSIONS, cases, simulate)]
    assert together == [replace(simulate(SESSIONS, case), wall_s=0) for case in cases]


def test_a_mistake_found_in_a_parallel_run_reaches_the_user():
    cases = [Case(load(max_context=5), SETUP, PRESETS["coda"])] * 2
    with pytest.raises(UserError, match="No round fits"):
        list(run_all(SESSIONS, cases, simulate))


def test_the_papers_probes_change_no_result():
    case = Case(load(), SETUP, PRESETS["paper"])
    plain = replace(paper_runs.unprobed(SESSIONS, case).run(case.slo), wall_s=0)
    probed = paper_runs.decisions(SESSIONS, case)
    assert replace(probed.result, wall_s=0) == plain
    assert 0 < probed.num_admissions_changed < plain.requests
    assert all(paper_runs.character(SESSIONS, case).startup_s[p] for p in ("gpu", "dram", "disk"))


def test_the_oracle_keeps_more_on_the_gpu_than_lru():
    """Sessions that take turns are LRU's worst case."""
    turns = [Round(90_000, 2, (), 4000) for _ in range(50)]
    sessions = [[Round(1000, 1, (), 800 * i), *turns] for i in range(5)]
    given, policy = load(5, duration_s=60), PRESETS["cachewise"]
    lru = simulate(sessions, Case(given, SETUP, replace(policy, reclaim=Reclaim.LRU)))
    oracle = paper_runs.with_oracle(sessions, Case(given, SETUP, policy))
    assert oracle.reuse["gpu"] > lru.reuse["gpu"] + 0.1


def restarted_in_turn(link_gbit, skip=True):
    """Two hosts of one worker. Also returns the reuse of the rounds that had to change hosts."""
    given = load(4, duration_s=25)
    fleet = {"num_hosts": 2, "link_gbit": link_gbit, "skip": skip}
    simulation = Simulation(SESSIONS, given, SETUP, PRESETS["coda"], 2, **fleet)
    (restart := RollingRestart(simulation, simulation.workers, boot_s=3)).begin(5)
    simulation.run(Slo())
    assert len(restart.drains_s) > 3 and all(
        w.engine.coda.guard.is_sound for w in simulation.workers
    )
    last, moved = {}, []
    for round_ in simulation.rounds:
        before, last[round_.session] = last.get(round_.session), round_
        is_moved = before and before.decision.worker is not round_.decision.worker
        if is_moved and round_.record.ended_s and not round_.step.after_compaction:
            moved.append((round_.record.cached_tokens, before.step.prompt_tokens))
    cached, reusable = map(sum, zip(*moved, strict=True))
    return simulation, cached / reusable


def test_sessions_keep_their_kv_through_a_rolling_restart_only_with_a_link():
    (skipped, reuse), (stepped, _) = (restarted_in_turn(1, skip) for skip in (True, False))
    assert history(skipped) == history(stepped)
    assert reuse > 0.9 and restarted_in_turn(None)[1] < 0.6


def test_under_load_requests_move_between_hosts_and_each_is_answered_once():
    fleet = {"num_hosts": 3, "link_gbit": 1}
    simulation = Simulation(SESSIONS, load(12), SETUP, PRESETS["coda"], 3, **fleet)
    simulation.run(Slo())
    assert {Reason.SOONER, Reason.MOVED} <= {r.decision.reason for r in simulation.rounds}
    ended = [round_ for round_ in simulation.rounds if round_.record.ended_s]
    assert all(r.record.output_tokens == r.step.output_tokens for r in ended)
    assert sum(len(w.tickets) for w in simulation.workers) == len(simulation.rounds) - len(ended)


def test_the_fleets_benchmark_restarts_a_whole_host_at_once(monkeypatch):
    monkeypatch.setattr(host_runs, "FIRST_DRAIN_S", 0)
    fleet = {"num_hosts": 2, "link_gbit": 1, "restarting": 2, "boot_s": 3}
    case = hosts.FleetCase(load(6, duration_s=10), SETUP, PRESETS["coda"], 4, **fleet)
    figures = host_runs.with_moves(SESSIONS, case)
    assert figures["Workers restarted"] >= 4 and figures["Changed hosts"] > 0
    assert figures["Their sessions' next prompts reused, %"] > 70

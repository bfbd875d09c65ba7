"""Plans from short runs that begin in the steady state."""

from dataclasses import replace

import pytest
from msgspec import structs

from coda.bench.workload import Workload
from coda.costs.curve import Curve
from coda.errors import UserError
from coda.settings import PRESETS, Slo
from coda.sim.batch import Case, simulate, simulation
from coda.sim.planning import steady
from coda.sim.planning.plan import Question, make_plan
from coda.sim.planning.prices import Prices, cost
from coda.sim.planning.search import Search
from coda.sim.planning.speeds import find_speed
from coda.sim.planning.traffic import Traffic
from coda.traces.model import Round, ToolCall
from testkit.command import coda
from tests.sim.small import CAPACITY, SESSIONS, SETUP, STATE, arguments, load

TRAFFIC = Traffic(Workload(SESSIONS, load()))
TOOL = (ToolCall("Read", 1),)


class Silent:
    def begin(self, label, until, num_runs):
        pass

    def tick(self):
        pass


@pytest.fixture
def brief(monkeypatch):
    monkeypatch.setattr(steady, "NUM_ROUNDS", 30)


def test_a_short_steady_run_agrees_with_a_long_run_from_the_start():
    case = Case(load(3, warmup_s=20, duration_s=200), SETUP, PRESETS["vllm"])
    short, long = steady.simulate_steady(TRAFFIC, SESSIONS, case), simulate(SESSIONS, case)
    assert short.rounds_per_hour == pytest.approx(long.rounds_per_hour, rel=0.15)
    assert short.task_s.mean == pytest.approx(long.task_s.mean, rel=0.15)


def test_larger_chunks_restore_less_but_cost_no_time():
    """Three contexts of which the GPU holds one, so that each round is restored."""
    sizes = 160_000, 170_000, 180_000, 190_000
    session = [*(Round(n, 20, TOOL, 100) for n in sizes), Round(195_000, 1, TOOL, 1e6), Round(1, 1)]

    def run(blocks_per_chunk):
        roomy = replace(CAPACITY, gpu_bytes=2200 << 10, dram_bytes=16 << 20, disk_bytes=0)
        setup = replace(SETUP, capacity=roomy, blocks_per_chunk=blocks_per_chunk)
        made = simulation([session], Case(load(3), setup, PRESETS["vllm"]))
        made.run(Slo())
        records = [round_.record for round_ in made.rounds]
        return sum(r.prompt_tokens - r.cached_tokens for r in records), records[-1].ended_s

    (real_tokens, real_s), (coarse_tokens, coarse_s) = run(1), run(16)
    assert coarse_tokens > 1.25 * real_tokens and coarse_s == pytest.approx(real_s, rel=0.03)


@pytest.mark.parametrize("is_steady", [True, False])
def test_background_agents_are_not_held_to_the_slo(brief, is_steady):
    case = Case(load(1, background_agents=12, duration_s=15), SETUP, PRESETS["coda"])
    search = Search(SESSIONS, case, Silent(), is_steady=is_steady)
    result = search.run(search.sessions, case)
    assert result.classes["background"].slo_attainment < 0.7 and result.slo_attainment >= 0.9
    assert result.user_tps == result.classes["interactive"].user_tps


def test_workers_that_are_added_for_a_team_share_their_hosts_disk(brief):
    slow = replace(STATE, load=Curve((1 << 20,), (300,)))
    sizes = replace(CAPACITY, dram_bytes=2 << 20, disk_bytes=32 << 20)
    case = Case(load(1), replace(SETUP, capacity=sizes, state=slow), PRESETS["vllm"])
    case = replace(case, slo=Slo(ttft_s=3))
    alone = Search(SESSIONS, case, Silent(), is_steady=True).capacity(case)
    assert alone.capacity.result.reuse["disk"] > 0.05
    asked = Question(cases={"vllm": [case]}, is_steady=True, developers=8 * alone.agents)
    plan, _ = make_plan(SESSIONS, replace(asked, is_size_open=True), Silent())
    assert plan.needed.workers > 8 and plan.agents >= 8 * alone.agents


def test_task_times_cover_tasks_that_are_longer_than_the_run():
    short, long = [Round(1000, 10, ())], [*[Round(1000, 100, TOOL)] * 49, Round(1000, 100, ())]
    traffic = Traffic(Workload([short, short, long], load(scale=1)))
    seen = [(1000, 1, output, 0.5 + 0.01 * output) for output in (5, 20, 80)]
    times = steady.task_times(traffic, seen)
    assert (times.p50, times.max) == pytest.approx((0.6, 75))


@pytest.mark.parametrize(("tps", "agents"), [(10, 100), (50, 20), (2000, 0)])
def test_the_agents_at_a_speed_are_interpolated_between_few_runs(tps, agents):
    case = Case(load(40, duration_s=1), replace(SETUP, num_gpus=2), PRESETS["vllm"])
    some, tried = simulate(SESSIONS, replace(case, load=load(1, duration_s=1))), []

    def run(_, case):
        tried.append(case.load.agents)
        return replace(some, load=case.load, user_tps=1000 / case.load.agents)

    assert find_speed(SESSIONS, case, tps, {}, run).agents_per_gpu == pytest.approx(agents / 2)
    assert len(tried) <= 7


def test_the_api_is_paid_less_for_what_earlier_rounds_held():
    session = [Round(115_000, 1000, TOOL), Round(126_000, 3000, ())]
    traffic = Traffic(Workload([session], load(scale=1)))
    found = cost(Prices(2, 3, 0.3, 15), traffic, num_gpus=4, tasks_per_month=1000)
    assert found.api_per_task == pytest.approx(0.110 * 3 + 0.131 * 0.3 + 0.004 * 15)
    assert (found.gpus_per_month, found.gpus_per_task) == pytest.approx((5840, 5.84))
    assert cost(Prices(), traffic, 4, 1000) is None


@pytest.mark.parametrize(
    ("flag", "message"),
    [("--gpu-price=nan", "--gpu-price must be 0 or more"), ("--api-input-price=3", "needs both")],
)
def test_a_wrong_price_is_named(flag, message):
    with pytest.raises(UserError, match=message):
        coda("plan", flag)


def test_a_team_is_served_by_its_own_peak_and_given_the_workers_that_it_needs(brief):
    """Each of six developers runs two agents at once."""
    timed = [
        [structs.replace(r, sent_at_ms=1e3 * i, developer=n % 6) for i, r in enumerate(session)]
        for n, session in enumerate(SESSIONS[:12])
    ]
    cases = {"coda": [Case(load(1, max_gap_s=300), SETUP, PRESETS["coda"], slo=Slo(ttft_s=2))]}
    question = Question(cases=cases, is_steady=True, developers=20, is_size_open=True)
    plan, case = make_plan(timed, replace(question, prices=Prices(1)), Silent())
    per_worker = plan.policies[0].result.load.agents
    assert (plan.team.developers, plan.team.peak_agents, plan.needed.agents) == (6, 12, 40)
    assert plan.agents == per_worker * case.num_workers >= 40
    assert plan.developers == plan.agents // 2 and plan.needed.gpus == plan.gpus == case.num_workers
    assert (case.num_workers - case.num_hosts) * per_worker < 40
    assert plan.cost.gpus_per_month == 730 * plan.gpus and plan.tau_sweep == []


def test_the_division_that_serves_most_is_chosen_but_never_by_leaving_rounds_out(brief):
    def case(num_gpus, **sizes):
        setup = replace(SETUP, num_gpus=num_gpus, capacity=replace(CAPACITY, **sizes))
        return Case(load(1), setup, PRESETS["vllm"], num_workers=4 // num_gpus)

    cases = {"vllm": [case(4), case(2), case(1, max_model_len=512)]}
    plan, chosen = make_plan(SESSIONS, Question(cases=cases, is_steady=True), Silent())
    assert chosen.setup.num_gpus == 2 and plan.policies[0].result.rounds_left_out == 0
    assert any("Tensor parallelism of 1, 4 also starts" in note for note in plan.notes)
    speeds = [speed.agents_per_gpu for speed in plan.speeds]
    assert speeds == sorted(speeds, reverse=True) and speeds[0] > 0


def test_the_answers_come_first(brief, tmp_path):
    flags = [flag for flag in arguments(tmp_path) if not flag.startswith(("--warmup", "--dur"))]
    first = coda("plan", *flags, "--developers=9", "--gpu-price=2").splitlines()[:8]
    starts = "Capacity, simulated", "For 9 developers", "Agents per GPU", "At capacity a task takes"
    assert all(map(str.startswith, first, starts)) and first[6].startswith("coda serve")

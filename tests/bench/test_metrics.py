import pytest

from coda.bench import counters
from coda.bench.metrics import CacheCounts, Record, summarize
from coda.bench.workload import Load, Workload
from coda.settings import Slo
from coda.traces.model import Round

WORKLOAD = Workload([[Round(1, 1)]], Load(agents=1, warmup_s=10, duration_s=10))


def record(sent_s, token_times, *, ended=True, error=None, prompt=16_000, cached=None, **task):
    result = Record(
        window_start_s=10,
        sent_s=sent_s,
        prompt_tokens=prompt,
        new_tokens=100,
        cached_tokens=cached,
        **task,
    )
    for now_s in token_times:
        result.add_tokens(now_s, 1)
    if ended:
        result.end(token_times[-1] if ended is True else ended, error)
    return result


def result_of(*records, cache=None):
    return summarize(records, WORKLOAD, Slo(), end_s=20, wall_s=20, simulated=True, cache=cache)


def test_only_tokens_in_the_window_count():
    result = result_of(record(1, [2, 2.05]), record(9, [9.9, 9.95, 10, 10.05]))
    assert (result.requests, result.request_rps) == (1, 0.1)
    assert result.output_tps == result.slo_tps == 0.2
    assert result.useful_tps == 10.2
    assert result.longest_wait_s == pytest.approx(0.05)
    assert result.ttft_s.max is None


@pytest.mark.parametrize(
    ("prompt", "token_times", "is_met"),
    [
        (16_000, [11.99], True),
        (16_000, [12.01], False),
        (32_000, [12.99], True),
        (16_000, [11, 11.18, 11.19], True),
        (16_000, [11, 11.01, 11.21], False),
    ],
)
def test_slo_allows_for_prompt_length_and_judges_the_mean_pace(prompt, token_times, is_met):
    result = result_of(record(10, token_times, prompt=prompt))
    assert result.slo_attainment == is_met
    assert result.slo_tps == (result.output_tps if is_met else 0)


def test_failed_and_overdue_requests_miss_the_slo_and_young_ones_are_not_judged():
    result = result_of(
        record(10, [11]),
        record(10, [10.5], ended=11, error="lost"),
        record(12, [], ended=False),
        record(12, [12.5], ended=False),
        record(19.5, [], ended=False),
    )
    assert (result.requests, result.failed, result.unfinished, result.overdue) == (1, 1, 3, 2)
    assert result.slo_attainment == 0.25
    assert result.errors == {"lost": 1}


def test_starving_a_request_shows_in_the_wait_the_ttft_and_the_queue():
    result = result_of(record(10, [11]), record(5, [], ended=False))
    assert result.longest_wait_s == result.ttft_s.max == 15
    assert result.queue_length == 1.1


@pytest.mark.parametrize(
    "stalled",
    [
        record(10, [11, 18, 18.1]),
        record(10, [13], ended=False),
        record(10, [11], ended=18, error="lost"),
    ],
)
def test_longest_wait_sees_a_stall_after_the_first_token(stalled):
    assert result_of(stalled).longest_wait_s == 7


def test_concurrency_and_queue_are_averages_over_the_window():
    result = result_of(record(5, [8, 15]), record(10, [14], ended=False))
    assert (result.decode_concurrency, result.queue_length) == (1.1, 0.4)
    assert result.e2e_s.mean == 10


def test_a_tasks_time_is_the_sum_of_its_requests_without_the_gaps():
    result = result_of(
        record(1, [2], task=0),  # It ended in the warm-up.
        record(3, [5], task=1, ends_task=False),
        record(9, [10, 12], task=1),
        record(13, [14], task=2, ends_task=False),
        record(16, [], ended=False, task=2),
        record(10, [12], replay=1, ends_task=False),  # Its tool is still running.
    )
    assert (result.tasks, result.tasks_unfinished) == (3, 2)
    assert (result.task_s.mean, result.task_s.max) == (4, 5)
    assert result.rounds_per_hour == 3 * 360


def test_a_failed_request_counts_like_one_that_is_never_answered():
    result = result_of(record(11, [], ended=11.1, error="503", ends_task=False), record(12, [13]))
    assert (result.tasks_unfinished, result.task_s.max, result.user_tps) == (1, 9, 0)


def test_user_tps_is_what_nine_requests_in_ten_reach_with_their_wait():
    quick = [record(10, [10.5, 11]) for _ in range(18)]
    queued, starved = record(10, [13.9, 14]), record(10, [], ended=False)
    assert result_of(*quick, queued).user_tps == 2
    assert result_of(*quick[:8], queued, queued).user_tps == 0.5
    assert result_of(*quick[:8], starved, starved).user_tps == 0


def test_tokens_per_step_counts_the_steps_without_drafts_too():
    def reading(generated, accepted, drafted_steps):
        return counters.parse(
            f'vllm:generation_tokens_total{{engine="0"}} {generated}\n'
            f"vllm:spec_decode_num_accepted_tokens_total {accepted}\n"
            f'vllm:spec_decode_num_accepted_tokens_per_pos_total{{position="0"}} {accepted}\n'
            f"vllm:spec_decode_num_drafts_total {drafted_steps}\n"
        )

    def between(before, after):
        return counters.tokens_per_step(counters.growth(before, after))

    assert between(reading(50, 5, 5), reading(150, 65, 25)) == 2.5
    assert between({}, reading(8, 8, 2)) == 4
    assert between({}, counters.parse("vllm:generation_tokens_total 9")) == 1
    assert between(reading(50, 5, 5), reading(10, 0, 0)) is None
    assert between({}, counters.parse("other_server_tokens_total 9")) is None


def test_reuse_falls_back_to_the_servers_counters_and_is_never_invented():
    cache = CacheCounts(1000, {"gpu": 500, "disk": 250})
    assert result_of(record(10, [11])).reuse == {"total": None}
    assert result_of(record(10, [11], cached=4000)).reuse == {"total": 0.25, "recomputed": 0.75}
    assert result_of(record(10, [11]), cache=cache).reuse == {
        "total": 0.75,
        "gpu": 0.5,
        "dram": 0,
        "disk": 0.25,
        "recomputed": 0.25,
    }

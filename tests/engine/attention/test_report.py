"""Fetching the attention report from ranks in other processes."""

from collections import deque
from types import SimpleNamespace

from vllm.v1.executor.multiproc_executor import FutureWrapper

from coda.engine.attention.report import AttentionReport, AttentionReports, report


class Ranks:
    """Two ranks behind the futures of vLLM's own executor, which resolve in order."""

    def __init__(self):
        self.futures, self.num_steps, self.is_second_sound = deque(), 0, True

    def collective_rpc(self, method, non_block=False):
        steps = {"balanced": self.num_steps}
        answers = [AttentionReport(steps=steps, is_sound=s) for s in (True, self.is_second_sound)]
        future = FutureWrapper(self.futures, lambda: answers)
        return future if non_block else future.result()

    def start_step(self):
        self.num_steps += 1
        return FutureWrapper(self.futures, lambda: None)


def test_a_scrape_waits_for_no_step_in_flight_and_its_counts_never_go_back():
    ranks, in_flight = Ranks(), deque()
    reports = AttentionReports(SimpleNamespace(model_executor=ranks, batch_queue=in_flight))
    counts = []
    in_flight.append(ranks.start_step())
    for _ in range(4):
        counts.append(reports.latest().steps.get("balanced", 0))
        assert not in_flight[-1].done()
        in_flight.append(ranks.start_step())
        in_flight.popleft().result()
    assert counts == [0, 0, 1, 1]

    in_flight.popleft().result()
    assert reports.latest().steps == {"balanced": 5}, "an idle worker's counts are exact"
    in_flight.append(ranks.start_step())
    assert reports.latest().steps == {"balanced": 5}


def test_a_failure_on_any_rank_is_reported():
    ranks = Ranks()
    ranks.is_second_sound = False
    core = SimpleNamespace(model_executor=ranks, batch_queue=None)
    assert not AttentionReports(core).current().is_sound


def test_a_rank_that_cannot_read_its_plan_still_answers():
    """After one rank's exception, vLLM takes the others' answers for those of the next step."""
    config = SimpleNamespace(compilation_config=SimpleNamespace(static_forward_context={}))
    answer = report(SimpleNamespace(vllm_config=config, model_runner=object()))
    assert answer.is_sound and "attn_groups" in answer.notes[0]

"""The index of waiting requests."""

import random
from heapq import nsmallest

from coda.policy.backlog import Backlog


def test_it_finds_what_a_search_of_the_whole_queue_would():
    rng, backlog, waiting = random.Random(0), Backlog(), {}
    for now_ms in range(600):
        if waiting and rng.random() < 0.3:
            backlog.remove(gone := rng.choice(list(waiting)))
            del waiting[gone]
        has_output = rng.random() < 0.2
        facts = now_ms, now_ms + rng.randint(-50, 50), has_output, has_output and rng.random() < 0.5
        backlog.add(now_ms, "", *facts)
        waiting[now_ms] = facts

        in_time = [
            request
            for request, (_, due_ms, has_output, is_late) in waiting.items()
            if (not is_late if has_output else due_ms >= now_ms)
        ]
        assert backlog.most_pressing(40, now_ms) == [
            *nsmallest(40, waiting, key=lambda request: min(waiting[request][:2])),
            *nsmallest(40, in_time, key=lambda request: waiting[request][1]),
        ]
        assert len(backlog) == len(waiting)

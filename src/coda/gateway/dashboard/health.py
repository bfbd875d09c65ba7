"""The line at the top of the page, which says whether the service is well."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from coda import wire
from coda.gateway.history.explain import duration, plural
from coda.gateway.history.figures import Source, Totals, grouped
from coda.gateway.workers.worker import Worker

WINDOW_S = 300
# These are the thresholds of the alerts in deploy/monitoring/alerts.yml.
TARGET_ATTAINMENT = 0.9
MAX_FAILING_SHARE = 0.02
MAX_WAIT_S = 300
_MAX_NAMED = 2


class Health(NamedTuple):
    tone: str
    headline: str
    details: list[str]


def judge(
    workers: Sequence[Worker],
    recent: Mapping[Source, Totals],
    longest_wait_s: float,
    history_problem: str,
) -> Health:
    """`recent` covers the last `WINDOW_S`. Only interactive requests are judged."""
    people = grouped(recent, "service_class")[(wire.INTERACTIVE,)]
    faults = [*_workers_out(workers), *_poor_service(people, longest_wait_s)]
    cautions = list(_cautions(workers, history_problem))
    num_serving = sum(worker.available for worker in workers)
    standing = [f"{num_serving} of {plural(len(workers), 'worker')} in service."]
    if not num_serving:
        reason = "No worker is in service." if workers else "It has no workers."
        return Health("bad", "The service is down.", [reason, *faults, *cautions])
    if faults:
        return Health("bad", "The service is degraded.", faults + cautions + standing)
    standing.append(_attainment(people) or "No request was judged in the last 5 minutes.")
    if cautions:
        return Health("warn", "The service is up, but needs attention.", cautions + standing)
    return Health("good", "The service is well.", standing)


def _workers_out(workers: Sequence[Worker]) -> Iterator[str]:
    down = [w for w in workers if w.fault and not w.is_draining]
    for worker in down[:_MAX_NAMED]:
        yield f"{_address(worker)} is down: it {worker.fault}."
    if len(down) > _MAX_NAMED:
        yield f"{len(down)} workers are down in all."
    served = {model for worker in workers if worker.available for model in worker.models}
    if served and (unserved := {model for w in workers for model in w.models} - served):
        yield f"No worker serves {min(unserved)}."


def _poor_service(people: Totals, longest_wait_s: float) -> Iterator[str]:
    if people.attainment is not None and people.attainment < TARGET_ATTAINMENT:
        yield _attainment(people)
    num_failing = people["refused"] + people["failed"] - people["excused"]
    num_requests = people["requests"] - people["excused"]
    if num_failing > MAX_FAILING_SHARE * num_requests:
        yield f"{num_failing:,} of {plural(num_requests, 'request')} failed or were refused."
    if longest_wait_s > MAX_WAIT_S:
        yield f"A request has had no token for {duration(longest_wait_s * 1000)}."


def _cautions(workers: Sequence[Worker], history_problem: str) -> Iterator[str]:
    if aside := [w for w in workers if w.snapshot and w.snapshot.mode == wire.STEPPED_ASIDE]:
        yield f"A policy has failed on {_address(aside[0])}, which now serves as stock vLLM."
    if history_problem:
        yield f"The history's file {history_problem}, so the figures below may be incomplete."


def _attainment(people: Totals) -> str:
    if people.attainment is None:
        return ""
    percent = people["met"] * 1000 // people.num_judged / 10  # Rounded down: 100% must mean all.
    judged = plural(people.num_judged, "interactive request")
    return (
        f"In the last 5 minutes, {percent:g}% of {judged} "
        f"met the SLO (target {TARGET_ATTAINMENT:.0%})."
    )


def _address(worker: Worker) -> str:
    return worker.link.url.removeprefix("http://")

"""A simulated fleet, and what its moves came to. Apart, because its source keys the cache."""

from coda.sim.batch import simulation as build

FIRST_DRAIN_S = 30
"""Before the window opens, so that a worker is out for the whole of it."""


def with_moves(sessions, case):
    from coda.sim.restarts import RollingRestart

    simulation, start_s = build(sessions, case), case.load.warmup_s
    restarts = [
        RollingRestart(simulation, simulation.workers[first :: case.restarting], case.boot_s)
        for first in range(case.restarting)
    ]
    for restart in restarts:
        restart.begin(max(0, start_s - FIRST_DRAIN_S))
    result, last, crossed = simulation.run(case.slo), {}, []
    displaced = {name: at_s for restart in restarts for name, at_s in restart.displaced.items()}
    returned = []
    for round_ in simulation.rounds:
        before, last[round_.session], record = last.get(round_.session), round_, round_.record
        if before is None or record.ended_s is None:
            continue
        hosts = {each.decision.worker.host_name for each in (before, round_)}
        crossed += [record] * (len(hosts) > 1 and record.in_window)
        returned += [record] * (
            before.record.sent_s <= displaced.get(round_.session, -1) < record.sent_s
        )
    figures = {
        "Within SLO, %": 100 * result.slo_attainment,
        "SLO tokens/s": result.slo_tps,
        "TTFT p95, s": result.ttft_s.p95,
        "Prompt reused, %": 100 * result.reuse["total"],
        "Rounds": result.requests,
        "Changed hosts": len(crossed),
        "Their prompts reused, %": _reuse(crossed),
    }
    if restarts:
        figures["Workers restarted"] = sum(len(restart.drains_s) for restart in restarts)
        figures["Their sessions' next prompts reused, %"] = _reuse(returned)
    return figures


def _reuse(records):
    prompt_tokens = sum(record.prompt_tokens for record in records)
    return 100 * sum(r.cached_tokens for r in records) / prompt_tokens if records else ""

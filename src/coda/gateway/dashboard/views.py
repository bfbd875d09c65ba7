"""What the page is sent. It ships with the page, so these shapes are no public interface."""

import heapq
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from coda import wire
from coda.gateway.dashboard.journal import Entry
from coda.gateway.dashboard.trends import Trends
from coda.gateway.reporting.scores import meets_slo
from coda.gateway.workers.worker import Worker
from coda.settings import Slo

MAX_SESSIONS = 24
MAX_ROUNDS = 60
"""Only this many of a session's latest rounds are shown."""

Json = dict[str, Any]


def _policy(worker: Worker) -> tuple[str, str]:
    if worker.snapshot:
        return worker.snapshot.preset or "Coda", worker.snapshot.mode
    return "stock vLLM" if worker.is_healthy else "", ""


def policies(workers: Sequence[Worker], trends: Trends, now: float) -> list[Json]:
    """Figures for each group of workers with the same model, preset and mode."""
    groups = defaultdict(list)
    for worker in workers:
        if worker.is_healthy:
            groups[min(worker.models, default=""), *_policy(worker)].append(worker)
    return [
        {
            "model": model,
            "preset": preset,
            "mode": mode,
            "num_workers": len(members),
            **trends.of_workers(members, now)._asdict(),
        }
        for (model, preset, mode), members in sorted(groups.items())
    ]


def worker_row(worker: Worker, trends: Trends, now: float) -> Json:
    preset, mode = _policy(worker)
    row = {
        "url": worker.link.url,
        "is_healthy": worker.is_healthy,
        "is_draining": worker.is_draining,
        "fault": worker.fault,
        "preset": preset,
        "mode": mode,
        "num_open": len(worker.tickets),
        **trends.of_workers([worker], now)._asdict(),
    }
    if worker.is_healthy and (snapshot := worker.snapshot):
        row["version"] = snapshot.coda_version
        row["num_running"], row["num_waiting"] = snapshot.num_running, snapshot.num_waiting
        row["tiers"] = {
            name: [usage.used_bytes, usage.capacity_bytes] for name, usage in snapshot.tiers.items()
        }
    return row


def matches(entry: Entry, text: str) -> bool:
    round_, worker = entry.round, entry.worker
    fields = round_.request_id, round_.user, round_.session, worker and worker.link.url
    return any(field and text in field for field in fields)


def sessions(entries: Iterable[Entry], slo: Slo, now: float, span_s: float) -> Json:
    """The sessions active in the last `span_s`. Of too many, keep those that waited longest."""
    since = now - span_s
    rows: defaultdict[object, list[Entry]] = defaultdict(list)
    longest_s: dict[object, float] = {}
    for entry in entries:
        round_ = entry.round
        ended_at = round_.ended_at or now
        if ended_at < since - span_s:  # Up to here, a tool call may still reach into view.
            break
        key = round_.session or entry.serial, round_.is_side_call
        if ended_at >= since:
            waited_s = (_first_token_at(entry) or ended_at) - round_.started_at
            longest_s[key] = max(waited_s, longest_s.get(key, 0))
            rows[key].append(entry)
        elif key in rows and (rows[key][-1].round.ended_at or now) >= since:
            rows[key].append(entry)
    chosen = heapq.nlargest(MAX_SESSIONS, rows, key=longest_s.__getitem__)
    shown = [_session(rows[key][:MAX_ROUNDS], slo, now) for key in chosen]
    return {"total": len(rows), "shown": sorted(shown, key=lambda row: (row["user"], row["key"]))}


def _session(entries: list[Entry], slo: Slo, now: float) -> Json:
    entries.sort(key=lambda entry: entry.serial)
    last = entries[-1].round
    next_starts = [*(entry.round.started_at for entry in entries[1:]), now]
    return {
        "key": (last.session or str(entries[-1].serial)) + "+" * last.is_side_call,
        "user": last.user,
        "name": _session_name(entries[-1]),
        "rounds": [
            {
                "serial": entry.serial,
                "started_at": entry.round.started_at,
                "phases": _phases(entry, now),
                "meets_slo": meets_slo(entry.round, slo, now),
                "tools": entry.round.tools[:3],
                "next_at": next_at,
            }
            for entry, next_at in zip(entries, next_starts, strict=True)
        ],
    }


def _session_name(entry: Entry) -> str:
    session = entry.round.session
    name = session[-6:] if session else "no session"
    return f"{name}, aside" if entry.round.is_side_call else name


def _first_token_at(entry: Entry) -> float | None:
    """For an unstreamed answer, this comes from the worker's report of the wait."""
    round_, wait = entry.round, entry.wait
    if round_.is_stream or wait is None or wait.cause or round_.placed_at is None:
        return round_.first_token_at
    at = round_.placed_at + sum(wait.spent_ms.values()) / 1000
    return min(at, round_.ended_at or at)


def _phases(entry: Entry, now: float) -> list[tuple[str, float]]:
    """The request's phases, each with the time at which it ended, or `now`."""
    round_, wait = entry.round, entry.wait
    ended_at, first_token_at = round_.ended_at or now, _first_token_at(entry)
    before_ends = first_token_at or ended_at
    if wait is None or round_.placed_at is None:
        phases = [("unknown", before_ends)]
    elif wait.cause in ("", "prefill") or first_token_at:
        queued_ms = sum(wait.spent_ms.values()) - wait.spent_ms.get("prefill", 0)
        admitted_at = min(round_.placed_at + queued_ms / 1000, before_ends)
        phases = [("waiting", admitted_at), ("prefill", before_ends)]
    else:
        phases = [("waiting", before_ends)]
    return [*phases, ("decode", ended_at)] if first_token_at else phases


def request(entry: Entry, slo: Slo, now: float) -> Json:
    round_, decision = entry.round, entry.round.decision
    started_at, first_token_at = round_.started_at, _first_token_at(entry)
    tbt_s = None
    if first_token_at and round_.output_tokens > 1:
        tbt_s = ((round_.ended_at or now) - first_token_at) / (round_.output_tokens - 1)
    return {
        "request_id": round_.request_id,
        "trace_id": round_.trace_id,
        "user": round_.user,
        "session": round_.session,
        "model": round_.model,
        "endpoint": round_.endpoint,
        "is_stream": round_.is_stream,
        "worker": decision and decision.worker.link.url,
        "reason": decision and decision.reason,
        "num_attempts": round_.num_attempts,
        "status": round_.ended_at and round_.status,
        "meets_slo": meets_slo(round_, slo, now),
        "duration_s": (round_.ended_at or now) - started_at,
        "dispatch_s": (round_.placed_at or started_at) - started_at,
        "ttft_s": first_token_at and first_token_at - started_at,
        "allowed_ttft_s": slo.ttft_ms(round_.prompt_tokens) / 1000,
        "tbt_s": tbt_s,
        "allowed_tbt_s": slo.tbt_ms / 1000,
        "prompt_tokens": round_.prompt_tokens,
        "cached_tokens": round_.cached_tokens,
        "output_tokens": round_.output_tokens,
        "is_prompt_estimated": round_.is_prompt_estimated,
        "is_output_estimated": round_.is_output_estimated,
        "tools": round_.tools,
        "wait": entry.wait and _wait(entry.wait),
    }


def _wait(wait: wire.Wait) -> Json:
    return {
        "spent_s": {cause: ms / 1000 for cause, ms in wait.spent_ms.items()},
        "cause": wait.cause,
        "prompt_tokens": wait.prompt_tokens,
        "reused_tokens": wait.reused_tokens,
    }

"""What the page is sent about workers, sessions and requests."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Iterable

from coda.gateway.dashboard import trends
from coda.gateway.dashboard.trends import Json, Trends
from coda.gateway.history import explain
from coda.gateway.history.ledger import Ledger
from coda.gateway.history.record import Record
from coda.gateway.workers.pool import Pool
from coda.gateway.workers.worker import Worker

MAX_SESSIONS = 24
MAX_ROUNDS = 60
"""Only this many of a session's latest rounds are shown."""
_PHASES = ("waiting", "prefill", "unknown", "decode", "stalled")


def policies(pool: Pool, ledger: Ledger, figures: Trends) -> list[Json]:
    """For each model, preset and mode: all that was served so, even by a worker that has gone."""
    groups = figures.summaries("model", "preset", "mode")
    members: dict[tuple[str, ...], list[Worker]] = defaultdict(list)
    for worker in pool.workers:
        policy = ledger.last_policy(worker)
        served = [(model, *policy) for model in worker.models if (model, *policy) in groups]
        for key in served or [(next(iter(worker.models), ""), *policy)]:
            members[key].append(worker)
    return [
        {
            **dict(zip(("model", "preset", "mode"), key, strict=True)),
            "num_workers": len(members[key]),
            "num_down": sum(not worker.is_healthy for worker in members[key]),
            **groups[key],
        }
        for key in sorted({*groups, *members})
        if key[1]
    ]


def workers(pool: Pool, ledger: Ledger, figures: Trends) -> list[Json]:
    """A worker's figures are only those under its present policy."""
    groups, rows = figures.summaries("worker", "preset", "mode"), []
    for worker in pool.workers:
        url, (preset, mode) = worker.link.url, ledger.last_policy(worker)
        row = {"url": url, "preset": preset, "mode": mode, "is_leaving": pool.is_leaving(worker)}
        rows.append(row | _state(worker) | groups[url, preset, mode])
    return rows


def _state(worker: Worker) -> Json:
    state: Json = {
        "is_healthy": worker.is_healthy,
        "is_draining": worker.is_draining,
        "fault": worker.fault,
        "num_open": len(worker.tickets),
        "load": worker.load,
    }
    if worker.is_healthy and (snapshot := worker.snapshot):
        state["version"], state["num_waiting"] = snapshot.coda_version, snapshot.num_waiting
        state["tiers"] = {
            name: [usage.used_bytes, usage.capacity_bytes] for name, usage in snapshot.tiers.items()
        }
        if drafts := snapshot.drafts:
            state["drafts"] = {
                "method": drafts.method,
                "tokens_per_step": snapshot.tokens_per_step,
                "accepted": drafts.accepted / drafts.verified if drafts.verified else None,
            }
    return state


def sessions(
    records: Iterable[Record], since_ms: float, until_ms: float, service_class: str
) -> Json:
    """The sessions that were active in the span.

    Of too many, those of `service_class` are kept first, and then those that waited longest.
    """
    rows: defaultdict[str, list[Record]] = defaultdict(list)
    longest_ms: dict[str, int] = {}
    for record in records:
        key = (record.session or str(record.id)) + "+" * record.is_side_call
        rows[key].append(record)
        if record.ended_ms >= since_ms:
            waited_ms = record.duration_ms - record.parts_ms.get("decode", 0)
            longest_ms[key] = max(waited_ms, longest_ms.get(key, 0))
    chosen = heapq.nlargest(
        MAX_SESSIONS,
        longest_ms,
        key=lambda key: (rows[key][0].service_class == service_class, longest_ms[key]),
    )
    shown = [_session(key, rows[key][:MAX_ROUNDS][::-1], until_ms) for key in chosen]
    shown.sort(key=lambda row: (row["user"], row["key"]))
    return {"total": len(longest_ms), "shown": shown}


def _session(key: str, records: list[Record], until_ms: float) -> Json:
    last = records[-1]
    name = last.session[-6:] if last.session else "no session"
    next_arrivals_ms = [*(record.arrived_ms for record in records[1:]), until_ms]
    return {
        "key": key,
        "user": last.user,
        "name": f"{name}, aside" if last.is_side_call else name,
        "rounds": [
            {
                "row": str(record.id),  # Too large for a JavaScript number.
                "started_at": record.arrived_ms / 1000,
                "phases": _phases(record),
                "met_slo": record.met_slo,
                "tools": record.tools[:3],
                "next_at": next_ms / 1000,
            }
            for record, next_ms in zip(records, next_arrivals_ms, strict=True)
        ],
    }


def _phases(record: Record) -> list[tuple[str, float]]:
    """Each kind of time, in seconds. Pauses come last: only their sum is known."""
    by_kind: Counter[str] = Counter()
    for name, ms in record.parts_ms.items():
        by_kind[explain.part(name).kind] += ms
    return [(kind, by_kind[kind] / 1000) for kind in _PHASES if by_kind[kind]]


def listed(record: Record) -> Json:
    largest = max(record.parts_ms, key=record.parts_ms.__getitem__, default="")
    return {
        "row": str(record.id),
        "at": record.arrived_ms / 1000,
        "request_id": record.request_id,
        "user": record.user,
        "tone": explain.tone(record),
        "outcome": explain.outcome(record),
        "duration_s": record.duration_ms / 1000,
        "largest_part": explain.part(largest).title if record.worker and largest else "",
    }


def request(record: Record) -> Json:
    policy = f"{record.preset}, {record.mode}" if record.mode else record.preset
    facts = {
        "Duration": explain.duration(record.duration_ms),
        "Longest gap": record.first_token_ms is not None
        and explain.duration(record.longest_gap_ms),
        "Tools called": ", ".join(record.tools),
        "User": record.user,
        "Team": record.team,
        "Class": record.service_class,
        "Client": record.client,
        "Model": record.model,
        "Policy": policy,
        "API": record.endpoint + ", streamed" * record.is_stream,
        "Request id": record.request_id,
        "Answer's id": record.response_id,
        "Trace id": record.trace_id,
        "Session": record.session,
    }
    return {
        "at": record.arrived_ms / 1000,
        "tone": explain.tone(record),
        "verdict": explain.verdict(record),
        "parts": trends.parts(record.parts_ms),
        "circumstances": list(explain.circumstances(record)),
        "facts": [(name, value) for name, value in facts.items() if value],
    }

"""The engine's answers to the API process, which asks between two steps."""

import uuid
from itertools import count, islice
from typing import TYPE_CHECKING, Any

import msgspec

from coda.policy.admission import Prefix
from coda.policy.reclaim import Session
from coda.wire import Residency, RoundEnd, Snapshot

if TYPE_CHECKING:
    from coda.engine.scheduler import CodaScheduler

MAX_PUBLISHED_SESSIONS = 256
"""Each costs the engine's loop some microseconds a snapshot."""


class Telemetry:
    def __init__(self, scheduler: "CodaScheduler") -> None:
        self._scheduler = scheduler
        self._boot_id, self._sequence = uuid.uuid4().hex, count(1)
        self._prefixes: dict[Session, Prefix] = {}

    def snapshot(self) -> Snapshot:
        scheduler = self._scheduler
        num_running, num_waiting = scheduler.get_request_counts()
        return Snapshot(
            boot_id=self._boot_id,
            sequence=next(self._sequence),
            progress=scheduler.counters["scheduled_tokens"],
            num_running=num_running,
            num_waiting=num_waiting,
            decode_lengths=[
                r.num_computed_tokens + 1 for r in scheduler.running if not r.is_prefill_chunk
            ],
            sessions=self._resident_sessions(),
        )

    def _resident_sessions(self) -> dict[str, Residency]:
        scheduler, resident = self._scheduler, {}
        if scheduler.residency is None:
            return {}
        guesses, self._prefixes = self._prefixes, {}
        for key, session in islice(scheduler.sessions.named(), MAX_PUBLISHED_SESSIONS):
            hashes = session.block_hashes
            gpu, dram, peer, disk = self._prefixes[session] = scheduler.residency.locate(
                hashes, len(hashes) * scheduler.block_size, guesses.get(session, Prefix())
            )
            if gpu or dram or peer or disk:
                resident[key] = Residency(gpu, dram + peer, disk)
        return resident


def install() -> None:
    """Relies on `call_utility_async` finding its method on `EngineCore` by name."""
    from vllm.v1.engine.core import EngineCore

    def coda_snapshot(core: Any) -> bytes:
        if not hasattr(core, "coda_telemetry"):
            core.coda_telemetry = Telemetry(core.scheduler)
        return msgspec.json.encode(core.coda_telemetry.snapshot())

    def coda_round_ends(core: Any, body: bytes) -> None:
        for end in msgspec.json.decode(body, type=list[RoundEnd]):
            core.scheduler.sessions.end_round(end.session, end.tools)

    def coda_counters(core: Any) -> dict[str, int]:
        steps = core.model_executor.collective_rpc(_steps_by_plan)[0]
        return {**core.scheduler.counters, **{f"plan:{plan}": n for plan, n in steps.items()}}

    for method in (coda_snapshot, coda_round_ends, coda_counters):
        setattr(EngineCore, method.__name__, method)


def _steps_by_plan(worker: object) -> dict[str, int]:
    from coda.engine.attention.planner import steps_by_plan

    return steps_by_plan()

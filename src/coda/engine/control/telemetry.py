"""The engine's answers to the API process, which asks between two steps."""

import uuid
from itertools import count, islice
from typing import TYPE_CHECKING, Any

import msgspec

from coda.engine.admission.gates import room_tokens
from coda.engine.attention.report import AttentionReports
from coda.engine.compat import versions
from coda.engine.control import switching
from coda.engine.tiers.peers import host_id
from coda.policy.admission import Prefix
from coda.policy.reclaim import Session
from coda.wire import ACTIVE, Residency, RoundEnd, Snapshot, TierUsage, Wait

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
        """What routing needs."""
        scheduler, sessions, room, host = self._scheduler, {}, None, ""
        with scheduler.guard:
            sessions, room = self._resident_sessions(), self._room_tokens()
            if scheduler.tiers and switching.mode(scheduler) == ACTIVE:
                host = host_id()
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
            sessions=sessions,
            knows_sessions=scheduler.residency is not None,
            room_tokens=room,
            host=host,
        )

    def full_snapshot(self) -> Snapshot:
        """With what operators look at."""
        scheduler, tiers = self._scheduler, {}
        with scheduler.guard:
            tiers = self._usage()
        return msgspec.structs.replace(
            self.snapshot(),
            coda_version=versions.coda(),
            preset=scheduler.preset_name,
            mode=switching.mode(scheduler),
            tiers=tiers,
            waits=self._waits(),
            observed=dict(scheduler.guard.observed),
        )

    def end_rounds(self, ends: list[RoundEnd]) -> None:
        if self._scheduler.guard.is_sound:
            with self._scheduler.guard:
                for end in ends:
                    self._scheduler.sessions.end_round(end.session, end.tools)

    def _room_tokens(self) -> int | None:
        scheduler, layout = self._scheduler, self._scheduler.layout
        if scheduler.frontier is None or layout is None:
            return None
        per_block, capacity = scheduler.block_size, scheduler.cache_config.kv_cache_size_tokens
        if capacity and len(layout.groups) > 1:
            per_block = capacity / layout.pool.num_gpu_blocks
        usable = scheduler._usable_blocks()
        return room_tokens(scheduler.frontier, scheduler.waiting, usable, per_block)

    def _usage(self) -> dict[str, TierUsage]:
        """On the GPU, cached blocks that no request holds count as free."""
        layout, tiers = self._scheduler.layout, self._scheduler.tiers
        usage = tiers.usage() if tiers else {}
        if layout is None:
            return usage
        size, total = layout.block_bytes, layout.pool.num_gpu_blocks - 1  # One is the null block.
        used = total - layout.pool.get_num_free_blocks()
        return {"gpu": TierUsage(used * size, total * size), **usage}

    def _waits(self) -> list[Wait]:
        with self._scheduler.waits_guard:
            return self._scheduler.waits.report() if self._scheduler.waits else []
        return []

    def _resident_sessions(self) -> dict[str, Residency]:
        scheduler, resident = self._scheduler, {}
        if scheduler.residency is None:
            return {}
        guesses, self._prefixes = self._prefixes, {}
        for key, session in islice(scheduler.sessions.named(), MAX_PUBLISHED_SESSIONS):
            hashes = session.block_hashes
            gpu, dram, peer, disk = self._prefixes[session] = scheduler.residency.locate(
                hashes, len(hashes) * scheduler.hash_block_size, guesses.get(session, Prefix())
            )
            if scheduler.guard.is_observing:  # It would recompute these.
                dram = peer = disk = 0
            if gpu or dram or peer or disk:
                resident[key] = Residency(gpu, dram + peer, disk)
        return resident


def install() -> None:
    """Relies on `call_utility_async` finding its method on `EngineCore` by name."""
    from vllm.v1.engine.core import EngineCore

    def telemetry(core: Any) -> Telemetry:
        if not hasattr(core, "coda_telemetry"):
            core.coda_telemetry = Telemetry(core.scheduler)
        return core.coda_telemetry

    def attention(core: Any) -> AttentionReports:
        if not hasattr(core, "coda_attention"):
            core.coda_attention = AttentionReports(core)
        return core.coda_attention

    def coda_snapshot(core: Any) -> bytes:
        return msgspec.json.encode(telemetry(core).full_snapshot())

    def coda_round_ends(core: Any, body: bytes) -> None:
        telemetry(core).end_rounds(msgspec.json.decode(body, type=list[RoundEnd]))

    def coda_counters(core: Any) -> dict[str, dict[str, int]]:
        return {
            "scheduler": dict(core.scheduler.counters),
            "observed": dict(core.scheduler.guard.observed),
            "attention_steps": attention(core).latest().steps,
        }

    def coda_status(core: Any) -> bytes:
        return msgspec.json.encode(switching.status(core.scheduler, attention(core).current()))

    def coda_switch(core: Any, name: str | None, observe: bool | None) -> bool:
        return switching.switch(core.scheduler, name, observe)

    for method in (coda_snapshot, coda_round_ends, coda_counters, coda_status, coda_switch):
        setattr(EngineCore, method.__name__, method)

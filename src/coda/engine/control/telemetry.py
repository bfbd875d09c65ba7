"""The engine's answers to the API process, which asks between two steps."""

import uuid
from collections.abc import Callable
from concurrent.futures import Future
from itertools import count, islice
from typing import Any

import msgspec

from coda.engine.attention.report import AttentionReport, AttentionReports
from coda.engine.compat import versions
from coda.engine.compat.patches import patch
from coda.engine.control import switching
from coda.engine.controller import Controller
from coda.engine.tiers.peers import host_id
from coda.policy.admission import Prefix
from coda.policy.reclaim import Session
from coda.wire import (
    ACTIVE,
    Account,
    Context,
    Drafts,
    HandOver,
    Residency,
    RoundEnd,
    Snapshot,
    TierUsage,
    Wait,
)

MAX_PUBLISHED_SESSIONS = 256
"""Each session in a snapshot costs the engine's loop some microseconds."""


class Telemetry:
    def __init__(self, controller: Controller) -> None:
        self._controller, self._view = controller, controller.view
        self._boot_id, self._sequence = uuid.uuid4().hex, count(1)
        self._prefixes: dict[Session, Prefix] = {}

    def snapshot(self) -> Snapshot:
        """The part of a snapshot that routing needs."""
        controller, sessions, room, host = self._controller, {}, None, ""
        num_background = interactive_room = remote = None
        kv_format = ""
        with controller.guard:
            sessions = self._resident_sessions()
            if controller.frontier:
                room = self._as_tokens(controller.frontier.spare_blocks())
            if controller.classes and (num_background := controller.classes.num_background):
                interactive_room = self._as_tokens(controller.classes.interactive_spare_blocks())
            if (tiers := controller.tiers) and switching.mode(controller) == ACTIVE:
                host, kv_format = host_id(), tiers.fingerprint[:16] if controller.adopter else ""
                if controller.prices and tiers.remote and tiers.remote.exchange.address:
                    remote = controller.prices.report(tiers.remote.exchange.address)
        num_running, num_waiting = self._view.request_counts()
        return Snapshot(
            boot_id=self._boot_id,
            sequence=next(self._sequence),
            progress=controller.counters["scheduled_tokens"],
            num_running=num_running,
            num_waiting=num_waiting,
            decode_lengths=[
                r.num_computed_tokens + self._view.tokens_per_step.scheduled
                for r in self._view.running
                if not r.is_prefill_chunk
            ],
            tokens_per_step=self._view.tokens_per_step.mean,
            sessions=sessions,
            knows_sessions=controller.residency is not None,
            room_tokens=room,
            num_background=num_background,
            interactive_room_tokens=interactive_room,
            host=host,
            kv_format=kv_format,
            remote=remote,
        )

    def full_snapshot(
        self, attention: AttentionReport | None = None, seen: int | None = None
    ) -> Snapshot:
        """The snapshot for routing, plus what the history, the dashboard and the metrics need.

        `seen` is the sequence number of the asker's last snapshot.
        """
        controller, tiers, snapshot = self._controller, {}, self.snapshot()
        with controller.guard:
            tiers = self._usage()
        return msgspec.structs.replace(
            snapshot,
            coda_version=versions.coda(),
            preset=controller.preset_name,
            mode=switching.mode(controller),
            off=[*controller.without, *switching.failed(controller, attention)],
            tiers=tiers,
            waits=self._waits(),
            accounts=self._accounts(snapshot.sequence, seen),
            observed=dict(controller.guard.observed),
            drafts=self._drafts(),
        )

    def end_rounds(self, ends: list[RoundEnd]) -> None:
        if self._controller.guard.is_sound:
            with self._controller.guard:
                for end in ends:
                    self._controller.sessions.end_round(end.session, end.tools)

    def context(self, session: str) -> Context | None:
        adopter = self._controller.adopter
        return adopter.describe(session) if adopter else None

    def adopt(self, handed: HandOver, on_end: Callable[[int], None]) -> None:
        """`on_end` is not called if the policies fail meanwhile."""
        controller = self._controller
        if controller.adopter is None or switching.mode(controller) != ACTIVE:
            return on_end(0)
        with controller.guard:
            controller.adopter.adopt(handed, on_end)

    def _as_tokens(self, num_blocks: int) -> int:
        view, layout = self._view, self._controller.layout
        per_block, capacity = view.block_size, view.config.cache_config.kv_cache_size_tokens
        if capacity and layout and len(layout.groups) > 1:
            per_block = capacity / layout.pool.num_gpu_blocks
        return int(num_blocks * per_block)

    def _usage(self) -> dict[str, TierUsage]:
        """On the GPU, cached blocks that no request holds count as free."""
        layout, tiers = self._controller.layout, self._controller.tiers
        usage = tiers.usage() if tiers else {}
        if layout is None:
            return usage
        size, total = layout.block_bytes, layout.pool.num_gpu_blocks - 1  # One is the null block.
        used = total - layout.pool.get_num_free_blocks()
        return {"gpu": TierUsage(used * size, total * size), **usage}

    def _drafts(self) -> Drafts | None:
        if not (drafter := self._view.config.speculative_config):
            return None
        counters = self._controller.counters
        return Drafts(
            method=str(drafter.method),
            max_drafts=drafter.num_speculative_tokens,
            verified=counters["drafts_verified"],
            accepted=counters["drafts_accepted"],
        )

    def _waits(self) -> list[Wait]:
        waits, guard = self._controller.waits, self._controller.waits_guard
        if waits and guard.is_sound:
            with guard:
                return waits.report()
        return []

    def _accounts(self, sequence: int, seen: int | None) -> list[Account] | None:
        controller = self._controller
        is_on = controller.waits and controller.waits_guard.is_sound
        return controller.accounts.report(sequence, seen) if is_on else None

    def _resident_sessions(self) -> dict[str, Residency]:
        controller, resident = self._controller, {}
        if controller.residency is None:
            return {}
        guesses, self._prefixes = self._prefixes, {}
        for key, session in islice(controller.sessions.named(), MAX_PUBLISHED_SESSIONS):
            hashes = session.block_hashes
            gpu, dram, peer, disk = self._prefixes[session] = controller.residency.locate(
                hashes, len(hashes) * self._view.hash_block_size, guesses.get(session, Prefix())
            )
            if controller.guard.is_observing:  # An observing worker reads no lower tier.
                dram = peer = disk = 0
            if gpu or dram or peer or disk:
                resident[key] = Residency(gpu, dram + peer, disk)
        return resident


def install() -> None:
    """Relies on `call_utility_async` finding its method on `EngineCore` by name."""
    from vllm.v1.engine.core import EngineCore

    def telemetry(core: Any) -> Telemetry:
        if not hasattr(core, "coda_telemetry"):
            core.coda_telemetry = Telemetry(core.scheduler.coda)
        return core.coda_telemetry

    def attention(core: Any) -> AttentionReports:
        if not hasattr(core, "coda_attention"):
            core.coda_attention = AttentionReports(core)
        return core.coda_attention

    def coda_snapshot(core: Any, seen: int | None = None) -> bytes:
        return msgspec.json.encode(telemetry(core).full_snapshot(attention(core).known, seen))

    def coda_round_ends(core: Any, body: bytes) -> None:
        telemetry(core).end_rounds(msgspec.json.decode(body, type=list[RoundEnd]))

    def coda_context(core: Any, session: str) -> bytes:
        return msgspec.json.encode(telemetry(core).context(session))

    def coda_hand_over(core: Any, body: bytes) -> Future[int]:
        """vLLM sends the answer once the future has it."""
        adopted: Future[int] = Future()
        telemetry(core).adopt(msgspec.json.decode(body, type=HandOver), adopted.set_result)
        return adopted

    def coda_counters(core: Any) -> dict[str, dict[str, int]]:
        fetcher = core.scheduler.coda.fetcher
        return {
            "remote_fetches": dict(fetcher.outcomes) if fetcher else {},
            "scheduler": dict(core.scheduler.coda.counters),
            "observed": dict(core.scheduler.coda.guard.observed),
            "attention_steps": attention(core).latest().steps,
        }

    def coda_status(core: Any) -> bytes:
        return msgspec.json.encode(switching.status(core.scheduler.coda, attention(core).current()))

    def coda_switch(core: Any, name: str | None, observe: bool | None) -> bool:
        return switching.switch(core.scheduler.coda, name, observe)

    methods = coda_snapshot, coda_round_ends, coda_counters, coda_status, coda_switch
    patch(EngineCore, **{m.__name__: m for m in (*methods, coda_context, coda_hand_over)})

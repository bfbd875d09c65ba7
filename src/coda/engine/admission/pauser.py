"""Finds a running request whose pause would let an urgent one in. vLLM then preempts it."""

from itertools import dropwhile
from math import inf

from vllm.v1.core.kv_cache_utils import KVCacheBlock, get_block_hash
from vllm.v1.request import Request

from coda.engine.admission.frontier import Frontier
from coda.engine.admission.queue import reorderable_requests
from coda.engine.admission.slo_gate import SloGate
from coda.engine.compat.view import SchedulerView
from coda.engine.mechanism import Mechanism
from coda.policy.pausing import choose_pause, first_without_room
from coda.wire import user_of


class Pauser(Mechanism):
    """Looks at the queue only when that has grown, or when a deadline has come near."""

    def __init__(self, view: SchedulerView, gate: SloGate, frontier: Frontier) -> None:
        self._view, self._gate, self._frontier = view, gate, frontier
        self.wake_at_ms = -inf
        self.chosen: Request | None = None
        """The request to pause in this step."""

    def on_arrival(self, request: Request) -> None:
        self.wake_at_ms = -inf

    def on_preemption(self, request: Request) -> None:
        self.wake_at_ms = -inf

    def before_step(self) -> None:
        now_ms = self._view.now_ms()
        is_due = now_ms >= self.wake_at_ms and self._view.can_pause()
        self.chosen = self.choose(now_ms) if is_due else None

    def choose(self, now_ms: float) -> Request | None:
        view, gate = self._view, self._gate
        if not view.waiting:
            self.wake_at_ms = inf
            return None
        needs, usable = gate.needs(reorderable_requests(view), now_ms), view.usable_blocks()
        heavy = gate.heavy_users(needs)
        contenders = gate.contenders(needs, heavy, now_ms)
        urgent = gate.policy.urgent(contenders)
        self.wake_at_ms = now_ms + gate.policy.next_urgent_ms(contenders, urgent)
        urgent = [c for c in urgent if not self._is_stuck(view.requests[c.request_id], now_ms)]
        if (wanted := first_without_room(gate.policy, urgent, gate.room(usable))) is None:
            return None

        taker, yielding = view.requests[wanted.request_id], () if wanted.is_heavy else heavy
        hashes = set(taker.block_hashes)

        def makes_room(request_id: str) -> bool:
            blocks = usable + self._num_freed_blocks(request_id, hashes)
            return gate.policy.fits(wanted, gate.room(blocks, without=view.requests[request_id]))

        able = (r for r in view.running if r.priority == taker.priority and _can_resume(r))
        decoders = (
            gate.paces.decoder(r, must_yield, now_ms)
            for r in able
            if (must_yield := user_of(r.session_id) in yielding)
            or wanted.is_at_limit
            or not gate.has_waited_its_share(r, now_ms)
        )
        if (chosen := choose_pause(decoders, makes_room, self._resume_ms)) is None:
            return None
        gate.paces.of(taker).given_room_ms = now_ms
        return view.requests[chosen]

    def _is_stuck(self, request: Request, now_ms: float) -> bool:
        """Whether it has just been given room, and waits for the disk or its grammar instead."""
        pace = self._gate.paces.of(request)
        return request in self._view.deferred and now_ms < pace.given_room_ms + pace.allowed_ms

    def _resume_ms(self, request_id: str) -> float:
        request = self._view.requests[request_id]
        return self._frontier.cost()(request.num_tokens, self._frontier.kept_prefix(request))

    def _num_freed_blocks(self, request_id: str, wanted: set[bytes]) -> int:
        """The blocks that it alone holds, except a prefix that the urgent request will reuse."""
        groups = self._view.kv_cache_manager.get_blocks(request_id).blocks

        def is_wanted(block: KVCacheBlock) -> bool:
            return block.block_hash is not None and get_block_hash(block.block_hash) in wanted

        own = ([b for b in group if b.ref_cnt == 1 and not b.is_null] for group in groups)
        return sum(len(list(dropwhile(is_wanted, blocks))) for blocks in own)


def _can_resume(request: Request) -> bool:
    """Whether it decodes and may read the tiers. Streamed input has no pace to judge it by."""
    is_excluded = request.is_prefill_chunk or request.resumable or request.skip_reading_external_kv
    return bool(request.num_output_tokens) and not is_excluded

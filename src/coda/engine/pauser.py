"""Finds a running request whose pause would let an urgent one in. vLLM then preempts it."""

from collections.abc import Collection, Sequence
from math import inf

from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.request import Request

from coda.engine.frontier import Frontier
from coda.engine.slo_gate import SloGate
from coda.policy.pausing import Decoder, pause_order
from coda.policy.slo_first import URGENT_SHARE, Contender
from coda.wire import user_of


class Pauser:
    """It looks at the queue only when that has grown, or a deadline has come near."""

    def __init__(self, gate: SloGate, frontier: Frontier, manager: KVCacheManager) -> None:
        self._gate, self._frontier, self._manager = gate, frontier, manager
        self.wake_at_ms = -inf

    def on_queued(self) -> None:
        self.wake_at_ms = -inf

    def choose(
        self, waiting: Collection[Request], running: Sequence[Request], usable: int, now_ms: float
    ) -> Request | None:
        """Never several for one: in the same room, short contexts decode more tokens."""
        if not waiting:
            self.wake_at_ms = inf
            return None
        gate, heavy = self._gate, self._gate.heavy_users(waiting)
        contenders = gate.contenders(gate.needs(waiting, now_ms), heavy, now_ms)
        urgent = gate.policy.urgent(contenders)
        retry_ms = min((URGENT_SHARE / 2 * c.allowed_ms for c in urgent), default=inf)
        self.wake_at_ms = now_ms + min(retry_ms, gate.policy.next_urgent_ms(contenders))
        if (wanted := self._first_without_room(urgent, usable)) is None:
            return None

        priority = next(iter(waiting)).priority
        able = {r.request_id: r for r in running if r.priority >= priority and _can_resume(r)}
        yielding = set() if wanted.is_heavy else heavy
        for decoder in pause_order(self._decoder(r, yielding, now_ms) for r in able.values()):
            request = able[decoder.request_id]
            room = gate.room(usable + self._num_own_blocks(request), without=request)
            if gate.policy.fits(wanted, room) and decoder.is_cheap(self._resume_ms(request)):
                return request
        return None

    def _first_without_room(self, urgent: list[Contender], usable: int) -> Contender | None:
        """Its size includes that of those before it."""
        room, blocks, tokens = self._gate.room(usable), 0, 0
        for contender in urgent:
            blocks, tokens = blocks + contender.num_blocks, tokens + contender.num_tokens
            wanted = contender._replace(num_blocks=blocks, num_tokens=tokens)
            if not self._gate.policy.fits(wanted, room):
                return wanted
        return None

    def _decoder(self, request: Request, yielding: set[str], now_ms: float) -> Decoder:
        pace = self._gate.paces.of(request)
        return Decoder(
            request.request_id,
            request.num_output_tokens,
            pace.allowed_ms,
            slack_ms=self._gate.paces.due_ms(request) - now_ms,
            is_late=pace.is_late,
            must_yield=user_of(request.session_id) in yielding,
        )

    def _resume_ms(self, request: Request) -> float:
        return self._frontier.cost()(request.num_tokens, self._frontier.kept_prefix(request))

    def _num_own_blocks(self, request: Request) -> int:
        groups = self._manager.get_blocks(request.request_id).blocks
        return sum(block.ref_cnt == 1 and not block.is_null for group in groups for block in group)


def _can_resume(request: Request) -> bool:
    """It decodes, and may read the tiers. One that streams its input has no pace to judge by."""
    is_excluded = request.is_prefill_chunk or request.resumable or request.skip_reading_external_kv
    return bool(request.num_output_tokens) and not is_excluded

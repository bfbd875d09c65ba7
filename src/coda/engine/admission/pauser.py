"""Finds a running request whose pause would let an urgent one in. vLLM then preempts it."""

from collections.abc import Sequence
from itertools import dropwhile
from math import inf

from vllm.v1.core.kv_cache_utils import KVCacheBlock, get_block_hash
from vllm.v1.request import Request

from coda.engine.admission.frontier import Frontier
from coda.engine.admission.queue import reorderable_requests
from coda.engine.admission.slo_gate import SloGate
from coda.engine.mechanism import Mechanism
from coda.engine.view import SchedulerView
from coda.policy.pausing import Decoder, pause_order
from coda.policy.slo_first import URGENT_SHARE, Contender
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
        view, now_ms, self.chosen = self._view, self._view.now_ms(), None
        if now_ms >= self.wake_at_ms and view.can_pause():
            waiting = reorderable_requests(view)
            self.chosen = self.choose(waiting, view.running, view.usable_blocks(), now_ms)

    def choose(
        self, waiting: Sequence[Request], running: Sequence[Request], usable: int, now_ms: float
    ) -> Request | None:
        """Never several for one: in the same room, short contexts decode more tokens."""
        if not waiting:
            self.wake_at_ms = inf
            return None
        gate, needs = self._gate, self._gate.needs(waiting, now_ms)
        heavy = gate.heavy_users(needs)
        requests = {r.request_id: r for r in needs}
        contenders = gate.contenders(needs, heavy, now_ms)
        urgent = gate.policy.urgent(contenders)
        retry_ms = min((URGENT_SHARE / 2 * c.allowed_ms for c in urgent), default=inf)
        self.wake_at_ms = now_ms + min(retry_ms, gate.policy.next_urgent_ms(contenders))
        urgent = [c for c in urgent if not self._is_stuck(requests[c.request_id], now_ms)]
        if (wanted := self._first_without_room(urgent, usable)) is None:
            return None

        taker = requests[wanted.request_id]
        able = {r.request_id: r for r in running if r.priority == taker.priority and _can_resume(r)}
        yielding = set() if wanted.is_heavy else heavy
        hashes = set(taker.block_hashes)
        for decoder in pause_order(self._decoder(r, yielding, now_ms) for r in able.values()):
            request = able[decoder.request_id]
            room = gate.room(usable + self._num_freed_blocks(request, hashes), without=request)
            if gate.policy.fits(wanted, room) and decoder.is_cheap(self._resume_ms(request)):
                gate.paces.of(taker).given_room_ms = now_ms
                return request
        return None

    def _is_stuck(self, request: Request, now_ms: float) -> bool:
        """It was given room a moment ago, and waits for something else: the disk, or a grammar."""
        pace = self._gate.paces.of(request)
        return request in self._view.deferred and now_ms < pace.given_room_ms + pace.allowed_ms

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

    def _num_freed_blocks(self, request: Request, wanted: set[bytes]) -> int:
        """Those that it alone holds, but for a prefix in `wanted`: the taker counts on that."""
        groups = self._view.kv_cache_manager.get_blocks(request.request_id).blocks

        def is_wanted(block: KVCacheBlock) -> bool:
            return block.block_hash is not None and get_block_hash(block.block_hash) in wanted

        own = ([b for b in group if b.ref_cnt == 1 and not b.is_null] for group in groups)
        return sum(len(list(dropwhile(is_wanted, blocks))) for blocks in own)


def _can_resume(request: Request) -> bool:
    """It decodes, and may read the tiers. One that streams its input has no pace to judge by."""
    is_excluded = request.is_prefill_chunk or request.resumable or request.skip_reading_external_kv
    return bool(request.num_output_tokens) and not is_excluded

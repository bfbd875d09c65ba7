"""Follows the sessions, and tells the GPU, DRAM and disk whose KV to evict first."""

from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.request import Request

from coda.engine.admission.residency import Residency
from coda.engine.compat.view import SchedulerView
from coda.engine.kv.layout import Layout
from coda.engine.kv.reclaim import BlockReclaim
from coda.engine.kv.sessions import Sessions
from coda.engine.mechanism import Mechanism
from coda.engine.tiers.stack import Tiers
from coda.settings import Reclaim
from coda.wire import is_background, session_of


class Eviction(Mechanism):
    """Under LRU it changes nothing in vLLM, and only keeps `sessions` up to date."""

    def __init__(
        self,
        view: SchedulerView,
        sessions: Sessions,
        layout: Layout,
        tiers: Tiers | None,
        residency: Residency | None,
    ) -> None:
        self._manager, self._sessions, self._layout = view.kv_cache_manager, sessions, layout
        self._tiers, self._residency, self.reclaim = tiers, residency, Reclaim.LRU
        self.gpu: BlockReclaim | None = None
        self.by_class = False
        """Whether background sessions are evicted before interactive ones."""

    def set_reclaim(self, reclaim: Reclaim) -> None:
        """A change clears block ownership, which is rebuilt as each session sends a request."""
        if reclaim is self.reclaim:
            return
        if self.gpu:
            self.gpu.close()
        self._sessions.set_reclaim(reclaim)
        self.reclaim, self.gpu = reclaim, None
        if reclaim is not Reclaim.LRU:
            self.gpu = BlockReclaim(self._layout.pool, self._sessions, self._layout.windows)
        if self._tiers:
            self._tiers.dram.set_sessions(
                self._sessions if reclaim is Reclaim.SESSION_AWARE else None
            )

    def on_arrival(self, request: Request) -> None:
        key, hashes, tiers = session_of(request.session_id), request.block_hashes, self._tiers
        previous, num_shared = self._sessions.arrive(request.request_id, key, hashes)
        if session := self._sessions.of(request.request_id):
            session.is_background = self.by_class and is_background(request.session_id)
        if tiers and tiers.disk and self.reclaim is Reclaim.SESSION_AWARE:
            tiers.disk.evict_first(tiers.keys(previous, num_shared))
            tiers.disk.evict_last((self._residency or tiers).keys(hashes))

    def after_step(self, output: SchedulerOutput) -> None:
        for started in output.scheduled_new_reqs:
            self._sessions.start(started.req_id)

    def on_preemption(self, request: Request) -> None:
        self._claim_blocks(request.request_id)
        self._sessions.preempt(request.request_id)

    def on_finish(self, request: Request) -> None:
        self._claim_blocks(request.request_id)
        self._sessions.finish(request.request_id)

    def _claim_blocks(self, request_id: str) -> None:
        if self.gpu and (session := self._sessions.of(request_id)):
            self.gpu.claim(session, self._manager.get_blocks(request_id).blocks)

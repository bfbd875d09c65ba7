"""Builds the mechanisms that a policy asks for, and passes the scheduler's events to them."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from math import inf

from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request

from coda.costs.decode import DecodeCosts
from coda.costs.state import StateCosts
from coda.engine.admission.accounts import Accounts
from coda.engine.admission.admitter import Admitter, Observer
from coda.engine.admission.adopter import Adopter
from coda.engine.admission.classes import Classes
from coda.engine.admission.fetcher import Fetcher
from coda.engine.admission.frontier import Frontier
from coda.engine.admission.gates import Gate, RankingGate
from coda.engine.admission.hybrid import residency_of
from coda.engine.admission.lanes import Lane, LaneView
from coda.engine.admission.pauser import Pauser
from coda.engine.admission.prefetch import Prefetch
from coda.engine.admission.prices import Prices
from coda.engine.admission.residency import Residency
from coda.engine.admission.slo_gate import SloGate
from coda.engine.admission.waits import Waits
from coda.engine.compat.view import SchedulerView
from coda.engine.config import worker_settings
from coda.engine.drafts.eligibility import Eligibility
from coda.engine.drafts.sizing import Sizing
from coda.engine.eviction import Eviction
from coda.engine.guard import Guard
from coda.engine.kv.layout import Layout
from coda.engine.kv.sessions import Sessions
from coda.engine.log import logger
from coda.engine.mechanism import Mechanism
from coda.engine.tiers.stack import Tiers
from coda.policy.admission import FRONTIER, FewestBlocks, TieredAging
from coda.policy.classes import step_costs
from coda.policy.reclaim import Session
from coda.settings import Admission, Attention, Policy, PrefillCost, Reclaim, Speculation


class Controller:
    """All of Coda's decisions in one worker. No exception in a mechanism reaches vLLM: after one,
    the policies are off until a restart. Only `waits`, which decides nothing, fails by itself.
    """

    def __init__(
        self,
        view: SchedulerView,
        tiers: Tiers | None,
        state_costs: Callable[[], StateCosts],
        decode_costs: DecodeCosts | None,
        without: Collection[str] = (),
    ) -> None:
        """`without` names the parts of `compat/parts.py` to leave out, whatever the policy."""
        self.view, self.tiers, self.without, self._decode_costs = view, tiers, without, decode_costs
        self.settings = worker_settings(view.config)
        self.preset_name = self.settings.preset
        self.counters: Counter[str] = Counter()
        self.guard = Guard(on_failure=self._step_aside)
        self.sessions = Sessions(Reclaim.LRU, view.now_ms, self.guard)
        self._eligibility = view.config.speculative_config and Eligibility(view, self.settings)
        self.waits_guard = Guard("Explaining waits failed; serving on without.")
        self.accounts = Accounts(view)
        self.waits: Waits | None = None
        if "waits" not in without:
            self.waits = Waits(
                view, self.sessions, self._fits, self._is_holding, self.accounts.on_wait_end
            )
        if tiers and tiers.disk:
            tiers.disk.now_ms = view.now_ms
        self.layout: Layout | None = None
        self.residency: Residency | None
        self.eviction: Eviction | None
        self.sizing: Sizing | None
        self._step_aside()  # Until the mechanisms are built.
        with self.guard:
            self.layout = layout = Layout(
                view.config, view.kv_cache_manager, "hybrid" not in without
            )
            if layout.obstacle:
                logger.warning("%s: requests are admitted in vLLM's own order.", layout.obstacle)
            else:
                self.residency, self._state_costs = residency_of(layout, tiers), state_costs()
            self.eviction = Eviction(view, self.sessions, layout, tiers, self.residency)
            if tiers and tiers.peers and self.residency and "remote" not in without:
                self._build_moves(tiers, self.residency)
        self.set_policy(self.settings.policy, observe=self.settings.observe)
        if self.settings.observe:
            logger.info("Observing: every decision is vLLM's own.")

    def set_policy(self, policy: Policy, *, observe: bool) -> None:
        """Decide by `policy` from the next step on, or only count what it would decide."""
        self.policy, self.guard.is_observing = policy, observe
        # An observer still fills the tiers, to count what they would have saved.
        if self.tiers and "observing" not in self.without:
            self.tiers.allow_reads(not observe)
        if self.eviction is None:
            return
        with self.guard:
            self.eviction.set_reclaim(Reclaim.LRU if "reclaim" in self.without else policy.reclaim)
            moves = [m for m in (self.fetcher, self.adopter, self.prices) if m]
            self._mechanisms = [self.eviction, *moves, *self._build_admission(policy, observe)]
            if self.view.config.speculative_config:
                may_choose = bool(self.settings.drafter and policy.drafts.size_drafts)
                self.sizing = Sizing(
                    self.view, self.counters, self._left_out, may_choose=may_choose and not observe
                )
                self._mechanisms.append(self.sizing)
            self.eviction.by_class = self.classes is not None
            if policy.attention is not Attention.WHOLE and not observe:
                self._mechanisms.append(RowOrder(self.view))

    @property
    def wake_at_ms(self) -> float:
        """When a decision may change although nothing else has happened."""
        pause_ms = self.pauser.wake_at_ms if self.pauser and self.view.running else inf
        return min([pause_ms, *(part.wake_at_ms for part in (self.admitter, self.classes) if part)])

    @property
    def withholds_drafts(self) -> bool:
        """Whether the drafter that Coda started the worker with stands idle."""
        is_active = self.guard.is_sound and not self.guard.is_observing
        is_wanted = is_active and self.policy.speculation is not Speculation.OFF
        return self.settings.drafter is not None and not is_wanted

    @property
    def draft_schedule(self) -> Sequence[int] | None:
        """How many drafts vLLM is to make for the next step, by the number of requests."""
        return self.sizing.schedule if self.sizing else self.view.draft_schedule

    def on_arrival(self, request: Request) -> None:
        self._notify(lambda mechanism: mechanism.on_arrival(request))

    def on_queued(self, request: Request) -> None:
        if listener := self.classes or self.gate:
            with self.guard:
                listener.on_queued(request)

    def on_dequeued(self, request: Request) -> None:
        if listener := self.classes or self.gate:
            with self.guard:
                listener.on_dequeued(request)

    def before_step(self) -> Request | None:
        """Returns the running request to pause in this step, if any."""
        self._notify(lambda mechanism: mechanism.before_step())
        if self._eligibility:
            self._eligibility.withhold(from_all=self.withholds_drafts)
        if self.classes and self.classes.paused:
            return self.classes.paused
        if paused := self.pauser and self.pauser.chosen:
            self.counters["pauses"] += 1
        return paused

    def choose(self, head: Request) -> Request | None:
        """The request that vLLM should try next in place of `head`, or None to admit nobody."""
        with self.guard:
            if self.classes:
                return self.classes.choose()
            if self.admitter:
                return self.admitter.choose(head)
        return head

    def after_step(self, output: SchedulerOutput) -> None:
        self.counters["scheduled_tokens"] += output.total_num_scheduled_tokens
        if self._eligibility:
            self._eligibility.add_scopes(output)
        self._notify(lambda mechanism: mechanism.after_step(output))

    def on_output(self, step: SchedulerOutput, output: ModelRunnerOutput) -> None:
        if self.waits and self.waits_guard.is_sound:
            with self.waits_guard:
                self.accounts.on_step_end(step)
        if self.sizing:
            with self.guard:
                self.sizing.on_output(step, output)

    def on_preemption(self, request: Request) -> None:
        self._notify(lambda mechanism: mechanism.on_preemption(request))

    def on_finish(self, request: Request) -> None:
        self._notify(lambda mechanism: mechanism.on_finish(request))

    def on_cache_reset(self) -> None:
        if self.eviction and self.eviction.gpu:
            with self.guard:
                self.eviction.gpu.ownership.clear()

    def close(self) -> None:
        if self.tiers:
            self.tiers.close()

    def _notify(self, event: Callable[[Mechanism], None]) -> None:
        with self.guard:
            for mechanism in self._mechanisms:
                event(mechanism)
        if self.waits and self.waits_guard.is_sound:
            with self.waits_guard:
                event(self.waits)
                event(self.accounts)

    def _step_aside(self) -> None:
        """Leave every decision to vLLM. The hooks in the block pool and in DRAM read the guard."""
        self._mechanisms, self.residency, self.eviction = [], None, None
        self.frontier: Frontier | None = None
        self.gate: Gate | None = None
        self.admitter: Admitter | None = None
        self.pauser: Pauser | None = None
        self.prefetch: Prefetch | None = None
        self.classes: Classes | None = None
        self.sizing = None
        self.fetcher: Fetcher | None = None
        self.adopter: Adopter | None = None
        self.prices: Prices | None = None
        if self.tiers and self.tiers.remote:  # An open offer would keep its request waiting.
            for request_id in list(self.tiers.remote.offers):
                self.tiers.remote.withdraw(request_id)
        self.cache_aware = self.view.cache_aware
        """The window and the threshold of vLLM's cache-aware admission."""

    def _build_moves(self, tiers: Tiers, residency: Residency) -> None:
        """The parts that bring sessions from other workers. A change of policy leaves them be."""
        view, costs = self.view, self._state_costs
        if tiers.remote:
            self.fetcher = Fetcher(view, tiers, tiers.remote, residency, costs, self.guard)
            self.prices = Prices(view, tiers, self.fetcher, costs.prefill)
        self.adopter = Adopter(self.sessions, tiers, residency, self.fetcher, view.hash_block_size)

    def _build_admission(self, policy: Policy, observe: bool) -> list[Mechanism]:
        view, self.cache_aware = self.view, self.view.cache_aware
        self.gate = self.admitter = self.pauser = self.prefetch = self.classes = None
        if self.residency is None:
            return []
        with_context = policy.queueing.prefill_cost is PrefillCost.CONTEXT
        frontier = Frontier(view, self.residency, self.tiers, self._state_costs, with_context)
        order = Admission.FIFO if "admission" in self.without else policy.admission
        self.frontier = frontier
        if observe:
            self.gate = self._build_gate(order, policy, view, frontier, self.sessions.idle)
            self.admitter = Observer(view, frontier, self.gate or Gate(), self.guard.observed)
            return [m for m in (frontier, self.gate, self.admitter) if m]
        if order is Admission.CACHE_AWARE and not (view.by_priority or view.cache_aware[0]):
            self.cache_aware = FRONTIER, policy.queueing.cache_aware_threshold
        if self.tiers and policy.prefetch and "prefetch" not in self.without:
            self.prefetch = Prefetch(view, self.tiers, frontier, self._next_in_line)
        if not policy.classes or "classes" in self.without:
            self._build_order(order, view, frontier)
            parts = frontier, self.gate, self.admitter, self.pauser, self.prefetch
            return [m for m in parts if m]

        def build_lane(lane: LaneView, is_background: bool) -> Lane:
            if not is_background:
                self._build_order(order, lane, frontier)
                return Lane(lane, self.gate, self.admitter, self.pauser)
            # Nobody waits for these, so no pace bounds their steps, and none pauses another.
            unbounded = policy.override(bound_step=False)
            gate = self._build_gate(order, unbounded, lane, frontier, self._idle(True))
            admitter = Admitter(lane, frontier, gate, self.counters) if gate else None
            return Lane(lane, gate, admitter)

        costs = step_costs(self._state_costs.prefill, self._decode_costs)
        self.classes = Classes(
            policy, view, frontier, self.sessions, costs, self.counters, build_lane
        )
        return [m for m in (frontier, self.classes, self.prefetch) if m]

    def _build_order(self, order: Admission, view: SchedulerView, frontier: Frontier) -> None:
        """The gate, the admitter and the pauser of the interactive requests, which may be all."""
        self.gate = self._build_gate(order, self.policy, view, frontier, self._idle(False))
        if self.gate:
            self.admitter = Admitter(view, frontier, self.gate, self.counters)
        can_pause = self.tiers and self.policy.slo_first.pause and "pauses" not in self.without
        if can_pause and isinstance(self.gate, SloGate):
            self.pauser = Pauser(view, self.gate, frontier)

    def _build_gate(
        self,
        order: Admission,
        policy: Policy,
        view: SchedulerView,
        frontier: Frontier,
        idle_sessions: Callable[[], Iterator[Session]],
    ) -> Gate | None:
        """None where the order is vLLM's own."""
        queueing = policy.queueing
        match order:
            case Admission.TIERED_AGING:
                return RankingGate(TieredAging(queueing.tau_ms, queueing.max_wait_ms), frontier)
            case Admission.FEWEST_BLOCKS:
                return RankingGate(FewestBlocks(), frontier)
            case Admission.SLO_FIRST:
                return SloGate(policy, view, frontier, idle_sessions, self._decode_costs)
        return None

    def _idle(self, is_background: bool) -> Callable[[], Iterator[Session]]:
        """One class's idle sessions. Without classes, no session counts as background."""
        return lambda: (
            s for s in self.sessions.idle() if not self.classes or s.is_background is is_background
        )

    def _left_out(self) -> Collection[Request]:
        return self.classes.left_out if self.classes else ()

    def _next_in_line(self) -> Collection[Request]:
        return (self.classes and self.classes.interactive.view.waiting) or self.view.waiting

    def _fits(self, request: Request, num_blocks: int) -> bool:
        return self.frontier is None or self.frontier.num_blocks_needed(request) <= num_blocks

    def _is_holding(self) -> bool:
        return self.admitter is not None and self.admitter.wake_at_ms < inf


class RowOrder(Mechanism):
    """Sorts the rows of a step by context length, so that each attention cohort is a slice.

    Cohorts divide only steps of one token a row, and the model runner keeps the order of those.
    """

    def __init__(self, view: SchedulerView) -> None:
        self._requests = view.requests

    def after_step(self, output: SchedulerOutput) -> None:
        rows = output.num_scheduled_tokens
        if output.total_num_scheduled_tokens == len(rows) > 1:
            ordered = sorted(rows, key=lambda row: self._requests[row].num_computed_tokens)
            output.num_scheduled_tokens = dict.fromkeys(ordered, 1)

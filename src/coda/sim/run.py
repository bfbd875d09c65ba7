"""One simulated run: the same agents and the same result as `coda bench`."""

import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import count

import msgspec

from coda.bench.metrics import CacheCounts, Record, Result, summarize
from coda.bench.workload import Agent, Load, Step, Workload
from coda.costs.setup import Setup
from coda.engine.virtual.clock import Clock
from coda.engine.virtual.drafter import Drafter
from coda.engine.virtual.network import Network
from coda.engine.virtual.tiers import Host, VirtualDisk
from coda.engine.virtual.worker import Job, VirtualWorker
from coda.gateway.config import Timing
from coda.gateway.workers.placement import MAX_MOVES, Placement, Ticket, WorkerState
from coda.policy.routing import Decision, Reason, Router
from coda.settings import Policy, Slo
from coda.sim import setups
from coda.sim.conversation import Conversation
from coda.sim.front_end import MEASURED, FrontEnd, FrontEndCosts
from coda.traces.model import Session
from coda.wire import Snapshot, session_id

NETWORK_MS = 1.0
"""From a client to its worker's front end, and for the report that a round has ended."""


class Worker(WorkerState):
    def __init__(
        self, boot: Callable[[], VirtualWorker], front_end: FrontEnd, machine: Host, host_name: str
    ) -> None:
        super().__init__()
        self.boot, self.engine, self.front_end = boot, boot(), front_end
        self.machine, self.host_name = machine, host_name


@dataclass(slots=True)
class Round:
    """One request, for analyses beyond the result."""

    agent: int
    session: str
    step: Step
    record: Record
    decision: Decision[Worker]
    hit_tokens: dict[str, int]


class Simulation:
    """Each worker has the setup's capacity, and shares its DRAM and disk with those of its host."""

    def __init__(
        self,
        sessions: Sequence[Session],
        load: Load,
        setup: Setup,
        policy: Policy,
        num_workers: int = 1,
        *,
        num_hosts: int = 1,
        link_gbit: float | None = None,
        front_end: FrontEndCosts = MEASURED,
        skip: bool = True,
    ) -> None:
        capacity = setup.capacity
        self.workload = Workload(sessions, setups.fitted(load, setup))
        self.clock, self.rounds = Clock(), list[Round]()
        per_host = setups.workers_per_host(num_workers, num_hosts)
        drafter = Drafter.of(setup, policy, load.tokens_per_step)
        shared = self.workload.system_tokens
        self.workers: list[Worker] = []
        network = Network(self.clock, link_gbit) if link_gbit else None
        for number in range(num_hosts):
            host = Host(self.clock, VirtualDisk(capacity.disk_bytes * per_host), network)
            boot = partial(
                VirtualWorker, setup, policy, host, drafter=drafter, shared_tokens=shared, skip=skip
            )
            for _ in range(per_host):
                front = FrontEnd(self.clock, front_end, policy)
                self.workers.append(Worker(boot, front, host, f"host-{number}"))
        self.placement = Placement(self.workers, Router(policy.routing))
        self._block_size, self._request_ids = capacity.block_size, count()
        self._num_steps = 0  # In the window. A step counts once for each request that it served.

    def run(self, slo: Slo, agents: Sequence[Agent] | None = None) -> Result:
        """`agents` replace the workload's own."""
        started, load = time.perf_counter(), self.workload.load
        for number, agent in enumerate(agents or self.workload.agents()):
            self.clock.at(agent.start_s * 1e3, partial(self._send, number, self._script(agent)))
        if len(self.workers) > 1:
            for worker in self.workers:
                self._poll(worker)
        self.clock.run_until(load.end_s * 1e3)

        hits: Counter[str] = Counter()
        measured = [r for r in self.rounds if (r.record.ended_s or -1) >= load.warmup_s]
        for round_ in measured:
            hits.update(round_.hit_tokens)
        num_tokens = sum(round_.record.window_tokens for round_ in self.rounds)
        return summarize(
            [round_.record for round_ in self.rounds],
            self.workload,
            slo,
            end_s=load.end_s,
            wall_s=time.perf_counter() - started,
            simulated=True,
            cache=CacheCounts(sum(r.step.prompt_tokens for r in measured), hits),
            tokens_per_step=num_tokens / self._num_steps if self._num_steps else None,
        )

    def stop(self, worker: Worker) -> None:
        """Call it only when the worker has no request."""
        if tiers := worker.engine.coda.tiers:
            worker.machine.detach(tiers)
        worker.available = worker.is_healthy = False
        worker.forget_cache()

    def start(self, worker: Worker) -> None:
        worker.engine, worker.available, worker.is_healthy = worker.boot(), True, True
        self._poll(worker)

    def _script(self, agent: Agent) -> Iterator[tuple[str, Conversation, Step]]:
        for replay in agent.replays:
            conversation = Conversation(
                self.workload.system_tokens, self._block_size, replay.number
            )
            for step in replay.steps:
                yield str(replay.number), conversation, step

    def _send(self, agent: int, script: Iterator[tuple[str, Conversation, Step]]) -> None:
        if (turn := next(script, None)) is None:
            return
        (session, conversation, step), clock = turn, self.clock
        new_tokens, replay = conversation.advance(step), conversation.replay
        record = Record.begin(self.workload, agent, replay, step, clock.now_ms / 1e3, new_tokens)
        sent_ms, first = clock.now_ms, self._place(session, step)
        round_ = Round(agent, session, step, record, first.decision, {})
        self.rounds.append(round_)

        def on_token(ticket: Ticket[Worker], num_tokens: int) -> None:
            now_s, ticket.keeper, ticket.move = clock.now_ms / 1e3, None, None
            record.add_tokens(now_s, num_tokens)
            self._num_steps += now_s >= record.window_start_s

        def on_end(ticket: Ticket[Worker], job: Job) -> None:
            record.cached_tokens = sum(job.hit_tokens.values())
            record.end(clock.now_ms / 1e3)
            conversation.block_hashes = job.block_hashes
            self.placement.finish(ticket, prompt_tokens=step.prompt_tokens)
            if step.tools is not None:
                engine = ticket.decision.worker.engine
                clock.after(NETWORK_MS, partial(engine.end_round, session, step.tools))
            clock.after(step.gap_s * 1e3, partial(self._send, agent, script))

        def move(ticket: Ticket[Worker], job: Job, num_moves: int, other: Worker) -> bool:
            ticket.decision.worker.engine.abort(job)
            self.placement.finish(ticket, served=False)
            ticket = self._place(session, step, other)
            ticket.decision.reason = Reason.MOVED
            submit(ticket, num_moves + 1)
            return True

        def submit(ticket: Ticket[Worker], num_moves: int) -> None:
            worker, age_ms = ticket.decision.worker, f"{clock.now_ms - sent_ms:.0f}"
            name = ticket.tag = f"{next(self._request_ids):09}"
            job = Job(
                request_id=name,
                session=session_id(session, "", step.service_class, name, ticket.source, age_ms),
                prompt_tokens=step.prompt_tokens,
                output_tokens=step.output_tokens,
                block_hashes=list(conversation.block_hashes),
                new_hash=conversation.new_hash,
                on_token=partial(on_token, ticket),
            )
            job.on_end = partial(on_end, ticket, job)
            if worker.remote and num_moves < MAX_MOVES:
                ticket.move = partial(move, ticket, job, num_moves)
            round_.decision, round_.hit_tokens = ticket.decision, job.hit_tokens
            arrive = partial(worker.engine.submit, job)
            clock.after(NETWORK_MS, partial(worker.front_end.prepare, step.prompt_tokens, arrive))

        submit(first, 0)

    def _place(self, session: str, step: Step, worker: Worker | None = None) -> Ticket[Worker]:
        among = [worker] if worker else None
        ticket = self.placement.place(
            session, step.prompt_tokens, among=among, service_class=step.service_class
        )
        assert ticket is not None
        return ticket

    def _poll(self, worker: Worker) -> None:
        """As the gateway does: one question at a time, and a pause after each answer."""
        poll, epoch = self.placement.begin_poll(worker), worker.epoch

        def on_answer(snapshot: Snapshot) -> None:
            if worker.epoch != epoch or not worker.is_healthy:  # It has been stopped.
                return
            if snapshot.host:  # It names the real machine, which all simulated workers are on.
                snapshot = msgspec.structs.replace(snapshot, host=worker.host_name)
            self.placement.end_poll(worker, poll, snapshot)
            self.placement.move_waiting(worker)
            self.clock.after(Timing().snapshot_interval_s * 1e3, partial(self._poll, worker))

        worker.engine.ask_snapshot(on_answer)

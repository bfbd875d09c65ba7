"""The real scheduler and tier managers, stepped by hand."""

from collections import deque
from itertools import count

from coda.costs.curve import Curve
from coda.costs.decode import DecodeCosts
from coda.costs.setup import Capacity, Setup
from coda.costs.state import PrefillCosts, StateCosts
from coda.engine.virtual.clock import Clock
from coda.engine.virtual.drafter import Drafter
from coda.engine.virtual.network import Network
from coda.engine.virtual.tiers import Host, VirtualDisk
from coda.engine.virtual.worker import Job, VirtualWorker
from coda.settings import PRESETS

BLOCK = 32
"""Tokens, and bytes too."""
COSTS = StateCosts(
    PrefillCosts(Curve((1,), (1.0,)), ms_per_pair=1e-3, ms_per_context_token=0),
    restore=Curve((1,), (0.05,)),
    load=Curve((1,), (0.2,)),
)
DECODE = DecodeCosts(Curve((1, 64), (10, 20)), 0, 0)


def context(name, num_blocks, prefix=()):
    """Block hashes: those of `prefix`, then blocks that only `name` has."""
    return [*prefix, *(f"{name}:{i}".encode() for i in range(len(prefix), num_blocks))]


class Rig:
    def __init__(
        self,
        preset="paper",
        *,
        gpu=64,
        dram=0,
        disk=0,
        slots=64,
        is_async=False,
        costs=COSTS,
        decode=DECODE,
        batch_tokens=2048,
        by_priority=False,
        drafts=False,
        without=("waits",),
        link_gbit=None,
        network=None,
        host=None,
        **switches,
    ):
        """Sizes are in usable blocks. Another rig's `network` or `host` makes the two a fleet."""
        capacity = Capacity(
            block_size=BLOCK,
            kv_bytes_per_token=1,
            gpu_bytes=(gpu + 1) * BLOCK,
            dram_bytes=dram * BLOCK,
            disk_bytes=disk * BLOCK,
            max_model_len=gpu * BLOCK,
            max_num_batched_tokens=batch_tokens,
            max_num_seqs=slots,
        )
        setup = Setup(name="rig", is_estimate=True, capacity=capacity, state=costs, decode=decode)
        self.clock = (host or network).clock if host or network else Clock()
        network = Network(self.clock, link_gbit) if link_gbit else network
        self.host = host or Host(self.clock, VirtualDisk(capacity.disk_bytes), network)
        policy = PRESETS[preset].override(**switches)
        drafting = {"drafter": Drafter.of(setup, policy, None)} if drafts else {}
        self.worker = self._worker(
            setup, policy, is_async, by_priority=by_priority, without=without, **drafting
        )
        self.worker._is_looping = True  # The test is the loop.
        self.scheduler, self.coda = self.worker.scheduler, self.worker.coda
        self.pool = self.scheduler.kv_cache_manager.block_pool
        self.admitted, self.ended, self.jobs = [], [], {}
        self._depth, self._in_flight, self._serial = 1 + is_async, deque(), count()

    def _worker(self, setup, policy, is_async, **options):
        return VirtualWorker(setup, policy, self.host, is_async=is_async, **options)

    def add(self, name, hashes, *, output=1, session=None):
        """The prompt is `hashes` and one more token."""
        job = self.jobs[name] = Job(
            request_id=name,
            session=session,
            prompt_tokens=len(hashes) * BLOCK + 1,
            output_tokens=output,
            block_hashes=list(hashes),
            new_hash=lambda: f"output:{next(self._serial)}".encode(),
            on_end=lambda: self.ended.append(name),
        )
        self.scheduler.add_request(self.worker.request(job))

    def step(self):
        """The asynchronous scheduler decides a step before the previous one's tokens are back."""
        step, sampled, duration_ms = self.worker.start_step()
        loads = step.kv_connector_metadata.load_jobs if step.kv_connector_metadata else {}
        for request in (*loads.values(), *step.scheduled_new_reqs):
            if request.req_id not in self.admitted:
                self.admitted.append(request.req_id)
        self._in_flight.append((step, sampled))
        self.wait(duration_ms)
        if len(self._in_flight) == self._depth:
            self.worker.end_step(*self._in_flight.popleft())
        return step

    def wait(self, ms):
        self.clock.run_until(self.clock.now_ms + ms)

    def run_until(self, condition, max_steps=50_000):
        for _ in range(max_steps):
            if condition():
                return
            self.step()
        raise AssertionError("the scheduler makes no progress")

    def drain(self):
        self.run_until(lambda: not self.scheduler.has_requests())
        while self._in_flight:
            self.worker.end_step(*self._in_flight.popleft())
        assert self.coda.guard.is_sound

    def play(self, session, hashes, tools=None):
        """One whole round, which leaves `hashes` cached."""
        name = f"{session}#{next(self._serial)}"
        self.add(name, hashes, session=session)
        self.drain()
        self.admitted.remove(name)
        if tools is not None:
            self.coda.sessions.end_round(session, tools)

    def on_gpu(self, hashes):
        return sum(self.pool.get_cached_block(h, [0]) is not None for h in hashes)

    def in_dram(self, hashes):
        tiers = self.coda.tiers
        return sum(key in tiers.dram.chunks for key in tiers.keys(hashes))

    def on_disk(self, hashes):
        return sum(key in self.host.disk for key in self.coda.tiers.keys(hashes))

    def forget(self, *, dram=False):
        assert self.scheduler.reset_prefix_cache(False, dram)

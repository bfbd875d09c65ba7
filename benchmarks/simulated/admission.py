"""What deciding costs in the real scheduler: `python -m benchmarks.simulated.admission [PART]...`.

contexts  64 requests of 100,000 tokens wait, with their prefixes on the GPU, in DRAM or nowhere.
queues    100, 1,000 and 4,000 requests of 10,000 tokens wait. It fails if a step under `coda`
          costs more than twice as much with the longest queue as with the shortest.

Blocks are vLLM's default of 16 tokens. Each request that ends is replaced by its session's next
round, so the queue keeps its length. Times are this process's CPU time.
"""

import gc
import sys
import time
from dataclasses import replace
from itertools import count
from statistics import mean

from benchmarks.simulated.simulations import table
from coda.settings import PRESETS
from coda.sim import DEFAULT_SETUP, setups
from coda.sim.batch import import_engine
from coda.wire import session_key

BLOCK = 16
QUEUES, MAX_RATIO = (100, 1000, 4000), 2


class Crowd:
    """One worker that explains its waits, as a live one does, and its waiting sessions."""

    def __init__(self, preset, num_tokens, *, by_priority=False, with_grammars=False):
        from coda.engine.virtual.clock import Clock
        from coda.engine.virtual.tiers import Host, VirtualDisk
        from coda.engine.virtual.worker import VirtualWorker

        setup = setups.named(DEFAULT_SETUP)
        capacity = replace(
            setup.capacity,
            block_size=BLOCK,
            dram_bytes=4 * setup.capacity.dram_bytes,
            disk_bytes=0,
            max_num_batched_tokens=32_768,
        )
        self.clock, self._serials = Clock(), count()
        self._num_tokens, self._with_grammars = num_tokens, with_grammars
        setup, host = replace(setup, capacity=capacity), Host(self.clock, VirtualDisk(0))
        self.worker = VirtualWorker(
            setup, PRESETS[preset], host, skip=False, by_priority=by_priority, without=()
        )
        self.scheduler = self.worker.scheduler
        self.num_running = capacity.gpu_bytes // capacity.kv_bytes_per_token // num_tokens

    def fill(self, num_waiting):
        for session in range(num_waiting + self.num_running):
            self._send(session)
        if self._with_grammars:  # vLLM defers such a request from its arrival until it is admitted.
            self.clock.run_until(0)
            self.scheduler.deferred_waiting.update(self.scheduler.waiting)

    def run(self, steps_ms, num_steps, between=lambda: None):
        while len(steps_ms) < num_steps:
            self.clock.run_until(self.clock.now_ms + 1000)
            between()
        assert self.scheduler.coda.guard.is_sound

    def _send(self, session):
        from coda.engine.virtual.worker import Job

        num_blocks = self._num_tokens // BLOCK
        self.worker.submit(
            Job(
                request_id=str(next(self._serials)),
                session=session_key(str(session % 500), str(session)),
                prompt_tokens=self._num_tokens,
                output_tokens=100,
                block_hashes=[(session << 32 | i).to_bytes(32) for i in range(num_blocks)],
                new_hash=lambda: (1 << 200 | next(self._serials)).to_bytes(32),
                on_end=lambda: self._send(session),
            )
        )


def timed(owner, name):
    """The list to which each call of this method will add its milliseconds."""
    function, times_ms = getattr(owner, name), []

    def wrapper(*args):
        started = time.process_time()
        result = function(*args)
        times_ms.append((time.process_time() - started) * 1e3)
        return result

    setattr(owner, name, wrapper)
    return times_ms


def contexts():
    rows = []
    for preset in ("vllm", "vllm-cache-aware", "paper", "coda"):
        crowd = Crowd(preset, 100_000)
        steps, coda = timed(crowd.scheduler, "schedule"), crowd.scheduler.coda
        decisions, preparations = timed(coda, "choose"), timed(coda, "before_step")
        crowd.fill(64)
        crowd.run(steps, 4000)
        added_ms = (sum(decisions) + sum(preparations)) / len(steps)
        rows.append([f"`{preset}`", mean(steps), added_ms, mean(sorted(decisions)[-40:])])
    header = ["Preset", "Whole `schedule()`, ms", "Admission, ms", "Its slowest 40 decisions, ms"]
    table(header, rows)


def queue_costs(num_waiting, preset, **conditions):
    """The mean milliseconds of a step, an arrival and a snapshot, once the queue has filled."""
    crowd = Crowd(preset, 10_000, **conditions)
    crowd.fill(num_waiting)
    crowd.clock.run_until(0)
    gc.collect()
    gc.freeze()  # Otherwise a collection that walks all the prompts falls into some step.
    steps, arrivals = timed(crowd.scheduler, "schedule"), timed(crowd.scheduler, "add_request")
    snapshots = timed(crowd.worker.telemetry, "full_snapshot")
    crowd.run(steps, 500, crowd.worker.telemetry.full_snapshot)
    assert len(crowd.scheduler.waiting) >= num_waiting - crowd.num_running
    gc.unfreeze()
    return mean(steps), mean(arrivals), mean(snapshots)


def queues():
    cases = {
        "`coda`": {"preset": "coda"},
        "`coda`, by priority": {"preset": "coda", "by_priority": True},
        "`coda`, with grammars": {"preset": "coda", "with_grammars": True},
        "`paper`, by priority": {"preset": "paper", "by_priority": True},
        "`vllm`": {"preset": "vllm"},
    }
    rows, ratios = [], {}
    for name, case in cases.items():
        costs = list(zip(*(queue_costs(size, **case) for size in QUEUES), strict=True))
        ratios[name] = costs[0][-1] / costs[0][0]
        cells = (" / ".join(f"{ms:.2f}" for ms in each) for each in costs)
        rows.append([name, ratios[name], *cells])
    table(["", "A step at 4,000 over one at 100", "Step, ms", "Arrival, ms", "Snapshot, ms"], rows)
    if slow := [name for name, ratio in ratios.items() if "coda" in name and ratio > MAX_RATIO]:
        sys.exit(f"A step grows with the queue under {'; '.join(slow)}.")


if __name__ == "__main__":
    import_engine()
    parts = {part.__name__: part for part in (contexts, queues)}
    for name in sys.argv[1:] or parts:
        parts[name]()

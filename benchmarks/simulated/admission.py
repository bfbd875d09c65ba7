"""What admission adds to a step of the real scheduler: `python -m benchmarks.simulated.admission`.

64 requests of 100,000 tokens wait, in vLLM's default blocks of 16 tokens, with their prefixes
spread over GPU, DRAM and nowhere. Each one that ends is replaced by its session's next round.
"""

import time
from dataclasses import replace
from statistics import mean

from benchmarks.simulated.simulations import table
from coda.settings import PRESETS
from coda.sim import DEFAULT_SETUP, setups
from coda.sim.batch import import_engine

BLOCK, TOKENS, WAITING, STEPS = 16, 100_000, 64, 4000


def measure(preset):
    from coda.engine.virtual.clock import Clock
    from coda.engine.virtual.tiers import Host, VirtualDisk
    from coda.engine.virtual.worker import Job, VirtualWorker

    setup = setups.named(DEFAULT_SETUP)
    capacity = replace(
        setup.capacity,
        block_size=BLOCK,
        dram_bytes=4 * setup.capacity.dram_bytes,
        disk_bytes=0,
        max_num_batched_tokens=32_768,
    )
    clock = Clock()
    host = Host(clock, VirtualDisk(0))
    worker = VirtualWorker(replace(setup, capacity=capacity), PRESETS[preset], host, skip=False)
    serial = iter(range(1 << 60))

    def send(session):
        worker.submit(
            Job(
                request_id=str(next(serial)),
                session=str(session),
                prompt_tokens=TOKENS,
                output_tokens=100,
                block_hashes=[(session << 32 | i).to_bytes(32) for i in range(TOKENS // BLOCK)],
                new_hash=lambda: (1 << 200 | next(serial)).to_bytes(32),
                on_end=lambda: send(session),
            )
        )

    def timed(owner, name):
        function, times_ms = getattr(owner, name), []

        def wrapper(*args):
            started = time.perf_counter()
            result = function(*args)
            times_ms.append((time.perf_counter() - started) * 1e3)
            return result

        setattr(owner, name, wrapper)
        return times_ms

    scheduler = worker.scheduler
    steps = timed(scheduler, "schedule")
    decisions, preparations = (
        timed(scheduler, "_next_waiting_queue"),
        timed(scheduler, "_start_step"),
    )
    for session in range(WAITING + 3):  # Three fit.
        send(session)
    while len(steps) < STEPS:
        clock.run_until(clock.now_ms + 1000)
    assert len(scheduler.waiting) >= WAITING - 1 and scheduler.guard.is_sound
    added_ms = (sum(decisions) + sum(preparations)) / len(steps)
    return [f"`{preset}`", mean(steps), added_ms, mean(sorted(decisions)[-40:])]


if __name__ == "__main__":
    import_engine()
    header = ["Preset", "Whole `schedule()`, ms", "Admission, ms", "Its slowest 40 decisions, ms"]
    table(header, [measure(preset) for preset in ("vllm", "vllm-cache-aware", "paper", "coda")])

"""The audit in a process of its own, as `coda doctor` runs it. The arguments are `main`'s."""

import os
import sys
from pathlib import Path

import msgspec
from vllm import LLMEngine

from coda.engine import profiler
from coda.engine.audit import pressure
from coda.engine.audit.stored_kv import StoredKv
from coda.engine.kv.shrink import shrink_pool
from coda.engine.start import additions, launch

SESSIONS = 12
CHUNKS = 12
"""In the longest context."""
IMPATIENT = {"slo_ttft_ms": 0, "slo_ttft_ms_per_1k": 0, "max_wait_ms": 30, "patience": 0}
"""Every waiting request is soon overdue, so that running ones are paused for it."""


def audit(engine: LLMEngine) -> tuple[bool | None, str]:
    """Whether every chunk is right, or None if that cannot be told; and the details."""
    scheduler = pressure.scheduler_of(engine)
    if scheduler.coda.tiers is None:
        return None, "The tiers are off."
    stored = StoredKv(engine)
    if not stored.is_readable:
        return None, "Coda cannot read the numbers in this model's KV layout."
    tiers, window = scheduler.coda.tiers, engine.model_config.max_model_len
    max_tokens = min(CHUNKS * tiers.chunk_tokens, window - 4, tiers.dram_tokens // 2)
    shrink_pool(scheduler, max_tokens + 4)
    outcome = pressure.run(engine, max_tokens, SESSIONS, seed=0)
    verdict = stored.check(stored.places(outcome.requests))
    if not verdict.checked:
        return False, "Nothing was stored. Is --dram too small?"
    preempted = sum(request.num_preemptions for request in outcome.requests)
    return not verdict.wrong, (
        f"{verdict.wrong.total()} of {verdict.checked.total()} chunks differ from fresh KV "
        f"({verdict.num_blank} blank; worst error {verdict.worst:.2g}, allowed "
        f"{verdict.tolerance:.2g}; {verdict.num_unchecked} more have no fresh counterpart), after "
        f"{preempted} preemptions and {outcome.num_aborted} aborts."
    )


def main(result: str, dram: str, disk: str, engine_id: str, model: str, *flags: str) -> None:
    drafts = msgspec.json.decode(os.environ.get(additions.CHECK_DRAFTS_VARIABLE, "{}"))
    settings = additions.read_settings({"policy": IMPATIENT | drafts})
    sizes = launch.TierSizes(engine_id, int(dram), Path(disk), int(dram))
    engine = profiler.in_process_engine(launch.arguments(model, flags, settings, sizes))
    try:
        Path(result).write_bytes(msgspec.json.encode(audit(engine)))
    finally:
        engine.engine_core.shutdown()


if __name__ == "__main__":
    main(*sys.argv[1:])

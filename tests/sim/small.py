"""A setup and a trace so small that a few agents fill every tier within seconds."""

from dataclasses import replace

import numpy as np

from coda.bench.workload import Load
from coda.costs import profile as profiles
from coda.costs.curve import Curve
from coda.costs.decode import DecodeCosts
from coda.costs.setup import Capacity, Setup
from coda.costs.state import PrefillCosts, StateCosts
from coda.sim.estimates import attention_profile
from coda.traces.model import Round, ToolCall
from coda.traces.write import write_trace

CAPACITY = Capacity(
    block_size=32,
    kv_bytes_per_token=1024,
    gpu_bytes=3 << 20,
    dram_bytes=4 << 20,
    disk_bytes=8 << 20,
    max_model_len=2048,
    max_num_batched_tokens=256,
    max_num_seqs=16,
)
DECODE = DecodeCosts(Curve((1, 16), (20, 35)), ms_per_context_token=0.01, mixed_penalty=0.7)
STATE = StateCosts(
    PrefillCosts(Curve((1, 256), (20, 148)), ms_per_pair=1e-4, ms_per_context_token=0.01),
    restore=Curve((1 << 20,), (20,)),
    load=Curve((1 << 20,), (90,)),
)
SETUP = Setup(
    name="small",
    is_estimate=False,
    capacity=CAPACITY,
    state=STATE,
    decode=DECODE,
    attention=attention_profile(DECODE, CAPACITY),
)
SCALE = 0.01


def _session(rng):
    tokens, rounds = int(rng.integers(20_000, 90_000)), []
    for _ in range(rng.integers(4, 12)):
        compacts, is_slow = bool(rng.random() < 0.05), rng.random() < 0.3
        gap_ms = float(rng.exponential(4000 if is_slow else 100))
        tokens = 25_000 if compacts else min(tokens + int(rng.integers(6000, 12_000)), 170_000)
        tools = (ToolCall("Bash" if is_slow else "Read", gap_ms),)
        rounds.append(Round(tokens, int(rng.integers(5, 60)), tools, gap_ms, compacts))
    return rounds


SESSIONS = [_session(np.random.default_rng(seed)) for seed in range(30)]


def load(agents=8, **changes):
    return replace(Load(agents=agents, scale=SCALE, warmup_s=5, duration_s=35), **changes)


def arguments(folder, **changes):
    """Writes the trace and the setup's profile. Returns the flags that name them."""
    profile = profiles.Profile(
        configuration={"model": "my model"},
        prefill=STATE.prefill,
        restore=STATE.restore,
        load=STATE.load,
        decode=DECODE,
        capacity=CAPACITY,
    )
    profiles.write(replace(profile, **changes), folder / "profile.json")
    write_trace(SESSIONS, folder / "trace.jsonl")
    paths = [str(folder / "trace.jsonl"), "--setup", str(folder / "profile.json")]
    return [*paths, f"--scale={SCALE}", "--warmup=2", "--duration=15"]

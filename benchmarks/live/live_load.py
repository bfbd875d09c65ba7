"""The live load: the real trace, shrunk until a CPU engine is as short of KV memory as a GPU.

Contexts are 0.03 of their size, so the median is about 3,000 tokens, and six of them fit in the
engine. DRAM is 2.8 times that, as on the reference A100. Every live comparison uses these values.
"""

import os
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import msgspec

from coda.bench.metrics import Result
from coda.bench.workload import Load
from coda.settings import Slo, home
from testkit import tiny_model
from testkit.servers import CODA, Server, running

LAYERS = 4
KV_TOKENS = 18_432
KV_BYTES = KV_TOKENS * tiny_model.kv_bytes_per_token(LAYERS)
DRAM_BYTES = int(2.8 * KV_BYTES)
ENGINE_FLAGS = (
    *("--block-size=32", "--max-model-len=8192", "--max-num-batched-tokens=512"),
    f"--kv-cache-memory-bytes={KV_BYTES}",
)
AGENTS = 20
SLO = Slo(ttft_s=0.25, ttft_ms_per_1k=125, tbt_ms=25)
SLO_FLAGS = (
    f"--slo-ttft={SLO.ttft_s}",
    f"--slo-ttft-ms-per-1k={SLO.ttft_ms_per_1k}",
    f"--slo-tbt-ms={SLO.tbt_ms}",
)
ENVIRONMENT = {**os.environ, "OMP_NUM_THREADS": "1"}
"""An engine computes on one core, so that its front ends and the client have another."""


def load(agents: int = AGENTS, seed: int = 0) -> Load:
    return Load(
        agents=agents,
        seed=seed,
        scale=0.03,
        output_scale=0.3,
        max_gap_s=3,
        max_context=8192,
        warmup_s=15,
        duration_s=165,
    )


def model() -> Path:
    folder = home() / "benchmarks" / "tiny-model"
    return folder if folder.exists() else tiny_model.write(folder, layers=LAYERS)


def profile() -> Path:
    """Measured on first use."""
    path = home() / "benchmarks" / "live-profile.json"
    if not path.exists():
        command = [*CODA, "profile", model(), *ENGINE_FLAGS, f"--dram={DRAM_BYTES}"]
        subprocess.run([*command, "--output", path], env=ENVIRONMENT, check=True, stdout=2)
    return path


@contextmanager
def serving(preset: str, workers: int = 1, *more_flags: str) -> Iterator[Server]:
    flags = [f"--policy={preset}", f"--dram={DRAM_BYTES * workers}", f"--profile={profile()}"]
    flags += [*SLO_FLAGS, *more_flags]
    flags += [f"--workers={workers}"] if workers > 1 else []
    with running(*CODA, "serve", model(), *ENGINE_FLAGS, *flags, env=ENVIRONMENT) as server:
        yield server


def replay(trace: Path, url: str, load: Load) -> Result:
    """The result of `coda bench`."""
    flags = {
        "agents": load.agents,
        "seed": load.seed,
        "scale": load.scale,
        "output-scale": load.output_scale,
        "max-gap": load.max_gap_s,
        "max-context": load.max_context,
        "warmup": load.warmup_s,
        "duration": load.duration_s,
    }
    words = [*SLO_FLAGS, *(f"--{name}={value}" for name, value in flags.items())]
    output = subprocess.check_output([*CODA, "bench", trace, f"--url={url}", "--json", *words])
    return msgspec.json.decode(output, type=Result)


def compile_kernels(trace: Path, url: str) -> None:
    """On a fresh installation the first step compiles for 15 s, which no run should hold."""
    brief = replace(load(agents=2), warmup_s=0, duration_s=3)
    for _ in range(20):
        if replay(trace, url, brief).output_tps:
            return
    raise SystemExit("The server produced no token in a minute.")

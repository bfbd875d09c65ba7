"""The strongest peer on the live load: vllm-router, holding agents back by token capacity."""

import json
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager

from benchmarks.gateway.rig import peers_python
from benchmarks.live import live_load
from coda.costs import profile as profiles
from testkit.servers import CODA, Server, free_port, running

NAME = "vllm-router"


def settings() -> dict[str, object]:
    """Its defaults are for a GPU. It is told this engine's memory, outputs and profile."""
    profile = profiles.read(live_load.profile())
    prefill, rows = profile.prefill, profile.decode.rows
    return {
        "program_scheduling_enable_key": "auto",
        "token_capacity_per_dp_rank": live_load.KV_TOKENS,
        "decode_buffer_tokens": 128,
        "prefill_cost_model": {
            "intercept_seconds": prefill.tokens.times_ms[0] / 1e3,
            "linear_seconds_per_1k_tokens": (prefill.tokens(512) - prefill.tokens.times_ms[0])
            / 512,
            "quadratic_seconds_per_1k_tokens_squared": prefill.ms_per_pair * 1e3 / 2,
        },
        "decode_throughput_model": {
            "fixed_step_seconds": rows(1) / 1e3,
            "batch_step_seconds_per_request": (rows(16) - rows(1)) / 15e3,
            "context_step_seconds_per_token": profile.decode.ms_per_context_token / 1e3,
        },
    }


@contextmanager
def serving() -> Iterator[Server]:
    """Its worker decides as stock vLLM does, and has the DRAM tier that every preset gets."""
    worker = [*CODA, "worker", live_load.model(), *live_load.ENGINE_FLAGS, "--policy=vllm"]
    with running(*worker, f"--dram={live_load.DRAM_BYTES}", env=live_load.ENVIRONMENT) as engine:
        command = [peers_python(), "-m", "vllm_router.launch_router", "--host=127.0.0.1"]
        command += ["--prometheus-host=127.0.0.1", f"--prometheus-port={free_port()}"]
        command += ["--worker-urls", engine.url, "--worker-startup-check-interval=1"]
        command += ["--policy=consistent_hash", "--log-level=error", "--enable-program-scheduling"]
        command += ["--program-scheduling-config-json", json.dumps(settings())]
        with running(*command) as router:
            yield router
            with urllib.request.urlopen(f"{router.url}/scheduling/diagnostics") as answer:
                if not json.load(answer)["ranks"]:
                    raise SystemExit("vllm-router scheduled no program: the run is no comparison.")

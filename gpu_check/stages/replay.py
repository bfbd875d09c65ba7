"""`coda profile`, then a short replay on the real engine beside the simulator's prediction."""

import json
import subprocess
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack
from tempfile import TemporaryDirectory

import msgspec

from benchmarks.live.live_load import SLO_FLAGS
from benchmarks.simulated.simulations import TRACE
from coda.costs import profile as profiles
from gpu_check.stage_run import StageRun
from gpu_check.stages import models
from testkit.servers import CODA, Server, running

PRESETS = ("vllm", "coda")
GPU_LOAD = {"agents": 16, "scale": 0.2, "output-scale": 1, "warmup": 3, "duration": 15}
CPU_LOAD = {"agents": 6, "scale": 0.005, "output-scale": 0.03, "warmup": 1, "duration": 20}
"""The engine's memory holds about six of the GPU load's median contexts."""


def profile(run: StageRun) -> None:
    path, engine = run.work / "profile.json", models.Engine(run, "full")
    path.unlink(missing_ok=True)
    with TemporaryDirectory(dir=run.work) as disk:
        flags = [*engine.flags(), *engine.tier_flags(disk), "--quick", f"--output={path}"]
        subprocess.run([*CODA, "profile", *flags], env=engine.environment(), check=True)
    measured = profiles.read(path)
    run.figure("profile", msgspec.to_builtins(measured))
    for name in ("restore", "load", "attention"):
        run.add(f"the profile holds `{name}`", getattr(measured, name) is not None)


def replay(run: StageRun) -> None:
    engine, profile = models.Engine(run, "full"), run.work / "profile.json"
    load = (GPU_LOAD if run.has_gpu else CPU_LOAD) | {"max-gap": 1, "max-context": engine.window}
    flags = [*(f"--{name}={value}" for name, value in load.items()), *SLO_FLAGS, "--json"]
    if TRACE.exists():
        flags.append(str(TRACE))
    else:
        run.stand_in("The generated workload stands in for the real trace, which is not here.")
    run.figure("load", load | {"trace": TRACE.name if TRACE.exists() else "generated"})
    profiles.read(profile)  # Its absence shows now, and not after an engine's start.

    def serve(preset: str) -> Server:
        own = [f"--policy={preset}", f"--profile={profile}", engine.dram_flag, *SLO_FLAGS]
        command = [*CODA, "serve", *engine.flags(), *own]
        return servers.enter_context(running(*command, env=engine.environment()))

    setup = [f"--setup={profile}", f"--policy={','.join(PRESETS)}", "--disk-size=0"]
    pool, live = ThreadPoolExecutor(), {}
    simulation = pool.submit(_result, "simulate", *setup, *flags)
    # A card's minutes are scarce, so there both servers start at once. Each replay runs alone.
    for group in [PRESETS] if run.has_gpu else [[preset] for preset in PRESETS]:
        with ExitStack() as servers:
            started = dict(zip(group, pool.map(serve, group), strict=True))
            wait([simulation])
            for preset, server in started.items():
                live[preset] = result = _result("bench", f"--url={server.url}", *flags)
                run.figure(f"{preset}, measured", result)
                is_ok = result["requests"] > 0 and not result["failed"]
                detail = f"{result['requests']} requests ended, and {result['failed']} failed."
                run.add(f"replay under {preset}", is_ok, detail)

    for preset, predicted in simulation.result()["results"].items():
        run.figure(f"{preset}, simulated", predicted)
        rates = predicted["output_tps"], live[preset]["output_tps"]
        detail = "{:,.0f} output tokens a second simulated, {:,.0f} measured.".format(*rates)
        run.add(f"prediction for {preset}", predicted["requests"] > 0, detail)


def _result(*command: str) -> dict:
    return json.loads(subprocess.check_output([*CODA, *command]))

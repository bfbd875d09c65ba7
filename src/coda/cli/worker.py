"""`coda worker`."""

import os

from coda.cli.engine_flags import (
    ModelAndFlags,
    PresetName,
    ProfilePath,
    Switches,
    TierFlags,
    TtftFlags,
    choose_model,
)
from coda.cli.groups import with_groups
from coda.settings import DEFAULT_PRESET, WorkerSettings


@with_groups
def worker(
    *,
    arguments: ModelAndFlags = None,
    policy: PresetName = DEFAULT_PRESET,
    tiers: TierFlags,
    profile: ProfilePath = None,
    slo: TtftFlags,
    switches: Switches,
) -> None:
    """Run one worker: `vllm serve` with Coda's plugin, by default on 127.0.0.1."""
    from coda.costs import profile as profiles
    from coda.engine import launch
    from coda.fleet import devices, local, shared_memory

    if os.environ.pop(local.SUPERVISED_VARIABLE, None):
        local.stop_with_supervisor()
    settings = WorkerSettings(
        slo.apply(switches.apply(policy)), str(profile.resolve()) if profile else None
    )
    if profile is not None:
        profiles.read(profile)
    has_gpu = bool(devices.gpus())
    dram_bytes, disk_bytes = tiers.sizes(has_gpu=has_gpu)
    model, flags = choose_model(arguments, has_gpu=has_gpu)
    with shared_memory.engine_id() as engine_id:
        sizes = launch.TierSizes(engine_id, dram_bytes, tiers.disk, disk_bytes)
        launch.serve(model, flags, settings, sizes)

"""`coda worker`."""

import os
from typing import Annotated

from typer import Option

from coda.cli import gpu_sizing
from coda.cli.engine_flags import (
    ModelAndFlags,
    PolicyFlags,
    SloFlags,
    Switches,
    TierFlags,
    check_model,
    named_model,
)
from coda.cli.groups import with_groups
from coda.cli.settings_file import SettingsPath
from coda.wire import ADMIN_KEY_VARIABLE, WORKER_KEY_VARIABLE


@with_groups
def worker(
    *,
    arguments: ModelAndFlags = None,
    chosen: PolicyFlags,
    tiers: TierFlags,
    slo: SloFlags,
    switches: Switches,
    worker_key: Annotated[
        str | None, Option(envvar=WORKER_KEY_VARIABLE, metavar="KEY", help="The key to demand.")
    ] = None,
    admin_key: Annotated[
        str | None, Option(envvar=ADMIN_KEY_VARIABLE, metavar="KEY", help="For `coda switch`.")
    ] = None,
    settings_file: SettingsPath = None,
) -> None:
    """Run one worker: `vllm serve` with Coda's plugin, by default on 127.0.0.1."""
    from coda.costs import profile as profiles
    from coda.engine.compat import support
    from coda.engine.log import logger
    from coda.engine.start import launch, models, network
    from coda.fleet import devices, local, shared_memory

    if os.environ.pop(local.SUPERVISED_VARIABLE, None):
        local.stop_with_supervisor()
    keys = {WORKER_KEY_VARIABLE: worker_key, ADMIN_KEY_VARIABLE: admin_key}
    os.environ.update({name: key for name, key in keys.items() if key})  # For vLLM's API server.
    settings = chosen.settings(slo, switches)
    model, flags = named_model(arguments)
    if reason := support.off().get("scheduler"):
        logger.warning("%s: serving as stock vLLM.", reason)
        launch.become_stock(model, flags)
    if chosen.profile is not None:
        profiles.read(chosen.profile)
    has_gpu = bool(devices.gpus())
    dram_bytes, _ = tiers.sizes(has_gpu=has_gpu)
    if tiers.remote_kv is not None:
        network.prepare(tiers.remote_kv)
    if model is not None:
        check_model(model, flags)
    default = model or (gpu_sizing.default_model(flags) if has_gpu else models.CPU_DEFAULT)
    if has_gpu and tiers.dram is None:
        dram_bytes = devices.default_dram(dram_bytes, gpu_sizing.kv_bytes(default, flags))
    with shared_memory.engine_id() as engine_id:
        is_default = tiers == TierFlags()
        limits = tiers.disk_limits(dram_bytes)
        sizes = launch.TierSizes(
            engine_id, dram_bytes, tiers.disk, *limits, is_default, tiers.remote_kv
        )
        launch.serve(model, flags, settings, sizes, default)

"""`coda profile`."""

import os
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from coda.cli import gpu_sizing
from coda.cli.engine_flags import ModelAndFlags, TierFlags, choose_model
from coda.cli.groups import with_groups
from coda.cli.settings_file import SettingsPath
from coda.errors import UserError
from coda.settings import Policy, WorkerSettings, format_size

if TYPE_CHECKING:
    from coda.costs.profile import Profile


@with_groups
def profile(
    *,
    arguments: ModelAndFlags = None,
    tiers: TierFlags,
    output: Annotated[
        Path | None, Option(help="Write here, not where `coda serve` looks by itself.")
    ] = None,
    quick: Annotated[bool, Option("--quick", help="Measure only small sizes.")] = False,
    settings_file: SettingsPath = None,
) -> None:
    """Measure this configuration's costs, and store them. Give the flags that you serve with."""
    import tempfile

    from coda.costs import profile as profiles
    from coda.fleet import devices, shared_memory

    has_gpu = bool(devices.gpus())
    dram_bytes, disk_bytes = tiers.sizes(has_gpu=has_gpu)
    model, flags = choose_model(arguments, has_gpu=has_gpu)
    if has_gpu and tiers.dram is None:
        dram_bytes = devices.default_dram(dram_bytes, gpu_sizing.kv_bytes(model, flags))
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
    print(f"Starting {model}", file=sys.stderr)

    from coda.engine import profiler
    from coda.engine.start import launch

    with ExitStack() as stack:
        try:
            scratch = None
            if tiers.disk is not None:  # On the same disk, but leaving its cache alone.
                scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=tiers.disk)))
            engine_id = stack.enter_context(shared_memory.engine_id())
            sizes = launch.TierSizes(engine_id, dram_bytes, scratch, disk_bytes)
            settings = WorkerSettings(Policy(), use_profile=False)
            engine = profiler.in_process_engine(launch.arguments(model, flags, settings, sizes))
        except (OSError, ValueError, MemoryError, RuntimeError) as error:
            raise UserError(f"vLLM could not start: {error}") from None
        stack.callback(engine.engine_core.shutdown)
        measuring = profiler.Profiler(engine, quick, lambda step: print(step, file=sys.stderr))
        measured, path = measuring.run(), output or measuring.default_path
        profiles.write(measured, path)
    print("\n".join(_describe(measured)))
    print(f"Stored in {path}")


def _describe(measured: "Profile") -> list[str]:
    prefill = measured.prefill
    longest, new = int(prefill.tokens.sizes[-1]), 256
    lines = [
        f"Prefill: {longest:,} tokens in {prefill.tokens(longest):,.0f} ms. {new} more take "
        f"{prefill.with_context(new, longest):,.0f} ms after them, "
        f"{prefill.tokens(new):,.0f} ms alone."
    ]
    for name, curve in (("Restore from DRAM", measured.restore), ("Load from disk", measured.load)):
        if curve is not None:
            size, time_ms = curve.sizes[-1], curve.times_ms[-1]
            rate = format_size(size / time_ms * 1e3)
            lines.append(f"{name}: {format_size(size)} in {time_ms:,.1f} ms, {rate}/s.")
    return lines + (measured.attention.summary() if measured.attention else [])

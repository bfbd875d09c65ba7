"""`coda profile`."""

import os
import sys
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from coda.cli import gpu_sizing
from coda.cli.engine_flags import DraftFlags, ModelAndFlags, PresetName, TierFlags, choose_model
from coda.cli.groups import with_groups
from coda.cli.settings_file import SettingsPath
from coda.errors import UserError
from coda.settings import DEFAULT_PRESET, Policy, WorkerSettings, format_size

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
    policy: PresetName = DEFAULT_PRESET,
    drafts: DraftFlags,
    settings_file: SettingsPath = None,
) -> None:
    """Measure this configuration's costs, and store them. Give the flags that you serve with."""
    import tempfile

    from coda.costs import profile as profiles
    from coda.fleet import devices, shared_memory

    served = drafts.apply(policy)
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
            args = launch.arguments(model, flags, settings, sizes)
            engine = stack.enter_context(profiler.running(args))
        except (OSError, ValueError, MemoryError, RuntimeError) as error:
            raise UserError(f"vLLM could not start: {error}") from None
        measuring = profiler.Profiler(engine, quick, _say)
        measured, path = measuring.run(), output or measuring.default_path
        profiles.write(measured, path)
        del engine, measuring  # The next engine needs their memory.
    measured = _with_drafts(measured, model, flags, served, quick)
    profiles.write(measured, path)
    print("\n".join(_describe(measured)))
    print(f"Stored in {path}")


def _with_drafts(
    plain: "Profile", model: str, flags: list[str], served: Policy, quick: bool
) -> "Profile":
    """Drafts get an engine of their own, because a drafter also changes the steps without any."""
    from coda.engine import profiler
    from coda.engine.start import drafters, launch

    policy = Policy(
        attention=served.attention,
        speculation=served.speculation,
        tuned_backend=served.tuned_backend,
        drafts=replace(served.drafts, size_drafts=False),
    )
    settings = WorkerSettings(policy, use_profile=False)
    args = launch.arguments(model, flags, settings, launch.TierSizes(None, 0))
    drafters.add_to(args)
    if not args.additional_config["coda"].get("drafter"):
        return plain
    try:
        with profiler.running(args) as engine:
            return replace(plain, drafts=profiler.Profiler(engine, quick, _say).time_drafts(plain))
    except (OSError, ValueError, MemoryError, RuntimeError) as error:
        _say(f"Drafts were not timed, so their cost will be estimated: {error}")
        return plain


def _say(line: str) -> None:
    print(line, file=sys.stderr)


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
    if drafts := measured.drafts:
        plain_ms, drafted_ms = (
            drafts.decode.step_ms([longest], [n]) for n in (0, drafts.num_drafts)
        )
        lines.append(
            f"Drafts: after {longest:,} tokens a step takes {plain_ms:,.1f} ms, and "
            f"{drafted_ms:,.1f} ms with {drafts.num_drafts} {drafts.method} drafts."
        )
    return lines + (measured.attention.summary() if measured.attention else [])

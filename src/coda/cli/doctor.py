"""`coda doctor`."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from typer import Exit

from coda.cli import load
from coda.cli.engine_flags import (
    ModelAndFlags,
    PresetName,
    ProfilePath,
    Switches,
    TierFlags,
    as_flags,
    choose_model,
)
from coda.cli.groups import with_groups
from coda.cli.settings_file import SettingsPath
from coda.errors import UserError
from coda.settings import DEFAULT_PRESET

if TYPE_CHECKING:
    from coda.doctor.report import Check

DEFAULT_TIER_BYTES = 8 << 30
"""Enough for the longest prompt, and little beside the host's other workers."""
CPU_CONTEXT_TOKENS = 1024


@with_groups
def doctor(
    *,
    arguments: ModelAndFlags = None,
    policy: PresetName = DEFAULT_PRESET,
    tiers: TierFlags,
    profile: ProfilePath = None,
    as_json: load.Json = False,
    switches: Switches,
    settings_file: SettingsPath = None,
) -> None:
    """Check Coda against stock vLLM on this host. Give the flags that you serve with."""
    import asyncio

    import msgspec

    from coda.doctor import installation, stored_kv, vouching
    from coda.doctor.comparison import Comparison, Subject
    from coda.doctor.report import Findings
    from coda.engine.compat import support, versions
    from coda.engine.start import own_flags
    from coda.fleet import devices, local

    served = switches.apply(policy)
    has_gpu = bool(devices.gpus())
    model, flags = choose_model(arguments, has_gpu=has_gpu, any_vllm=True)
    own = own_flags.read(flags)
    for name in own:
        if name.startswith(("ssl_", "uds", "headless", "disable_log_stats", "scheduler_cls")):
            raise UserError(f"The doctor cannot work with --{name.replace('_', '-')}. Drop it.")
    if "max_model_len" not in own:  # Stock vLLM, too, must fit its window (-1) to a small GPU.
        flags.append(f"--max-model-len={-1 if has_gpu else CPU_CONTEXT_TOKENS}")
    coda_flags = [f"--policy={policy}", *as_flags(switches)]
    coda_flags += [f"--profile={profile}"] if profile else []
    if not has_gpu:  # The CPU's drafter cuts the unlikely drafts, and the checks need wrong ones.
        served = served.override(size_drafts=False)
        coda_flags.append("--no-size-drafts")

    findings = Findings(lambda check: _show(check, sys.stderr if as_json else sys.stdout))
    installation.check_versions(findings, has_gpu=has_gpu)
    parts = installation.check_seams(findings)
    os.environ[support.TRIAL_VARIABLE] = "1"  # For the workers that are started below.
    for is_invariant in ((False, True) if has_gpu else (False,)) if parts else ():
        how = ", batch-invariant" * is_invariant
        print(f"Starting {model} without Coda, then with it{how}.", file=sys.stderr)
        with _scratch_tiers(tiers, own, has_gpu) as (size, folder):
            tier_flags = [f"--dram={size}"]
            tier_flags += [f"--disk={folder}", f"--disk-size={size}"] if size else []
            subject = Subject(
                vllm_flags=[model, *flags],
                coda_flags=coda_flags + tier_flags,
                has_gpu=has_gpu,
                logs=local.log_folder(),
            )
            asyncio.run(Comparison(subject, findings, is_invariant=is_invariant).run())
    if "dram" in parts:
        print(f"Starting {model} under memory pressure.", file=sys.stderr)
        with _scratch_tiers(tiers, own, has_gpu) as (size, folder):
            stored_kv.check(findings, [model, *flags], size, folder, served)
    vouching.vouch_for_drafts(findings, model)
    if versions.mismatch():
        vouching.vouch(findings, parts, has_gpu=has_gpu)

    report = findings.report
    if as_json:
        print(msgspec.json.encode(report).decode())
    else:
        lines = [f"  {name:<10} {value}" for name, value in report.active.items()]
        lines = ["", "Active:", *lines] if lines else []
        lines += ["", "Notes:", *(f"  {note}" for note in report.notes)] if report.notes else []
        verdict = "Every check passed." if report.ok else "Some checks FAILED."
        print("\n".join([*lines, "", verdict]))
    if not report.ok:
        raise Exit(1)


@contextmanager
def _scratch_tiers(
    tiers: TierFlags, own: dict[str, Any], has_gpu: bool
) -> Iterator[tuple[int, Path]]:
    """The size of each tier, 0 if none can work, and a scratch folder on the disk tier's disk."""
    import tempfile

    from coda.engine.start.additions import tier_obstacle
    from coda.fleet.local import log_folder

    size = min(tiers.sizes(has_gpu=has_gpu)[0], DEFAULT_TIER_BYTES)
    if tiers == TierFlags() and tier_obstacle(own):
        size = 0
    parent: Path = tiers.disk or log_folder().parent
    with tempfile.TemporaryDirectory(prefix="coda-doctor-", dir=parent) as folder:
        yield size, Path(folder)


def _show(check: "Check", stream: Any) -> None:
    result = check.result.upper() if check.result == "failed" else check.result
    print(f"{result:<8} {check.name:<32} {check.detail}".rstrip(), file=stream, flush=True)

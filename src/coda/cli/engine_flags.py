"""The flags of the commands that start an engine."""

from dataclasses import asdict, dataclass, replace
from importlib.metadata import PackageNotFoundError, version
from math import inf
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from coda.cli import load
from coda.engine import models
from coda.errors import UserError
from coda.settings import (
    PRESETS,
    Admission,
    Attention,
    Policy,
    PrefillCost,
    Reclaim,
    parse_size,
    preset,
)

VLLM_VERSION = "0.35.0"
PASS_UNKNOWN_FLAGS = {"ignore_unknown_options": True}

ModelAndFlags = Annotated[
    list[str] | None,
    Argument(metavar="[MODEL] [VLLM FLAGS]...", help="A model's name or folder; flags for vLLM."),
]


@dataclass(frozen=True)
class Switches:
    """Each overrides one mechanism of the preset."""

    admission: Annotated[Admission | None, Option(help="Who is admitted next.")] = None
    prefill_cost: Annotated[PrefillCost | None, Option(help="What prices a prefill.")] = None
    tau_ms: Annotated[float | None, Option(help="The wait that halves a cost.")] = None
    max_wait_ms: Annotated[float | None, Option(help="Then the oldest goes first.")] = None
    reclaim: Annotated[Reclaim | None, Option(help="Whose KV leaves a full tier.")] = None
    prefetch: Annotated[bool | None, Option(help="Read from disk during the wait.")] = None
    attention: Annotated[Attention | None, Option(help="How a decode step is divided.")] = None

    patience: Annotated[
        float | None, Option(help="Mean waits added to --max-wait-ms under slo-first.")
    ] = None
    hold_ms: Annotated[
        float | None, Option(help="Keep a session's room this far into a tool call.")
    ] = None

    def apply(self, preset_name: str) -> Policy:
        return replace(preset(preset_name), **_given(self))


@dataclass(frozen=True)
class TtftFlags:
    """The part of the SLO that `slo-first` aims for. `coda bench` judges by the same flags."""

    slo_ttft: load.SloTtft = Policy().slo_ttft_ms / 1e3
    slo_ttft_ms_per_1k: load.SloTtftPer1k = Policy().slo_ttft_ms_per_1k

    def apply(self, policy: Policy) -> Policy:
        _given(self)
        per_1k = self.slo_ttft_ms_per_1k
        return replace(policy, slo_ttft_ms=self.slo_ttft * 1e3, slo_ttft_ms_per_1k=per_1k)


@dataclass(frozen=True)
class SloFlags(TtftFlags):
    slo_tbt_ms: load.SloTbt = 100.0


def as_flags(*groups: Switches | TtftFlags) -> list[str]:
    """The groups again, for a worker's command line."""
    flags = []
    for name, value in (item for group in groups for item in _given(group).items()):
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            flags.append(f"--{flag}" if value else f"--no-{flag}")
        else:
            flags.append(f"--{flag}={value}")
    return flags


def _given(group: Switches | TtftFlags) -> dict[str, Any]:
    """The flags that were set. Refuses a number out of range."""
    given = {name: value for name, value in asdict(group).items() if value is not None}
    for name, value in given.items():
        is_divisor = name in ("tau_ms", "slo_tbt_ms")
        if isinstance(value, float) and not (0 < value < inf or (value == 0 and not is_divisor)):
            least = "above 0" if is_divisor else "of 0 or more"
            raise UserError(f"--{name.replace('_', '-')} must be a number {least}, not {value:g}.")
    return given


PresetName = Annotated[str, Option("--policy", help=f"A preset: {', '.join(PRESETS)}.")]
ProfilePath = Annotated[
    Path | None, Option("--profile", help="A profile to use in place of the stored one.")
]


@dataclass(frozen=True)
class TierFlags:
    dram: Annotated[
        str | None,
        Option(metavar="SIZE", help="DRAM for KV; 0 for none. Default: half of what is free."),
    ] = None
    disk: Annotated[Path | None, Option(metavar="DIR", help="Also keep KV in this folder.")] = None
    disk_size: Annotated[str | None, Option(metavar="SIZE", help="The most it may hold.")] = None

    def sizes(self, *, has_gpu: bool) -> tuple[int, int]:
        """Bytes of DRAM and of disk."""
        from coda.engine.tiers.disk import check_writable
        from coda.fleet.shared_memory import dram_budget

        if (self.disk is None) != (self.disk_size is None):
            raise UserError("--disk and --disk-size go together: give both.")
        requested = None if self.dram is None else parse_size(self.dram)
        dram_bytes = dram_budget(requested, has_gpu=has_gpu)
        if self.disk is not None and not dram_bytes:
            raise UserError("The disk tier loads through DRAM, and there is none. Raise --dram.")
        disk_bytes = parse_size(self.disk_size or "0")
        if self.disk is not None:
            check_writable(self.disk)
        return dram_bytes, disk_bytes


def choose_model(arguments: list[str] | None, *, has_gpu: bool) -> tuple[str, list[str]]:
    """The model, known to exist as far as can be told at once, and the flags for vLLM."""
    from argparse import ArgumentParser

    try:
        installed = version("vllm")
    except PackageNotFoundError:
        raise UserError(
            "This command needs vLLM. In Coda's folder, run: pip install '.[vllm]'"
        ) from None
    if installed.partition("+")[0] != VLLM_VERSION:
        raise UserError(f"Coda works with vLLM {VLLM_VERSION}, and {installed} is installed.")

    flags = list(arguments or ())
    if flags and not flags[0].startswith("-"):
        model = flags.pop(0)
    else:
        parser = ArgumentParser(prog="coda", add_help=False, allow_abbrev=False)
        parser.add_argument(
            "--model", default=models.GPU_DEFAULT if has_gpu else models.CPU_DEFAULT
        )
        named, flags = parser.parse_known_args(flags)
        model = named.model
    models.check_exists(model)
    return model, flags

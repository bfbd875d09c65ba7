"""The flags of the commands that start an engine."""

from dataclasses import dataclass, fields, replace
from importlib.metadata import PackageNotFoundError, version
from math import isfinite
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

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

    def apply(self, preset_name: str) -> Policy:
        given = {f.name: v for f in fields(self) if (v := getattr(self, f.name)) is not None}
        policy = replace(preset(preset_name), **given)
        if not (isfinite(policy.tau_ms) and policy.tau_ms > 0):
            raise UserError(f"--tau-ms must be a number above 0, not {policy.tau_ms:g}.")
        if not (isfinite(policy.max_wait_ms) and policy.max_wait_ms >= 0):
            raise UserError(f"--max-wait-ms must be 0 or more, not {policy.max_wait_ms:g}.")
        return policy

    def flags(self) -> list[str]:
        flags = []
        for field in fields(self):
            name, value = field.name.replace("_", "-"), getattr(self, field.name)
            if isinstance(value, bool):
                flags.append(f"--{name}" if value else f"--no-{name}")
            elif value is not None:
                flags.append(f"--{name}={value}")
        return flags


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
        from coda.fleet.shared_memory import dram_budget

        if (self.disk is None) != (self.disk_size is None):
            raise UserError("--disk and --disk-size go together: give both.")
        requested = None if self.dram is None else parse_size(self.dram)
        dram_bytes = dram_budget(requested, has_gpu=has_gpu)
        if self.disk is not None and not dram_bytes:
            raise UserError("The disk tier loads through DRAM, and there is none. Raise --dram.")
        return dram_bytes, parse_size(self.disk_size or "0")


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

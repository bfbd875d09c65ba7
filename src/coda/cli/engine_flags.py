"""The flags of the commands that start an engine."""

import os
from dataclasses import asdict, dataclass, replace
from math import inf
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from coda.cli import gpu_sizing, load
from coda.engine.start import models, own_flags
from coda.errors import UserError
from coda.settings import (
    DEFAULT_PRESET,
    MAX_DRAFTS,
    PRESETS,
    Admission,
    Attention,
    Policy,
    PrefillCost,
    Reclaim,
    Slo,
    Speculation,
    WorkerSettings,
    parse_size,
    preset,
)

PASS_UNKNOWN_FLAGS = {"ignore_unknown_options": True}

ModelAndFlags = Annotated[
    list[str] | None,
    Argument(metavar="[MODEL] [VLLM FLAGS]...", help="A model's name or folder; flags for vLLM."),
]


@dataclass(frozen=True)
class DraftFlags:
    """The switches of speculation. They change what a step costs, so `coda profile` has them."""

    speculation: Annotated[
        Speculation | None, Option(help="Where drafts come from. --speculative-config wins.")
    ] = None
    max_drafts: Annotated[
        int | None,
        Option(min=1, max=MAX_DRAFTS, help="The most drafts that a step verifies for a request."),
    ] = None
    size_drafts: Annotated[
        bool | None, Option(help="Verify only as many drafts as pay for their cost.")
    ] = None
    share_drafts: Annotated[
        bool | None, Option(help="Draft from other users' responses too, never across salts.")
    ] = None
    tuned_backend: Annotated[
        bool | None, Option(help="Use the attention backend that verifies drafts fastest.")
    ] = None

    def apply(self, preset_name: str) -> Policy:
        return preset(preset_name).override(**_given(self))


@dataclass(frozen=True)
class Switches(DraftFlags):
    """Each overrides one mechanism of the preset."""

    admission: Annotated[
        Admission | None, Option(help="How the next waiting request is chosen.")
    ] = None
    prefill_cost: Annotated[
        PrefillCost | None, Option(help="How a prefill's cost is reckoned.")
    ] = None
    tau_ms: Annotated[float | None, Option(help="The wait that halves a request's cost.")] = None
    max_wait_ms: Annotated[float | None, Option(help="Past this wait, the oldest is next.")] = None
    reclaim: Annotated[Reclaim | None, Option(help="How KV is evicted from a full tier.")] = None
    prefetch: Annotated[bool | None, Option(help="Read KV from disk while queued.")] = None
    attention: Annotated[Attention | None, Option(help="How attention divides a step.")] = None
    fast_tokenizer: Annotated[
        bool | None, Option(help="Tokenize with fastokens, where it gives the same ids.")
    ] = None
    reuse_hashes: Annotated[
        bool | None, Option(help="Hash only the blocks that a round adds to a recent prompt.")
    ] = None

    patience: Annotated[
        float | None, Option(help="Mean waits added to --max-wait-ms under slo-first.")
    ] = None
    headroom: Annotated[
        float | None, Option(help="Mean contexts of room that late requests leave free.")
    ] = None
    hold_ms: Annotated[
        float | None, Option(help="Keep a session's room this far into a tool call.")
    ] = None
    bound_step: Annotated[
        bool | None, Option(help="Admit no more context than decodes within --slo-tbt-ms.")
    ] = None
    pause: Annotated[
        bool | None, Option(help="Pause a request with time to spare for one with none.")
    ] = None
    max_debt_ms: Annotated[
        float | None,
        Option(help="Do not pause a session that has waited this much longer than the mean."),
    ] = None
    fair_users: Annotated[
        bool | None, Option(help="A user with many more requests than the others yields.")
    ] = None
    classes: Annotated[
        bool | None, Option(help="Serve interactive requests before background ones.")
    ] = None
    background_share: Annotated[
        float | None,
        Option(max=1, help="The share of time that background work takes while people wait."),
    ] = None
    background_max_wait_ms: Annotated[
        float | None, Option(help="At this age the oldest background request goes first.")
    ] = None


@dataclass(frozen=True)
class SloFlags:
    """What `slo-first` aims for. `coda bench` judges by the same flags."""

    slo_ttft: load.SloTtft = Slo().ttft_s
    slo_ttft_ms_per_1k: load.SloTtftPer1k = Slo().ttft_ms_per_1k
    slo_tbt_ms: load.SloTbt = Slo().tbt_ms

    def slo(self) -> Slo:
        return Slo(*_given(self).values())


def as_flags(*groups: "DraftFlags | SloFlags | TierFlags") -> list[str]:
    """Turn the parsed groups back into flags, for a worker's command line."""
    flags = []
    for name, value in (item for group in groups for item in _given(group).items()):
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            flags.append(f"--{flag}" if value else f"--no-{flag}")
        else:
            flags.append(f"--{flag}={value}")
    return flags


def _given(group: "DraftFlags | SloFlags | TierFlags") -> dict[str, Any]:
    """The flags that were set. Refuses a number out of range."""
    given = {name: value for name, value in asdict(group).items() if value is not None}
    for name, value in given.items():
        is_divisor = name in ("tau_ms", "slo_tbt_ms", "background_share", "background_max_wait_ms")
        if isinstance(value, float) and not (0 < value < inf or (value == 0 and not is_divisor)):
            least = "above 0" if is_divisor else "of 0 or more"
            raise UserError(f"--{name.replace('_', '-')} must be a number {least}, not {value:g}.")
    return given


PresetName = Annotated[str, Option("--policy", help=f"A preset: {', '.join(PRESETS)}.")]
ProfilePath = Annotated[
    Path | None, Option("--profile", help="A profile to use in place of the stored one.")
]
Observe = Annotated[
    bool, Option("--observe", help="Change no decision; count what the policy would have done.")
]


@dataclass(frozen=True)
class PolicyFlags:
    policy: PresetName = DEFAULT_PRESET
    observe: Observe = False
    profile: ProfilePath = None

    def settings(self, slo: SloFlags, switches: Switches) -> WorkerSettings:
        profile = str(self.profile.resolve()) if self.profile else None
        policy = replace(switches.apply(self.policy), slo=slo.slo())
        return WorkerSettings(policy, profile, preset=self.policy, observe=self.observe)


@dataclass(frozen=True)
class TierFlags:
    dram: Annotated[
        str | None,
        Option(metavar="SIZE", help="DRAM for KV; 0 for none. Default: twice the GPUs' KV cache."),
    ] = None
    disk: Annotated[Path | None, Option(metavar="DIR", help="Also keep KV in this folder.")] = None
    disk_size: Annotated[str | None, Option(metavar="SIZE", help="The most it may hold.")] = None
    disk_writes_per_day: Annotated[
        str | None,
        Option(metavar="SIZE", help="The most that all workers write to --disk in a UTC day."),
    ] = None
    remote_kv: Annotated[
        str | None,
        Option(
            metavar="NETWORK",
            help="Share KV with other hosts on this interface, address or network. "
            "Whoever can reach it can read the KV.",
        ),
    ] = None

    def sizes(self, *, has_gpu: bool) -> tuple[int, int]:
        """The bytes of DRAM and of disk to use, after checking that this host has them."""
        from coda.engine.tiers.disk import check_writable
        from coda.fleet.shared_memory import dram_budget

        requested = None if self.dram is None else parse_size(self.dram)
        dram_bytes = dram_budget(requested, has_gpu=has_gpu)
        disk_bytes, _ = self.disk_limits(dram_bytes)
        if self.disk is not None:
            check_writable(self.disk)
        return dram_bytes, disk_bytes

    def disk_limits(self, dram_bytes: int) -> tuple[int, int]:
        """The most bytes that the disk tier holds, and that it writes a day (0 for no limit)."""
        if (self.disk is None) != (self.disk_size is None):
            raise UserError("--disk and --disk-size go together: give both.")
        if self.disk is not None and not dram_bytes:
            raise UserError("The disk tier loads through DRAM, and there is none. Raise --dram.")
        if self.remote_kv is not None and not dram_bytes:
            raise UserError("--remote-kv fetches into DRAM, and there is none. Raise --dram.")
        per_day = parse_size(self.disk_writes_per_day or "0")
        if self.disk_writes_per_day is not None and not (self.disk and per_day):
            raise UserError("--disk-writes-per-day needs --disk, and a size above 0.")
        return parse_size(self.disk_size or "0"), per_day


def choose_model(
    arguments: list[str] | None,
    *,
    has_gpu: bool,
    any_vllm: bool = False,
    num_workers: int | None = None,
) -> tuple[str, list[str]]:
    """The model, or the default one, and the flags for vLLM."""
    from coda.engine.compat import support, versions

    if (refusal := support.refusal()) and not any_vllm:
        raise UserError(f"{refusal}. Run it, or install vllm=={versions.TESTED_VLLM}.")
    model, flags = named_model(arguments)
    model = model or (
        gpu_sizing.default_model(flags, num_workers) if has_gpu else models.CPU_DEFAULT
    )
    check_model(model, flags)
    return model, flags


def named_model(arguments: list[str] | None) -> tuple[str | None, list[str]]:
    """The first word, or `--model`, or the `model` of vLLM's `--config`; and the other flags."""
    from argparse import ArgumentParser

    flags = list(arguments or ())
    if flags and not flags[0].startswith("-"):
        return flags[0], flags[1:]
    parser = ArgumentParser(prog="coda", add_help=False, allow_abbrev=False)
    parser.add_argument("--model")
    named, flags = parser.parse_known_args(flags)
    model = named.model or own_flags.read(flags).get("model")
    return None if model is None else str(model), flags


def check_model(model: str, flags: list[str]) -> None:
    """Refuse a model that does not exist, unless vLLM was told to look somewhere else for it."""
    elsewhere = {"hf_token", "hf_config_path", "download_dir"} & own_flags.read(flags).keys()
    if not (elsewhere or {"VLLM_USE_MODELSCOPE", "VLLM_MODEL_REDIRECT_PATH"} & os.environ.keys()):
        models.check_exists(model)

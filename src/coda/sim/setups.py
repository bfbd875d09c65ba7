"""Choosing a setup: one of our estimates, or a measured profile."""

import os
import re
from dataclasses import replace
from functools import cache
from pathlib import Path

from coda.bench.workload import Load
from coda.costs import profile as profiles
from coda.costs.setup import Setup
from coda.costs.state import StateCosts
from coda.engine.virtual.steps import attention_plan
from coda.errors import UserError
from coda.settings import Attention, Policy, format_size
from coda.sim import DEFAULT_SETUP
from coda.sim.estimates import DEPLOYMENTS

MAX_BLOCKS = 1 << 22
"""In one worker's GPU or DRAM. Each is an object in vLLM's managers."""
TIMED_WITH_DRAFTS = (
    "The profile's steps were timed with drafts, so each simulated step costs that much, however "
    "many drafts it verifies."
)


@cache
def named(name: str) -> Setup:
    return DEPLOYMENTS[name].setup(name)


def find(name_or_path: str) -> Setup:
    """A setup of ours by name, or a measured profile by path."""
    if name_or_path in DEPLOYMENTS:
        return named(name_or_path)
    if not os.path.exists(name_or_path):  # noqa: PTH110 (false for a name too long to look up)
        raise UserError(
            f"Unknown setup {name_or_path!r}. Choose one of {', '.join(DEPLOYMENTS)}, "
            "or give the path of a profile that `coda profile` wrote."
        )
    return from_profile(profiles.read(Path(name_or_path)), name_or_path)


def from_profile(profile: profiles.Profile, name: str) -> Setup:
    """A tier that the profile did not time is taken to have the paper's rate."""
    assumed, parallelism = named(DEFAULT_SETUP).state, profile.configuration.get("parallelism", "")
    sizes = re.fullmatch(r"tp([1-9]\d?) pp([1-9]\d?)", parallelism)
    return Setup(
        name=name,
        is_estimate=False,
        num_gpus=int(sizes[1]) * int(sizes[2]) if sizes else 1,
        capacity=profile.capacity,
        state=StateCosts(
            profile.prefill, profile.restore or assumed.restore, profile.load or assumed.load
        ),
        decode=profile.decode_with_drafts,
        attention=profile.attention,
        speculates="speculation" in profile.configuration,
        serve_arguments=(profile.configuration.get("model", "MODEL"),),
    )


def workers_per_host(num_workers: int, num_hosts: int) -> int:
    if num_workers % num_hosts:
        raise UserError(
            f"--workers {num_workers} cannot be divided evenly among --hosts {num_hosts}. "
            "Give the number of workers on all hosts together."
        )
    return num_workers // num_hosts


def with_tiers(
    setup: Setup, num_workers: int, dram_bytes: int | None, disk_bytes: int | None
) -> Setup:
    """Divides the host's DRAM and disk among the workers. None keeps the setup's own."""
    capacity = setup.capacity
    dram = capacity.dram_bytes if dram_bytes is None else dram_bytes // num_workers
    disk = capacity.disk_bytes if disk_bytes is None else disk_bytes // num_workers
    if 0 < dram < capacity.block_bytes:
        raise UserError(
            f"A worker's DRAM must hold a block of {format_size(capacity.block_bytes)}. "
            "Raise --dram, or give 0 for none."
        )
    if disk_bytes and not dram:
        raise UserError("The disk tier loads through DRAM, and there is none. Raise --dram.")
    if max(dram, capacity.gpu_bytes) > (most := MAX_BLOCKS * capacity.block_bytes):
        raise UserError(
            f"At most {format_size(most)} of memory for each worker can be simulated with this "
            "setup. Lower --dram."
        )
    return replace(setup, capacity=replace(capacity, dram_bytes=dram, disk_bytes=dram and disk))


def fitted(load: Load, setup: Setup) -> Load:
    """Without the rounds that are too long for the model."""
    longest = setup.capacity.max_model_len
    return replace(load, max_context=min(load.max_context or longest, longest))


def describe(setup: Setup, num_workers: int, num_hosts: int = 1) -> str:
    capacity = setup.capacity
    dram, disk = (
        format_size(size * num_workers // num_hosts) if size else "no"
        for size in (capacity.dram_bytes, capacity.disk_bytes)
    )
    workers = "1 worker" if num_workers == 1 else f"{num_workers} workers"
    if num_hosts > 1:
        return f"{setup.name}, {workers} on {num_hosts} hosts, each with {dram} DRAM, {disk} disk"
    return f"{setup.name}, {workers}, {dram} DRAM, {disk} disk"


def caveats(setup: Setup, policy: Policy) -> list[str]:
    """What a result owes to something that was not measured."""
    if not setup.is_estimate:
        assumed, capacity = named(DEFAULT_SETUP).state, setup.capacity
        tiers = (
            ("DRAM", capacity.dram_bytes, setup.state.restore, assumed.restore),
            ("disk", capacity.disk_bytes, setup.state.load, assumed.load),
        )
        return [
            f"The profile timed no {tier} tier: {curve.sizes[0] / 1e9:g} GB/s is assumed."
            for tier, size, curve, default in tiers
            if size and curve == default
        ] + [TIMED_WITH_DRAFTS] * setup.speculates
    notes, plan = [*setup.notes], attention_plan(setup, policy)
    if not setup.decode.mixed_penalty:  # Every kernel but FlashAttention 2 divides work evenly.
        return notes
    if plan is Attention.BALANCED:
        notes.append(
            "The balanced kernel was never timed on a GPU. It is credited with FlashAttention 2's "
            "speed on equal lengths. --attention whole leaves that out."
        )
    elif plan is Attention.COHORTS:
        notes.append(
            "The cohorts' gain rests on the paper's 26% cost of mixed lengths. "
            "--attention whole leaves it out."
        )
    elif setup.steps and policy.tuned_backend:
        notes.append(
            "Attention is FlashInfer's, which nobody timed on this GPU. It is credited with "
            "FlashAttention 2's speed on equal lengths, whatever the lengths and the drafts."
        )
    return notes

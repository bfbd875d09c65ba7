"""Divides a host's GPUs, or without any its cores, among workers."""

import os
import subprocess
from argparse import ArgumentError, ArgumentParser
from collections.abc import Sequence
from dataclasses import dataclass, field

from coda.errors import UserError


@dataclass(frozen=True, slots=True)
class Share:
    """One worker's part of the host."""

    flags: tuple[str, ...] = ()
    environment: dict[str, str] = field(default_factory=dict)
    cores: tuple[int, ...] = ()
    """Empty: all of them."""


def gpus() -> list[str]:
    """The NVIDIA GPUs that this process may use, as `CUDA_VISIBLE_DEVICES` names them."""
    try:
        command = ["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"]
        found = subprocess.run(command, capture_output=True, text=True, check=True, timeout=60)
    except (OSError, subprocess.SubprocessError):
        return []
    every = ",".join(map(str, range(len(found.stdout.split()))))
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", every)
    return [name for name in visible.replace(" ", "").split(",") if name not in ("", "-1")]


def divide_cores(num_workers: int, cores: Sequence[int]) -> list[Share]:
    """With more workers than cores, they share."""
    each = max(1, len(cores) // num_workers)
    starts = (i * each % len(cores) for i in range(num_workers))
    return [
        Share(environment={"OMP_NUM_THREADS": str(each)}, cores=tuple(cores[start : start + each]))
        for start in starts
    ]


def divide_gpus(num_workers: int, names: Sequence[str], flags: Sequence[str]) -> list[Share]:
    """Each gets what vLLM's flags ask for, or else an equal power of two, tensor parallel."""
    tensor, others = parallel_sizes(flags)
    added: tuple[str, ...] = ()
    if tensor is None:
        tensor = 1 << max(0, (len(names) // (num_workers * others)).bit_length() - 1)
        added = ("--tensor-parallel-size", str(tensor))
    each = tensor * others
    if each * num_workers > len(names):
        raise UserError(
            f"{num_workers} workers need {each * num_workers} GPUs, and {len(names)} are visible. "
            "Lower --workers or --tensor-parallel-size."
        )
    return [
        Share(added, {"CUDA_VISIBLE_DEVICES": ",".join(names[i * each : (i + 1) * each])})
        for i in range(num_workers)
    ]


def parallel_sizes(flags: Sequence[str]) -> tuple[int | None, int]:
    """The tensor parallel size if vLLM's flags give one, and the product of the other sizes."""
    parser = ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    for kind, short in (("tensor", "-tp"), ("pipeline", "-pp"), ("prefill-context", "-pcp")):
        name = f"{kind}-parallel-size"
        parser.add_argument(f"--{name}", f"--{name.replace('-', '_')}", short, dest=short[1:])
    try:
        sizes, _ = parser.parse_known_args(flags)
    except ArgumentError as error:
        raise UserError(f"{error.argument_name} needs a number after it.") from None
    for size in vars(sizes).values():
        if size is not None and not (size.isdecimal() and len(size) < 5 and int(size) > 0):
            raise UserError(f"A parallel size must be a whole number from 1 to 9999, not {size!r}.")
    return sizes.tp and int(sizes.tp), int(sizes.pp or 1) * int(sizes.pcp or 1)

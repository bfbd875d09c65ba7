"""Divides a host's GPUs, or without any its cores, among workers."""

import os
import subprocess
from argparse import ArgumentParser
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
    tensor, pipeline = _parallel_sizes(flags)
    added: tuple[str, ...] = ()
    if tensor is None:
        tensor = 1 << max(0, (len(names) // (num_workers * pipeline)).bit_length() - 1)
        added = ("--tensor-parallel-size", str(tensor))
    each = tensor * pipeline
    if each * num_workers > len(names):
        raise UserError(
            f"{num_workers} workers need {each * num_workers} GPUs, and {len(names)} are visible. "
            "Lower --workers or --tensor-parallel-size."
        )
    return [
        Share(added, {"CUDA_VISIBLE_DEVICES": ",".join(names[i * each : (i + 1) * each])})
        for i in range(num_workers)
    ]


def _parallel_sizes(flags: Sequence[str]) -> tuple[int | None, int]:
    parser = ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--tensor-parallel-size", "--tensor_parallel_size", "-tp", dest="tensor")
    parser.add_argument("--pipeline-parallel-size", "--pipeline_parallel_size", "-pp", dest="pipe")
    sizes, _ = parser.parse_known_args(flags)
    for size in (sizes.tensor, sizes.pipe):
        if size is not None and not (size.isdecimal() and int(size) > 0):
            raise UserError(f"A parallel size must be a whole number above 0, not {size!r}.")
    return sizes.tensor and int(sizes.tensor), int(sizes.pipe or 1)

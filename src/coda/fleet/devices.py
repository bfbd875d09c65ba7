"""Lists a host's GPUs, and divides them (or, without any, its cores) among workers."""

import os
import re
import subprocess
from argparse import ArgumentError, ArgumentParser
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from coda.errors import UserError

DRAM_PER_KV_BYTE = 2
MIN_DEFAULT_DRAM_BYTES = 32 << 30

_MIG_LINE = re.compile(r"\s+MIG \S*?(\d+)gb\S*\s.*\(UUID: (MIG-\S+)\)")
_GPU_LINE = re.compile(r"GPU (\d+):")


@dataclass(frozen=True, slots=True)
class Gpu:
    """A whole GPU, or a MIG instance of one."""

    name: str
    """As `CUDA_VISIBLE_DEVICES` takes it."""
    memory_bytes: int = 0
    """0 if the driver does not say."""
    has_fp8: bool = False
    """Whether it has FP8 arithmetic, as GPUs do from compute capability 8.9 on."""
    uuid: str = ""

    @property
    def is_mig(self) -> bool:
        return self.name.startswith("MIG-")


@dataclass(frozen=True, slots=True)
class Share:
    """One worker's part of the host."""

    flags: tuple[str, ...] = ()
    environment: dict[str, str] = field(default_factory=dict)
    cores: tuple[int, ...] = ()
    """Empty means all of them."""
    gpus: tuple[Gpu, ...] = ()

    @property
    def gpu_bytes(self) -> int:
        """vLLM gives every rank as much KV as the smallest GPU holds."""
        return len(self.gpus) * min((gpu.memory_bytes for gpu in self.gpus), default=0)


def gpus() -> list[Gpu]:
    """The NVIDIA GPUs that this process may use. One in MIG mode counts as its instances."""
    whole = {}
    query = ("--query-gpu=uuid,memory.total,compute_cap", "--format=csv,noheader,nounits")
    for index, line in enumerate(_nvidia_smi(*query)):
        uuid, mebibytes, capability, *_ = (*line.replace(" ", "").split(","), "", "")
        has_fp8 = bool(re.fullmatch(r"\d+\.\d", capability)) and float(capability) >= 8.9
        memory_bytes = int(mebibytes) << 20 if mebibytes.isdecimal() else 0
        whole[str(index)] = Gpu(str(index), memory_bytes, has_fp8, uuid)
    instances = _mig_instances(whole) if whole else {}
    usable = [each for index, gpu in whole.items() for each in instances.get(index, [gpu])]
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is None or not whole:
        return usable

    def named(name: str) -> list[Gpu]:
        """CUDA also takes the first characters of a UUID."""
        for gpu in (*whole.values(), *usable):
            if gpu.name == name or gpu.uuid.startswith(name):
                return instances.get(gpu.name) or [replace(gpu, name=name)]
        return [Gpu(name)]

    names = [name for name in visible.replace(" ", "").split(",") if name not in ("", "-1")]
    return [gpu for name in names for gpu in named(name)]


def _mig_instances(whole: dict[str, Gpu]) -> dict[str, list[Gpu]]:
    """By the index of their GPU. A profile such as `3g.40gb` names the memory, rounded up."""
    instances: dict[str, list[Gpu]] = {}
    parent = None
    for line in _nvidia_smi("--list-gpus"):
        if found := _GPU_LINE.match(line):
            parent = whole.get(found[1])
        elif parent and (found := _MIG_LINE.match(line)):
            instance = Gpu(found[2], int(found[1]) << 30, parent.has_fp8, found[2])
            instances.setdefault(parent.name, []).append(instance)
    return instances


def _nvidia_smi(*flags: str) -> list[str]:
    try:
        command = ["nvidia-smi", *flags]
        done = subprocess.run(command, capture_output=True, text=True, check=True, timeout=60)
    except (OSError, subprocess.SubprocessError):
        return []
    return [line for line in done.stdout.splitlines() if line.strip()]


def default_dram(budget_bytes: int, kv_bytes: int, num_workers: int = 1) -> int:
    """The DRAM tier of a host's GPU workers, each with `kv_bytes` of KV cache, within a budget.

    vLLM touches and pins the whole tier before it serves, so a larger one delays every start.
    """
    each = max(MIN_DEFAULT_DRAM_BYTES, DRAM_PER_KV_BYTE * kv_bytes)
    return min(budget_bytes, num_workers * each)


def divide_cores(num_workers: int, cores: Sequence[int]) -> list[Share]:
    """With more workers than cores, they share."""
    each = max(1, len(cores) // num_workers)
    starts = (i * each % len(cores) for i in range(num_workers))
    return [
        Share(environment={"OMP_NUM_THREADS": str(each)}, cores=tuple(cores[start : start + each]))
        for start in starts
    ]


def divide_gpus(
    num_workers: int | None,
    visible: Sequence[Gpu],
    flags: Sequence[str],
    loads_on: Callable[[int], bool] = lambda tensor_size: True,
) -> list[Share]:
    """Each worker gets the GPUs that vLLM's flags ask for. If those give no tensor parallel size,
    it gets the largest power of two that is available and that the model `loads_on`.

    With no `num_workers` there is one, and vLLM picks its GPUs.
    """
    tensor, others = parallel_sizes(flags)
    if num_workers is None:
        return [Share(gpus=tuple(visible[: (tensor or 1) * others]))]
    has_mig = any(gpu.is_mig for gpu in visible)
    added: tuple[str, ...] = ()
    if tensor is None:
        room = 1 if has_mig else len(visible) // (num_workers * others)
        tensor = max(filter(loads_on, (1 << i for i in range(room.bit_length()))), default=1)
        added = ("--tensor-parallel-size", str(tensor))
    each = tensor * others
    if has_mig and each > 1:
        raise UserError("A worker cannot span MIG instances. Leave out the parallel sizes.")
    if each * num_workers > len(visible):
        raise UserError(
            f"{num_workers} workers need {each * num_workers} GPUs, and {len(visible)} are "
            "visible. Lower --workers or --tensor-parallel-size."
        )
    parts = (tuple(visible[i * each : (i + 1) * each]) for i in range(num_workers))
    return [
        Share(added, {"CUDA_VISIBLE_DEVICES": ",".join(gpu.name for gpu in part)}, gpus=part)
        for part in parts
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

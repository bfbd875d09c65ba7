"""The flags of `simulate` and `plan` that name a model and its GPUs."""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import StrEnum
from itertools import count
from typing import TYPE_CHECKING, Annotated

from typer import Option

from coda.errors import UserError
from coda.settings import Policy
from coda.sim import DEFAULT_SETUP, GPUS_PER_HOST, TENSOR_SIZES

if TYPE_CHECKING:
    from coda.costs.setup import Setup
    from coda.sim.models import Model

MAX_WORKERS = 256


class KvCacheDtype(StrEnum):
    AUTO = "auto"
    FP8 = "fp8"


@dataclass(frozen=True)
class HardwareFlags:
    model: Annotated[
        str | None,
        Option(
            metavar="NAME|CONFIG",
            help="A model's name on the hub, its folder or its config.json. No weights are read.",
        ),
    ] = None
    gpu: Annotated[
        str | None,
        Option(
            metavar="NAME|FILE",
            help="With --model: a100, a100-40gb, h100, h200, b200, b300, l40s, rtx-pro-6000, "
            "or a TOML file that describes another.",
        ),
    ] = None
    gpus: Annotated[
        int | None, Option(min=1, max=MAX_WORKERS, help="With --model: how many GPUs in all.")
    ] = None
    tensor_parallel_size: Annotated[
        int | None, Option(min=1, max=GPUS_PER_HOST, help="With --model: each worker's GPUs.")
    ] = None
    kv_cache_dtype: Annotated[
        KvCacheDtype, Option(help="With --model: fp8 halves the KV, and changes the output.")
    ] = KvCacheDtype.AUTO
    setup: Annotated[
        str | None,
        Option(
            metavar="NAME|PROFILE",
            help="Instead of --model: a100-qwen3-30b (the default), 8xa100-qwen3-235b, "
            "h100-qwen3-30b, or a profile's path.",
        ),
    ] = None
    workers: Annotated[
        int | None,
        Option(min=1, max=MAX_WORKERS, help="Workers in all. Default: 1, or what --gpus holds."),
    ] = None
    hosts: Annotated[
        int | None,
        Option(
            min=1,
            max=MAX_WORKERS,
            help="The workers are spread evenly over so many hosts. Default: 1 for each 8 --gpus.",
        ),
    ] = None

    def chosen_model(self) -> "Model | None":
        """None if a setup is meant."""
        from coda.costs import gpu as gpus
        from coda.sim.models import Model

        if self.model is None:
            is_fp8 = self.kv_cache_dtype is not KvCacheDtype.AUTO
            if self.gpu is not None or self.gpus or self.tensor_parallel_size or is_fp8:
                raise UserError(
                    "--gpu, --gpus, --tensor-parallel-size and --kv-cache-dtype need --model."
                )
            return None
        if self.setup is not None:
            raise UserError("Give either --setup or --model, not both.")
        if self.gpu is None:
            raise UserError(f"--model needs --gpu. Choose one of {', '.join(gpus.known())}.")
        return Model(self.model, gpus.find(self.gpu), self.kv_cache_dtype.value)

    def tensor_sizes(self, default_gpus: int | None = 1) -> list[int]:
        """Those that the flags leave open, largest first. None stands for any number of GPUs."""
        size, total, workers = self.tensor_parallel_size, self.gpus, self.workers
        if total is None:
            return [size] if size else [default_gpus] if default_gpus else [*reversed(TENSOR_SIZES)]
        sizes = [size] if size else [total // workers] if workers else reversed(TENSOR_SIZES)
        hosts = self.num_hosts()
        fitting = [
            n
            for n in sizes
            if 0 < n <= GPUS_PER_HOST and total % (n * hosts) == 0 and workers in (None, total // n)
        ]
        if not fitting:
            raise UserError(
                f"--gpus {total} must be the number of workers times their --tensor-parallel-size, "
                f"which is at most {GPUS_PER_HOST}."
                + f" Each of the {hosts} --hosts gets the same number of workers."
                * (hosts > 1)
            )
        return fitting

    def setups(self, policy: Policy, sizes: list[int]) -> "Iterator[Setup]":
        """One worker's, for each of those tensor-parallel sizes at which vLLM would start."""
        from coda.sim import setups

        if model := self.chosen_model():
            return model.setups(sizes, policy)
        return iter([setups.find(DEFAULT_SETUP if self.setup is None else self.setup)])

    def num_workers(self, setup: "Setup") -> int:
        return self.gpus // setup.num_gpus if self.gpus else self.workers or 1

    def num_hosts(self) -> int:
        """By default the fewest with equally many GPUs, and at most eight each."""
        total = self.gpus or 1
        return self.hosts or next(n for n in count(-(-total // GPUS_PER_HOST)) if total % n == 0)

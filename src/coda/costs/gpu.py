"""A GPU as its datasheet describes it: one of `gpus.toml`, or a user's own file."""

import os
import re
import tomllib
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Annotated

import msgspec

from coda.errors import UserError

MAX_FILE_BYTES = 1 << 16
Quantity = Annotated[float, msgspec.Meta(ge=0.1, le=1e6)]


@dataclass(frozen=True, slots=True, kw_only=True)
class Gpu:
    name: str
    memory_gib: Quantity
    memory_gb_per_s: Quantity
    bf16_tflops: Quantity
    compute_capability: Annotated[float, msgspec.Meta(ge=8, le=99)]
    multiprocessors: Annotated[int, msgspec.Meta(ge=1, le=10_000)]
    pcie_gb_per_s: Quantity
    link_gb_per_s: Quantity

    @property
    def memory_bytes(self) -> int:
        return int(self.memory_gib * (1 << 30))

    @property
    def has_fp8(self) -> bool:
        """Whether it multiplies in FP8. Without that, FP8 weights are widened as they are read."""
        return self.compute_capability >= 8.9

    @property
    def has_fp4(self) -> bool:
        return self.compute_capability >= 10


@cache
def known() -> dict[str, Gpu]:
    tables = tomllib.loads(files("coda.costs").joinpath("gpus.toml").read_text())
    return {name: msgspec.convert({**table, "name": name}, Gpu) for name, table in tables.items()}


def find(name_or_path: str) -> Gpu:
    """By name, in any case and with any separators; or from a TOML file."""
    for name, gpu in known().items():
        if _plain(name_or_path) == _plain(name):
            return gpu
    if not os.path.isfile(name_or_path):  # noqa: PTH113 (false for a name too long to look up)
        raise UserError(
            f"Unknown GPU {name_or_path[:80]!r}. Choose one of {', '.join(known())}, "
            "or give a TOML file that describes yours (see docs/simulator.md)."
        )
    try:
        with Path(name_or_path).open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
        if len(data) > MAX_FILE_BYTES:
            raise ValueError(f"it is over {MAX_FILE_BYTES >> 10} KiB")
        table = tomllib.loads(data.decode("utf-8-sig"))
        return msgspec.convert({**table, "name": name_or_path}, Gpu)
    except (OSError, ValueError, RecursionError, msgspec.ValidationError) as error:
        raise UserError(f"Cannot read the GPU file {name_or_path}: {error}.") from None


def _plain(name: str) -> str:
    return re.sub(r"^nvidia|[\s_-]|sxm\d?", "", name.lower())

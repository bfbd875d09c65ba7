"""The resources that a worker reserves on a Ray node, and its part of that host's DRAM."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from coda.errors import UserError
from coda.fleet.devices import parallel_sizes


@dataclass(frozen=True, slots=True)
class Need:
    """The GPUs or CPUs of one worker, which must all be on one node."""

    resource: str
    """Ray's name for the resource: GPU or CPU."""
    amount: int

    @classmethod
    def of(cls, flags: Sequence[str], *, cluster_has_gpu: bool) -> "Need":
        """A parallel size in the flags implies GPUs, even if an autoscaler has started none."""
        tensor, others = parallel_sizes(flags)
        if cluster_has_gpu or tensor or others > 1:
            return cls("GPU", (tensor or 1) * others)
        threads = os.environ.get("OMP_NUM_THREADS") or "1"
        if not (threads.isdecimal() and len(threads) < 5 and int(threads) > 0):
            raise UserError(f"OMP_NUM_THREADS must be a whole number above 0, not {threads!r}.")
        return cls("CPU", int(threads))

    @property
    def is_gpu(self) -> bool:
        return self.resource == "GPU"

    def room(self, nodes: Iterable[Mapping[str, Any]]) -> int:
        """How many workers these entries of `ray.nodes()` can hold."""
        alive = (node["Resources"] for node in nodes if node["Alive"])
        return sum(int(resources.get(self.resource, 0) // self.amount) for resources in alive)

    def __str__(self) -> str:
        return f"{self.amount} {self.resource}{'s' * (self.amount > 1)}"


@dataclass(slots=True)
class HostDram:
    """Divides a host's DRAM among as many workers as it has room for, as no part can shrink."""

    budget_bytes: int
    parts: dict[str, int] = field(default_factory=dict)
    """The bytes that each worker has taken."""

    def take(self, worker: str, room: int) -> int:
        """An equal part of `room`, or what is left if the host has gained Ray nodes since."""
        left = self.budget_bytes - sum(self.parts.values())
        self.parts[worker] = min(self.budget_bytes // max(room, 1), left)
        return self.parts[worker]

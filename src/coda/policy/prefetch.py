"""Which waiting requests have their KV read into DRAM, from disk or from another worker."""

from collections.abc import Callable
from dataclasses import dataclass

from coda.policy.admission import Prefix

DRAM_SHARE = 0.5
"""The oldest waiting requests may fill this much of DRAM. More would evict what was just read."""


@dataclass(slots=True)
class PrefetchPass:
    """One pass over the waiting requests, oldest first."""

    dram_bytes: int
    num_bytes: Callable[[int], int]
    """The DRAM that a prefix of so many tokens takes."""
    used_bytes: int = 0

    def should_fetch(self, prefix: Prefix) -> bool:
        """A prefix that is in DRAM already needs no read, but it uses up the share as well."""
        self.used_bytes += self.num_bytes(prefix.dram + prefix.peer + prefix.disk)
        return self.used_bytes <= DRAM_SHARE * self.dram_bytes and bool(prefix.peer or prefix.disk)

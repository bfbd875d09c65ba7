"""Brings a request's KV up into DRAM while it still waits, unless recomputing it is faster."""

from collections.abc import Iterable
from itertools import islice

from vllm.distributed.kv_transfer.kv_connector.v1.offloading_connector import OffloadingConnector
from vllm.v1.request import Request

from coda.engine.admission.frontier import Frontier
from coda.engine.tiers.stack import Tiers
from coda.policy.admission import FRONTIER

DRAM_SHARE = 0.5
"""The oldest waiting requests may fill this much of DRAM. More would evict what was just read."""


class Prefetch:
    def __init__(self, connector: OffloadingConnector, tiers: Tiers, frontier: Frontier) -> None:
        self._connector, self._tiers, self._frontier = connector, tiers, frontier
        self.is_due = False
        """Set when a request arrives, starts or ends: that is when KV moves, and room appears."""

    def run(self, waiting: Iterable[Request]) -> None:
        """Call just before `schedule`, whose end submits the reads and frees the manager's lock."""
        self.is_due = False
        disk, room = self._tiers.disk, self._tiers.dram_bytes * DRAM_SHARE
        for request in sorted(islice(waiting, FRONTIER), key=lambda r: r.arrival_time):
            prefix = self._frontier.prefix(request)
            if prefix.disk and disk is not None:
                recompute = self._frontier.cost().recompute_beats_disk(request.num_tokens, prefix)
                disk.decline(request.request_id, recompute)
                if recompute:
                    prefix = prefix._replace(disk=0)
            room -= self._tiers.num_bytes(prefix.dram + prefix.peer + prefix.disk)
            if room >= 0 and (prefix.peer or prefix.disk):
                # The connector's lookup promotes what it finds below DRAM.
                on_gpu = self._frontier.whole_blocks(prefix.gpu)
                self._connector.get_num_new_matched_tokens(request, on_gpu)

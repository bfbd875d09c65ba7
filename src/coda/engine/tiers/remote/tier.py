"""The other hosts, as a tier that vLLM promotes chunks from into this worker's DRAM."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from vllm.v1.kv_offload.base import LookupResult, Medium, ReqContext
from vllm.v1.kv_offload.tiering.base import TransferJob
from vllm.v1.metrics.cache_hit_source import CacheHitSource

from coda.engine.tiers.remote.transfers import Exchange, Pull, Question
from coda.engine.tiers.secondary import LowerTier


@dataclass(slots=True)
class Offer:
    """What one source has for one request."""

    question: Question
    wanted: Collection[bytes] | None = None
    """The chunks to fetch. Until admission has chosen them, vLLM leaves the request waiting."""
    pull: Pull | None = None


class RemoteTier(LowerTier):
    """It misses for any request without an offer. `admission/fetcher.py` makes and ends those."""

    medium = Medium.CPU
    cache_hit_source = CacheHitSource.P2P
    exchange: Exchange

    def __init__(self, network: str, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.network, self.spec = network, kwargs["offloading_spec"]
        self.offers: dict[str, Offer] = {}

    def withdraw(self, request_id: str) -> None:
        if (offer := self.offers.pop(request_id, None)) and offer.pull:
            offer.pull.is_abandoned = True

    def lookup(self, key: bytes, req_context: ReqContext) -> LookupResult:
        if (offer := self.offers.get(req_context.req_id)) is None or offer.pull:
            return LookupResult.MISS
        if offer.wanted is None:
            return LookupResult.RETRY
        return LookupResult.HIT if key in offer.wanted else LookupResult.MISS

    def submit_load(self, job: TransferJob) -> None:
        offer = self.offers.get(job.req_context.req_id)
        pull = Pull(offer.question.source if offer else "", self._chunks(job))
        self._jobs.append((job, pull))
        if offer:
            offer.pull = pull
            self.exchange.pull(pull)
        else:  # It was withdrawn in the step of its lookups.
            pull.ended.set()

    def shutdown(self) -> None:
        if hasattr(self, "exchange"):
            self.exchange.close()
        self._jobs.clear()
        self.offers.clear()
        super().shutdown()

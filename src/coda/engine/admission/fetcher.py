"""Fetches a waiting request's KV from the host that the gateway has named, if that pays.

The source is first asked which chunks it holds. They are fetched if that is faster than computing
them, at the link's measured rate and behind the fetches already queued. While they come, the same
comparison is made again at each step, and a fetch that loses it is abandoned.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from vllm.v1.request import Request

from coda import wire
from coda.costs.state import StateCosts
from coda.engine.admission.residency import Residency
from coda.engine.compat.view import SchedulerView
from coda.engine.guard import Guard
from coda.engine.mechanism import Mechanism
from coda.engine.tiers.remote.tier import Offer, RemoteTier
from coda.engine.tiers.remote.transfers import Pull, Question, batch_size
from coda.engine.tiers.stack import Tiers
from coda.policy.admission import Prefix, StateCost
from coda.policy.fetching import LinkRates, Progress, should_abandon
from coda.policy.prefetch import DRAM_SHARE

OUTCOMES = ("fetched", "recomputed", "absent", "unanswered", "abandoned")


@dataclass(slots=True)
class _Fetch:
    hashes: Sequence[bytes]
    lengths: Sequence[int]
    """The lengths at which the context may be resumed, longest first."""
    offer: Offer
    chunks: dict[bytes, int] | None = None
    """Once the source has answered: the chunks that resuming needs, and their positions."""
    num_bytes: int = 0
    """Of those among them that this host lacks."""
    saving_ms: float = 0


class Fetcher(Mechanism):
    def __init__(
        self,
        view: SchedulerView,
        tiers: Tiers,
        remote: RemoteTier,
        residency: Residency,
        costs: StateCosts,
        guard: Guard,
    ) -> None:
        self._view, self._tiers, self._remote = view, tiers, remote
        self._residency, self._guard = residency, guard
        self._cost = StateCost(costs, tiers.bytes_per_token, with_context=True)
        self._rates = LinkRates()
        self._fetches: dict[str, _Fetch] = {}
        self.outcomes: Counter[str] = Counter(dict.fromkeys(OUTCOMES, 0))

    def __contains__(self, name: str) -> bool:
        return name in self._fetches

    @property
    def bytes_per_ms(self) -> float:
        return self._rates.typical(self._view.now_ms())

    @property
    def queued_bytes(self) -> int:
        return self._remote.num_queued_reads * self._tiers.chunk_bytes

    def on_arrival(self, request: Request) -> None:
        source = wire.source_of(request.session_id)
        if source and not (self._guard.is_observing or request.skip_reading_external_kv):
            lengths = [request.get_max_cache_hit_length()]
            self.begin(request.request_id, request.block_hashes, lengths, source)

    def on_finish(self, request: Request) -> None:
        self.end(request.request_id)

    def begin(
        self, name: str, hashes: Sequence[bytes], lengths: Sequence[int], source: str
    ) -> None:
        """`name` is that of a request which the tiers know."""
        lengths = [min(length, self._tiers.dram_tokens) for length in lengths]
        here = self._residency.locate(hashes, lengths[0], Prefix())
        lacking = lengths[0] - sum(here)
        if lacking < self._tiers.chunk_tokens or source == self._remote.exchange.address:
            return
        if self._fetch_ms(source, self._tiers.num_bytes(lacking)) >= self._saving_ms(here, lacking):
            self.outcomes["recomputed"] += 1
        elif keys := self._tiers.all_keys(hashes):
            offer = self._remote.offers[name] = Offer(Question(source, keys))
            self._fetches[name] = _Fetch(hashes, lengths, offer)
            self._remote.exchange.ask(offer.question)

    def end(self, name: str) -> None:
        if self._fetches.pop(name, None):
            self._remote.withdraw(name)

    def before_step(self) -> None:
        """The end of vLLM's `schedule` submits the pulls."""
        if self._fetches and all(name in self._fetches for name in self._view.requests):
            pulls = [fetch.offer.pull for fetch in self._fetches.values()]
            if all(pulls) and (first := pulls[0]):
                self._remote.exchange.idle(first)
        starting_bytes = 0
        for name, fetch in list(self._fetches.items()):
            offer, outcome = fetch.offer, None
            if offer.pull:
                outcome = self._watch(fetch, offer.pull)
            elif offer.wanted is not None:  # DRAM had no room, or the chunks came in another way.
                self.end(name)
            elif offer.question.has_ended:
                outcome = self._decide(name, fetch, starting_bytes)
                starting_bytes += fetch.num_bytes * (offer.wanted is not None)
            if outcome:
                self.outcomes[outcome] += 1
                self.end(name)

    def _decide(self, name: str, fetch: _Fetch, starting_bytes: int) -> str | None:
        """Returns the outcome if the fetch ends here."""
        source, held = fetch.offer.question.source, fetch.offer.question.held
        if held is None:
            self._rates.note_silence(source, self._view.now_ms())
            return "unanswered"
        if fetch.chunks is None:
            self._plan(fetch, held)
        if not (fetch.chunks and fetch.num_bytes):
            return "absent"
        if self._fetch_ms(source, starting_bytes + fetch.num_bytes) >= fetch.saving_ms:
            return "recomputed"
        # A queued chunk pins its place in DRAM already.
        queued_bytes = self.queued_bytes + starting_bytes
        if (
            not queued_bytes
            or queued_bytes + fetch.num_bytes <= DRAM_SHARE * self._tiers.dram_bytes
        ):
            fetch.offer.wanted = held
            self._tiers.promote(name, fetch.chunks)
        return None

    def _plan(self, fetch: _Fetch, held: frozenset[bytes]) -> None:
        residency, fetch.chunks = self._residency, {}
        here, end = residency.locate(fetch.hashes, fetch.lengths[0], Prefix()), 0
        for length in fetch.lengths:
            position, chunks = residency.resumption(fetch.hashes, length, held)
            fetch.chunks |= chunks
            end = max(end, position)
        if end > sum(here):
            num_lacking = sum(not residency.is_on_host(key) for key in fetch.chunks)
            fetch.num_bytes = num_lacking * self._tiers.chunk_bytes
            fetch.saving_ms = self._saving_ms(here, end - sum(here))

    def _watch(self, fetch: _Fetch, pull: Pull) -> str | None:
        size, now_ms = self._tiers.chunk_bytes, self._view.now_ms()
        has_ended, started_ms = pull.ended.is_set(), pull.started_ms
        num_bytes, done_bytes = len(pull.chunks) * size, pull.num_done * size
        if started_ms is None:
            return "abandoned" if has_ended else None
        if has_ended and done_bytes == num_bytes:
            outcome, elapsed_ms = "fetched", pull.progressed_ms - started_ms
        else:
            outcome, elapsed_ms = "abandoned", now_ms - started_ms
            done_bytes = min(num_bytes, done_bytes + batch_size(size) * size)
            progress = Progress(num_bytes, done_bytes, elapsed_ms, now_ms - pull.progressed_ms)
            is_divisible = not self._tiers.checkpoint_bytes
            if not (has_ended or should_abandon(progress, fetch.saving_ms, is_divisible)):
                return None
        self._rates.observe(pull.source, done_bytes, elapsed_ms, now_ms)
        return outcome

    def _fetch_ms(self, source: str, num_bytes: int) -> float:
        return (self.queued_bytes + num_bytes) / self._rates.of(source, self._view.now_ms())

    def _saving_ms(self, here: Prefix, num_more: int) -> float:
        """What so many more tokens in DRAM would save."""
        num_tokens = sum(here) + num_more + 1
        with_more = here._replace(dram=here.dram + num_more)
        return self._cost(num_tokens, here) - self._cost(num_tokens, with_more)

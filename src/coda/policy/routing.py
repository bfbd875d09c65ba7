"""Which worker gets an arriving request (section 5 of the paper)."""

from bisect import bisect
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from functools import lru_cache
from itertools import accumulate
from math import inf, log2
from operator import attrgetter
from typing import Generic, Protocol, TypeVar

from coda.settings import Routing
from coda.wire import Residency

# The share of a recompute that a hit in each tier saves, from the paper's median start-up costs:
# 0.32 s from GPU memory, 0.62 s from DRAM, 1.76 s from disk, 8.80 s to recompute.
DRAM_WORTH = 0.96
DISK_WORTH = 0.83


def hit_tokens(residency: Residency) -> float:
    """A prefix that is spread over tiers, as the GPU-resident tokens that would save as much."""
    return (
        residency.gpu_tokens
        + DRAM_WORTH * residency.dram_tokens
        + DISK_WORTH * residency.disk_tokens
    )


class Decoders:
    """The context lengths that a worker is decoding, as the distance to any arriving length.

    Equation 8 is the mean over the decoders of |log2(decoder's length / arriving length)|. In the
    logarithm of the arriving length that is a straight line between any two decoders.
    """

    __slots__ = ("intercepts", "logs", "slopes")

    def __init__(self, lengths: Iterable[int] = ()) -> None:
        self.logs = sorted([log2(max(length, 1)) for length in lengths])
        count, total = len(self.logs), sum(self.logs)
        sums = accumulate(self.logs, initial=0.0)
        self.intercepts = [(total - 2 * shorter) / count for shorter in sums] if count else [inf]
        self.slopes = _slopes(count)

    def distance(self, log_length: float) -> float:
        line = bisect(self.logs, log_length)
        return self.intercepts[line] + self.slopes[line] * log_length


@lru_cache(maxsize=256)
def _slopes(count: int) -> list[float]:
    return [(2 * num_shorter - count) / max(count, 1) for num_shorter in range(count + 1)]


class Candidate(Protocol):
    """What the router reads of a worker."""

    load: int
    """Requests that are running or waiting there."""
    turn: int
    """Larger for a worker that was handed new work more recently. Breaks ties."""

    @property
    def decoders(self) -> Decoders: ...


W = TypeVar("W", bound=Candidate)
_turn = attrgetter("turn")


@dataclass(slots=True)
class Arrival(Generic[W]):
    num_tokens: int
    """The reusable prefix plus the new input."""
    hits: Mapping[W, float] = field(default_factory=dict)
    """The session's prefix on each candidate that holds any, by `hit_tokens`."""
    expected_hit: int = 0
    """The prefix that would be found had nothing been evicted, where that is known."""
    previous: W | None = None
    """The candidate that served the session's last round."""


class Reason(StrEnum):
    ROUND_ROBIN = "round_robin"
    AFFINITY = "affinity"
    LOAD = "load"
    LENGTH = "length"


@dataclass(slots=True)
class Decision(Generic[W]):
    worker: W
    reason: Reason
    distance_before: float = 0.0
    """Where length changed the decision: the distance to the least-loaded worker's decoders."""
    distance_after: float = 0.0


@dataclass(frozen=True, slots=True)
class Router:
    """Follow the session's KV; failing that the load, and among near-equal loads the length."""

    routing: Routing = Routing.SESSION_LENGTH
    overload_factor: float = 2.0
    overload_slack: int = 4
    min_hit_share: float = 0.25
    """A smaller remnant is mostly the system prompt, which every worker has."""
    min_distance_gain: float = 0.1
    """Lengths within 7% of each other are alike, and no reason to pass over a lighter worker."""

    def choose(self, workers: Sequence[W], arrival: Arrival[W]) -> Decision[W]:
        """The caller advances the chosen worker's `turn`, unless affinity decided."""
        if self.routing is Routing.ROUND_ROBIN:
            return Decision(min(workers, key=_turn), Reason.ROUND_ROBIN)
        loads = [worker.load for worker in workers]
        if hits := arrival.hits:
            holder = max(hits, key=lambda w: (hits[w], w is arrival.previous))
            worthwhile = hits[holder] >= self.min_hit_share * arrival.expected_hit
            if worthwhile and not self._is_overloaded(holder.load, loads):
                return Decision(holder, Reason.AFFINITY)
        min_load = min(loads)
        if arrival.previous is not None and arrival.previous.load == min_load:
            lightest = arrival.previous
        else:
            lightest = min([w for w in workers if w.load == min_load], key=_turn)
        if self.routing is Routing.SESSION_LENGTH:
            return self._match_length(workers, lightest, log2(max(arrival.num_tokens, 1)))
        return Decision(lightest, Reason.LOAD)

    def _is_overloaded(self, load: int, loads: Sequence[int]) -> bool:
        # Against the mean of the others: one of two workers can never exceed twice the mean of all.
        if len(loads) == 1:
            return False
        mean_of_others = (sum(loads) - load) / (len(loads) - 1)
        return load > self.overload_factor * mean_of_others + self.overload_slack

    def _match_length(self, workers: Sequence[W], lightest: W, log_length: float) -> Decision[W]:
        # Where nothing decodes nothing can mismatch, so no other worker could do better.
        if not lightest.decoders.logs:
            return Decision(lightest, Reason.LOAD)
        before = lightest.decoders.distance(log_length)
        best, smallest = lightest, before - self.min_distance_gain
        max_load = lightest.load + 1
        for worker in workers:
            if worker.load <= max_load:
                decoders = worker.decoders  # `distance`, inlined: this runs for every worker.
                line = bisect(decoders.logs, log_length)
                distance = decoders.intercepts[line] + decoders.slopes[line] * log_length
                if distance < smallest:
                    best, smallest = worker, distance
        if best is lightest:
            return Decision(lightest, Reason.LOAD)
        return Decision(best, Reason.LENGTH, before, smallest)

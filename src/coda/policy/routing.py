"""Which worker gets an arriving request: section 5 of the paper, and routing by memory."""

from array import array
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from math import inf, log2
from operator import attrgetter
from typing import Generic, NamedTuple, Protocol, TypeVar

import numpy as np

from coda.settings import Routing
from coda.wire import Remote, Residency

# The share of a recompute that a hit in each tier saves, from the paper's median start-up costs:
# 0.32 s from GPU memory, 0.62 s from DRAM, 1.76 s from disk, 8.80 s to recompute.
DRAM_WORTH = 0.96
DISK_WORTH = 0.83

MOVE_MS = 250
"""What a move costs beyond its KV: the round trips, and for a waiting request a second intake."""
MOVE_MARGIN = 2.0
"""A move must promise a start this many times sooner. Waits are only estimated, and a move also
takes the link and DRAM from others."""


def hit_tokens(residency: Residency) -> float:
    """A prefix that is spread over tiers, as the GPU-resident tokens that would save as much."""
    return (
        residency.gpu_tokens
        + DRAM_WORTH * residency.dram_tokens
        + DISK_WORTH * residency.disk_tokens
    )


def log_lengths(lengths: Iterable[int]) -> bytes:
    """Packed as float32, so that a whole fleet's decoders join into one array in microseconds."""
    return array("f", [log2(max(length, 1)) for length in lengths]).tobytes()


def distances(decoders: Sequence[bytes], num_tokens: int) -> np.ndarray:
    """Equation 8 for each worker: the mean of |log2(a decoder's length / the arriving length)|.

    Each entry comes from `log_lengths`, and holds at least one decoder.
    """
    counts = np.fromiter(map(len, decoders), np.intp, len(decoders)) // 4
    gaps = np.abs(np.frombuffer(b"".join(decoders), np.float32) - log2(max(num_tokens, 1)))
    return np.add.reduceat(gaps, counts.cumsum() - counts) / counts


class Candidate(Protocol):
    """What the router reads of a worker."""

    load: int
    """Requests that are running or waiting there."""
    turn: int
    """Larger for a worker that was handed new work more recently. Breaks ties."""
    decoders: bytes
    """The context lengths that it is decoding, by `log_lengths`."""
    room: int | None
    """The context that could start there at once. Negative under overload; None if unknown."""
    host: str
    """Equal for workers that read each other's DRAM and disk. Empty if unknown."""
    kv_format: str
    """Equal for workers that can use each other's KV."""
    remote: Remote | None
    """None unless it can fetch KV from other hosts."""


W = TypeVar("W", bound=Candidate)
_turn = attrgetter("turn")


def _roominess(worker: Candidate) -> tuple[int, int]:
    return worker.room or 0, -worker.turn


class Kept(NamedTuple):
    """The longest prefix of a session that any worker holds, even one that is draining."""

    num_tokens: int
    host: str
    kv_format: str
    """Empty if other hosts cannot fetch it."""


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
    host: str = ""
    """The host of the worker that served the last round. Its tiers outlast that worker."""
    kept: Kept | None = None


def start_ms(worker: W, arrival: Arrival[W], kept: Kept) -> float:
    """How long until the request has its memory and its prefix on a worker with a remote tier."""
    prices = worker.remote
    assert prices is not None
    wait_ms = max(0, arrival.num_tokens - (worker.room or 0)) * prices.wait_ms_per_token
    held = kept.num_tokens if worker.host == kept.host else arrival.hits.get(worker, 0)
    if (lacking := kept.num_tokens - held) <= 0:
        return wait_ms
    pairs = lacking * (held + lacking / 2)
    recompute_ms = lacking * prices.prefill_ms_per_token + pairs * prices.prefill_ms_per_pair
    fetch_ms = prices.fetch_ms + lacking * prices.fetch_ms_per_token
    if worker.kv_format == kept.kv_format and fetch_ms < recompute_ms:
        return max(wait_ms, fetch_ms)  # It is fetched while it waits.
    return wait_ms + recompute_ms


def _soonest(workers: Sequence[W], arrival: Arrival[W], kept: Kept) -> W | None:
    """Of those that differ by less than a move's own cost, the one with the most room."""
    times = {worker: start_ms(worker, arrival, kept) for worker in workers}
    limit_ms = min(times.values(), default=0) + MOVE_MS
    return max((w for w in workers if times[w] <= limit_ms), key=_roominess, default=None)


class Reason(StrEnum):
    ROUND_ROBIN = "round_robin"
    AFFINITY = "affinity"
    LOAD = "load"
    LENGTH = "length"
    MEMORY = "memory"
    SOONER = "sooner"
    """Another host starts it sooner, although the KV must be fetched or computed there."""
    MOVED = "moved"
    """It was waiting on another worker."""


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
        holder, loads = self._holder(arrival), [worker.load for worker in workers]
        if self.routing is Routing.SESSION_MEMORY and (
            decision := self._by_memory(workers, loads, holder, arrival)
        ):
            return decision
        if holder is not None and not self._is_overloaded(holder.load, loads):
            return Decision(holder, Reason.AFFINITY)
        min_load = min(loads)
        if arrival.previous is not None and arrival.previous.load == min_load:
            lightest = arrival.previous
        else:
            lightest = min([w for w in workers if w.load == min_load], key=_turn)
        if self.routing is not Routing.SESSION:
            return self._match_length(workers, lightest, arrival.num_tokens)
        return Decision(lightest, Reason.LOAD)

    def move(self, others: Sequence[W], here: W, arrival: Arrival[W], waited_ms: float) -> W | None:
        """A worker that would start a request sooner than the one where it waits, if any.

        `here` counts the request in its room. One that has waited long is likely to wait as long
        again, since admission puts those first that can still meet the SLO.
        """
        if self.routing is not Routing.SESSION_MEMORY or not (here.remote and arrival.kept):
            return None
        stay_ms = max(waited_ms, -(here.room or 0) * here.remote.wait_ms_per_token)
        return self._sooner(others, arrival, arrival.kept, stay_ms)

    def _sooner(
        self, workers: Sequence[W], arrival: Arrival[W], kept: Kept, stay_ms: float
    ) -> W | None:
        roomy = [w for w in workers if w.remote and (w.room or 0) >= arrival.num_tokens]
        best = _soonest(roomy, arrival, kept)
        if best and MOVE_MARGIN * (start_ms(best, arrival, kept) + MOVE_MS) < stay_ms:
            return best
        return None

    def _holder(self, arrival: Arrival[W]) -> W | None:
        """The worker with most of the session's prefix, if that is worth following."""
        hits = arrival.hits
        holder = max(hits, key=lambda w: (hits[w], w is arrival.previous), default=None)
        if holder is None or hits[holder] < self.min_hit_share * arrival.expected_hit:
            return None
        return holder

    def _by_memory(
        self, workers: Sequence[W], loads: Sequence[int], holder: W | None, arrival: Arrival[W]
    ) -> Decision[W] | None:
        """Within a host a move costs a restore, which is far shorter than a wait for memory.
        Between hosts it costs a fetch, which is weighed against that wait.

        None leaves it to affinity and load, as where a worker does not report its room.
        """
        num_tokens, host = arrival.num_tokens, holder.host if holder else arrival.host
        if holder is not None:
            fits = holder.room is None or holder.room >= num_tokens
            if fits and not self._is_overloaded(holder.load, loads):
                return Decision(holder, Reason.AFFINITY)
        mates = [w for w in workers if w.host == host and w is not holder] if host else []
        if mates and ((mate := max(mates, key=_roominess)).room or 0) >= num_tokens:
            return Decision(mate, Reason.MEMORY)
        if (kept := arrival.kept) and kept.kv_format and all(w.remote for w in workers):
            near = holder or _soonest(mates, arrival, kept)
            stay_ms = start_ms(near, arrival, kept) if near else inf
            if sooner := self._sooner(workers, arrival, kept, stay_ms):
                return Decision(sooner, Reason.SOONER)
            if holder is None and (soonest := near or _soonest(workers, arrival, kept)):
                return Decision(soonest, Reason.MEMORY)
        if holder is None and all(worker.room is not None for worker in workers):
            return Decision(max(workers, key=_roominess), Reason.MEMORY)
        return None

    def _is_overloaded(self, load: int, loads: Sequence[int]) -> bool:
        # Against the mean of the others: one of two workers can never exceed twice the mean of all.
        if len(loads) == 1:
            return False
        mean_of_others = (sum(loads) - load) / (len(loads) - 1)
        return load > self.overload_factor * mean_of_others + self.overload_slack

    def _match_length(self, workers: Sequence[W], lightest: W, num_tokens: int) -> Decision[W]:
        # Where nothing decodes nothing can mismatch, so no other worker could do better.
        if lightest.decoders:
            max_load = lightest.load + 1
            eligible = [lightest, *[w for w in workers if w.load <= max_load and w.decoders]]
            found = distances([worker.decoders for worker in eligible], num_tokens)
            best = found.argmin()
            before, after = float(found[0]), float(found[best])
            if after < before - self.min_distance_gain:
                return Decision(eligible[best], Reason.LENGTH, before, after)
        return Decision(lightest, Reason.LOAD)

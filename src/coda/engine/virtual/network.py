"""What stands in for NIXL and the network under the real remote tier."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from coda.engine.tiers.remote.transfers import Pull, Question
from coda.engine.virtual.clock import Clock

EFFICIENCY = 0.7
"""The share of a link's rate that fetches get."""
ROUND_TRIP_MS = 20.0
"""Of a question, and before a pull's first bytes. It is mostly the source's polling."""
SILENCE_MS = 3_000
"""After this long, a source that is gone counts as not answering."""
TURN_BYTES = 256 << 20
"""Pulls that share a link take turns of this size."""


@dataclass(slots=True, eq=False)
class Port:
    """A host's link. It sends and receives at once, each at the full rate."""

    holds: Callable[[bytes], bool]
    sends_until_ms: float = 0
    receives_until_ms: float = 0


@dataclass(slots=True)
class Network:
    """Only the hosts' own links limit it."""

    clock: Clock
    gbit_per_s: float
    ports: dict[str, Port] = field(default_factory=dict)
    """By the address of each worker that is up."""
    num_addresses: int = 0


class VirtualExchange:
    def __init__(
        self, network: Network, port: Port, chunk_bytes: int, wake: Callable[[], None]
    ) -> None:
        """`wake` is called whenever a question has ended or a pull has had a turn."""
        network.num_addresses += 1
        self.address = f"10.0.0.1:{network.num_addresses}"
        network.ports[self.address] = self._port = port
        self._network, self._clock, self._wake = network, network.clock, wake
        self._chunk_ms = chunk_bytes * 8 / (EFFICIENCY * network.gbit_per_s * 1e6)
        self._turn_chunks = max(1, TURN_BYTES // chunk_bytes)
        self._pulls: list[Pull] = []

    def ask(self, question: Question) -> None:
        def answer() -> None:
            if source := self._network.ports.get(question.source):
                question.held = frozenset(filter(source.holds, question.keys))
            question.has_ended = True
            self._wake()

        is_up = question.source in self._network.ports
        self._clock.after(ROUND_TRIP_MS if is_up else SILENCE_MS, answer)

    def pull(self, pull: Pull) -> None:
        self._pulls.append(pull)
        if len(self._pulls) == 1:
            self._start()

    def idle(self, pull: Pull) -> None:
        """The simulator takes no empty steps."""

    def close(self) -> None:
        self._network.ports.pop(self.address, None)

    def _start(self) -> None:
        pull = self._pulls[0]
        pull.started_ms = pull.progressed_ms = self._clock.now_ms
        self._clock.after(ROUND_TRIP_MS, partial(self._take_turn, pull))

    def _take_turn(self, pull: Pull) -> None:
        source, left = self._network.ports.get(pull.source), len(pull.chunks) - pull.num_done
        if source is None or pull.is_abandoned or not left:
            self._pulls.pop(0).ended.set()
            self._wake()
            return self._start() if self._pulls else None
        num_chunks = min(left, self._turn_chunks)
        start_ms = max(self._clock.now_ms, source.sends_until_ms, self._port.receives_until_ms)
        end_ms = start_ms + num_chunks * self._chunk_ms
        source.sends_until_ms = self._port.receives_until_ms = end_ms
        self._clock.at(end_ms, partial(self._end_turn, pull, source, num_chunks))

    def _end_turn(self, pull: Pull, source: Port, num_chunks: int) -> None:
        for key, _ in pull.chunks[pull.num_done : pull.num_done + num_chunks]:
            if pull.source not in self._network.ports or not source.holds(key):
                pull.is_abandoned = True
                break
            pull.results[pull.num_done] = True
            pull.num_done, pull.progressed_ms = pull.num_done + 1, self._clock.now_ms
        self._wake()
        self._take_turn(pull)

"""How much longer a session will stay idle, from its tools' names and the time elapsed.

Idle times are counted per tool in bins of a logarithmic scale. A tool's chance of returning in
each bin (its hazard) is its own count smoothed towards that of all tools together, so a rare
tool, an unseen one and a wait longer than any on record all get a sensible answer.
"""

from bisect import bisect_right
from collections import OrderedDict
from collections.abc import Mapping, Sequence

import numpy as np

from coda.policy.idle_prior import PRIOR

EDGES_MS = [0.0, *(2 ** (step / 2) for step in range(4, 55))]
"""Two bins for each doubling from 4 ms to a day and a half."""
PERSON = ""
"""Stands for a round without tools, after which the session waits for a person."""
MAX_LEARNED_TOOLS = 256
MEMORY_ROUNDS = 2000
"""A tool's counts are scaled down to this many, so that recent rounds outweigh old ones."""
SMOOTHING_ROUNDS = 3

NUM_BINS = len(EDGES_MS) - 1
_REFIT_GROWTH = 1.05


def bin_of(ms: float) -> int:
    return min(max(bisect_right(EDGES_MS, ms) - 1, 0), NUM_BINS - 1)


def _at_risk(counts: np.ndarray) -> np.ndarray:
    return counts[::-1].cumsum()[::-1]


class _Tool:
    __slots__ = ("counts", "num_unfitted", "remaining_ms", "slowness")

    def __init__(self, counts: np.ndarray, base_hazard: np.ndarray) -> None:
        self.counts = counts
        self.fit(base_hazard)

    def fit(self, base_hazard: np.ndarray) -> None:
        """Tabulates the median remaining time at the start of each bin."""
        self.num_unfitted = 0
        self.counts *= min(1.0, MEMORY_ROUNDS / max(self.counts.sum(), 1))
        hazard = (self.counts + SMOOTHING_ROUNDS * base_hazard) / (
            _at_risk(self.counts) + SMOOTHING_ROUNDS
        )
        still_idle = np.concatenate([[1], (1 - hazard).cumprod()])
        median_ms = np.interp(-still_idle / 2, -still_idle, EDGES_MS)
        self.remaining_ms: list[float] = (median_ms - EDGES_MS).tolist()
        self.slowness = float(still_idle.sum())


class IdlePredictor:
    def __init__(self, prior: Mapping[str, Sequence[float]] = PRIOR) -> None:
        """`prior` holds each tool's counts by bin, as scripts/fit_idle_prior.py counts them."""
        counts = {name: np.array(row, dtype=float) for name, row in prior.items()}
        pooled = sum((row for name, row in counts.items() if name != PERSON), np.zeros(NUM_BINS))
        self._base_hazard = (pooled + 0.25) / (_at_risk(pooled) + 1)
        self._unseen = _Tool(np.zeros(NUM_BINS), self._base_hazard)
        self._known = {name: _Tool(row, self._base_hazard) for name, row in counts.items()}
        self._learned: OrderedDict[str, _Tool] = OrderedDict()

    def remaining_ms(self, tools: Sequence[str], elapsed_ms: float) -> float:
        """The median time still to pass, after a response that called `tools`."""
        table = self._tool(self.slowest(tools)).remaining_ms
        index = bin_of(elapsed_ms)
        if index == NUM_BINS - 1:
            return elapsed_ms  # Abandoned, most likely: the older, the longer.
        start_ms = EDGES_MS[index]
        fraction = max(elapsed_ms - start_ms, 0) / (EDGES_MS[index + 1] - start_ms)
        return table[index] + fraction * (table[index + 1] - table[index])

    def observe(self, tools: Sequence[str], idle_ms: float) -> None:
        """Learns from a session that came back `idle_ms` after calling `tools`."""
        name = self.slowest(tools)
        if name in self._learned:
            self._learned.move_to_end(name)
        elif name not in self._known:
            self._learned[name] = _Tool(np.zeros(NUM_BINS), self._base_hazard)
            if len(self._learned) > MAX_LEARNED_TOOLS:
                self._learned.popitem(last=False)
        tool = self._tool(name)
        tool.counts[bin_of(idle_ms)] += 1
        tool.num_unfitted += 1
        if tool.num_unfitted >= (_REFIT_GROWTH - 1) * tool.counts.sum():
            tool.fit(self._base_hazard)

    def slowest(self, tools: Sequence[str]) -> str:
        """A session goes on once all of its calls have returned, so the slowest tool decides."""
        if len(tools) < 2:
            return tools[0] if tools else PERSON
        return max(dict.fromkeys(tools), key=lambda name: self._tool(name).slowness)

    def _tool(self, name: str) -> _Tool:
        tool = self._known.get(name) or self._learned.get(name)
        if tool is None and name.startswith("mcp__"):
            tool = self._known.get("mcp")  # Traces give all MCP tools this one name.
        return tool or self._unseen

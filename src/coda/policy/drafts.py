"""How many drafts a step should verify: the number that gives the most tokens for its time.

A draft costs little where a step spends its time reading long contexts, and much where the batch
is large or wakes many experts. Both the gain and the cost are measured while the worker serves, so
neither a profile nor a model of the GPU is needed. All requests of a step get the same number,
because vLLM has full CUDA graphs only for rows of equal length.
"""

from collections import defaultdict
from collections.abc import Collection, Sequence
from math import exp, log, log2

from coda.costs.acceptance import steps_for
from coda.settings import DraftOptions

HEAD_DRAFTS = 3
"""The default for an MTP head, which runs once for each draft and is seldom right further on."""
DECISION_STEPS = 8
"""A choice holds for this many steps."""
PROBE_DECISIONS = 8
"""Once in this many decisions, one step tries another size, to keep its cost up to date."""
MEMORY_STEPS = 2000
"""Acceptance follows about this many of the latest steps."""
COST_RATE = 0.25
"""How far one measurement moves a cost that is known."""
MAX_COST_RATIO = 16
"""Two steps of one batch differ by more than this only if something else held one of them up."""


def head_drafts(options: DraftOptions) -> int:
    """The most drafts of an MTP head. The default of `max_drafts` is meant for suffix drafts."""
    return HEAD_DRAFTS if options.max_drafts == DraftOptions().max_drafts else options.max_drafts


def size_schedule(max_drafts: int, max_requests: int) -> list[tuple[int, int, int]]:
    """vLLM's `num_speculative_tokens_per_batch_size`: ranges of batch sizes, and drafts for each.

    vLLM captures graphs for a number of drafts at every batch size up to the end of its range. The
    schedule is therefore both the menu of sizes and the most drafts that a batch may have.
    """
    sizes = sorted({-(-max_drafts // part) for part in (1, 2, 4)} | {0}, reverse=True)
    width = max(1, max_requests // len(sizes))
    return [(i * width + 1, (i + 1) * width, size) for i, size in enumerate(sizes)]


class Gains:
    """The tokens that a step would give a request with each number of drafts.

    A step whose drafts were all right hides whether its last token ended the run. More drafts than
    those in use therefore look a few percent too good, until they have been used for a while.
    """

    def __init__(self, sizes: Collection[int]) -> None:
        self._num_tokens, self._num_steps = 0.0, dict.fromkeys(sizes, 0.0)
        self._open_runs: dict[str, int] = {}

    def observe(self, request_id: str, num_drafts: int, num_tokens: int) -> None:
        """A step verified `num_drafts`, at least one, and gave the request `num_tokens`."""
        before = self._open_runs.pop(request_id, 0)
        run = before + num_tokens
        if num_tokens > num_drafts:
            self._open_runs[request_id] = run
        self._num_tokens += num_tokens
        for size in self._num_steps:
            self._num_steps[size] += steps_for(run, size) - steps_for(before, size)

    def of(self, size: int) -> float:
        """Until something has been observed, every draft is taken to be right."""
        num_steps = self._num_steps[size]
        return min(self._num_tokens / num_steps, size + 1) if num_steps else size + 1

    def age(self, factor: float) -> None:
        self._num_tokens *= factor
        self._num_steps = {size: count * factor for size, count in self._num_steps.items()}

    def forget(self, request_id: str) -> None:
        self._open_runs.pop(request_id, None)


class DraftSizer:
    """Learns costs from pairs of consecutive steps that differ only in their number of drafts."""

    def __init__(self, sizes: Collection[int]) -> None:
        self._sizes = sorted(sizes)
        self.gains = Gains(sizes)
        self.size = self._sizes[-1]
        """The number that pays best."""
        # By kind of batch, then by size: the logarithm of a step's time, less some constant.
        self._costs: defaultdict[tuple[int, int], dict[int, float]] = defaultdict(dict)
        self._last: tuple[int, int, float] | None = None
        self._num_steps = self._num_probes = 0

    def choose(self, lengths: Sequence[int], most: int) -> int:
        """The number of drafts for the next step of requests with these context lengths."""
        self._num_steps += 1
        if self._num_steps % DECISION_STEPS or not lengths:
            return self.size
        self.gains.age(1 - DECISION_STEPS / MEMORY_STEPS)
        costs, sizes = self._costs[_kind(lengths)], [size for size in self._sizes if size <= most]
        if known := [size for size in sizes if size in costs]:
            self.size = max(known, key=lambda size: self.gains.of(size) / exp(costs[size]))
        others = [size for size in sizes if size != min(self.size, most)]
        is_due = not self._num_steps % (DECISION_STEPS * PROBE_DECISIONS)
        if probes := [size for size in others if size not in costs] or others * is_due:
            self._num_probes += 1
            return probes[self._num_probes % len(probes)]
        return self.size

    def observe(self, lengths: Sequence[int], size: int | None, time_ms: float) -> None:
        """A step has ended. `size` is None unless each of its rows verified that many drafts."""
        last, self._last = self._last, None
        if size is None or size not in self._sizes or time_ms <= 0:
            return
        self._last = len(lengths), size, time_ms
        if last is None or last[0] != len(lengths) or last[1] == size:
            return
        (_, last_size, last_ms), costs = last, self._costs[_kind(lengths)]
        if abs(difference := log(time_ms / last_ms)) > log(MAX_COST_RATIO):
            return
        if size == self.size:  # It is the probe's cost that is corrected.
            size, last_size, difference = last_size, size, -difference
        if last_size not in costs:
            costs[last_size] = costs.get(size, difference) - difference
        measured = costs[last_size] + difference
        costs[size] = measured + (1 - COST_RATE) * (costs.get(size, measured) - measured)


def _kind(lengths: Sequence[int]) -> tuple[int, int]:
    """Batches within a factor of 1.4 in rows, and of 2 in context, share their costs."""
    return round(2 * log2(len(lengths))), sum(lengths).bit_length()

"""Decode steps that the scheduler need not see, because they only append tokens."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from vllm.v1.request import Request

from coda.engine.controller import Controller
from coda.engine.virtual.drafter import Response

TOKEN = 7
"""Every simulated token. Blocks are told apart by their hashes, which the client makes up."""


class Row(NamedTuple):
    request: Request
    response: Response | None
    """None without a drafter."""
    on_token: Callable[[int], None]
    block_end: int
    """The end of the block that its last real step began in. Filling it takes a real step."""
    allocated: int
    """The tokens that its blocks hold at least. Drafts need room as well."""


class SkippedSteps:
    """A batch that decodes on by itself, until a request nears a block's end or its own."""

    def __init__(self, coda: Controller, rows: Sequence[Row]) -> None:
        self._coda, self._rows = coda, rows
        self._names = [row.request.request_id for row in rows]
        self._last_lengths = [r.num_prompt_tokens + r.max_tokens - 1 for r, *_ in rows]
        self._lengths = [row.request.num_computed_tokens for row in rows]
        self._num_drafts = len(rows[0].request.spec_token_ids)
        self._gained = [1] * len(rows)
        self._verified: list[int] = []

    def start(self) -> tuple[list[int], list[int]] | None:
        """The next step's context lengths and drafts, or None if the scheduler must take it."""
        num_drafts, lengths, rows = self._num_drafts, self._lengths, self._rows
        for row, length, last in zip(rows, lengths, self._last_lengths, strict=True):
            if length + 1 >= row.block_end or length + num_drafts >= min(row.allocated, last - 1):
                return None
        self._coda.counters["scheduled_tokens"] += (1 + num_drafts) * len(rows)
        if sizing := self._coda.sizing:
            self._gained = [row.response.step(num_drafts) if row.response else 1 for row in rows]
            self._verified = [num_drafts] * len(rows)
            sizing.choose(lengths)
            if sizing.schedule:
                self._num_drafts = sizing.schedule[len(rows)]
        return [length + 1 + num_drafts for length in lengths], self._verified

    def end(self) -> None:
        gained, verified = self._gained, self._verified
        if sizing := self._coda.sizing:
            scheduled = [length + 1 + verified[0] for length in self._lengths]
            sizing.record(self._names, scheduled, verified, gained, only_decodes=True)
        for i, row in enumerate(self._rows):
            self._lengths[i] += gained[i]
            row.on_token(gained[i])

    def catch_up(self) -> None:
        """Bring the scheduler's requests up to date."""
        for (request, *_), length in zip(self._rows, self._lengths, strict=True):
            if count := length - request.num_computed_tokens:
                request.append_output_token_ids([TOKEN] * count)
                request.num_computed_tokens = length
                request.spec_token_ids = [TOKEN] * self._num_drafts

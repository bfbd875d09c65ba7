"""How many tokens a decode step gives a request."""

from collections.abc import Sequence

MEAN_STEPS = 100
"""The mean follows about this many of the latest steps."""


class TokensPerStep:
    """One, unless vLLM speculates. A step then verifies drafts and keeps those that were right."""

    def __init__(self, num_drafts: int) -> None:
        self.scheduled = 1 + num_drafts
        """The most tokens that a step computes for a decoding request."""
        self.mean = 1.0
        """The tokens that a request really gains. It is measured, since acceptance varies."""
        self._num_steps = 0

    def observe(self, sampled: Sequence[Sequence[int]]) -> None:
        """`sampled` holds each request's new tokens. An unfinished prefill has none."""
        if self.scheduled > 1 and (counts := [len(tokens) for tokens in sampled if tokens]):
            self._num_steps = min(self._num_steps + 1, MEAN_STEPS)
            self.mean += (sum(counts) / len(counts) - self.mean) / self._num_steps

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
        self.mean_drafts = 0.0
        """The drafts that a step really verifies for a request."""
        self._num_steps = 0

    def observe(self, gained: Sequence[int], verified: Sequence[int]) -> None:
        """For each request that a step gave tokens: how many, and how many drafts it verified."""
        if gained:
            self._num_steps = min(self._num_steps + 1, MEAN_STEPS)
            self.mean += (sum(gained) / len(gained) - self.mean) / self._num_steps
            self.mean_drafts += (sum(verified) / len(gained) - self.mean_drafts) / self._num_steps

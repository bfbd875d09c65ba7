"""How likely a draft must be to pay for the time that it adds to a step on this CPU."""

import numpy as np

FIRST_GUESS = 0.15
LOWEST, HIGHEST = 0.1, 0.9
"""Noise must neither make drafts look free, nor end all drafts and with them the measuring."""
FIT_STEPS = 64
KEPT_SHARE = 0.9
"""Of the earlier steps' weight at each fit. The fit thus follows some hundreds of steps."""


class DraftPrice:
    """Fits a step's time as a sum of a constant and costs for rows, context tokens and drafts.

    A draft pays if it is expected to give more tokens than its time would at the engine's present
    rate. So the price is low for one request on a large model, and high in a batch that keeps the
    cores busy.
    """

    def __init__(self) -> None:
        self.least_chance = FIRST_GUESS
        self._steps: list[tuple[float, ...]] = []
        self._squares, self._sums = np.zeros((4, 4)), np.zeros(4)

    def observe(
        self, *, num_rows: int, context_tokens: int, num_drafts: int, num_gained: int, time_s: float
    ) -> None:
        """Only for steps without a prefill."""
        self._steps.append((1, num_rows, context_tokens / 1000, num_drafts, num_gained, time_s))
        if len(self._steps) < FIT_STEPS:
            return
        steps, self._steps = np.array(self._steps), []
        # The errors are relative, so that a step which something else held up counts for little.
        rates = steps[:, :5] / steps[:, 5:]
        self._squares = KEPT_SHARE * self._squares + rates[:, :4].T @ rates[:, :4]
        self._sums = KEPT_SHARE * self._sums + rates[:, :4].sum(axis=0)
        if steps[:, 3].any():
            draft_s = np.linalg.lstsq(self._squares, self._sums)[0][3]
            self.least_chance = float(np.clip(draft_s * rates[:, 4].mean(), LOWEST, HIGHEST))
        else:
            self.least_chance = max(FIRST_GUESS, self.least_chance * KEPT_SHARE)

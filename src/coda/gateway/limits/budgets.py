"""Each user's tokens today, against their daily budget. A day is a UTC day."""

import time
from collections import Counter
from collections.abc import Mapping

from coda.gateway.history.record import Record
from coda.gateway.history.usage import Usage
from coda.gateway.request.access import Caller
from coda.gateway.request.protocols import BUDGET_SPENT, UserLimitError
from coda.gateway.workers.events import CLIENT_LEFT

DAY_S = 86_400


class Budgets:
    """Every user is counted, so that a budget that is set at noon includes the morning."""

    def __init__(self) -> None:
        self._day = 0
        self._used: Counter[str] = Counter()

    def resume(self, used_today: Mapping[str, Usage]) -> None:
        """Start from what earlier runs of the gateway counted, by the user's id."""
        self._today().update({u: n.prompt_tokens + n.output_tokens for u, n in used_today.items()})

    def count(self, record: Record, sign: int) -> None:
        """Add an ended request to the day of its arrival, or with a `sign` of -1 take it off."""
        used, num_tokens = self._today(), record.used_prompt_tokens + record.output_tokens
        # Without the worker's account, nobody knows how far a cancelled request had come.
        if record.status == CLIENT_LEFT and record.worker and record.is_prompt_estimated:
            num_tokens = record.prompt_tokens + record.output_tokens
        if num_tokens and record.arrived_ms // 1000 // DAY_S >= self._day:
            used[record.user_id] += sign * num_tokens

    def check(self, caller: Caller) -> None:
        """Requests that are open have not been counted yet, and run to their end."""
        budget = caller.daily_tokens
        if budget is not None and (used := self._today()[caller.id]) >= budget:
            hours, minutes = divmod(int(-time.time() % DAY_S) // 60 + 1, 60)
            raise UserLimitError(
                f"Your daily budget of {budget:,} tokens (daily-tokens) is spent: you have used "
                f"{used:,}. It is renewed at 00:00 UTC, in {hours} h {minutes} min.",
                code=BUDGET_SPENT,
            )

    def _today(self) -> Counter[str]:
        if (day := int(time.time() // DAY_S)) > self._day:
            self._day, self._used = day, Counter()
        return self._used

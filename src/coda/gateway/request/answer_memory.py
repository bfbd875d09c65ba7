"""The memory that answers take while the gateway holds them, shared by all requests."""

UNCHARGED_BYTES = 256 * 1024
"""Any request may hold this much, so ordinary answers pass however full the budget is."""


class AnswerBudget:
    def __init__(self, max_bytes: int) -> None:
        self.max_bytes, self.num_bytes = max_bytes, 0


class AnswerMemory:
    """One request's share of the budget."""

    __slots__ = ("_budget", "_charged")

    def __init__(self, budget: AnswerBudget) -> None:
        self._budget, self._charged = budget, 0

    def resize(self, num_bytes: int, *, is_optional: bool = False) -> bool:
        """Returns False, and changes nothing, if there is no room.

        Holding an unstreamed answer is optional, so those get only the first half of the budget.
        """
        budget, charge = self._budget, num_bytes if num_bytes > UNCHARGED_BYTES else 0
        limit = budget.max_bytes // 2 if is_optional else budget.max_bytes
        if (more := charge - self._charged) > 0 and budget.num_bytes + more > limit:
            return False
        budget.num_bytes += more
        self._charged = charge
        return True

"""Limits on the memory that all requests hold together: one for bodies, and one for answers."""

from dataclasses import dataclass


@dataclass(slots=True)
class Budget:
    max_bytes: int
    uncharged_bytes: int = 0
    """A share of up to this size is free, and so is granted however full the budget is."""
    num_bytes: int = 0


@dataclass(slots=True)
class Share:
    """What one request holds of a budget."""

    budget: Budget
    num_bytes: int = 0

    def resize(self, num_bytes: int, *, only_first_half: bool = False) -> bool:
        """Returns False, and changes nothing, if there is no room."""
        budget = self.budget
        charge = num_bytes if num_bytes > budget.uncharged_bytes else 0
        limit = budget.max_bytes // 2 if only_first_half else budget.max_bytes
        if (more := charge - self.num_bytes) > 0 and budget.num_bytes + more > limit:
            return False
        budget.num_bytes += more
        self.num_bytes = charge
        return True

"""How background work shares a worker with the interactive requests that people wait for.

Every context in a step makes that step slower for all the others. So background requests get a
share of the time, and sit out the steps that would take them past it. They get all the time that
interactive requests leave, and the oldest of them gets a turn that nothing can take away.
"""

from dataclasses import dataclass
from math import inf

from coda.costs.curve import Curve
from coda.costs.decode import DecodeCosts, DraftingCosts
from coda.costs.state import PrefillCosts
from coda.costs.step import ProfiledSteps

# Without a profile, decoding is priced from prefills, by the usual proportions of a GPU's compute
# and memory bandwidth. Only the ratios between steps matter here.
_STEP_AS_PREFILL_TOKENS = 64
_KV_READ_AS_PAIRS = 16


def step_costs(prefill: PrefillCosts, decode: DecodeCosts | None) -> ProfiledSteps:
    """The costs by which a step's time is divided between the classes."""
    if decode is None:
        step_ms = prefill.tokens(_STEP_AS_PREFILL_TOKENS)
        rows = Curve((1, _STEP_AS_PREFILL_TOKENS), (step_ms, 2 * step_ms))
        decode = DecodeCosts(rows, _KV_READ_AS_PAIRS * prefill.ms_per_pair, 0)
    if not isinstance(decode, DraftingCosts):
        decode = DraftingCosts.of_profile(decode, prefill)
    return ProfiledSteps(decode, prefill)


@dataclass(slots=True)
class TimeShare:
    """Keeps background work to `share` of the time of the steps that serve interactive requests.

    Background requests join a step together or not at all, because rows are cheaper in company.
    """

    share: float
    _balance_ms: float = 0.0

    @property
    def is_spent(self) -> bool:
        return self._balance_ms < 0

    def charge(self, interactive_ms: float, whole_ms: float) -> None:
        """A step took `whole_ms`, and would have taken `interactive_ms` without background work.

        A debt is paid off in later steps. Credit is capped, so that there are no long bursts.
        """
        background_ms = max(0.0, whole_ms - interactive_ms)
        earned_ms = self.share * interactive_ms - (1 - self.share) * background_ms
        self._balance_ms = min(self._balance_ms + earned_ms, self.share * interactive_ms)


@dataclass(slots=True)
class Turns:
    """The bound on waiting. The oldest background request has a turn once it is `max_wait_ms` old.

    Until it ends, it is admitted ahead of interactive requests and is not paused for them.
    """

    max_wait_ms: float
    share: float
    _not_before_ms: float = -inf

    def begins_at_ms(self, arrival_ms: float) -> float:
        """When the turn of the oldest request, which arrived at `arrival_ms`, begins."""
        return max(arrival_ms + self.max_wait_ms, self._not_before_ms)

    def end(self, arrival_ms: float, now_ms: float, kept_people_waiting: bool) -> None:
        """The oldest request has ended. Turns that hold people up get only `share` of the time."""
        if (turn_ms := now_ms - self.begins_at_ms(arrival_ms)) >= 0:
            interval_ms = min(turn_ms * (1 - self.share) / self.share, self.max_wait_ms)
            self._not_before_ms = now_ms + interval_ms * kept_people_waiting

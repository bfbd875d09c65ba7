"""Counts the open requests, and refuses those that are too many.

Each model has a limit for each class of service, so a flood fills only its own. At that limit the
users with the most requests are refused, and the others still get in.
"""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple, TypeVar

from prometheus_client.core import CounterMetricFamily, Metric
from prometheus_client.registry import Collector

from coda.gateway.config import GatewayConfig
from coda.gateway.limits.budgets import Budgets
from coda.gateway.request.access import Caller
from coda.gateway.request.memory import Budget
from coda.gateway.request.protocols import ApiError, UserLimitError
from coda.gateway.workers.catalog import Catalog, Model, window_of
from coda.gateway.workers.worker import Worker

OVERDRAFT = 2
"""Light users are let in until this many times the limit is open."""
TIGHT_MEMORY_SHARE = 0.75
"""With this much of the memory for bodies in use, the rest is kept for light users."""
_REASONS = ("daily_tokens", "user_requests", "model_requests", "arriving_requests", "memory")
K = TypeVar("K")


class _Group(NamedTuple):
    model: str
    service_class: str


_ARRIVING = _Group("", "")
"""Requests whose bodies are still on their way, and those that generate nothing."""


class Seats(Collector):
    def __init__(self, config: GatewayConfig, catalog: Catalog, bodies: Budget) -> None:
        self.budgets = Budgets()
        self._limits, self._overflows = config.limits, config.overflows
        self._catalog, self._bodies = catalog, bodies
        self._by_user: Counter[str] = Counter()  # Only the requests that generate.
        self._totals: Counter[_Group] = Counter()
        self._users: dict[_Group, Counter[str]] = {}
        self._refusals = dict.fromkeys(_REASONS, 0)
        self._num_overflows = 0

    def take(self, seat: "Seat", *, generates: bool) -> None:
        """Call this before reading the request's body. Raises `ApiError` past a limit."""
        caller = seat.caller
        if generates:
            try:
                self.budgets.check(caller)
            except ApiError:
                self._refusals["daily_tokens"] += 1
                raise
            if (most := caller.max_open_requests) is not None and self._by_user[caller.id] >= most:
                self._refusals["user_requests"] += 1
                cause = f"You have reached your limit of {most} open requests (max-open-requests)."
                raise UserLimitError(f"{cause} Retry shortly.", code="rate_limit_exceeded")
        if not self._has_room(_ARRIVING, caller.id, most := self._limits.max_requests):
            cause = f"The gateway is receiving {most} requests already (--max-requests)."
            raise self._refusal("arriving_requests", cause)
        seat.is_counted_for_user = generates
        _add(self._by_user, caller.id, generates)
        self._move(seat, _ARRIVING)

    def assign(
        self, seat: "Seat", name: str, service_class: str, size: int, pinned: Worker | None
    ) -> Model:
        """Count a request of about `size` tokens for the model `name`, or one that it overflows to.

        `pinned` is the only worker that can answer it, if there is one.
        """
        caller, asked = seat.caller, self.find(seat.caller, name)
        seat.asked = _Group(asked.name, service_class)
        self._move(seat, None)
        if self._is_memory_tight(seat.asked, caller.id):
            cause = "The memory for waiting requests is nearly full, and you have many of them."
            raise self._refusal("memory", cause)
        chain = [asked]
        if self._overflows:
            chain = self._usable(caller, name, asked, size, pinned) or chain
        for model in chain:
            group = _Group(model.name, service_class)
            if self._has_room(group, caller.id, self._limit(model)[0]):
                seat.has_overflowed = model is not asked
                self._num_overflows += seat.has_overflowed
                self._move(seat, group)
                return model
        most, flag = self._limit(chain[0])
        raise self._refusal(
            "model_requests",
            f"{chain[0].name or 'The model'} has reached its limit of {most} open "
            f"{service_class} requests ({flag}), and you have your share of them.",
        )

    def find(self, caller: Caller, name: str) -> Model:
        """The model that `name` stands for, if the caller may use it."""
        is_absent = name in self._overflows and self._catalog.listed(name) is None
        # The gateway may have started while all of the model's workers were down.
        model = Model(name, [], name) if is_absent else self._catalog.find(name)
        if not self.allows(caller, name or model.listed_as):
            allowed = ", ".join(sorted(caller.models or ())) or "none"
            raise ApiError(403, f"Your key may not use this model. Its models are: {allowed}.")
        return model

    def allows(self, caller: Caller, name: str) -> bool:
        """Whether the caller may use the model behind this name or alias."""
        if caller.models is None:
            return True
        model = self._catalog.listed(served_name := self._catalog.served_name(name))
        return served_name in caller.models or bool(model and model.name in caller.models)

    def leave(self, seat: "Seat") -> None:
        _add(self._by_user, seat.caller.id, -seat.is_counted_for_user)
        self._move(seat, None)

    def collect(self) -> Iterator[Metric]:
        refusals = CounterMetricFamily(
            "coda_gateway_limited_requests", "Requests refused, by the limit.", labels=["limit"]
        )
        for reason, count in self._refusals.items():
            refusals.add_metric([reason], count)
        yield refusals
        about = "Requests sent to another model than they named."
        yield CounterMetricFamily("coda_gateway_overflows", about, self._num_overflows)

    def _usable(
        self, caller: Caller, name: str, asked: Model, size: int, pinned: Worker | None
    ) -> list[Model]:
        """Of the model and those that it overflows to, the ones that could serve the request."""
        usable, seen = [], set()
        model: Model | None = asked
        while name not in seen:  # A model's several names could close a loop.
            seen.add(name)
            if model is not None:
                workers = [w for w in self._catalog.workers_of(model) if w.available]
                cards = (w.models[model.listed_as] for w in workers if model.listed_as in w.models)
                fits = all(size < window_of(card) for card in cards)
                suits = model is asked or (fits and self.allows(caller, name))
                if suits and (pinned in workers if pinned else workers):
                    usable.append(model)
            following = self._overflows.get(name) or self._overflows.get(
                model.name if model else ""
            )
            if following is None:
                break
            name, model = following, self._catalog.listed(following)
        return usable

    def _limit(self, model: Model) -> tuple[int, str]:
        """The most open requests of each class, and the flag that says so."""
        limits = self._limits.max_requests_by_model
        if own := limits.get(model.listed_as) or limits.get(model.name):
            return own, "--model-max-requests"
        return self._limits.max_requests, "--max-requests"

    def _has_room(self, group: _Group, user: str, limit: int) -> bool:
        """At the limit, there is room only within an equal share of it for each user."""
        if (total := self._totals[group]) < limit:
            return True
        users = self._users[group]
        num_users = len(users) + (user not in users)
        return (users[user] + 1) * num_users <= limit and total < OVERDRAFT * limit

    def _is_memory_tight(self, group: _Group, user: str) -> bool:
        """All models share that memory, so it is tight for those with at least the mean count."""
        if self._bodies.num_bytes <= TIGHT_MEMORY_SHARE * self._bodies.max_bytes:
            return False
        own = self._users.get(group, Counter())[user]
        return own > 0 and own * sum(map(len, self._users.values())) >= self._totals.total()

    def _move(self, seat: "Seat", group: _Group | None) -> None:
        for changed, number in ((seat.group, -1), (group, 1)):
            if changed is not None:
                _add(self._totals, changed, number)
                _add(self._users.setdefault(changed, Counter()), seat.caller.id, number)
        seat.group = group

    def _refusal(self, reason: str, cause: str) -> ApiError:
        self._refusals[reason] += 1
        return ApiError(429, f"{cause} Retry shortly.", code="rate_limit_exceeded")


class Seat:
    """One request's place in the counts, from its arrival until `Seats.leave`."""

    __slots__ = ("asked", "caller", "group", "has_overflowed", "is_counted_for_user", "seats")

    def __init__(self, seats: Seats, caller: Caller) -> None:
        self.seats, self.caller = seats, caller
        self.asked = _Group("", caller.service_class)
        """The model and the class of the request, as far as they are known yet."""
        self.group: _Group | None = None
        self.is_counted_for_user = self.has_overflowed = False


def _add(counts: Counter[K], key: K, number: int) -> None:
    """Keys with nothing open are dropped, so that the length is the number of those present."""
    if total := counts.get(key, 0) + number:
        counts[key] = total
    else:
        counts.pop(key, None)

"""The hit rate and the losses, for Prometheus. The number of series is bounded."""

from collections import Counter
from collections.abc import Callable, Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from coda.gateway.prefixes.causes import Cause
from coda.gateway.request.clients import OTHER
from coda.gateway.workers.events import Round

MAX_USERS = 100
"""Users who are first seen after so many others are counted together, as `other`."""

_PREFIX = "coda_gateway_"
_FAMILIES = {
    "prompt_tokens": ("Prompt tokens of the rounds whose cache hit is known.", ()),
    "cached_tokens": ("Those of them that were cached.", ()),
    "lost_prefixes": ("Rounds that computed a part of the last prompt again.", ("cause",)),
    "lost_tokens": ("The tokens that they computed again.", ("cause",)),
    "lost_seconds": ("The estimated time that this took.", ("cause",)),
}
"""Each exists once by client, and once more by user with `user_` before its name."""


class PrefixMetrics(Collector):
    def __init__(self, before_scrape: Callable[[], None]) -> None:
        self.is_on = True
        self._before_scrape = before_scrape
        self._users: set[str] = set()
        self._totals: dict[str, Counter[tuple[str, ...]]] = {
            scope + name: Counter() for name in _FAMILIES for scope in ("", "user_")
        }
        self._add_client(OTHER)

    def count(self, round_: Round, prompt_tokens: int, cached_tokens: int | None) -> None:
        if len(self._users) < MAX_USERS:
            self._users.add(round_.user_id)
        user = round_.user_id if round_.user_id in self._users else OTHER
        if (round_.client,) not in self._totals["prompt_tokens"]:
            self._add_client(round_.client)

        def add(name: str, amount: int, *labels: str) -> None:
            self._totals[name][round_.client, *labels] += amount
            self._totals[f"user_{name}"][user, *labels] += amount

        if cached_tokens is not None:
            add("prompt_tokens", prompt_tokens)
            add("cached_tokens", cached_tokens)
        if cause := round_.loss_cause:
            add("lost_prefixes", 1, cause)
            add("lost_tokens", round_.lost_tokens, cause)
            add("lost_seconds", round(round_.lost_ms), cause)  # Kept in milliseconds.

    def collect(self) -> Iterator[Metric]:
        self._before_scrape()
        about = "0 once an exception has stopped the explaining of lost prefixes."
        yield GaugeMetricFamily(_PREFIX + "explains_prefixes", about, self.is_on)
        for name, (about, labels) in _FAMILIES.items():
            for scope, label in (("", "client"), ("user_", "user")):
                family = CounterMetricFamily(_PREFIX + scope + name, about, labels=(label, *labels))
                for values, total in self._totals[scope + name].items():
                    family.add_metric(values, total / 1000 if name == "lost_seconds" else total)
                yield family

    def _add_client(self, client: str) -> None:
        """A series that begins at 0 lets Prometheus see its first increase."""
        for name, (_, labels) in _FAMILIES.items():
            for rest in [(cause,) for cause in Cause] if labels else [()]:
                self._totals[name][client, *rest] = 0

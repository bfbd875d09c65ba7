"""Prometheus metrics. Every label comes from a fixed set, or from the list of workers."""

import asyncio
import contextlib
import re
from collections.abc import Iterable, Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.registry import Collector

from coda.gateway.body import BodyBudget
from coda.gateway.link import LinkError
from coda.gateway.placement import Placement
from coda.gateway.worker import Worker
from coda.policy.routing import Decision, Reason

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_PREFIX = "coda_gateway_"
_WAIT_BUCKETS_S = (0.01, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)
# Workers are closed to clients, so Coda's own metrics and the reuse by tier are passed on.
_WORKER_LINES = re.compile(
    r"^(?:# (?:HELP|TYPE) )?"
    r"(?:coda_worker_\w+|vllm:(?:prompt_tokens_cached_by_source|prefix_cache_queries)_total)\b.*",
    re.MULTILINE,
)
_SCRAPE_TIMEOUT_S = 3.0


class Metrics(Collector):
    """What every request touches is a plain number, which `collect` reads when it is scraped."""

    def __init__(self, placement: Placement[Worker], budget: BodyBudget) -> None:
        self.num_open = 0
        self._placement, self._budget = placement, budget
        self._requests: dict[tuple[str, int], int] = {}
        self._decisions = dict.fromkeys(Reason, 0)
        self._distance_before = self._distance_after = 0.0
        self._worker_families: dict[str, list[Metric]] = {}
        self._registry = CollectorRegistry()
        self.retries = Counter(
            _PREFIX + "retries", "Requests sent on to another worker.", registry=self._registry
        )
        self.broken_streams = Counter(
            _PREFIX + "broken_streams", "Streams ended with an error.", registry=self._registry
        )
        self.first_event = Histogram(
            _PREFIX + "first_event_seconds",
            "From a streamed request's dispatch to its first event.",
            buckets=_WAIT_BUCKETS_S,
            registry=self._registry,
        )
        self._registry.register(self)

    def count_request(self, endpoint: str, status: int) -> None:
        self._requests[endpoint, status] = self._requests.get((endpoint, status), 0) + 1

    def count_decision(self, decision: Decision[Worker]) -> None:
        self._decisions[decision.reason] += 1
        self._distance_before += decision.distance_before
        self._distance_after += decision.distance_after

    async def render(self) -> bytes:
        await asyncio.gather(*(self._scrape(w) for w in self._placement.workers if w.available))
        return generate_latest(self._registry)

    async def _scrape(self, worker: Worker) -> None:
        """A worker that does not answer keeps its last figures, so that sums do not dip."""
        with contextlib.suppress(LinkError, ValueError):
            status, body = await worker.link.fetch("/metrics", _SCRAPE_TIMEOUT_S)
            if status == 200:
                text = "\n".join(_WORKER_LINES.findall(body.decode()))
                self._worker_families[worker.link.url] = list(text_string_to_metric_families(text))

    def collect(self) -> Iterator[Metric]:
        requests = CounterMetricFamily(
            _PREFIX + "requests", "Requests ended.", labels=["endpoint", "status"]
        )
        for (endpoint, status), total in self._requests.items():
            requests.add_metric([endpoint, str(status)], total)
        decisions = CounterMetricFamily(
            _PREFIX + "routing_decisions", "Decisions, by what settled them.", labels=["reason"]
        )
        for reason, total in self._decisions.items():
            decisions.add_metric([reason], total)
        distance = CounterMetricFamily(
            _PREFIX + "routing_distance",
            "Context-length distance, summed over the decisions that length changed.",
            labels=["choice"],
        )
        distance.add_metric(["before"], self._distance_before)
        distance.add_metric(["after"], self._distance_after)
        up = GaugeMetricFamily(_PREFIX + "worker_up", "1 while in service.", labels=["worker"])
        load = GaugeMetricFamily(
            _PREFIX + "worker_load", "Requests running or waiting.", labels=["worker"]
        )
        ejections = CounterMetricFamily(
            _PREFIX + "worker_ejections", "Times taken out of service.", labels=["worker"]
        )
        for worker in self._placement.workers:
            up.add_metric([worker.link.url], worker.available)
            load.add_metric([worker.link.url], worker.load)
            ejections.add_metric([worker.link.url], worker.num_ejections)
        yield from (requests, decisions, distance, up, load, ejections)
        for name, meaning, value in (
            ("open_requests", "Requests in progress.", self.num_open),
            ("buffered_bytes", "Request bodies in memory.", self._budget.num_bytes),
            ("sessions", "Sessions remembered.", len(self._placement.sessions)),
        ):
            yield GaugeMetricFamily(_PREFIX + name, meaning, value)
        yield from self._merge_workers()

    def _merge_workers(self) -> Iterable[Metric]:
        merged: dict[str, Metric] = {}
        for url, families in self._worker_families.items():
            for own in families:
                family = merged.setdefault(own.name, Metric(own.name, own.documentation, own.type))
                for sample in own.samples:
                    family.add_sample(sample.name, {**sample.labels, "worker": url}, sample.value)
        return merged.values()

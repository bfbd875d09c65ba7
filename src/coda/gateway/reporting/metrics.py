"""Prometheus metrics. Every label comes from a fixed set, or from the present workers."""

import asyncio
import contextlib
import re
from collections.abc import Iterable, Iterator
from itertools import accumulate

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.registry import Collector

from coda.gateway.net.link import LinkError
from coda.gateway.reporting.scores import TTFT_BOUNDS_S, Scores, Tally
from coda.gateway.request.memory import Budget
from coda.gateway.workers.placement import Placement
from coda.gateway.workers.worker import Worker
from coda.policy.routing import Decision, Reason
from coda.wire import TIERS

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_PREFIX = "coda_gateway_"
_WAIT_BUCKETS_S = (0.01, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)
_MAX_PARTS = 32
_MAX_LABEL_CHARS = 64
# Prometheus may not reach the workers, so these metrics of theirs are passed on.
_WORKER_LINES = re.compile(
    r"^(?:# (?:HELP|TYPE) )?"
    r"(?:coda_worker_\w+|vllm:"
    r"(?:prompt_tokens_cached_by_source|prefix_cache_queries|generation_tokens|spec_decode_\w+)"
    r"_total)\b.*",
    re.MULTILINE,
)
_SCRAPE_TIMEOUT_S = 3.0


def _counter(name: str, meaning: str, *labels: str) -> CounterMetricFamily:
    return CounterMetricFamily(_PREFIX + name, meaning, labels=labels)


def _gauge(name: str, meaning: str, *labels: str) -> GaugeMetricFamily:
    return GaugeMetricFamily(_PREFIX + name, meaning, labels=labels)


class Metrics(Collector):
    """Requests update plain numbers, which is cheap. `collect` turns them into metrics."""

    def __init__(
        self, placement: Placement[Worker], bodies: Budget, answers: Budget, scores: Scores
    ) -> None:
        self.num_open = 0
        self._placement, self._scores = placement, scores
        self._bodies, self._answers = bodies, answers
        self._requests: dict[tuple[str, int], int] = {}
        self._decisions = dict.fromkeys(Reason, 0)
        self._distance_before = self._distance_after = 0.0
        self._worker_families: dict[Worker, list[Metric]] = {}
        self._registry = CollectorRegistry()
        self.retries = Counter(
            _PREFIX + "retries", "Requests sent on to another worker.", registry=self._registry
        )
        self.broken_streams = Counter(
            _PREFIX + "broken_streams", "Streams ended with an error.", registry=self._registry
        )
        self.adaptations = Counter(
            _PREFIX + "adaptations",
            "Requests adapted to the model.",
            ["adaptation"],
            registry=self._registry,
        )
        self.adaptation_failures = Counter(
            _PREFIX + "adaptation_failures",
            "Requests sent unchanged because adapting them failed.",
            registry=self._registry,
        )
        self.first_event = Histogram(
            _PREFIX + "first_event_seconds",
            "From a streamed request's arrival to its first output.",
            buckets=_WAIT_BUCKETS_S,
            registry=self._registry,
        )
        self._registry.register(self)

    def register(self, collector: Collector) -> None:
        self._registry.register(collector)

    def count_request(self, endpoint: str, status: int) -> None:
        self._requests[endpoint, status] = self._requests.get((endpoint, status), 0) + 1

    def count_decision(self, decision: Decision[Worker]) -> None:
        self._decisions[decision.reason] += 1
        self._distance_before += decision.distance_before
        self._distance_after += decision.distance_after

    async def render(self) -> bytes:
        workers = self._placement.workers
        await asyncio.gather(*(self._scrape(w) for w in workers if w.is_healthy))
        known = self._worker_families
        self._worker_families = {worker: known[worker] for worker in workers if worker in known}
        self._scores.catch_up()
        return generate_latest(self._registry)

    async def _scrape(self, worker: Worker) -> None:
        """A worker that does not answer keeps its last figures, so that sums do not dip."""
        with contextlib.suppress(LinkError, ValueError):
            status, body = await worker.link.fetch("/metrics", _SCRAPE_TIMEOUT_S)
            if status == 200:
                text = "\n".join(_WORKER_LINES.findall(body.decode()))
                self._worker_families[worker] = list(text_string_to_metric_families(text))

    def collect(self) -> Iterator[Metric]:
        workers = self._placement.workers
        yield from self._traffic()
        yield from _tallies("", [([], self._scores.fleet)])
        yield from _tallies(
            "worker_", [([w.link.url], self._scores.of(w).tally) for w in workers], "worker"
        )
        yield from self._worker_states()
        yield from self._worker_reports()
        yield from self._merge_workers()

    def _traffic(self) -> Iterator[Metric]:
        requests = _counter("requests", "Requests ended.", "endpoint", "status")
        for (endpoint, status), total in self._requests.items():
            requests.add_metric([endpoint, str(status)], total)
        decisions = _counter("routing_decisions", "Routing decisions, by their reason.", "reason")
        for reason, total in self._decisions.items():
            decisions.add_metric([reason], total)
        distance = _counter(
            "routing_distance",
            "Context-length distance, summed over the decisions that length changed.",
            "choice",
        )
        distance.add_metric(["before"], self._distance_before)
        distance.add_metric(["after"], self._distance_after)
        yield from (requests, decisions, distance)
        for name, meaning, value in (
            ("open_requests", "Requests in progress.", self.num_open),
            ("buffered_bytes", "Request bodies in memory.", self._bodies.num_bytes),
            ("buffered_answer_bytes", "Large answers in memory.", self._answers.num_bytes),
            ("sessions", "Sessions remembered.", len(self._placement.sessions)),
            (
                "longest_wait_seconds",
                "The age of the oldest stream that has no token yet.",
                self._scores.longest_wait_s(),
            ),
        ):
            yield GaugeMetricFamily(_PREFIX + name, meaning, value)

    def _worker_states(self) -> Iterable[Metric]:
        up = _gauge("worker_up", "1 while in service.", "worker")
        draining = _gauge("worker_draining", "1 while drained or being removed.", "worker")
        load = _gauge("worker_load", "Requests running or waiting.", "worker")
        ejections = _counter("worker_ejections", "Times taken out of service.", "worker")
        handed = _counter("worker_sessions_handed_over", "While draining.", "worker")
        for worker in self._placement.workers:
            handed.add_metric([worker.link.url], worker.num_handed_over)
            up.add_metric([worker.link.url], worker.available)
            draining.add_metric([worker.link.url], worker.is_draining)
            load.add_metric([worker.link.url], worker.load)
            ejections.add_metric([worker.link.url], worker.num_ejections)
        return up, draining, load, ejections, handed

    def _worker_reports(self) -> Iterable[Metric]:
        """From snapshots, which stock vLLM does not offer."""
        info = _gauge("worker_info", "Always 1.", "worker", "preset", "mode", "version")
        off = _gauge("worker_part_off", "1 for each part of Coda that is off.", "worker", "part")
        queue = _gauge("worker_waiting_requests", "Requests not yet running.", "worker")
        gain = _gauge("worker_tokens_per_step", "A request's tokens in a recent step.", "worker")
        used = _gauge("worker_tier_used_bytes", "KV held in a tier.", "worker", "tier")
        capacity = _gauge("worker_tier_capacity_bytes", "The size of a tier.", "worker", "tier")
        rate = _gauge("worker_fetch_bytes_per_second", "From other hosts, as priced.", "worker")
        waited = _counter(
            "worker_wait_seconds", "Requests' time before their first token.", "worker", "cause"
        )
        for worker in self._placement.workers:
            url, snapshot = worker.link.url, worker.snapshot
            for part in {name[:_MAX_LABEL_CHARS] for name in worker.parts_off[:_MAX_PARTS]}:
                off.add_metric([url, part], 1)
            if snapshot is None:
                info.add_metric([url, "", "", ""], 1)
                continue
            facts = snapshot.preset, snapshot.mode, snapshot.coda_version
            info.add_metric([url, *(fact[:_MAX_LABEL_CHARS] for fact in facts)], 1)
            queue.add_metric([url], snapshot.num_waiting)
            gain.add_metric([url], snapshot.tokens_per_step)
            if worker.remote:
                rate.add_metric([url], worker.remote.bytes_per_s)
            for tier in TIERS:
                if usage := snapshot.tiers.get(tier):
                    used.add_metric([url, tier], usage.used_bytes)
                    capacity.add_metric([url, tier], usage.capacity_bytes)
            for cause, seconds in self._scores.of(worker).waited_s.items():
                waited.add_metric([url, cause], seconds)
        return info, off, queue, gain, used, capacity, rate, waited

    def _merge_workers(self) -> Iterable[Metric]:
        merged: dict[str, Metric] = {}
        for worker, families in self._worker_families.items():
            for own in families:
                family = merged.setdefault(own.name, Metric(own.name, own.documentation, own.type))
                for sample in own.samples:
                    labels = {**sample.labels, "worker": worker.link.url}
                    family.add_sample(sample.name, labels, sample.value)
        return merged.values()


def _tallies(scope: str, rows: Iterable[tuple[list[str], Tally]], *labels: str) -> Iterable[Metric]:
    slo = _counter(scope + "slo_requests", "Requests judged by the SLO.", *labels, "outcome")
    about = "Tokens generated. Of stock vLLM's streams without usage, an estimate: their events."
    tokens = _counter(scope + "output_tokens", about, *labels)
    ttft = HistogramMetricFamily(
        f"{_PREFIX}{scope}ttft_seconds", "A stream's time to its first token.", labels=labels
    )
    for values, tally in rows:
        slo.add_metric([*values, "met"], tally.num_met)
        slo.add_metric([*values, "missed"], tally.num_missed)
        tokens.add_metric(values, tally.output_tokens)
        totals = list(accumulate(tally.ttft_counts))
        buckets = [(str(float(s)), totals[index]) for index, s in enumerate(TTFT_BOUNDS_S)]
        ttft.add_metric(values, [*buckets, ("+Inf", totals[-1])], tally.ttft_sum_s)
    return slo, tokens, ttft

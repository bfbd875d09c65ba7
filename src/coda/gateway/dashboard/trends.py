"""The figures for a span of time: the charts, and the rows for classes, policies and workers.

The page ships with the gateway, so the shapes here and in `views.py` are no public interface.
"""

import sqlite3
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from coda import wire
from coda.gateway.history import explain, figures
from coda.gateway.history.figures import Source, Span, Totals, grouped

Json = dict[str, Any]
_MIN_RATE_S = 3
"""A step that has only just begun gives no rate."""


def summary(chosen: Totals, everyone: Totals, seconds: float) -> Json:
    """Latency is that of the `chosen` class, because the classes are meant to differ in it."""
    ttft_p50_s, ttft_p95_s = chosen.quantiles_s("ttft", 0.5, 0.95)
    task_p50_s, task_p95_s = chosen.quantiles_s("task", 0.5, 0.95)
    task_ms, speed = chosen.ratio("task_ms", "tasks"), chosen.ratio("answer_tokens", "answer_ms")
    return {
        "num_requests": chosen["requests"],
        "num_failing": chosen["refused"] + chosen["failed"],
        "num_judged": chosen.num_judged,
        "attainment": chosen.attainment,
        "ttft_p50_s": ttft_p50_s,
        "ttft_p95_s": ttft_p95_s,
        "num_tasks": chosen["tasks"],
        "task_mean_s": None if task_ms is None else task_ms / 1000,
        "task_p50_s": task_p50_s,
        "task_p95_s": task_p95_s,
        "request_tps": None if speed is None else speed * 1000,
        "output_tps": max(everyone["output"], 0) / seconds if seconds > 0 else None,
        "hit_rate": everyone.ratio("cached", "prompt"),
    }


@dataclass(slots=True)
class Trends:
    span: Span
    service_class: str
    seconds: float = 0
    """The part of the span from its first request until its end, or until now."""
    points: list[Json] = field(default_factory=list)
    sources: dict[Source, Totals] = field(default_factory=dict)

    @classmethod
    def read(cls, db: sqlite3.Connection, span: Span, service_class: str, now: float) -> "Trends":
        sources = figures.by_source(db, span)
        everyone = chosen = figures.by_time(db, span, "")
        if any(source.service_class != service_class for source in sources):
            chosen = figures.by_time(db, span, service_class)
        until, nothing, points = min(span.until, now), Totals(), []
        first = min(everyone, default=int(until) + 1)
        for at in range(first, min(span.until, int(until) + 1), span.step):
            seconds = min(until - at, span.step)
            seconds *= seconds >= _MIN_RATE_S
            point = summary(chosen.get(at, nothing), everyone.get(at, nothing), seconds)
            points.append({"at": at, **point})
        return cls(span, service_class, max(until - first, 1), points, sources)

    def summaries(self, *fields: str) -> defaultdict[tuple[str, ...], Json]:
        """For each group of the sources that agree in these fields."""
        chosen = grouped(self.sources, *fields, "service_class")
        found: defaultdict[tuple[str, ...], Json]
        found = defaultdict(lambda: summary(Totals(), Totals(), self.seconds))
        for key, everyone in grouped(self.sources, *fields).items():
            found[key] = summary(chosen[(*key, self.service_class)], everyone, self.seconds)
        return found

    def classes(self) -> list[Json]:
        groups = grouped(self.sources, "service_class")
        return [
            {"name": name, **summary(totals, totals, self.seconds)}
            for name in wire.CLASSES
            if (totals := groups.get((name,)))
        ]

    def parts(self) -> list[Json]:
        """Where the chosen class's time went."""
        totals = grouped(self.sources, "service_class")[(self.service_class,)]
        return parts(dict(sorted(totals.family("part").items(), key=lambda item: -item[1])))


def parts(parts_ms: dict[str, int]) -> list[Json]:
    return [{**explain.part(name)._asdict(), "s": ms / 1000} for name, ms in parts_ms.items()]

"""The counts behind the dashboard's figures, summed over steps of time as requests end.

Every count can be added up, over time and over workers, so a month is read as quickly as an hour.
A quantile comes from a histogram whose bins are counts of their own, named like `ttft:37`.
"""

import math
import sqlite3
from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import msgspec

from coda.gateway.history.record import REFUSALS, Record

STEPS_S = {10: 2 * 3600, 60: 2 * 86400, 600: 14 * 86400, 3600: math.inf, 21600: math.inf}
"""Each step of time, and how long its counts are kept, unless the history's own limit is less."""
FINEST_STEP_S = min(STEPS_S)
MAX_POINTS = 200
_BINS_PER_DOUBLING = 4
"""So a quantile is off by less than 19%."""

Counts = dict[str, int]


class Source(NamedTuple):
    """Whose counts they are. A worker that is restarted under another policy is another source."""

    worker: str
    preset: str
    mode: str
    model: str
    service_class: str


def outcome_of(record: Record) -> Counts:
    """What is charged to the first worker that was tried, since that one caused any retry."""
    counts = {"requests": 1}
    if record.met_slo is not None:
        counts["met" if record.met_slo else "missed"] = 1
    if record.status in REFUSALS:
        counts["refused"] = 1
        if record.met_slo is None:  # It is background work, or its user is at their own limit.
            counts["excused"] = 1
    elif record.status >= 500:
        counts["failed"] = 1
    if record.first_token_ms is not None:
        counts[_bin("ttft", record.first_token_ms)] = 1
    return counts


def work_of(record: Record) -> Counts:
    """What is credited to the last worker. Output is not here: it is counted as it streams."""
    counts = {f"part:{name}": ms for name, ms in record.parts_ms.items()}
    if record.cached_tokens is not None and record.output_tokens:
        counts["prompt"], counts["cached"] = record.prompt_tokens, record.cached_tokens
    if record.status == 200:
        counts["answer_tokens"], counts["answer_ms"] = record.output_tokens, record.duration_ms
    if record.task_ms is not None:
        counts["tasks"], counts["task_ms"] = 1, record.task_ms
        counts[_bin("task", record.task_ms)] = 1
    return counts


def _bin(histogram: str, ms: int) -> str:
    return f"{histogram}:{int(math.log2(ms or 1) * _BINS_PER_DOUBLING)}"


class Totals(Counter[str]):
    def family(self, name: str) -> dict[str, int]:
        """The counts that are named `name:KEY`, by key."""
        prefix = f"{name}:"
        return {k[len(prefix) :]: v for k, v in self.items() if k.startswith(prefix) and v > 0}

    def ratio(self, part: str, whole: str) -> float | None:
        return self[part] / self[whole] if self[whole] > 0 else None

    @property
    def num_judged(self) -> int:
        return self["met"] + self["missed"]

    @property
    def attainment(self) -> float | None:
        return self["met"] / self.num_judged if self.num_judged > 0 else None

    def quantiles_s(self, histogram: str, *quantiles: float) -> list[float | None]:
        bins = sorted((int(number), count) for number, count in self.family(histogram).items())
        return [_quantile_s(bins, quantile) for quantile in quantiles]


def _quantile_s(bins: list[tuple[int, int]], quantile: float) -> float | None:
    rank = quantile * sum(count for _, count in bins)
    for number, count in bins:
        if count >= rank:
            return float(2 ** ((number + rank / count) / _BINS_PER_DOUBLING) / 1000)
        rank -= count
    return None


class Span(NamedTuple):
    """Whole steps, in seconds since the Unix epoch."""

    since: int
    until: int
    step: int

    @classmethod
    def covering(cls, since: float, until: float, now: float) -> "Span":
        fitting = (
            step
            for step, kept_s in STEPS_S.items()
            if until - since <= step * MAX_POINTS and now - since <= kept_s
        )
        step = next(fitting, max(STEPS_S))
        return cls(int(since // step * step), int(until // step * step + step), step)


_IN_SPAN = """
    FROM figures CROSS JOIN sources ON sources.id = source
    WHERE step = :step AND at >= :since AND at < :until AND :class IN ('', service_class)
"""


def by_time(db: sqlite3.Connection, span: Span, service_class: str) -> dict[int, Totals]:
    """The counts of one class of service, or of all if that is "", for each step that has any."""
    sums = f"SELECT at AS key, name, sum(value) AS total {_IN_SPAN} GROUP BY at, name"
    return _read(db, sums, span, service_class)


def by_source(db: sqlite3.Connection, span: Span) -> dict[Source, Totals]:
    sums = f"SELECT source AS key, name, sum(value) AS total {_IN_SPAN} GROUP BY source, name"
    totals = _read(db, sums, span, "")
    named = db.execute(
        f"SELECT json_group_array(json_array(id, json_array({', '.join(Source._fields)})))"
        " FROM sources WHERE id IN (SELECT value FROM json_each(?))",
        [msgspec.json.encode(list(totals)).decode()],
    ).fetchone()[0]
    sources = msgspec.json.decode(named, type=list[tuple[int, Source]])
    return {source: totals[key] for key, source in sources}


def _read(db: sqlite3.Connection, sums: str, span: Span, service_class: str) -> dict[int, Totals]:
    (text,) = db.execute(
        "SELECT json_group_object(CAST(key AS TEXT), json(counts)) FROM "
        f"(SELECT key, json_group_object(name, total) AS counts FROM ({sums}) GROUP BY key)",
        {**span._asdict(), "class": service_class},
    ).fetchone()
    found = msgspec.json.decode(text, type=dict[int, Counts])
    return {key: Totals(counts) for key, counts in found.items()}


def grouped(totals: Mapping[Source, Totals], *fields: str) -> defaultdict[tuple[str, ...], Totals]:
    """Sums the sources that agree in these fields."""
    groups: defaultdict[tuple[str, ...], Totals] = defaultdict(Totals)
    for source, counts in totals.items():
        groups[tuple(getattr(source, name) for name in fields)].update(counts)
    return groups

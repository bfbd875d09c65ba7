"""Piecewise-linear cost curves."""

from bisect import bisect_left
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import pairwise
from math import inf
from statistics import median


@dataclass(frozen=True, slots=True)
class Curve:
    """Milliseconds by size, from the origin. Past the last point, the last slope continues."""

    sizes: tuple[float, ...]
    times_ms: tuple[float, ...]

    def __post_init__(self) -> None:
        if not self.sizes or len(self.sizes) != len(self.times_ms):
            raise ValueError("a curve needs one time for each size")
        for values in (self.sizes, self.times_ms):
            if not all(a < b for a, b in pairwise((0, *values, inf))):
                raise ValueError("a curve's sizes and times must be positive and rising")

    @classmethod
    def fit(cls, samples: Iterable[tuple[float, float]]) -> "Curve":
        """Join each size's median time. A point that noise put above a later one is dropped.

        The smallest size is lowered instead. Without it the curve would run down to the origin,
        and a step of one request would take an eighth of the time of a step of eight.
        """
        times: dict[float, list[float]] = {}
        for size, time_ms in samples:
            times.setdefault(size, []).append(time_ms)
        points: list[tuple[float, float]] = []
        for size in sorted(times):
            time_ms = median(times[size])
            while points and points[-1][1] >= time_ms:
                points.pop()
            points.append((size, time_ms))
        if points and (smallest := min(times)) < points[0][0]:
            points.insert(0, (smallest, points[0][1] * (1 - 1e-6)))
        return cls(tuple(size for size, _ in points), tuple(time_ms for _, time_ms in points))

    def __call__(self, size: float) -> float:
        sizes, times = self.sizes, self.times_ms
        i = bisect_left(sizes, size, hi=len(sizes) - 1)
        if i == 0:
            return times[0] * size / sizes[0]
        slope = (times[i] - times[i - 1]) / (sizes[i] - sizes[i - 1])
        return times[i] + slope * (size - sizes[i])

"""How often the idle predictor picks the longer-idle of two sessions, on held-out sessions.

    python -m benchmarks.traces.idle_prediction TRACE

Five folds of whole sessions. A pair is two idle periods of different held-out sessions, each seen
at some moment within it. The baseline is the same estimator, fitted to the same rounds with the
tools' names hidden; LRU takes the longer elapsed time. A worker looks at a random instant, and so
meets periods in proportion to their length; it chooses among those whose KV it still holds.
"""

import sys
import timeit
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from coda.policy.idle import IdlePredictor
from coda.traces.read import read_trace
from scripts.fit_idle_prior import count_idle_times

NUM_FOLDS = 5
PAIRS_PER_FOLD = 20_000
HIDDEN = ("any",)


@dataclass(frozen=True)
class Sampling:
    label: str
    max_elapsed_ms: float = np.inf
    cap_ms: float = np.inf
    """Gaps are cut to this, as --max-gap does."""
    fit_cap_ms: float = np.inf
    by_length: bool = True


SAMPLINGS = [
    Sampling("a random instant, sessions idle for under 10 s", 10_000),
    Sampling("a random instant, sessions idle for under 60 s", 60_000),
    Sampling("a random instant, sessions idle for under 1 h", 3_600_000),
    Sampling("gaps cut to 300 s, idle for under 60 s", 60_000, 300_000),
    Sampling("gaps cut to 300 s, all idle sessions", cap_ms=300_000),
    Sampling("the same, both fitted to the cut gaps", cap_ms=300_000, fit_cap_ms=300_000),
    # Here the elapsed time is drawn from the length and gives it away, which no clock does.
    Sampling("each period alike, seen at a random fraction of it", by_length=False),
]


def idle_periods(sessions, cap_ms):
    return [
        (number, round_.tool_names, min(round_.gap_ms, cap_ms))
        for number, session in enumerate(sessions)
        for round_ in session
        if round_.gap_ms and round_.tool_names is not None
    ]


def fold_rates(train, test, sampling, rng):
    fitted = idle_periods(train, sampling.fit_cap_ms)
    with_tools = IdlePredictor(count_idle_times([(tools, ms) for _, tools, ms in fitted]))
    elapsed_only = IdlePredictor(count_idle_times([(HIDDEN, ms) for *_, ms in fitted]))
    owners, tools, idle_ms = zip(*idle_periods(test, sampling.cap_ms), strict=True)
    owners, idle_ms = np.array(owners), np.array(idle_ms)
    visible_ms = np.minimum(idle_ms, sampling.max_elapsed_ms)
    weights = visible_ms / visible_ms.sum() if sampling.by_length else None
    drawn = rng.choice(len(idle_ms), 2 * PAIRS_PER_FOLD, p=weights)
    elapsed_ms = rng.uniform(0, visible_ms[drawn])
    scores = {
        "tools + elapsed": [
            with_tools.remaining_ms(tools[i], ms) for i, ms in zip(drawn, elapsed_ms, strict=True)
        ],
        "elapsed, fitted": [elapsed_only.remaining_ms(HIDDEN, ms) for ms in elapsed_ms],
        "LRU": elapsed_ms,
    }

    def order(values):
        return np.sign(np.subtract(*np.reshape(values, (2, -1))))

    truth = order(idle_ms[drawn] - elapsed_ms)[order(owners[drawn]) != 0]
    return {
        name: np.mean(order(score)[order(owners[drawn]) != 0] * truth + 1) / 2  # A tie is half.
        for name, score in scores.items()
    }


def main():
    sessions = read_trace([Path(path) for path in sys.argv[1:]]).sessions
    rng = np.random.default_rng(0)
    folds = rng.permutation(len(sessions)) % NUM_FOLDS
    for sampling in SAMPLINGS:
        rates = defaultdict(list)
        for held_out in range(NUM_FOLDS):
            train = [s for s, fold in zip(sessions, folds, strict=True) if fold != held_out]
            test = [s for s, fold in zip(sessions, folds, strict=True) if fold == held_out]
            for name, rate in fold_rates(train, test, sampling, rng).items():
                rates[name].append(rate)
        print(sampling.label)
        for name, values in rates.items():
            print(
                f"  {name:16} {np.mean(values):.1%}  (folds {min(values):.1%} to {max(values):.1%})"
            )

    predictor = IdlePredictor()
    for label, call in {
        "predict, one tool": lambda: predictor.remaining_ms(("Bash",), 1234.5),
        "predict, three tools": lambda: predictor.remaining_ms(("Bash", "Read", "Grep"), 1234.5),
        "observe": lambda: predictor.observe(("Bash",), 1234.5),
    }.items():
        print(f"{label}: {min(timeit.repeat(call, number=2000, repeat=20)) / 2000 * 1e6:.1f} us")


if __name__ == "__main__":
    main()

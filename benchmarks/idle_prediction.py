"""How often the idle predictor picks the longer-idle of two sessions, on held-out sessions.

    python benchmarks/idle_prediction.py TRACE

Five folds of whole sessions. Each pair is two idle periods of different held-out sessions, each
seen at a uniformly random moment within it. Periods are drawn in two ways: all equally often, or
in proportion to their length, as a worker finds them at a random instant. The baseline is the same
estimator, fitted to the same rounds with the tools' names hidden; LRU takes the longer elapsed time.
"""

import sys
import timeit
from collections import defaultdict
from pathlib import Path

import numpy as np

from coda.policy.idle import IdlePredictor, count_idle_times
from coda.traces.read import read_trace

NUM_FOLDS = 5
PAIRS_PER_FOLD = 40_000
HIDDEN = ("any",)
SAMPLINGS = {
    "each idle period alike": (np.inf, False),
    "at a random instant, gaps capped at 300 s": (300_000, True),
    "at a random instant, gaps under an hour": (3_600_000, True),
}


def idle_periods(sessions, cap_ms):
    """(session, tools, idle ms). The reference load cuts gaps to 300 s; an hour drops them."""
    return [
        (number, round_.tool_names, min(round_.gap_ms, cap_ms))
        for number, session in enumerate(sessions)
        for round_ in session
        if round_.gap_ms
        and round_.tool_names is not None
        and (cap_ms <= 300_000 or round_.gap_ms <= cap_ms)
    ]


def fold_rates(train, test, cap_ms, by_length, rng):
    fitted = idle_periods(train, np.inf)
    with_tools = IdlePredictor(count_idle_times([(tools, ms) for _, tools, ms in fitted]))
    elapsed_only = IdlePredictor(count_idle_times([(HIDDEN, ms) for *_, ms in fitted]))
    owners, tools, idle_ms = zip(*idle_periods(test, cap_ms), strict=True)
    owners, idle_ms = np.array(owners), np.array(idle_ms)
    weights = idle_ms / idle_ms.sum() if by_length else None
    drawn = rng.choice(len(idle_ms), 2 * PAIRS_PER_FOLD, p=weights)
    elapsed_ms = rng.uniform(0, idle_ms[drawn])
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
    for label, (cap_ms, by_length) in SAMPLINGS.items():
        rates = defaultdict(list)
        for held_out in range(NUM_FOLDS):
            train = [s for s, fold in zip(sessions, folds, strict=True) if fold != held_out]
            test = [s for s, fold in zip(sessions, folds, strict=True) if fold == held_out]
            for name, rate in fold_rates(train, test, cap_ms, by_length, rng).items():
                rates[name].append(rate)
        print(label)
        for name, values in rates.items():
            print(f"  {name:16} {np.mean(values):.1%}  (folds {min(values):.1%} to {max(values):.1%})")

    predictor = IdlePredictor()
    for label, call in {
        "predict, one tool": lambda: predictor.remaining_ms(("Bash",), 1234.5),
        "predict, three tools": lambda: predictor.remaining_ms(("Bash", "Read", "Grep"), 1234.5),
        "observe": lambda: predictor.observe(("Bash",), 1234.5),
    }.items():
        print(f"{label}: {min(timeit.repeat(call, number=2000, repeat=20)) / 2000 * 1e6:.1f} us")


if __name__ == "__main__":
    main()

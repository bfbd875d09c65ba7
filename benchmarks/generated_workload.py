"""The generated workload beside a real one, under the reference load's scale and limits.

python benchmarks/generated_workload.py TRACE
"""

import sys
from pathlib import Path

import numpy as np

from coda.traces.generate import generate
from coda.traces.read import read_trace

SCALE, MAX_CONTEXT, MAX_GAP_S = 0.6, 131_072, 300


def row(label, sessions):
    rounds = [round_ for session in sessions for round_ in session]
    p50, p90 = np.quantile([round_.input_tokens for round_ in rounds], [0.5, 0.9])
    kept = [r for r in rounds if r.input_tokens * SCALE + r.output_tokens <= MAX_CONTEXT]
    prompt, output, gap_s = np.mean(
        [
            (r.input_tokens * SCALE, r.output_tokens, min((r.gap_ms or 0) / 1000, MAX_GAP_S))
            for r in kept
        ],
        axis=0,
    )
    print(
        f"{label:10} input p50 {p50:,.0f}, p90 {p90:,.0f}; "
        f"as replayed, mean prompt {prompt:,.0f}, output {output:.0f}, gap {gap_s:.1f} s"
    )


if __name__ == "__main__":
    row("real", read_trace([Path(path) for path in sys.argv[1:]]).sessions)
    for seed in range(3):
        row(f"seed {seed}", generate(seed=seed))

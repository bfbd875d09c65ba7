"""Fits `src/coda/costs/operators.json` to NVIDIA's timings of vLLM's kernels.

    python -m scripts.fit_operators

`scripts/measured_operators.py` says what to install. `python -m benchmarks.simulated.step_times`
then checks the table on the rows that were held out.
"""

import json
from collections import defaultdict
from dataclasses import asdict, astuple
from pathlib import Path

import numpy as np
from scipy.optimize import least_squares

from coda.costs import gpu as gpus
from coda.costs.estimate import linear_ms
from coda.costs.model import Precision
from coda.costs.operators import Operators, Rates, roofline
from scripts import measured_operators as measured

TABLE = Path(__file__).parents[1] / "src/coda/costs/operators.json"
SOURCE = (
    "Fitted by scripts/fit_operators.py to the vLLM timings in NVIDIA's aiconfigurator-core 0.12.0 "
    "(Apache-2.0, https://github.com/ai-dynamo/aiconfigurator)"
)
MAX_ROWS = 3000
MIN_ROWS = 8


def projections_ms(row, operators):
    return sum(linear_ms(layer, operators, row.num_tokens) for layer in row.linears)


def _bounds(name, gpu, fitted):
    """The start, the least and the most of each of `Rates`. No rate may pass the datasheet's."""
    operator, precision = name.rsplit(" ", 1)
    memory = gpu.link_gb_per_s if "all-reduce" in operator else gpu.memory_gb_per_s
    flops = gpu.bf16_tflops * {"fp8": 2, "nvfp4": 4}.get(precision, 1)
    tflops = flops / 2, flops / 500, flops
    if operator.startswith("attention") and "decode" in operator:
        # These rows have too few queries to show their arithmetic.
        known = fitted[name.replace("decode", "prefill")].tflops
        tflops = known, known * 0.9999, known * 1.0001
    launch = 0.01, 1e-3, 0.05 if "prefill" in operator or "indexer" in operator else 0.3
    return launch, (memory / 2, memory / 500, memory), tflops, (1e-3, 1e-7, 1e4)


def _fit(names, rows, operators):
    """By least logarithmic error, with a loss that a few wild rows cannot sway."""
    rows = rows[:: len(rows) // MAX_ROWS + 1]
    times_ms = np.array([row.ms for row in rows])
    known_ms = np.array([projections_ms(row, operators) for row in rows], float)
    works = {name: np.array([row.parts[name] for row in rows]).T for name in names}
    free = [name for name in names if name not in operators.measured]
    for name in set(names) - set(free):
        known_ms += [operators.measured[name].ms(row.parts[name]) for row in rows]

    def errors(logs):
        total_ms = known_ms.copy()
        for name, (launch, gb, tflops, item) in zip(free, np.exp(logs).reshape(-1, 4), strict=True):
            num_bytes, flops, items = works[name]
            total_ms += launch + items * item / 1e6
            total_ms += np.hypot(num_bytes / gb / 1e6, flops / tflops / 1e9)
        return np.log(total_ms / times_ms)

    limits = [each for name in free for each in _bounds(name, operators.gpu, operators.measured)]
    start, *bounds = np.log(limits).T
    for i, name in enumerate(free):  # Start where the items' time matters, but is small.
        if (items := works[name][2]).any():
            start[4 * i + 3] = np.log(np.clip(np.median(5e4 * times_ms / items), 1e-6, 1e3))
    found = least_squares(errors, start, bounds=bounds, loss="soft_l1", f_scale=0.05).x
    for name, values in zip(free, np.exp(found).reshape(-1, 4), strict=True):
        plain = roofline(operators.gpu, name, Precision.BF16)  # For rates that no row depends on.
        values[1:] = np.where(works[name].any(axis=1), values[1:], astuple(plain)[1:])
        operators.measured[name] = Rates(*(float(f"{value:.3g}") for value in values))


def fit(name):
    operators, groups = Operators(gpus.known()[name], {}), defaultdict(list)
    for row in measured.rows(name):
        if not row.is_held_out:
            groups[tuple(row.parts)].append(row)
    for names, rows in groups.items():
        if len(rows) >= MIN_ROWS:
            _fit(names, rows, operators)
    return operators.measured


def main():
    def lines(rates):
        each = (f"      {json.dumps(n)}: {json.dumps(asdict(rates[n]))}" for n in sorted(rates))
        return ",\n".join(each)

    tables = ",\n".join(f'    "{gpu}": {{\n{lines(fit(gpu))}\n    }}' for gpu in measured.SYSTEMS)
    TABLE.write_text(f'{{\n  "source": "{SOURCE}",\n  "gpus": {{\n{tables}\n  }}\n}}\n')


if __name__ == "__main__":
    main()

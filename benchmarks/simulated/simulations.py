"""Cached, parallel simulations for the benchmark scripts, and the reference load."""

import hashlib
import inspect
import pickle
from dataclasses import replace
from functools import cache
from importlib.metadata import version
from pathlib import Path

import coda
from coda.bench.workload import Load
from coda.settings import home
from coda.sim.batch import run_all, simulate
from coda.traces.read import read_trace

TRACE = Path(__file__).resolve().parents[3] / "shared/traces/agent-rounds.jsonl.gz"
SEEDS = (0, 1, 2)
REFERENCE = Load(
    agents=16, scale=0.6, max_context=131_072, max_gap_s=300, warmup_s=600, duration_s=2400
)


def reference(agents, seed=0, **changes):
    return replace(REFERENCE, agents=agents, seed=seed, **changes)


@cache
def real_sessions(path=TRACE):
    return read_trace([path]).sessions


def sources(package):
    """Every file of the package. A list of only the simulated ones would fall behind the code."""
    files = (file for file in package.rglob("*") if "__pycache__" not in file.parts)
    return sorted(file for file in files if file.is_file())


def results(sessions, cases, run=simulate):
    """`run(sessions, case)` for each case. Answers are kept under `$CODA_HOME/simulations`.

    They are keyed by the inputs, by the simulated code and by the file that defines `run`.
    """
    common = hashlib.sha256(repr((sessions, run.__name__, version("vllm"))).encode())
    for file in [*sources(Path(coda.__file__).parent), Path(inspect.getfile(run))]:
        common.update(file.read_bytes())
    folder = home() / "simulations"
    folder.mkdir(parents=True, exist_ok=True)
    paths = [
        folder / hashlib.sha256(common.digest() + repr(case).encode()).hexdigest() for case in cases
    ]
    if missing := {p: case for p, case in zip(paths, cases, strict=True) if not p.exists()}:
        for path, answer in zip(missing, run_all(sessions, [*missing.values()], run), strict=True):
            path.with_suffix(".partial").write_bytes(pickle.dumps(answer))
            path.with_suffix(".partial").replace(path)
    return [pickle.loads(path.read_bytes()) for path in paths]


def table(header, rows):
    """Prints Markdown."""

    def cell(value):
        if not isinstance(value, float):
            return str(value)
        return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"

    for cells in (header, ["---"] * len(header), *rows):
        print(f"| {' | '.join(map(cell, cells))} |")
    print(flush=True)

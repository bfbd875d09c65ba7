"""Reading back what `coda bench --json` and `coda simulate --json` printed."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec

from coda.bench.metrics import RESULT_VERSION, Result
from coda.errors import UserError
from coda.traces.developers import Developers
from coda.traces.source import Notes, Source

_ADVICE = "Give what `coda bench --json` or `coda simulate --json` printed."


def read_runs(paths: Sequence[Path]) -> dict[str, list[Result]]:
    """Each file's results, in the order of their seeds, under the file's name.

    A file holds one result, or several one after another. The results of a simulated comparison
    go under their presets' names.
    """
    runs: dict[str, list[Result]] = {}
    has_equal_stems = len({path.stem for path in paths}) < len(paths)
    for path in paths:
        name, notes = str(path) if has_equal_stems else path.stem, Notes()
        source, found = Source(path, notes, Developers()), dict[str, list[Result]]()
        for record in source.rows(dict[str, Any]):
            for preset, results in _results(source, record).items():
                label = f"{name}: {preset}" if preset and len(paths) > 1 else preset or name
                found.setdefault(_printable(label), []).extend(results)
        if notes.lines() or not found:
            problem = "is damaged, or holds more than results" if notes.lines() else "is empty"
            raise UserError(f"{path} {problem}. {_ADVICE}")
        runs |= found
    return {name: sorted(results, key=lambda r: r.load.seed) for name, results in runs.items()}


def _results(source: Source, record: dict[str, Any]) -> dict[str, list[Result]]:
    if record.get("version", RESULT_VERSION) != RESULT_VERSION:
        raise source.error("this version of a result needs a newer Coda.")
    try:
        if "runs" in record:
            runs = msgspec.convert(record["runs"], dict[str, list[Result]])
        else:
            results = msgspec.convert(record.get("results", {"": record}), dict[str, Result])
            runs = {name: [result] for name, result in results.items()}
    except (msgspec.ValidationError, UserError) as error:
        raise source.error(f"not a result ({error}). {_ADVICE}") from None
    if any(result.window_s <= 0 for results in runs.values() for result in results):
        raise source.error("not a result (`window_s` must be above 0).")
    return runs


def _printable(text: str) -> str:
    return "".join(c if c.isprintable() else "?" for c in text)

"""Writing traces and plots. A file appears whole or not at all."""

import gzip
import io
import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from coda.errors import UserError
from coda.traces.formats.native import encode
from coda.traces.model import Session
from coda.traces.stats import LABELS, samples

PLOT_FORMATS = ("png", "svg", "pdf")


def write_trace(sessions: Iterable[Session], path: Path) -> None:
    data = b"".join(encode(sessions))
    write_whole(path, gzip.compress(data, 6, mtime=0) if path.suffix.lower() == ".gz" else data)


def write_plots(sessions: Sequence[Session], path: Path) -> None:
    """One cumulative distribution for each quantity in the statistics."""
    kind = path.suffix.lower().removeprefix(".")
    if kind not in PLOT_FORMATS:
        raise UserError(f"The plot's name must end in one of: {', '.join(PLOT_FORMATS)}.")
    from matplotlib.figure import Figure

    figure = Figure(figsize=(12, 6.5), layout="constrained")
    shares = np.linspace(0, 1, 501)
    panels = figure.subplots(2, 3, sharey=True).flat
    for axes, (name, values) in zip(panels, samples(sessions).items(), strict=True):
        axes.set(xlabel=LABELS[name], ylim=(0, 1))
        axes.grid(alpha=0.3)
        if any(values):
            axes.semilogx(np.quantile(values, shares), shares)
        else:
            axes.text(0.5, 0.5, "not in this trace", ha="center")
    figure.supylabel("Share at or below")
    image = io.BytesIO()
    figure.savefig(image, format=kind)
    write_whole(path, image.getvalue())


def write_whole(path: Path, data: bytes) -> None:
    target = path.resolve()
    partial = target.parent / f".coda-{os.getpid()}.partial"
    try:
        if path.exists() and not path.is_file():  # Renaming would replace a device or a pipe.
            path.write_bytes(data)
        else:
            partial.write_bytes(data)
            partial.replace(target)
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror}.") from None
    finally:
        with suppress(OSError):
            partial.unlink()

"""Writing traces and plots. A file appears whole or not at all."""

import gzip
import io
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from coda.errors import UserError
from coda.files import write_whole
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

"""One HTML page that needs no other file, no network and no script."""

import base64
import io
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from html import escape
from pathlib import Path
from typing import TYPE_CHECKING

from coda.errors import UserError
from coda.files import write_whole

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_DOCTYPE = "<!doctype html>"
_HEAD = """<html lang="en"><meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
 content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<style>
body { font: 15px/1.5 system-ui, sans-serif; color: #1c2330; background: #fff;
  max-width: 68rem; margin: 2rem auto; padding: 0 1rem; overflow-wrap: break-word }
h1 { font-size: 1.5rem } h2 { font-size: 1.15rem; margin-top: 2rem }
img { width: 33.5rem; max-width: 100%; vertical-align: top; margin-top: 1rem }
div { overflow-x: auto } table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: .25rem .8rem; text-align: right; border-bottom: 1px solid #dde1e8 }
tr > :first-child { text-align: left; padding-left: 0 }
pre { background: #f1f3f7; padding: .8rem; white-space: pre-wrap }
</style>"""
_STYLE = {
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlelocation": "left",
    "axes.axisbelow": True,
    "grid.alpha": 0.3,
    "legend.frameon": False,
    "svg.hashsalt": "coda",
    "text.parse_math": False,
}

Table = Sequence[Sequence[str]]
"""The first row is the header."""


class Page:
    """Builds the page. It escapes all that it is given, so no text can become markup."""

    def __init__(self, title: str) -> None:
        self._parts = [_DOCTYPE, _HEAD, _element("title", title), _element("h1", title)]

    def heading(self, text: str) -> None:
        self._parts.append(_element("h2", text))

    def paragraphs(self, texts: Iterable[str]) -> None:
        self._parts += (_element("p", text) for text in texts)

    def code(self, text: str) -> None:
        self._parts.append(_element("pre", text))

    def table(self, rows: Table) -> None:
        lines = (
            "<tr>" + "".join(_element("td" if i else "th", cell) for cell in row) + "</tr>"
            for i, row in enumerate(rows)
        )
        self._parts.append(f"<div><table>{''.join(lines)}</table></div>")

    @contextmanager
    def plot(self, title: str, height: float = 3.2) -> Iterator["Axes"]:
        from matplotlib import rc_context
        from matplotlib.figure import Figure

        image = io.BytesIO()
        with rc_context(_STYLE):  # type: ignore[arg-type]
            figure = Figure(figsize=(6, height), layout="constrained")
            axes = figure.add_subplot(title=title)
            yield axes
            if labels := axes.get_legend_handles_labels()[1]:
                figure.legend(loc="outside lower center", ncols=min(len(labels), 4))
            figure.savefig(image, format="svg", metadata={"Date": None})
        data = base64.b64encode(image.getvalue()).decode()
        self._parts.append(f'<img alt="{escape(title)}" src="data:image/svg+xml;base64,{data}">')

    def write(self, path: Path) -> None:
        write_whole(path, "\n".join([*self._parts, "</html>\n"]).encode(errors="replace"))


def _element(tag: str, text: str) -> str:
    return f"<{tag}>{escape(text)}</{tag}>"


def check_destination(path: Path | None) -> None:
    """Fail before a long run, not after. Only HTML is replaced, so a typo destroys no trace."""
    if path is None:
        return
    try:
        if path.is_dir() or not path.parent.is_dir():
            raise UserError(f"Cannot write {path}: give a file's name in a folder that exists.")
        if path.is_file() and path.suffix.lower() not in (".html", ".htm"):
            with path.open("rb") as file:
                if file.read(len(_DOCTYPE)).lower() not in (b"", _DOCTYPE.encode()):
                    raise UserError(f"{path} exists and is no report. Choose another name.")
        if (path.is_file() or not path.exists()) and not os.access(path.parent, os.W_OK):
            raise UserError(f"Cannot write {path}: its folder is not writable.")
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror}.") from None

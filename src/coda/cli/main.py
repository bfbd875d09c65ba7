"""The `coda` command."""

import sys

import typer

from coda.errors import UserError

app = typer.Typer(
    help="Serve more coding agents from the same GPUs.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


@app.callback()
def _group() -> None:
    pass


def main() -> None:
    try:
        app()
    except UserError as error:
        print(f"coda: {error}", file=sys.stderr)
        sys.exit(1)

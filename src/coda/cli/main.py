"""The `coda` command."""

import sys

import typer

from coda.cli import trace
from coda.cli.bench import bench
from coda.cli.compare import compare
from coda.cli.connect import connect
from coda.cli.doctor import doctor
from coda.cli.engine_flags import PASS_UNKNOWN_FLAGS
from coda.cli.flags import flags
from coda.cli.gateway import gateway
from coda.cli.history.usage import usage
from coda.cli.history.why import why
from coda.cli.plan import plan
from coda.cli.profile import profile
from coda.cli.restart import restart
from coda.cli.scale import scale
from coda.cli.serve import serve
from coda.cli.settings_file import CommandWithSettings
from coda.cli.simulate import simulate
from coda.cli.switch import switch
from coda.cli.worker import worker
from coda.engine.start.environment import put_scripts_on_path
from coda.errors import UserError

app = typer.Typer(
    help="Serve more coding agents from the same GPUs.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (serve, worker, profile, doctor, flags):
    app.command(cls=CommandWithSettings, context_settings=PASS_UNKNOWN_FLAGS)(command)
app.command(cls=CommandWithSettings)(gateway)
for command in (switch, scale, restart, connect, why, usage, bench, compare, simulate, plan):
    app.command()(command)
app.add_typer(trace.app, name="trace")


def main() -> None:
    put_scripts_on_path()
    try:
        app()
    except UserError as error:
        print(f"coda: {error}", file=sys.stderr)
        sys.exit(1)

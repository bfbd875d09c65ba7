"""Lists the public surface of whichever Coda is on the path, one name to a line.

`record.py` stores a release's lists, and the tests require today's lists to contain them. The
names come from using Coda as a user does, so that they outlive any move of its modules.
"""

import json
import os
import re
from unittest import mock

import msgspec
import typer

from coda import plugin
from coda.cli.main import app
from coda.errors import UserError
from testkit.command import coda

PLUGIN_NAMES = ("Scheduler", "Worker", "Front", "Tiers", "DramOrder", "PeerTier", "DiskTier")
# The keys of these objects are data, such as the names of tools or sessions.
_KEYED_BY_DATA = ("errors", "tool_s", "sessions", "observed", "waits", "results")


def json_keys(value, path):
    if isinstance(value, list):
        for item in value:
            yield from json_keys(item, f"{path}[]")
    elif isinstance(value, dict):
        for key, item in value.items():
            yield f"key {path}.{key}"
            if key not in _KEYED_BY_DATA:
                yield from json_keys(item, f"{path}.{key}")


def command_line():
    """The commands, their arguments and flags, and the values that a flag chooses among."""
    for name, command in _commands(typer.main.get_command(app), "coda"):
        yield f"command {name}"
        arguments = [p for p in command.params if not p.opts[0].startswith("-")]
        yield from (f"argument {name} {i}" for i, _ in enumerate(arguments, 1))
        for parameter in command.params:
            flags = [f for f in (*parameter.opts, *parameter.secondary_opts) if f.startswith("-")]
            yield from (f"flag {name} {flag}" for flag in flags)
        shown = coda(*name.split()[1:], "--help")
        for flag, choices in re.findall(r"(--[\w-]+)? [\[<{]([a-z-]+(?:\|[a-z-]+)+)", shown):
            yield from (f"choice {name} {flag or 'argument'} {c}" for c in choices.split("|"))


def variables():
    """A command reads a variable if two values of it make the command line parse differently."""
    root = typer.main.get_command(app)

    def outcome(name, variable, value):
        try:
            return _parse(root, name, ["claude"] if name == "connect" else [], {variable: value})
        except UserError as error:
            return str(error)

    for name in ("serve", "worker", "gateway", "profile", "doctor", "flags", "bench", "connect"):
        flags = {p.opts[0][2:] for p in root.commands[name].params if p.opts[0].startswith("--")}
        for flag in {*flags, "model"}:
            variable = f"CODA_{flag.upper().replace('-', '_')}"
            if outcome(name, variable, "0") != outcome(name, variable, "1"):
                yield f"variable coda {name} {variable}"


def is_accepted_choice(line):
    """A flag that no longer has an effect may be hidden from `--help`, yet take its values."""
    if not (choice := re.fullmatch(r"choice coda (\w+) (--\S+) (\S+)", line)):
        return False
    try:
        _parse(typer.main.get_command(app), choice[1], [f"{choice[2]}={choice[3]}"], {})
    except typer.BadParameter:
        return False
    return True


def read_settings(path):
    """By command, the values that the settings file changes, as JSON holds them."""
    root, changed = typer.main.get_command(app), {}
    for name in ("serve", "worker", "gateway"):
        plain, given = (_parse(root, name, words, {}) for words in ([], [f"--settings={path}"]))
        changed[name] = {key: value for key, value in given.items() if value != plain[key]}
    return json.loads(json.dumps(changed, default=str))


def _parse(root, name, words, environment):
    with mock.patch.object(os, "environ", environment):
        return root.commands[name].make_context(name, words, typer.Context(root)).params


def plugin_names():
    return (f"name coda.plugin.{name}" for name in PLUGIN_NAMES if hasattr(plugin, name))


def printed_json(folder):
    """The keys that `--json` prints, for the commands that need no server."""
    trace, short = folder / "trace.jsonl.gz", ("--warmup=0", "--duration=10", "--json")
    for name, words in {
        "trace-stats": ("trace", "stats", trace, "--json"),
        "simulate": ("simulate", trace, "--agents=2", *short),
        "simulate-several": ("simulate", trace, "--agents=1", "--policy=coda,vllm", *short),
        "plan": ("plan", trace, "--scale=0.2", "--slo-tbt-ms=12", *short),
    }.items():
        yield from json_keys(json.loads(coda(*words)), name)


def declared_json():
    """Running these takes several engines or a Ray cluster, so their types are read instead."""
    from coda.doctor.report import Report
    from coda.fleet import FLEET_PATH
    from coda.fleet.scaling import FleetStatus

    yield f"route gateway {FLEET_PATH}"
    for name, kind in (("doctor", Report), (FLEET_PATH, FleetStatus)):
        yield from _fields(msgspec.inspect.type_info(kind), name)


def _fields(kind, path):
    if hasattr(kind, "item_type"):
        yield from _fields(kind.item_type, f"{path}[]")
    for field in getattr(kind, "fields", ()):
        yield f"key {path}.{field.encode_name}"
        yield from _fields(field.type, f"{path}.{field.encode_name}")


def _commands(command, name):
    yield name, command
    for word, child in getattr(command, "commands", {}).items():
        yield from _commands(child, f"{name} {word}")


def without_a_server(folder):
    return {*command_line(), *variables(), *plugin_names(), *printed_json(folder), *declared_json()}
